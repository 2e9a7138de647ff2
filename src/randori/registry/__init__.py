"""The lookup of objects by name: algorithms, environments, players, trackers and configs."""
