"""The one training loop, with its limits and metrics."""
