"""halfstep.integrations.lightning, on the real libraries."""

import copy
import gc
import math
import subprocess
import sys
import weakref

import pytest
import torch
from loops import gradient_times
from torch import nn

lightning = pytest.importorskip("lightning")
lightning_fabric = pytest.importorskip("lightning_fabric")
pytest.importorskip("pytorch_lightning")
pytest.importorskip("peft")

import lightning_runs as runs  # noqa: E402
from lightning_runs import FP16, FP32, Module, assert_same_weights, fit  # noqa: E402
from scenario_runs import launched  # noqa: E402

import halfstep  # noqa: E402
from halfstep.integrations.lightning import HalfstepPrecision  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:::pytorch_lightning")
FP8 = {"backend": "cuda-fp8", "emulate": True, "device": "cpu", "min_features": 16}


@pytest.fixture(scope="module")
def failures(request):
    return launched(request, runs, 2)


@pytest.mark.parametrize("name", runs.SCENARIOS)
def test_on_one_rank(name):
    runs.SCENARIOS[name]()


@pytest.mark.ranks
@pytest.mark.parametrize("name", runs.SCENARIOS)
def test_on_two_ranks(failures, name):
    assert name not in failures, failures[name]


@pytest.fixture(scope="module")
def stock():
    return fit(Module(), None, gradient_clip_val=0.5)


@pytest.mark.parametrize(
    ("arguments", "name", "error"),
    [
        ({}, "bf16-mixed", 0.05),
        (FP16, "16-mixed", 0.01),
        ({"weights": "bf16"}, "bf16-true", 0.2),
        (FP8, "bf16-mixed", 0.4),
    ],
    ids=["bf16", "fp16", "bf16 weights", "fp8"],
)
def test_low_precision_follows_lightnings_fp32_run(stock, arguments, name, error):
    flat = lambda model: torch.cat([p.float().flatten() for p in model.parameters()])  # noqa: E731
    ours = fit(Module(), arguments, gradient_clip_val=0.5, enable_model_summary=True)
    gap = (flat(ours) - flat(stock)).norm() / (flat(stock) - flat(Module())).norm()
    assert error / 100 < gap < error
    assert ours.trainer.precision == name
    if arguments is FP8:
        assert ours.trainer.precision_plugin.runtime.backend.report(ours).converted


def test_max_grad_norm_clips_as_gradient_clip_val_does(stock):
    assert_same_weights(fit(Module(), {**FP32, "max_grad_norm": 0.5}), stock, atol=2e-6)


def test_a_modules_own_clipping_hook_sees_its_clip():
    class Clipping(Module):
        def configure_gradient_clipping(self, optimizer, **_):
            self.clip_gradients(optimizer, 0.01)
            self.on_before_optimizer_step(optimizer)

    assert fit(Clipping(), FP16, max_steps=2).norms[1::2] == pytest.approx([0.01] * 2, rel=1e-3)


def test_keep_fp32_holds_in_every_stage_of_one_trainer():
    module, seen = Module(), set()
    for name in "lm_head", "model.layers.0.mlp.up_proj":
        layer = module.net.get_submodule(name)
        layer.register_forward_hook(lambda _, __, out, name=name: seen.add((name, out.dtype)))
    trainer = runs.make({"keep_fp32": "net.lm_head"}, max_steps=1, limit_val_batches=1)
    for stage in trainer.validate, trainer.fit, trainer.validate:
        seen.clear()
        stage(module, runs.data())
        assert seen == {("lm_head", torch.float32), ("model.layers.0.mlp.up_proj", torch.bfloat16)}


def test_a_step_that_returns_none_and_a_second_fit_are_as_in_lightning():
    class Choosy(Module):
        def training_step(self, batch, index):
            return None if index % 4 < 3 else super().training_step(batch, index)

    modules = Choosy(), Choosy()
    for module, arguments in zip(modules, (FP16, None), strict=True):
        trainer = fit(module, arguments, accumulate_grad_batches=2, max_epochs=1).trainer
        trainer.fit_loop.max_epochs = 2
        trainer.fit(module, runs.data())
    assert_same_weights(*modules, atol=1e-3)


def test_a_layer_that_is_unfrozen_later_trains():
    class Unfreezing(Module):
        def configure_optimizers(self):
            self.net.model.layers.requires_grad_(False)
            return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], 0.1)

        def on_train_epoch_end(self):
            if not self.current_epoch:
                layers = self.net.model.layers.requires_grad_(True)
                self.trainer.optimizers[0].add_param_group({"params": layers.parameters()})

    ours, stock = (fit(Unfreezing(), each, gradient_clip_val=0.5) for each in (FP16, None))
    assert_same_weights(ours, stock, atol=1e-3)


def test_lbfgs_evaluates_its_closure():
    def lbfgs(parameters, lr):
        return torch.optim.LBFGS(parameters, lr, max_iter=3)

    ours, stock = (fit(Module(optimizer=lbfgs), each, max_steps=2) for each in (FP32, None))
    assert len(ours.norms) == len(stock.norms) == 6
    assert_same_weights(ours, stock, atol=1e-4)


