"""halfstep.integrations.transformers, on the real library."""

import gc
import subprocess
import sys
import weakref

import pytest
import torch

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")
pytest.importorskip("peft")

import transformers_trainer_runs as runs  # noqa: E402
from scenario_runs import launched  # noqa: E402
from small_transformers import llama, t5  # noqa: E402
from transformers_trainer_runs import FP8, FP32, logged, make, trained  # noqa: E402

import halfstep  # noqa: E402
from halfstep.backends import EagerBackend  # noqa: E402
from halfstep.integrations.transformers import Trainer  # noqa: E402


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
    return trained(llama())


@pytest.mark.parametrize(
    ("runtime", "settings", "error"),
    [
        ({}, {"bf16": True}, 0.03),
        ({"precision": "fp16", "scaler": {"init_scale": 256}}, {"fp16": True}, 0.005),
        ({"weights": "bf16"}, {}, 0.2),
        (FP8, {}, 0.3),
    ],
    ids=["bf16", "fp16", "bf16 weights", "fp8"],
)
def test_low_precision_follows_the_stock_fp32_run(stock, runtime, settings, error):
    flat = lambda model: torch.cat([p.float().flatten() for p in model.parameters()])  # noqa: E731
    ours = trained(llama(), runtime, **settings)
    gap = (flat(ours.model) - flat(stock.model)).norm() / (flat(stock.model) - flat(llama())).norm()
    assert error / 100 < gap < error
    assert logged(ours, "loss") == pytest.approx(logged(stock, "loss"), rel=0.01)
    if runtime is FP8:
        assert ours.runtime.backend.report(ours.model).converted


def test_keep_fp32_holds_in_training_and_in_evaluation_before_it():
    model, seen = llama(), set()
    for name in "lm_head", "model.layers.0.mlp.up_proj":
        layer = model.get_submodule(name)
        layer.register_forward_hook(lambda _, __, out, name=name: seen.add((name, out.dtype)))
    trainer = make(model, {"keep_fp32": "lm_head"}, max_steps=1)
    for run in trainer.evaluate, trainer.train:
        seen.clear()
        run()
        assert seen == {("lm_head", torch.float32), ("model.layers.0.mlp.up_proj", torch.bfloat16)}


@pytest.mark.parametrize("runtime", [{}, {"weights": "bf16"}, FP8], ids=["bf16", "weights", "fp8"])
def test_the_best_model_comes_back_and_plain_transformers_reads_it(tmp_path, runtime):
    best = {"metric_for_best_model": "loss", "greater_is_better": True}  # so the first is the best
    every = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
    trainer = trained(llama(), runtime, output_dir=tmp_path, **best, **every)
    first, last = logged(trainer, "eval_loss")
    assert last < first == trainer.evaluate()["eval_loss"]
    trainer.save_model(tmp_path / "final")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "final")
    runs.assert_same_weights(loaded, trainer.model)


def test_the_best_adapter_comes_back(tmp_path):
    best = {"metric_for_best_model": "loss", "greater_is_better": True}
    every = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
    trainer = trained(runs.lora(), {"weights": "bf16"}, output_dir=tmp_path, **best, **every)
    first, last = logged(trainer, "eval_loss")
    assert last < first == trainer.evaluate()["eval_loss"]
    dtypes = {(p.requires_grad, p.dtype) for p in trainer.model.parameters()}
    assert dtypes == {(True, torch.bfloat16), (False, torch.float32)}


def test_a_smaller_batch_after_running_out_of_memory_starts_clean():
    def run(runtime):
        def limit(module, args, kwargs):
            calls.append(len(kwargs["input_ids"]))
            if calls[-1] > 3 and len(calls) > 1:
                raise RuntimeError("CUDA out of memory.")

        model, calls = llama(), []
        model.register_forward_pre_hook(limit, with_kwargs=True)
        return trained(model, runtime, auto_find_batch_size=True, per_device_train_batch_size=4)

    runs.assert_same_run(run(FP32), run(None))


def test_an_optimizer_and_a_scheduler_of_ones_own():
    def run(runtime):
        optimizer = torch.optim.RMSprop((model := llama()).parameters(), lr=1e-3, eps=1e-3)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
        return trained(model, runtime, extra={"optimizers": (optimizer, scheduler)})

    runs.assert_same_run(run(FP32), run(None))


def test_checkpoints_pass_between_the_two_trainers(tmp_path):
    settings = {"output_dir": tmp_path, "optim": "adamw_torch", "learning_rate": 1e-3}
    for first, second in (None, FP32), (FP32, None):
        whole = trained(llama(), first, save_strategy="steps", save_steps=3, **settings)
        resumed = make(llama(), second, **settings)
        resumed.train(str(tmp_path / "checkpoint-3"))
        runs.assert_same_weights(resumed.model, whole.model, atol=1e-5)


def test_a_second_train_goes_on_as_the_stock_one_does():
    pair = [trained(llama(), runtime) for runtime in (FP32, None)]
    for trainer in pair:
        trainer.evaluate()
        trainer.train()
    runs.assert_same_run(*pair)


def test_model_init_lets_go_of_the_last_model(stock):
    given = {
        "args": stock.args,
        "model_init": lambda: llama(),
        "train_dataset": stock.train_dataset,
    }
    ours = Trainer(**given, runtime={"backend": "cpu-bf16", **FP32})
    ours.train()
    earlier, plain = weakref.ref(ours.model), runs.dividing_once(transformers.Trainer(**given))
    ours.train(), plain.train()
    gc.collect()
    assert earlier() is None
    runs.assert_same_run(ours, plain)


