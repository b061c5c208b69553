"""The fast path as an Inductor pass, so that its casts fuse into the kernels around them.

The pass runs on the forward and backward graphs after they are split, so what is saved between
them stays in 16 bits.
"""

import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch._inductor import config, list_mode_options
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._inductor.virtualized import V

from halfstep_cpu_bf16 import _kernels, _matmul

_HOOK = "post_grad_custom_post_pass"
_DEFAULTS = {
    # Otherwise Inductor drops our rounding, as a cast to 16 bits and straight back.
    "emulate_precision_casts": True,
    # On the CPU its own random numbers make dropout several times slower than in eager mode.
    "fallback_random": True,
}
# The LSTM ops keep a workspace that only `_kernels.run` knows how to narrow. Pooling is exact.
_OPS = set(_kernels.FUNCTIONAL) - {_kernels.LSTM, _kernels.LSTM_BACKWARD, _kernels.POOL}
_C_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)


def with_widening(options: dict[str, Any]) -> dict[str, Any]:
    """Add the pass to `torch.compile`'s arguments.

    Where it cannot be added, the compiled code calls 16-bit kernels and `_dispatch` serves them.
    """
    mode, settings = options.get("mode"), options.get("options") or {}
    taken = _HOOK in settings or getattr(config, _HOOK)
    if options.get("backend", "inductor") != "inductor" or taken or (mode and settings):
        return options
    if mode:  # torch.compile takes a mode or settings, not both.
        settings = list_mode_options(mode, options.get("dynamic"))
    every_cast = settings.get("emulate_precision_casts", config.emulate_precision_casts)
    settings = {**_DEFAULTS, **settings, _HOOK: _Widen(every_cast)}
    return {**options, "mode": None, "options": settings}


class _Widen(CustomGraphPass):
    def __init__(self, every_cast: bool) -> None:
        self._every_cast = every_cast

    def __call__(self, graph: fx.Graph) -> None:
        for node in list(graph.nodes):
            if not self._every_cast:  # Rounding inside a fused kernel would only cost time.
                node.meta.pop("low_precision_pointwise_barrier", None)
            if node.target not in _OPS or not _kernels.accepts(node.target, *_examples(node)):
                continue
            # The C product needs no casts. `_dispatch` calls it as the compiled code runs.
            in_c = node.target in _C_PRODUCTS and node.meta["val"].dtype is torch.bfloat16
            if not (in_c and _matmul.is_in_use()):
                _widen(graph, node)

    def uuid(self) -> bytes:
        settings = str((self._every_cast, _matmul.is_in_use()))
        return get_hash_for_files((__file__, _kernels.__file__), extra=settings)


def _widen(graph: fx.Graph, node: fx.Node) -> None:
    def call(target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        new = graph.call_function(target, args, kwargs)
        example_args, example_kwargs = _examples(new)
        with V.fake_mode:
            new.meta["val"] = target(*example_args, **example_kwargs)
        return new

    def cast(value: fx.Node, dtype: torch.dtype) -> fx.Node:
        if value.meta["val"].dtype == dtype:
            return value
        return call(torch.ops.prims.convert_element_type.default, value, dtype)

    def widen(value: fx.Node) -> fx.Node:
        return cast(value, torch.float32) if isinstance(value.meta["val"], Tensor) else value

    with graph.inserting_before(node):
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), widen)
        result = call(node.target, *args, **kwargs)
        several = not isinstance(node.meta["val"], Tensor)
        for old in list(node.users) if several else [node]:
            new = call(operator.getitem, result, old.args[1]) if several else result
            if old.meta.get("val") is not None:
                new = cast(new, old.meta["val"].dtype)
            old.replace_all_uses_with(new)
            if several:
                graph.erase_node(old)
    graph.erase_node(node)


def _examples(node: fx.Node) -> Any:
    return fx.node.map_arg((node.args, node.kwargs), lambda value: value.meta["val"])
