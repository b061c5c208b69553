"""halfstep's Trainer beside the stock one, in scenarios that hold on any number of ranks."""

import math
import tempfile
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from scenario_runs import Scenarios, shared_folder
from small_transformers import VOCABULARY, llama, tokens, with_lora
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import halfstep
from halfstep._shards import is_sharded
from halfstep.integrations.transformers import Trainer

SCENARIOS = Scenarios()
FP32 = {"precision": "fp32"}
FP8 = {"backend": "cuda-fp8", "emulate": True, "device": "cpu", "min_features": 16}
CHECKPOINTING = next(
    name
    for name in ("activation_checkpointing", "gradient_checkpointing")
    if hasattr(transformers.TrainingArguments, name)
)


def classifier():
    torch.manual_seed(0)
    sizes = {"dim": 16, "hidden_dim": 32, "n_layers": 1, "n_heads": 2}
    config = transformers.DistilBertConfig(vocab_size=VOCABULARY, **sizes)
    return transformers.DistilBertForSequenceClassification(config)


def rows(model, count=20):
    """With batches of 2 and windows of 3, an epoch ends in a short window on 1 and 2 ranks."""
    for at, ids in enumerate(tokens(count, seed=1)):
        labels = ids.masked_fill(torch.arange(len(ids)) > 1 + at % 5, -100)
        is_classifier = model.config.model_type == "distilbert"
        yield {"input_ids": ids, "labels": at % 2 if is_classifier else labels, "unused": "text"}


def make(model, runtime=None, kind=None, extra=(), **settings):
    """The stock Trainer if `runtime` is None."""
    defaults = {
        "output_dir": tempfile.gettempdir(),  # where nothing is saved
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 3,
        "num_train_epochs": 2,
        "optim": "sgd",
        "learning_rate": 0.1,
        "max_grad_norm": 0.5,
        "logging_steps": 1,
        "save_strategy": "no",
        "use_cpu": True,
        "disable_tqdm": True,
    }
    args = transformers.TrainingArguments(**defaults | settings)
    data = list(rows(model))
    own = {} if runtime is None else {"runtime": {"backend": "cpu-bf16", **runtime}}
    kind = kind or (transformers.Trainer if runtime is None else Trainer)
    trainer = kind(model, args, train_dataset=data, eval_dataset=data[:7], **own, **dict(extra))
    return dividing_once(trainer) if runtime is None else trainer


def dividing_once(stock):
    """That of transformers 5.3 has Accelerate divide an accumulated loss a second time."""
    stock.accelerator.gradient_accumulation_steps = 1
    return stock


def trained(*arguments, **settings):
    trainer = make(*arguments, **settings)
    trainer.train()
    return trainer


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def assert_same_weights(one, other, atol=0.0):
    def whole(model):
        state = model.state_dict().items()
        return {key: t.full_tensor() if hasattr(t, "full_tensor") else t for key, t in state}

    torch.testing.assert_close(whole(one), whole(other), rtol=0, atol=atol)


def assert_same_run(ours, stock):
    assert_same_weights(ours.model, stock.model, atol=2e-6)
    for key in "loss", "grad_norm", "learning_rate":
        assert logged(ours, key) == pytest.approx(logged(stock, key), rel=1e-4)


class SeesGradients(transformers.TrainerCallback):
    def __init__(self):
        self.norms = []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.norms.append(
            torch.nn.utils.get_total_norm([p.grad for p in model.parameters()]).item()
        )


def lora():
    return with_lora(llama(), init_lora_weights=False)


def poison(layer, steps, trainer, rank=0):
    def spoil(module, inputs, output):
        spoils = trainer.state.global_step in steps and trainer.args.process_index == rank
        return output * math.nan if spoils else output

    layer.register_forward_hook(spoil)


@SCENARIOS.add()
def the_options_for_speed_change_nothing():
    torch.compiler.reset()
    options = {"fuse_loss": True, "recompute": True, "channels_last": True, "compile": "blocks"}
    ours, stock = make(llama(), FP32 | options, torch_compile_backend="aot_eager"), trained(llama())
    logits = []
    ours.model.register_forward_hook(lambda *given: logits.append(given[2].logits))
    ours.train()
    assert not any(map(torch.is_tensor, logits))
    assert type(ours.model.model.layers[0]) is not type(stock.model.model.layers[0])
    assert_same_run(ours, stock)
    assert ours.predict(ours.eval_dataset).predictions.shape == (7, 7, VOCABULARY)


@SCENARIOS.add([llama], [classifier], [lora])
def equals_the_stock_trainer_in_fp32(build):
    settings = {CHECKPOINTING: build is lora}
    stock, ours = (trained(build(), runtime, **settings) for runtime in (None, FP32))
    assert max(logged(stock, "grad_norm")) > 0.5, "the clip never acted"
    assert_same_run(ours, stock)
    assert ours.evaluate()["eval_loss"] == pytest.approx(stock.evaluate()["eval_loss"], rel=1e-5)
    predictions = [each.predict(each.eval_dataset).predictions for each in (ours, stock)]
    torch.testing.assert_close(*predictions, rtol=0, atol=1e-5)


@SCENARIOS.add([0.5], [0.0])
def a_callback_sees_the_true_gradients_under_a_loss_scale(limit):
    seen = [SeesGradients(), SeesGradients()]
    fp16 = {"precision": "fp16", "scaler": {"init_scale": 256}}
    stock, ours = (
        trained(llama(), runtime, extra={"callbacks": [each]}, max_grad_norm=limit)
        for runtime, each in zip((None, fp16), seen, strict=True)
    )
    assert seen[1].norms == pytest.approx(seen[0].norms, rel=0.02)
    assert logged(ours, "grad_norm") == pytest.approx(logged(stock, "grad_norm"), rel=0.02)


