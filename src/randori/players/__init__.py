"""Anything that acts, and the table that seats it in an environment."""
