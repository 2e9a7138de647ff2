"""Looking ahead through a game's real rules.

Each search is written once. It runs compiled on a `Board`, and as Python on any other position.
"""
