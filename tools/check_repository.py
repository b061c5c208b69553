"""The rules that keep the packages apart and in step."""

import ast
import graphlib
import importlib.util
import itertools
import re
import sys
from collections.abc import Collection, Iterator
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


def writes_into_the_engine(packages: Path) -> Iterator[str]:
    """Other layers tell the engine and its windows what happened, and set none of their fields."""
    for path in sorted(packages.glob("core/src/**/*.py")):
        for node in (
            ast.walk(ast.parse(path.read_text("utf-8"))) if "_step" not in path.parts else ()
        ):
            written = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            if written and re.search(r"(engine|window)\b", ast.unparse(node.value)):
                yield f"{path}:{node.lineno}: sets {ast.unparse(node)}, which is the engine's"


def differing_copies(packages: Path) -> Iterator[str]:
    manifests = [path.read_text() for path in packages.glob("*/pyproject.toml")]
    versions = {re.findall(r'^version = "(.+)"', text, re.MULTILINE)[0] for text in manifests}
    if len(versions) > 1:
        yield f"The packages must share one version, not {sorted(versions)}."
    if len({path.read_text() for path in packages.glob("*/LICENSE")}) > 1:
        yield "The packages' copies of LICENSE differ."


def import_cycles(packages: Path) -> Iterator[str]:
    """Between modules, and between core's parts. Imports in functions and for types count too."""
    paths = {
        ".".join(path.relative_to(source).with_suffix("").parts).removesuffix(".__init__"): path
        for source in sorted(packages.glob("*/src"))
        for path in sorted(source.rglob("*.py"))
    }
    imports = [(name, used) for name in paths for used in _imported(name, paths[name], paths)]
    for cycle in _cycles({(name, used): used for name, used in imports}):
        yield f"Modules import in a cycle: {' -> '.join([cycle[-1], *cycle])}"
    in_core = [(name, used) for name, used in imports if name.partition(".")[0] == "halfstep"]
    crossings = {(_part(name), _part(used)): f"{name} imports {used}" for name, used in in_core}
    for cycle in _cycles(crossings):
        yield f"Core's parts import in a cycle: {'; '.join(cycle)}"


def _imported(name: str, path: Path, modules: Collection[str]) -> list[str]:
    package = name if path.stem == "__init__" else name.rpartition(".")[0]
    found = set()
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            found.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            origin = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            members = (f"{origin}.{alias.name}" for alias in node.names)
            found.update(member if member in modules else origin for member in members)
    return sorted(found.intersection(modules))


def _part(module: str) -> str:
    return ".".join(module.split(".")[:2])


def _cycles(labels: dict[tuple[str, str], str]) -> Iterator[list[str]]:
    """The labels along each cycle. `labels` has one for each edge, as (importer, imported)."""
    edges = [(importer, imported) for importer, imported in labels if importer != imported]
    while True:
        sorter = graphlib.TopologicalSorter()
        for importer, imported in edges:
            sorter.add(imported, importer)
        try:
            sorter.prepare()
        except graphlib.CycleError as error:
            cycle = list(itertools.pairwise(error.args[1]))
        else:
            return
        yield [labels[edge] for edge in cycle]
        edges = [edge for edge in edges if edge not in cycle]  # graphlib finds one at a time


def problems(packages: Path) -> list[str]:
    checks = (
        vendors_in_core,
        private_imports,
        writes_into_the_engine,
        differing_copies,
        import_cycles,
    )
    return [problem for check in checks for problem in check(packages)]


if __name__ == "__main__":
    sys.exit("\n".join(problems(Path(__file__).parent.parent / "packages")) or None)
