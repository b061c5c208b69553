"""Changes to a model in mid-run, and unusual gradients. Each runs on any number of ranks."""

import copy
import math
import tempfile
import warnings

import torch
from loops import assert_same_update, batches, loss_of, mlp, prepared, sgd, weights
from torch import nn
from torch.utils.checkpoint import checkpoint


def momentum(model):
    return sgd(model, momentum=0.9, weight_decay=0.05)


class Pair:
    """A prepared model, and beside it plain PyTorch on the data of all ranks."""

    def __init__(self, start, options, make_optimizer=momentum, precision="fp32"):
        self.rt, self.model, self.optimizer = prepared(start, precision, make_optimizer, **options)
        self.plain = copy.deepcopy(start).float()
        self.plain_optimizer, self.precision, self.seed = make_optimizer(self.plain), precision, 0

    def update(self, loss=loss_of, backwards=1, set_to_none=True, midway=lambda: None):
        rt, total = self.rt, self.rt.accumulate * self.rt.world_size
        for index in range(rt.accumulate):
            self.seed += 1
            data = batches(*[6] * rt.world_size, seed=self.seed)
            for _ in range(backwards):
                rt.backward(loss(self.model, data[rt.rank]) / backwards)
            self.optimizer.step()
            self.optimizer.zero_grad(set_to_none)
            for batch in data:
                (loss(self.plain, batch) / total).backward()
            if not index:
                midway()
        self.plain_optimizer.step()
        self.plain_optimizer.zero_grad(set_to_none)

    def layer(self, *shape, dtype=torch.float32):
        """For the model, one that differs by rank. For plain PyTorch, rank 0's."""
        made = [torch.manual_seed(50 + rank) and nn.Linear(*shape) for rank in (self.rt.rank, 0)]
        return made[0].to(dtype), made[1].to(dtype).float()

    def check(self):
        tolerance = {"fp32": 1e-5, "bf16": 5e-3, "fp16": 1e-3}[self.precision]
        ours = weights(self.model)
        torch.testing.assert_close(ours, weights(self.plain), atol=tolerance, rtol=0)
        assert len(self.rt.gather(ours[None]).unique(dim=0)) == 1


def quietly_upcast(function):
    def scenario(options):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Upcast")
            function(options)

    scenario.__name__ = function.__name__
    return scenario


@quietly_upcast
def a_16_bit_layer_is_unfrozen_after_an_evaluation(options):
    start = mlp()
    start[0].bfloat16().requires_grad_(False)
    pair = Pair(start, options, precision="bf16")
    pair.update()
    with torch.no_grad():
        pair.model(batches(2)[0][0])
    for model in (pair.model, pair.plain):
        model.requires_grad_(True)
    pair.update()
    pair.update()
    assert {parameter.dtype for parameter in pair.model.parameters()} == {torch.float32}
    assert not torch.equal(weights(pair.model[0]), weights(start[0].float()))
    pair.check()


def a_layer_is_unfrozen_in_mid_window(options):
    start = mlp()
    start[0].requires_grad_(False)
    pair = Pair(start, options, precision="fp16")
    pair.update(midway=lambda: [model.requires_grad_(True) for model in (pair.model, pair.plain)])
    pair.update()
    pair.check()


@quietly_upcast
def a_16_bit_layer_is_added_through_the_original_optimizer(options):
    pair = Pair(mlp(), options, precision="bf16")
    original = pair.optimizer.optimizer
    pair.update()
    layers = pair.layer(3, 3, dtype=torch.bfloat16)
    for model, optimizer, layer in zip(
        (pair.model, pair.plain), (original, pair.plain_optimizer), layers, strict=True
    ):
        model.append(layer)
        optimizer.add_param_group({"params": layer.parameters()})
    pair.update()
    pair.update()
    pair.check()


def the_head_is_replaced_under_a_new_optimizer(options):
    pair = Pair(mlp(), options)
    pair.update()
    for model, layer in zip((pair.model, pair.plain), pair.layer(16, 3), strict=True):
        setattr(model, "2", layer)
    pair.optimizer = pair.rt.prepare(momentum(pair.model))
    pair.plain_optimizer = momentum(pair.plain)
    pair.update()
    pair.update()
    pair.check()


