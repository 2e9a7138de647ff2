"""A test for randomness that a compiled game keeps in its position and does not show.

A search copies the position, and would foresee it. So different outcomes of one random event, a
start or a move, are compared. If their attributes differ, each seat must see a difference. Where
there are too many outcomes for two to look alike, each number that differs must show on its own.
"""

import itertools
from collections.abc import Hashable

import numpy as np

from randori.base.errors import BrokenEnvError
from randori.envs.compiled_games.definition import Definition
from randori.envs.compiled_games.position import CompiledPosition
from randori.envs.game_state import OVER, HiddenChanceError

_STARTS, _GAMES, _MAX_MOVES = 64, 30, 200
_MAX_EVENTS = 150  # Random moves whose outcomes are compared.
_DRAWS = 32  # Of one such move.
_MIN_LISTED_PROB = 1 / 200  # Outcomes that are less likely seldom come up twice.
_MAX_NUMBERS = 64  # Tried on their own, in one comparison.
_MAX_FOLLOWED = 12  # Moves for which two outcomes are followed, to reach the other seats.


def require_no_hidden_chance(definition: Definition) -> None:
    """Raise `HiddenChanceError` if a search would foresee any."""
    rng = np.random.default_rng(0)
    seeds = range(_STARTS if definition.has_random_start else 1)
    starts = [CompiledPosition.start(definition, seed) for seed in seeds]
    kinds = len({start.knowledge() for start in starts})
    _compare(starts, "reset", kinds > _STARTS // 2, rng)
    if not definition.names & {"rng", "random"}:
        return
    events = []
    for position in itertools.islice(itertools.cycle(starts), _GAMES):
        for _ in range(_MAX_MOVES):
            action, draw = int(rng.choice(position.legal())), rng.random()
            after = position.sample(action, draw)
            if position.sample(action, draw).knowledge() != after.knowledge():
                raise HiddenChanceError(
                    f"The same move gave different positions of {definition.name}, {after.line}. "
                    "Draw random numbers only from self.rng."
                )
            if _prob(after) < 1:
                events.append((position, action))
            position = after
            if position.mover() == OVER:
                break
    for index in rng.permutation(len(events))[:_MAX_EVENTS]:
        position, action = events[index]
        draws = (np.arange(_DRAWS) + rng.random(_DRAWS)) / _DRAWS
        outcomes = [position.sample(action, draw) for draw in draws]
        _compare(outcomes, "step", min(map(_prob, outcomes)) < _MIN_LISTED_PROB, rng)


def _compare(
    outcomes: list[CompiledPosition], method: str, are_many: bool, rng: np.random.Generator
) -> None:
    """Raise if these `outcomes` of one call of `method` differ in a way that a seat cannot see."""
    distinct = list({_attributes(each): each for each in outcomes if each.mover() != OVER}.values())
    if len(distinct) < 2:
        return
    by_look: dict[Hashable, CompiledPosition] = {}
    for outcome in distinct:
        _require_shown(by_look.setdefault(_look(outcome), outcome), outcome, method)
    one, other = (distinct[index] for index in rng.permutation(len(distinct))[:2])
    if are_many:
        _try_each_number(one, other, method, rng)
    _follow(one, other, method, rng)


def _try_each_number(
    one: CompiledPosition, other: CompiledPosition, method: str, rng: np.random.Generator
) -> None:
    """Copy each number in which they differ from `other` to `one`, which must then look changed."""
    key, look = one.definition.key, _look(one)
    own, theirs = one.records[key], other.records[key]
    # An observation may round a float, so a small difference need not show.
    places = [
        (name, tuple(place))
        for name in one.definition.attributes
        for place in np.argwhere(own[name] != theirs[name])
        if own[name].dtype.kind != "f" or not np.isclose(own[name], theirs[name], 1e-4)[*place]
    ]
    for index in rng.permutation(len(places))[:_MAX_NUMBERS]:
        name, place = places[index]
        mixed = one.copy(one.line)
        mixed.records[key][name][place] = theirs[name][place]
        try:
            is_shown = _look(mixed.with_turn()) != look
        except BrokenEnvError:  # No game leads here, and the rules noticed the number.
            is_shown = True
        if not is_shown:
            _require_shown(one, mixed, method)


def _follow(
    one: CompiledPosition, other: CompiledPosition, method: str, rng: np.random.Generator
) -> None:
    """Make the same moves in both, and compare what each other seat sees at its first turn."""
    seated = {one.mover()}
    for _ in range(_MAX_FOLLOWED):
        shared = sorted(set(one.legal()) & set(other.legal()))
        if len(seated) == one.definition.seats or one.mover() != other.mover() or not shared:
            return
        action, draw = int(rng.choice(shared)), rng.random()
        one, other = one.sample(action, draw), other.sample(action, draw)
        if one.mover() not in (OVER, *seated) and _look(one) == _look(other):
            _require_shown(one, other, method)
        seated |= {one.mover()} - {OVER}


def _require_shown(one: CompiledPosition, other: CompiledPosition, method: str) -> None:
    """Raise if these positions, which look the same, are not."""
    definition = one.definition
    own, theirs = one.records[definition.key], other.records[definition.key]
    for name in definition.attributes:
        if own[name].tobytes() != theirs[name].tobytes():
            raise HiddenChanceError(
                f"{definition.name}.{method}() leaves a random value in `{name}` that seat "
                f"{one.mover()} is not shown {one.line}, so a search would know it in advance. "
                "Put it in the observation, or draw it only in the move that uses it. Or use "
                "`muzero`, or an agent with --simulations 0."
            )


def _prob(outcome: CompiledPosition) -> float:
    low, high = outcome.span()
    return high - low


def _attributes(position: CompiledPosition) -> bytes:
    return bytes(position.records[position.definition.key].tobytes())


def _look(position: CompiledPosition) -> Hashable:
    """All that the mover is shown."""
    if position.mover() == OVER:
        return None
    return position.mover(), position.observation().tobytes(), tuple(position.legal())
