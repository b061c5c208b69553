"""Has glibc keep the memory that a step frees, for the next step.

Left alone, it hands each large tensor back to the kernel, and the next one arrives as fresh pages
that fault in one by one. That can be a third of a step's time. This changes the whole process.
"""

import ctypes
import functools
import os
import platform

_TRIM_THRESHOLD, _MMAP_MAX = -1, -4  # mallopt's names for its settings
_USERS_SETTINGS = (
    *("MALLOC_MMAP_MAX_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_", "MALLOC_TOP_PAD_"),
    "THP_MEM_ALLOC_ENABLE",
)


def why_not() -> str | None:
    """Why the allocator is to be left as it is."""
    if platform.libc_ver()[0] != "glibc":
        return "the C library is not glibc"
    for name in _USERS_SETTINGS:
        if name in os.environ:
            return f"{name} is set"
    if "glibc.malloc." in os.environ.get("GLIBC_TUNABLES", ""):
        return "GLIBC_TUNABLES sets the allocator"
    addresses = {ctypes.cast(each.malloc, ctypes.c_void_p).value for each in (_process(), _libc())}
    return "another allocator is loaded" if len(addresses) > 1 else None


def keep_freed_memory() -> None:
    if not why_not():
        _libc().mallopt(_MMAP_MAX, 0)
        _libc().mallopt(_TRIM_THRESHOLD, -1)
        _watch_forks()


@functools.cache
def _watch_forks() -> None:
    def in_child() -> None:
        _libc().mallopt(_MMAP_MAX, 65536)
        _libc().mallopt(_TRIM_THRESHOLD, 64 * 2**20)  # as far as glibc raises it by itself

    # A loader's worker would hold on to its copy of every free page that this process reuses.
    os.register_at_fork(before=lambda: _libc().malloc_trim(0), after_in_child=in_child)


def _process() -> ctypes.CDLL:
    return ctypes.CDLL(None)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL("libc.so.6")
