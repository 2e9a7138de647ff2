"""The settings of policy gradients that suit a task."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from randori.base.settings import Settings
from randori.base.task import Defaults, Task
from randori.base.types import State

_SELF_PLAY = "self-play with hidden information or simultaneous moves"
_STRONG_MAGNET = 1.0
_MIN_LONG_RUN = 1_000_000  # Steps.
_SHORT_RUN = f"such self-play in under {_MIN_LONG_RUN:,} steps"
_LENGTHENED_RUN = f"self-play that has been lengthened to {_MIN_LONG_RUN:,} steps or more"
UNKNOWN_LENGTH = "episodes of unknown length"
_MIN_GAMMA, _MIN_FIXED_LENGTH_GAMMA = 0.99, 0.97  # For one agent.
_MAX_SHORT_GAME = 32  # Steps.
_MAX_WIDTH = 512
_TENSORS = {
    **{"envs": 256, "rollout": 32, "minibatch": 1024},
    **{"whole_episodes": False, "noise_period": 1, "budget": 3_000_000},
}
_ATARI = {  # Schulman et al. (2017).
    **{"envs": 8, "epochs": 4, "lr": (2.5e-4, 2.5e-5), "clip": (0.1, 0.02)},
    **{"entropy_bonus": (0.01,), "budget": 10_000_000},
}


def ppo_defaults(task: Task) -> Iterator[Defaults]:
    """As `Settings.defaults_for`, for PPO and MAPPO."""
    if task.is_atari:
        yield Defaults("an Atari game", _ATARI)
    elif task.has_images:
        pass  # The fields' own defaults suit convolutions.
    elif task.seats == 1:
        yield _for_one_agent(task)
        if task.is_tensor_env:
            yield Defaults("an environment of tensors", _TENSORS)
    elif task.needs_mixed_strategy and task.random_play.episode_steps <= _MAX_SHORT_GAME:
        yield _for_short_games(task)
    elif task.has_rivals and task.is_board_game:
        yield _for_boards(task)
    else:
        yield _for_many_agents(task)
    yield from shared_defaults(task)
    yield from regulariser_defaults(task)


def shared_defaults(task: Task) -> Iterator[Defaults]:
    """The discount factor and the network, in which a clone must agree with the run after it."""
    if task.has_images or task.is_atari:
        return
    if task.seats == 1:
        yield _discount_for_one_agent(task)
        return
    steps = task.random_play.episode_steps
    shared = {"activation": "relu", "shared_network": True}
    shared |= {"normalise_observations": task.random_play.binary_share < 1}
    if task.needs_mixed_strategy and steps <= _MAX_SHORT_GAME:
        # A discount on the final reward would change the game, and so its equilibrium.
        gamma = _MIN_GAMMA if task.random_play.reward_share else 1
        values = {"gamma": gamma, "hidden": (128, 64), **shared}
        yield Defaults("a short game with hidden information or simultaneous moves", values)
    elif task.has_rivals and task.is_board_game:
        # The first layer needs a unit for each kind of line or shape.
        width = min(128 * math.ceil(task.observation_size / 24), _MAX_WIDTH)
        values = {"gamma": round(1 - 1 / max(steps, 10), 3), "hidden": (width, 64), **shared}
        yield Defaults("a board game", values)
    else:
        yield team_discount(task)


def team_discount(task: Task) -> Defaults:
    """A horizon of half an episode. Other agents' exploration makes longer returns mostly noise."""
    steps = round(task.random_play.episode_steps)
    gamma = round(min(max(1 - 2 / steps, 0.9), 0.99), 3)
    return Defaults(f"several agents in episodes of about {steps:,} steps", {"gamma": gamma})


def regulariser_defaults(task: Task) -> Iterator[Defaults]:
    """Magnetic mirror descent, where plain self-play would circle the equilibrium."""
    if task.has_opponent or not task.needs_mixed_strategy:
        return
    values: dict[str, Any]
    if task.random_play.episode_steps <= _MAX_SHORT_GAME:
        values = {"magnet_weight": (_STRONG_MAGNET,), "magnet_lag": 100_000, "gae_lambda": 0.5}
        values |= {"magnet_uniform": (0.1, 0.012, 0.008), "entropy_bonus": (0.1, 0.04, 0.03)}
        values |= {"value_weight": 1}
    else:
        values = {"magnet_weight": (0.02,), "magnet_lag": 200_000, "entropy_bonus": (0.03, 0.005)}
    yield Defaults(_SELF_PLAY, values)


def short_run_defaults(recorded: Sequence[State], steps: int) -> Defaults | None:
    """What replaces the `recorded` defaults of PPO's self-play, in a run of so few `steps`.

    A strong magnet reaches an equilibrium by many small moves. A short run has time for only a few,
    and does better with a weak magnet that hardly moves.
    """
    is_strong = any(
        each["reason"] == _SELF_PLAY and each["values"].get("magnet_weight") == _STRONG_MAGNET
        for each in recorded
    )
    if not is_strong or steps >= _MIN_LONG_RUN:
        return None
    values: dict[str, Any] = {"magnet_weight": 0.2, "magnet_lag": 1_000_000}
    values |= {"magnet_uniform": 0.0, "entropy_bonus": [0.15, 0.03], "lr": [4e-3, 1e-4]}
    values |= {"gae_lambda": 1.0, "value_weight": 0.1}
    return Defaults(_SHORT_RUN, values)


