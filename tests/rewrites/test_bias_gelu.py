import math
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lightning_fastpath.kernels import gelu
from lightning_fastpath.rewrites import bias_gelu
from tests.rewrites.test_graph_passes import rewritten
from tests.training import Task, batches, compare, take_any_device_for_a_gpu


@pytest.fixture
def everywhere(monkeypatch):
    pytest.importorskip("triton")
    take_any_device_for_a_gpu(monkeypatch, bias_gelu)
    monkeypatch.setattr(bias_gelu, "MIN_ELEMENTS", 0)


def errors(x, is_tanh):
    """Against fp64, of the kernel and of torch: in the result, the input's gradient and the bias's."""
    gradient, approximate = torch.randn_like(x), "tanh" if is_tanh else "none"

    def results(function, dtype):
        value, bias = x.to(dtype).requires_grad_(), x.new_zeros(x.shape[-1], dtype=dtype).requires_grad_()
        y = function(value, bias)
        return y, *torch.autograd.grad(y, (value, bias), gradient.to(dtype))

    def by_torch(value, bias):
        return F.gelu(value + bias, approximate=approximate)

    exact = results(by_torch, torch.float64)
    found = results(lambda value, bias: gelu.gelu(value, bias, is_tanh), x.dtype), results(by_torch, x.dtype)
    return [[(a - b).abs().max().item() for a, b in zip(each, exact, strict=True)] for each in found]


@pytest.mark.parametrize("seed", range(12))
def test_it_is_as_exact_as_torch(kernel_device, seed):
    choose = random.Random(seed)
    shape = choose.randint(1, 3), choose.randint(1, 70), choose.choice([1, 24, 128, 200])
    x = (torch.randn(shape, device=kernel_device) * choose.choice([0.1, 1, 4])).to(
        [torch.float32, torch.half][seed % 2]
    )
    for ours, torchs in zip(*errors(x, is_tanh=seed % 4 > 1), strict=True):
        assert ours <= 3 * torchs + 1e-6


@pytest.mark.parametrize("is_tanh", [False, True])
def test_huge_values_give_what_torch_gives(kernel_device, is_tanh):
    x = torch.tensor([[-6e4, -100, -0.0, 100, 6e4, torch.nan]], device=kernel_device).half().requires_grad_()
    pair = gelu.gelu(x, None, is_tanh), F.gelu(x.float(), approximate="tanh" if is_tanh else "none").half()
    torch.testing.assert_close(*((y, *torch.autograd.grad(y.sum(), x)) for y in pair), equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize("is_tanh", [False, True])
def test_a_vision_transformers_map_is_as_exact_as_torch(is_tanh):
    for ours, torchs in zip(*errors(torch.randn(64, 197, 3072, device="cuda").bfloat16(), is_tanh), strict=True):
        assert ours <= 1.5 * torchs


def written_out(x, half=0.5, cubed=None):
    cubic = x + 0.044715 * torch.pow(x if cubed is None else cubed, 3.0)
    return half * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * cubic))


def in_its_papers_order(x, half=0.5):
    return half * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


FORMS = {
    "written out": (lambda h, w: F.linear(written_out(h), w), 1),
    "written in another order": (lambda h, w: F.linear(in_its_papers_order(h), w), 1),
    "written with another factor": (lambda h, w: F.linear(written_out(h, half=0.4), w), 0),
    "written with another operand": (lambda h, w: F.linear(written_out(h, cubed=w[0]), w), 0),
    "written out and read again": (lambda h, w: F.linear(written_out(h), w) + h, 0),
    "plain": (lambda h, w: F.linear(F.gelu(h), w), 1),
    "tanh": (lambda h, w: F.linear(F.gelu(h, approximate="tanh"), w), 1),
    "no dropout": (lambda h, w: F.linear(F.dropout(F.gelu(h), 0.0, True), w), 1),
    "another reader": (lambda h, w: F.linear(F.gelu(h), w) + h, 0),
    "a sum follows": (lambda h, w: F.linear(F.gelu(h) + 1, w), 0),
}


@pytest.mark.parametrize("form", FORMS)
def test_it_applies_only_between_two_linear_layers(kernel_device, everywhere, form):
    rest, count = FORMS[form]
    shapes = [(2, 5, 8), (16, 8), (16,), (16, 16)]
    inputs = [torch.randn(shape, device=kernel_device).half().requires_grad_() for shape in shapes]
    counts, _ = rewritten(
        bias_gelu.fuse_gelus, lambda x, w, b, last: rest(F.linear(x, w, b), last), *inputs, tolerance=2e-3
    )
    assert counts.get("bias_gelu", 0) == count


def mlp(trained):
    timm = pytest.importorskip("timm")
    net = nn.Sequential(nn.Flatten(), timm.layers.Mlp(108, 32, 2))
    for name, parameter in net.named_parameters():
        parameter.requires_grad_(trained in name)
    return Task(net)


@pytest.mark.parametrize("trained", ["", "bias", "weight"])
def test_a_librarys_mlp_trains_as_in_eager(target, everywhere, trained):
    arguments = {"precision": "bf16-mixed", "data": batches((4,) * 5)}
    fast = compare(lambda: mlp(trained), target, {"backend": "inductor"}, 3e-2, **arguments)
    fast.assert_fast(target)
    assert fast.rewrites["bias_gelu"] == 1


def test_gpt2s_mlp_trains_as_in_eager(target, everywhere):
    gpt2 = pytest.importorskip("transformers.models.gpt2.modeling_gpt2")

    def make():
        return Task(
            nn.Sequential(nn.Flatten(2), gpt2.GPT2MLP(32, gpt2.GPT2Config(n_embd=36)), nn.Flatten(), nn.Linear(108, 2))
        )

    fast = compare(make, target, {"backend": "inductor"}, 3e-2, precision="bf16-mixed", data=batches((4,) * 5))
    fast.assert_fast(target)
    assert fast.rewrites["bias_gelu"] == 1


def test_a_part_that_the_sum_leaves_out_would_be_refused(everywhere, monkeypatch):
    from lightning_fastpath.kernels.gelu import kernel

    def losing(dy, x, dx, sums, *settings, backward=kernel.backward):
        backward(dy, x, dx, sums, *settings)
        sums[-1] = 0

    monkeypatch.setattr(kernel, "backward", losing)
    arguments = {"precision": "bf16-mixed", "data": batches((256,) * 4)}
    fast = compare(lambda: mlp(""), options={"backend": "aot_eager"}, tolerance=3e-2, warns=1, **arguments)
    assert "bias_gelu" not in fast.rewrites


def test_thunder_trains_with_it(everywhere):
    pytest.importorskip("lightning_fastpath.backends.thunder")
    fast = compare(lambda: mlp(""), options={"backend": "thunder"}, tolerance=3e-2, precision="bf16-mixed")
    assert fast.rewrites["bias_gelu"] == 1
