"""Builds every package's sdist and wheel, and checks their metadata: `release.py FOLDER`."""

import os
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def metadata_of(archive: Path) -> str:
    if archive.suffix == ".whl":
        with zipfile.ZipFile(archive) as wheel:
            (name,) = (name for name in wheel.namelist() if name.endswith("/METADATA"))
            return wheel.read(name).decode()
    with tarfile.open(archive) as sdist:
        return sdist.extractfile(f"{archive.name.removesuffix('.tar.gz')}/PKG-INFO").read().decode()


def build(folder: Path) -> list[Path]:
    for stale in folder.glob("halfstep*"):
        stale.unlink()
    for manifest in sorted(ROOT.glob("packages/*/pyproject.toml")):
        # Each wheel is built from its sdist, which shows that the sdist is whole.
        command = [sys.executable, "-m", "build", "--no-isolation", "-o", folder, manifest.parent]
        subprocess.run(command, check=True, env={**os.environ, "HALFSTEP_RELEASE": "1"})
    archives = sorted(folder.glob("halfstep*"))
    for archive in archives:
        for line in metadata_of(archive).splitlines():
            if line.startswith("Requires-Dist: halfstep") and ("@" in line or "==" not in line):
                sys.exit(f"{archive.name} must pin its siblings by version alone: {line}")
    subprocess.run([sys.executable, "-m", "twine", "check", "--strict", *archives], check=True)
    return archives


if __name__ == "__main__":
    build(Path(sys.argv[1]))
