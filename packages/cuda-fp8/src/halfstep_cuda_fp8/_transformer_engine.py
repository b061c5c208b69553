"""NVIDIA's Transformer Engine as an engine.

tools/check_transformer_engine.py checks each name and keyword here against the published source.
"""

import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, ClassVar

import torch
import transformer_engine.pytorch as te
from torch import Tensor, nn
from transformer_engine.common import recipe as recipes
from transformer_engine.pytorch.distributed import in_fp8_activation_recompute_phase
from transformer_engine.pytorch.quantization import FP8GlobalStateManager

from halfstep import HalfstepError
from halfstep_cuda_fp8._engines import TRANSFORMER_ENGINE, Engine

# Each recipe's class, hardware probe and alignment.
_RECIPES = {
    "current": (recipes.Float8CurrentScaling, te.is_fp8_available, 16),
    "delayed": (recipes.DelayedScaling, te.is_fp8_available, 16),
    "block": (recipes.Float8BlockScaling, te.is_fp8_block_scaling_available, 128),
    "mxfp8": (recipes.MXFP8BlockScaling, te.is_mxfp8_available, 32),
    # Its blocks hold 16 values, but the library itself pads for it to 128.
    "nvfp4": (recipes.NVFP4BlockScaling, te.is_nvfp4_available, 128),
}
_FORMATS = {"hybrid": recipes.Format.HYBRID, "e4m3": recipes.Format.E4M3}
_PASSES = {"forward": "scaling_fwd", "backward": "scaling_bwd"}


class TransformerEngine(Engine):
    name = TRANSFORMER_ENGINE
    has_layernorm = True
    _recorded: ClassVar[int] = 0
    """Training calls under delayed scaling. The library pools their maxima across the process."""

    def __init__(self, recipe: str, amax_reduction_group: Any = None, **options: Any) -> None:
        _check(amax_reduction_group, **options)
        if "fp8_format" in options:
            options["fp8_format"] = _FORMATS[options["fp8_format"].lower()]
        recipe_class, _, self.alignment = _RECIPES[recipe]
        self.recipe = recipe
        self.has_scales = recipe == "delayed"
        self._settings = recipe_class(**options)
        self._group = amax_reduction_group

    def unmet_need(self, device: torch.device) -> str | None:
        _, probe, _ = _RECIPES[self.recipe]
        available, reason = probe(return_reason=True)
        if (
            available
            and self.recipe == "nvfp4"
            and torch.cuda.get_device_capability(device)[0] > 11
        ):
            # The probe allows these, where the recipe is known to crash or give zero gradients.
            return "It needs compute capability 10.0 or higher, and below 12.0."
        return None if available else reason

    def build(self, layer: nn.Linear | nn.LayerNorm) -> nn.Module:
        if isinstance(layer, nn.LayerNorm):
            return te.LayerNorm(layer.normalized_shape, eps=layer.eps, device="meta")
        outputs, inputs = layer.weight.shape
        kernel = te.Linear(inputs, outputs, bias=layer.bias is not None, device="meta")
        if self.has_scales:
            with torch.inference_mode(False), self.autocast():  # Scales must exist to be loaded.
                kernel.init_fp8_metadata(num_gemms=1)
        return kernel

    def linear(self, kernel: nn.Module, rows: Tensor) -> Tensor:
        entered = FP8GlobalStateManager.is_fp8_enabled()
        if self.has_scales and (not entered or _in_foreign_recompute()):
            raise HalfstepError(
                "A layer with delayed scaling ran under torch.utils.checkpoint or a bare "
                "torch.autocast, where its scales would be wrong. Use rt.checkpoint (or "
                "backend.checkpoint) and the backend's autocast, or pass recipe='current'."
            )
        if self.has_scales and torch.is_grad_enabled():
            TransformerEngine._recorded += 1
        if entered:
            return kernel(rows)
        # torch.utils.checkpoint restores torch's autocast only.
        with self.autocast():
            return kernel(rows)

    def note_sharding(self, kernel: Any) -> None:
        # It looks for itself among FSDP2's children, and otherwise keeps each gathered weight in
        # fp8 until backward. Releases that have no such check ignore this.
        kernel._is_fsdp2 = True

    def autocast(self) -> AbstractContextManager[Any]:
        region = te.autocast(enabled=True, recipe=self._settings, amax_reduction_group=self._group)
        return self._moving_scales_if_used(region) if self.has_scales else region

    @contextmanager
    def _moving_scales_if_used(self, region: AbstractContextManager[Any]) -> Iterator[None]:
        """Leaving with grad mode on moves all scales, by a collective that every rank must join."""
        before = self._recorded
        with ExitStack() as outer, region:
            try:
                yield
            finally:
                if self._recorded == before:
                    outer.enter_context(torch.no_grad())

    @contextmanager
    def during_backward(self) -> Iterator[None]:
        try:
            yield
        except (AttributeError, TypeError) as error:
            # The first backward has let go of what was saved. Releases differ in how that fails.
            if "restore_from_" not in traceback.extract_tb(error.__traceback__)[-1].name:
                raise
            raise HalfstepError(
                "Transformer Engine's layers allow one backward for each forward, even with "
                "retain_graph=True. Add the losses up and call rt.backward once, run the forward "
                "again, or pass engine='torchao'."
            ) from error

    def checkpoint(self, function: Callable[..., Any], *args: Any) -> Any:
        if not torch.is_grad_enabled():
            # Older releases would put scales aside here, and hand them to the next recompute.
            return function(*args)
        return te.checkpoint(lambda args: function(*args), args, use_reentrant=False)

    def get_scales(self, kernel: Any) -> dict[str, Tensor]:
        if not self.has_scales or not isinstance(kernel, te.Linear):
            return {}
        live, scales = kernel.get_fp8_meta_tensors(), {}
        for name, key in _PASSES.items():
            scales[f"{name}_scale"], scales[f"{name}_amax_history"] = (t.cpu() for t in live[key])
        return scales

    def set_scales(self, kernel: Any, scales: Mapping[str, Tensor]) -> bool:
        own = self.get_scales(kernel)
        if not all(_fits(scales.get(name), tensor) for name, tensor in own.items()):
            return False
        if own:
            kernel.reset_fp8_meta_tensors(
                {
                    key: [
                        scales[f"{name}_scale"],
                        _resize(scales[f"{name}_amax_history"], len(own[f"{name}_amax_history"])),
                    ]
                    for name, key in _PASSES.items()
                }
            )
        return own.keys() == scales.keys()

    def __getstate__(self) -> dict[str, Any]:
        if self._group is not None:
            warnings.warn(
                "A process group cannot be pickled, so the copy has no amax_reduction_group.",
                stacklevel=2,
            )
        return {**vars(self), "_group": None}


