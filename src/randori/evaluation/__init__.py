"""Measuring players on fresh episodes."""
