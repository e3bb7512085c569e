import random
from dataclasses import fields, replace

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F

from lightning_fastpath.kernels.group_norm import group_norm, launch, op
from lightning_fastpath.kernels.group_norm.op import backward_op, forward_op
from lightning_fastpath.kernels.group_norm.reference import group_norm_reference

TOLERANCE = {torch.float32: 2e-6, torch.bfloat16: 8e-3, torch.float16: 1e-3}


DESIGNS = {  # the widest band, a tile's elements, splits, and whether parts are merged by a launch of their own
    "by the rule": None,
    "on chip": (1, 8192, 1, False),
    "one launch": (16, 2048, 1, False),
    "split": (16, 1024, 3, False),
    "merged": (1, 1024, 3, True),
}


@pytest.fixture(params=DESIGNS)
def design(request, monkeypatch):
    """The same small shapes through every kind of launch."""

    def choose(shape, backward):
        width, elements, splits, merges = DESIGNS[request.param]
        chosen = launch.cut(shape, backward, launch.band_of(shape, width), elements, 4, splits, 3)
        return replace(chosen, merges=merges)

    if DESIGNS[request.param]:
        monkeypatch.setattr(launch, "choose", choose)


def sample(shape, device, dtype=torch.float32, channels_last=True):
    torch.manual_seed(0)
    x = (torch.randn(shape, device=device) * 2 + 1).to(dtype)
    if channels_last:
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)
    return x.requires_grad_(), *(torch.randn(shape[1], device=device, requires_grad=True) for _ in range(2))


def error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def check(x, groups, weight, bias, silu):
    y = group_norm(x, groups, weight, bias, 1e-5, silu, x.dtype)
    expected = group_norm_reference(x, groups, weight, bias, 1e-5, silu)
    leaves, direction = [t for t in (x, weight, bias) if t is not None], torch.randn_like(y)
    gradients = (
        torch.autograd.grad(y, leaves, direction, retain_graph=True),
        torch.autograd.grad(expected, leaves, direction.double()),
    )
    for actual, wanted in [(y, expected), *zip(*gradients, strict=True)]:
        assert error(actual, wanted) < TOLERANCE[x.dtype]
    return y


@pytest.mark.parametrize("channels_last", [True, False])
@pytest.mark.parametrize(
    ("shape", "groups"),
    [((2, 20, 17, 19), 2), ((1, 6, 700), 6), ((2, 12, 3, 4, 5), 1), ((3, 16), 2), ((1, 300, 5, 5), 1)],
)
def test_output_and_gradients_match_fp64_and_the_layout_is_kept(kernel_device, design, shape, groups, channels_last):
    x, weight, bias = sample(shape, kernel_device, channels_last=channels_last)
    assert check(x, groups, weight, bias, silu=True).stride() == x.stride()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_maps_with_fp32_weights(kernel_device, design, dtype):
    x, weight, bias = sample((2, 16, 9, 9), kernel_device, dtype)
    check(x, 4, weight, bias, silu=True)


def test_without_weights_or_activation_on_a_sliced_input(kernel_device, design):
    x, _, _ = sample((2, 16, 9, 9), kernel_device)
    check(x[:, 4:12, ::2], 4, None, None, silu=False)


@pytest.mark.parametrize("channels_last", [True, False])
def test_a_compiler_sees_the_copies_of_a_sliced_input_and_gradient(kernel_device, channels_last):
    def joined(wide):
        y = torch.ops.fastpath.group_norm(wide[:, :8], 2, None, None, 1e-5, False, wide.dtype)
        return torch.autograd.grad(torch.cat([y, wide[:, 8:]], 1), wide, wide)

    wide = torch.randn(2, 16, 3, 5, device=kernel_device)
    wide = wide.contiguous(memory_format=torch.channels_last) if channels_last else wide
    nodes = make_fx(joined, tracing_mode="fake")(wide.requires_grad_()).graph.nodes
    calls = [node for node in nodes if getattr(node.target, "namespace", None) == "fastpath"]
    assert len(calls) == 2 and all(each.meta["val"].is_contiguous() for call in calls for each in call.all_input_nodes)


