"""The replaying of recorded moves through a game, to recover each seat's observations."""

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
from randori.envs.action_names import action_name, action_named
from randori.envs.adapters.gym_vector import GymVector
from randori.envs.checks import check_step
from randori.envs.env import Env, EnvSpec, Pausable, Step
from randori.maths.rng import spawn

_PROBES, _PROBE_STEPS = 8, 200


class ReplayResult(NamedTuple):
    """The outcome of replaying some games. The arrays are [replay]."""

    recorder: EpisodeRecorder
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

    def play(seed: int, rng: np.random.Generator) -> list[bytes]:
        step = env.reset(spawn(seed, env.copies))
        trace = []
        if isinstance(env, Pausable):
            env.pause(np.arange(env.copies) > 0)
        for _ in range(_PROBE_STEPS):
            trace.append(step.acting[0].tobytes())
            for group, every in zip(env.layout.groups, step.observations, strict=True):
                own = every[0][step.acting[0, group.seats]]
                trace += [part.tobytes() for part in group.observations.parts(own)]
            step = env.step(_random_legal_actions(env.layout, step, rng))
            trace.append(step.rewards[0].tobytes())
            if step.finished[0]:
                break
        return trace

    games = ([play(2 * n + k, np.random.default_rng(n)) for k in (0, 1)] for n in range(_PROBES))
    return any(one != other for one, other in games)


def has_names(env: Env) -> bool:
    """Whether the actions at the start of a game have names."""
    step = env.reset(spawn(0, env.copies))
    return any(
        any(_names(env, step, 0, s).values()) for s in np.flatnonzero(step.acting[0]).tolist()
    )


def replay(env: Env, replays: Sequence[GameRecord]) -> ReplayResult:
    """Play one of `replays` in each of the first copies. Seats that move at once go in order."""
    env_spec = env.layout
    count = len(replays)
    lengths = np.zeros(env.copies, np.int64)
    seeds = np.zeros(env.copies, np.uint64)
    lengths[:count] = [len(each.actions) for each in replays]
    seeds[:count] = np.array([each.seed or 0 for each in replays], np.uint64)
    moves = np.fromiter(itertools.chain.from_iterable(each.actions for each in replays), np.int64)
    starts = lengths.cumsum() - lengths  # Of each copy's part of `moves`.
    moves_made = np.zeros_like(lengths)
    playing = lengths > 0
    over = np.zeros(env.copies, bool)
    returns = np.zeros((env.copies, env_spec.seats))
    recorder = EpisodeRecorder(env_spec, env.copies)
    faults: dict[int, str] = {}
    undecided = np.zeros(env.copies, bool)
    undecided[:count] = [not (each.winner or each.result) for each in replays]
    named = [copy for copy, each in enumerate(replays) if each.names]

    step = env.reset(seeds)
    was_alive = np.zeros(returns.shape, bool)
    first = step.acting[:count].argmax(axis=1)
    pausable = env if isinstance(env, Pausable) else None  # That check is too slow for each step.
    if pausable is not None:
        pausable.stop_restarting()
    for time in itertools.count():
        check_step(env_spec, step, was_alive, time)
        for copy in (each for each in named if playing[each]):
            place = int(moves_made[copy])
            if fault := _read_names(env, step, copy, replays[copy], place, moves[starts[copy] :]):
                faults[copy], playing[copy] = fault, False
        chosen, needed = _next_moves(moves, starts + moves_made, step.acting)
        out_of_moves = playing & (moves_made + np.maximum(needed, 1) > lengths)
        recorder.cut(step, out_of_moves & undecided)
        playing &= ~out_of_moves
        for copy, seat in _illegal(env_spec, step, chosen, playing):
            place = moves_made[copy] + step.acting[copy, :seat].sum()
            faults[copy] = _illegal_move_message(env_spec, step, copy, seat, place, replays[copy])
            playing[copy] = False
        if not playing.any():
            break
        actions = [chosen[:, group.seats] for group in env_spec.groups]
        if pausable is not None:
            pausable.pause(~playing)
        else:  # The rest must play something.
            filler_actions = _random_legal_actions(env_spec, step, np.random.default_rng(0))
            actions = [
                np.where(playing[:, None], *both)
                for both in zip(actions, filler_actions, strict=True)
            ]
        actions = [a.astype(g.actions.type) for a, g in zip(actions, env_spec.groups, strict=True)]
        recorder.decide(step, actions, playing)
        moves_made += np.where(playing, needed, 0)
        was_alive = step.alive.copy()
        step = env.step(actions)
        recorder.observe(step, playing)
        np.add(returns, step.rewards, out=returns, where=playing[:, None])
        over |= playing & step.finished
        playing &= ~step.finished
    for copy in np.flatnonzero(moves_made < lengths).tolist():
        reason = (
            "comes after the end of the game"
            if over[copy]
            else "lacks the other seats' simultaneous moves"
        )
        faults.setdefault(copy, f"move {moves_made[copy] + 1} {reason}")
    return ReplayResult(recorder, returns[:count], over[:count], first, faults)


