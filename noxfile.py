"""The project's targets. Run them with nox, or with `python tools/run.py TARGET`.

An environment with torch takes minutes and gigabytes, so targets share a few of them, which live
outside the checkout (HALFSTEP_ENVIRONMENTS, or ~/.cache/halfstep) and are reused.
"""

import os
import shutil
import sys
from pathlib import Path

import nox

ROOT = Path(__file__).resolve().parent
sys.path.insert(0, str(ROOT))

from tools.run import ENVIRONMENTS, python_in  # noqa: E402

nox.options.default_venv_backend = "none"
nox.options.sessions = ["test"]

# The latest release. After making one, put its commit here, in full, and empty the list below.
RELEASED = "8f0d39772e634deb66bbc0f56935e7e9d18962f6"
LISTED_API_CHANGES = (
    # The changelog has their upgrade steps.
    "Bf16Kernels.__init__(compile): Parameter was removed",
    "CudaBackend.outputs_stay_valid: Public object was removed",
    # These break no program: only `prepare` makes a loader, the hook only raised, and the Trainer
    # inherits that method.
    "PreparedLoader.__init__(listener): Parameter was removed",
    "Runtime.__getattr__: Public object was removed",
    "Trainer.prediction_step: Public object was removed",
)
PACKAGES = sorted(path.parent for path in ROOT.glob("packages/*/pyproject.toml"))
TORCH = {
    "main": ["torch==2.13.0"],
    "xla": ["torch==2.9.0", "torch-xla==2.9.0"],
    "ipex": ["torch==2.8.0", "intel-extension-for-pytorch==2.8.0"],
}
RUNTIME = ["cloudpickle", "numpy", "safetensors", "tqdm", "xxhash", "hatchling", "editables"]
PYTEST = ["pytest==9.2.0", "pytest-timeout", "pytest-xdist", "hypothesis==6.177.3"]
LINTERS = ["ruff==0.17.8", "mypy==2.5.0", "types-tqdm"]
TRANSFORMERS = "transformers==5.27.1"
PARTNERS = ["torchao==0.18.0", TRANSFORMERS, "schedulefree==1.4.1", "lomo-optim==0.1.1"]
PARTNERS += ["peft==0.22.0", "scikit-learn", "datasets==5.2.0", "accelerate==1.16.0", "tensorboard"]
PARTNERS += ["triton==3.7.1;sys_platform=='linux'"]  # to interpret and compile the GPU's kernels
PARTNERS += ["lightning==2.6.6", "pytorch-lightning==2.6.6", "lightning-fabric==2.6.6"]
PARTNERS += ["trl==1.21.0", "diffusers==0.44.0", "bitsandbytes==0.51.0;sys_platform=='linux'"]
BARE = ["timm==1.0.32"]
"""For its optimizers. Its dependency torchvision has no build for this torch."""
RELEASE = ["build", "twine", "griffe==2.4.1"]
PLOTS = ["matplotlib"]
# Each pytest worker takes one core.
ONE_THREAD = {"OMP_NUM_THREADS": "1"}
THE_STEP = [
    f"packages/core/tests/test_{name}.py"
    for name in ("step", "optimizer", "fusing", "bf16_updates", "model", "checkpoint_fixtures")
]
THE_STEP += ["packages/cpu-bf16/tests/test_cpu_conformance.py"]
ORDINARY = "not slow and not installs and not xla and not ipex and not gpu"


def environment(session, name, *requirements, torch=None, python=sys.executable):
    """A Python with one torch, the requirements, and this checkout's packages."""
    version = session.run(python, "-c", "import sys; print(*sys.version_info[:2])", silent=True)
    home = ENVIRONMENTS / f"{name}-py{'.'.join(version.split())}"
    record = home / "installed.txt"
    if not record.exists():
        session.run(python, "-m", "venv", "--clear", home)
        record.touch()
    python, torch = python_in(home), torch or TORCH[name]
    pip = [python, "-m", "pip", "install", "--quiet", "--no-compile"]
    installed = record.read_text().split()
    if missing := [each for each in (*torch, *RUNTIME, *requirements) if each not in installed]:
        session.run(*pip, *dict.fromkeys([*torch, *missing]))
        record.write_text(" ".join([*installed, *missing]))
    manifests = f"{BARE}" + "".join(
        f"{each}{(each / 'pyproject.toml').read_text()}" for each in PACKAGES
    )
    linked = home / "checkout.txt"
    if not linked.exists() or linked.read_text() != manifests:
        editable = [word for package in PACKAGES for word in ("--editable", package)]
        session.run(*pip, "--no-deps", "--no-build-isolation", *editable, *BARE, log=False)
        linked.write_text(manifests)
    return python


