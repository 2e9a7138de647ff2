"""Actors, learners and jobs in other processes. Tune aside, only this imports Ray."""
