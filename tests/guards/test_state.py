"""A graph replays no Python, so everything that the Python read or did must be accounted for."""

import array
import collections
import ctypes
import enum
import functools
import importlib
import itertools
import multiprocessing
import operator
import os
import queue
import random
import sys
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.training import CPU, Block, ConvNet, Task, batches, compare

SETTINGS = types.SimpleNamespace(scale=1.0)
SCALE = 1.0
ENGINE = None


def scaled(read):
    class Scaled(ConvNet):
        shared = 1.0

        def __init__(self):
            super().__init__()
            self.scale, self.table, self.nested = 1.0, np.ones(2), {"levels": [1.0]}

        def forward(self, x):
            return super().forward(x) * read(self)

    return Scaled()


STATE = {
    "attribute": (lambda net: net.scale, lambda net, v: setattr(net, "scale", v)),
    "computed name": (lambda net: getattr(net, "".join(["sca", "le"])), lambda net, v: setattr(net, "scale", v)),
    "class attribute": (lambda net: net.shared, lambda net, v: setattr(type(net), "shared", v)),
    "nested list": (lambda net: net.nested["levels"][0], lambda net, v: net.nested["levels"].__setitem__(0, v)),
    "array": (lambda net: float(net.table[0]), lambda net, v: net.table.fill(v)),
    "global": (lambda net: SCALE, lambda net, v: globals().update(SCALE=v)),
    "global object": (lambda net: SETTINGS.scale, lambda net, v: setattr(SETTINGS, "scale", v)),
    "environment": (lambda net: float(os.getenv("TEST_SCALE")), lambda net, v: os.environ.update(TEST_SCALE=str(v))),
}


@pytest.mark.parametrize("kind", STATE)
def test_a_change_of_python_state_is_seen(target, kind):
    read, write = STATE[kind]

    class Changing(Task):
        def on_train_batch_start(self, batch, batch_idx):
            write(self.net, 1.0 if batch_idx < 4 else 0.5)

    fast = compare(lambda: Changing(scaled(read)), target)
    fast.assert_fast(target)
    assert fast.region()["fast_calls"] == 5  # all but the observed step, and one watched call of each state


def put(box, value):
    box[0] = value


def plain_module(name, monkeypatch):
    module = types.ModuleType(name)
    module.__file__, module.level = f"{name}.py", 1.0
    monkeypatch.setitem(sys.modules, name, module)
    return module


def import_late(net):
    import late_settings

    return late_settings.level


def halve_linear(net, monkeypatch, linear=F.linear):
    monkeypatch.setattr(F, "linear", lambda *args: 0.5 * linear(*args))


def halve_by_class(net, monkeypatch):
    net.head.__class__ = type("Halved", (nn.Linear,), {"forward": lambda self, x: 0.5 * nn.Linear.forward(self, x)})


def box(make, read=lambda box: box[0], write=put):
    return (
        (lambda net, _: setattr(net, "box", make())),
        (lambda net: read(net.box)),
        (lambda net, _: write(net.box, 0.5)),
    )


def late(holder, set_up=lambda net, patch: None):
    """An attribute that does not exist at first."""
    return set_up, lambda net: getattr(holder(net), "late", 1.0), lambda net, _: setattr(holder(net), "late", 0.5)


def value_of(make):
    return box(make, lambda box: box.value, lambda box, value: setattr(box, "value", value))


