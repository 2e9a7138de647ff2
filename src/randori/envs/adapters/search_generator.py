"""The `rng` of the copies of a user's `Game` in which searches look ahead."""

import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from randori.envs import chance

_MAX_PICKS = 4  # Integers in one call that are each picked from the move's draw.


class SearchGenerator(np.random.Generator):
    """A NumPy generator whose numbers come from the draw of the move in hand.

    `integers`, `choice` and `random` take their part of the draw, so a search learns how likely the
    outcome was. Any other method gets a new generator that the draw seeds. To repeat a move of the
    real game, every call is passed to a generator with that game's seed.

    All the copies of a game hold this one object.
    """

    def __init__(self) -> None:
        super().__init__(np.random.PCG64(0))
        self._chance = [0.0] * chance.CHANCE_SIZE
        self._source: np.random.Generator | None = None
        self._draw = 0.0
        self._is_used = False

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def begin(self, source: np.random.Generator | float) -> None:
        """Begin a move, with a draw or with a generator."""
        self._is_used = False
        if isinstance(source, float):
            self._source, self._draw = None, source
        else:
            self._source = source

    def span(self) -> chance.Span:
        """The draws that would have given the same numbers in this move."""
        return chance.span_of(self._chance) if self._is_used else chance.CERTAIN

    def integers(
        self, low: Any, high: Any = None, size: Any = None, *more: Any, **named: Any
    ) -> Any:
        first, end = (0, low) if high is None else (low, high)
        if self._source is None and not more and _are_integers(first, end):
            count = int(end) - int(first) + bool(named.get("endpoint"))
            if count > 0 and named.keys() <= {"endpoint"}:
                if size is None:
                    return np.int64(first + chance.pick(self._started(), count))
                if (picks := self._picks(count, size)) is not None:
                    return first + picks
        return self._generator().integers(low, high, size, *more, **named)

    def choice(
        self,
        a: Any,
        size: Any = None,
        replace: bool = True,
        p: Any = None,
        *more: Any,
        **named: Any,
    ) -> Any:
        if self._source is None and size is None and not (more or named):
            options = np.asarray(a)
            count = len(options) if options.ndim else int(a)
            if count > 0 and (p is None or len(p) == count):
                started = self._started()
                index = (
                    chance.pick(started, count) if p is None else chance.pick_weighted(started, p)
                )
                return options[index] if options.ndim else index
        return self._generator().choice(a, size, replace, p, *more, **named)

    def random(self, *arguments: Any, **named: Any) -> Any:
        if self._source is None and not (arguments or named):
            return chance.pick_real(self._started())
        return self._generator().random(*arguments, **named)

    @property
    def bit_generator(self) -> np.random.BitGenerator:
        return self._generator().bit_generator

    def _picks(self, count: int, size: Any) -> Any:
        """An array of `size` whole numbers below `count`, if those are few."""
        total = math.prod(np.atleast_1d(size).tolist())
        if total > _MAX_PICKS:
            return None
        picks = [chance.pick(self._started(), count) for _ in range(total)]
        return np.array(picks, np.int64).reshape(size)

    def _started(self) -> chance.Chance:
        if not self._is_used:
            self._is_used = True
            chance.begin(self._chance, self._draw)
        return self._chance

    def _generator(self) -> np.random.Generator:
        if self._source is None:
            self._source = np.random.default_rng(int(chance.pick_real(self._started()) * 2**53))
        return self._source


def _are_integers(first: Any, end: Any) -> bool:
    return isinstance(first, int | np.integer) and isinstance(end, int | np.integer)


def _forwarding(name: str) -> Callable[..., Any]:
    def method(self: SearchGenerator, *arguments: Any, **named: Any) -> Any:
        return getattr(self._generator(), name)(*arguments, **named)

    return method


for _name in vars(np.random.Generator):
    if not _name.startswith("_") and _name not in vars(SearchGenerator):
        setattr(SearchGenerator, _name, _forwarding(_name))
