"""Discrete actions with any number of parts, as the one flat choice that a search needs."""

import math

import numpy as np

from randori.base.errors import UsageError
from randori.base.types import Array
from randori.envs.forms import Form
from randori.players.codecs import ActionCodec

_MOST_MOVES, _MOST_COMBINED = 20_000, 1024


class Moves:
    """A move is a value for every part. They are counted from 0, with the last part fastest."""

    def __init__(self, form: Form) -> None:
        self._form, self._codec = form, ActionCodec(form)
        if self._codec.gaussians:
            raise UsageError("A search cannot list continuous actions. Use `ppo` or `impala`.")
        self.count = math.prod(form.choices)
        if self.count > (most := _MOST_MOVES if len(form.choices) == 1 else _MOST_COMBINED):
            count = f"{self.count:,}" if self.count < 10**12 else "over a trillion"
            raise UsageError(
                f"These actions make {count} moves, and a search takes {most:,} at most. Use `ppo` "
                "or `impala`."
            )
        varied = [count for count in form.choices if count > 1] or [1]
        self._parts = np.zeros((self.count, len(form.choices)), np.int64)  # [move, part]
        if self.count > 1:
            self._parts[:, np.array(form.choices) > 1] = (
                np.indices(varied).reshape(len(varied), -1).T
            )
        self._strides = self.count // np.cumprod(form.choices)
        self._columns = self._parts + form.edges[:-1]  # Of a mask.
        self._actions = self._codec.decode(self._parts)

    def legal(self, masks: Array | None, rows: int) -> Array:
        """[row, move] true where every part is legal under `masks` [row, action]."""
        if masks is None:
            return np.ones((rows, self.count), bool)
        return masks if len(self._strides) == 1 else np.asarray(masks[:, self._columns].all(axis=2))

    def actions(self, moves: Array) -> Array:
        """The environment's own actions [row, ...] for `moves` [row]."""
        return self._actions[moves]

    def of(self, actions: Array) -> Array:
        """The moves [row] that `actions` [row, ...] are."""
        return np.asarray(self._form.indices(actions) @ self._strides)

    def by_choice(self, odds: Array) -> object:
        """Each part's own probabilities under `odds` [move], nested as the space is."""
        weights = odds.astype(float).repeat(len(self._strides))
        return self._codec.by_choice(np.bincount(self._columns.ravel(), weights))
