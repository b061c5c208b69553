"""Installs the packages as a user would, outside the checkout. Third parties are borrowed."""

import json
import re
import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

from tools import release

pytestmark = pytest.mark.installs


class Environment:
    def __init__(self, home):
        venv.create(home)
        self.home = home
        borrowed = home / "borrowed"
        borrowed.mkdir()
        for path in Path(sysconfig.get_path("purelib")).iterdir():
            if "halfstep" not in path.name:
                (borrowed / path.name).symlink_to(path)
        (next(home.glob("lib/*/site-packages")) / "borrowed.pth").write_text(str(borrowed))

    def run(self, program, *arguments):
        command = [self.home / "bin" / program, *map(str, arguments)]
        done = subprocess.run(command, cwd=self.home, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def install(self, *arguments):
        self.run("python", "-m", "pip", "install", "--no-build-isolation", *arguments)

    def ours(self):
        found = self.home.glob("lib/*/site-packages/halfstep*.dist-info")
        return sorted(path.name.split("-")[0] for path in found)

    def assert_the_kernels_are_there(self):
        found = {path.name for path in self.home.glob("lib/*/site-packages/halfstep_c*/*")}
        assert {"_update_kernel.py", "_loss_kernel.py", "_updates.c", "_matmul.c"} <= found

    def assert_the_demo_trains(self):
        output = self.run("halfstep", "demo", "--steps", 12)
        before, after = map(float, re.findall(r"loss \w+ +([\d.]+)", output))
        assert after < before - 0.5


@pytest.fixture
def user(tmp_path):
    return Environment(tmp_path / "environment")


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A repository of the working tree, so that uncommitted changes are tested too."""
    clone = tmp_path_factory.mktemp("source") / "halfstep"
    ignored = shutil.ignore_patterns("__pycache__", "tests")
    shutil.copytree(release.ROOT / "packages", clone / "packages", ignore=ignored)
    shutil.copy(release.ROOT / "pyproject.toml", clone)
    git = ["git", "-C", clone, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Snapshot"]):
        subprocess.run([*git, *arguments], check=True)
    return clone


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    assert len(release.build(folder)) == 12
    return folder


def test_from_a_clone_and_then_a_sixth_backend_from_outside(user, clone, tmp_path):
    user.install(f"{clone}/packages/core[cpu-bf16]")
    assert user.ours() == ["halfstep", "halfstep_cpu_bf16"]
    user.install(shutil.copytree(release.ROOT / "docs/examples/halfstep-reference", tmp_path / "x"))
    report = json.loads(user.run("halfstep", "check", "reference", "--nproc", 2, "--json"))
    assert {c["check"] for c in report["checks"] if c["status"] != "passed"} == {"steady_state"}


def test_from_the_root_of_a_clone(user, clone):
    user.install(clone)
    assert re.search(r"cpu-bf16 +yes", user.run("halfstep", "backends"))


def test_from_a_git_url_and_again_for_another_extra(user, clone):
    url = f"git+file://localhost{clone}#subdirectory=packages/core"
    user.install(f"halfstep[cpu-bf16] @ {url}")
    user.assert_the_demo_trains()
    user.install(f"halfstep[cuda-fp8] @ {url}")
    assert user.ours() == ["halfstep", "halfstep_cpu_bf16", "halfstep_cuda", "halfstep_cuda_fp8"]
    user.assert_the_kernels_are_there()


def test_from_the_wheels(user, dist):
    user.install("--no-index", "--find-links", dist, "halfstep[cpu-bf16]")
    assert user.ours() == ["halfstep", "halfstep_cpu_bf16"]
    user.assert_the_demo_trains()
    user.install("--no-index", "--find-links", dist, "halfstep[cuda]")
    user.assert_the_kernels_are_there()


def test_each_extra_brings_only_its_own_dependencies(dist):
    requires = {
        wheel.name.split("-")[0].replace("_", "-"): re.findall(
            r"Requires-Dist: ([\w-]+)[^;\n]*(?:; extra == '(.+)')?", release.metadata_of(wheel)
        )
        for wheel in dist.glob("*.whl")
    }

    def brought_by(package, extra=""):
        names = {name for name, wanted_by in requires.get(package, ()) if wanted_by in ("", extra)}
        return names.union(*map(brought_by, names))

    base = brought_by("halfstep") | {"halfstep"}
    assert base == {"halfstep", "torch", "numpy", "safetensors", "tqdm", "xxhash", "cloudpickle"}
    assert {
        extra: brought_by("halfstep", extra) - base for _, extra in requires["halfstep"] if extra
    } == {
        "cpu-bf16": {"halfstep-cpu-bf16"},
        "cuda": {"halfstep-cuda"},
        "cuda-fp8": {"halfstep-cuda", "halfstep-cuda-fp8", "torchao"},
        "xla": {"halfstep-xla", "torch-xla"},
        "neuron": {"halfstep-neuron"},
    }
