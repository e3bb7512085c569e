import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lightning_fastpath.rewrites import depthwise
from tests.rewrites.test_graph_passes import rewritten
from tests.training import Task, batches, compare, take_any_device_for_a_gpu

OPTIONS = {"backend": "inductor", "channels_last": True}


@pytest.fixture
def everywhere(monkeypatch):
    pytest.importorskip("triton")
    take_any_device_for_a_gpu(monkeypatch, depthwise)
    monkeypatch.setattr(depthwise, "MIN_ELEMENTS", 0)


def assert_as_exact_as_torch(shape, sides, padding, has_bias, dtype, device):
    channels = shape[1]
    shapes = [shape, (channels, 1, *sides), (channels,)][: 2 + has_bias]
    operands = [torch.randn(each, device=device).to(dtype) for each in shapes]

    def by_torch(x, weight, bias=None):
        return F.conv2d(x, weight, bias, padding=padding, groups=channels)

    def by_kernels(x, weight, bias=None):
        return torch.ops.fastpath.depthwise(x, weight, bias, padding, dtype)

    gradient = torch.randn_like(by_torch(*operands))

    def results(function, dtype):
        leaves = [each.to(dtype).detach().requires_grad_() for each in operands]
        return (y := function(*leaves)), *torch.autograd.grad(y, leaves, gradient.to(dtype))

    for ours, exact in zip(results(by_kernels, dtype), results(by_torch, torch.float64), strict=True):
        assert (ours - exact).norm() <= 1.1 * (exact.to(dtype) - exact).norm()


@pytest.mark.parametrize("seed", range(10))
def test_values_and_gradients_are_rounded_only_once(kernel_device, seed):
    choose = random.Random(seed)
    sides, channels = [choose.randint(1, 7) for _ in range(2)], choose.choice([8, 40, 128])
    shape = choose.randint(1, 2), channels, choose.randint(7, 17), choose.randint(7, 9)
    padding = [choose.randrange(side) for side in sides]
    assert_as_exact_as_torch(shape, sides, padding, seed % 2, torch.half, kernel_device)


@pytest.mark.gpu
@pytest.mark.parametrize(("shape", "side"), [((64, 96, 56, 56), 7), ((64, 1152, 7, 7), 5), ((8, 144, 57, 55), 3)])
def test_so_are_those_of_real_layers(shape, side):
    assert_as_exact_as_torch(shape, [side] * 2, [side // 2] * 2, True, torch.bfloat16, "cuda")


@pytest.mark.parametrize(
    ("outputs", "settings", "count"),
    [
        (16, {}, 1),
        (16, {"padding": (2, 1), "stride": (1, 1)}, 1),
        (16, {"stride": 2}, 0),
        (16, {"dilation": 2}, 0),
        (16, {"padding": 3}, 0),
        (16, {"padding": "same"}, 0),
        (32, {}, 0),
    ],
)
def test_it_applies_only_where_it_computes_the_same(kernel_device, everywhere, outputs, settings, count):
    x = torch.randn(2, 16, 9, 9, device=kernel_device).half().to(memory_format=torch.channels_last).requires_grad_()
    weight = torch.randn(outputs, 1, 3, 3, device=kernel_device).half().requires_grad_()
    counts, _ = rewritten(
        depthwise.fuse_depthwise, lambda x, w: F.conv2d(x, w, groups=16, **settings), x, weight, tolerance=1e-2
    )
    assert counts.get("depthwise", 0) == count


def mobile():
    block = pytest.importorskip("torchvision.models.mobilenetv2").InvertedResidual(8, 8, 1, 2, nn.Identity)
    return Task(nn.Sequential(nn.Conv2d(3, 8, 1), block, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2)))


def test_a_librarys_block_trains_as_in_eager(target, everywhere):
    fast = compare(mobile, target, OPTIONS, 3e-2, precision="bf16-mixed", data=batches((4,) * 5))
    fast.assert_fast(target)
    assert fast.rewrites["depthwise"] == 1


def test_a_filter_that_is_not_mirrored_would_be_refused(everywhere, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "flip", lambda self, *axes: self)
    options = {**OPTIONS, "backend": "aot_eager"}
    fast = compare(mobile, options=options, tolerance=3e-2, warns=1, precision="bf16-mixed", data=batches((4,) * 4))
    assert "depthwise" not in fast.rewrites


def test_thunder_trains_with_it(everywhere):
    pytest.importorskip("lightning_fastpath.backends.thunder")
    fast = compare(mobile, options={**OPTIONS, "backend": "thunder"}, tolerance=3e-2, precision="bf16-mixed")
    assert fast.rewrites["depthwise"] == 1
