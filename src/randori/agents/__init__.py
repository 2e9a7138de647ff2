"""Trained agents, and the interface of everything that acts.

A `Player` maps a batch of decisions to actions. An `Agent` is a player that carries its weights,
spaces and statistics, so it loads without its algorithm. The kinds are registered in `loading`:

- `PolicyAgent`: one actor-critic, for seats with equal spaces
- `QAgent`: the same, with Q-values in place of logits
- `MultiPolicyAgent`: several of those, each for its own seats
- `SearchAgent`: a MuZero or AlphaZero network, and the settings of its search
- `Mixture`: one of several agents in each episode
- `CustomAgent`: the base of a user's own kind
"""
