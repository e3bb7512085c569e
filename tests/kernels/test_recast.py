import torch

from lightning_fastpath.kernels.recast import CHUNK, Mirror, Recaster


def test_only_the_chunks_that_changed_are_cast_again(kernel_device):
    sources = [torch.randn(shape, device=kernel_device) for shape in [(3,), (2 * CHUNK + 5,), (40, 13, 3, 3)]]
    layouts = [torch.contiguous_format, torch.contiguous_format, torch.channels_last]
    casts = [torch.empty_like(s, dtype=torch.half, memory_format=f) for s, f in zip(sources, layouts, strict=True)]
    recast = Recaster(list(map(Mirror.of, sources, casts)))
    recast()
    assert all(torch.equal(cast, source.half()) for cast, source in zip(casts, sources, strict=True))

    casts[1].zero_()
    sources[1][[CHUNK, CHUNK + 1]] = sources[1][[CHUNK + 1, CHUNK]]  # a swap keeps the plain sum
    sources[2][39, 12, 2, 1] += 1
    recast()
    assert torch.equal(casts[1][CHUNK : 2 * CHUNK], sources[1][CHUNK : 2 * CHUNK].half())
    assert not casts[1][:CHUNK].any() and not casts[1][2 * CHUNK :].any()
    assert torch.equal(casts[2], sources[2].half())
