"""Tensor parallelism: chooses one of torch's styles for each layer that the plan names."""

import copy
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, distribute_module
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    parallelize_module,
)

from halfstep._blocks import matches
from halfstep._errors import HalfstepError
from halfstep._protocols import Collectives
from halfstep._ranks.exchange import exchange
from halfstep._ranks.layout import divisors
from halfstep._shards import is_sharded, local_part
from halfstep.backends._repair import Repair
from halfstep.backends._shard_options import ShardOptions

Styles = dict[str, ParallelStyle]
_HAS_STYLE = "_halfstep_has_style"


class _OnEachHead(ParallelStyle):
    """For a layer that all heads share, such as a norm of the queries: its gradients add up."""

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        held: dict[str, Any] = {}

        def make_local(layer: nn.Module, _: Any) -> None:
            held.update(layer.named_parameters(recurse=False))
            for name, weight in held.items():
                layer._parameters[name] = weight.to_local(grad_placements=[Partial()])

        module.register_forward_pre_hook(make_local)
        module.register_forward_hook(lambda m, *_: m._parameters.update(held), always_call=True)
        return distribute_module(module, device_mesh)


# The words of the plans that Hugging Face models carry.
_NAMED: dict[str, Callable[[], ParallelStyle]] = {
    "colwise": ColwiseParallel,
    "rowwise": RowwiseParallel,
    "replicated_with_grad_allreduce": _OnEachHead,
    **dict.fromkeys(
        ("colwise_gather_output", "colwise_rep", "embedding_colwise"),
        lambda: ColwiseParallel(output_layouts=Replicate()),
    ),
    **dict.fromkeys(
        ("rowwise_split_input", "rowwise_rep", "embedding_rowwise"),
        lambda: RowwiseParallel(input_layouts=Replicate()),
    ),
}


def choose_styles(root: nn.Module, options: ShardOptions, whole: set[Tensor]) -> Styles:
    """By module name, for the layers that have none yet. It raises before anything is changed."""
    if options.tensor == 1:
        return {}
    uses = Counter(p for _, p in root.named_parameters(remove_duplicate=False))
    styles: Styles = {}
    for name, style in _planned(root, options.plan):
        layer = root.get_submodule(name)
        if any(map(is_sharded, layer.parameters())) or _HAS_STYLE in vars(layer):
            continue
        fits = _width(layer, style) % options.tensor == 0
        stays_whole = not whole.isdisjoint(layer.parameters(recurse=False))
        is_tied = any(uses[p] > 1 for p in layer.parameters())
        if options.plan is None and _is_optional(style) and (stays_whole or is_tied or not fits):
            continue
        if stays_whole:
            raise ValueError(
                f"{name} has a weight that cannot be sharded. Leave it out of the plan."
            )
        styles[name] = style
    _require_division(root, styles, options.tensor)
    planned = Counter(p for name in styles for p in root.get_submodule(name).parameters(False))
    for name, parameter in root.named_parameters():
        if 0 < planned[parameter] < uses[parameter]:
            raise ValueError(f"{name} is tied. The plan must name all layers that use it, or none.")
    return styles


def apply(root: nn.Module, styles: Styles, mesh: DeviceMesh) -> None:
    repair, tied = Repair(root), dict(root.named_parameters(remove_duplicate=False))
    for name, style in styles.items():
        layer = root.get_submodule(name)
        frozen = [key for key, p in layer.named_parameters() if not p.requires_grad]
        parallelize_module(layer, mesh, style, src_data_rank=None)
        for key in frozen:  # which not every style keeps
            layer.get_parameter(key).requires_grad_(False)
        vars(layer)[_HAS_STYLE] = True
    placements: dict[Tensor, Any] = {}
    for name, new in root.named_parameters(remove_duplicate=False):
        if (
            isinstance(new, DTensor)
            and placements.setdefault(tied[name], new.placements) != new.placements
        ):
            raise ValueError(f"{name} is tied to a weight that the plan cuts in another direction.")
    repair.restore_ties(root)


def require_equal_gradients(root: nn.Module, ranks: Collectives, peers: int) -> None:
    """A whole weight that meets cut activations gets only a part of its gradient."""
    uncut = {name: p for name, p in root.named_parameters() if not _is_cut(p, ranks.world_size)}
    parts = [torch.zeros(()) if p.grad is None else local_part(p.grad) for p in uncut.values()]
    values = (part.coalesce().values() if part.is_sparse else part for part in parts)
    own = [(each.sum(dtype=torch.float32).item(), each.norm().item()) for each in values]
    found = exchange(ranks, "the check of tensor-parallel gradients", own)
    for rank, theirs in enumerate(found):
        first = found[rank - rank % peers]
        for name, (total, size), (expected, _) in zip(uncut, theirs, first, strict=True):
            if abs(total - expected) > 0.05 * size:
                raise HalfstepError(
                    f"The ranks of a tensor-parallel group get different gradients for {name}, so "
                    "it is used between two layers that the plan cuts. Give its module the style "
                    "'replicated_with_grad_allreduce' in shard's plan, or leave its block out."
                )


