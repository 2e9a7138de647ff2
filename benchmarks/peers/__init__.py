"""The other libraries' side of each comparison. Each is a script."""
