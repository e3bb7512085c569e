import cProfile
import pstats

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from benchmarks import planning
from lightning_fastpath import FastPath
from lightning_fastpath.core.calls import Profile
from lightning_fastpath.errors import ConfigError
from lightning_fastpath.partition import blocks
from lightning_fastpath.partition.blocks import find_blocks
from tests.training import Block, ConvNet, Task, compare, fit


class TwoStage(Task):
    def __init__(self):
        super().__init__()
        self.first, self.critic = ConvNet().requires_grad_(False), ConvNet()

    def loss(self, x, y):
        loss = F.mse_loss(self.net(x), y) + self.first.features(x).mean()
        return loss + self.critic(x).square().mean() if self.global_step >= 3 else loss


def active(fast):
    return {region["path"] for region in fast.report["regions"] if region["status"] == "active"}


def test_regions_are_found_with_method_calls_and_parts_that_start_late():
    assert active(compare(TwoStage)) == {"net", "first.features", "critic"}


@pytest.mark.parametrize(
    ("options", "paths"),
    [
        ({"regions": ["first.features"]}, {"first.features"}),
        ({"regions": "first"}, {"first.features"}),
        ({"regions": ["net.blocks.*"]}, {"net.blocks.0", "net.blocks.1"}),
        ({"regions": ["net.blocks"]}, {"net.blocks.0", "net.blocks.1"}),
        ({"regions": ["critic"]}, {"critic"}),
        ({"exclude": ["first", "crit*"]}, {"net"}),
        ({"exclude": ["first.features", "critic"]}, {"net"}),
        ({"regions": ["net"], "exclude": ["net.blocks.0"]}, {"net.stem", "net.blocks.1", "net.head"}),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "found",
)
def test_paths_and_globs_override_the_search(options, paths):
    assert active(compare(TwoStage, options=options)) == paths


def test_an_excluded_module_without_parameters_stays_out_of_a_method_region():
    class Activated(ConvNet):
        def __init__(self):
            super().__init__()
            self.act = nn.Tanh()

        def features(self, x):
            return self.blocks[0](self.act(self.stem(x)))

    class Features(Task):
        def loss(self, x, y):
            return self.net.features(x).square().mean()

    fast = compare(lambda: Features(Activated()), options={"exclude": ["net.act"]})
    assert active(fast) == {"net.stem", "net.blocks.0"}


def test_a_region_can_have_options_of_its_own():
    fast = compare(TwoStage, options={"regions": ["net", {"path": "first.features", "backend": "aot_eager"}]})
    assert [region["backend"] for region in fast.report["regions"]] == ["eager", "aot_eager"]


@pytest.mark.parametrize(
    ("options", "suggestion"),
    [
        ({"regions": ["nett"]}, "'net'"),
        ({"regions": ["first.feature"]}, "'first.features'"),
        ({"exclude": ["critc"]}, "'critic'"),
    ],
)
def test_a_path_that_matches_nothing_stops_the_run_before_its_first_step(options, suggestion):
    model = TwoStage()
    with pytest.raises(ConfigError, match=f"Did you mean {suggestion}"):
        fit(lambda: model, FastPath(**options))
    assert model.losses == []


def test_a_module_that_calls_its_layers_itself_is_one_region():
    class Flat(Task):
        def __init__(self):
            super().__init__(nn.Conv2d(3, 8, 3))
            self.norm, self.head = nn.GroupNorm(2, 8), nn.Linear(128, 2)

        def forward(self, x):
            return self.head(F.silu(self.norm(self.net(x))).flatten(1))

        def loss(self, x, y):
            return F.mse_loss(self(x), y)

    fast = compare(Flat, options={"backend": "aot_eager"})
    assert active(fast) == {"forward"} and fast.region("forward")["compiled_blocks"] == 1


def test_what_the_user_has_compiled_is_left_alone():
    def make():
        task = TwoStage()
        task.net.compile(backend="eager")
        return task

    fast = compare(make)
    assert active(fast) == {"first.features", "critic"} and "compiled" in fast.skipped("everything")


def test_a_decorated_forward_is_compiled():
    wrapt = pytest.importorskip("wrapt")

    class Decorated(Block):
        @wrapt.decorator
        def passing(wrapped, instance, args, kwargs):
            return wrapped(*args, **kwargs)

        @passing
        def forward(self, x):
            return x + self.conv(F.silu(self.norm(x)))

    assert compare(lambda: Task(ConvNet(Decorated)), options={"backend": "aot_eager"}).region()["compiled_blocks"] == 2


def test_blocks_are_the_innermost_repeated_units():
    def stage():
        return nn.Sequential(Block(), Block(), nn.Conv2d(8, 8, 1))

    model = nn.Sequential(stage(), stage())
    assert find_blocks(model, {}, Profile()) == [model[0][0], model[0][1], model[1][0], model[1][1]]
    assert find_blocks(nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)), {}, Profile()) == []
    assert model[0][2] in find_blocks(model, {id(model[0][2]): 1 << 24}, Profile())


