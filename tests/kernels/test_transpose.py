import pytest
import torch

from lightning_fastpath import kernels
from lightning_fastpath.kernels import transpose
from lightning_fastpath.kernels.transpose import transpose_cast


@pytest.mark.parametrize("shape", [(5, 3, 9), (2, 320, 9), (3, 40, 49), (2, 7, 1)])
def test_it_equals_a_transpose_and_a_cast_both_ways(kernel_device, shape):
    x = torch.randn(shape, device=kernel_device, requires_grad=True)
    y = transpose_cast(x, torch.float16)
    assert y.is_contiguous() and torch.equal(y, x.transpose(1, 2).half())
    direction = torch.randn_like(y)
    y.backward(direction)
    assert torch.equal(x.grad, direction.transpose(1, 2).float())


@pytest.mark.parametrize("shape", [(2, 5, 3, 7), (2, 40, 9), (1, 3, 4, 5, 2), (3, 1, 4, 4), (3, 6, 1, 1)])
@pytest.mark.parametrize("last", ["source", "target", "both", "a slice"])
def test_a_copy_between_layouts_is_exact_and_uses_the_kernel(kernel_device, monkeypatch, shape, last):
    from lightning_fastpath.kernels.transpose import kernel

    def channels_last(tensor):
        return tensor.movedim(1, -1).contiguous().movedim(-1, 1)

    launches, run = [], kernel.run
    monkeypatch.setattr(kernel, "run", lambda *pair: launches.append(run(*pair)))
    monkeypatch.setattr(kernels, "on_gpu", lambda device_type: True)
    monkeypatch.setattr(transpose, "_LARGE", 1)
    source, target = torch.randn(shape, device=kernel_device).half(), torch.zeros(shape, device=kernel_device)
    source = source.repeat_interleave(2, -1)[..., ::2] if last == "a slice" else source
    source = channels_last(source) if last in ("source", "both") else source
    target = target if last == "source" else channels_last(target)
    assert transpose.copy_(target, source) is target and torch.equal(target, source.float())
    if 1 not in shape[1:]:
        assert len(launches) == (last in ("source", "target"))
