"""Code without a graph can meet sizes and branches that the first verification never saw."""

import gc
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from lightning_fastpath.compile.spec import CallSpec
from lightning_fastpath.cudagraphs import capture
from lightning_fastpath.partition import blocks
from lightning_fastpath.runtime import entry, policy
from tests.training import CPU, Block, ConvNet, Target, Task, batches, compare

GROWING = range(4, 20)  # the region goes over to one variant for any size at the sixth batch


@pytest.fixture
def by_blocks(monkeypatch):
    monkeypatch.setattr(CallSpec, "prefers_fullgraph", False)


@pytest.fixture(params=["whole", "by blocks"])
def compiled_either_way(request):
    if request.param == "by blocks":
        request.getfixturevalue("by_blocks")


def wrong_where(condition):
    def backend(graph, example_inputs):
        return lambda *args: [out * 1.3 if condition(graph, out) else out for out in graph(*args)]

    return backend


def test_code_that_is_right_only_for_the_first_size_is_dropped(device):
    backend = wrong_where(lambda graph, output: len(output) > 9)
    fast = compare(Task, Target(device), {"backend": backend}, warns=1, data=batches(GROWING))
    assert "differs from eager" in fast.region()["reason"] and fast.region()["backend"] == "eager"


class Late(ConvNet):
    """Does ``effect`` from the twelfth batch on."""

    def __init__(self, effect):
        super().__init__()
        del self.blocks
        self.effect, self.norm, self.calls, self.seen, self.penalty = effect, nn.BatchNorm1d(2), 0, [], 0.0

    def forward(self, x):
        output = self.head(self.stem(x).mean((2, 3)))
        return self.effect(self, output) if len(x) >= 15 else output


@pytest.mark.parametrize("fault", ["differs from eager", "no can do"])
def test_code_that_is_compiled_late_goes_live_only_once_it_is_verified(device, fault, compiled_either_way):
    def make():
        return Task(Late(lambda net, output: output.tanh()))

    def refusing(graph, example_inputs):
        assert "tanh" not in graph.code, "no can do"
        return graph.forward

    backend = refusing if fault == "no can do" else wrong_where(lambda graph, output: "tanh" in graph.code)
    fast = compare(make, Target(device), {"backend": backend}, warns=1, data=batches(GROWING))
    assert fault in fast.region()["reason"]


def test_a_path_that_comes_after_the_last_preparation_runs_uncompiled_and_says_so(monkeypatch, compiled_either_way):
    monkeypatch.setattr(policy, "MAX_PREPARATIONS", 3)
    options = {"backend": wrong_where(lambda graph, output: "tanh" in graph.code)}
    fast = compare(lambda: Task(Late(lambda _, y: y.tanh())), options=options, data=batches([*GROWING, 7]))
    fast.assert_fast()
    assert "has not been verified" in fast.skipped("some calls")


def test_a_run_that_ends_before_late_code_is_verified_says_so(by_blocks):
    def make():
        return Task(Late(lambda net, output: output.tanh()))

    fast = compare(make, options={"backend": "aot_eager"}, data=batches(range(4, 16)))
    assert "has not been verified" in fast.region()["reason"] and fast.region()["fast_calls"] > 0


def test_a_path_that_never_comes_twice_in_a_row_is_tried_once(device, monkeypatch):
    tried, prepare = [], entry.prepare
    monkeypatch.setattr(entry, "prepare", lambda *args: tried.append(len(args[2].inputs.tensors[0])) or prepare(*args))
    data = batches([*range(2, 12), *[size for long in range(16, 21) for size in (long, 7, 8, 9)]])
    fast = compare(lambda: Task(Late(lambda _, y: y.tanh())), Target(device), {"backend": "aot_eager"}, data=data)
    assert tried[3:] == [16] and fast.region()["fast_calls"] == 25


ASIDE = {"losses": []}


def test_a_loss_that_a_new_path_puts_in_a_global_keeps_its_gradient(device):
    def put_aside(_, output):
        ASIDE["losses"].append(output.square().mean())
        return output

    class Penalised(Task):
        def loss(self, x, y):
            return super().loss(x, y) + (ASIDE["losses"].pop() if ASIDE["losses"] else 0)

    data = batches([*range(2, 12), 15, 7, 16])
    fast = compare(lambda: Penalised(Late(put_aside)), Target(device), {"backend": "aot_eager"}, warns=1, data=data)
    assert "it changes" in fast.region()["reason"]