def a_parameter_is_replaced_and_a_frozen_layer_is_added(options):
    pair = Pair(mlp(), options)
    pair.update()
    optimizers = (pair.optimizer, pair.plain_optimizer)
    for model, optimizer, new in zip(
        (pair.model, pair.plain), optimizers, pair.layer(16, 3), strict=True
    ):
        model[2].weight = new.weight
        optimizer.add_param_group({"params": [new.weight]})
    pair.update()
    for model, layer in zip((pair.model, pair.plain), pair.layer(3, 3), strict=True):
        model.append(layer.requires_grad_(False))
    pair.update()
    pair.check()


def a_layer_grows(options):
    def loss(model, batch):
        return model(batch[0]).square().mean()

    pair = Pair(mlp(), options, sgd)
    pair.update(loss)
    for model, new in zip((pair.model, pair.plain), pair.layer(16, 5), strict=True):
        if options.get("shard"):  # a shard cannot grow in place
            setattr(model, "2", new)
            optimizer = pair.optimizer if model is pair.model else pair.plain_optimizer
            optimizer.add_param_group({"params": new.parameters()})
        else:
            model[2].weight.data, model[2].bias.data = new.weight.data, new.bias.data
    pair.update(loss)
    pair.update(loss)
    pair.check()


def a_loose_parameter_joins_where_the_prepared_model_is_bypassed(options):
    pair = Pair(mlp(), options)
    gains = {pair.model: nn.Parameter(torch.ones(3)), pair.plain: nn.Parameter(torch.ones(3))}

    def loss(model, batch):
        return loss_of(lambda x: pair.rt.unwrap(model)(x) * gains[model], batch)

    pair.update()
    pair.optimizer.optimizer.add_param_group({"params": [gains[pair.model]]})
    pair.plain_optimizer.add_param_group({"params": [gains[pair.plain]]})
    pair.update(loss)
    pair.update(loss)
    torch.testing.assert_close(*gains.values())
    pair.check()


class Optional(nn.Module):
    def __init__(self, sparse=False):
        super().__init__()
        self.body, self.head = mlp(), nn.Linear(6, 3)
        self.table = nn.Embedding(40, 3, sparse=sparse)

    def forward(self, x, head=False, table=False):
        outputs = self.body(x) + (self.head(x) if head else 0)
        return outputs + self.table((x[:, 0].abs() * 9).long() % 40) if table else outputs


def using(**parts):
    return lambda model, batch: loss_of(lambda x: model(x, **parts), batch)


def unused_parameters_rest_through_several_backwards(options):
    pair = Pair(Optional(), options)
    pair.update(using(head=True), backwards=3)
    pair.update(backwards=3)
    pair.check()


def a_weight_of_zero_is_no_use(options):
    pair = Pair(Optional(), options)
    pair.update(using(head=True))
    before = weights(pair.model.head)
    for index in range(pair.rt.accumulate):
        void = index == pair.rt.accumulate - 1 and pair.rt.rank == pair.rt.world_size - 1
        pair.rt.backward(using(head=void)(pair.model, batches(4)[0]), weight=1 - void)
        pair.optimizer.step()
    assert torch.equal(weights(pair.model.head), before)


def zeroed_gradients_outlast_an_early_close_and_a_resume(options):
    pair, (batch,) = Pair(Optional(), options), batches(4)
    pair.update(using(head=True), set_to_none=False)
    for resumes in (False, True, False):
        pair.rt.backward(loss_of(pair.model, batch))
        pair.optimizer.step()
        if resumes:
            pair.rt.close_window()
            with tempfile.TemporaryDirectory() as own:
                folder = pair.rt.save(pair.rt.broadcast(own))
                pair.rt, pair.model, pair.optimizer = prepared(
                    Optional(), "fp32", momentum, **options
                )
                pair.rt.load(folder)
                pair.rt.barrier()
        pair.optimizer.zero_grad(set_to_none=False)
        pair.rt.close_window()
        loss_of(pair.plain, batch).backward()
        pair.plain_optimizer.step()
        pair.plain_optimizer.zero_grad(set_to_none=False)
    pair.check()


def sparse_gradients_that_some_ranks_or_none_have(options):
    def sometimes(model, batch):
        return using(table=bool(batch[0][0, 0] > 0))(model, batch)

    pair = Pair(Optional(sparse=True), options, sgd, "fp16")
    for loss in (using(table=True), loss_of, sometimes, sometimes, sometimes):
        pair.update(loss)
    pair.check()


