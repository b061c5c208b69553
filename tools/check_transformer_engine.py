"""Check what halfstep assumes of Transformer Engine against the published Python source.

    python -m tools.check_transformer_engine FOLDER [--version 2.9.0]

The library cannot be imported without a GPU, so this downloads its wheel (about 300 MB) into
FOLDER, where later runs find it, and parses it. Each name and keyword in the engine must exist.
So must each public name, parameter and default of the stand-in, against which the tests check the
calls that the engine builds at run time.
"""

import argparse
import ast
import functools
import subprocess
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
ENGINE = ROOT / "packages/cuda-fp8/src/halfstep_cuda_fp8/_transformer_engine.py"
STAND_IN = ROOT / "packages/cuda-fp8/tests/stand_in"

Check = tuple[str, bool]
Definition = tuple[str, ast.AST]
"""A node, and the module in which it stands."""


class Source:
    """Finds definitions in a wheel by dotted name, through imports and base classes."""

    def __init__(self, wheel: Path) -> None:
        self._texts, self._packages = {}, {}
        with zipfile.ZipFile(wheel) as archive:
            for path in filter(lambda path: path.endswith(".py"), archive.namelist()):
                self._texts[module_name(path)] = archive.read(path)
                self._packages[module_name(path)] = path.split("/")[:-1]
        self._tree = functools.cache(lambda module: ast.parse(self._texts[module]))

    def find(self, dotted: str) -> Definition | None:
        if dotted in self._texts:
            return dotted, self._tree(dotted)
        owner, _, name = dotted.rpartition(".")
        found = self.find(owner) if owner else None
        return next(self.members(found, name), None) if found else None

    def members(self, owner: Definition, name: str) -> Iterator[Definition]:
        """Each definition of the name, a class's own before those of its bases."""
        module, scope = owner
        for node in getattr(scope, "body", ()):
            if isinstance(node, ast.ImportFrom):
                package = self._packages[module]
                start = package[: len(package) - node.level + 1] if node.level else []
                for alias in node.names:
                    original = name if alias.name == "*" else alias.name
                    target = ".".join(filter(None, [*start, node.module, original]))
                    if name == (alias.asname or original) and (found := self.find(target)):
                        yield found
            elif name == defined_name(node):
                yield module, node
        for base in getattr(scope, "bases", ()):
            if found := self.find(f"{module}.{ast.unparse(base)}"):
                yield from self.members(found, name)

    def parameters(self, definition: Definition) -> dict[str, str | None]:
        """What a call takes, in order, with the defaults."""
        node = definition[1]
        functions = [node]
        if isinstance(node, ast.ClassDef):
            functions = [found for _, found in self.members(definition, "__init__")] or functions
        taken: dict[str, str | None] = {}
        for function in functions:
            taken |= {k: v for k, v in own_parameters(function).items() if k not in taken}
            if isinstance(function, ast.ClassDef) or not function.args.kwarg:
                break
        return taken


def module_name(path: str) -> str:
    return path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def defined_name(node: ast.AST) -> str | None:
    if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
        return node.name
    if isinstance(node, (ast.Assign, ast.AnnAssign)):
        return ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)
    return None


def own_parameters(node: ast.AST) -> dict[str, str | None]:
    """A dataclass's fields, or a function's parameters and what it pops from its **kwargs."""
    if isinstance(node, ast.ClassDef):
        pairs = [(defined_name(f), f.value) for f in node.body if isinstance(f, ast.AnnAssign)]
    else:
        signature = node.args
        defaults = [None] * (len(signature.args) - len(signature.defaults)) + signature.defaults
        arguments = signature.args + signature.kwonlyargs
        pairs = list(zip([a.arg for a in arguments], defaults + signature.kw_defaults, strict=True))
        pairs += [
            (call.args[0].value, call.args[1])
            for call in ast.walk(node)
            if isinstance(call, ast.Call) and ast.unparse(call.func) == "kwargs.pop"
            if len(call.args) == 2 and isinstance(call.args[0], ast.Constant)
        ]
    return {name: value and ast.unparse(value) for name, value in pairs if name != "self"}


