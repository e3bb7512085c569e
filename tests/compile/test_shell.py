"""The code around a region's blocks."""

import pytest
from torch import nn
from torch.nn import functional as F

from lightning_fastpath.partition import blocks
from lightning_fastpath.rewrites import upsampling
from tests.rewrites.test_max_pooling import LAID_OUT, everywhere
from tests.training import Block, Task, apply_on_any_device, batches, compare

__all__ = ["everywhere"]


def torchvisions():
    resnet = pytest.importorskip("torchvision.models.resnet")
    return resnet.ResNet(resnet.BasicBlock, [2, 1, 1, 1], num_classes=2)


def timms():
    return pytest.importorskip("timm").create_model("test_resnet", num_classes=2, layers=(2, 1, 1, 1))


def wrapped():
    return nn.Sequential(nn.Identity(), nn.Sequential(timms()), nn.Tanh())


@pytest.mark.parametrize("make", [torchvisions, timms, wrapped])
def test_a_resnets_stem_is_compiled_as_one_graph(target, everywhere, monkeypatch, make):
    class Enlarged(Task):
        def loss(self, x, y):
            return super().loss(F.interpolate(x, 16, mode="bilinear"), y)

    def recording(graph, inputs):
        graphs.append(graph.code)
        return graph.forward

    graphs = []
    monkeypatch.setattr(blocks, "LARGE_SHELL", 0.004)
    options, data = {"backend": recording, **LAID_OUT}, batches((4,) * 4)
    fast = compare(lambda: Enlarged(make().eval()), target, options, 2e-3, data=data)
    fast.assert_fast(target)
    (stem,) = [code for code in graphs if "fastpath.max_pool" in code]
    assert "batch_norm" in stem and "relu" in stem and fast.rewrites["max_pooling"] == 1
    assert not fast.cause("left to eager")


def test_a_stem_that_does_not_compile_leaves_the_blocks_compiled(target, monkeypatch):
    def failing(graph, inputs):
        if "max_pool" in graph.code:
            raise NotImplementedError("no pooling")
        return graph.forward

    monkeypatch.setattr(blocks, "LARGE_SHELL", 0.001)
    fast = compare(lambda: Task(torchvisions().eval()), target, {"backend": failing}, 2e-3, data=batches((4,) * 4))
    assert fast.region()["compiled_blocks"] == 5
    assert "no pooling" in fast.skipped("compiling the code around its blocks")


def test_a_containers_blocks_still_share_their_code_after_a_large_stem(target, monkeypatch):
    def stack():
        ends = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2)
        return Task(nn.Sequential(nn.Conv2d(3, 8, 3), nn.Tanh(), *(Block() for _ in range(6)), *ends))

    graphs = []
    monkeypatch.setattr(blocks, "LARGE_SHELL", 0.0)
    fast = compare(stack, target, {"backend": lambda graph, inputs: graphs.append(graph.code) or graph.forward})
    assert fast.region()["compiled_blocks"] == 6 and [code.count("torch.conv2d(") for code in graphs] == [1]


@pytest.mark.parametrize(("side", "upsamplings"), [(32, 2), (8, 0)])
def test_a_segmentation_models_own_upsampling_is_compiled_where_it_is_large(target, monkeypatch, side, upsamplings):
    fcn = pytest.importorskip("torchvision.models.segmentation.fcn")

    class Segmenting(Task):
        def __init__(self):
            body = fcn.IntermediateLayerGetter(torchvisions(), {"layer1": "aux", "layer2": "out"})
            super().__init__(fcn.FCN(body, fcn.FCNHead(128, 21), fcn.FCNHead(64, 21)).eval())

        def loss(self, x, y):
            return sum(each.square().mean() for each in self.net(F.interpolate(x, side, mode="bilinear")).values())

    apply_on_any_device(monkeypatch, upsampling.Upsampling, upsampling.replace_upsampling)
    monkeypatch.setattr(upsampling, "MIN_ELEMENTS", 0)
    monkeypatch.setattr(blocks, "LARGE_SHELL", 0.04)
    fast = compare(Segmenting, target, {"backend": "aot_eager"}, 2e-3, data=batches((4,) * 5))
    assert fast.region()["graph_replays"] >= 2 * target.graphs and fast.region()["compiled_blocks"]
    assert fast.rewrites.get("upsampling", 0) == upsamplings and not fast.cause("left to eager")
