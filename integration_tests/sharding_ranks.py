"""What a sharded model can do, on 2 ranks, each against the same model unsharded in fp32."""

import copy
import functools
import tempfile

import pytest
import small_transformers as small
import torch
import torch.distributed as dist
from loops import assert_same_update, batches, loss_of, mlp, plain_updates, sgd, weights
from rank_steps import momentum, rounds, runtime, train, windows_of
from scenario_runs import Scenarios
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import halfstep

SCENARIOS = Scenarios()
scenario = SCENARIOS.add


def sharded(model, precision="fp32", shard=True, **options):
    rt = runtime(precision, shard=shard, **options)
    return rt, rt.prepare(copy.deepcopy(model))


def all_sharded(model):
    return all(isinstance(p, DTensor) for p in model.parameters() if p.ndim)


def lora_llama():
    return small.with_lora(small.llama(), init_lora_weights=False)


# In


class Largest(TorchDispatchMode):
    """The most elements of any new tensor that has memory."""

    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        result = op(*args, **kwargs or {})
        if type(result) is torch.Tensor and not (result.is_meta or op.is_view):
            self.elements = max(self.elements, result.numel())
        return result


@scenario()
def no_weight_is_copied_or_upcast_whole():
    torch.manual_seed(dist.get_rank())
    model = nn.Sequential(nn.Linear(1024, 4095), nn.Linear(4095, 3)).bfloat16()
    rt = runtime("bf16", shard=True)
    expected = rt.broadcast(weights(model).float())
    with pytest.warns(UserWarning, match="Upcast 4"), Largest() as largest:
        model, _ = rt.prepare(model, sgd(model))
    assert largest.elements == 1024 * 2048
    assert torch.equal(weights(model), expected)


@scenario()
def a_refusal_loses_no_weight():
    model = mlp()
    before = list(model.parameters())
    with pytest.raises(ValueError, match="selects no module"):
        runtime("fp32", shard={"wrap": "absent"}).prepare(model)
    assert all(ours is theirs for ours, theirs in zip(model.parameters(), before, strict=True))


@scenario()
def ranks_with_different_models_are_refused():
    with pytest.raises(ValueError, match=r"weight is \(2, 4\) on rank 0; \(3, 4\) on rank 1"):
        sharded(nn.Linear(4, 2 + dist.get_rank()))


@scenario()
def only_the_main_rank_needs_the_weights():
    start = small.llama()
    with halfstep.empty_weights():
        empty = small.llama()
    _, model = sharded(empty if dist.get_rank() else start)
    assert torch.equal(weights(model), weights(start))


@scenario([small.llama], [lora_llama], [small.t5], [small.whisper])
def an_empty_model_starts_as_it_would_unsharded(build):
    with halfstep.empty_weights():
        empty = build()
    found = []
    for shard in True, False:
        torch.manual_seed(5 + dist.get_rank())
        found.append(weights(sharded(empty, shard=shard)[1]))
    assert found[0].isfinite().all()
    assert torch.equal(*found)


@scenario()
def an_unfilled_weight_stops_every_rank():
    with halfstep.empty_weights():
        model = Towers()
    _, model = sharded(model)
    with pytest.raises(halfstep.HalfstepError, match="nothing has filled offset"):
        model(torch.ones(1, 6))


@scenario([False], [True])
def a_model_that_the_user_sharded_is_adopted(with_root):
    start, rt = mlp().bfloat16(), runtime("fp32", accumulate=2, max_grad_norm=0.3)
    model, data = copy.deepcopy(start), rounds(4)
    mesh = init_device_mesh("cpu", (2,))
    for part in (model[0], model)[: 1 + with_root]:
        fully_shard(part, mesh=mesh, mp_policy=MixedPrecisionPolicy(reduce_dtype=torch.float32))
    with pytest.warns(UserWarning, match="Upcast"):
        model, optimizer = rt.prepare(model, momentum(model))
    for by_rank in data:
        rt.backward(loss_of(model, by_rank[rt.rank]), weight=len(by_rank[rt.rank][0]))
        optimizer.step()
        optimizer.zero_grad()
    assert all_sharded(model)
    assert not isinstance(model[2], FSDPModule)
    start = start.float()
    assert_same_update(start, model, plain_updates(start, windows_of(data, 2), momentum, 0.3))
    with pytest.raises(halfstep.HalfstepError, match="Copy it before"):
        copy.deepcopy(model)


