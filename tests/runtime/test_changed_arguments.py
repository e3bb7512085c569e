"""What a call changes in a list, dict or object that it is given, the step finds there after a replay too."""

import types

import pytest
import torch
from torch import nn

from tests.cudagraphs.test_breaks import rows
from tests.cudagraphs.test_constants import GRAPHS
from tests.runtime.test_stores import OPTIONS, Layer, train
from tests.training import Task, compare

pytestmark = pytest.mark.parametrize("target", GRAPHS, indirect=True)


class Net(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.layers, self.body = nn.ModuleList([Layer(), Layer()]), body

    def forward(self, *args, **kwargs):
        return self.body(self, *args, **kwargs)


def task(body, loss):
    class Given(Task):
        def loss(self, x, y):
            return loss(self.net, x, y)

    return lambda: Given(Net(body))


def pipeline(net, features):
    features.update(tokens=net.layers[0](features.pop("x")), count=2)
    features["pooled"] = net.layers[1](features["tokens"])
    return features


def use_pipeline(net, x, y):
    notes = ["kept"]
    features = {"x": x, "notes": notes, "y": y}
    assert net(features) is features and features["notes"] is notes and features["y"] is y
    assert list(features) == ["notes", "y", "tokens", "count", "pooled"] and features["count"] == 2
    return (features["pooled"] - y).square().mean() + features["tokens"].square().mean()


def fill_cache(net, x, cache):
    for layer in net.layers:
        cache.entries.append(types.SimpleNamespace(value=(x := layer(x))))
    cache.length += len(net.layers)
    return {"out": x * 2, "cache": cache}


def use_cache(net, x, y):
    cache = types.SimpleNamespace(entries=(entries := [first := types.SimpleNamespace(value=y)]), length=1)
    result = net(x, cache=cache)
    assert result["cache"] is cache and cache.entries is entries and entries[0] is first and cache.length == 3
    return (result["out"] - y).square().mean() + entries[1].value.square().mean()


def take_skips(net, skips):
    skips.insert(0, net.layers[1](net.layers[0](skips.pop())))


def use_skips(net, x, y):
    skips = [y, x]
    assert net(skips) is None and len(skips) == 2 and skips[1] is y
    return (skips[0] - y).square().mean()


def store_too(net, batch):
    net.last = batch["hidden"] = net.layers[0](batch["x"])
    return net.layers[1](net.last)


def use_both(net, x, y):
    out = net(batch := {"x": x})
    assert batch["hidden"] is net.last
    return (out - y).square().mean() + net.last.square().mean()


CASES = {
    "a dict of features": (pipeline, use_pipeline),
    "a cache": (fill_cache, use_cache),
    "a stack": (take_skips, use_skips),
    "beside a store": (store_too, use_both),
}


@OPTIONS
@pytest.mark.parametrize("case", CASES)
def test_changes_are_replayed_on_the_steps_own_objects(target, options, case):
    fast = train(task(*CASES[case]), target, options)
    assert bool(fast.region()["compiled_blocks"]) == (options["backend"] != "eager")


def test_they_are_made_once_in_a_call_that_is_analysed_and_undone(target):
    sizes = [2, 3, 4, 5] * 12
    data = torch.utils.data.DataLoader([list(torch.ones(2, size, 8) / size) for size in sizes], batch_size=None)
    compare(task(fill_cache, use_cache), target, None, 1e-4, data=data).assert_fast(target)


def test_a_backward_pass_in_eager_starts_from_the_arguments_as_they_were_given(target):
    def penalized(net, x, y):
        loss = use_pipeline(net, x, y)
        calls.append(None)
        if len(calls) % 16 == 12:
            (gradient,) = torch.autograd.grad(loss, net.layers[0].up.weight, create_graph=True)
            return loss + gradient.square().sum()
        return loss

    calls = []
    train(task(pipeline, penalized), target)


def given_twice(net, first, second):
    first.append(net.layers[0](first[0]))
    return net.layers[1](second[-1])


@pytest.mark.parametrize("since", [0, 12])
def test_a_list_that_is_given_twice_stays_one(target, since):
    class Twice(Task):
        def loss(self, x, y):
            first = [x]
            return (self.net(first, first if self.global_step >= since else [x]) - y).square().mean()

    fast = compare(lambda: Twice(Net(given_twice)), target, None, 1e-4, warns=1, data=rows(14))
    assert "changes one of its arguments" in fast.warnings[0]
    assert (fast.region()["graph_replays"] > 0) == bool(since)


class Slots:
    __slots__ = ("hidden", "x")


class Features(dict):
    pass


def to_slot(net, given):
    given.hidden = net.layers[0](given.x)
    return net.layers[1](given.hidden)


def use_slot(net, x, y):
    given = Slots()
    given.x = x
    return (net(given) - given.hidden).square().mean()


def use_subclass(net, x, y):
    net(features := Features(x=x))
    return (features["pooled"] - y).square().mean()


def grow(net, x, history):
    history.append(x)
    return net.layers[1](net.layers[0](x))


def use_growing(net, x, y):
    history = vars(net.layers).setdefault("history", [])
    return (net(x, history) - y).square().mean() * len(history) / 16


@pytest.mark.parametrize("case", [(to_slot, use_slot), (pipeline, use_subclass), (grow, use_growing)])
def test_other_changes_split_the_region(target, case):
    fast = compare(task(*case), target, None, 1e-4, warns=1, data=rows(16))
    fast.assert_fast(target, "net.layers.0")


def test_a_compiled_block_fills_the_list_that_its_caller_holds(target):
    class Appending(Layer):
        def forward(self, x, skips):
            skips.append(x := super().forward(x))
            return x

    class Encoder(nn.ModuleList):
        def forward(self, x):
            skips = []
            for layer in self:
                x = layer(x, skips)
            return sum(skips, x)

    fast = train(lambda: Task(Encoder([Appending(), Appending()])), target, {"backend": "aot_eager"})
    assert fast.region()["compiled_blocks"] >= 2
