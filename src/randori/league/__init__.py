"""A population that trains against itself, after AlphaStar (Vinyals et al., 2019) and TLeague
(Sun et al., 2020).

Lineages take turns at learning, and are frozen now and then into members of a pool. A table of
payoffs says who beats whom, and matchmaking turns that into each lineage's next opponents. It all
sits on the `Learner` and `Source` protocols, so any algorithm that can face an opponent will do.

To the training loop a league is one learner and one source (`scheduler.py`), and an iteration is
one task. It is the one learner that writes files: its members' folders. To an actor it is one
opponent, an `OpponentSampler`, who is someone else in each game.
"""