@scenario()
def an_empty_model_that_the_user_sharded_is_filled():
    found = []
    for by_hand in True, False:
        with halfstep.empty_weights():
            model = small.llama()
        for part in (*model.model.layers, model) if by_hand else ():
            fully_shard(part)
        found.append(weights(runtime("fp32", shard=True).prepare(model)))
    assert torch.equal(*found)


# Methods


def prompt_for(model, rank):
    if hasattr(model.config, "num_mel_bins"):
        return {"input_features": torch.randn(2, 8, 20, generator=torch.manual_seed(rank))}
    return {"input_ids": small.tokens(2, rank)}


@scenario([small.llama], [lora_llama], [small.t5], [small.whisper])
def ranks_generate_different_lengths(build):
    plain = build().eval()
    for keeps in False, True:
        rt, model = sharded(plain, shard={"reshard_after_forward": not keeps})
        for length, caller in (2 + 5 * rt.rank, model), (6 - 3 * rt.rank, rt.unwrap(model)):
            settings = {"min_new_tokens": length, "max_new_tokens": length, "do_sample": False}
            settings |= prompt_for(plain, rt.rank)
            assert torch.equal(caller.generate(**settings), plain.generate(**settings))
            assert all_sharded(model)


@scenario()
def training_goes_on_after_generate():
    start, data = lora_llama(), [[(small.tokens(2, 2 * i + r),) for r in (0, 1)] for i in (0, 1)]
    rt, model = sharded(start)
    optimizer = rt.prepare(sgd(model))
    for by_rank in data:
        model.generate(input_ids=by_rank[rt.rank][0], max_new_tokens=1 + 3 * rt.rank)
        rt.backward(small.language_loss(model, by_rank[rt.rank]))
        optimizer.step()
        optimizer.zero_grad()
    assert_same_update(start, model, plain_updates(start, data, loss=small.language_loss))


@scenario()
def a_method_that_calls_no_layer_may_run_on_one_rank():
    rt, model = sharded(plain := small.llama())
    if rt.is_main:
        assert model.num_parameters() == plain.num_parameters()
        assert isinstance(model.get_input_embeddings().weight, DTensor)


@scenario([False], [True])
def the_unwrapped_model_saves_itself(with_state_dict):
    rt, model = sharded(plain := small.llama())
    with tempfile.TemporaryDirectory() as own:
        folder = rt.broadcast(own)
        if not with_state_dict:
            rt.unwrap(model).save_pretrained(folder)
        elif rt.is_main:
            rt.unwrap(model).save_pretrained(folder, state_dict=plain.state_dict())
        if rt.is_main:
            assert torch.equal(weights(type(plain).from_pretrained(folder)), weights(plain))


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.offset = nn.Parameter(torch.randn(6))
        self.stem, self.head = nn.Linear(6, 6), nn.Linear(6, 3)
        self.blocks = nn.ModuleList(nn.Linear(6, 6) for _ in range(2))

    def forward(self, x):
        return self.head(self.blocks[1](x))

    def encode(self, x):
        return self.blocks[0](self.stem(x + self.offset)).tanh()

    def through_forward(self, x):
        return self(self.encode(x)) * self.offset[:3]

    @torch.no_grad()
    def overwrite(self, values):
        self.offset.copy_(values)


@scenario([True], [False])
def gradients_flow_through_methods(apart):
    def loss(model, batch):
        outputs = model(model.encode(batch[0])) if apart else model.through_forward(batch[0])
        return nn.functional.mse_loss(outputs, batch[1])

    model, windows = train(Towers(), "fp32", {"shard": True}, loss)
    assert_same_update(Towers(), model, plain_updates(Towers(), windows, momentum, loss=loss))
    with pytest.raises(RuntimeError, match=r"mixed torch\.Tensor and DTensor"):
        model.overwrite(torch.zeros(6))


@scenario([False], [True])
def a_method_may_be_checkpointed(reentrant):
    def loss(model, batch):
        inputs = batch[0].clone().requires_grad_()
        encoded = checkpoint(model.encode, inputs, use_reentrant=reentrant)
        return nn.functional.mse_loss(encoded[:, :3], batch[1])

    model, windows = train(Towers(), "fp32", {"shard": True}, loss)
    assert_same_update(Towers(), model, plain_updates(Towers(), windows, momentum, loss=loss))


