from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lightning_fastpath.kernels.ahead import compiling_ahead
from lightning_fastpath.kernels.group_norm import op
from lightning_fastpath.kernels.group_norm.reference import group_norm_reference
from lightning_fastpath.rewrites.group_norm import FusedGroupNorm
from tests.training import Block, ConvNet, Target, Task, batches, compare


class Swish(Block):
    def forward(self, x):
        h = self.norm(x)
        return x + self.conv(h * torch.sigmoid(h))


class InPlace(Block):
    def __init__(self):
        super().__init__()
        self.act, self.drop = nn.SiLU(inplace=True), nn.Dropout(0.0)

    def forward(self, x):
        return x + self.conv(self.drop(self.act(self.norm(x))))


class UsedTwice(Block):
    def forward(self, x):
        h = self.norm(x)
        return self.conv(F.silu(h)) + h


class Modulated(Block):
    def forward(self, x):
        return x + self.conv(F.silu(self.norm(x) * 1.5))


class DoubledNorm(nn.GroupNorm):
    def forward(self, x):
        return super().forward(x) * 2


class Subclassed(Block):
    def __init__(self):
        super().__init__()
        self.norm = DoubledNorm(2, 8)


class ChangesItsInput(Block):
    def forward(self, x):
        x = x + 1
        h = self.norm(x.detach())
        with torch.no_grad():
            late = x.detach().mul_(2)
        return x + self.conv(F.silu(h.detach())) + late


def train(block, kernel_device, backend, **arguments):
    target = Target(kernel_device, graphs=kernel_device == "cuda")
    options = {"backend": backend, "group_norm": "triton", "channels_last": True}
    fast = compare(lambda: Task(ConvNet(block)), target, options, data=batches([2] * 4), **arguments)
    fast.assert_fast(target)
    return fast


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("block", [Block, Swish, InPlace])
def test_each_spelling_of_norm_then_silu_is_fused(kernel_device, block, backend):
    rewrites = train(block, kernel_device, backend).rewrites
    assert rewrites["group_norm"] == rewrites["group_norm_silu"] == 2


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("block", [Modulated, Subclassed])
def test_a_silu_that_does_not_directly_follow_is_left_alone(kernel_device, block, backend):
    assert "group_norm_silu" not in train(block, kernel_device, backend).rewrites


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_second_reader_gets_the_norm_without_the_activation(kernel_device, backend):
    assert train(UsedTwice, kernel_device, backend).rewrites["group_norm"] >= 2


def test_the_kernel_runs_inside_inductor(kernel_device):
    assert train(Block, kernel_device, "inductor").rewrites["group_norm_silu"] == 2


def test_an_input_that_changes_before_the_result_is_read_costs_the_kernel_and_not_the_result(kernel_device):
    fast = train(ChangesItsInput, kernel_device, "eager", warns=1)
    assert "group_norm" not in fast.rewrites
    assert "changed before its result was read" in fast.warnings[0]


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize(("block", "stored"), [(Block, torch.bfloat16), (Modulated, torch.float32)])
def test_the_result_is_stored_in_16_bits_only_if_autocast_would_cast_it_next(block, stored, backend, monkeypatch):
    from lightning_fastpath.kernels.group_norm import forward

    dtypes, run = set(), forward.run
    monkeypatch.setattr(forward, "run", lambda x, y, *rest: (dtypes.add(y.dtype), run(x, y, *rest)))
    train(block, "cuda", backend, precision="bf16-mixed", tolerance=2e-2)
    assert dtypes == {stored}


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_the_pass_that_compiles_the_kernels_gives_true_values_and_leaves_no_trace(kernel_device, backend, monkeypatch):
    pairs = []

    def stand_in(x, y, *arguments):
        real_stand_in(x, y, *arguments)
        pairs.append((y.clone(), group_norm_reference(x, *arguments[:-1]).float()))

    real_stand_in, prepare = op._stand_in, FusedGroupNorm.prepare
    monkeypatch.setattr(op, "_stand_in", stand_in)
    monkeypatch.setattr(FusedGroupNorm, "prepare", lambda *args: replace(prepare(*args), dry_run=compiling_ahead))
    assert train(Block, kernel_device, backend).rewrites["group_norm_silu"] == 2
    assert len(pairs) == 2
    for actual, expected in pairs:
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "fused"), [({"affine": True}, 2), ({}, 2), ({"affine": True, "track_running_stats": True}, None)]
)
def test_an_instance_norm_without_running_statistics_runs_on_the_kernel(kernel_device, settings, fused):
    class Instanced(Block):
        def __init__(self):
            super().__init__()
            self.norm = nn.InstanceNorm2d(8, **settings)

        def forward(self, x):
            return x + F.leaky_relu(self.norm(self.conv(x)), inplace=True)

    fast = train(Instanced, kernel_device, "aot_eager", tolerance=2e-4)
    assert fast.rewrites.get("group_norm") == fused and fast.region()["verified"]
