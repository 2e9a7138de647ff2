"""Tree searches.

`mcts` and `minimax` search a game's real rules. Each is written once, and runs compiled on a
`CompiledGame` and as Python on any other `GameState`. `guided` is the search of MuZero and
AlphaZero: it grows a `tree` with a model's priors and values, by the rule in `puct` or in `gumbel`.
"""
