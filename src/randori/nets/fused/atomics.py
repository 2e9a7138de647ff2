"""Counters by which two threads hand each other work without leaving their kernels.

Waking a sleeping thread takes longer than a small minibatch does. So a thread that waits here
spins on its counter for a while first, and only then sleeps, which frees the core if its partner
has been kept waiting for one.
"""

import ctypes
import sys
import threading
import time
from typing import Any

import numpy as np
from llvmlite import binding
from numba.core import cgutils, config, types

from randori.base.kernels import inner, lean_kernel, llvm_kernel
from randori.base.types import Array

_STRIDE = 16  # Each counter has cache lines of its own.
_MAX_SPINS = 0 if config.DISABLE_JIT else 400_000  # Roughly 200 microseconds.

# Both calls take 0 to mean the shortest wait that they can do. Kernels are cached with the name.
if sys.platform == "win32":
    _system = ctypes.windll.kernel32.Sleep
else:
    _system = ctypes.CDLL(None).usleep
binding.add_symbol("randori_sleep", ctypes.cast(_system, ctypes.c_void_p).value)
_sleep: Any = types.ExternalFunction("randori_sleep", types.void(types.uint32))
if config.DISABLE_JIT:
    _sleep = time.sleep
_lock = threading.Lock()


def counters(count: int) -> Array:
    """An array of `count` counters, all at 0."""
    return np.zeros((count, _STRIDE), np.int64)


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    place = [arguments[1], arguments[1].type(0)]
    return cgutils.get_item_pointer(context, builder, signature.args[0], array, place)


def _plain_read(signals: Array, which: int) -> int:
    return int(signals[which, 0])


def _plain_raise_to(signals: Array, which: int, value: int) -> bool:
    with _lock:
        before = _plain_read(signals, which)
        signals[which, 0] = max(before, value)
    return before < value


@llvm_kernel(_plain_read)
def read(typer: Any, signals: Any, which: Any) -> Any:
    """A counter's value. All that was written before it was raised to that can then be seen."""

    def generate(context: Any, builder: Any, *call: Any) -> Any:
        return builder.load_atomic(_address(context, builder, *call), "acquire", 8)

    return types.int64(signals, types.intp), generate


@llvm_kernel(_plain_raise_to)
def raise_to(typer: Any, signals: Any, which: Any, value: Any) -> Any:
    """Make a counter at least `value`. Of all who ask for one value, only the first gets true."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _address(context, builder, signature, arguments)
        before = builder.atomic_rmw("max", address, arguments[2], "acq_rel")
        return builder.icmp_signed("<", before, arguments[2])

    return types.boolean(signals, types.intp, types.int64), generate


@inner
@lean_kernel
def wait_for(signals: Array, which: int, min_value: int) -> int:
    """Wait until a counter has reached `min_value`, and return its value."""
    spins = 0
    while read(signals, which) < min_value:
        spins += 1
        if spins > _MAX_SPINS:
            _sleep(0)
    return int(read(signals, which))
