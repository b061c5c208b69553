"""Compiles the C kernels for this CPU, once, with whatever C compiler the machine has."""

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from halfstep_cpu_bf16 import _hardware

_SOURCES = [Path(__file__).with_name(name) for name in ("_updates.c", "_matmul.c")]
_FLAGS = ["-O3", "-shared", "-fPIC", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"]
# On Linux, OpenMP's threads are torch's own. Elsewhere a second runtime can end the process.
_THREADS = [["-fopenmp"], []] if sys.platform == "linux" else [[]]
_TUNING = [["-march=native"], ["-mcpu=native"], []]


class Build(NamedTuple):
    library: ctypes.CDLL | None
    summary: str
    threaded: bool = False


@functools.cache
def build() -> Build:
    named = shlex.split(os.environ.get("CC", ""))
    compilers = [named] if named else [["cc"], ["gcc"], ["clang"]]
    compiler = next((each for each in compilers if shutil.which(each[0])), None)
    if compiler is None:
        return Build(None, "plain torch, which is slower; install a C compiler, or set CC")
    problem = ""
    for threads in _THREADS:
        for tuning in _TUNING:
            try:
                library = _load([*compiler, *_FLAGS, *threads, *tuning])
            except (OSError, subprocess.SubprocessError) as error:
                said = getattr(error, "stderr", None) or str(error)
                problem = said.strip().partition("\n")[0]
            else:
                return Build(library, "C kernel" + ", on one thread" * (not threads), bool(threads))
    return Build(None, f"plain torch, which is slower; {compiler[0]} failed: {problem}")


def _load(command: list[str]) -> ctypes.CDLL:
    # A home folder may be shared by machines with different CPUs.
    machine = [
        platform.machine(),
        platform.libc_ver(),
        _hardware.model(),
        sorted(_hardware.flags()),
    ]
    digest = hashlib.sha256(
        repr([command, machine]).encode() + b"".join(map(Path.read_bytes, _SOURCES))
    )
    stem, cache = f"kernels-{digest.hexdigest()[:24]}", None
    with contextlib.suppress(OSError, RuntimeError):  # there may be no home
        cache = Path(
            os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "halfstep", "kernels"
        )
        for cached in cache.glob(f"{stem}-*.so"):
            if cached.name == _name(stem, cached):  # Loading a damaged one would end the process.
                return ctypes.CDLL(str(cached))
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, f"{stem}.so")
        arguments = [*command, *map(str, _SOURCES), "-o", str(built), "-lm"]
        subprocess.run(arguments, check=True, capture_output=True, text=True, timeout=120)
        if cache is not None:
            with contextlib.suppress(OSError):  # then each process builds its own
                cache.mkdir(parents=True, exist_ok=True)
                cached = cache / _name(stem, built)
                # Ranks build at the same time, and none may load half a file.
                os.replace(shutil.copy(built, f"{cached}.{Path(folder).name}"), cached)
                return ctypes.CDLL(str(cached))
        return ctypes.CDLL(str(built))


def _name(stem: str, library: Path) -> str:
    return f"{stem}-{hashlib.sha256(library.read_bytes()).hexdigest()[:16]}.so"