def _is_cut(parameter: Any, world_size: int) -> bool:
    spans_peers = is_sharded(parameter) and parameter.device_mesh.size() == world_size
    return spans_peers and not parameter.placements[-1].is_replicate()


def _planned(
    root: nn.Module, plan: Mapping[str, Any] | None
) -> Iterator[tuple[str, ParallelStyle]]:
    """A plan's names start at the root, or at the model inside a wrapper such as PEFT's."""
    modules = dict(root.named_modules())
    carrier = next((name for name, each in modules.items() if vars(each).get("_tp_plan")), None)
    carried = {} if carrier is None else vars(modules[carrier])["_tp_plan"]
    if not (plan or carried):
        raise ValueError(
            f"This {type(root).__name__} carries no plan for tensor parallelism. Pass one, such as "
            "shard={'tensor': 2, 'plan': {'up': ColwiseParallel(), 'down': RowwiseParallel()}}."
        )
    for pattern, style in (plan or carried).items():
        patterns = pattern, f"{carrier or 'base_model.model'}.{pattern}"
        names = [name for name in modules if any(matches(name, each) for each in patterns)]
        if isinstance(style, str) and style in _NAMED:
            style = _NAMED[style]()
        if not isinstance(style, ParallelStyle):
            raise ValueError(
                f"The plan gives {pattern!r} the style {style!r}. Pass a plan of torch's styles, "
                "such as ColwiseParallel(), in shard={'plan': ...}."
            )
        if plan and not names:
            raise ValueError(f"The plan's {pattern!r} names no module of this model.")
        for name in names:
            yield from _for_layer(name, modules[name], style)


def _for_layer(name: str, layer: Any, style: ParallelStyle) -> Iterator[tuple[str, ParallelStyle]]:
    """Each layer gets a style of its own, since torch's remember what they were applied to."""
    if not _cuts_a_matrix(style) or isinstance(layer, (nn.Linear, nn.Embedding)):
        yield name, copy.copy(style)
    elif hasattr(layer, "modules_to_save"):
        for key, inner in layer.named_modules(prefix=name):
            if isinstance(inner, (nn.Linear, nn.Embedding)):
                yield key, copy.copy(style)
    elif _is_plain_lora(layer):
        # The factor on the side that is cut follows the layer. The other is whole on every rank.
        factor = "lora_B" if isinstance(style, ColwiseParallel) else "lora_A"
        for key in ("base_layer", *(f"{factor}.{adapter}" for adapter in layer.lora_A)):
            yield f"{name}.{key}", copy.copy(style)
    else:
        raise ValueError(
            f"{name} is a {type(layer).__name__}, but {type(style).__name__} cuts only a Linear, "
            "an Embedding, or a Linear with plain LoRA. Pass a plan that leaves its block out."
        )


def _is_plain_lora(layer: Any) -> bool:
    has_variant = getattr(layer, "lora_variant", None) or any(
        getattr(layer, "use_dora", {}).values()
    )
    return hasattr(layer, "lora_A") and isinstance(layer.base_layer, nn.Linear) and not has_variant


def _cuts_a_matrix(style: ParallelStyle) -> bool:
    return isinstance(style, (ColwiseParallel, RowwiseParallel))


def _is_optional(style: Any) -> bool:
    """Whether it takes and gives whole tensors, so that its neighbours do not depend on it."""
    return _cuts_a_matrix(style) and all(
        each.is_replicate() for each in (*style.input_layouts, *style.output_layouts)
    )


def _width(layer: Any, style: ParallelStyle) -> int:
    """The size of the dimension that is cut, or 0."""
    if not _cuts_a_matrix(style):
        return 0
    by_rows = isinstance(style, ColwiseParallel) == isinstance(layer, nn.Linear)
    return layer.weight.shape[0 if by_rows else 1]


def _require_division(root: nn.Module, styles: Styles, size: int) -> None:
    counts = {}
    for name, style in styles.items():
        layer = root.get_submodule(name)
        if width := _width(layer, style):
            counts[f"the {width} features of {name}"] = width
        if isinstance(style, ColwiseParallel) and not _is_optional(style):
            owner = root.get_submodule(
                name.split(".base_layer")[0].split(".lora_B")[0].rpartition(".")[0]
            )
            head = getattr(owner, "head_dim", None)
            if isinstance(head, int) and width % head == 0:
                counts[f"the {width // head} heads of {name}"] = width // head
    if misfit := [what for what, count in counts.items() if count % size]:
        fitting = ", ".join(map(str, divisors(math.gcd(*counts.values()))))
        raise ValueError(
            f"shard's tensor={size} does not divide {misfit[0]}. Choose from {fitting}."
        )
