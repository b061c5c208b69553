"""`compile="blocks"` and `recompute=True`, against the same models in plain fp32."""

import copy
import pickle
import random

import pytest
import small_transformers as small
import torch
import transformers
from torch import nn

import halfstep
from halfstep._blocks import find_blocks


class Counting:
    """A compiler that keeps autograd's graphs as they are."""

    def __init__(self):
        torch.compiler.reset()
        self.compiles = self.calls = 0
        self.options = {"blocks": True, "backend": self}

    def __call__(self, graph, inputs):
        self.compiles += 1
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        def call(*args):
            self.calls += 1
            return compiled(*args)

        return call


def runtime(**options):
    return halfstep.Runtime("cpu-bf16", precision="fp32", **options)


def trained(model, loss_of, rt=None, steps=range(4)):
    optimizer = torch.optim.SGD(model.train().parameters(), 0.1)
    if rt is not None:
        model, optimizer = rt.prepare(model, optimizer)
    torch.manual_seed(0)
    for step in steps:
        (rt.backward if rt else torch.Tensor.backward)(loss_of(model, step))
        optimizer.step(), optimizer.zero_grad()
    return model.state_dict()


def language_loss(model, step):
    return small.language_loss(model, [small.tokens(2, step, length=5 + step)])


def saved_bytes(model, inputs):
    weights, sizes = {p.untyped_storage().data_ptr() for p in model.parameters()}, {}

    def note(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(inputs)
    return sum(size for address, size in sizes.items() if address not in weights)


def llama():
    return small.llama(num_hidden_layers=4)


@pytest.mark.ranks
@pytest.mark.parametrize("recompute", [False, True], ids=["kept", "recomputed"])
@pytest.mark.parametrize(
    ("build", "variants"),
    [(llama, 1), (lambda: small.with_lora(llama(), init_lora_weights=False), 2)],
    ids=["in full", "LoRA, whose first block's input has no gradient"],
)
def test_one_compile_serves_all_blocks_and_a_second_all_lengths(build, variants, recompute):
    compiler = Counting()
    rt = runtime(compile=compiler.options, recompute=recompute, fuse_loss=True)
    found, expected = trained(build(), language_loss, rt), trained(build(), language_loss)
    assert list(found) == list(expected)
    torch.testing.assert_close(found, expected)
    assert (compiler.compiles, compiler.calls) == (2 * variants, 4 * 4)


@pytest.mark.parametrize(
    "build",
    [
        lambda: small.llama(attention_dropout=0.3),
        lambda: small.llama("Mixtral", num_local_experts=4, output_router_logits=True),
        small.t5,
    ],
    ids=["dropout", "experts", "T5"],
)
def test_recomputing_changes_nothing(build):
    found = trained(build(), language_loss, runtime(recompute=True))
    torch.testing.assert_close(found, trained(build(), language_loss))


@pytest.mark.ranks
@pytest.mark.parametrize("compile", [False, {"blocks": True}, {"blocks": False}], ids=str)
def test_recomputing_keeps_few_activations(compile):
    def kept(**options):
        torch.compiler.reset()
        rt = runtime(compile=compile and {**compile, "backend": "aot_eager"}, **options)
        return saved_bytes(rt.prepare(llama()), small.tokens(4, 0, length=32))

    assert kept(recompute=True) < 0.2 * kept()


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6))
        self.norm = nn.BatchNorm1d(6)

    def forward(self, x):
        return self.norm(self.linear(x)).tanh()


@pytest.mark.parametrize("blocks", [None, True, False], ids=["eager", "by block", "whole"])
def test_a_recomputed_block_moves_its_buffers_once(blocks):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(Stateful(), Stateful())

    def loss_of(model, step):
        return sum(model(torch.randn(5, 6))[:, 0].square().mean() for _ in range(2))

    rt = runtime(
        recompute=True, compile=blocks is not None and Counting().options | {"blocks": blocks}
    )
    torch.testing.assert_close(trained(build(), loss_of, rt), trained(build(), loss_of))