def test_a_large_mean_does_not_cancel_a_small_variance(kernel_device, design):
    x, weight, bias = sample((1, 8, 40, 40), kernel_device)
    x = x.detach() * 0.05 + 100
    y = group_norm(x, 2, weight, bias, 1e-5, False, x.dtype)
    assert error(y, group_norm_reference(x, 2, weight, bias, 1e-5, False)) < 2e-4


def test_an_outlier_does_not_cost_accuracy_wherever_it_lies(kernel_device, design):
    x, weight, bias = (tensor.detach() for tensor in sample((1, 4, 1500), kernel_device))
    for row in (0, 1500 * 12 // 97):  # the second is one of the pivot's samples
        spiked = x.clone()
        spiked[0, 0, row] = 1e4
        y = group_norm(spiked, 1, weight, bias, 1e-5, False, x.dtype)
        assert error(y, group_norm_reference(spiked, 1, weight, bias, 1e-5, False)) < 1e-6


def test_a_nan_spoils_only_its_own_group(kernel_device, design):
    x, weight, bias = (tensor.detach() for tensor in sample((1, 8, 300), kernel_device))
    x[0, 5, 7] = float("nan")
    y = group_norm(x, 4, weight, bias, 1e-5, True, x.dtype)
    assert y[0].isnan().all(1).tolist() == y[0].isnan().any(1).tolist() == [channel in (4, 5) for channel in range(8)]


def test_a_shift_is_added_before_the_statistics(kernel_device, design):
    x, weight, bias = (tensor.detach() for tensor in sample((2, 12, 9, 9), kernel_device))
    shift = torch.randn_like(bias) * 3
    y = group_norm(x, 2, weight, bias, 1e-5, True, x.dtype, shift)
    assert error(y, group_norm_reference(x + shift[:, None, None], 2, weight, bias, 1e-5, True)) < 2e-6


def test_an_empty_batch_gives_zero_weight_gradients(kernel_device):
    x, weight, bias = sample((0, 8, 4, 4), kernel_device)
    group_norm(x, 2, weight, bias, 1e-5, True, x.dtype).sum().backward()
    assert weight.grad.tolist() == bias.grad.tolist() == [0] * 8


def test_weights_of_the_wrong_length_are_refused(kernel_device):
    x, weight, bias = sample((1, 8, 4, 4), kernel_device)
    with pytest.raises(ValueError, match="8 channels"):
        group_norm(x, 2, weight[:4], bias, 1e-5, True, x.dtype)


@pytest.mark.parametrize("hip", [None, "7.0"])
def test_a_launch_has_only_options_that_the_platforms_triton_knows(hip, monkeypatch):
    compiler = pytest.importorskip(f"triton.backends.{'amd' if hip else 'nvidia'}.compiler")
    monkeypatch.setattr(torch.version, "hip", hip)
    options = op._choose(torch.empty(8, 256, 1280), 32, channels_last=True, backward=False).options
    assert options.keys() <= {each.name for each in fields(compiler.HIPOptions if hip else compiler.CUDAOptions)}
    assert ("maxnreg" in options) == (not hip)


def test_the_ops_are_registered_correctly(kernel_device):
    x, weight, bias = sample((2, 8, 8), kernel_device, channels_last=False)
    stats = torch.rand(2, 2, 2, device=kernel_device)
    samples = {
        forward_op: (x, 2, weight, bias, 1e-5, True, True, torch.float32, None),
        backward_op: (x.detach().cos(), x.detach(), weight.detach(), bias.detach(), stats, True, True),
        torch.ops.fastpath.group_norm.default: (x, 2, weight, bias, 1e-5, True, torch.float32),
    }
    for each, arguments in samples.items():
        assert set(torch.library.opcheck(each, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("seed", range(12))
def test_any_shape_through_the_rule(kernel_device, seed):
    draw = random.Random(seed)
    groups, size = draw.choice([1, 2, 3, 7, 32]), draw.choice([1, 2, 5, 12, 33])
    sides = [draw.randint(2, 9) for _ in range(draw.randint(1, 3))]
    dtype, channels_last = draw.choice(list(TOLERANCE)), draw.random() < 0.5
    x, weight, bias = sample((draw.randint(1, 2), groups * size, *sides), kernel_device, dtype, channels_last)
    check(x, groups, draw.choice([weight, None]), draw.choice([bias, None]), draw.random() < 0.5)


@pytest.mark.gpu
@pytest.mark.parametrize(("mean", "deviation"), [(0, 1), (100, 0.1)])
@pytest.mark.parametrize("dtype", list(TOLERANCE))
@pytest.mark.parametrize("shape", [(4, 1280, 8, 8), (8, 640, 32, 32), (1, 128, 256, 256)])
def test_it_is_no_less_accurate_than_torchs(shape, dtype, mean, deviation):
    x, weight, bias = sample(shape, "cuda")
    x = ((x.detach() - 1) * deviation / 2 + mean).to(dtype).requires_grad_()
    direction = torch.randn_like(x)

    def results(y, leaves=(x, weight, bias)):
        return y, *torch.autograd.grad(y, leaves, direction.to(y.dtype))

    wide = [each.double() for each in (x, weight, bias)]
    exact = results(group_norm_reference(wide[0], 32, *wide[1:], 1e-5, True), wide)
    ours = results(group_norm(x, 32, weight, bias, 1e-5, True, dtype))
    torchs = results(F.silu(F.group_norm(x.float(), 32, weight, bias)).to(dtype))
    errors = [
        (error(own, wanted), error(other, wanted)) for own, other, wanted in zip(ours, torchs, exact, strict=True)
    ]
    assert all(own <= 1.02 * other + torch.finfo().eps / 2 for own, other in errors), errors


@pytest.mark.gpu
@pytest.mark.parametrize("channels_last", [True, False])
@pytest.mark.parametrize("samples", [1, 3])
def test_more_than_two_to_the_31_elements(samples, channels_last):
    """The map is a small one over and over, which has the same statistics, results and gradients."""
    small, weight, bias = sample((1, 64, 1000), "cuda", torch.bfloat16, channels_last)
    direction, repeats = torch.randn_like(small), (1 << 31) // (samples * small.numel()) + 9
    tiled = (
        (lambda each: each.mT.repeat(samples, repeats, 1).mT)
        if channels_last
        else lambda each: each.repeat(samples, 1, repeats)
    )
    x = tiled(small.detach()).requires_grad_()
    y = group_norm(x, 8, weight, bias, 1e-5, True, x.dtype)
    dx, dweight = torch.autograd.grad(y, (x, weight), tiled(direction))
    expected = group_norm_reference(small, 8, weight, bias, 1e-5, True)
    small_dx, small_dweight = torch.autograd.grad(expected, (small, weight), direction.double())
    assert x.numel() > 1 << 31 and error(dweight / repeats / samples, small_dweight) < 1e-3
    assert error(y[-1:, :, -1000:], expected) < 8e-3 and error(dx[-1:, :, -1000:], small_dx) < 8e-3
    del x, y, dx
    torch.cuda.empty_cache()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape", [(1, 128, 512, 512), (8, 320, 64, 64), (8, 1920, 32, 32), (8, 1280, 16, 16), (8, 2560, 8, 8)]
)
def test_diffusion_sized_maps_are_right_and_reproducible(shape):
    x, weight, bias = sample(shape, "cuda", torch.bfloat16)
    runs = [check(x, 32, weight, bias, silu=True), group_norm(x, 32, weight, bias, 1e-5, True, x.dtype)]
    assert all(map(torch.equal, *((y, *torch.autograd.grad(y, (x, weight, bias), x)) for y in runs)))
