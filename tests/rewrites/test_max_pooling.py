import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lightning_fastpath.kernels.max_pool import max_pool
from lightning_fastpath.rewrites import max_pooling
from tests.training import Task, batches, compare, take_any_device_for_a_gpu

LAID_OUT = {"channels_last": True}


@pytest.fixture
def everywhere(monkeypatch):
    pytest.importorskip("triton")
    take_any_device_for_a_gpu(monkeypatch, max_pooling)
    monkeypatch.setattr(max_pooling, "MIN_ELEMENTS", 0)


def both_ways(x, kernel, stride, padding):
    """The results and gradients of the kernel, and of torch in fp32."""
    x = x.contiguous(memory_format=torch.channels_last).requires_grad_()
    expected = F.max_pool2d(wide := x.detach().float().contiguous().requires_grad_(), kernel, stride, padding)
    found, _ = max_pool(x, expected.shape[2:], [*kernel, *stride, *padding])
    gradient = torch.randint_like(expected, -8, 8)  # so that no sum rounds
    found.backward(gradient.to(x.dtype))
    expected.backward(gradient)
    assert all(each.is_contiguous(memory_format=torch.channels_last) for each in (found, x.grad))
    return (found.float(), x.grad.float()), (expected, wide.grad)


@pytest.mark.parametrize("seed", range(16))
def test_values_and_gradients_are_torchs_also_among_ties(kernel_device, seed):
    choose = random.Random(seed)
    kernel, stride = ([choose.randint(1, most) for _ in range(2)] for most in (5, 3))
    padding, sides = [choose.randint(0, each // 2) for each in kernel], [choose.randint(each, 11) for each in kernel]
    x = torch.randn(choose.randint(1, 3), choose.choice([2, 7, 64, 130]), *sides, device=kernel_device)
    x = (2 * x).round().to(choose.choice([torch.float32, torch.float16]))
    torch.testing.assert_close(*both_ways(x, kernel, stride, padding), rtol=0, atol=0)


def test_nan_and_infinity_go_where_torch_sends_them(kernel_device):
    x = torch.randn(2, 3, 9, 9, device=kernel_device)
    x[0, 0], x[0, 1, 2:4, 3], x[1, :, 4, 4] = -torch.inf, torch.nan, torch.inf
    torch.testing.assert_close(*both_ways(x, (3, 3), (2, 2), (1, 1)), rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
def test_a_stems_map_has_eagers_bits():
    x = torch.randn(64, 64, 112, 112, device="cuda").relu().bfloat16().to(memory_format=torch.channels_last)
    found, expected = max_pool(x.requires_grad_(), (56, 56), [3, 3, 2, 2, 1, 1])[0], F.max_pool2d(x, 3, 2, 1)
    gradient = torch.randn_like(found)
    pairs = ((each, *torch.autograd.grad(each, x, gradient)) for each in (found, expected))
    torch.testing.assert_close(*pairs, rtol=0, atol=0)


def pooled(*pool, norm=None, **settings):
    layers = nn.Conv2d(3, 4, 3, padding=1, bias=False), norm or nn.BatchNorm2d(4), nn.MaxPool2d(*pool, **settings)
    return Task(nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2)))


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize(
    ("pool", "settings", "applies"),
    [
        ((3, 2, 1), {}, True),
        (((3, 2), 1), {"padding": (0, 1)}, True),
        ((2,), {}, False),
        ((3, 2), {"ceil_mode": True}, False),
        ((3, 1), {"dilation": 2}, False),
    ],
)
def test_it_applies_to_plain_windows_that_overlap(target, everywhere, backend, pool, settings, applies):
    options = {"backend": backend, **LAID_OUT}
    fast = compare(lambda: pooled(*pool, **settings), target, options, 2e-4, data=batches((2,) * 4))
    fast.assert_fast(target)
    assert fast.rewrites.get("max_pooling", 0) == applies


def test_it_takes_a_group_norms_deferred_result(target, everywhere):
    options = {"backend": "eager", "group_norm": "triton", **LAID_OUT}
    fast = compare(lambda: pooled(3, 2, norm=nn.GroupNorm(2, 4)), target, options, 2e-4, data=batches((2,) * 4))
    assert fast.rewrites["max_pooling"] == fast.rewrites["group_norm"] == 1


def test_a_wrong_place_would_be_refused(everywhere, monkeypatch):
    from lightning_fastpath.kernels.max_pool import kernel

    def run(function, written, large, small, places, window):
        launch(function, written, large, small, places, window)
        places.copy_(places.flip(1))

    launch = kernel.run
    monkeypatch.setattr(kernel, "run", run)
    fast = compare(lambda: pooled(3, 2), options={"backend": "eager", **LAID_OUT}, tolerance=2e-4, warns=1)
    assert "max_pooling" not in fast.rewrites


@pytest.mark.parametrize("backend", ["inductor", "thunder"])
def test_each_compiler_trains_with_it(everywhere, backend):
    fast = compare(lambda: pooled(3, 2), options={"backend": backend, **LAID_OUT}, tolerance=2e-4)
    fast.assert_fast()
    assert fast.rewrites["max_pooling"] == 1
