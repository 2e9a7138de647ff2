"""Sends a run's metrics and agents to outside services, and brings agents back."""
