import pytest
import torch

from lightning_fastpath.kernels.transpose import transpose_cast


@pytest.mark.parametrize("shape", [(5, 3, 9), (2, 320, 9), (3, 40, 49), (2, 7, 1)])
def test_it_equals_a_transpose_and_a_cast_both_ways(kernel_device, shape):
    x = torch.randn(shape, device=kernel_device, requires_grad=True)
    y = transpose_cast(x, torch.float16)
    assert y.is_contiguous() and torch.equal(y, x.transpose(1, 2).half())
    direction = torch.randn_like(y)
    y.backward(direction)
    assert torch.equal(x.grad, direction.transpose(1, 2).float())
