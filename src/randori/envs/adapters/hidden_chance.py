"""A test for hidden randomness in a user's `Game`, which a search would foresee.

A search makes its own draws for the moves that it tries, but begins from the real position. That is
fair only if whatever `reset` or a move draws is shown at once. So pairs of games are played with
random numbers that differ in a single draw. Where a seat sees no difference between the two, there
must be none, other than one that changes no probability, such as the order of a pile that is drawn
from at random.
"""

import collections
import contextlib
import io
import pickle
import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from randori.base.errors import UsageError
from randori.base.types import Array
from randori.envs.adapters.checked_game import CheckedGame
from randori.envs.adapters.search_generator import SearchGenerator
from randori.envs.adapters.values import as_bytes
from randori.envs.game import Game
from randori.envs.game_state import OVER, HiddenChanceError, after_moves, failure_in_search

_GAMES, _MAX_MOVES = 30, 200
_VARIANTS = 6  # Of each game that draws anything.
_WORDS = 624  # A Mersenne Twister's first outputs each follow from one word of its state.
_MIN_LISTED_PROB = 1e-3  # A move with a rarer outcome has too many to replay the game for each.
_ROUNDING = 1e-12  # Of the ends of a span.
_ADVICE = (
    "If they are not secret, put them in the observation, or draw each in the step that uses it, "
    "from a sorted pile. Otherwise use ismcts:N with a resample() method, `muzero`, or an agent "
    "with --simulations 0."
)


class _Turn(NamedTuple):
    mover: int
    obs: bytes  # Its observation and legal actions.
    action: int
    rewards: list[float]


class _Script(NamedTuple):
    """All that decides a game. Time 0 is `reset`, and time t the t-th move."""

    words: Array  # [time, word] the state of the generator
    seed: int  # For any generators that the game spawns.
    picks: Array  # [move] from 0 to 1, among the legal actions


def unrepeatable(name: str, seed: int | None = None, moves: Sequence[int] = ()) -> UsageError:
    """The error for randomness that no seed reaches."""
    where = "" if seed is None else f", {after_moves(moves, seed)}"
    return HiddenChanceError(
        f"The same seed and moves gave a different game of {name}{where}. Draw random numbers only "
        "from self.rng, never in __init__, and keep no state from the previous game."
    )


def require_no_hidden_chance(checked: CheckedGame, other: CheckedGame) -> None:
    """Raise `HiddenChanceError` if a search would foresee any. These are two copies of the game."""
    rng = np.random.default_rng(0)
    # Attributes that tell apart starts that look the same, and those seen to change no probability.
    suspects, harmless = list[str](), set[str]()
    for seed in range(_GAMES):
        script = _random_script(seed, rng)
        turns, used = _play_twice(checked, other, script)
        for _ in range(_VARIANTS if any(used) else 1):
            # Each size of draw is as likely to be tried, so that dice do not crowd out a shuffle.
            size = rng.choice(sorted(set(used) - {0}) or [0])
            time = int(rng.choice(np.flatnonzero(np.equal(used, size)))) if size else 0
            variant = _variant(script, time, size, rng)
            unseen = _unseen_attributes(checked, script, variant) if size and not time else []
            suspects += unseen
            varied = _play(checked, variant)[0]
            if (move := _first_unseen_divergence(turns, varied, time)) is None:
                continue
            probs = _outcome_probs(checked, script, turns[: move + 1])
            if probs is None or probs != _outcome_probs(checked, variant, varied[: move + 1]):
                raise _drawn_ahead(checked.name, time, unseen)
            harmless.update(unseen)
    if unseen := [name for name in suspects if name not in harmless]:
        raise _drawn_ahead(checked.name, 0, unseen)


def require_no_other_generator(checked: CheckedGame, other: CheckedGame) -> None:
    """Raise `HiddenChanceError` if moves draw from anything but `rng`, which a search replaces."""
    rng = np.random.default_rng(0)
    for seed in range(_GAMES):
        _play_twice(checked, other, _random_script(seed, rng))


def _random_script(seed: int, rng: np.random.Generator) -> _Script:
    words = rng.integers(2**32, size=(_MAX_MOVES + 1, _WORDS), dtype=np.uint32)
    return _Script(words, seed, rng.random(_MAX_MOVES))


def _play_twice(
    checked: CheckedGame, other: CheckedGame, script: _Script
) -> tuple[list[_Turn], list[int]]:
    """A game's turns and the words [time] that it drew, if `script` alone decides them."""
    turns, used, drew_globally = _play(checked, script)
    again, _, drew_again = _play(other, script)
    if again != turns:
        raise unrepeatable(checked.name)
    if drew_globally and drew_again:  # Just once, it may have been another thread.
        raise _other_generator(checked.name, "`random` or `np.random`")
    return turns, used


def _variant(script: _Script, time: int, used: int, rng: np.random.Generator) -> _Script:
    """`script`, with one of the first `used` words at `time` changed, and all the later ones."""
    words = script.words.copy()
    changed = np.arange(_WORDS) >= used
    changed[rng.integers(max(used, 1))] = True
    words[time, changed] = rng.integers(2**32, size=changed.sum(), dtype=np.uint32)
    return _Script(words, script.seed if time else int(rng.integers(2**62)), script.picks)


