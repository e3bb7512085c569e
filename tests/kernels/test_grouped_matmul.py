import pytest
import torch

from lightning_fastpath.kernels.grouped_matmul import grouped_matmul


@pytest.mark.parametrize("splits", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("ends", [[140], [0, 3, 3, 140], [128, 129, 140], [5, 9], [0, 0]], ids=str)
@pytest.mark.parametrize("is_transposed", [False, True])
def test_it_equals_a_loop_over_the_groups_both_ways(kernel_device, splits, ends, is_transposed):
    torch.manual_seed(0)
    rows = torch.randn(140, 40, device=kernel_device, requires_grad=True)
    weights = torch.randn(len(ends), 130, 40, device=kernel_device).mT
    weights = (weights if is_transposed else weights.contiguous()).requires_grad_()
    groups = zip([0, *ends], ends, weights.double(), strict=False)
    expected = torch.cat([rows[start:stop].double() @ weight for start, stop, weight in groups])
    expected = torch.cat([expected, expected.new_zeros(140 - ends[-1], 130)])
    actual = grouped_matmul(rows, weights, torch.tensor(ends, dtype=torch.int32, device=kernel_device), splits)
    direction = torch.randn_like(actual)
    torch.testing.assert_close(
        (actual, *torch.autograd.grad(actual, (rows, weights), direction)),
        (expected.float(), *torch.autograd.grad(expected, (rows, weights), direction.double())),
        rtol=1e-5,
        atol=1e-3 if splits else 5e-5,
    )