def pytest(session, python, *arguments):
    workers = ["-n", "auto", "--maxprocesses=4", "--dist=loadfile"]
    session.run(
        python, "-m", "pytest", "-q", *workers, *arguments, *session.posargs, env=ONE_THREAD
    )


def small_evidence(session, python, backend, *arguments):
    """With a budget that a slow machine cannot use up."""
    flags = ["--size", "small", "--budget", "3000", "--output", ENVIRONMENTS / f"{backend}.md"]
    variables = {**ONE_THREAD, "PJRT_DEVICE": "CPU"}
    session.run(python, "-m", "tools.evidence", backend, *flags, *arguments, env=variables)


@nox.session
def demo(session):
    """Train a small language model on the CPU."""
    python = environment(session, "main")
    session.chdir(session.invoked_from)
    session.run(python, "-m", "halfstep", "demo", "--backend", "cpu-bf16", *session.posargs)


@nox.session
def test(session):
    """Lint, types, the repository's rules and the quick tests."""
    python = environment(session, "main", *PYTEST, *LINTERS, *PARTNERS)
    session.run(python, "-m", "ruff", "check")
    session.run(python, "-m", "ruff", "format", "--check")
    session.run(python, "-m", "mypy", "--cache-dir", ENVIRONMENTS / "mypy")
    session.run(python, "-m", "tools.check_repository")
    pytest(session, python, "-m", f"{ORDINARY} and not ranks")


@nox.session
def ranks(session):
    """The longer tests: sharding, meshes, loaders on several ranks, the Trainers and commands."""
    python = environment(session, "main", *PYTEST, *PARTNERS)
    pytest(session, python, "-m", f"{ORDINARY} and ranks")


@nox.session
def platform(session):
    """What macOS and Windows run: the conformance suite on two ranks, and the ordinary tests."""
    python = environment(session, "main", *PYTEST, *PARTNERS)
    session.run(python, "-m", "halfstep", "check", "cpu-bf16", "--nproc", "2")
    session.env["PYTHONUTF8"] = "1"  # The tests read files without naming an encoding.
    pytest(session, python, "-m", ORDINARY)


@nox.session
def installs(session):
    """The packages from a clone, a git URL and wheels, and their types as a user sees them."""
    python = environment(session, "main", *PYTEST, *LINTERS, *RELEASE)
    files = "integration_tests/test_installs.py", "integration_tests/test_types.py"
    pytest(session, python, *files, "--dist=load")


def xla_environment(session):
    python = environment(session, "xla", *PYTEST, TRANSFORMERS)
    session.run(python, "-c", "import torch_xla", env={"PJRT_DEVICE": "CPU"})  # or all would skip
    return python


@nox.session
def xla(session):
    """The xla backend and Neuron's XLA stack, on the real torch-xla."""
    pytest(session, xla_environment(session), "-m", "xla and not slow")


@nox.session
def ipex(session):
    """IPEX, and the step on the oldest torch that we support."""
    python = environment(session, "ipex", *PYTEST)
    session.run(python, "-c", "import intel_extension_for_pytorch")  # or its tests would skip
    # Apart, since importing IPEX changes torch for every later test in that process.
    files = "integration_tests/test_ipex.py", "packages/core/tests/test_checkpoint_resume.py"
    pytest(session, python, *files, "-m", "ipex")
    pytest(session, python, *THE_STEP, "-m", ORDINARY)


@nox.session
def slow(session):
    """The sweeps, pretrained models, examples and Inductor, on each torch."""
    python = environment(session, "main", *PYTEST, *PARTNERS)
    pytest(session, python, "-m", "slow and not xla and not ipex and not gpu")
    pytest(session, python := xla_environment(session), "-m", "xla and slow")
    small_evidence(session, python, "xla", "--only", "memory")
    paths = ["packages/core", "packages/cpu-bf16", "integration_tests/test_rank_steps.py"]
    pytest(session, environment(session, "ipex", *PYTEST), *paths, "-m", ORDINARY)


