"""Turns names into objects, and joins the rooms below."""
