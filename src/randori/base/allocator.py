"""A setting of the C library's allocator, for processes that train."""

import ctypes
import functools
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
    if platform.libc_ver()[0] == "glibc":
        library = ctypes.CDLL(None)
        library.mallopt(_M_MMAP_THRESHOLD, _MAX_HEAP_BLOCK_BYTES)
        library.mallopt(_M_TRIM_THRESHOLD, _MAX_KEPT_BYTES)
