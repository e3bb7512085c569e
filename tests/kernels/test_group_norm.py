import pytest
import torch

from lightning_fastpath.kernels.group_norm import group_norm, launch
from lightning_fastpath.kernels.group_norm.op import forward_op
from lightning_fastpath.kernels.group_norm.reference import group_norm_reference

TOLERANCE = {torch.float32: 2e-6, torch.bfloat16: 8e-3, torch.float16: 1e-3}


@pytest.fixture(params=["whole groups", "split"])
def design(request, monkeypatch):
    """The same small shapes through both kinds of launch."""
    if request.param == "split":
        monkeypatch.setattr(launch, "_WHOLE_GROUP_CHANNELS", 0)
        monkeypatch.setattr(launch, "_MULTIPROCESSORS", 4)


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
    gradients = torch.autograd.grad(y, leaves, direction), torch.autograd.grad(expected, leaves, direction.double())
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


def test_a_large_mean_does_not_cancel_a_small_variance(kernel_device, design):
    x, weight, bias = sample((1, 8, 40, 40), kernel_device)
    x = x.detach() * 0.05 + 100
    y = group_norm(x, 2, weight, bias, 1e-5, False, x.dtype)
    assert error(y, group_norm_reference(x, 2, weight, bias, 1e-5, False)) < 2e-4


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


def test_the_op_is_registered_correctly(kernel_device):
    x, weight, bias = sample((2, 8, 8), kernel_device, channels_last=False)
    results = torch.library.opcheck(forward_op, (x, 2, weight, bias, 1e-5, True, True, torch.float32, None))
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1, 128, 512, 512), (8, 320, 64, 64), (8, 1920, 32, 32), (8, 2560, 8, 8)])
def test_diffusion_sized_maps_are_right_and_reproducible(shape):
    x, weight, bias = sample(shape, "cuda", torch.bfloat16)
    assert torch.equal(check(x, 32, weight, bias, silu=True), check(x, 32, weight, bias, silu=True))
