import random
from unittest import mock

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn import functional as F

from lightning_fastpath.backends.autocast import widen_interpolation
from lightning_fastpath.kernels import upsampling as ops
from lightning_fastpath.rewrites import upsampling
from lightning_fastpath.workers import pool
from tests.runtime.test_background import Watch, cold, submitted
from tests.training import ConvNet, Task, apply_on_any_device, batches, compare, prepare_target

__all__ = ["cold", "submitted"]


@pytest.fixture
def everywhere(monkeypatch):
    apply_on_any_device(monkeypatch, upsampling.Upsampling, upsampling.replace_upsampling)
    monkeypatch.setattr(upsampling, "MIN_ELEMENTS", 0)


@pytest.mark.parametrize("seed", range(20))
def test_values_are_torchs_and_gradients_agree_with_fp64(device, seed):
    choose = random.Random(seed)
    sides, align_corners = [choose.randint(1, 9) for _ in range(2)], choose.random() < 0.5
    size, layout = [side + choose.randint(1, 30) for side in sides], choose.choice([torch.channels_last, None])
    x = torch.randn(2, 3, *sides, device=device).to(memory_format=layout).requires_grad_()
    found = torch.ops.fastpath.upsample_bilinear(x, size, align_corners, x.dtype)
    expected, wide = (
        F.interpolate(each, size, mode="bilinear", align_corners=align_corners) for each in (x, x.double())
    )
    assert torch.equal(found, expected) and found.stride() == expected.stride()
    gradient = torch.randn_like(found)
    gradients = (torch.autograd.grad(each, x, gradient.to(each.dtype)) for each in (found, wide))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("seed", range(20))