@scenario()
def clip_trains_through_its_feature_methods():
    def loss(model, batch):
        text = model.get_text_features(input_ids=batch[0])
        image = model.get_image_features(pixel_values=batch[1])
        text, image = (getattr(each, "pooler_output", each) for each in (text, image))
        return (text - image).square().mean()

    start = small.clip()
    data = [(small.tokens(2, r), torch.randn(2, 3, 8, 8)) for r in (0, 1)]
    rt, model = sharded(start)
    optimizer = rt.prepare(sgd(model))
    rt.backward(loss(model, data[rt.rank]))
    optimizer.step()
    assert_same_update(start, model, plain_updates(start, [data], loss=loss))


@scenario([False], [True])
def training_may_follow_inference_mode(by_method):
    rt, model = sharded(Towers())
    optimizer, data = rt.prepare(sgd(model)), batches(4, 4)
    with torch.inference_mode():
        (model.through_forward if by_method else model)(data[0][0])
    rt.backward(loss_of(model, data[rt.rank]))
    optimizer.step()
    assert_same_update(Towers(), model, plain_updates(Towers(), [data]))


@scenario()
def a_compiled_model_trains():
    model, windows = train(Towers(), "fp32", {"shard": True, "compile": {"backend": "aot_eager"}})
    assert_same_update(Towers(), model, plain_updates(Towers(), windows, momentum))


# Units


class Routed(nn.Module):
    def __init__(self, container):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList([nn.Linear(6, 6)])
        experts = [nn.Sequential(nn.Linear(6, 3)) for _ in range(3)]
        keyed = {str(index): each for index, each in enumerate(experts)}
        self.experts = nn.ModuleList(experts) if container == "list" else nn.ModuleDict(keyed)

    def forward(self, x, route):
        return [*self.experts.children()][route](self.layers[0](x))


def routed_update(start, shard):
    data, plain = batches(4, 4), copy.deepcopy(start)
    for route, (x, y) in enumerate(data):
        (nn.functional.mse_loss(plain(x, route), y) / 2).backward()
    momentum(plain).step()
    rt, model = sharded(start, shard=shard)
    optimizer, (x, y) = rt.prepare(momentum(model)), data[rt.rank]
    rt.backward(nn.functional.mse_loss(model(x, rt.rank), y))
    optimizer.step()
    assert_same_update(start, model, plain)
    return model


@scenario(["list", {"wrap": "layers.*"}], ["dict", True])
def ranks_may_call_different_experts(container, shard):
    assert isinstance(routed_update(Routed(container), shard).layers[0], FSDPModule)


@scenario([False], [True])
def a_unit_that_no_rank_calls_stays_as_it_is(cast):
    start = Towers()
    options = {"shard": {"cast_parameters": cast}}
    model, windows = train(start, "bf16" if cast else "fp32", options)
    expected = plain_updates(start, windows, momentum)
    assert_same_update(start, model, expected, "bf16" if cast else "fp32")
    assert torch.equal(weights(model.blocks[0]), weights(start.blocks[0]))


@scenario()
def an_operation_in_place_may_follow_a_unit():
    def loss(model, batch):
        return loss_of(model, (batch[0][:, None], batch[1][:, None]))  # so Linear gives a view

    start = nn.Sequential(nn.Linear(6, 6), mlp()[0], nn.ReLU(inplace=True), mlp()[2])
    model, windows = train(start, "fp32", {"shard": True}, loss)
    assert_same_update(start, model, plain_updates(start, windows, momentum, loss=loss))


# Copies


