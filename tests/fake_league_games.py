"""Games in which a league's true win rate against a script is known."""

import numpy as np
from gymnasium.spaces import Discrete
from helpers import as_json
from pettingzoo import ParallelEnv

import randori

SMALL = {"envs": 16, "rollout": 4, "turn_steps": 64, "freeze_steps": 10**6, "forgetting": 0}
SMALL |= {"eval_opponent": None, "tensorboard": False, "epochs": 1, "spare_share": 0}
AGAINST_IT = {"role": "main", "opponents": "fixed:script"}
SMALL |= {"lineages": {"main": AGAINST_IT, "other": AGAINST_IT}}


def script():
    return 499


class Duel(ParallelEnv):
    """The script loses at once with the chance `early`. Or else it wins at step 20, or draws."""

    metadata = {}  # noqa: RUF012
    possible_agents = ("a", "b")

    def __init__(self, early, draws=False):
        self.early, self.draws = early, draws

    def observation_space(self, agent):
        return Discrete(2)

    def action_space(self, agent):
        return Discrete(500)

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.generator = np.random.default_rng(seed)
        self.agents, self.time = ["a", "b"], 0
        return {"a": 0, "b": 0}, {}

    def step(self, actions):
        self.time += 1
        lost = self.time == 1 and self.generator.random() < self.early
        late = self.time == 20
        paid = (late and not self.draws) - lost
        paid *= 1 if actions["a"] == script() else -1
        self.agents = [] if lost or late else self.agents
        ended, cut = (dict.fromkeys("ab", each) for each in (lost or late, late and self.draws))
        ended = dict.fromkeys("ab", False) if cut["a"] else ended
        return {"a": 0, "b": 0}, {"a": paid, "b": -paid}, ended, cut, {}


class RestorableDuel(randori.Game):
    """The same in turns, with even chances."""

    actions, perfect_information = 500, True

    def reset(self):
        self.time, self.scripted = 0, 1
        return self.observe()

    def observe(self):
        return [0.0]

    def to_move(self):
        return self.time % 2

    def legal_actions(self):
        return range(500)

    def step(self, action):
        if self.time < 2:
            self.scripted = 0 if self.time == 0 and action == script() else self.scripted
            if self.time != self.scripted:
                self.short = action % 2 == 0
        self.time += 1
        paid = (self.time == 20) - (self.time == 2 and self.short)
        return self.observe(), [paid, -paid] if self.scripted == 0 else [-paid, paid], paid != 0


def against_the_script(trainer, env, iterations, config=None, **options):
    """The lineages' wins, draws and losses."""
    config = SMALL | {"lr": 1e-9, "outsiders": {"script": f"{__file__}:script"}} | (config or {})
    made = trainer(env, config, league=True, **options)
    for _ in range(iterations):
        made.train()
    made.save()
    totals = np.zeros(3)
    for row in as_json(f"standings {made.run}")["payoffs"]:
        counts = [row["wins"], row["draws"], row["losses"]]
        totals += counts if row["sides"][1] == "script" else counts[::-1]
    return totals
