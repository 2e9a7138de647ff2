"""What the contract is tried on: every algorithm, and the league."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import randori

ITERATIONS = 6  # Of a short run.


@dataclass(frozen=True)
class Recipe:
    """How to begin a run. The environments are built in, so they can be restored exactly."""

    algorithm: str
    env: str
    config: dict = field(default_factory=dict)
    env_args: dict = field(default_factory=dict)
    opponent: str | None = None
    league: bool = False
    demonstration: tuple[str, int] | None = None  # Whose episodes to clone, and how many.

    def begin(self, out, config=None, **options):
        if self.demonstration:
            player, episodes = self.demonstration
            options["data"] = Path(f"{out}.csv")
            randori.record(self.env, player, episodes=episodes, out=options["data"])
        options |= {"out": out, "opponent": self.opponent, "league": self.league}
        options["env_args"] = self.env_args
        return randori.Trainer(self.algorithm, self.env, self.config | (config or {}), **options)


@dataclass(frozen=True)
class Task:
    """After `steps`, the greedy agent's mean return is above `floor`, without any search.

    Put the floor far from both an untrained agent's return and the worst of several seeds.
    """

    recipe: Recipe
    steps: int
    floor: float
    against: str | None = None


@dataclass(frozen=True)
class Case:
    """A `task` to learn, and a `short` run for every other promise.

    Between them, the short runs have memory, masks, teams and continuous actions. Each must be
    updating its weights by its second iteration.
    """

    short: Recipe
    task: Task


_SMALL = {"envs": 4, "rollout": 16, "hidden": [8], "lr": [0.03, 0.01], "schedule_steps": 1000}
_SMALL |= {"window": 10, "eval_opponent": None, "tensorboard": False}
_GRU, _NARROW = {"memory": "gru", "memory_size": 4}, _SMALL | {"hidden": [4]}
_REPLAY = _SMALL | {"replay_fill": 20, "updates_per_step": 0.06}
_SEARCH = _REPLAY | {"simulations": 4, "minibatch": 16, "bins": 5, "rollout": 13}
_MUZERO = _SEARCH | {"latent": 4, "dynamics_hidden": [8], "frames": 2, "sequence": 5}
_MUZERO |= {"reanalyse_share": 0.3, "admit": 0.7, "target_updates": 5}
_QMIX = _REPLAY | _GRU | {"mixer_size": 4, "hyper_hidden": [4], "replay_games": 50}
_QMIX |= {"target_updates": 5}
_MAPPO = _NARROW | _GRU | {"critic_hidden": [4], "global_state": "joined", "envs": 2}
_CLONE = _NARROW | {"symmetry_rate": 0.5, "shuffle_frames": 100, "minibatch": 32}
del _CLONE["window"]  # No episode is played.
_MODELS = {"ensemble": 2, "model_hidden": [8], "model_updates": 20, "replay_fill": 50}
_MODELS |= {"meta_steps": 1, "epochs": 2, "horizon": 5, "imagined_envs": 8}
_SAC = _REPLAY | {"minibatch": 16, "frames": 2, "updates_per_step": 0.2, "td_steps": 2}
_DQN = _REPLAY | {
    "normalise_observations": True,
    "minibatch": 16,
    "priority_power": 0.5,
    "exploration_bonus": 0.01,
}
_LEAGUE = _NARROW | {"epochs": 2, "turn_steps": 64, "freeze_steps": 32}
_LEAGUE |= {"shared_network": True, "spare_share": 0.2}

# For the tasks.
_BOARD = {"hidden": [64], "lr": 0.01, "eval_opponent": None}
_BOARD_SEARCH = _BOARD | {"simulations": 8, "replay_fill": 500, "schedule_steps": 15_000}
_BOARD_TEACHER = _BOARD | {"teacher": "mcts:30", "rollout": 64}
_BOARD_LEAGUE = _BOARD | {"envs": 64, "rollout": 16, "minibatch": 256, "freeze_steps": 5000}
_POLE_SEARCH = {"hidden": [32], "dynamics_hidden": [32], "lr": 0.01, "replay_fill": 300, "envs": 16}
_POLE_SEARCH |= {"max_value": 100, "gamma": 0.97, "updates_per_step": 0.05, "reanalyse_share": 0}
_STEP_MIXER = {"memory": "none", "lr": 0.01, "target_updates": 10, "epsilon": 1, "rollout": 8}
_STEP_MIXER |= {"trace_lambda": 0, "updates_per_step": 0.1, "replay_fill": 200, "gamma": 0.99}
_WALK_MODELS = _MODELS | {"model_hidden": [16], "model_updates": 100, "model_lr": 0.02}
_WALK_MODELS |= {"meta_steps": 5, "lr": 0.02, "hidden": [16], "horizon": 10, "rollout": 100}


def _beating_random(algorithm, config, steps, **options):
    return Task(Recipe(algorithm, "tictactoe", config, **options), steps, 0.55, "random")


CASES = {
    "ppo": Case(
        Recipe("ppo", "pendulum", _SMALL | {"epochs": 2, "frames": 2}),
        Task(Recipe("ppo", "cartpole"), 30_000, 100),
    ),
    "pg": Case(
        Recipe("pg", "tictactoe", _NARROW),
        Task(Recipe("pg", "cartpole"), 80_000, 100),
    ),
    "impala": Case(
        Recipe("impala", "cartpole", _SMALL | {"memory": "lstm", "memory_size": 4}),
        Task(Recipe("impala", "cartpole"), 60_000, 100),
    ),
    "sac": Case(
        Recipe("sac", "pendulum", _SAC),
        Task(Recipe("sac", "pendulum"), 4000, -400),
    ),
    "dqn": Case(
        Recipe("dqn", "tictactoe", _DQN),
        Task(Recipe("dqn", "cartpole"), 12_000, 100),
    ),
    "muzero": Case(
        Recipe("muzero", "cartpole", _MUZERO),
        Task(Recipe("muzero", "cartpole", _POLE_SEARCH), 8000, 40),
    ),
    "alphazero": Case(
        Recipe("alphazero", "tictactoe", _SEARCH | {"search": "puct", "latent": 0}),
        _beating_random("alphazero", _BOARD_SEARCH, 15_000),
    ),
    "qmix": Case(
        Recipe("qmix", "two-step", _QMIX),
        Task(Recipe("qmix", "two-step", _STEP_MIXER), 3000, 7.5),
    ),
    "mappo": Case(
        Recipe("mappo", "skirmish", _MAPPO, opponent="expert"),
        Task(Recipe("mappo", "skirmish", opponent="expert"), 100_000, 0.4, "expert"),
    ),
    "bc": Case(
        Recipe("bc", "tictactoe", _CLONE, demonstration=("mcts:5", 40)),
        _beating_random("bc", _BOARD, 80_000, demonstration=("mcts:30", 1500)),
    ),
    "distillation": Case(
        Recipe("bc", "corridor", _SMALL | _GRU | {"teacher": "expert", "lr": 0.003}),
        _beating_random("bc", _BOARD_TEACHER, 15_000),
    ),
    "mbmpo": Case(
        Recipe("mbmpo", "pendulum", _SMALL | _MODELS),
        # The corridor is short, so that random play soon finds the exit.
        Task(Recipe("mbmpo", "corridor", _WALK_MODELS, {"length": 3}), 400, 0),
    ),
    "league": Case(
        Recipe("ppo", "tictactoe", _LEAGUE, league=True),
        _beating_random("ppo", _BOARD_LEAGUE, 60_000, league=True),
    ),
}


def assert_finite(results):
    """A result shows a number that is not finite as null, so few of its keys may be that."""
    json.dumps(results, allow_nan=False)
    assert any(key.endswith("loss") for result in results for key in result)
    updates = [0] + [result["updates"] for result in results]
    learned = [
        result
        for result, before in zip(results, updates, strict=False)
        if result["updates"] > before
    ]
    assert learned
    for result in learned:
        nulls = {key for key, value in result.items() if value is None}
        nulls -= {"finished", "stage", "evaluation", "turn", "frozen", "score", "worst_win_rate"}
        if result is learned[0]:  # MB-MPO has had no model to compare with its play.
            nulls -= {"real_return", "imagined_return", "return_gap"}
        if not result["window_episodes"]:
            nulls = {key for key in nulls if "return" not in key and "length" not in key}
        assert not nulls
