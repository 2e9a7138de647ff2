"""Agents from other libraries' saved models."""
