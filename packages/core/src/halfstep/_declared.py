"""The tensors that a model itself says must stay in fp32."""

import re

import torch
from torch import Tensor, nn

_STRICT = "_keep_in_fp32_modules_strict"


def declared_fp32(root: nn.Module, narrow: torch.dtype) -> set[Tensor]:
    """Those that `from_pretrained(dtype=narrow)` of transformers or diffusers leaves in fp32."""
    found: set[Tensor] = set()
    for module in root.modules() if narrow.itemsize < 4 else ():
        # diffusers has one list for both dtypes.
        has_two = narrow is not torch.float16 and hasattr(type(module), _STRICT)
        lists = [_STRICT] if has_two else [_STRICT, "_keep_in_fp32_modules"]
        # Not by getattr, which a wrapper passes on to the model inside it.
        own = (vars(module).get(name, getattr(type(module), name, None)) for name in lists)
        if globs := [glob.replace("*", ".*") for each in own for glob in each or ()]:
            parameters = module.named_parameters(remove_duplicate=False)
            for key, tensor in (*parameters, *module.named_buffers(remove_duplicate=False)):
                if tensor.is_floating_point() and re.search("|".join(globs), key):
                    found.add(tensor)
    return found


def layers_holding(root: nn.Module, tensors: set[Tensor]) -> list[str]:
    """Those without sublayers, such as a router. Autocast would round their tensors at each use."""
    return [
        name
        for name, layer in root.named_modules(remove_duplicate=False)
        if not layer._modules and not tensors.isdisjoint([*layer.parameters(), *layer.buffers()])
    ]