def test_a_recomputed_block_meets_the_same_lists_and_random_numbers():
    class Up(nn.Linear):
        def forward(self, x, skips):
            return (super().forward(x) * skips.pop() * random.random()).tanh()

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0), random.seed(0)
            self.ups = nn.ModuleList(Up(3, 3) for _ in range(2))

        def forward(self, x):
            skips = [x + 1, x + 2, x + 3, x + 4]
            return self.ups[1](self.ups[0](x, skips), skips=skips).sum() * len(skips)

    def loss_of(model, step):
        return model(torch.ones(3))

    found = trained(Net(), loss_of, runtime(recompute=True))
    torch.testing.assert_close(found, trained(Net(), loss_of))


@pytest.mark.parametrize(("kept", "compiles"), [("*.2.mlp", 2), ("*.mlp", 1)])
def test_a_block_keeps_its_own_hooks_although_it_shares_its_code(kept, compiles):
    def logits(**options):
        torch.manual_seed(0)
        rt = halfstep.Runtime("cpu-bf16", keep_fp32=kept, **options)
        return rt.prepare(llama())(small.tokens(2, 0)).logits

    compiler = Counting()
    assert torch.equal(logits(compile=compiler.options), logits())
    assert compiler.compiles == compiles


def test_the_hooks_of_bf16_norms_cost_no_compile():
    compiler, blocks = Counting(), (nn.Sequential(nn.LayerNorm(4)) for _ in range(5))
    rt = halfstep.Runtime("cpu-bf16", weights="bf16", compile=compiler.options)
    rt.prepare(nn.Sequential(*blocks))(torch.ones(4, dtype=torch.bfloat16, requires_grad=True))
    assert (compiler.compiles, compiler.calls) == (1, 5)


def test_hidden_states_can_be_asked_for_later():
    model, tokens = runtime(compile=Counting().options).prepare(llama()), small.tokens(2, 0)
    model(tokens)
    found, expected = (each(tokens, output_hidden_states=True) for each in (model, llama()))
    torch.testing.assert_close(found.hidden_states, expected.hidden_states)


def test_a_block_that_overwrites_its_input_is_not_recomputed_wrongly():
    class Residual(nn.Linear):
        def forward(self, x):
            x += 1
            return super().forward(x).tanh()

    rt = runtime(recompute=True)
    model = rt.prepare(nn.Sequential(nn.Linear(3, 3), Residual(3, 3)))
    with pytest.raises(RuntimeError, match=r"in ?place"):
        rt.backward(model(torch.ones(2, 3)).sum())


def test_compiled_blocks_go_with_the_models_own_checkpointing():
    model, compiler = llama(), Counting()
    model.activation_checkpointing_enable({"use_reentrant": False})
    found = trained(model, language_loss, runtime(compile=compiler.options, fuse_loss=True))
    torch.testing.assert_close(found, trained(llama(), language_loss))
    assert compiler.compiles == 2


def test_generation_and_an_asked_for_cache_run_as_usual():
    compiler, plain, tokens = Counting(), llama(), small.tokens(1, 0)
    model = runtime(compile=compiler.options, recompute=True).prepare(llama())
    options = {"max_new_tokens": 5, "do_sample": False}
    assert torch.equal(model.generate(tokens, **options), plain.generate(tokens, **options))
    with pytest.warns(UserWarning, match="fill a cache"):
        outputs = model(tokens, labels=tokens, use_cache=True)
    outputs.loss.backward()
    assert (outputs.past_key_values.get_seq_length(), compiler.compiles) == (7, 0)


def test_copies_are_plain_and_release_restores_the_blocks():
    rt = runtime(compile=Counting().options, recompute=True)
    model, kind, tokens = llama(), type(llama().model.layers[0]), small.tokens(1, 0)
    expected = (prepared := rt.prepare(model))(tokens).logits
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    assert repr(model) == repr(llama())
    rt.release(prepared)
    for each in *copies, model:
        assert {type(block) for block in each.model.layers} == {kind}
        torch.testing.assert_close(each(tokens).logits, expected)
    assert model(tokens).past_key_values is not None


def test_a_block_that_is_added_later_is_compiled_too():
    compiler = Counting()
    model = runtime(compile=compiler.options).prepare(nn.Sequential(nn.Linear(3, 3), nn.Tanh()))
    model.append(nn.Linear(3, 3))
    model(torch.ones(2, 3, requires_grad=True))
    assert (compiler.compiles, compiler.calls) == (1, 2)


