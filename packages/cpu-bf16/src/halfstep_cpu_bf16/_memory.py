"""Has glibc keep the memory that a step frees, for the next step.

Left alone, it hands the top of its heap back to the kernel after each step, and the next one's
tensors arrive as fresh pages that fault in one by one. It reaches the whole process.
"""

import ctypes
import functools
import os
import platform
import weakref

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # mallopt's names for its settings
_LARGE = 32 * 2**20
"""From this size on, glibc always maps a block apart, so that freeing it leaves no gap."""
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


class Keeping:
    """Freed memory is kept until each of these is closed or gone.

    Keeping the `large` tensors too is faster, but the gaps that they leave can double the peak.
    """

    def __init__(self, large: bool) -> None:
        _watch_forks()
        _holders[key := object()] = large
        self.close = weakref.finalize(self, _let_go, key)
        _configure()


_holders: dict[object, bool] = {}


def _let_go(key: object) -> None:
    _holders.pop(key, None)
    _configure()
    _libc().malloc_trim(0)


def _configure() -> None:
    """With no holder, these are the values to which glibc raises its thresholds by itself."""
    _libc().mallopt(_MMAP_THRESHOLD, _LARGE)
    _libc().mallopt(_MMAP_MAX, 0 if True in list(_holders.values()) else 65536)
    _libc().mallopt(_TRIM_THRESHOLD, -1 if _holders else 2 * _LARGE)


@functools.cache
def _watch_forks() -> None:
    def in_child() -> None:
        _holders.clear()
        _configure()

    # A loader's worker would hold on to its copy of every free page that this process reuses.
    os.register_at_fork(before=lambda: _libc().malloc_trim(0), after_in_child=in_child)


def _process() -> ctypes.CDLL:
    return ctypes.CDLL(None)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL("libc.so.6")