def fingerprints(frames: Sequence[Array], env_spec: EnvSpec, episodes: Sequence[int]) -> list[int]:
    """A checksum of the observations in each of `episodes`, from each group's sorted `frames`."""
    totals = [0] * len(episodes)
    for own, group in zip(frames, env_spec.groups, strict=True):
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
            # Every seat is given the next move, but only one that acts uses it up.
            chosen[copy, seat] = moves[min(places[copy] + needed[copy], len(moves) - 1)]
            needed[copy] += acting[copy, seat]
    return chosen, needed


def _read_names(
    env: Env, step: Step, copy: int, game: GameRecord, place: int, moves: Array
) -> str | None:
    """Write the `moves` from `place` on that are due in this step, or say why one is no move."""
    seats = np.flatnonzero(step.acting[copy]).tolist()
    for at, seat in zip(range(place, len(game.names)), seats, strict=False):
        names = _names(env, step, copy, seat)
        action = action_named(game.names[at], {a: name or str(a) for a, name in names.items()})
        if action is None:
            legal = brief([name or a for a, name in names.items()])
            return f"move {at + 1} is {brief(game.names[at])}, and not one of the legal {legal}"
        moves[at] = action
    return None


def _names(env: Env, step: Step, copy: int, seat: int) -> dict[int, str | None]:
    return {a: action_name(env, copy, seat, a) for a in _legal(env.layout, step, copy, seat)}


def _legal(env_spec: EnvSpec, step: Step, copy: int, seat: int) -> list[int]:
    index, member = env_spec.place_of(seat)
    masks = step.masks[index]
    (count,) = env_spec.groups[index].actions.choices
    legal = np.arange(count) if masks is None else np.flatnonzero(masks[copy, member])
    return list((legal + _first_action(env_spec, seat)).tolist())


def _illegal(env_spec: EnvSpec, step: Step, chosen: Array, playing: Array) -> list[tuple[int, int]]:
    """The copies and seats whose `chosen` moves cannot be made, with the last first."""
    found: list[tuple[int, int]] = []
    rows = np.flatnonzero(playing)
    for group, masks in zip(env_spec.groups, step.masks, strict=True):
        places, members = np.nonzero(step.acting.take(rows, 0).take(group.seats, 1))
        copies, seats = rows[places], np.take(group.seats, members)
        indices = chosen[copies, seats] - _first_action(env_spec, group.seats[0])
        legal = (indices >= 0) & (indices < group.actions.choices[0])
        if masks is not None:
            legal &= masks[copies, members, np.where(legal, indices, 0)]
        found += zip(copies[~legal].tolist(), seats[~legal].tolist(), strict=True)
    return sorted(found, reverse=True)


def _illegal_move_message(
    env_spec: EnvSpec, step: Step, copy: int, seat: int, place: int, game: GameRecord
) -> str:
    legal_moves = [each + game.first_move for each in _legal(env_spec, step, copy, seat)]
    move = game.actions[place] + game.first_move
    return f"move {place + 1} is {move}, which is illegal. The legal ones are {brief(legal_moves)}"


def _random_legal_actions(env_spec: EnvSpec, step: Step, rng: np.random.Generator) -> list[Array]:
    actions = []
    for group, masks in zip(env_spec.groups, step.masks, strict=True):
        scores = 1 + rng.random((len(group.seats), *group.actions.choices))
        every = scores * (np.ones((len(step.acting), 1, 1)) if masks is None else masks)
        best = every.argmax(axis=2) + _first_action(env_spec, group.seats[0])
        actions.append(best.astype(group.actions.type))
    return actions


def _first_action(env_spec: EnvSpec, seat: int) -> int:
    return int(env_spec.group_of(seat).actions.leaves[0].starts)
