"""HalfstepPrecision beside Lightning's own, in scenarios that hold on any number of ranks."""

import functools
import math
from contextlib import nullcontext
from pathlib import Path

import lightning
import pytest
import pytorch_lightning
import torch
from loops import gradient_times
from scenario_runs import Scenarios, shared_folder
from small_transformers import llama, tokens, with_lora
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.data import DataLoader

import halfstep
from halfstep.integrations.lightning import HalfstepPrecision

SCENARIOS = Scenarios()
FP32 = {"precision": "fp32"}
FP16 = {"precision": "fp16", "scaler": {"init_scale": 256}}


class Language:
    """A LightningModule's methods, for either package."""

    def __init__(self, build=llama, optimizer=torch.optim.SGD, lr=0.1):
        super().__init__()
        self.net, self.optimizer_class, self.lr = build(), optimizer, lr
        self.norms, self.nan_at = [], ()

    def training_step(self, batch, index):
        loss = self.net(input_ids=batch, labels=batch).loss
        spoils = self.global_step in self.nan_at and not self.global_rank
        return gradient_times(loss, math.nan) if spoils else loss

    def validation_step(self, batch, index):
        self.log("loss", self.net(input_ids=batch, labels=batch).loss, sync_dist=True)

    def on_before_optimizer_step(self, optimizer):
        gradients = [p.grad.float() for p in self.parameters() if p.grad is not None]
        self.norms.append(nn.utils.get_total_norm(gradients).item())

    def configure_optimizers(self):
        optimizer = self.optimizer_class(self.parameters(), lr=self.lr)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Module(Language, lightning.LightningModule):
    pass


class OldModule(Language, pytorch_lightning.LightningModule):
    pass


class Gan(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.automatic_optimization = False
        self.maker, self.critic = nn.Linear(7, 7), nn.Sequential(nn.Linear(7, 8), nn.Linear(8, 1))

    def training_step(self, batch, index):
        for_maker, for_critic = self.optimizers()
        real = batch / 100
        fake, softplus = self.maker(real.flip(1)), nn.functional.softplus
        for_critic.zero_grad()
        self.manual_backward(softplus(-self.critic(real)).mean())
        self.manual_backward(softplus(self.critic(fake.detach())).mean())
        self.clip_gradients(for_critic, 0.1)
        for_critic.step()
        with for_maker.toggle_model():
            self.manual_backward(softplus(-self.critic(fake)).mean(), retain_graph=True)
            if index % 2:
                for_maker.step()
                for_maker.zero_grad(set_to_none=False)
        self.lr_schedulers().step()

    def configure_optimizers(self):
        optimizers = [torch.optim.SGD(m.parameters(), lr=0.1) for m in (self.maker, self.critic)]
        return optimizers, [torch.optim.lr_scheduler.ExponentialLR(optimizers[0], 0.9)]


def ranks():
    """Not from the environment, where Lightning deletes WORLD_SIZE after a fit."""
    return torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1


def placement(arguments, strategy="ddp"):
    """Lightning's own fp32 if `arguments` is None."""
    plugin = arguments is not None and HalfstepPrecision(**{"backend": "cpu-bf16", **arguments})
    strategy = strategy if ranks() > 1 else "auto"
    return {
        "accelerator": "cpu",
        "devices": ranks(),
        "strategy": strategy,
        "plugins": plugin or None,
    }


def data():
    """With windows of 3, an epoch ends in a short one on 1 and 2 ranks."""
    return DataLoader(tokens(20, seed=1), batch_size=2)


def make(arguments, package=lightning, strategy="ddp", **settings):
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    defaults = dict.fromkeys(quiet, False) | {"max_epochs": 2, "limit_val_batches": 0}
    return package.Trainer(**placement(arguments, strategy) | defaults | settings)


def fit(module, arguments, ckpt_path=None, **settings):
    make(arguments, **settings).fit(module, data(), ckpt_path=ckpt_path)
    assert module.trainer.world_size == ranks()
    return module


def assert_same_weights(one, other, atol=0.0):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=atol)


def checkpointed_lora():
    model = with_lora(llama(), init_lora_weights=False)
    model.activation_checkpointing_enable()
    return model


@SCENARIOS.add()
def the_options_for_speed_change_nothing():
    torch.compiler.reset()
    options = {"fuse_loss": True, "recompute": True, "channels_last": True}
    options["compile"] = {"blocks": True, "backend": "aot_eager"}
    stock, ours = (
        fit(Module(), each, accumulate_grad_batches=3) for each in (None, FP32 | options)
    )
    assert_same_weights(ours, stock, atol=2e-6)
    batch = next(iter(data()))
    assert ours.net(input_ids=batch, labels=batch).logits is None
    assert type(ours.net.model.layers[0]) is not type(stock.net.model.layers[0])


@SCENARIOS.add(
    [lightning, "norm", llama],
    [lightning, "value", checkpointed_lora],
    [pytorch_lightning, "norm", llama],
    [pytorch_lightning, "value", llama],
)
def equals_lightnings_own_in_fp32(package, algorithm, build):
    kind, limit = (
        Module if package is lightning else OldModule,
        0.5 if algorithm == "norm" else 1e-3,
    )
    clipping = {"gradient_clip_val": limit, "gradient_clip_algorithm": algorithm}
    stock, ours = (
        fit(kind(build), arguments, package=package, accumulate_grad_batches=3, **clipping)
        for arguments in (None, FP32)
    )
    assert max(stock.norms) > limit, "the clip never acted"
    assert ours.norms == pytest.approx(stock.norms, rel=1e-4)
    assert_same_weights(ours, stock, atol=2e-6)
    one, other = (m.trainer.validate(m, data(), verbose=False) for m in (ours, stock))
    assert one == [pytest.approx(each, rel=1e-5) for each in other]