class Probed(Block):
    def __init__(self, own_weights):
        super().__init__()
        self.probe = nn.Conv2d(8, 8, 1) if own_weights else nn.Tanh()

    def forward(self, x):
        return super().forward(x), self.probe(x)


class Discarding(ConvNet):
    """Throws away the second result of its blocks from a batch size on. Weight decay would show a zero gradient."""

    def __init__(self, from_size, own_weights=True):
        super().__init__(lambda: Probed(own_weights))
        self.from_size = from_size

    def features(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x, probed = block(x)
            x = x + probed if len(x) < self.from_size else x
        return x


@pytest.mark.parametrize("verify", [True, False])
def test_a_result_that_is_always_thrown_away_gives_no_zero_gradient(target, verify):
    options = {"backend": "aot_eager", "verify": verify}
    fast = compare(lambda: Task(Discarding(0)), target, options, warns=not target.graphs)
    if target.graphs:
        fast.assert_fast(target)
        assert fast.region()["compiled_blocks"] == 2
    else:
        assert "probe.bias is present, but not in eager" in fast.region()["reason"]


@pytest.mark.parametrize("own_weights", [True, False])
def test_a_result_that_a_new_path_throws_away_gives_no_zero_gradient(device, own_weights, by_blocks):
    data, options = batches([*GROWING, 7, 20]), {"backend": "aot_eager"}
    fast = compare(
        lambda: Task(Discarding(15, own_weights)), Target(device), options, 1e-4, warns=own_weights, data=data
    )
    assert fast.region()["compiled_blocks"] == (0 if own_weights else 2) and fast.region()["fast_calls"] > 10


def count(net, output):
    net.calls += 1
    return output / net.calls


ELSEWHERE = []
EFFECTS = {
    "running statistics": (lambda net, output: net.norm(output), 0),
    "dropout": (lambda net, output: F.dropout(output), 0),
    "random": (lambda net, output: output * random.random(), None),
    "counter": (count, 1),
    "list": (lambda net, output: net.seen.append(1) or output / len(net.seen), 1),
    "global list": (lambda net, output: ELSEWHERE.append(net) or output / ELSEWHERE.count(net), None),
    "auxiliary loss": (lambda net, output: setattr(net, "penalty", output.square().mean()) or output, 1),
}


WAYS = [("eager", "by blocks"), ("aot_eager", "by blocks"), ("aot_eager", "whole")]


@pytest.mark.parametrize(("backend", "compiled_either_way"), WAYS, indirect=["compiled_either_way"])
@pytest.mark.parametrize("kind", EFFECTS)
def test_an_effect_on_a_new_path_happens_once_a_step(device, kind, backend, compiled_either_way):
    effect, warns = EFFECTS[kind]
    warns = int(backend != "eager") if warns is None else warns  # only the trial of new compiled code notices it

    class Penalised(Task):
        def loss(self, x, y):
            return super().loss(x, y) + self.net.penalty

    def make():
        return Penalised(Late(effect))

    fast = compare(make, Target(device), {"backend": backend}, 1e-4, warns, data=batches(GROWING))
    assert fast.region()["status"] == ("fallback" if warns else "active")


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(32, 16), nn.Linear(16, 32)
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(16, 2, 32, 0.1, batch_first=True) for _ in range(2))

    def forward(self, tokens):
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


def test_more_sequence_lengths_than_are_remembered_cost_a_bounded_number_of_compiles_captures_and_tensors(
    target, monkeypatch
):
    if not target.graphs:
        pytest.skip("the targets with graphs cover the same code")
    monkeypatch.setattr(policy, "MAX_SHAPES", 40)
    compiles, captures, recording = [], [], capture.recording
    monkeypatch.setattr(capture, "recording", lambda *args: captures.append(1) or recording(*args))
    aot_eager = torch._dynamo.lookup_backend("aot_eager")

    class Language(Task):
        def loss(self, tokens):
            return F.cross_entropy(self.net(tokens).mT, tokens)

        def on_train_epoch_end(self):
            self.losses = [torch.stack(self.losses[-200:])]
            gc.collect()
            tensors = sum(type(each) is torch.Tensor for each in gc.get_objects())
            held = tensors, torch.cuda.memory_allocated() if self.on_gpu else 0, len(compiles), len(captures)
            self.held = [*getattr(self, "held", []), held]

    lengths = [40] * 4 + random.Random(0).sample(range(1, 201), 200)
    data = torch.utils.data.DataLoader([[torch.arange(2 * n).view(2, n) % 32] for n in lengths], batch_size=None)
    options = {"backend": lambda *args: compiles.append(1) or aot_eager(*args)}
    fast = compare(lambda: Language(Reader()), target, options, 2e-3, data=data, max_epochs=2)
    fast.assert_fast(target)
    assert fast.region()["fast_calls"] >= 2 * len(lengths) - 12
    (tensors, memory, compiled, _), last = fast.model.held
    assert last[0] <= tensors + 2 and last[1] <= memory + 4096 and last[2] == compiled <= 4
    assert last[3] <= 20  # forward and backward, for the first size and for each trial