def test_callbacks_get_the_original_optimizer_and_the_best_checkpoint_loads(tmp_path):
    callbacks = lightning.pytorch.callbacks
    best = callbacks.ModelCheckpoint(tmp_path, monitor="loss", mode="max")
    trainer = runs.make(
        {"weights": "bf16"},
        callbacks=[best, monitor := callbacks.LearningRateMonitor()],
        logger=lightning.pytorch.loggers.CSVLogger(tmp_path),
        log_every_n_steps=1,
        enable_checkpointing=True,
        limit_val_batches=2,
    )
    trainer.fit(module := Module(), runs.data(), runs.data())
    assert monitor.lrs == {"lr-SGD": pytest.approx([0.1 * 0.9**step for step in range(20)])}
    (result,) = trainer.validate(module, runs.data(), ckpt_path="best", verbose=False)
    assert result["loss"] == best.best_model_score
    loaded = Module.load_from_checkpoint(best.best_model_path)
    assert_same_weights(loaded, module.float())


def test_the_standalone_fabric_takes_it():
    ours = runs.fabric_run(FP32, kind=lightning_fabric.Fabric)
    assert_same_weights(ours, runs.fabric_run(None), atol=1e-6)
    batch = runs.tokens(1, seed=0)
    assert torch.equal(copy.deepcopy(ours)(batch).logits, ours(batch).logits)


def test_a_released_model_of_fabrics_goes():
    fabric = lightning.Fabric(
        accelerator="cpu", plugins=(precision := HalfstepPrecision("cpu-bf16"))
    )
    weight = weakref.ref((model := nn.Linear(1, 1)).weight)
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters()))
    fabric.backward(model(torch.ones(1)).sum())
    optimizer.step()
    precision.runtime.release(model.module, optimizer.optimizer)
    del model, optimizer
    gc.collect()
    assert weight() is None


def test_fabric_keeps_a_second_optimizers_gradients_when_the_first_overflows():
    precision = HalfstepPrecision("cpu-bf16", **FP16)
    fabric = lightning.Fabric(accelerator="cpu", plugins=precision)
    layers = [nn.Linear(1, 1, bias=False) for _ in range(2)]
    pairs = [fabric.setup(each, torch.optim.SGD(each.parameters(), 1.0)) for each in layers]
    (one, first), (other, second), x = *pairs, torch.ones(1)
    before = layers[1].weight.item()
    fabric.backward(gradient_times(one(x).sum(), math.inf) + other(x).sum())
    first.step()
    assert precision.step_was_skipped and precision.scaler.get_scale() == 128
    second.step()
    assert not precision.step_was_skipped
    assert layers[1].weight.item() == pytest.approx(before - 1)


def test_a_plain_backward_under_a_loss_scale_is_an_error():
    class Plain(runs.Gan):
        def manual_backward(self, loss, **options):
            loss.backward(**options)

    with pytest.raises(halfstep.HalfstepError, match="manual_backward"):
        fit(Plain(), FP16)


@pytest.mark.parametrize(
    ("arguments", "settings", "message"),
    [
        ({"accumulate": 2}, {}, "accumulate_grad_batches"),
        ({"compile": True}, {}, "torch.compile"),
        ({"graphs": True}, {}, "graphs= is Lightning's affair"),
        ({"ddp": {"bucket_cap_mb": 1}}, {}, "DDPStrategy"),
        ({"shard": True}, {}, "shard=.*halfstep.Runtime"),
        ({"max_grad_norm": 1.0}, {"gradient_clip_val": 2.0}, "max_grad_norm=1.0.*clip_val=2.0"),
        ({}, {"precision": "bf16-mixed"}, "Choose one"),
    ],
)
def test_what_cannot_combine_is_refused(arguments, settings, message):
    with pytest.raises(ValueError, match=message):
        fit(Module(), arguments, **settings)


def test_a_backward_of_the_modules_own_is_refused():
    class Own(Module):
        def backward(self, loss):
            loss.backward()

    with pytest.raises(ValueError, match="on_before_backward"):
        fit(Own(), {})


def test_a_model_on_another_device_is_refused():
    fabric = lightning.Fabric(accelerator="cpu", plugins=HalfstepPrecision("cpu-bf16"))
    model = fabric.setup(nn.Linear(1, 1)).to("meta")
    with pytest.raises(ValueError, match=r"on meta.*runs on cpu"):
        model(torch.ones(1, device="meta"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("package", "absent", "strategy"),
    [
        ("lightning", "pytorch_lightning", "ddp"),
        ("pytorch_lightning", "lightning", "ddp_spawn"),
    ],
)
def test_lightning_starts_the_ranks_with_one_package_installed(tmp_path, package, absent, strategy):
    (script := tmp_path / "train.py").write_text(f"""
import sys
sys.modules["{absent}"] = None
import torch, {package} as L
from halfstep.integrations.lightning import HalfstepPrecision

class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.zeros_(self.layer.weight)

    def training_step(self, batch):
        assert self.trainer.precision_plugin.runtime.world_size == 2
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1.0)

if __name__ == "__main__":
    plugin = HalfstepPrecision("cpu-bf16", precision="fp16", scaler={{"init_scale": 8}})
    ranks = dict(accelerator="cpu", devices=2, strategy="{strategy}")
    trainer = L.Trainer(**ranks, plugins=plugin, max_epochs=1)
    trainer.fit(module := Module(), torch.utils.data.DataLoader(torch.tensor([[1.0], [3.0]])))
    assert module.layer.weight.item() == -2
""")
    subprocess.run([sys.executable, script], check=True, cwd=tmp_path, timeout=300)