def _drawn_ahead(name: str, time: int, attributes: Sequence[str]) -> UsageError:
    place = f", and keeps them in `{attributes[0]}`" if attributes else ""
    return HiddenChanceError(
        f"{name} draws random values in {'step' if time else 'reset'}() that its observation does "
        f"not show{place}. A search would know them in advance. {_ADVICE}"
    )


def _other_generator(name: str, source: str) -> UsageError:
    return HiddenChanceError(
        f"{name} draws from {source} in step(), so a search would know random outcomes in "
        "advance. Draw only from self.rng."
    )


def _source(script: _Script) -> np.random.MT19937:
    source = np.random.MT19937(script.seed)
    _load(source, script.words[0])
    return source


def _begin(checked: CheckedGame, script: _Script) -> np.random.MT19937:
    source = _source(script)
    checked.start_with(np.random.Generator(source))
    return source


def _load(source: np.random.MT19937, words: Any) -> None:
    source.state = {"bit_generator": "MT19937", "state": {"key": words.tolist(), "pos": 0}}


def _words_used(source: np.random.MT19937, words: Array) -> int:
    state = source.state["state"]
    return int(state["pos"]) if state["key"][0] == words[0] else _WORDS


def _play(checked: CheckedGame, script: _Script) -> tuple[list[_Turn], list[int], bool]:
    """A game's turns, the words [time] that it drew, and whether a move used a global generator."""
    source, turns = _begin(checked, script), []
    used = [_words_used(source, script.words[0])]
    own_before, global_before = _generator_states(checked.game), _global_states()
    for pick, words in zip(script.picks.tolist(), script.words[1:], strict=True):
        if checked.mover == OVER:
            break
        mover, obs = checked.mover, _observed(checked)
        action = checked.legal[int(pick * len(checked.legal))]
        _load(source, words)
        turns.append(_Turn(mover, obs, action, _move(checked, action)))
        used.append(_words_used(source, words))
    for name, state in _generator_states(checked.game).items():
        if own_before.get(name) != state:
            raise _other_generator(checked.name, f"`{name}`")
    return turns, used, _global_states() != global_before


def _move(checked: CheckedGame, action: int) -> list[float]:
    try:
        return checked.play(action)
    except Exception as error:
        raise failure_in_search(checked.name, checked.history, None, error) from error


def _first_unseen_divergence(one: list[_Turn], other: list[_Turn], start: int) -> int | None:
    """The move at which two games part after looking the same at a seat's first turn, if any.

    Turns before `start` do not count as first.
    """
    seated = set()
    for time in range(start, min(len(one), len(other))):
        mine, theirs = one[time], other[time]
        looks_same = (mine.mover, mine.obs) == (theirs.mover, theirs.obs)
        if looks_same and mine.mover not in seated and one[time:] != other[time:]:
            moves = range(time, len(one))
            return next(move for move in moves if _result(one, move) != _result(other, move))
        if mine.action != theirs.action:
            break
        seated.add(mine.mover)
    return None


def _result(turns: list[_Turn], move: int) -> tuple[list[float], list[tuple[int, bytes]]]:
    """A move's rewards, and the next mover and its observation unless the game has ended."""
    return turns[move].rewards, [(each.mover, each.obs) for each in turns[move + 1 : move + 2]]


def _outcome_probs(
    checked: CheckedGame, script: _Script, turns: list[_Turn]
) -> dict[Any, float] | None:
    """The probability of each visible result of the last of `turns`, if they can be listed."""
    probs: dict[Any, float] = collections.defaultdict(float)
    rng, covered = SearchGenerator(), 0.0
    while covered < 1 - _ROUNDING:
        source = _source(script)
        rng.begin(np.random.Generator(source))
        checked.start_with(rng)
        for turn, words in zip(turns[:-1], script.words[1:], strict=False):
            _load(source, words)
            checked.play(turn.action)
        rng.begin(covered + _ROUNDING)
        rewards = _move(checked, turns[-1].action)
        low, covered = rng.span()
        if covered - low < _MIN_LISTED_PROB:
            return None
        shown = b"" if checked.mover == OVER else _observed(checked)
        probs[*rewards, checked.mover, shown] += covered - low
    return {result: round(prob, 9) for result, prob in probs.items()}


def _unseen_attributes(checked: CheckedGame, start: _Script, variant: _Script) -> list[str]:
    """The attributes that tell two starts apart, if they look the same.

    This finds randomness that random play seldom reaches.
    """

    def inspect_start(script: _Script) -> tuple[tuple[int, bytes], dict[str, bytes]]:
        _begin(checked, script)
        game, kept = checked.game, {}
        for name, value in vars(game).items():
            with contextlib.suppress(Exception):  # What cannot be pickled can show only in play.
                kept[name] = _pickled(value, lambda part: part is game or part is game.rng)
        return (checked.mover, _observed(checked)), kept

    (obs, first), (_, again), (other_obs, other) = (
        inspect_start(start),
        inspect_start(start),
        inspect_start(variant),
    )
    if obs != other_obs:
        return []
    # One that differs between equal starts, such as a count of games, is not random.
    return [name for name in first if first[name] == again.get(name) != other.get(name)]


def _observed(checked: CheckedGame) -> bytes:
    return as_bytes(checked.observation) + repr(checked.legal).encode()


def _pickled(value: Any, left_out: Callable[[Any], bool]) -> bytes:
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
        if value is not game.rng and (isinstance(value, kinds) or type(value) is random.Random)
    }
