"""Runs nox targets with nothing but Python: `python tools/run.py TARGET... [-- ARGUMENTS]`."""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
ENVIRONMENTS = Path(os.environ.get("HALFSTEP_ENVIRONMENTS") or CACHE / "halfstep")


def python_in(environment: Path) -> Path:
    return environment / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def main(arguments: list[str]) -> int:
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit("halfstep needs Python 3.10 or newer.")
    home = ENVIRONMENTS / "nox-py{}.{}".format(*sys.version_info)
    if not (home / "ready").exists():
        venv.create(home, with_pip=True, clear=True)
        subprocess.run([python_in(home), "-m", "pip", "install", "-q", "nox>=2025.5"], check=True)
        (home / "ready").touch()
    targets = ["--sessions", *arguments] if arguments else ["--list"]
    return subprocess.call([python_in(home), "-m", "nox", "-f", ROOT / "noxfile.py", *targets])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
