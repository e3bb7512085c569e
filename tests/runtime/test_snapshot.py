"""A snapshot puts back the bits of any tensors."""

import pytest
import torch

from lightning_fastpath.core.snapshot import Snapshot


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_tensors_of_mixed_kinds_come_back_under_autocast(device):
    torch.manual_seed(0)
    dtypes = torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.int64, torch.bool
    shapes = (), (), (0,), (1,), (5,), (3,), (2, 3), (1, 2, 2)
    state = [(9 * torch.rand(shape, device=device) + 1).to(dtype) for dtype in dtypes for shape in shapes]
    state += [torch.arange(1.0, 9, device=device)[::2], torch.ones(2, dtype=torch.int16)]
    expected = [each.clone() for each in state]
    with torch.autocast(device, torch.bfloat16):
        snapshot = Snapshot(state, torch.device(device))
        for _ in range(2):
            for each in state:
                each.zero_()
            snapshot.restore()
            assert all(map(torch.equal, state, expected))
