"""Has glibc keep the memory that a step frees, for the next step.

Left alone, it hands each large tensor back to the kernel, and the next one arrives as fresh pages
that fault in one by one. That can be a third of a step's time.
"""

import ctypes
import functools
import platform

_TRIM_THRESHOLD, _MMAP_MAX = -1, -4


def why_not() -> str | None:
    if platform.libc_ver()[0] != "glibc":
        return "the C library is not glibc"
    return None


@functools.cache
def keep_freed_memory() -> None:
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_MAX, 0)
    libc.mallopt(_TRIM_THRESHOLD, -1)
