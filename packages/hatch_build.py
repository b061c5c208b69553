"""The packages' build hooks: siblings come from the source that is being built."""

import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface


class SdistHook(BuildHookInterface):
    """An sdist cannot reach outside its folder, so it gets this file and a manifest to match."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        manifest, self._scratch = Path(self.root, "pyproject.toml"), tempfile.TemporaryDirectory()
        copy = Path(self._scratch.name, manifest.name)
        copy.write_bytes(manifest.read_bytes().replace(b"../hatch_build.py", b"hatch_build.py"))
        included = build_data["force_include"]
        del included[str(manifest)]
        included |= {str(copy): manifest.name, __file__: "hatch_build.py"}

    def finalize(self, *_: Any) -> None:
        self._scratch.cleanup()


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
