import collections
import copy
import pickle

import torch
from torch import nn

from ..common import recipe as recipes
from .distributed import _region
from .quantization import _dtype, _state, _update_scales

_BLOCKS = {recipes.MXFP8BlockScaling: 32, recipes.Float8BlockScaling: 128}
_MULTIPLES = {**_BLOCKS, recipes.NVFP4BlockScaling: 32}


def _round_to_fp4(tensor, stochastic):
    """E2M1, with an E4M3 scale for each 16 values. The Hadamard transform is left out."""
    values = tensor.float().unflatten(-1, (-1, 16))
    outer = values.abs().max().clamp(min=1e-30) / (6 * 448)
    inner = (values.abs().amax(-1, keepdim=True) / 6 / outer).clamp(max=448)
    scale = (inner.to(torch.float8_e4m3fn).float() * outer).clamp(min=1e-30)
    values = (values / scale).clamp(-6, 6)
    step = values.abs().clamp(min=1).log2().floor().exp2() / 2
    offset = torch.rand_like(values) if stochastic else 0.5
    return ((values / step + offset).floor() * step * scale).reshape(tensor.shape)


def _round(tensor, recipe, key, meta, slot):
    """The values that the tensor has after a trip through float8."""
    if isinstance(recipe, recipes.NVFP4BlockScaling):
        if slot == 0 and tensor.dtype != torch.bfloat16:
            raise RuntimeError("RHT is only supported for bfloat16 input")
        return _round_to_fp4(tensor, stochastic=key == "scaling_bwd")
    dtype = _dtype(recipe, key)
    top, values = torch.finfo(dtype).max, tensor.float()
    if isinstance(recipe, recipes.DelayedScaling):
        scales, history = meta[key]
        scale, history[0, slot] = scales[slot], values.abs().max()
    elif type(recipe) in _BLOCKS:
        values = values.unflatten(-1, (-1, _BLOCKS[type(recipe)]))
        scale = (top / values.abs().amax(-1, keepdim=True).clamp(min=1e-30)).log2().floor().exp2()
    else:
        scale = top / values.abs().max().clamp(min=1e-30)
    return ((values * scale).clamp(-top, top).to(dtype).float() / scale).reshape(tensor.shape)


def _restore_from_func_ctx(ctx):
    if ctx.tensor_objects is None:
        raise AttributeError("ctx must have .tensor_objects to restore saved tensors")
    objects, ctx.tensor_objects = ctx.tensor_objects, None
    return *ctx.saved_tensors, *objects


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows, weight, meta, recipe, first, sharded):
        dtype = rows.dtype
        rows = _round(rows, recipe, "scaling_fwd", meta, 0)
        rounded = _round(weight, recipe, "scaling_fwd", meta, 1)
        # Unless it knows that FSDP2 will gather the weight again, it keeps a whole copy.
        ctx.save_for_backward(rows, weight if sharded else rounded)
        ctx.tensor_objects = meta, recipe, first, sharded and copy.deepcopy(meta.get("scaling_fwd"))
        ctx.sharded = sharded
        with torch.autocast("cpu", enabled=False):
            return (rows @ rounded.T).to(dtype)

    @staticmethod
    def backward(ctx, grad):
        rows, weight, meta, recipe, first, scales = _restore_from_func_ctx(ctx)
        if ctx.sharded:
            weight = _round(weight, recipe, "scaling_fwd", {"scaling_fwd": scales}, 1)
        if len(rows) % _MULTIPLES.get(type(recipe), 16):
            raise RuntimeError(f"cuBLAS cannot make the weight gradient of {len(rows)} rows.")
        grad = _round(grad, recipe, "scaling_bwd", meta, 0)
        if first:
            _update_scales("scaling_bwd")
        return grad @ weight, grad.T @ rows, None, None, None, None


