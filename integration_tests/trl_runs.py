"""TRL's Trainers with `runtime=`, in scenarios that hold on any number of ranks."""

import math

import datasets
import peft
import pytest
import tokenizers
import torch
import transformers
import trl
from scenario_runs import Scenarios, shared_folder
from small_transformers import VOCABULARY, llama, tokens
from transformers_trainer_runs import assert_same_weights, logged

from halfstep.integrations.transformers import Trainer

SCENARIOS = Scenarios()
TEXTS = ["".join(f" {token}" for token in row.tolist()) for row in tokens(24, seed=1)]
COLUMNS = {
    "SFT": ["prompt", "completion"],
    "DPO": ["prompt", "chosen", "rejected"],
    "GRPO": ["prompt"],
}


def tokenizer():
    numbers = {str(token): token for token in range(VOCABULARY)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers, "2"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="0", eos_token="1"
    )


def lora():
    return peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")


def make(kind, folder, runtime, model=None, extra=(), **settings):
    """The stock Trainer if `runtime` is None."""
    defaults = {"max_steps": 4, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    defaults |= {"logging_steps": 1, "use_cpu": True, "disable_tqdm": True, "learning_rate": 1e-2}
    args = getattr(trl, f"{kind}Config")(folder, **defaults | settings)
    data = datasets.Dataset.from_dict({name: TEXTS[at::3] for at, name in enumerate(COLUMNS[kind])})
    trainer, own = getattr(trl, f"{kind}Trainer"), dict(extra)
    if runtime is not None:
        trainer = type(trainer.__name__, (Trainer, trainer), {})
        own["runtime"] = {"backend": "cpu-bf16", **runtime}
    model = model or llama(initializer_range=0.2)
    return trainer(model=model, args=args, train_dataset=data, processing_class=tokenizer(), **own)


def trained(*arguments, **settings):
    trainer = make(*arguments, **settings)
    trainer.train()
    return trainer


@SCENARIOS.add(["SFT", False], ["SFT", True], ["DPO", False], ["DPO", True])
def equals_the_stock_trainer_in_fp32(kind, shard):
    def run(runtime):
        extra = {"ref_model": llama(initializer_range=0.2)} if kind == "DPO" else {}
        return trained(kind, folder, runtime, extra=extra, bf16=False, optim="sgd")

    with shared_folder() as folder:
        ours, stock = run({"precision": "fp32", "shard": shard}), run(None)
    assert_same_weights(ours.model, stock.model, atol=1e-5)
    assert logged(ours, "loss") == pytest.approx(logged(stock, "loss"), abs=1e-4)


@SCENARIOS.add(["fp32", False], ["bf16", False], ["bf16", True])
def a_fresh_adapter_equals_its_reference(weights, shard):
    with shared_folder() as folder:
        trainer = trained(
            "DPO", folder, {"weights": weights, "shard": shard}, extra={"peft_config": lora()}
        )
    assert logged(trainer, "loss")[0] == pytest.approx(math.log(2), abs=1e-6)
    assert logged(trainer, "loss")[-1] < 0.69


@SCENARIOS.add([False, False], [True, False], [True, True])
def rollouts_and_later_generation_run_under_autocast(adapter, shard):
    def reward(completions, **_):
        return [float(len(text)) for text in completions]

    model, dtypes = llama(), set()
    model.model.layers[0].mlp.register_forward_hook(lambda _, args, out: dtypes.add(out.dtype))
    extra = {"reward_funcs": reward, "peft_config": lora() if adapter else None}
    with shared_folder() as folder:
        settings = {"num_generations": 2, "max_completion_length": 4, "max_steps": 2}
        trainer = trained("GRPO", folder, {"shard": shard}, model, extra, **settings)
    assert trainer.model.generate(input_ids=tokens(1, 0), max_new_tokens=2).shape[1] > 7
    assert (dtypes, trainer.optimizer.updates) == ({torch.bfloat16}, 2)
    assert not torch.is_autocast_enabled("cpu")


@SCENARIOS.add()
def the_options_work_beside_its_own_loss():
    options = {
        "fuse_loss": True,
        "recompute": True,
        "compile": {"blocks": True, "backend": "aot_eager"},
    }
    with shared_folder() as folder:
        plain = trained("SFT", folder, {})
        for checkpointing in False, True:
            ours = trained(
                "SFT",
                folder,
                {"weights": "bf16", **options},
                activation_checkpointing=checkpointing,
            )
            assert logged(ours, "loss") == pytest.approx(logged(plain, "loss"), rel=0.02)


@SCENARIOS.add()
def the_models_own_loss_can_be_fused_in_its_place():
    own = type("SFTTrainer", (trl.SFTTrainer,), {"compute_loss": transformers.Trainer.compute_loss})
    with shared_folder() as folder, pytest.MonkeyPatch.context() as patch:
        stock = trained("SFT", folder, None, bf16=False, optim="sgd")
        patch.setitem(vars(trl), "SFTTrainer", own)
        runtime = {"precision": "fp32", "fuse_loss": True}
        ours = trained("SFT", folder, runtime, bf16=False, optim="sgd")
    assert_same_weights(ours.model, stock.model, atol=1e-5)


def quantized(folder, seed=0):
    model = llama(hidden_size=64, intermediate_size=64, head_dim=16)
    model.model.layers[0].mlp.up_proj.weight.data += seed
    model.save_pretrained(folder)
    if torch.distributed.is_initialized():  # only the first rank writes
        torch.distributed.barrier()
    nf4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    config = transformers.BitsAndBytesConfig(**nf4, bnb_4bit_compute_dtype=torch.bfloat16)
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, dtype=torch.bfloat16
    )


@SCENARIOS.add(["fp32", False], ["bf16", False], ["bf16", True])
def qlora_resumes_bit_for_bit(weights, shard):
    def trainer():
        base = quantized(f"{folder}/base")
        return make(
            "SFT",
            folder,
            {"weights": weights, "shard": shard},
            base,
            {"peft_config": lora()},
            save_steps=2,
        )

    with shared_folder() as folder:
        (whole := trainer()).train()
        whole.accelerator.wait_for_everyone()
        (resumed := trainer()).train(resume_from_checkpoint=f"{folder}/checkpoint-2")
    assert_same_weights(resumed.model, whole.model)
    assert logged(whole, "loss")[-1] < logged(whole, "loss")[0]
