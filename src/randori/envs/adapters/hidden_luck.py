"""Finds luck in a user's `Game` that a search would foresee.

A search plays the game again from its real seed. That is fair only if all the luck is drawn in
`reset`, and shown at once. So pairs of games are begun from random numbers that differ in a single
draw. Where a seat sees no difference between the two, there must be none.
"""

import contextlib
import io
import pickle
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from randori.base.errors import UsageError
from randori.envs.adapters.checked_game import CheckedGame
from randori.envs.game import Game
from randori.envs.game_state import OVER, HiddenChanceError

_GAMES, _MAX_MOVES = 30, 200
_MAX_VARIANTS = 6  # Of each game, if `reset` draws anything.
_WORDS = 624  # A Mersenne Twister's first outputs each follow from one word of its state.
_WAY_OUT = (
    "Use `muzero` or a player that does not search, such as an agent with --simulations 0; or "
    "write the game for OpenSpiel, whose chance a search can draw afresh."
)


class _Turn(NamedTuple):
    mover: int
    view: bytes  # Its observation and legal actions.
    action: int
    rewards: list[float]


def dice_in_step(name: str, source: str = "`rng`") -> UsageError:
    """The error for luck that is drawn in the middle of a game."""
    return HiddenChanceError(
        f"{name} draws from {source} in step(), so a search would see the dice before they are "
        f"thrown. {_WAY_OUT}"
    )


def unrepeatable(name: str) -> UsageError:
    """The error for luck that no seed reaches."""
    return HiddenChanceError(
        f"The same seed and moves gave another game of {name}. Draw only from self.rng, and not in "
        "__init__, and keep nothing from the game before."
    )


def require_no_hidden_luck(referee: CheckedGame, other: CheckedGame) -> None:
    """Raise `HiddenChanceError` if a search would foresee any. These are two copies of the game."""
    draw = np.random.default_rng(0)
    for seed in range(_GAMES):
        words, picks = draw.integers(2**32, size=_WORDS, dtype=np.uint32), draw.random(_MAX_MOVES)
        used = _begin(referee, words, seed)
        before, turns = _global_states(), _play(referee, picks)
        drew = _global_states() != before
        _begin(other, words, seed)
        before = _global_states()
        if _play(other, picks) != turns:
            raise unrepeatable(referee.name)
        if drew and _global_states() != before:  # Just once, it may have been another thread.
            raise dice_in_step(referee.name, "`random` or `np.random`")
        for _ in range(_MAX_VARIANTS if used else 1):
            variant = draw.integers(2**32, size=_WORDS, dtype=np.uint32)
            same = np.flatnonzero(np.arange(used) != draw.integers(max(used, 1)))
            variant[same] = words[same]
            # The seed differs too, for a game that spawns generators of its own.
            pair = (words, seed), (variant, int(draw.integers(2**62)))
            if used and (unseen := _unseen_attribute(referee, *pair)):
                raise _drawn_ahead(referee.name, f", and keeps it in `{unseen}`")
            _begin(referee, *pair[1])
            if _part_unseen(turns, _play(referee, picks)):
                raise _drawn_ahead(referee.name, "")


def _drawn_ahead(name: str, place: str) -> UsageError:
    return HiddenChanceError(
        f"{name} draws luck in reset() that its observation does not show{place}. A search would "
        f"foresee it. If every seat may know it, put it in the observation. {_WAY_OUT}"
    )


def _begin(referee: CheckedGame, words: Any, seed: int) -> int:
    """Begin a game whose random numbers come from `words`, and say how many of them it drew."""
    source = np.random.MT19937(seed)
    source.state = {"bit_generator": "MT19937", "state": {"key": words, "pos": 0}}
    referee.start_with(np.random.Generator(source))
    after = source.state["state"]
    return int(after["pos"]) if np.array_equal(after["key"], words) else _WORDS


def _play(referee: CheckedGame, picks: Any) -> list[_Turn]:
    """Play on by `picks` [move], each from 0 to 1, and refuse any draw on the way."""
    before, turns = _generator_states(referee.game), []
    for pick in picks:
        if referee.mover == OVER:
            break
        mover, view = referee.mover, _view(referee)
        action = sorted(referee.legal)[int(pick * len(referee.legal))]
        turns.append(_Turn(mover, view, action, referee.play(action)))
    for name, state in _generator_states(referee.game).items():
        if before.get(name) != state:
            raise dice_in_step(referee.name, f"`{name}`")
    return turns


def _part_unseen(one: list[_Turn], other: list[_Turn]) -> bool:
    """Whether two games go different ways after looking the same at some seat's first turn."""
    seated = set()
    for time, (mine, theirs) in enumerate(zip(one, other, strict=False)):
        looks_same = (mine.mover, mine.view) == (theirs.mover, theirs.view)
        if looks_same and mine.mover not in seated and one[time:] != other[time:]:
            return True
        if mine.action != theirs.action:
            break
        seated.add(mine.mover)
    return False


def _unseen_attribute(
    referee: CheckedGame, start: tuple[Any, int], variant: tuple[Any, int]
) -> str | None:
    """An attribute that tells two starts apart, if they look the same.

    This finds luck that random play seldom reaches.
    """

    def look(words: Any, seed: int) -> tuple[tuple[int, bytes], dict[str, bytes]]:
        _begin(referee, words, seed)
        game, kept = referee.game, {}
        for name, value in vars(game).items():
            with contextlib.suppress(Exception):  # What cannot be pickled can show only in play.
                kept[name] = _as_bytes(value, lambda part: part is game or part is game.rng)
        return (referee.mover, _view(referee)), kept

    (view, first), (_, again), (other_view, other) = look(*start), look(*start), look(*variant)
    if view != other_view:
        return None
    # One that differs between equal starts, such as a count of games, is no luck.
    return next((name for name in first if first[name] == again.get(name) != other.get(name)), None)


def _view(referee: CheckedGame) -> bytes:
    return repr((_plain(referee.observation), sorted(referee.legal))).encode()


def _plain(observation: Any) -> Any:
    if isinstance(observation, dict):
        return [(str(key), _plain(observation[key])) for key in sorted(observation, key=str)]
    try:
        return (np.asarray(observation, float) + 0.0).tobytes().hex()
    except (TypeError, ValueError):  # Its parts have different shapes.
        return [_plain(part) for part in observation]


def _as_bytes(value: Any, left_out: Callable[[Any], bool]) -> bytes:
    class Pickler(pickle.Pickler):
        def persistent_id(self, part: Any) -> Any:
            if isinstance(part, set | frozenset):  # Their order is no part of them.
                return str(sorted(map(repr, part)))
            return "" if left_out(part) else None

    Pickler(written := io.BytesIO()).dump(value)
    return written.getvalue()


def _global_states() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))  # noqa: NPY002


def _generator_states(game: Game) -> dict[str, bytes]:
    kinds = np.random.Generator, np.random.RandomState
    return {
        name: pickle.dumps(value)
        for name, value in vars(game).items()
        if isinstance(value, kinds) or type(value) is random.Random
    }