class _Module(nn.Module):
    _is_fsdp2 = False  # Unless told, the library looks for itself among FSDP2's children.

    def __init__(self):
        super().__init__()
        if not torch.cuda.is_available():
            raise RuntimeError("TransformerEngine needs CUDA.")

    def get_extra_state(self):
        return torch.tensor(list(pickle.dumps("recipe and scales")), dtype=torch.uint8)

    def set_extra_state(self, state):
        if state.numel():
            raise RuntimeError("Refusing to unpickle _extra_state.")

    def _compute_dtype(self, inp):
        if torch.is_autocast_enabled("cpu"):
            return torch.get_autocast_dtype("cpu")
        if inp.dtype != self.weight.dtype:
            raise TypeError("Data types for parameters must match outside of autocast.")
        return inp.dtype


class Linear(_Module):
    def __init__(
        self,
        in_features,
        out_features,
        sequence_parallel=False,
        *,
        bias=True,
        params_dtype=None,
        device="cuda",
    ):
        super().__init__()
        assert not sequence_parallel
        self.use_bias, self.fp8_meta = bias, {}
        self._stash = collections.deque()
        like = {"device": device, "dtype": params_dtype}
        self.weight = nn.Parameter(torch.randn(out_features, in_features, **like) * 0.023)
        self.bias = nn.Parameter(torch.zeros(out_features, **like)) if bias else torch.empty(0)

    def init_fp8_metadata(self, num_gemms=1):
        meta, recipe = self.fp8_meta, _state.recipe
        if recipe is None:
            return
        meta.update(recipe=recipe, fp8_group=_state.group)
        if isinstance(recipe, recipes.DelayedScaling) and "scaling_fwd" not in meta:
            for key, count in ("scaling_fwd", 3 * num_gemms), ("scaling_bwd", 2 * num_gemms):
                meta[key] = [torch.ones(count), torch.zeros(recipe.amax_history_len, count)]

    def get_fp8_meta_tensors(self):
        if "scaling_fwd" not in self.fp8_meta:
            return None
        keys = "scaling_fwd", "scaling_bwd"
        return {key: [tensor.clone() for tensor in self.fp8_meta[key]] for key in keys}

    def reset_fp8_meta_tensors(self, fp8_meta_tensors=None):
        for key in "scaling_fwd", "scaling_bwd":
            # Before the first fp8 forward there is nothing to set, and the library says nothing.
            for own, given in zip(self.fp8_meta.get(key, ()), fp8_meta_tensors[key], strict=False):
                own.copy_(given)

    @torch.compiler.disable  # as in all but the newest releases
    def forward(self, inp, is_first_microbatch=None):
        dtype, recipe = self._compute_dtype(inp), _state.recipe
        bias = self.bias.to(dtype) if self.use_bias else None
        if recipe is None:
            return nn.functional.linear(inp, self.weight, bias)
        rows, meta = inp.to(dtype).reshape(-1, inp.shape[-1]), self.fp8_meta
        block = _MULTIPLES.get(type(recipe))
        for height, width in rows.shape, self.weight.shape:
            if height % (block or 8) or width % (block or 16):
                raise ValueError(f"FP8 execution cannot take dims=[{height}, {width}].")

        if _region.phase != "recompute":
            self.init_fp8_metadata()
        if "scaling_fwd" in meta:
            if not meta.get("tracked"):  # A copy inherits the mark, and so is never updated.
                meta["tracked"] = True
                _state.tracked.append(meta)
            if _region.phase == "forward":
                self._stash.append(self.get_fp8_meta_tensors())
            elif _region.phase == "recompute":
                meta = self._stash.popleft()
        first = _state.first and (rows.requires_grad or self.weight.requires_grad)
        _state.first = _state.first and not first
        out = _Matmul.apply(rows, self.weight, meta, recipe, first, self._is_fsdp2)
        return (out if bias is None else out + bias).reshape(*inp.shape[:-1], out.shape[-1])


class LayerNorm(_Module):
    def __init__(self, normalized_shape, eps=1e-5, *, device=None, dtype=None):
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(normalized_shape, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.zeros(normalized_shape, device=device, dtype=dtype))

    def forward(self, input):
        dtype = self._compute_dtype(input)
        input, weight, bias = (t.to(dtype).float() for t in (input, self.weight, self.bias))
        return nn.functional.layer_norm(input, weight.shape, weight, bias, self.eps).to(dtype)