@SCENARIOS.add()
def two_backwards_in_a_training_step_add_up():
    class Twice(transformers.Trainer):
        def training_step(self, model, inputs, count):
            super().training_step(model, dict(inputs), count)
            return super().training_step(model, inputs, count)

    class Ours(Trainer, Twice):
        pass

    stock = trained(llama(), kind=Twice, max_grad_norm=0)
    assert_same_run(trained(llama(), FP32, kind=Ours, max_grad_norm=0), stock)


@SCENARIOS.add()
def gradients_are_reduced_once_for_each_update():
    buckets = []

    def counting(state, bucket):
        buckets.append(bucket.is_last())
        return allreduce_hook(state, bucket)

    trainer = trained(llama(), {"ddp": {"comm_hook": counting}}, ddp_bucket_cap_mb=1)
    assert sum(buckets) == trainer.state.global_step * (trainer.args.world_size > 1)
    assert not isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)


RESUMED = {
    "fp16": {"precision": "fp16", "scaler": {"init_scale": 2.0**20, "growth_interval": 2}},
    "bf16_weights": {"weights": "bf16", "keep_fp32": "*.norm"},
    "made_in_bf16": {},
    "lora": {"weights": "bf16"},
    "adafactor": {"weights": "bf16"},
    "sharded": {"shard": True, "weights": "bf16"},
    "sharded_lora": {"shard": True},
}


@SCENARIOS.add(*([name] for name in RESUMED))
def a_resumed_run_equals_an_unbroken_one(name):
    def build():
        if "lora" in name:
            return lora()
        return llama(attention_dropout=0.1).to(torch.bfloat16 if "made" in name else torch.float32)

    optim = "adafactor" if name == "adafactor" else "adamw_torch_fused"
    settings = {"optim": optim, "learning_rate": 1e-2, "num_train_epochs": 3}
    with shared_folder() as folder:
        saving = {"output_dir": folder, "save_strategy": "steps", "save_steps": 3}
        whole = trained(build(), RESUMED[name], **saving, **settings)
        whole.accelerator.wait_for_everyone()
        resumed = make(build(), RESUMED[name], output_dir=folder, **settings)
        resumed.train(resume_from_checkpoint=str(Path(folder, "checkpoint-3")))
    assert_same_weights(resumed.model, whole.model)
    assert resumed.runtime.scaler.state_dict() == whole.runtime.scaler.state_dict()
    assert resumed.optimizer.updates == whole.optimizer.updates > 0


@SCENARIOS.add(["bf16"], ["fp16"])
def a_skip_holds_the_scheduler_on_every_rank(precision):
    trainer = make(llama(), {"precision": precision, "scaler": {"init_scale": 256}})
    poison(trainer.model.model.norm, {1}, trainer)
    trainer.train()
    assert trainer.lr_scheduler.last_epoch == trainer.state.global_step - 1
    assert all(p.isfinite().all() for p in trainer.model.parameters())
    assert trainer.runtime.scaler.get_scale() == (256 if precision == "fp16" else 1)  # no overflow


@SCENARIOS.add()
def lasting_nans_name_their_layer():
    trainer = make(llama(), {}, max_steps=30, gradient_accumulation_steps=1)
    weight = trainer.model.model.layers[1].mlp.up_proj.weight
    weight.data[0, 0] = math.nan
    with pytest.raises(halfstep.DivergenceError, match=r"layers\.1\.mlp\.up_proj"):
        trainer.train()


@SCENARIOS.add([llama], [classifier], [lora])
def sharded_it_trains_evaluates_and_saves_as_the_stock_trainer(build):
    def note(*_):
        whole.append(sum(p.numel() for p in ours.model.parameters() if not is_sharded(p)))

    with shared_folder() as folder:
        best = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
        stock = trained(build(), output_dir=f"{folder}/stock", **best)
        ours, whole = (
            make(build(), {**FP32, "shard": True}, output_dir=f"{folder}/ours", **best),
            [],
        )
        for layer in ours.model.modules():
            layer.register_forward_hook(note)
        ours.train()
        assert_same_run(ours, stock)
        assert logged(ours, "eval_loss") == pytest.approx(logged(stock, "eval_loss"), abs=1e-5)
        size = sum(p.numel() for p in ours.model.parameters())
        assert max(whole) < size or ours.args.world_size == 1 or build is classifier
        for trainer in ours, stock:
            trainer.save_model()
            trainer.accelerator.wait_for_everyone()
        saved = [
            load_file(next(Path(t.args.output_dir).glob("*.safetensors"))) for t in (ours, stock)
        ]
        torch.testing.assert_close(*saved, rtol=0, atol=2e-6)


@SCENARIOS.add([False, True], [True, False])
def a_run_resumes_with_sharding_turned_on_or_off(before, after):
    settings = {"optim": "adamw_torch", "learning_rate": 1e-3, "adam_epsilon": 1e-3}
    with shared_folder() as folder:
        saving = {"output_dir": folder, "save_strategy": "steps", "save_steps": 2}
        whole = trained(llama(), {**FP32, "shard": before}, **saving, **settings)
        whole.accelerator.wait_for_everyone()
        resumed = make(llama(), {**FP32, "shard": after}, **settings)
        resumed.train(resume_from_checkpoint=str(Path(folder, "checkpoint-2")))
    assert_same_weights(resumed.model, whole.model, atol=2e-6)