def sparse_adam_on_a_table_outside_any_model(options):
    rt, *_ = prepared(mlp(), **options)
    table, plain = (torch.manual_seed(0) and nn.EmbeddingBag(40, 3, sparse=True) for _ in range(2))
    optimizer = rt.prepare(torch.optim.SparseAdam(table.parameters(), 0.1, eps=0.1))
    plain_optimizer = torch.optim.SparseAdam(plain.parameters(), 0.1, eps=0.1)
    for update in range(3):
        for index in range(rt.accumulate):
            rows = [torch.arange(1 + r + update)[None] * 3 + index for r in range(rt.world_size)]
            rt.backward(table(rows[rt.rank]).square().sum())
            optimizer.step()
            optimizer.zero_grad()
            (
                sum(plain(each).square().sum() for each in rows) / len(rows) / rt.accumulate
            ).backward()
        plain_optimizer.step()
        plain_optimizer.zero_grad()
    torch.testing.assert_close(table.weight, plain.weight)


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList([nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 3)])

    def forward(self, x, recompute=False):
        x = self.layers[0](x)
        for _ in range(2):
            x = (
                checkpoint(self.layers[1], x, use_reentrant=True)
                if recompute
                else self.layers[1](x)
            )
        return self.layers[2](x.tanh())


def reentrant_checkpoints_of_a_layer_or_a_model_used_twice(options):
    def model_twice(model, batch):
        return using(recompute=True)(model, batch) + using(recompute=True)(
            model, batch[:1] + batch[1:]
        )

    pair = Pair(Twice(), options)
    for loss in (loss_of, using(recompute=True), model_twice, loss_of):
        pair.update(loss)
    pair.check()


def a_skip_leaves_the_statistics_as_they_were(options):
    start = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6, momentum=None), nn.Linear(6, 3))
    rt, model, optimizer = prepared(start, "fp16", **options)
    for spoiler in (1e6, 1, math.nan):
        before = copy.deepcopy(dict(model.named_buffers()))
        for inputs, targets in batches(*[8] * rt.accumulate, seed=rt.rank):
            rt.backward(loss_of(model, (inputs * (spoiler if rt.is_main else 1), targets)))
            optimizer.step()
            optimizer.zero_grad()
        same = all(torch.equal(buffer, before[name]) for name, buffer in model.named_buffers())
        assert optimizer.step_was_skipped == same == (spoiler != 1)


class OwnStep(torch.optim.SGD):
    def step(self, closure=None):
        self.seen = None if closure is None else float(closure().detach())
        super().step()


class NeedsTheLoss(OwnStep):
    def step(self, closure):
        super().step(closure)


def a_closure_that_only_returns_the_loss(options):
    for kind in (torch.optim.SGD, type("Subclass", (torch.optim.SGD,), {}), OwnStep, NeedsTheLoss):
        rt, model, optimizer = prepared(
            mlp(), "fp16", lambda m, k=kind: k(m.parameters(), 0.1), **options
        )
        data = batches(*range(2, 2 + rt.accumulate * rt.world_size))
        for batch in data[rt.rank :: rt.world_size]:
            rt.backward(loss := loss_of(model, batch), weight=len(batch[0]))
            optimizer.step(lambda loss=loss: loss)
            optimizer.zero_grad()
        plain = mlp()
        (whole := loss_of(plain, tuple(map(torch.cat, zip(*data, strict=True))))).backward()
        sgd(plain).step()
        assert_same_update(mlp(), model, plain, "fp16")
        assert math.isclose(getattr(optimizer, "seen", whole.item()), whole.item(), rel_tol=0.01)


SCENARIOS = {
    scenario.__name__: scenario
    for scenario in (
        a_16_bit_layer_is_unfrozen_after_an_evaluation,
        a_layer_is_unfrozen_in_mid_window,
        a_16_bit_layer_is_added_through_the_original_optimizer,
        the_head_is_replaced_under_a_new_optimizer,
        a_parameter_is_replaced_and_a_frozen_layer_is_added,
        a_layer_grows,
        a_loose_parameter_joins_where_the_prepared_model_is_bypassed,
        unused_parameters_rest_through_several_backwards,
        a_weight_of_zero_is_no_use,
        zeroed_gradients_outlast_an_early_close_and_a_resume,
        sparse_gradients_that_some_ranks_or_none_have,
        sparse_adam_on_a_table_outside_any_model,
        reentrant_checkpoints_of_a_layer_or_a_model_used_twice,
        a_skip_leaves_the_statistics_as_they_were,
        a_closure_that_only_returns_the_loss,
    )
}