def test_a_nan_is_traced_into_a_compiled_block():
    model = small.llama()
    model.model.layers[1].mlp.up_proj.weight.data.fill_(torch.nan)
    rt = runtime(compile=Counting().options, recompute=True)
    with pytest.raises(halfstep.DivergenceError, match=r"layers\.1\.mlp\.up_proj"):
        trained(model, language_loss, rt, steps=[0] * 30)


@pytest.mark.ranks
def test_they_go_with_fp8():
    def weights(**options):
        rt = halfstep.Runtime("cuda-fp8", emulate=True, device="cpu", min_features=16, **options)
        return trained(small.llama(), language_loss, rt, steps=[0, 1, 2])

    compiler, start = Counting(), small.llama().state_dict()
    found, expected = weights(compile=compiler.options, recompute=True, fuse_loss=True), weights()
    for name, values in expected.items():
        assert (found[name] - values).norm() < 0.15 * (values - start[name]).norm()
    assert (compiler.compiles, compiler.calls) == (4, 6)  # the first block keeps a Linear in bf16


@pytest.mark.slow
def test_inductor_trains_bf16_weights_with_every_option():
    torch.compiler.reset()
    options = {"compile": "blocks", "recompute": True, "fuse_loss": True, "weights": "bf16"}
    rt, plain, model = halfstep.Runtime("cpu-bf16", **options), small.llama(), small.llama()
    language_loss(plain, 0).backward()
    rt.backward(language_loss(rt.prepare(model), 0))
    for ours, exact in zip(model.parameters(), plain.parameters(), strict=True):
        assert (ours.grad - exact.grad).norm() < 0.03 * exact.grad.norm()


def names_of_blocks(model, named=None):
    blocks = find_blocks(model, named)
    return [name for name, module in model.named_modules() if module in blocks]


def test_what_a_model_declares_comes_before_its_lists():
    config = transformers.BertConfig(hidden_size=8, num_hidden_layers=2, num_attention_heads=2)
    model = nn.Linear(1, 1)
    model.heads = nn.ModuleList([nn.Linear(8, 2), nn.Sequential(nn.Linear(8, 2))])
    assert names_of_blocks(model) == ["heads.0", "heads.1"]
    model.bert = transformers.BertModel(config)
    assert names_of_blocks(model) == ["bert.encoder.layer.0", "bert.encoder.layer.1"]
    assert names_of_blocks(model, ["heads.*", nn.LayerNorm])[:3] == [
        *("heads.0", "heads.1", "bert.embeddings.LayerNorm")
    ]


def test_declared_blocks_need_no_list():
    model = nn.Linear(1, 1)
    model._no_split_modules, model.norm = ["Scaled", "LayerNorm"], nn.LayerNorm(1)
    scaled = type("Scaled", (nn.Linear,), {})
    model.first, model.rest = scaled(1, 1), nn.ModuleDict({"a": scaled(1, 1), "b": nn.Linear(1, 1)})
    assert names_of_blocks(model) == ["first", "rest.a"]


def test_no_name_matters_and_alternatives_are_no_blocks():
    def stack(kind=nn.ModuleList):
        layers = [nn.Linear(2, 2), nn.ReLU()]
        return nn.Sequential(*layers) if kind is nn.Sequential else kind(layers)

    model = nn.utils.parametrizations.weight_norm(nn.Linear(1, 1))
    model.a, model.b = stack(nn.Sequential), nn.ModuleList([stack(), stack()])
    model.c = nn.ModuleDict({"list": stack(), "expert": stack(nn.Sequential)})
    assert names_of_blocks(model) == ["a.0", "b.0.0", "b.1.0", "c.list.0"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"compile": "blocks"}, "compile= finds no blocks in Linear"),
        ({"recompute": "false"}, "recompute must be True or False"),
        ({"recompute": "layers.*"}, "recompute= finds no blocks in Linear by 'layers"),
        ({"compile": "block"}, "compile must be a bool, 'blocks'"),
        ({"recompute": 1}, "recompute must be True, False, or the blocks"),
        ({"fuse_loss": "no"}, "fuse_loss must be True or False"),
    ],
)
def test_an_option_that_cannot_act_is_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        runtime(**options).prepare(nn.Linear(1, 1))