@nox.session(name="oldest-transformers")
def oldest_transformers(session):
    """Weight files, the fused loss and the Trainer, on the oldest transformers that we serve."""
    partners = "transformers==5.3.0", "peft", "accelerate", PARTNERS[0]
    python = environment(session, "oldest", *PYTEST, *partners, torch=TORCH["main"])
    names = "weight_files", "fused_loss", "transformers_trainer"
    files = [f"integration_tests/test_{name}.py" for name in names]
    pytest(session, python, *files, "-m", f"{ORDINARY} and not ranks")


@nox.session
def gpu(session):
    """The tests that need an NVIDIA GPU. Without one, they skip and say why."""
    python = environment(session, "main", *PYTEST, *PARTNERS)
    session.run(python, "-m", "pytest", "-q", "-m", "gpu", *session.posargs)


@nox.session(name="transformer-engine")
def transformer_engine(session):
    """Check the names that we use against the source in Transformer Engine's wheel."""
    python = environment(session, "main")
    session.run(python, "-m", "tools.check_transformer_engine", ENVIRONMENTS / "transformer-engine")


@nox.session
@nox.parametrize(
    ("interpreter", "torch"),
    [
        nox.param("python3.10", "torch==2.13.0", id="python3.10"),
        nox.param("python3.13", "torch==2.13.0", id="python3.13"),
        nox.param(sys.executable, "torch>2.13", id="newest-torch"),
    ],
)
def compatibility(session, interpreter, torch):
    """The ordinary tests on the oldest and newest Python, and on the newest torch."""
    if not shutil.which(interpreter):
        session.error(f"{interpreter} is not on PATH.")
    name = "main" if [torch] == TORCH["main"] else "newest"
    tools = ["pytest", "pytest-timeout", "pytest-xdist", "hypothesis", "torchao", "transformers"]
    tools += ["tensorboard", "peft", "accelerate", "lightning"]
    python = environment(session, name, *tools, torch=[torch], python=interpreter)
    pytest(session, python, "-m", ORDINARY)


@nox.session
def benchmark(session):
    """Speed, beside hand-written PyTorch and the peers: `-- NAME [--backend NAME]`."""
    arguments = session.posargs or ["peers"]
    if "xla" in arguments:
        python = environment(session, "xla")
    else:
        python = environment(session, "main", *PARTNERS, *PLOTS)
    session.run(python, "-m", f"tools.benchmarks.{arguments[0]}", *arguments[1:])


@nox.session
def evidence(session):
    """Check and measure a backend: `-- BACKEND`. By default the CPU's, at a small size."""
    python = environment(session, "main", *PYTEST, *PARTNERS, *PLOTS)
    if session.posargs:
        session.run(python, "-m", "tools.evidence", *session.posargs)
    else:
        # One part for each kind of contender and model. The others only combine them anew.
        parts = ["conformance", "tests", "llama", "resnet", "compiled", "peers"]
        small_evidence(session, python, "cpu-bf16", "--only", *parts)


@nox.session
def release(session):
    """Build and check all the wheels and sdists, in dist/."""
    session.run(environment(session, "main", *RELEASE), "-m", "tools.release", "dist")


@nox.session
def api(session):
    """Fail if the public API breaks a program written against the release, or `-- COMMIT`."""
    base = session.posargs[0] if session.posargs else RELEASED
    ask = {"silent": True, "success_codes": [0, 1]}
    if not session.run("git", "rev-parse", "--quiet", "--verify", f"{base}^{{commit}}", **ask):
        session.run("git", "fetch", "--no-tags", "origin", base)  # a shallow clone lacks it
    python = environment(session, "main", *RELEASE)
    findings = []
    for package in PACKAGES:
        source = os.path.relpath(package / "src", ROOT)
        (module,) = (path.parent.name for path in (package / "src").glob("*/__init__.py"))
        check = ["griffe", "check", module, "-s", source, "--against", base, "--no-color"]
        findings += session.run(python, "-m", *check, **ask).splitlines()
    if breaks := [line for line in findings if not line.endswith(LISTED_API_CHANGES)]:
        session.error("\n".join(breaks))