HIDING_PLACES = {  # how to set it up, read it and change it
    "UserDict": box(lambda: collections.UserDict({0: 1.0})),
    "UserList": box(lambda: collections.UserList([1.0])),
    "ChainMap": box(lambda: collections.ChainMap({}, {0: 1.0})),
    "array": box(lambda: array.array("d", [1.0])),
    "ctypes array": box(lambda: (ctypes.c_double * 1)(1.0)),
    "shared value": value_of(lambda: multiprocessing.Value("d", 1.0)),
    "queue": box(queue.Queue, lambda box: 1 / (1 + box.qsize()), queue.Queue.put),
    "read-only mapping": (
        lambda net, _: setattr(net, "box", types.MappingProxyType(vars(net).setdefault("behind", {0: 1.0}))),
        lambda net: net.box[0],
        lambda net, _: put(net.behind, 0.5),
    ),
    "view of a dict": (
        lambda net, _: setattr(net, "box", vars(net).setdefault("behind", {0: 1.0}).values()),
        lambda net: sum(net.box),
        lambda net, _: put(net.behind, 0.5),
    ),
    "name from a prefix": (
        lambda net, _: setattr(net, "box", [1.0]),
        lambda net: getattr(net, f"bo{chr(120)}")[0],
        lambda net, _: put(net.box, 0.5),
    ),
    "name from an attribute": (
        lambda net, _: vars(net).update(box=[1.0], mode="box"),
        lambda net: getattr(net, net.mode)[0],
        lambda net, _: put(net.box, 0.5),
    ),
    "enum member": late(
        lambda net: net.box, lambda net, _: setattr(net, "box", enum.Enum("Kind", "A", module=__name__).A)
    ),
    "new attribute of torch's class": (
        lambda *_: None,
        lambda net: getattr(net.head, "late", 1.0),
        lambda _, patch: patch.setattr(nn.Linear, "late", 0.5, raising=False),
    ),
    "attribute of torch": (
        lambda _, patch: patch.setattr(torch, "late", 1.0, raising=False),
        lambda net: torch.late,
        lambda _, patch: patch.setattr(torch, "late", 0.5),
    ),
    "new class attribute": late(type),
    "new attribute of a weight": late(lambda net: net.head.weight),
    "new attribute of a function": late(lambda net: net.box, lambda net, _: setattr(net, "box", lambda: 0)),
    "late import": (
        lambda _, patch: plain_module("late_settings", patch),
        import_late,
        lambda *_: setattr(sys.modules["late_settings"], "level", 0.5),
    ),
    "import by a string": (
        lambda _, patch: plain_module("late_settings", patch),
        lambda net: importlib.import_module("late_settings").level,
        lambda *_: setattr(sys.modules["late_settings"], "level", 0.5),
    ),
    "module with a standard name": (
        lambda net, patch: setattr(net, "box", plain_module("sched", patch)),
        lambda net: net.box.level,
        lambda net, _: setattr(net.box, "level", 0.5),
    ),
    "version of a buffer": (
        lambda net, _: net.register_buffer("box", torch.ones(())),
        lambda net: 1 / (1 + net.box._version),
        lambda net, _: net.box.mul_(1),
    ),
    "patched function of torch": (lambda *_: None, lambda net: 1.0, halve_linear),
    "another class": (lambda *_: None, lambda net: 1.0, halve_by_class),
}


@pytest.mark.parametrize("kind", HIDING_PLACES)
def test_a_change_in_an_unusual_place_is_seen_at_once(target, kind):
    set_up, read, change = HIDING_PLACES[kind]

    class Changing(Task):
        def on_train_start(self):
            self.patch = pytest.MonkeyPatch()
            set_up(self.net, self.patch)

        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 4:
                change(self.net, self.patch)

        def on_train_end(self):
            self.patch.undo()

    compare(lambda: Changing(scaled(read)), target).assert_fast(target)


@pytest.mark.parametrize("key", [id, lambda weight: weight])
def test_state_that_is_found_by_a_weights_identity_is_found(target, key):
    def make():
        net = scaled(lambda net: net.factors.get(key(net.head.weight), 1.0))
        net.factors = {key(net.head.weight): 0.5}
        return Task(net)

    assert "net.factors" in compare(make, target, warns=1).region()["reason"]


def test_the_reference_is_the_real_model_and_not_its_aliases(target):
    def make():
        net = scaled(lambda net: 0.5 if hex(id(net.head.weight)) == net.address else 1.0)
        net.address = hex(id(net.head.weight))
        return Task(net)

    assert "output 0 differs" in compare(make, target, warns=1).region()["reason"]


def test_a_member_that_is_reached_by_a_computed_name_is_guarded(target):
    def make():
        class Replacing(Task):
            def on_train_batch_start(self, batch, batch_idx):
                if batch_idx == 4:
                    self.net.spare.bias.data = self.net.spare.bias + 1

        net = scaled(lambda net: getattr(net, "".join(["spa", "re"])).bias)
        net.spare = nn.Linear(2, 2)
        return Replacing(net)

    compare(make, target).assert_fast(target)


def test_a_tensor_that_no_name_leads_to_costs_the_graph(target):
    def make():
        hidden = types.SimpleNamespace(table={})
        factor = operator.methodcaller("get", "factor")

        class Changing(Task):
            def on_train_batch_start(self, batch, batch_idx):
                hidden.table["factor"] = torch.full((), 1 / (1 + batch_idx), device=target.accelerator)

        read = functools.partial(operator.methodcaller("__call__", hidden.table), factor)
        return Changing(scaled(lambda net: read()))

    fast = compare(make, target)
    fast.assert_fast(CPU)
    assert not target.graphs or "cannot be guarded" in fast.skipped("cuda_graphs")


