"""The backend's options, and how it reads the machine."""

import copy
import operator
import pickle
import re
import runpy
import sys
from importlib import metadata
from pathlib import Path

import pytest
import torch
from cpu_spy import heavy_kernels, only_fp32_kernels
from torch import nn

import halfstep
from halfstep_cpu_bf16 import CpuBackend, _backend, _dispatch, _hardware, _kernels, _sums

SAPPHIRE_RAPIDS = {"avx512_bf16", "amx_bf16", "avx512_fp16"}


@pytest.fixture
def pretend(monkeypatch):
    """A CPU with these flags, on which oneDNN says yes to everything, as it does when emulating."""

    def pretend(flags, **environment):
        monkeypatch.setattr(_hardware, "flags", lambda: frozenset(flags))
        monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
        for precision in "bf16", "fp16":
            probe = f"_is_mkldnn_{precision}_supported"
            monkeypatch.setattr(torch.ops.mkldnn, probe, lambda: True, raising=False)
        for name in "ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA":
            monkeypatch.delenv(name, raising=False)
        for name, value in environment.items():
            monkeypatch.setenv(name, value)

    return pretend


@pytest.mark.parametrize(
    ("flags", "environment", "emulated"),
    [
        ({"avx2"}, {}, ["bf16", "fp16"]),
        ({"avx512_f"}, {}, ["bf16", "fp16"]),
        ({"avx512_bf16"}, {}, ["fp16"]),
        ({"bf16"}, {}, ["fp16"]),
        (SAPPHIRE_RAPIDS, {}, []),
        (SAPPHIRE_RAPIDS, {"ONEDNN_MAX_CPU_ISA": "ALL"}, []),
        (SAPPHIRE_RAPIDS, {"ONEDNN_MAX_CPU_ISA": "AVX512_CORE_BF16"}, ["fp16"]),
        (SAPPHIRE_RAPIDS, {"ONEDNN_MAX_CPU_ISA": "AVX512_CORE"}, ["bf16", "fp16"]),
        (SAPPHIRE_RAPIDS, {"DNNL_MAX_CPU_ISA": "avx2"}, ["bf16", "fp16"]),
    ],
)
def test_the_fast_path_is_on_where_torch_has_no_instructions(pretend, flags, environment, emulated):
    pretend(flags, **environment)
    for precision in "bf16", "fp16", "fp32":
        backend = CpuBackend(precision)
        assert backend.fast_path == (precision in emulated)
        assert ("emulated" in (backend.caveat() or "")) == (precision in emulated)
    described = CpuBackend.describe()
    assert described["fast path"] == (f"on for {' and '.join(emulated)}" if emulated else "off")
    assert described["native bf16"] == ("no" if "bf16" in emulated else "yes")


def test_without_onednn_nothing_is_native(pretend, monkeypatch):
    pretend(SAPPHIRE_RAPIDS)
    monkeypatch.setattr(torch._C, "_get_mkldnn_enabled", lambda: False)
    assert CpuBackend().fast_path


def test_a_native_cpu_gets_stock_autocast_unless_forced(pretend):
    pretend(SAPPHIRE_RAPIDS)
    assert type(CpuBackend().autocast()) is torch.autocast
    assert "unused" in CpuBackend(fast_path=True).caveat()
    pretend({"avx2"})
    assert type(CpuBackend(fast_path=False).autocast()) is torch.autocast
    assert "slower" in CpuBackend(fast_path=False).caveat()


@pytest.mark.parametrize(
    ("rows", "width", "kernel"), [(8, 16, "16-bit"), (1, 512, "16-bit"), (64, 64, "fp32")]
)
def test_products_that_torch_does_faster_are_left_to_it(rows, width, kernel):
    layer = nn.Linear(width, width)
    with heavy_kernels() as kernels, CpuBackend(fast_path=True).autocast():
        layer(torch.ones(rows, width))
    assert kernels[kernel] in (["aten::addmm"], ["halfstep::mm"])


