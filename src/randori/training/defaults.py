"""A new run's default settings, which its algorithm derives from what can be seen of the task."""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from randori.agents.player import NamedPlayer
from randori.base.task import Defaults, RandomPlay, Task
from randori.base.types import Array, State
from randori.collect.runner import EnvRunner
from randori.envs.adapters.gym import GymCopies
from randori.envs.adapters.gym_vector import GymVector
from randori.envs.adapters.python_games import PythonGameVector, ReplayableGameVector
from randori.envs.adapters.subprocess_env import SubprocessEnv
from randori.envs.env import Env, EnvSpec, Pausable
from randori.players.scripts import RandomPlayer
from randori.training import setting_effects
from randori.training.chance_probe import moves_have_chance
from randori.training.curriculum import AnySettings
from randori.training.teams import relation

_MAX_STEPS, _MAX_EPISODES = 1200, 20  # Of random play in one copy.
_UNPLAYED = RandomPlay(
    episode_steps=_MAX_STEPS, branching=1, is_simultaneous=True, binary_share=0, reward_share=0
)
_STEPPED_IN_PYTHON = GymCopies, GymVector, PythonGameVector, SubprocessEnv


def task_of(
    env: Env | None, env_spec: EnvSpec, has_opponent: bool = False, in_league: bool = False
) -> Task:
    """The task in `env`, whose spec with the run's teams is `env_spec`. It may play `env`.

    A server has only the spaces, and no `env`.
    """
    actions = [leaf for group in env_spec.groups for leaf in group.actions.leaves]
    sizes = [sum(leaf.size for leaf in group.observations.leaves) for group in env_spec.groups]
    is_compiled = env is not None and not isinstance(env, _STEPPED_IN_PYTHON)
    return Task(
        seats=env_spec.seats,
        is_one_team=env_spec.is_one_team,
        has_opponent=has_opponent,
        in_league=in_league,
        is_hidden=env_spec.hidden,
        is_masked=all(group.masked for group in env_spec.groups),
        continuous_actions=sum(leaf.size for leaf in actions if leaf.counts is None),
        observation_size=max(sizes),
        has_images=setting_effects.has_images(env_spec),
        is_atari=env_spec.is_atari,
        has_goals=env_spec.has_goals,
        time_limit=env_spec.time_limit,
        is_compiled=is_compiled,
        is_tensor_env=env_spec.is_tensor_env,
        has_light_copies=is_compiled or isinstance(env, ReplayableGameVector),
        shaping=dict(env_spec.shaping),
        play_at_random=lambda: _UNPLAYED if env is None else _play_at_random(env),
        find_chance=lambda: env is not None and moves_have_chance(env),
        find_rivals=lambda: len(env_spec.teams) > 1 or bool(env and relation(env) == "rivals"),
    )


def _play_at_random(env: Env) -> RandomPlay:
    """Play the first copy, from a seed that no run has. It leaves `env` in need of a reset."""
    runner = EnvRunner(env, [NamedPlayer("random", RandomPlayer(env))])
    runner.reset(0)
    if isinstance(env, Pausable):
        env.pause(np.arange(env.copies) > 0)
    legal: list[float] = []
    ends: list[bool] = []
    is_binary: dict[int, Array] = {}  # For each seat group.
    is_simultaneous, paid = False, 0
    while len(ends) < _MAX_STEPS and sum(ends) < _MAX_EPISODES:
        acting = int(runner.step.acting[0].sum())
        is_simultaneous |= acting > 1
        for turn, *_ in runner.choose():
            if (own := turn.copies == 0).any():
                choices = sum(turn.group.actions.choices)
                legal.append(choices if turn.masks is None else turn.masks[own].sum(axis=1).mean())
                parts = turn.group.observations.parts(turn.observations[own])
                sizes = np.abs(np.concatenate([p.reshape(own.sum(), -1) for p in parts], axis=1))
                now = ((sizes == 0) | (sizes == 1)).all(axis=0)
                is_binary[turn.group.seats[0]] = is_binary.get(turn.group.seats[0], now) & now
        step = runner.advance()
        if acting:  # A next-step vector environment spends a call on each reset.
            ends.append(bool(step.finished[0]))
            paid += bool(step.rewards[0].any() and not step.finished[0])
    episodes = sum(ends)
    return RandomPlay(
        episode_steps=int(np.flatnonzero(ends)[-1] + 1) / episodes if episodes else len(ends),
        branching=float(np.mean(legal)),
        is_simultaneous=is_simultaneous,
        binary_share=float(np.concatenate(list(is_binary.values())).mean()),
        reward_share=paid / len(ends),
    )


def with_defaults(
    settings: AnySettings,
    found: Iterable[Defaults],
    given: Mapping[str, Any],
    kept: Collection[str],
) -> tuple[AnySettings, list[Defaults]]:
    """`settings` with the values that were `found`, and those of them that changed anything.

    A later value wins over an earlier. What was `given`, and the settings in `kept`, stay.
    """
    found = list(found)
    values = {name: value for each in found for name, value in each.values.items()}
    free = type(settings).model_fields.keys() - {*given, *kept}
    values = {name: value for name, value in values.items() if name in free}
    entries = {name: value for name, value in given.items() if "." in str(name)}
    new = settings.parse(settings.plain() | values | entries)
    before, after, used = settings.plain(), new.plain(), list[Defaults]()
    for reason, own in reversed(found):
        changed = {
            n: after[n] for n in own if values.pop(n, ...) is not ... and after[n] != before[n]
        }
        if changed:
            used.insert(0, Defaults(reason, changed))
    return new, used


def describe(recorded: Sequence[State]) -> list[str]:
    """A sentence for each reason in a record's `defaults`, with the values that still hold."""

    def shown(value: Any) -> str:
        return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))

    by_reason: dict[str, State] = {}
    for each in recorded:
        for values in by_reason.values():
            for name in each["values"]:
                values.pop(name, None)
        by_reason.setdefault(each["reason"], {}).update(each["values"])
    return [
        f"Chose for {reason}: "
        + ", ".join(f"{name}={shown(value)}" for name, value in values.items())
        for reason, values in by_reason.items()
        if values
    ]
