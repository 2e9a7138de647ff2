"""Plays recorded moves through a game, to find what each seat saw."""

import itertools
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from gymnasium.spaces import Discrete

from randori.base.errors import UsageError, brief
from randori.base.kernels import kernel
from randori.base.types import Array
from randori.datasets.cells import GameRecord
from randori.datasets.frames import EpisodeRecorder
from randori.envs.adapters.gym_vector import GymVector
from randori.envs.checks import check_step
from randori.envs.env import Env, EnvSpec, Pausable, Step
from randori.maths.rng import spawn

_PROBES, _PROBE_STEPS = 8, 200


class Replayed(NamedTuple):
    """The arrays are [replay]."""

    tracer: EpisodeRecorder
    returns: Array  # [replay, seat]
    over: Array  # The game ended with the last move.
    first: Array  # The seat that moved first.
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


def replay(env: Env, replays: Sequence[GameRecord]) -> Replayed:
    """Play one of `replays` in each of the first copies. Seats that move at once go in order."""
    layout, count = env.layout, len(replays)
    lengths, seeds = np.zeros(env.copies, np.int64), np.zeros(env.copies, np.uint64)
    lengths[:count] = [len(each.actions) for each in replays]
    seeds[:count] = np.array([each.seed or 0 for each in replays], np.uint64)
    moves = np.fromiter(itertools.chain.from_iterable(each.actions for each in replays), np.int64)
    starts, made = lengths.cumsum() - lengths, np.zeros_like(lengths)
    playing, over = lengths > 0, np.zeros(env.copies, bool)
    tracer, returns = EpisodeRecorder(layout, env.copies), np.zeros((env.copies, layout.seats))
    faults: dict[int, str] = {}
    undecided = np.zeros(env.copies, bool)
    undecided[:count] = [not (each.winner or each.result) for each in replays]

    step, was_alive = env.reset(seeds), np.zeros(returns.shape, bool)
    first = step.acting[:count].argmax(axis=1)
    pausable = env if isinstance(env, Pausable) else None  # That check is too slow for each step.
    if pausable is not None:
        pausable.stop_restarting()
    for time in itertools.count():
        check_step(layout, step, was_alive, time)
        chosen, needed = _next_moves(moves, starts + made, step.acting)
        spent = playing & (made + np.maximum(needed, 1) > lengths)
        tracer.cut(step, spent & undecided)
        playing &= ~spent
        for copy, seat in _illegal(layout, step, chosen, playing):
            place = made[copy] + step.acting[copy, :seat].sum()
            faults[copy] = _describe(layout, step, copy, seat, place, replays[copy])
            playing[copy] = False
        if not playing.any():
            break
        actions = [chosen[:, group.seats] for group in layout.groups]
        if pausable is not None:
            pausable.pause(~playing)
        else:  # The rest must play something.
            spare = _any_legal(layout, step, np.random.default_rng(0))
            actions = [
                np.where(playing[:, None], *both) for both in zip(actions, spare, strict=True)
            ]
        actions = [a.astype(g.actions.type) for a, g in zip(actions, layout.groups, strict=True)]
        tracer.decide(step, actions, playing)
        made, was_alive = made + needed * playing, step.alive.copy()
        step = env.step(actions)
        tracer.observe(step, playing)
        np.add(returns, step.rewards, out=returns, where=playing[:, None])
        over |= playing & step.finished
        playing &= ~step.finished
    for copy in np.flatnonzero(made < lengths).tolist():
        why = "comes after the end of the game" if over[copy] else "lacks those made with it"
        faults.setdefault(copy, f"move {made[copy] + 1} {why}")
    return Replayed(tracer, returns[:count], over[:count], first, faults)


def fingerprints(frames: Sequence[Array], layout: EnvSpec, episodes: Sequence[int]) -> list[int]:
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


@kernel
def _next_moves(moves: Array, places: Array, acting: Array) -> tuple[Array, Array]:
    """The moves [copy, seat] from `places` [copy] on, for the seats that act, and how many."""
    chosen, needed = np.zeros(acting.shape, np.int64), np.zeros(len(acting), np.int64)
    for copy in range(acting.shape[0]):
        for seat in range(acting.shape[1]):
            chosen[copy, seat] = moves[min(places[copy] + needed[copy], len(moves) - 1)]
            needed[copy] += acting[copy, seat]
    return chosen, needed


def _illegal(layout: EnvSpec, step: Step, chosen: Array, playing: Array) -> list[tuple[int, int]]:
    """The copies and seats whose `chosen` moves cannot be made, with the last first."""
    found: list[tuple[int, int]] = []
    rows = np.flatnonzero(playing)
    for group, masks in zip(layout.groups, step.masks, strict=True):
        places, members = np.nonzero(step.acting.take(rows, 0).take(group.seats, 1))
        copies, seats = rows[places], np.take(group.seats, members)
        indices = chosen[copies, seats] - _first(layout, group.seats[0])
        legal = (indices >= 0) & (indices < group.actions.choices[0])
        if masks is not None:
            legal &= masks[copies, members, indices * legal]
        found += zip(copies[~legal].tolist(), seats[~legal].tolist(), strict=True)
    return sorted(found, reverse=True)


def _describe(
    layout: EnvSpec, step: Step, copy: int, seat: int, place: int, game: GameRecord
) -> str:
    index, member = layout.place_of(seat)
    masks, (count,) = step.masks[index], layout.groups[index].actions.choices
    legal = np.arange(count) if masks is None else np.flatnonzero(masks[copy, member])
    shown = (legal + _first(layout, seat) + game.first_move).tolist()
    move = game.actions[place] + game.first_move
    return f"move {place + 1} is {move}, which is illegal. The legal ones are {brief(shown)}"


def _any_legal(layout: EnvSpec, step: Step, generator: np.random.Generator) -> list[Array]:
    actions = []
    for group, masks in zip(layout.groups, step.masks, strict=True):
        draws = 1 + generator.random((len(group.seats), *group.actions.choices))
        every = draws * (np.ones((len(step.acting), 1, 1)) if masks is None else masks)
        best = every.argmax(axis=2) + _first(layout, group.seats[0])
        actions.append(best.astype(group.actions.type))
    return actions


def _first(layout: EnvSpec, seat: int) -> int:
    return int(layout.group_of(seat).actions.leaves[0].starts)
