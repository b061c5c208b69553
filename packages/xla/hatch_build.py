"""Points dependencies on sibling packages at the source that this package is built from.

Every package holds this same file, because an sdist cannot reach outside its own folder.
"""

import os
import subprocess
from pathlib import Path
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface


class SiblingHook(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        def resolve(requirements: list[str]) -> list[str]:
            located = [self._locate(name, metadata["version"]) for name in requirements]
            return [requirement for requirement in located if requirement]

        metadata["dependencies"] = resolve(self.config["dependencies"])
        metadata["optional-dependencies"] = {
            extra: resolve(requirements)
            for extra, requirements in self.config.get("extras", {}).items()
        }

    def _locate(self, name: str, version: str) -> str | None:
        if not name.startswith("halfstep"):
            return name
        packages = Path(self.root).resolve().parent
        folder = name.partition("-")[2] or "core"
        if os.environ.get("HALFSTEP_RELEASE") or not (packages / folder).is_dir():
            return f"{name}=={version}"
        clone = packages.parent
        # pip deletes its own clone after the build, so siblings must come from the origin.
        if (clone / ".git").exists() and _is_pips_clone(clone):
            if folder == "core":
                return None  # the user named it, perhaps by a branch, and a second URL would clash
            origin = _git(clone, "remote", "get-url", "origin")
            if origin.startswith(("/", "file:///")):
                origin = "file://localhost" + origin.removeprefix("file://")
            commit = _git(clone, "rev-parse", "HEAD")
            return f"{name} @ git+{origin}@{commit}#subdirectory=packages/{folder}"
        return f"{name} @ {(packages / folder).as_uri()}"


def _is_pips_clone(clone: Path) -> bool:
    prefixes = ("pip-req-build-", "pip-install-", "pip-wheel-", "pip-download-")
    return any(folder.name.startswith(prefixes) for folder in (clone, clone.parent))


def _git(clone: Path, *arguments: str) -> str:
    return subprocess.check_output(["git", "-C", str(clone), *arguments], text=True).strip()
