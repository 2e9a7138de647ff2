"""Experience collection: stepping an environment with players in its seats.

`runner` steps the environment. An `actor` drives a runner, and shows each step to a trajectory
writer and to `episode_stats`. A `source` hands the actors' fragments to the training loop.
"""
