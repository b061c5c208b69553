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
        ("xla/src/halfstep_xla/a.py", "from halfstep._step import units", True),
        ("xla/src/halfstep_xla/a.py", "from halfstep_xla._runtime import flush", False),
    ],
)
def test_the_repository_check_catches_what_crosses_a_boundary(tmp_path, path, source, caught):
    (tmp_path / path).parent.mkdir(parents=True)
    (tmp_path / path).write_text(source)
    assert bool(problems(tmp_path)) is caught
