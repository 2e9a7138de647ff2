"""A limit on the threads of PyTorch's operations that applies to the calling thread alone.

`torch.set_num_threads` also sets the count that every later thread of the process begins with. That
count changes results in their last bits, so this asks OpenMP itself.
"""

import contextlib
import ctypes
from collections.abc import Iterator

import torch

# On Windows a library does not show the functions of those that it uses.
_set_count = getattr(ctypes.CDLL(torch._C.__file__), "omp_set_num_threads", None)
CAN_LIMIT = _set_count is not None


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """A context in which this thread's operations start no others, if `CAN_LIMIT`."""
    if _set_count is None:
        yield
        return
    before = torch.get_num_threads()  # A thread's first call of PyTorch also sets its count.
    _set_count(1)
    try:
        yield
    finally:
        _set_count(before)
