"""What to write in place of the keywords and members of Hugging Face's `Accelerator`."""

from collections.abc import Iterable


def _by_name(advice: dict[str, str]) -> dict[str, str]:
    return {name: text for names, text in advice.items() for name in names.split()}


_LOGGING = (
    "Call your logger yourself if rt.is_main. optimizer.last_step.loss is the loss to log, and "
    "docs/guides/recipes.md has a script."
)
_PLACEMENT = "Leave it out: rt.prepare always moves models and batches to rt.device."
_SHARDING = "Pass shard=True to Runtime, or a mapping such as shard={'tensor': 2}."
_BATCHES = (
    "Leave it out: a prepared loader gives each rank whole batches of batch_size, and evens the "
    "ranks out. If each rank loads its own share, use rt.prepare(loader, split=False)."
)

_KEYWORDS = _by_name(
    {
        "mixed_precision": "Pass precision='bf16', 'fp16' or 'fp8', or 'fp32' for none.",
        "gradient_accumulation_steps gradient_accumulation_plugin": "Pass accumulate=n, and leave "
        "`with accelerator.accumulate(model):` out of the loop.",
        "cpu": "Name the backend, as in Runtime('cpu-bf16').",
        "device_placement": _PLACEMENT,
        "split_batches dataloader_config dispatch_batches even_batches": _BATCHES,
        "fsdp_plugin deepspeed_plugin deepspeed_plugins megatron_lm_plugin": _SHARDING,
        "torch_tp_plugin parallelism_config": _SHARDING,
        "rng_types": "Leave it out: all ranks follow rank 0's order of data. rt.seed(n) seeds.",
        "log_with": _LOGGING,
        "project_dir project_config": "Name the folder as you save: rt.save(folder, keep=n).",
        "step_scheduler_with_optimizer": "Leave it out: a prepared scheduler moves only if there "
        "was an update since it last did, so it can be stepped per batch or per epoch.",
        "kwargs_handlers": "Pass ddp={...} for DDP, scaler={...} for the loss scale, or timeout=.",
        "dynamo_backend dynamo_plugin": "Pass compile=True, or torch.compile's options as a dict.",
    }
)

_MEMBERS = _by_name(
    {
        "is_main_process should_save_model": "Use rt.is_main.",
        "is_local_main_process": "Use rt.local_rank == 0.",
        "is_last_process": "Use rt.rank == rt.world_size - 1.",
        "on_main_process on_process on_last_process": "Test rt.is_main or rt.rank in the function.",
        "on_local_main_process on_local_process": "Test rt.local_rank in the function.",
        "num_processes": "Use rt.world_size.",
        "process_index": "Use rt.rank.",
        "local_process_index": "Use rt.local_rank.",
        "data_parallel_rank data_parallel_shard_rank": "Use rt.data_rank.",
        "use_distributed multi_device distributed_type": "Use rt.world_size > 1.",
        "state": "Use rt.backend, rt.device, rt.rank and rt.world_size.",
        "wait_for_everyone": "Use rt.barrier().",
        "main_process_first local_main_process_first": "Use rt.main_first().",
        "split_between_processes": "Use items[rt.rank :: rt.world_size].",
        "set_trigger check_trigger": "Call rt.reduce(flag, 'max') on every rank.",
        "pad_across_processes": "Pass pad=value to rt.gather or rt.gather_for_metrics.",
        "mixed_precision native_amp": "Use rt.backend.precision.",
        "gradient_accumulation_steps": "Use rt.accumulate.",
        "no_sync trigger_sync_in_backward": "Leave it out: with Runtime(accumulate=n) or "
        "accumulate='manual', the ranks exchange gradients only once for each update.",
        "gradient_state": "Use rt.sync_gradients and loader.is_last.",
        "optimizer_step_was_skipped": "Use optimizer.step_was_skipped.",
        "lomo_backward": "Use rt.backward(loss).",
        "prepare_model prepare_optimizer prepare_scheduler prepare_data_loader": "Use rt.prepare.",
        "unwrap_model": "Use rt.unwrap(model).",
        "free_memory clear": "Use rt.release(model, optimizer, ...).",
        "join_uneven_inputs even_batches split_batches dispatch_batches": _BATCHES,
        "save_state": "Use rt.save(folder).",
        "load_state": "Use rt.load(folder).",
        "skip_first_batches": "Leave it out: after rt.load, a prepared loader goes on with the "
        "next batch.",
        "register_for_checkpointing register_save_state_pre_hook register_load_state_pre_hook": (
            "Use rt.register(name, stateful), or rt.save(folder, extra=...)."
        ),
        "save_model get_state_dict": "Call rt.export(model, path) or model.save_pretrained(folder) "
        "on every rank.",
        "init_trackers get_tracker trackers log": _LOGGING,
        "end_training": "Use rt.close().",
        "profile": "Use torch.profiler.profile.",
    }
)


def refuse_keywords(keywords: Iterable[str]) -> None:
    """Raise if one of these, which nothing here takes, is Accelerate's."""
    if found := [
        f"{name}= is Accelerate's. {_KEYWORDS[name]}" for name in keywords if name in _KEYWORDS
    ]:
        raise TypeError("\n".join(found)) from None


def refuse_member(name: str) -> None:
    """Raise if this name, which a Runtime lacks, is Accelerate's."""
    if name in _MEMBERS:
        raise AttributeError(f"{name} is Accelerate's, and a Runtime has none. {_MEMBERS[name]}")
