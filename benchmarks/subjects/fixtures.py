"""Environments, players and callbacks that the benchmarks name as fixtures.py:NAME."""

import time

import gymnasium

import randori


class Duel(randori.Game):
    """Each seat names its strength, and the Elo formula then decides the game."""

    actions = 20

    def __init__(self, draws):
        self.draws = draws  # The share of the possible draws that happen.

    def reset(self):
        self.named = []
        return [0]

    def step(self, action):
        self.named.append(action)
        if len(self.named) == 1:
            return [0], [0, 0], False
        score = 1 / (1 + 10 ** (50 * (action - self.named[0]) / 400))
        half, luck = self.draws * min(score, 1 - score), self.rng.random()
        outcome = 1 if luck < score - half else 0 if luck < score + half else -1
        return [0], [outcome, -outcome], True

    def legal_actions(self):
        return range(self.actions)

    def to_move(self):
        return len(self.named)


def of_strength(elo):
    def player():
        return elo // 50

    player.__name__ = str(elo)
    return player


def pole_in_parts():
    parts = {name: gymnasium.spaces.Box(-9, 9, (2,)) for name in ("cart", "pole")}
    return gymnasium.wrappers.TransformObservation(
        gymnasium.make("CartPole-v1"),
        lambda seen: {"cart": seen[:2], "pole": seen[2:]},
        gymnasium.spaces.Dict(parts),
    )


def _stop_at(goal):
    def callback(control):
        if (control.result["evaluation"] or {}).get("return_mean", 0) >= goal:
            control.stop()

    return callback


middling, good = _stop_at(100), _stop_at(200)


class Stalled:
    """A tracker that never answers."""

    def log(self, metrics, steps):
        time.sleep(1e6)


def minigrid(name):
    """A MiniGrid task, seen as its 7 x 7 view without the mission's text."""
    from minigrid.wrappers import ImgObsWrapper

    return ImgObsWrapper(gymnasium.make(f"MiniGrid-{name}-v0"))


def minatar(name):
    from minatar.gym import BaseEnv

    return BaseEnv(name.lower(), use_minimal_action_set=True)
