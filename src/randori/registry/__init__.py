"""Turns names into objects: algorithms, environments, players, trackers and configs."""