def test_it_mixes_with_seq2seq_trainer_which_generates_in_bf16(tmp_path):
    class Seq2Seq(Trainer, transformers.Seq2SeqTrainer):
        pass

    model, seen = t5(), set()
    model.lm_head.register_forward_hook(lambda _, __, out: seen.add(out.dtype))
    args = transformers.Seq2SeqTrainingArguments(
        tmp_path, max_steps=1, predict_with_generate=True, generation_max_length=4, use_cpu=True
    )
    data = list(runs.rows(model, 4))
    trainer = Seq2Seq(model, args, train_dataset=data, runtime={"backend": "cpu-bf16"})
    trainer.train()
    assert len(trainer.predict(data).predictions) == 4
    assert seen == {torch.bfloat16}


def test_torch_compile_becomes_the_runtimes_compile(stock, monkeypatch):
    seen = []
    monkeypatch.setattr(torch, "compile", lambda model, **options: seen.append(options) or model)
    ours = trained(llama(), {**FP32, "compile": {"dynamic": False}}, torch_compile_backend="eager")
    assert seen == [{"backend": "eager", "dynamic": False}]
    runs.assert_same_run(ours, stock)


def test_a_plain_backward_under_a_loss_scale_is_an_error():
    class Plain(Trainer):
        def training_step(self, model, inputs, count):
            (loss := model(**inputs).loss).backward()
            return loss.detach()

    with pytest.raises(halfstep.HalfstepError, match="backward"):
        trained(llama(), {"precision": "fp16"}, kind=Plain)


def test_a_verdict_that_comes_late_as_on_a_gpu_still_holds_the_scheduler():
    class Behind(EagerBackend):
        name, device_type, asynchronous = "behind", "cpu", True

    trainer = make(llama(), {"backend": Behind()}, optim="adamw_torch_fused")
    runs.poison(trainer.model.model.norm, {1}, trainer)
    trainer.train()
    assert trainer.lr_scheduler.last_epoch == trainer.state.global_step - 1
    assert all(p.isfinite().all() for p in trainer.model.parameters())


class OnMeta(EagerBackend):
    name, device_type = "meta", "meta"

    def select_device(self):
        return torch.device("meta")


class Lazy(EagerBackend):
    name, device_type, lazy = "lazy", "cpu", True


@pytest.mark.parametrize(
    ("runtime", "settings", "message"),
    [
        ({"precision": "fp16"}, {"bf16": True}, "bf16=True asks for bf16.*computes in fp16"),
        (FP8, {"fp16": True}, "fp16=True asks for fp16.*computes in fp8"),
        ({}, {"fp16": True}, "fp16=True asks for fp16.*computes in bf16"),
        ({}, {"bf16_full_eval": True}, "Leave them out"),
        ({}, {"optim": "lomo"}, "another optimizer"),
        ({"accumulate": 2}, {}, "accumulate=2.*gradient_accumulation_steps=3"),
        ({"max_grad_norm": 1.0}, {}, "max_grad_norm=1.0.*max_grad_norm=0.5"),
        ({"max_grad_norm": None}, {}, "max_grad_norm=None.*max_grad_norm=0.5"),
        ({"ddp": {"bucket_cap_mb": 5}}, {"ddp_bucket_cap_mb": 9}, "one place"),
        ({"compile": False}, {"torch_compile": True}, "one place"),
        ({"shard": {"tensor": 2}}, {}, "tensor.*halfstep.Runtime"),
        ({"backend": OnMeta()}, {}, "batches on cpu.*runs on meta"),
        ({"backend": Lazy()}, {}, "lazy.*halfstep.Runtime"),
    ],
)
def test_what_cannot_combine_is_refused(runtime, settings, message):
    with pytest.raises(ValueError, match=message):
        make(llama(), runtime, **settings)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [("deepspeed", "zero2.json", "DeepSpeed"), ("fsdp", True, "fsdp"), ("_n_gpu", 2, "--nproc 2")],
)
def test_other_ways_to_spread_a_model_are_refused(tmp_path, field, value, message):
    args = transformers.TrainingArguments(tmp_path, use_cpu=True)
    setattr(args, field, value)  # as an argument it would need DeepSpeed, ranks or GPUs
    with pytest.raises(ValueError, match=message):
        Trainer(llama(), args, runtime={"backend": "cpu-bf16"})


def test_a_trainer_that_lacks_a_private_method_is_refused(monkeypatch):
    monkeypatch.delattr(transformers.Trainer, "_save_scaler")
    with pytest.raises(halfstep.HalfstepError, match="has no _save_scaler"):
        make(llama(), FP32)


def test_settings_may_be_given_twice_if_they_agree(stock):
    runs.assert_same_run(trained(llama(), {**FP32, "accumulate": 3, "max_grad_norm": 0.5}), stock)


@pytest.mark.parametrize("bf16", [False, True])
def test_the_stock_trainer_keeps_a_prepared_models_columns(stock, bf16):
    model = halfstep.Runtime("cpu-bf16", **FP32).prepare(llama())
    losses = logged(trained(model, bf16=bf16), "loss")
    assert losses == pytest.approx(logged(stock, "loss"), rel=1e-3 if bf16 else 1e-6)


def test_core_imports_neither_library():
    script = """
import sys, halfstep.integrations
halfstep.Runtime("cpu-bf16")
assert not [m for m in sys.modules if m.startswith(("transformers", "lightning", "accelerate"))]
"""
    subprocess.run([sys.executable, "-c", script], check=True)