def test_a_view_of_a_weight_that_is_made_outside_the_region_gets_one_gradient(target):
    def make():
        net = scaled(lambda net: net.row.sum())
        net.row = net.to(target.accelerator).head.weight[0]
        return Task(net)

    assert "net.row" in compare(make, target, warns=1).region()["reason"]


def test_a_change_in_a_closure_is_seen(target):
    def make():
        scale = 1.0

        class Changing(Task):
            def on_train_batch_start(self, batch, batch_idx):
                nonlocal scale
                scale = 1.0 if batch_idx < 4 else 0.5

        return Changing(scaled(lambda net: scale))

    compare(make, target).assert_fast(target)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_ramp_by_the_trainers_step_runs_without_a_graph(target, backend):
    def make():
        task = Task(scaled(lambda net: 1 / (1 + net.owner[0].global_step)))
        task.net.owner = [task]
        return task

    fast = compare(make, target, {"backend": backend})
    fast.assert_fast(CPU)
    assert not target.graphs or "keep changing" in fast.skipped("cuda_graphs")


def count_calls(net):
    net.scale += 0.01
    return net.scale


def next_count(net):
    return next(vars(net).setdefault("counter", itertools.count(1))) / 10


EFFECTS = {
    "counter": count_calls,
    "iterator": next_count,
    "random": lambda net: random.random(),
    "list": lambda net: net.nested["levels"].append(1.0) or len(net.nested["levels"]) / 10,
    "gradient": lambda net: 1.0 if net.head.bias.grad is None else 1 / (1 + net.head.bias.grad.norm()),
    "print": lambda net: print("called") or 1.0,
}


@pytest.mark.parametrize("kind", EFFECTS)
def test_a_forward_with_side_effects_is_split_into_parts_without_any(target, kind, capsys):
    fast = compare(lambda: Task(scaled(EFFECTS[kind])), target, warns=1)
    assert fast.region()["status"] == "fallback"
    assert fast.region("net.features")["status"] == "active"
    fast.assert_fast(target, "net.head")
    assert capsys.readouterr().out.count("called\n") == (16 if kind == "print" else 0)


@pytest.mark.parametrize("from_step", [0, 5])
def test_a_hook_inside_a_region_fires_once_a_step(target, from_step):
    class Hooked(Task):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == from_step:
                self.fired = []
                self.net.blocks[0].register_forward_hook(lambda *call: self.fired.append(1) or call[2] * 0.5)

    fast = compare(Hooked, target, warns=1)
    assert len(fast.model.fired) == 8 - from_step
    fast.assert_fast(target, "net" if from_step else "net.blocks.1")


def test_an_auxiliary_loss_kept_on_the_module_is_trained(target):
    class Keeping(ConvNet):
        def forward(self, x):
            features = self.features(x)
            self.penalty = features.square().mean()
            return self.head(features.mean((2, 3)))

    class Using(Task):
        def loss(self, x, y):
            return super().loss(x, y) + self.net.penalty

    compare(lambda: Using(Keeping()), target).assert_fast(target)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_branch_on_a_number_from_the_data_is_never_replayed_over(target, backend):
    class Branching(ConvNet):
        def features(self, x):
            return self.blocks[int(x.sum().item() > 0)](self.stem(x))

    fast = compare(lambda: Task(Branching()), target, {"backend": backend}, data=batches([4] * 12))
    assert fast.region()["fast_calls"] == (0 if target.graphs else 10)
    fast.assert_fast(target, "net.stem" if target.graphs else "net")


CHANGES = {
    "eval": lambda net: net.eval(),
    "freeze": lambda net: net.blocks[0].requires_grad_(False),
    "unfreeze": lambda net: net.stem.requires_grad_(True),
    "new memory": lambda net: net.double().float(),
    "new layer": lambda net: net.blocks.__setitem__(1, nn.Identity()),
}


@pytest.mark.parametrize("kind", CHANGES)
def test_a_change_to_the_model_in_mid_run_is_seen(target, kind):
    class Normed(Block):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm2d(8)

    class Changing(Task):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 0:
                self.net.stem.requires_grad_(False)
            if batch_idx == 4:
                CHANGES[kind](self.net)

    fast = compare(lambda: Changing(ConvNet(Normed)), target, tolerance=1e-4)
    fast.assert_fast(target)
    assert fast.region()["fast_calls"] == 5