@SCENARIOS.add()
def hooks_see_the_true_gradients_under_a_loss_scale():
    settings = {"accumulate_grad_batches": 3, "gradient_clip_val": 0.5}
    stock, ours = (fit(Module(), arguments, **settings) for arguments in (None, FP16))
    assert ours.norms == pytest.approx(stock.norms, rel=0.02)
    assert_same_weights(ours, stock, atol=1e-3)


@SCENARIOS.add(["fp32", 1e-6], ["fp16", 2e-3])
def a_gan_with_manual_optimization_equals_lightnings_own(precision, atol):
    scale = {"precision": precision, "scaler": {"init_scale": 16, "growth_interval": 2}}
    strategy = "ddp_find_unused_parameters_true"
    stock, ours = (fit(Gan(), arguments, strategy=strategy) for arguments in (None, scale))
    assert_same_weights(ours, stock, atol)
    assert precision == "fp32" or ours.trainer.scaler.get_scale() > 16


@SCENARIOS.add()
def gradients_are_reduced_once_by_lightnings_ddp():
    buckets = []

    def counting(state, bucket):
        buckets.append(bucket.is_last())
        return allreduce_hook(state, bucket)

    class Counted(Module):
        def on_train_start(self):
            # Any other DDP over these parameters would show as a second reducer.
            reducers = self.trainer.precision_plugin.runtime._loop.engine.reducers
            assert all(type(each) is halfstep.backends.SoloReducer for each in reducers)
            if ranks() > 1:
                self.trainer.strategy.model.register_comm_hook(None, counting)

    module = fit(Counted(), {}, accumulate_grad_batches=3)
    assert sum(buckets) == module.global_step * (ranks() > 1)


RESUMED = {
    "fp16": {"precision": "fp16", "scaler": {"init_scale": 2.0**20, "growth_interval": 2}},
    "bf16_weights": {"weights": "bf16", "keep_fp32": "*.norm"},
    "made_in_bf16": {},
}


@SCENARIOS.add(*([name] for name in RESUMED))
def a_resumed_run_equals_an_unbroken_one(name):
    def run(epochs, path=None):
        dtype = torch.bfloat16 if name == "made_in_bf16" else torch.float32
        module = Module(lambda: llama().to(dtype), torch.optim.AdamW, 1e-2)
        return fit(module, RESUMED[name], path, max_epochs=epochs, accumulate_grad_batches=3)

    with shared_folder() as folder:
        run(1).trainer.save_checkpoint(path := Path(folder, "last.ckpt"))
        whole, resumed = run(3), run(3, path)
    assert_same_weights(resumed, whole)
    states = [each.trainer.precision_plugin.state_dict() for each in (resumed, whole)]
    assert states[0] == states[1] and states[0]["updates"][0] > 0


@SCENARIOS.add(["bf16"], ["fp16"])
def a_skip_holds_the_scheduler_on_every_rank(precision):
    module = Module()
    module.nan_at = (0, 2)
    trainer = fit(module, {**FP16, "precision": precision}, gradient_clip_val=1.0).trainer
    assert trainer.lr_scheduler_configs[0].scheduler.last_epoch == trainer.global_step - 2
    assert all(p.isfinite().all() for p in module.parameters())
    assert precision == "bf16" or trainer.scaler.get_scale() == 64


@SCENARIOS.add()
def lasting_nans_name_their_layer():
    module = Module()
    module.net.model.layers[1].mlp.up_proj.weight.data[0, 0] = math.nan
    with pytest.raises(halfstep.DivergenceError, match=r"net\.model\.layers\.1\.mlp\.up_proj"):
        fit(module, {}, max_epochs=9)


def fabric_run(arguments, steps=range(4), kind=lightning.Fabric, load=None, save=None, parts=2):
    fabric = kind(**placement(arguments))
    fabric.launch()
    model = llama()
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.5))
    state = {"model": model, "optimizer": optimizer, "precision": fabric.strategy.precision}
    if load:
        fabric.load(load, state)
    for step in steps:
        for part in range(parts):
            batch = tokens(2, seed=100 * step + 10 * part + fabric.global_rank)
            with fabric.no_backward_sync(model, enabled=part < parts - 1):
                outputs = model(input_ids=batch, labels=batch)
                fabric.backward(outputs.loss / parts)
        assert outputs.logits.dtype is torch.float32
        fabric.clip_gradients(model, optimizer, max_norm=0.5, error_if_nonfinite=False)
        optimizer.step()
        optimizer.zero_grad()
    if save:
        fabric.save(save, state)
    return model


@SCENARIOS.add(["fp32", 1e-6], ["fp16", 1e-3], ["bf16", 5e-3])
def fabric_equals_its_own_fp32(precision, atol):
    assert_same_weights(fabric_run({**FP16, "precision": precision}), fabric_run(None), atol)


@SCENARIOS.add(["fp16", 2], ["bf16_weights", 2])
def fabric_resumes(name, parts):
    run = functools.partial(fabric_run, RESUMED[name], parts=parts)
    with shared_folder() as folder:
        run(range(3), save=(path := Path(folder, "state.ckpt")))
        resumed = run(range(3, 8), load=path)
    assert_same_weights(resumed, run(range(8)))


@SCENARIOS.add()
def ranks_that_lightning_does_not_know_are_refused():
    refusal = pytest.raises(ValueError, match="devices=") if ranks() > 1 else nullcontext()
    with refusal:
        assert fit(Module(), {}, devices=1, strategy="auto", max_steps=1).global_step == 1
