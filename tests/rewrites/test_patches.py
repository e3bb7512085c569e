import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lightning_fastpath.rewrites import patches
from tests.rewrites.test_graph_passes import rewritten
from tests.training import Task, apply_on_any_device, batches, compare


@pytest.fixture(autouse=True)
def everywhere(monkeypatch):
    apply_on_any_device(monkeypatch, patches.Patches, patches.fold_patches)
    monkeypatch.setattr(patches, "MIN_ELEMENTS", 0)


def operands(device, *shapes):
    return [torch.randn(shape, device=device).bfloat16().requires_grad_() for shape in shapes]


@pytest.mark.parametrize("seed", range(18))
def test_values_gradients_and_layout_are_the_convolutions(device, seed):
    choose = random.Random(seed)
    axes, kind = choose.randint(2, 3), ["head", "embedding", "stem"][seed % 3]
    stride = [1] * axes if kind == "head" else [choose.randint(2, 3), *(choose.randint(1, 3) for _ in range(axes - 1))]
    window = [each + choose.randint(1, 3) for each in stride] if kind == "stem" else stride
    inputs, outputs = 16 if kind == "head" else choose.randint(1, 4), choose.choice([5, 21])
    sides, padding = ([choose.randint(*span) for _ in range(axes)] for span in ((7, 12), (0, 2)))
    x, *weights = operands(device, (2, *sides, inputs), (outputs, inputs, *window), (outputs,))

    def convolve(x, *weights):
        x = x.movedim(-1, 1)
        y = (F.conv2d if axes == 2 else F.conv3d)(
            x.contiguous() if seed % 2 else x, *weights, stride=stride, padding=padding
        )
        return y.as_strided([y.numel()], [1])

    counts, code = rewritten(patches.fold_patches, convolve, x, *weights[: 1 + seed % 4 // 2], tolerance=1e-2)
    assert counts == {"patches": 1} and ("conv" in code) == (kind == "stem")


@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ((8, 2, 2, 2), {"stride": 1}),
        ((8, 2, 2, 2), {"stride": 2, "dilation": 2}),
        ((5, 8, 1, 1), {"padding": "same"}),
        ((8, 8, 2, 2), {"stride": 2}),
        ((8, 2, 2, 2), {"stride": 2, "groups": 2}),
    ],
)
def test_other_convolutions_are_left_alone(shape, settings):
    inputs = operands("cpu", (2, shape[1] * settings.get("groups", 1), 8, 8), shape)
    counts, _ = rewritten(patches.fold_patches, lambda x, weight: F.conv2d(x, weight, **settings), *inputs)
    assert not counts


def embedding():
    timm = pytest.importorskip("timm")
    return Task(nn.Sequential(timm.layers.PatchEmbed(8, 4, 3, 16), nn.Dropout(0.2), nn.Flatten(), nn.Linear(64, 2)))


@pytest.mark.parametrize("backend", ["inductor", "thunder"])
def test_a_librarys_patch_embedding_trains_as_in_eager(target, backend):
    pytest.importorskip(f"lightning_fastpath.backends.{backend}")
    fast = compare(embedding, target, {"backend": backend}, 3e-2, precision="bf16-mixed", data=batches(side=8))
    fast.assert_fast(target)
    assert fast.rewrites["patches"] == 1
