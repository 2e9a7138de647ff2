"""Players other than trained agents: scripts, tree searches, people and users' code."""
