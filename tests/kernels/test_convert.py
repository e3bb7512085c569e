import pytest
import torch

from lightning_fastpath.kernels.convert import Converter

PLAIN, LAST = torch.contiguous_format, torch.channels_last


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ((torch.float32, PLAIN), (torch.half, LAST)),
        ((torch.half, LAST), (torch.float32, PLAIN)),
        ((torch.half, LAST),) * 2,
    ],
)
def test_each_result_is_a_new_copy_in_its_targets_dtype_and_layout(kernel_device, source, target):
    def make(shape, dtype, layout):
        return torch.randn(shape, device=kernel_device).to(dtype, memory_format=layout if len(shape) == 4 else PLAIN)

    batched, odd = (
        [(8,), (40, 136), (13, 24, 3, 3), (5, 8, 2, 1), (8, 16, 1, 1)],
        [(3,), (8, 3, 3, 3), (2, 8, 5, 5), ()],
    )
    sources, targets = ([make(shape, *kind) for shape in batched + odd] for kind in (source, target))
    convert = Converter(sources, targets, use_kernel=True)
    first, expected = convert(), [each.to(target[0], copy=True) for each in sources]
    torch._foreach_zero_(sources)
    assert not any(result.any() for result in convert())
    assert all(map(torch.equal, first, expected))
    assert [result.stride() for result in first] == [each.stride() for each in targets]
    assert len({result.untyped_storage().data_ptr() for result in first}) == 1 + len(odd)
