"""What is measured, with its targets. Each module registers its tables."""