def test_a_small_stack_whose_own_code_joins_its_layers_is_compiled_whole():
    class Stack(nn.Module):
        def __init__(self, depth):
            super().__init__()
            self.layers = nn.ModuleList(nn.ModuleList([Block(), Block()]) for _ in range(depth))

        def forward(self, x):
            for first, second in self.layers:
                x = x + second(x + first(x))
            return x

    small, large = Stack(3), Stack(20)
    assert find_blocks(nn.Sequential(nn.Conv2d(3, 8, 1), small), {}, Profile()) == [small]
    assert find_blocks(large, {}, Profile()) == [block for pair in large.layers for block in pair]


def dense_net(is_equal):
    """Its own code joins two maps after each block."""

    class Joining(nn.Module):
        def __init__(self):
            super().__init__()
            widths = [3] * 4 if is_equal else [3, 4, 5, 6]
            self.stages = nn.ModuleList(nn.Sequential(nn.Conv2d(3, n, 1), nn.Conv2d(n, 3, 1)) for n in widths)

        def forward(self, x):
            for stage in self.stages:
                x = torch.cat([x, stage(x)], 1)[:, ::2]
            return x.mean((2, 3))[:, :2]

    return Task(Joining())


@pytest.mark.parametrize(("is_equal", "is_large", "compiled"), [(False, True, 1), (False, False, 4), (True, True, 4)])
def test_a_small_stack_that_joins_large_maps_is_compiled_whole_unless_its_blocks_share_code(
    monkeypatch, is_equal, is_large, compiled
):
    if is_large:
        monkeypatch.setattr(blocks, "LARGE_SHELL", 0)
    fast = compare(lambda: dense_net(is_equal), options={"backend": "aot_eager"})
    assert fast.region()["compiled_blocks"] == compiled


def test_a_module_that_lists_only_some_of_its_parameters_is_trained_whole():
    class Selective(ConvNet):
        def parameters(self):
            return [self.head.weight]

    compare(lambda: Task(Selective())).assert_fast()


def test_a_call_that_takes_captions_gives_way_to_the_calls_that_take_tensors(target):
    class Captioned(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = ConvNet()

        def forward(self, batch, mode):
            return self.body(batch["image"]) * len(batch["captions"][0]) / len(mode)

    class Describing(Task):
        def loss(self, x, y):
            return self.net({"image": x, "captions": ["a" * self.global_step]}, "train").square().mean()

    fast = compare(lambda: Describing(Captioned()), target, warns=1)
    fast.assert_fast(target, "net.body")
    assert "takes text" in fast.region()["reason"]


@pytest.mark.parametrize("setup", [name for name in planning.SETUPS if "traced" not in name])
def test_the_work_of_the_first_steps_grows_in_proportion_to_the_modules(setup):
    def function_calls(layers):
        module, fastpath = planning.narrow_gpt2(layers, setup), planning.create(layers, setup)
        with cProfile.Profile() as profile:
            planning.fit(module, fastpath)
        return pstats.Stats(profile).total_calls

    pytest.importorskip("transformers")
    function_calls(1)  # imports
    few, some, many = map(function_calls, (2, 12, 22))
    assert many - some < 1.02 * (some - few)
