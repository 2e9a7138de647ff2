"""Rollout workers, learners and jobs on Ray. Apart from Tune, only this package imports Ray."""
