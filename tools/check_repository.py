"""The rules that keep the packages apart and in step."""

import ast
import re
import sys
from collections.abc import Iterator
from pathlib import Path

VENDOR = re.compile(
    r"(?<![a-z])(cuda|nccl|xla|tpu|neuronx?|ipex|intel_extension|torchao|transformer_engine)(?![a-z])",
    re.IGNORECASE,
)


def vendors_in_core(packages: Path) -> Iterator[str]:
    """Docstrings and comments may name a vendor. Code and its strings may not."""
    for path in sorted(packages.glob("core/src/**/*.py")):
        tree = ast.parse(path.read_text(encoding="utf-8"))
        prose = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
        for node in ast.walk(tree):
            for _, text in ast.iter_fields(node):
                if isinstance(text, str) and id(node) not in prose and VENDOR.search(text):
                    yield f"{path}:{node.lineno}: core names a vendor: {text[:60]!r}"


def private_imports(packages: Path) -> Iterator[str]:
    """Our backends get nothing from core that an outside one could not."""
    for path in sorted(packages.glob("*/src/halfstep_*/**/*.py")):
        for match in re.finditer(
            r"(?:from|import) (halfstep[.\w]*\._\w+)", path.read_text("utf-8")
        ):
            if match[1].startswith("halfstep."):
                yield f"{path}: imports the private {match[1]}"


def differing_copies(packages: Path) -> Iterator[str]:
    manifests = [path.read_text() for path in packages.glob("*/pyproject.toml")]
    versions = {re.findall(r'^version = "(.+)"', text, re.MULTILINE)[0] for text in manifests}
    if len(versions) > 1:
        yield f"The packages must share one version, not {sorted(versions)}."
    for name in ("hatch_build.py", "LICENSE"):
        if len({path.read_text() for path in packages.glob(f"*/{name}")}) > 1:
            yield f"The packages' copies of {name} differ."


def problems(packages: Path) -> list[str]:
    return [*vendors_in_core(packages), *private_imports(packages), *differing_copies(packages)]


if __name__ == "__main__":
    sys.exit("\n".join(problems(Path(__file__).parent.parent / "packages")) or None)
