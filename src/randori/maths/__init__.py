"""Pure functions of arrays. They know nothing of environments, processes or files."""
