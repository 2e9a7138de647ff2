"""The form in which `mcts` and `minimax` take a compiled game's positions.

One search's positions lie in one array, and each is known by its address. Making an array for each
would double the cost of a search, since Numba counts every reference to it.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from randori.base.kernels import share_methods
from randori.base.types import Array
from randori.envs.chance import Span, span_of
from randori.envs.compiled_games import kernels

# The first records of the array. The header's `mover` is the number of records in use.
_HEADER, _PLAYOUT, _ROOT = range(3)


class KernelState(NamedTuple):
    """The part of `GameState` that searches use. Only kernels can call its methods.

    A position from `playout` is good until the next. If the search `is_depth_first`, one from
    `sample` is good until the next `sample` of its parent, and otherwise for the whole search.
    """

    dtype: np.dtype  # Of a record.
    address: int  # Of the array.
    size: int
    place: int  # Of this position in it.
    is_depth_first: bool

    def at(self, place: int) -> Any:
        return _record_at(self.dtype, self.address, place)

    def copied_to(self, place: int) -> "KernelState":
        if place >= self.size:
            raise MemoryError("The search has made more positions than it asked for.")
        _copy_record(self.at(place), self.at(self.place))
        return KernelState(self.dtype, self.address, self.size, place, self.is_depth_first)

    def mover(self) -> int:
        return int(self.at(self.place)["mover"])

    def legal(self) -> list[int]:
        mask = self.at(self.place)["mask"]
        actions = [0] * len(mask)
        count = 0
        for action in range(len(mask)):
            actions[count] = action
            count += mask[action] != 0
        del actions[count:]
        return actions

    def sample(self, action: int, draw: float) -> "KernelState":
        header = self.at(_HEADER)
        after = self.copied_to(self.place + 1 if self.is_depth_first else header["mover"])
        header["mover"] += 1
        kernels.move(after.at(after.place), action, draw)
        return after

    def span(self) -> Span:
        return span_of(self.at(self.place)["chance"])

    def payoff(self, seat: int) -> float:
        return float(self.at(self.place)["returns"][seat])

    def playout(self, rng_states: Array, row: int) -> "KernelState":
        last = self.copied_to(_PLAYOUT)
        kernels.play_out(last.at(_PLAYOUT), rng_states, row)
        return last


share_methods(KernelState, "legal", forceinline=True)
share_methods(
    KernelState,
    *("at", "copied_to", "mover", "sample", "span", "payoff", "playout"),
    forceinline=True,
    _nrt=False,
)


def kernel_state(root: Array, room: int, is_depth_first: bool) -> tuple[KernelState, Array]:
    """The position `root` [1] with `room` for more, and their array, which the caller must keep."""
    records = np.empty(_ROOT + 1 + room, root.dtype)
    records[_ROOT] = root[0]
    records[_HEADER]["mover"] = _ROOT + 1
    address = records.ctypes.data
    return KernelState(records.dtype, address, len(records), _ROOT, is_depth_first), records


@intrinsic  # type: ignore[untyped-decorator]
def _record_at(_: Any, dtype: Any, address: Any, place: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = builder.inttoptr(arguments[1], context.get_value_type(signature.return_type))
        return builder.gep(first, [arguments[2]])

    return dtype.dtype(dtype, address, place), generate


@intrinsic  # type: ignore[untyped-decorator]
def _copy_record(_: Any, target: Any, source: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        size = context.get_constant(types.intp, target.size)
        cgutils.raw_memmove(builder, *arguments, size, 1, align=8)
        return context.get_dummy_value()

    return types.void(target, source), generate