REWIRINGS = {
    "spectral norm": lambda net: nn.utils.parametrizations.spectral_norm(net.blocks[0].conv),
    "weight norm": lambda net: nn.utils.parametrizations.weight_norm(net.stem),
    "tied weights": lambda net: setattr(net.blocks[1].conv, "weight", net.blocks[0].conv.weight),
    "one block twice": lambda net: net.blocks.__setitem__(1, net.blocks[0]),
    "lazy layer": lambda net: setattr(net, "head", nn.LazyLinear(2)),
}


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("kind", REWIRINGS)
def test_weights_that_are_computed_shared_or_made_late_train_as_in_eager(target, kind, backend):
    def make():
        REWIRINGS[kind](net := ConvNet())
        return Task(net)

    compare(make, target, {"backend": backend, "channels_last": True}, 1e-4).assert_fast(target)


def test_state_that_resists_inspection_costs_the_region_and_not_the_step(target):
    class Unsized(list):
        def __len__(self):
            raise NotImplementedError

    def make():
        net = scaled(lambda net: net.odd[0])
        net.odd = Unsized([0.5])
        return Task(net)

    assert "could not be inspected" in compare(make, target, warns=1).region()["reason"]


def test_a_kernel_that_torch_cannot_see_gets_its_gradient_and_its_writes_once():
    def number(tensor):
        return ctypes.c_float.from_address(tensor.data_ptr())

    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight, calls):
            number(calls).value += 1
            ctx.saved = x, number(weight).value
            return x * number(weight).value

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.saved[1], (gradient * ctx.saved[0]).sum(), None

    class Extended(ConvNet):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.ones(()))
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            return Scale.apply(super().forward(x), self.gain, self.calls)

    compare(lambda: Task(Extended()), accumulate_grad_batches=4).assert_fast()


def test_a_write_to_an_argument_reaches_the_caller(target):
    class Writing(ConvNet):
        def forward(self, x):
            return super().forward(x.mul_(0.5))

    class Reading(Task):
        def loss(self, x, y):
            x = x.clone()
            return super().loss(x, y) * x.square().mean()

    assert "arguments" in compare(lambda: Reading(Writing()), target, warns=1).region()["reason"]


@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_parameter_hooks_fire_once_a_step(target, register):
    class Hooked(Task):
        def on_train_start(self):
            self.fired = []
            getattr(self.net.head.weight, register)(lambda tensor: self.fired.append(tensor.sum()))

    fast = compare(Hooked, target)
    fast.assert_fast(target)
    assert len(fast.model.fired) == 8


@pytest.mark.parametrize("name", ["no_grad", "inference_mode"])
def test_a_grad_mode_that_is_wrapped_anew_in_each_step_is_no_change(target, name, monkeypatch):
    class Wrapping(Task):
        def on_train_batch_start(self, batch, batch_idx):
            monkeypatch.setattr(torch, name, lambda: getattr(torch.autograd, name)())

    def read(net):
        with torch.no_grad(), torch.inference_mode():
            return 1.0

    compare(lambda: Wrapping(scaled(read)), target).assert_fast(target)


class RefusesEveryUse(type):
    def refuse(cls, *arguments):
        raise ImportError("an optional package is missing")

    __call__ = __getattr__ = __eq__ = __hash__ = __bool__ = __len__ = __iter__ = refuse


@pytest.mark.parametrize("stores", [False, True])
@pytest.mark.parametrize("place", ["global", "attribute", "class attribute", "list", "dict"])
def test_a_placeholder_for_a_missing_package_is_no_obstacle(target, place, stores, monkeypatch):
    """NeMo imports Transformer Engine so."""
    missing = RefusesEveryUse("Missing", (), {})
    monkeypatch.setitem(globals(), "ENGINE", missing if place == "global" else None)

    class Optional(ConvNet):
        engine = missing if place == "class attribute" else None

        def __init__(self):
            super().__init__()
            self.uses_engine = False
            self.engines = {"attribute": missing, "list": [missing], "dict": {"fp8": missing}}.get(place)

        def forward(self, x):
            if self.uses_engine:
                return ENGINE, self.engine, self.engines
            result = super().forward(x)
            if stores:
                self.last = result.detach()
            return result

    compare(lambda: Task(Optional()), target).assert_fast(target)
