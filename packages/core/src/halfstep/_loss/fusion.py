"""`fuse_loss=True`: hooks under which a transformers model's head returns `Logits`."""

import functools
import inspect
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn import functional

from halfstep._errors import HalfstepError
from halfstep._loss.linear import Settings, chunked_loss
from halfstep._loss.logits import Head, Logits
from halfstep._shards import is_sharded
from halfstep._tree import map_leaves

_CHECKED_TOKENS = 256  # at a time
_TOLERANCE = 1e-3


def language_models(module: Any) -> Iterator[nn.Module]:
    """The outermost modules that declare a head, as those of transformers and PEFT do."""
    if hasattr(module, "get_output_embeddings") and module.get_output_embeddings() is not None:
        yield module
    else:
        for child in module.children():
            yield from language_models(child)


def fuse_loss(model: nn.Module) -> list[Any]:
    """Returns what removes the hooks, unless the model has them already."""
    hooks = model._forward_pre_hooks.values()
    if any(isinstance(getattr(hook, "__self__", None), _Fusion) for hook in hooks):
        return []
    return [_Fusion(model)]


class _Fusion:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._arguments = list(inspect.signature(model.forward).parameters)
        self._handles = [
            model.register_forward_pre_hook(self._before_model, with_kwargs=True),
            model.register_forward_hook(self._after_model, always_call=True),
        ]
        self._fusing = self._has_fused = self._is_checked = False
        self._given: tuple[Tensor, Tensor] | None = None

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before_model(self, model: Any, args: Any, kwargs: Any) -> None:
        given = dict(zip(self._arguments, args, strict=False)) | kwargs
        self._fusing, self._has_fused = model.training and given.get("labels") is not None, False
        # PEFT may wrap the head, and resizing the vocabulary replaces it.
        for head in model.get_output_embeddings().modules():
            if isinstance(head, nn.Linear) and self._after_head not in head._forward_hooks.values():
                self._handles.append(head.register_forward_pre_hook(self._before_head))
                self._handles.append(head.register_forward_hook(self._after_head))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before_head(self, head: nn.Linear, args: Any) -> Any:
        """The head runs on one token, which shows the dtype that it computes in."""
        if not (self._fusing and self._model.training):  # Ctrl-C skips the hook that ends a call
            return None
        if type(head).forward is not nn.Linear.forward or len(args) != 1:
            self._refuse(f"its head is a {type(head).__name__}, and not a plain Linear")
        if not isinstance(hidden := args[0], Tensor):
            self._refuse("its head has several layers, as with an adapter on it")
        self._given = hidden, head.weight
        return hidden.detach().reshape(-1, hidden.shape[-1])[:1]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _after_head(self, head: nn.Linear, args: Any, sample: Tensor) -> Any:
        if self._given is None:
            return None
        (hidden, weight), self._given = self._given, None
        if is_sharded(head.weight) and not is_sharded(weight):
            self._refuse("its head is a unit of sharding, whose weight is gone before the loss")
        bias = None if head.bias is None else _whole(head.bias)
        loss = functools.partial(self._loss, head)
        return Logits(Head(_whole(weight), bias, sample.dtype, loss, self._refuse), _whole(hidden))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _after_model(self, model: nn.Module, args: Any, outputs: Any) -> Any:
        fusing, self._fusing, self._given = self._fusing, False, None
        if not fusing or outputs is None:  # which it is after an error
            return None
        if not self._has_fused and hasattr(outputs, "to_tuple") and "logits" not in outputs:
            return None  # It has done without them by itself, as under TRL.
        if not self._has_fused:
            self._refuse("its loss is not the cross-entropy of a linear head")
        outputs = map_leaves(lambda leaf: None if isinstance(leaf, Logits) else leaf, outputs)
        # A ModelOutput has no key for a field that is None.
        return type(outputs)(**outputs) if hasattr(outputs, "to_tuple") else outputs

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _loss(self, head: nn.Linear, logits: Logits, target: Tensor, settings: Settings) -> Tensor:
        loss = chunked_loss(logits.hidden, logits.head.weight, logits.head.bias, target, settings)
        if not self._is_checked and len(target):
            in_fp32 = settings.dtype is torch.float32  # which the model may have asked for
            with torch.autocast(logits.device.type, enabled=False) if in_fp32 else nullcontext():
                self._check(head, logits, target, settings)
        self._has_fused = True
        return loss

    @torch.no_grad()
    def _check(self, head: nn.Linear, logits: Logits, target: Tensor, settings: Settings) -> None:
        """Token by token, against the real head and the model's own arithmetic on its logits."""
        labels = target.where(target != settings.ignore_index, 0).to(logits.device, torch.int64)
        settings = settings._replace(reduction="none", ignore_index=-1)
        weight, bias, smoothing = logits.head.weight, logits.head.bias, settings.label_smoothing
        self._fusing, fused, own = False, [], []
        for at in range(0, len(labels), _CHECKED_TOKENS):
            hidden, label = (each[at : at + _CHECKED_TOKENS] for each in (logits.hidden, labels))
            made = functools.reduce(lambda x, step: step(x), logits.steps, head(hidden).float())
            own += [
                functional.cross_entropy(made, label, reduction="none", label_smoothing=smoothing)
            ]
            fused += [chunked_loss(hidden, weight, bias, label, settings)]
        self._fusing = True
        expected = torch.cat(own)
        gap = (torch.cat(fused) - expected).abs().nanmean()
        if gap > _TOLERANCE * (1 + expected.nanmean()):
            self._refuse(f"on the first batch, a token's fused loss is {gap:.2g} off its own")
        self._is_checked = True

    def _refuse(self, reason: str) -> NoReturn:
        model = getattr(self._model, "get_base_model", lambda: self._model)()
        raise HalfstepError(
            f"fuse_loss=True cannot serve {type(model).__name__}: {reason}. Leave fuse_loss out, "
            "or compute the loss yourself with halfstep.linear_cross_entropy."
        )


def _whole(tensor: Any) -> Tensor:
    """Under tensor parallelism, each peer computes the whole loss."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor
