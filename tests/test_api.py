import copy

import pytest
import torch

from lightning_fastpath import accelerate
from lightning_fastpath.api import report
from lightning_fastpath.errors import ConfigError
from tests.training import ConvNet, assert_same_weights, batches


def train(call, net, device, autocast=False):
    optimizer = torch.optim.SGD(net.parameters(), lr=0.05)
    for x, _ in batches():
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            output = call(x.to(device))
        optimizer.zero_grad()
        output.float().square().mean().backward()
        optimizer.step()


@pytest.mark.parametrize(("method", "regions"), [("forward", "auto"), ("features", ["features"])])
def test_a_plain_module_trains_as_before(target, method, regions):
    plain = ConvNet().to(target.accelerator)
    fast = copy.deepcopy(plain)
    assert accelerate(fast, precision="bf16-mixed", backend="aot_eager", regions=regions) is fast
    train(getattr(plain, method), plain, target.accelerator, autocast=True)
    train(getattr(fast, method), fast, target.accelerator)
    assert_same_weights(fast, plain, 1e-2)
    (region,) = report(fast).regions
    assert (region.path, region.status, region.dtype, region.fast_calls) == (method, "active", "bfloat16", 6)
    assert region.cuda_graph == target.graphs


def test_a_copy_is_a_plain_module_with_its_own_weights():
    net = accelerate(ConvNet(), backend="eager")
    train(net, net, "cpu")
    twin = copy.deepcopy(net)
    torch.nn.init.zeros_(twin.head.weight), torch.nn.init.ones_(twin.head.bias)
    assert twin(torch.randn(4, 3, 6, 6)).eq(1).all()
    with pytest.raises(ConfigError, match="has not been given"):
        report(twin)


def test_a_true_precision_converts_weights_and_inputs():
    assert accelerate(ConvNet(), precision="64-true")(torch.randn(1, 3, 6, 6)).dtype == torch.float64


def test_a_wrong_precision_gets_a_suggestion():
    with pytest.raises(ConfigError, match="bf16-mixed"):
        accelerate(ConvNet(), precision="bf16-mixd")
