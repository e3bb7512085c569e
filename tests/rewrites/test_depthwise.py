import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lightning_fastpath.rewrites import depthwise
from tests.rewrites.test_graph_passes import rewritten
from tests.training import Task, apply_on_any_device, batches, compare

OPTIONS = {"backend": "inductor", "channels_last": True}


@pytest.fixture
def everywhere(monkeypatch):
    apply_on_any_device(monkeypatch, depthwise.Depthwise, depthwise.mirror_filters)
    monkeypatch.setattr(depthwise, "MIN_ELEMENTS", 0)


@pytest.mark.parametrize("seed", range(20))
def test_values_and_gradients_are_torchs(device, seed):
    choose = random.Random(seed)
    sides, channels = [choose.randint(1, 7) for _ in range(2)], choose.choice([2, 8, 13])
    padding = [choose.randrange(side) for side in sides]
    shapes = [(2, channels, 9, 8), (channels, 1, *sides), (channels,)][: choose.randint(2, 3)]
    operands = [torch.randn(shape, device=device, dtype=torch.float64, requires_grad=True) for shape in shapes]
    x, weight, bias, *_ = *operands, None
    found = torch.ops.fastpath.depthwise(x, weight, bias, padding, x.dtype)
    expected = F.conv2d(x, weight, bias, padding=padding, groups=channels)
    gradient = torch.randn_like(expected)
    torch.testing.assert_close(*((y, *torch.autograd.grad(y, operands, gradient)) for y in (found, expected)))


@pytest.mark.parametrize(
    ("outputs", "settings", "count"),
    [
        (8, {}, 1),
        (8, {"padding": (2, 1), "stride": (1, 1)}, 1),
        (8, {"stride": 2}, 0),
        (8, {"dilation": 2}, 0),
        (8, {"padding": 3}, 0),
        (8, {"padding": "same"}, 0),
        (16, {}, 0),
    ],
)
def test_it_applies_only_where_it_computes_the_same(device, everywhere, outputs, settings, count):
    x = torch.randn(2, 8, 9, 9, device=device).bfloat16().to(memory_format=torch.channels_last).requires_grad_()
    weight = torch.randn(outputs, 1, 3, 3, device=device).bfloat16().requires_grad_()
    counts, _ = rewritten(
        depthwise.mirror_filters, lambda x, w: F.conv2d(x, w, groups=8, **settings), x, weight, tolerance=1e-2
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