def _check(
    group: Any,
    fp8_format: Any = "hybrid",
    margin: Any = 0,
    amax_history_len: Any = 1,
    amax_compute_algo: Any = "max",
    reduce_amax: Any = True,
) -> None:
    """Transformer Engine would find most of these only in a kernel, or never."""
    if not isinstance(fp8_format, str) or fp8_format.lower() not in _FORMATS:
        raise ValueError(f"fp8_format must be 'hybrid' or 'e4m3', not {fp8_format!r}.")
    for name, value, least in ("margin", margin, 0), ("amax_history_len", amax_history_len, 1):
        if type(value) is not int or value < least:
            raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    if amax_compute_algo not in ("max", "most_recent") and not callable(amax_compute_algo):
        raise ValueError(
            "amax_compute_algo must be 'max', 'most_recent' or a function, "
            f"not {amax_compute_algo!r}."
        )
    if not isinstance(reduce_amax, bool):
        raise TypeError(f"reduce_amax must be True or False, not {reduce_amax!r}.")
    if group is not None and not isinstance(group, torch.distributed.ProcessGroup):
        raise TypeError(f"amax_reduction_group must be a process group, not {group!r}.")
    if group is not None and not reduce_amax:
        raise ValueError("amax_reduction_group has no effect with reduce_amax=False. Drop one.")


def _in_foreign_recompute() -> bool:
    in_backward = torch._C._current_graph_task_id() != -1
    return in_backward and not in_fp8_activation_recompute_phase()


def _fits(saved: object, own: Tensor) -> bool:
    """Whether the shapes agree, apart from the length of a history."""
    if not isinstance(saved, Tensor) or saved.numel() == 0:
        return False
    return saved.dim() == own.dim() and saved.shape[-1] == own.shape[-1]


def _resize(history: Tensor, length: int) -> Tensor:
    """Keep the open slot, which comes first, and the newest entries, which come last."""
    past = torch.cat([history.new_zeros(length, history.shape[1]), history[1:]])
    return torch.cat([history[:1], past[len(past) - length + 1 :]])
