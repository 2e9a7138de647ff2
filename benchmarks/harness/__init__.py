"""Runs measurements and writes their tables."""