def check_engine(source: Source, text: str) -> Iterator[Check]:
    tree = ast.parse(text)
    roots = {"kernel": "transformer_engine.pytorch.Linear"}
    for node in tree.body:
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            for alias in node.names:
                dotted = f"{node.module}.{alias.name}" if hasattr(node, "module") else alias.name
                if dotted.startswith("transformer_engine"):
                    roots[alias.asname or alias.name] = dotted

    for node in ast.walk(tree):
        used = node.func if isinstance(node, ast.Call) else node
        root, dot, rest = ast.unparse(used).partition(".")
        if isinstance(getattr(node, "ctx", None), ast.Store) and root == "kernel" and rest:
            # A private flag behind a property. A release without the property has no use for it.
            if reader := source.find(f"{roots[root]}.{rest.lstrip('_')}"):
                yield f"the flag {rest}", rest in ast.unparse(reader[1])
        elif isinstance(used, (ast.Name, ast.Attribute)) and root in roots:
            name = roots[root] + dot + rest
            found = source.find(name)
            yield name, found is not None
            for keyword in getattr(node, "keywords", ()) if found else ():
                yield f"{name}({keyword.arg}=)", keyword.arg in source.parameters(found)
        elif isinstance(node, ast.Constant) and str(node.value).startswith("scaling_"):
            getter = source.find(f"{roots['kernel']}.get_fp8_meta_tensors")
            known = getter is not None and repr(node.value) in ast.unparse(getter[1])
            yield f"the state key {node.value!r}", known


def check_stand_in(source: Source, owner: str, scope: ast.Module | ast.ClassDef) -> Iterator[Check]:
    for node in scope.body:
        short = defined_name(node)
        if short is None or short.startswith("_"):
            continue
        name = f"{owner}.{short}"
        found = source.find(name)
        yield name, found is not None
        if found and isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            yield from check_signature(name, node, source.parameters(found))
        if found and isinstance(node, ast.ClassDef):
            yield from check_stand_in(source, name, node)


def check_signature(name: str, node: ast.AST, real: dict[str, str | None]) -> Iterator[Check]:
    function = next((each for each in node.body if defined_name(each) == "__init__"), node)
    ours = own_parameters(function)
    for parameter, default in ours.items():
        yield f"{name}({parameter}=)", parameter in real
        if None not in (default, real.get(parameter)):
            yield f"{name}({parameter}={default})", default == real[parameter]
    if isinstance(function, ast.FunctionDef):
        order = [argument.arg for argument in function.args.args if argument.arg != "self"]
        yield f"{name}({', '.join(order)}), in this order", order == list(real)[: len(order)]


def check(wheel: Path) -> dict[str, bool]:
    source = Source(wheel)
    results = dict(check_engine(source, ENGINE.read_text()))
    for path in sorted(STAND_IN.rglob("*.py")):
        module = module_name(path.relative_to(STAND_IN).as_posix())
        results.update(check_stand_in(source, module, ast.parse(path.read_text())))
    return results


def download(folder: Path, version: str | None) -> Path:
    folder = folder / (version or "latest")
    if not any(folder.glob("*.whl")):
        requirement = "transformer-engine-cu13" + (f"=={version}" if version else "")
        # A wheel only: pip would run the build script of a source archive.
        options = ["--no-deps", "--only-binary=:all:", "--platform=manylinux_2_28_x86_64"]
        command = [sys.executable, "-m", "pip", "download", *options, "--dest", str(folder)]
        if subprocess.run([*command, requirement]).returncode:
            sys.exit(f"pip could not download {requirement}.")
    return next(folder.glob("*.whl"))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="where wheels are kept, outside the checkout")
    parser.add_argument("--version", help="the release to check (default: the latest)")
    args = parser.parse_args()
    if args.folder.resolve().is_relative_to(ROOT):
        parser.error("The folder must lie outside the checkout.")
    wheel = download(args.folder, args.version)
    results = check(wheel)
    for name in (name for name, passed in results.items() if not passed):
        print(f"Not in Transformer Engine: {name}")
    print(f"{sum(results.values())} of {len(results)} checks pass against {wheel.name}")
    return 0 if all(results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
