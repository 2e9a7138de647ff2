"""The measurement of players on fresh episodes, and the check of an environment."""
