"""A setting of the C library's allocator, for processes that train."""

import ctypes
import functools
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From malloc.h.
_MAX_KEPT_BYTES = 256 * 2**20
_MAX_HEAP_BLOCK_BYTES = 32 * 2**20  # As far as glibc would raise it by itself.


@functools.cache
def keep_freed_memory() -> None:
    """Have glibc keep freed memory for reuse, and not hand it straight back to the system.

    An update on images frees tens of megabytes that the next one needs again. Having those mapped
    and zeroed each time is about a tenth of its work.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    library = ctypes.CDLL(None)
    # Setting either stops glibc from adapting the other, so a user's one still needs our other.
    if "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        library.mallopt(_M_MMAP_THRESHOLD, _MAX_HEAP_BLOCK_BYTES)
    if "MALLOC_TRIM_THRESHOLD_" not in os.environ:
        library.mallopt(_M_TRIM_THRESHOLD, _MAX_KEPT_BYTES)
