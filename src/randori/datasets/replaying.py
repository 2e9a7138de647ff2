"""Plays recorded moves through a game, to find what each seat saw."""

import itertools
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from gymnasium.spaces import Discrete

from randori.base.errors import UsageError, brief
from randori.base.types import Array
from randori.datasets.cells import Replay
from randori.envs.checks import check_step
from randori.envs.gym_vector import GymVector
from randori.envs.shape import Env, Layout, Pausable, Step
from randori.experience.frames import Tracer
from randori.maths.streams import spawn

_PROBES, _PROBE_STEPS = 8, 200


class Replayed(NamedTuple):
    """The arrays are [replay]."""

    tracer: Tracer
    returns: Array  # [replay, seat]
    over: Array  # The game ended with the last move.
    faults: dict[int, str]


def require_replayable(env: Env) -> None:
    """Refuse an environment whose episodes are not a list of numbers and a seed."""
    if not all(isinstance(group.action_space, Discrete) for group in env.layout.groups):
        raise UsageError("A list of moves needs Discrete actions. Use a Minari dataset.")
    if isinstance(env, GymVector):
        raise UsageError("A vector environment cannot replay one copy. Give a single one.")


def has_chance(env: Env) -> bool:
    """Whether the same random moves lead to different games under different seeds."""

    def play(seed: int, generator: np.random.Generator) -> list[bytes]:
        step, seen = env.reset(spawn(seed, env.copies)), []
        if isinstance(env, Pausable):
            env.pause(np.arange(env.copies) > 0)
        for _ in range(_PROBE_STEPS):
            seen.append(step.acting[0].tobytes())
            for group, every in zip(env.layout.groups, step.observations, strict=True):
                own = every[0][step.acting[0, group.seats]]
                seen += [part.tobytes() for part in group.observations.parts(own)]
            step = env.step(_any_legal(env.layout, step, generator))
            seen.append(step.rewards[0].tobytes())
            if step.finished[0]:
                break
        return seen

    games = ([play(2 * n + k, np.random.default_rng(n)) for k in (0, 1)] for n in range(_PROBES))
    return any(one != other for one, other in games)


def replay(env: Env, replays: Sequence[Replay]) -> Replayed:
    """Play one of `replays` in each of the first copies. Seats that move at once go in order."""
    layout, count = env.layout, len(replays)
    lengths, seeds = np.zeros(env.copies, np.int64), np.zeros(env.copies, np.uint64)
    lengths[:count] = [len(each.actions) for each in replays]
    seeds[:count] = np.array([each.seed or 0 for each in replays], np.uint64)
    moves = np.fromiter(itertools.chain.from_iterable(each.actions for each in replays), np.int64)
    starts, made = lengths.cumsum() - lengths, np.zeros_like(lengths)
    playing, over = lengths > 0, np.zeros(env.copies, bool)
    tracer, returns = Tracer(layout, env.copies), np.zeros((env.copies, layout.seats))
    faults: dict[int, str] = {}
    undecided = np.isin(range(env.copies), [n for n in range(count) if replays[n].winner is None])

    step, was_alive = env.reset(seeds), np.zeros(returns.shape, bool)
    if isinstance(env, Pausable):
        env.stop_restarting()
    for time in itertools.count():
        check_step(layout, step, was_alive, time)
        places = made[:, None] + step.acting.cumsum(axis=1) - 1  # [copy, seat] among its moves
        spent = playing & ((places[:, -1] >= lengths) | (made >= lengths))
        tracer.cut(step, spent & undecided)
        playing &= ~spent
        chosen = moves[(starts[:, None] + places).clip(0, len(moves) - 1)]
        illegal = _illegal(layout, step, chosen) & playing[:, None]
        for copy, seat in np.argwhere(illegal)[::-1].tolist():
            faults[copy] = _describe(layout, step, copy, seat, places[copy, seat], replays[copy])
            playing[copy] = False
        if not playing.any():
            break
        actions = [chosen[:, group.seats] for group in layout.groups]
        if isinstance(env, Pausable):
            env.pause(~playing)
        else:  # The rest must play something.
            spare = _any_legal(layout, step, np.random.default_rng(0))
            actions = [
                np.where(playing[:, None], *both) for both in zip(actions, spare, strict=True)
            ]
        actions = [a.astype(g.actions.type) for a, g in zip(actions, layout.groups, strict=True)]
        tracer.decide(step, actions, playing)
        made[playing], was_alive = places[playing, -1] + 1, step.alive.copy()
        step = env.step(actions)
        tracer.observe(step, playing)
        returns[playing] += step.rewards[playing]
        over |= playing & step.finished
        playing &= ~step.finished
    for copy in np.flatnonzero(made < lengths).tolist():
        why = "comes after the end of the game" if over[copy] else "lacks those made with it"
        faults.setdefault(copy, f"move {made[copy] + 1} {why}")
    return Replayed(tracer, returns[:count], over[:count], faults)


def fingerprints(frames: Sequence[Array], layout: Layout, episodes: Sequence[int]) -> list[int]:
    """A checksum of what was seen in each of `episodes`, from each group's `frames`, in order."""
    totals = [0] * len(episodes)
    for own, group in zip(frames, layout.groups, strict=True):
        rows = np.flatnonzero(own["span"])
        numbers = own["episode"][rows]
        starts, ends = numbers.searchsorted(episodes), numbers.searchsorted(episodes, "right")
        for part in group.observations.parts(own["observation"][rows]):
            spans = zip(starts.tolist(), ends.tolist(), totals, strict=True)
            totals = [zlib.crc32(part[start:end].tobytes(), total) for start, end, total in spans]
    return totals


def _illegal(layout: Layout, step: Step, chosen: Array) -> Array:
    illegal = step.acting.copy()
    for group, masks in zip(layout.groups, step.masks, strict=True):
        indices, (count,) = (
            chosen[:, group.seats] - _first(layout, group.seats[0]),
            group.actions.choices,
        )
        legal = (indices >= 0) & (indices < count)
        if masks is not None:
            legal &= np.take_along_axis(masks, indices.clip(0, count - 1)[..., None], 2)[..., 0]
        illegal[:, group.seats] &= ~legal
    return illegal


def _describe(layout: Layout, step: Step, copy: int, seat: int, place: int, game: Replay) -> str:
    index, member = layout.place_of(seat)
    masks, (count,) = step.masks[index], layout.groups[index].actions.choices
    legal = np.arange(count) if masks is None else np.flatnonzero(masks[copy, member])
    shown = (legal + _first(layout, seat) + game.first_move).tolist()
    move = game.actions[place] + game.first_move
    return f"move {place + 1} is {move}, which is illegal. The legal ones are {brief(shown)}"


def _any_legal(layout: Layout, step: Step, generator: np.random.Generator) -> list[Array]:
    actions = []
    for group, masks in zip(layout.groups, step.masks, strict=True):
        draws = 1 + generator.random((len(group.seats), *group.actions.choices))
        every = draws * (np.ones((len(step.acting), 1, 1)) if masks is None else masks)
        best = every.argmax(axis=2) + _first(layout, group.seats[0])
        actions.append(best.astype(group.actions.type))
    return actions


def _first(layout: Layout, seat: int) -> int:
    return int(layout.group_of(seat).actions.leaves[0].starts)