def lengthened_run_defaults(
    recorded: Sequence[State], settings: Settings, max_steps: float | None
) -> Defaults | None:
    """What undoes any `recorded` defaults of a short run, if its limit and span are now long.

    A value that has been changed since is left alone.
    """
    reasons = [each["reason"] for each in recorded]
    is_long = min(settings.schedule_steps, max_steps or 0) >= _MIN_LONG_RUN
    if not is_long or _SHORT_RUN not in reasons or _LENGTHENED_RUN in reasons:
        return None
    index, present = reasons.index(_SHORT_RUN), settings.plain()
    before = settings.parse({}).plain()
    for each in recorded[:index]:
        before |= each["values"]
    short = recorded[index]["values"]
    values = {name: before[name] for name in short if present[name] == short[name]}
    return Defaults(_LENGTHENED_RUN, values)


def note_given(recorded: Sequence[State], names: Collection[str]) -> None:
    """Note in the `recorded` defaults that the user has set `names`, so that none is undone."""
    for each in recorded:
        if each["reason"] == _SHORT_RUN:
            each["values"] = {k: value for k, value in each["values"].items() if k not in names}


def _discount_for_one_agent(task: Task) -> Defaults:
    """A horizon that is long enough to see a slow failure coming, and within the episode."""
    gamma = 0.995 if task.continuous_actions else 0.998
    if task.time_limit is None:
        return Defaults(UNKNOWN_LENGTH, {"gamma": gamma})
    gamma = round(min(max(1 - 2 / task.time_limit, _MIN_GAMMA), gamma), 4)
    return Defaults(f"episodes of up to {task.time_limit:,} steps", {"gamma": gamma})


def discount_for_fixed_length(steps: int, gamma: float) -> Defaults:
    """What replaces the `gamma` for `UNKNOWN_LENGTH`, if episodes all last so many `steps`.

    A longer horizon than theirs would rest on bootstrapped values alone.
    """
    gamma = round(min(max(1 - 1 / steps, _MIN_FIXED_LENGTH_GAMMA), gamma), 4)
    return Defaults(f"episodes that all last {steps:,} steps", {"gamma": gamma})


def _for_one_agent(task: Task) -> Defaults:
    """Many small updates, since a simulator's steps usually cost more than learning from them."""
    # A limit on each iteration's KL divergence keeps a policy that is nearly right from collapsing.
    values: dict[str, Any] = {"rollout": 64, "minibatch": 128, "max_kl": 0.05}
    values["whole_episodes"] = True
    if task.continuous_actions:
        values |= {"lr": (2e-3, 2e-3, 1e-4), "gae_lambda": 0.9, "noise_period": 16}
        return Defaults("continuous actions", values)
    return Defaults("discrete actions", values | {"lr": (1e-3, 1e-3, 1e-4), "gae_lambda": 0.92})


def _for_short_games(task: Task) -> Defaults:
    """Large batches, since a mixed strategy is only as exact as the gradient."""
    values: dict[str, Any] = {"envs": 512, "rollout": 16, "epochs": 1, "minibatch": 1024}
    if not task.has_light_copies:
        values |= {"envs": 32, "rollout": 128, "epochs": 2, "minibatch": 512}
    values |= {"gae_lambda": 1, "value_weight": 0.1, "lr": (3e-3, 7e-4, 2e-5)}
    values |= {"budget": 10_000_000 if task.has_light_copies else 1_000_000}
    return Defaults("a short game with hidden information or simultaneous moves", values)


def _for_boards(task: Task) -> Defaults:
    values: dict[str, Any] = {"envs": 32, "rollout": 32, "epochs": 4, "minibatch": 256}
    values |= {"gae_lambda": 0.5, "value_weight": 2, "lr": (3e-3, 2e-4)}
    if task.random_play.is_small_game:
        values |= {"budget": 300_000}
    elif task.is_compiled:  # Steps cost less than learning from them, so each is used once.
        values |= {"envs": 512, "rollout": 16, "epochs": 1, "minibatch": 512}
        values |= {"lr": (4e-3, 2e-4), "budget": 10_000_000}
    elif task.has_light_copies:
        values |= {"envs": 128, "minibatch": 512, "epochs": 2}
    if not task.has_opponent:  # Self-play must keep meeting new positions.
        values |= {"entropy_bonus": (0.18, 0.11, 0.01)}
        values |= {"opening": min(round(task.random_play.episode_steps / 2), 5)}
    return Defaults("a board game", values)


def _for_many_agents(task: Task) -> Defaults:
    values: dict[str, Any] = {"minibatch": 512, "lr": (2e-3, 1e-4)}
    if task.is_compiled:
        values |= {"envs": 128, "rollout": 32, "epochs": 4, "minibatch": 1024, "budget": 2_000_000}
    if task.random_play.reward_share > 0.5:  # The value then learns enough from short returns.
        values["gae_lambda"] = 0.8
    return Defaults("several agents", values)
