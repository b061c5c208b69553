"""tools/check_transformer_engine.py can fail. Here it reads wheels made from the stand-in."""

import zipfile

import pytest

from tools import check_transformer_engine as tool


@pytest.mark.parametrize(
    ("old", "new", "failure"),
    [
        ("", "", None),
        ("amax_reduction_group", "fp8_group", "pytorch.autocast(amax_reduction_group=)"),
        ("def reset_fp8_meta_tensors", "def reset", "Linear.reset_fp8_meta_tensors"),
        ("    is_mxfp8_available,\n", "", "pytorch.is_mxfp8_available"),
        ("use_reentrant", "reentrant", "checkpoint(use_reentrant=)"),
        ("scaling_bwd", "backward", "the state key 'scaling_bwd'"),
        ("int = 1024", "int = 16", "DelayedScaling(amax_history_len=1024)"),
        ("in_features,\n", "name,\n        in_features,\n", "in this order"),
    ],
)
def test_a_change_in_the_library_is_found(tmp_path, old, new, failure):
    with zipfile.ZipFile(tmp_path / "library.whl", "w") as wheel:
        for path in tool.STAND_IN.rglob("*.py"):
            text = path.read_text().replace(old, new)
            wheel.writestr(path.relative_to(tool.STAND_IN).as_posix(), text)
    failures = [name for name, passed in tool.check(tmp_path / "library.whl").items() if not passed]
    assert any(name.endswith(failure) for name in failures) if failure else not failures


@pytest.mark.parametrize(("flag", "passes"), [("_is_fsdp2", True), ("_sharded", False)])
def test_a_private_flag_must_be_the_one_that_the_library_reads(tmp_path, flag, passes):
    with zipfile.ZipFile(tmp_path / "library.whl", "w") as wheel:
        text = f"class Linear:\n    def is_fsdp2(self): return self.{flag}"
        wheel.writestr("transformer_engine/__init__.py", "")
        wheel.writestr("transformer_engine/pytorch/__init__.py", text)
    assert tool.check(tmp_path / "library.whl")["the flag _is_fsdp2"] is passes
