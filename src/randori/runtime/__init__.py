"""Where actors run."""