@pytest.mark.parametrize("differs", ["from step to step", "from block to block"])
def test_a_float_that_keeps_differing_does_not_use_up_the_compiles(differs, monkeypatch):
    monkeypatch.setattr(blocks, "MAX_FULLGRAPH_LAYERS", 0)

    class Scaled(Block):
        def forward(self, x):
            return x + self.scale * self.conv(self.norm(x))

    class Annealed(Task):
        def __init__(self):
            super().__init__()
            self.net.blocks = nn.ModuleList(Scaled() for _ in range(2 if "step" in differs else 20))

        def loss(self, x, y):
            for index, block in enumerate(self.net.blocks):
                block.scale = 0.1 / (1 + (self.global_step if "step" in differs else index))
            return super().loss(x, y)

    data = batches([4] * 26 if "step" in differs else range(2, 10))
    fast = compare(Annealed, options={"backend": "aot_eager"}, tolerance=1e-4, data=data)
    assert fast.region()["compiled_blocks"] == len(fast.model.net.blocks)


def test_a_region_that_meets_ever_new_kinds_of_call_stops_analysing_them(monkeypatch):
    monkeypatch.setattr(policy, "MAX_ANALYZED_CALLS", 3)

    class Listed(ConvNet):
        def forward(self, x, notes):
            return super().forward(x) + len(notes)

    class Noting(Task):
        def loss(self, x, y):
            return F.mse_loss(self.net(x, [None] * max(self.global_step - 3, 0)), y)

    fast = compare(lambda: Noting(Listed()))
    fast.assert_fast(CPU)
    assert "has met 3 kinds of call" in fast.skipped("some calls")


def test_dropout_in_a_checkpoint_keeps_its_mask_on_a_path_that_runs_as_traced(device, by_blocks):
    class Late(Block):
        def forward(self, x):
            if len(x) > 10:
                return x + checkpoint(lambda y: self.conv(torch.nn.functional.dropout(y.sin())), x, use_reentrant=False)
            return super().forward(x)

    sizes = range(2, 14)  # the first three of the variant for any size are verified, and come before the branch
    run = compare(lambda: Task(ConvNet(Late)), Target(device), {"backend": "aot_eager"}, data=batches(sizes))
    assert run.region()["fast_calls"] >= 6


@pytest.mark.parametrize(("backend", "compiled_either_way"), WAYS, indirect=["compiled_either_way"])
def test_dropout_on_a_new_path_falls_on_eagers_elements_in_spite_of_channels_last(device, backend, compiled_either_way):
    class Late(Block):
        def forward(self, x):
            return x + self.conv(F.dropout(x, training=len(x) > 10))

    options = {"backend": backend, "channels_last": device == "cpu" or "auto"}
    data = batches([*range(2, 14), 9, 14])
    run = compare(lambda: Task(ConvNet(Late)), Target(device), options, 1e-4, warns=device == "cpu", data=data)
    assert run.region()["fast_calls"] >= 7


@pytest.mark.parametrize(("repeats", "compiles"), [(2, 1), (8, 2)])
def test_an_early_size_that_comes_back_uses_the_code_for_any_size_until_it_is_common(target, repeats, compiles):
    graphs = []
    options = {"backend": lambda graph, _: graphs.append(graph) or graph.forward}
    sizes = [2, 3, 4, 5, 6, 7, 9, 10, *[3] * repeats]  # 3 is watched before the sizes are seen to keep changing
    region = compare(Task, target, options, data=batches(sizes)).region()
    assert (len(graphs), region["fast_calls"]) == (compiles, 3 + repeats)
    assert region["graph_replays"] == (4 if target.graphs and compiles == 2 else 0)


def test_a_size_that_comes_back_now_and_then_gets_no_code_of_its_own():
    graphs = []
    options = {"backend": lambda graph, _: graphs.append(graph) or graph.forward}
    assert compare(Task, options=options, data=batches([*range(2, 12)] * 5)).region()["fast_calls"] > 40
    assert len(graphs) == 1
