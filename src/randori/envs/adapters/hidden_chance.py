"""A test for hidden randomness in a user's `Game`, which a search would foresee.

A search plays the game again from its real seed. That is fair only if all randomness is drawn in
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
_ADVICE = (
    "Use `muzero` or a player that does not search, such as an agent with --simulations 0; or "
    "write the game for OpenSpiel, whose chance nodes a search can resample."
)


class _Turn(NamedTuple):
    mover: int
    obs: bytes  # Its observation and legal actions.
    action: int
    rewards: list[float]


def chance_in_step(name: str, source: str = "`rng`") -> UsageError:
    """The error for randomness that is drawn in the middle of a game."""
    return HiddenChanceError(
        f"{name} draws from {source} in step(), so a search would know random outcomes in "
        f"advance. {_ADVICE}"
    )


def unrepeatable(name: str) -> UsageError:
    """The error for randomness that no seed reaches."""
    return HiddenChanceError(
        f"The same seed and moves gave a different game of {name}. Draw random numbers only from "
        "self.rng, never in __init__, and keep no state from the previous game."
    )


def require_no_hidden_chance(checked: CheckedGame, other: CheckedGame) -> None:
    """Raise `HiddenChanceError` if a search would foresee any. These are two copies of the game."""
    rng = np.random.default_rng(0)
    for seed in range(_GAMES):
        words, picks = rng.integers(2**32, size=_WORDS, dtype=np.uint32), rng.random(_MAX_MOVES)
        used = _begin(checked, words, seed)
        before, turns = _global_states(), _play(checked, picks)
        drew = _global_states() != before
        _begin(other, words, seed)
        before = _global_states()
        if _play(other, picks) != turns:
            raise unrepeatable(checked.name)
        if drew and _global_states() != before:  # Just once, it may have been another thread.
            raise chance_in_step(checked.name, "`random` or `np.random`")
        for _ in range(_MAX_VARIANTS if used else 1):
            variant = rng.integers(2**32, size=_WORDS, dtype=np.uint32)
            same = np.flatnonzero(np.arange(used) != rng.integers(max(used, 1)))
            variant[same] = words[same]
            # The seed differs too, for a game that spawns generators of its own.
            pair = (words, seed), (variant, int(rng.integers(2**62)))
            if used and (unseen := _unseen_attribute(checked, *pair)):
                raise _drawn_ahead(checked.name, f", and keeps it in `{unseen}`")
            _begin(checked, *pair[1])
            if _diverge_unseen(turns, _play(checked, picks)):
                raise _drawn_ahead(checked.name, "")


def _drawn_ahead(name: str, place: str) -> UsageError:
    return HiddenChanceError(
        f"{name} draws random values in reset() that its observation does not show{place}. A "
        "search would know them in advance. If they are not secret, put them in the observation. "
        f"{_ADVICE}"
    )


def _begin(checked: CheckedGame, words: Any, seed: int) -> int:
    """Begin a game whose random numbers come from `words`, and say how many of them it drew."""
    source = np.random.MT19937(seed)
    source.state = {"bit_generator": "MT19937", "state": {"key": words, "pos": 0}}
    checked.start_with(np.random.Generator(source))
    after = source.state["state"]
    return int(after["pos"]) if np.array_equal(after["key"], words) else _WORDS


def _play(checked: CheckedGame, picks: Any) -> list[_Turn]:
    """Play on by `picks` [move], each from 0 to 1, and refuse any draw on the way."""
    before, turns = _generator_states(checked.game), []
    for pick in picks:
        if checked.mover == OVER:
            break
        mover, obs = checked.mover, _observed(checked)
        action = sorted(checked.legal)[int(pick * len(checked.legal))]
        turns.append(_Turn(mover, obs, action, checked.play(action)))
    for name, state in _generator_states(checked.game).items():
        if before.get(name) != state:
            raise chance_in_step(checked.name, f"`{name}`")
    return turns


def _diverge_unseen(one: list[_Turn], other: list[_Turn]) -> bool:
    """Whether two games go different ways after looking the same at some seat's first turn."""
    seated = set()
    for time, (mine, theirs) in enumerate(zip(one, other, strict=False)):
        looks_same = (mine.mover, mine.obs) == (theirs.mover, theirs.obs)
        if looks_same and mine.mover not in seated and one[time:] != other[time:]:
            return True
        if mine.action != theirs.action:
            break
        seated.add(mine.mover)
    return False


def _unseen_attribute(
    checked: CheckedGame, start: tuple[Any, int], variant: tuple[Any, int]
) -> str | None:
    """An attribute that tells two starts apart, if they look the same.

    This finds randomness that random play seldom reaches.
    """

    def inspect_start(words: Any, seed: int) -> tuple[tuple[int, bytes], dict[str, bytes]]:
        _begin(checked, words, seed)
        game, kept = checked.game, {}
        for name, value in vars(game).items():
            with contextlib.suppress(Exception):  # What cannot be pickled can show only in play.
                kept[name] = _as_bytes(value, lambda part: part is game or part is game.rng)
        return (checked.mover, _observed(checked)), kept

    (obs, first), (_, again), (other_obs, other) = (
        inspect_start(*start),
        inspect_start(*start),
        inspect_start(*variant),
    )
    if obs != other_obs:
        return None
    # One that differs between equal starts, such as a count of games, is not random.
    return next((name for name in first if first[name] == again.get(name) != other.get(name)), None)


def _observed(checked: CheckedGame) -> bytes:
    return repr((_plain(checked.observation), sorted(checked.legal))).encode()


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