def test_nearest_has_torchs_values_layout_and_gradients(device, seed):
    choose = random.Random(seed)
    axes = choose.randint(1, 3)
    sides, factors = ([choose.randint(2, most) for _ in range(axes)] for most in (40 // axes, 8 // axes))
    x = torch.randn(2, *sides, 3, device=device).movedim(-1, 1)
    x = (x.contiguous() if choose.random() < 0.5 else x).requires_grad_()
    found = torch.ops.fastpath.upsample_nearest(x, factors, x.dtype)
    expected = F.interpolate(x, found.shape[2:], mode=choose.choice(["nearest", "nearest-exact"]))
    assert torch.equal(found, expected) and found.stride() == expected.stride()
    gradient = torch.randint_like(found, -8, 8)
    assert torch.equal(*(torch.autograd.grad(each, x, gradient)[0] for each in (found, expected)))


def upsampled(**settings):
    class Upsampling(ConvNet):
        def forward(self, x):
            return self.head(F.interpolate(self.stem(x), **{"mode": "bilinear", **settings}).square().mean((2, 3)))

    return lambda: Task(Upsampling())


@pytest.mark.parametrize(
    ("settings", "applies"),
    [
        ({"size": (17, 11)}, True),
        ({"scale_factor": 2, "align_corners": True}, True),
        ({"scale_factor": (2.0, 3.0)}, True),
        ({"scale_factor": 1.7}, False),
        ({"size": (3, 11)}, False),
        ({"size": 11, "antialias": True}, False),
        ({"size": 11, "mode": "bicubic"}, False),
        ({"scale_factor": 2.0, "mode": "nearest"}, True),
        ({"size": (12, 18), "mode": "nearest-exact"}, True),
        ({"size": (12, 17), "mode": "nearest"}, False),
        ({"scale_factor": 3.1, "mode": "nearest"}, False),
        ({"scale_factor": 5, "mode": "nearest"}, False),
    ],
)
def test_it_applies_only_where_it_computes_the_same(target, everywhere, settings, applies):
    fast = compare(upsampled(**settings), target, {"backend": "aot_eager"}, 2e-4)
    fast.assert_fast(target)
    assert ("upsampling" in fast.rewrites) == applies


def test_a_wrong_gradient_would_be_refused(everywhere, monkeypatch):
    weights = ops._weights
    monkeypatch.setattr(ops, "_weights", lambda *arguments: weights(*arguments).flip(0))
    fast = compare(upsampled(size=11), options={"backend": "aot_eager"}, tolerance=2e-4, warns=1)
    assert "upsampling" not in fast.rewrites


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_inductor_compiles_it_in_a_library_s_head(target, everywhere, precision):
    lraspp = pytest.importorskip("torchvision.models.segmentation.lraspp")

    class Segmenting(nn.Module):
        def __init__(self):
            super().__init__()
            self.low, self.high, self.head = nn.Conv2d(3, 8, 1), nn.Conv2d(3, 8, 3, 3), lraspp.LRASPPHead(8, 8, 2, 8)

        def forward(self, x):
            return self.head({"low": self.low(x), "high": self.high(x)}).square().mean((2, 3))

    tolerance = 2e-4 if precision == "32-true" else 5e-2
    arguments = {"precision": precision, "data": batches((4,) * 4)}
    fast = compare(lambda: Task(Segmenting()), target, {"backend": "inductor"}, tolerance, **arguments)
    fast.assert_fast(target)
    assert fast.rewrites["upsampling"] == 1


@pytest.mark.workers
@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
def test_a_worker_compiles_it_without_a_scatter(mode, everywhere, cold, submitted, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(pool, "capacity", lambda *_: 1)
    target, arguments = prepare_target("simulated", monkeypatch), {"callbacks": lambda: [Watch(submitted, until=0)]}

    def make():
        return Task(nn.Sequential(nn.Conv2d(3, 2, 1), nn.Upsample(12, mode=mode), nn.AvgPool2d(12), nn.Flatten()))

    fast = compare(make, target, {"backend": "inductor"}, 2e-4, data=batches((4,) * 10), **arguments)
    assert [each.result() for each in submitted] == [pool.Outcome.CACHED] and fast.rewrites["upsampling"]
    code = "".join(path.read_text() for path in tmp_path.rglob("*.py"))
    assert ("extern_kernels.mm" in code) == (mode == "bilinear") and "index_put" not in code


@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
def test_thunder_trains_with_it(everywhere, mode):
    pytest.importorskip("lightning_fastpath.backends.thunder")
    compare(upsampled(size=12, mode=mode), options={"backend": "thunder"}, tolerance=2e-4).assert_fast()


@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic", "area"])
def test_only_what_cudas_autocast_interpolates_in_fp32_is_widened(mode):
    def upsample(x):
        with torch.autocast("cpu"):
            with torch.autocast("cpu", enabled=False):
                plain = F.interpolate(x, scale_factor=2, mode=mode)
            return plain, F.interpolate(x, 9, None, mode)

    def backend(graph, inputs):
        widen_interpolation(graph, "cpu")
        return graph

    torch._dynamo.reset()
    plain, cast = torch.compile(upsample, backend=backend)(torch.randn(1, 2, 3, 3).bfloat16())
    with (
        FakeTensorMode(),
        mock.patch("torch.cuda.is_available"),
        mock.patch("torch.cuda.is_bf16_supported"),
        torch.autocast("cuda"),
    ):
        in_eager = F.interpolate(torch.empty(1, 2, 3, 3, device="cuda", dtype=torch.bfloat16), 9, None, mode)
    assert (plain.dtype, cast.dtype) == (torch.bfloat16, in_eager.dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
@pytest.mark.parametrize("is_large", [False, True])
def test_a_region_that_ends_in_upsampling_is_compiled_under_autocast(monkeypatch, mode, is_large):
    monkeypatch.setattr(upsampling, "MIN_ELEMENTS", 0 if is_large else 1 << 30)

    class Segmenting(Task):
        def loss(self, x, y):
            maps = self.net(x)
            assert maps.dtype == torch.float32
            return maps.square().mean()

    def make():
        return Segmenting(nn.Sequential(nn.Conv2d(3, 2, 1), nn.Upsample(12, mode=mode)))

    fast = compare(make, prepare_target("cuda", monkeypatch), {"backend": "inductor"}, 3e-2, precision="bf16-mixed")
    assert fast.region()["compiled_blocks"] == 1
