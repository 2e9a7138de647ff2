"""Trained agents, and the interface of everything that acts."""
