"""Training runs: how one is specified and built, and the loop that trains it.

`Trainer` turns its arguments into a `RunSpec`. `build_run` makes from that a `TrainingSetup` (a
learner and a source of experience) and a `Loop`, which repeats `training_step`.
"""