def test_the_context_can_be_kept_nested_and_used_as_a_decorator():
    context, x = CpuBackend(fast_path=True).autocast(), torch.ones(64, 64)
    for _ in range(2):
        with only_fp32_kernels(), context:
            with context:
                pass
            assert (x @ x).dtype == torch.bfloat16
    assert context(torch.mm)(x, x).dtype == torch.bfloat16
    assert (x @ x).dtype == torch.float32


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_keeps_its_options(clone):
    backend, x = clone(CpuBackend("fp16", fast_path=True)), torch.ones(64, 64)
    with only_fp32_kernels(), backend.autocast():
        assert (x @ x).dtype == torch.float16


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_cuda_is_not_touched_where_it_is_available(precision, monkeypatch):
    def touched(*_, **__):
        pytest.fail("CUDA was touched")

    model, x = nn.Linear(64, 64), torch.ones(64, 64)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    for name in "_lazy_init", "current_device", "set_device", "is_bf16_supported", "synchronize":
        monkeypatch.setattr(torch.cuda, name, touched)
    rt = halfstep.Runtime("cpu-bf16", precision=precision, scaler={"init_scale": 8.0})
    model, optimizer = rt.prepare(model, optimizer)
    with rt.autocast():
        assert (x @ x).dtype == {"bf16": torch.bfloat16, "fp16": torch.float16}[precision]
        assert not torch.is_autocast_enabled("cuda")
    rt.backward(model(x).mean())
    optimizer.step()
    rt.backend.load_state_dict(rt.backend.state_dict())
    assert optimizer.last_step.status == "applied"
    assert rt.device == torch.device("cpu")
    assert int(CpuBackend.describe()["threads"]) == torch.get_num_threads()


@pytest.mark.parametrize("options", [{"fast_path": "off"}, {"ipex": "no"}, {"fastpath": True}])
def test_wrong_options(options):
    with pytest.raises(TypeError, match=next(iter(options))):
        CpuBackend(**options)


@pytest.fixture
def install_ipex(tmp_path, monkeypatch):
    """Puts a package with IPEX's names, and the given source, first on the path."""

    def install(version, source):
        name = "intel_extension_for_pytorch"
        (tmp_path / f"{name}.py").write_text(source)
        (tmp_path / f"{name}-{version}.dist-info").mkdir()
        (tmp_path / f"{name}-{version}.dist-info/METADATA").write_text(
            f"Name: {name}\nVersion: {version}\n"
        )
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.delitem(sys.modules, name, raising=False)

    return install


def test_ipex_for_another_torch_is_never_imported(install_ipex):
    install_ipex("2.5.0+cpu", "raise KeyboardInterrupt('imported')")
    with pytest.raises(halfstep.BackendUnavailableError, match=r"2\.5\.0\+cpu needs torch 2\.5,"):
        CpuBackend(ipex=True)
    assert not CpuBackend().ipex


def test_ipex_that_exits_on_import(install_ipex):
    install_ipex(torch.__version__, "raise SystemExit('no AVX2')")
    with pytest.raises(halfstep.BackendUnavailableError, match="no AVX2"):
        CpuBackend(ipex=True)


def test_ipex_that_is_missing(monkeypatch):
    def missing(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(metadata, "version", missing)
    with pytest.raises(halfstep.BackendUnavailableError, match=r"halfstep-cpu-bf16\[ipex\]"):
        CpuBackend(ipex=True)


def test_a_torch_that_lacks_what_the_fast_path_needs_still_trains(monkeypatch):
    monkeypatch.setattr(_hardware, "is_native", lambda precision: False)
    monkeypatch.delattr(torch._C._autograd, "_top_saved_tensors_default_hooks")
    monkeypatch.setattr(_backend, "_fast_path_fault", _backend._fast_path_fault.__wrapped__)
    with pytest.raises(halfstep.BackendUnavailableError, match="does not work on torch"):
        CpuBackend(fast_path=True)
    with pytest.warns(UserWarning, match="Stock autocast runs instead"):
        backend = CpuBackend()
    with backend.autocast():
        assert (torch.ones(64, 64) @ torch.ones(64, 64)).dtype == torch.bfloat16


def test_each_private_name_is_looked_up_at_import_where_the_backend_can_fall_back(monkeypatch):
    source = "".join(Path(each.__file__).read_text() for each in (_dispatch, _kernels, _sums))
    names = set(re.findall(r"\b(_C(?:\._autograd)?|_ops)\.(_\w+)", source))
    assert ("_C", "_IncludeDispatchKeyGuard") in names
    for owner, name in names:
        with monkeypatch.context() as patch:
            patch.delattr(operator.attrgetter(owner)(torch), name)
            with pytest.raises(AttributeError, match=name):
                runpy.run_path(_dispatch.__file__)


def test_a_torch_that_lacks_what_the_inductor_pass_needs_still_compiles(monkeypatch):
    monkeypatch.delattr("torch._inductor.custom_graph_pass.get_hash_for_files")
    monkeypatch.delitem(sys.modules, "halfstep_cpu_bf16._inductor", raising=False)
    backend, layer, x = CpuBackend(fast_path=True), nn.Linear(64, 64), torch.randn(64, 64)
    with pytest.warns(UserWarning, match="between the compiled kernels"):
        compiled = backend.compile(layer, backend="aot_eager")
    with backend.autocast():
        found = compiled(x)
    torch.testing.assert_close(found.float(), layer(x), atol=0.03, rtol=0.03)
