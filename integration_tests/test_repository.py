import pytest

from tools.check_repository import problems


@pytest.mark.parametrize(
    ("path", "source", "caught"),
    [
        ("core/src/halfstep/a.py", "import torch_xla", True),
        ("core/src/halfstep/a.py", "from torchao.float8 import x", True),
        ("core/src/halfstep/a.py", "x = torch.cuda.is_available()", True),
        ("core/src/halfstep/a.py", "x = device.type == 'neuron'", True),
        ("core/src/halfstep/a.py", '"""As XLA does."""\noutput = 1  # on CUDA', False),
        ("core/src/halfstep/_loop/a.py", "loop.engine.units.unit = 1", True),
        ("core/src/halfstep/_step/a.py", "window.updates += 1", False),
        ("xla/src/halfstep_xla/a.py", "from halfstep._step import units", True),
        ("xla/src/halfstep_xla/a.py", "from halfstep_xla._runtime import flush", False),
    ],
)
def test_the_repository_check_catches_what_crosses_a_boundary(tmp_path, path, source, caught):
    (tmp_path / path).parent.mkdir(parents=True)
    (tmp_path / path).write_text(source)
    assert bool(problems(tmp_path)) is caught


def problems_of(root, package, sources):
    for name, source in sources.items():
        path = root / package / f"{name}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source)
    return problems(root)


@pytest.mark.parametrize(
    ("source", "caught"),
    [
        ("import halfstep_xla.a", True),
        ("from halfstep_xla import a", True),
        ("from halfstep_xla import name", True),
        ("from . import a", True),
        ("from .a import name", True),
        ("def late():\n    from halfstep_xla.a import name", True),
        ("if TYPE_CHECKING:\n    from halfstep_xla.a import name", True),
        ("from halfstep_xla import c", False),
    ],
)
def test_the_repository_check_catches_a_cycle_of_modules(tmp_path, source, caught):
    sources = {"__init__": "from .a import name", "a": "from . import b", "b": source, "c": ""}
    found = problems_of(tmp_path, "xla/src/halfstep_xla", sources)
    assert ["halfstep_xla.a -> halfstep_xla.b" in line for line in found] == [True] * caught


def test_the_repository_check_catches_a_cycle_of_parts_whose_modules_have_none(tmp_path):
    sources = {"x/a": "import halfstep.y.a", "x/b": "", "y/a": "", "y/b": "import halfstep.x.b"}
    [problem] = problems_of(tmp_path, "core/src/halfstep", sources)
    assert "halfstep.x.a imports halfstep.y.a" in problem
    assert "halfstep.y.b imports halfstep.x.b" in problem
