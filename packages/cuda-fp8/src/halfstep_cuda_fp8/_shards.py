"""Tells a sharded model's parts, without importing torch's sharding for a model that has none."""

from torch import Tensor, nn


def is_sharded(weight: Tensor) -> bool:
    return hasattr(weight, "device_mesh")


def local_part(weight: Tensor) -> Tensor:
    """The very tensor that FSDP2 looks at. `to_local` may give a view of it."""
    return getattr(weight, "_local_tensor", weight)


def has_own_gather(weight: Tensor) -> bool:
    return is_sharded(weight) and "fsdp_pre_all_gather" in vars(local_part(weight))


def gather_plainly(model: nn.Module) -> None:
    """It takes effect when FSDP2 next wraps the model."""
    for weight in filter(has_own_gather, model.parameters()):
        shard = vars(local_part(weight))
        del shard["fsdp_pre_all_gather"], shard["fsdp_post_all_gather"]
