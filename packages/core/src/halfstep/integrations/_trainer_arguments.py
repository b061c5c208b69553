"""Reconciles TrainingArguments with a Runtime's, and refuses what cannot go together."""

from collections.abc import Mapping
from typing import Any

from halfstep.backends._shard_options import parse_shard
from halfstep.integrations._driver import OWN_LOOP, Driver


def cannot_combine(what: str) -> ValueError:
    return ValueError(
        f"{what} cannot go with halfstep's Trainer, which places the model, reduces the gradients "
        f"and updates by itself. Leave it out, or use transformers' own Trainer. To split a model "
        "among the ranks, pass runtime={'shard': True}."
    )


def refuse_other_engines(args: Any, model: Any) -> None:
    devices = set((getattr(model, "hf_device_map", None) or {}).values())
    for what, asked in {
        "DeepSpeed": args.deepspeed or args.deepspeed_plugin,
        "TrainingArguments(fsdp=...)": args.fsdp,
        "TrainingArguments(parallelism_config=...)": args.parallelism_config,
        "Splitting the model as it loads": len(devices) > 1
        or getattr(model, "is_distributed_loading_by_transformers", False),
    }.items():
        if asked:
            raise cannot_combine(what)
    if any(part in (name := args.optim.value) for part in ("lomo", "layerwise")):
        raise ValueError(
            f"optim={name!r} updates during backward, before halfstep has unscaled, reduced and "
            "checked the gradients. Choose another optimizer."
        )
    if args.bf16_full_eval or args.fp16_full_eval:
        raise ValueError(
            "bf16_full_eval and fp16_full_eval would cast the weights that halfstep keeps. Leave "
            "them out: evaluation runs in the runtime's precision, and weights='bf16' halves them."
        )
    if args.n_gpu > 1:
        raise ValueError(
            f"This process sees {args.n_gpu} GPUs, for which the Trainer would use DataParallel. "
            f"Start it with `halfstep run --nproc {args.n_gpu}` or torchrun, or show it one GPU."
        )


def merged(given: Mapping[str, Any], args: Any) -> dict[str, Any]:
    """The Runtime's arguments, with the TrainingArguments that halfstep carries out."""
    arguments = dict(given)
    if shard := given.get("shard"):
        if parse_shard(shard).tensor > 1:
            raise ValueError(
                "The Trainer gives each rank other data, and tensor parallelism needs the same. "
                f"Leave shard's 'tensor' out, or {OWN_LOOP}."
            )
        # Or each rank would hold the whole model's gradients while they accumulate.
        arguments["shard"] = {"accumulate_sharded": True, **({} if shard is True else shard)}
    for ours, theirs in (
        ("accumulate", "gradient_accumulation_steps"),
        ("max_grad_norm", "max_grad_norm"),
    ):
        value = getattr(args, theirs)
        if (own := arguments.pop(ours, value)) != "manual" and (own or 0) != value:
            raise ValueError(
                f"runtime has {ours}={own!r}, and TrainingArguments has {theirs}={value!r}. "
                "Set it in TrainingArguments alone."
            )
    compiling = {"backend": args.torch_compile_backend, "mode": args.torch_compile_mode}
    ddp = {name: getattr(args, f"ddp_{name}") for name in ("bucket_cap_mb", "broadcast_buffers")}
    for ours, theirs, options in ("compile", "torch_compile", compiling), ("ddp", "ddp_*", ddp):
        if options := {key: value for key, value in options.items() if value is not None}:
            own = arguments.get(ours)
            held = dict(own) if isinstance(own, Mapping) else {own: True} if own == "blocks" else {}
            if own is False or held | options != options | held:
                raise ValueError(
                    f"runtime has {ours}={own!r}, and TrainingArguments' {theirs} asks for "
                    f"{options}. Set it in one place."
                )
            arguments[ours] = held | options
    return arguments


def check_agreement(driver: Driver, args: Any) -> None:
    runtime, asked = driver.runtime, args.mixed_precision
    if asked not in ("no", runtime.backend.precision.replace("fp8", "bf16")):
        source = f"{asked}=True" if args.bf16 or args.fp16 else "Accelerate's configuration"
        raise ValueError(
            f"{source} asks for {asked}, and the runtime computes in {runtime.backend.precision}. "
            f"Pass {asked}=False, and choose with runtime={{'precision': ...}} alone."
        )
    if not driver.has_device(args.device):
        raise ValueError(
            f"The Trainer puts batches on {args.device}, and the {runtime.backend.name} backend "
            f"runs on {runtime.device}. Choose the backend of that device, or pass "
            f"TrainingArguments(use_cpu={runtime.device.type == 'cpu'})."
        )
    if args.world_size != runtime.world_size:
        raise ValueError(
            f"{runtime.world_size} ranks were started, and the Trainer deals data to "
            f"{args.world_size}. On CPUs, pass TrainingArguments(use_cpu=True)."
        )