@scenario(["before"], ["after"], ["unwrapped"], ["after, prepared"], ["trained"])
def an_average_follows_the_model(made):
    start, rt = small.llama(), runtime("fp32", shard=True)
    model, plain, plain_average = (copy.deepcopy(start) for _ in range(3))
    average = rt.prepare(copy.deepcopy(model).requires_grad_(False)) if made == "before" else None
    model, optimizer = rt.prepare(model, sgd(model))
    inputs = small.tokens(2, 9)
    if made == "trained":
        rt.backward(small.language_loss(model, (inputs,)), weight=0)
        optimizer.step()
        optimizer.zero_grad()
    if average is None:
        average = copy.deepcopy(rt.unwrap(model) if made == "unwrapped" else model)
        average = rt.prepare(average) if made.endswith("prepared") else average
    for step in range(2):
        data = [(small.tokens(2, 2 * step + rank),) for rank in (0, 1)]
        rt.backward(small.language_loss(model, data[rt.rank]))
        optimizer.step()
        optimizer.zero_grad()
        plain = plain_updates(plain, [data], loss=small.language_loss)
        with torch.no_grad():
            for slow, fast in (average, model), (plain_average, plain):
                torch._foreach_lerp_([*slow.parameters()], [*fast.parameters()], 0.3)
            torch.testing.assert_close(average(inputs).logits, plain_average(inputs).logits)
    assert all_sharded(average)
    assert average.lm_head.weight is average.model.embed_tokens.weight
    assert_same_update(start, average, plain_average)
    assert_same_update(start, model, plain)


@scenario(["before"], ["after"])
def torchs_averaged_model_works(made):
    rt, model, data = runtime("fp32", shard=True), mlp(), rounds(3)
    make = functools.partial(AveragedModel, multi_avg_fn=get_ema_multi_avg_fn(0.5))
    plain, plain_average = mlp(), make(mlp())
    average = rt.prepare(make(model)) if made == "before" else None
    model, optimizer = rt.prepare(model, sgd(model))
    average = make(model) if average is None else average
    for by_rank in data:
        rt.backward(loss_of(model, by_rank[rt.rank]), weight=len(by_rank[rt.rank][0]))
        optimizer.step()
        optimizer.zero_grad()
        average.update_parameters(model)
        plain_average.update_parameters(plain := plain_updates(plain, [by_rank]))
    with torch.no_grad():
        torch.testing.assert_close(average(data[0][0][0]), plain_average(data[0][0][0]))


# Accumulation


@scenario(["fp32"], ["fp16"], ["bf16"])
def accumulating_in_shards_holds_no_whole_gradient(precision):
    def nothing_is_whole(rt, model):
        (window,) = rt._loop.engine.windows
        assert all(slot.grad is None for slot in window.hidden.values())
        assert isinstance(model.head.weight.grad, DTensor)

    shard = {"accumulate_sharded": True, "cast_parameters": precision == "bf16"}
    options = {"shard": shard, "max_grad_norm": 0.3}
    model, windows = train(Towers(), precision, options, each=nothing_is_whole)
    expected = plain_updates(Towers(), windows, momentum, 0.3)
    assert_same_update(Towers(), model, expected, precision)
    assert torch.equal(weights(model.stem), weights(Towers().stem))


@scenario()
def a_long_window_of_bf16_shards_does_not_stall():
    rt = runtime("bf16", shard={"accumulate_sharded": True}, weights="bf16", accumulate=600)
    model = nn.Linear(512, 2, bias=False)
    model, optimizer = rt.prepare(model, sgd(model))
    for _ in range(600):
        rt.backward(model(torch.ones(1, 512)).sum())
        optimizer.step()
    assert optimizer.last_step.grad_norm == pytest.approx(32, rel=0.02)


@scenario([False], [True])
def two_optimizers_share_a_model(in_shards):
    start, data = Towers(), rounds(4)
    rt, model = sharded(start, shard={"accumulate_sharded": in_shards}, accumulate=2)
    optimizers = rt.prepare(sgd(model.head), sgd(model.blocks))
    for by_rank in data:
        rt.backward(loss_of(model, by_rank[rt.rank]), weight=len(by_rank[rt.rank][0]))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_update(start, model, plain_updates(start, windows_of(data, 2)))


@scenario()
def a_step_copies_no_gradient_that_plain_fsdp_would_not():
    class Copies(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if DTensor in types:
                return NotImplemented
            result = op(*args, **kwargs or {})
            copies = op.overloadpacket.__name__ in ("clone", "add_", "zeros_like")
            self.count += copies and result.shape == (16, 6)
            return result

    rt, model = sharded(mlp())
    rt.prepare(sgd(model))
    loss = loss_of(model, batches(4)[0])
    with Copies() as copies:
        rt.backward(loss)
    assert model[0].weight.grad is not None
    assert copies.count == 0
