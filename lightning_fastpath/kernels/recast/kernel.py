# mypy: ignore-errors
import triton
import triton.language as tl


@triton.jit
def recast_changed(table, owners, like_cast, CHUNK: tl.constexpr):
    """A row of ``table``: addresses of source, cast and hashes, elements, first chunk, filter taps, channels."""
    row = table + tl.load(owners + tl.program_id(0)) * 7
    source = tl.multiple_of(tl.load(row).to(tl.pointer_type(tl.float32)), 16)
    count, chunk = tl.load(row + 3), tl.program_id(0) - tl.load(row + 4)
    index = chunk * CHUNK + tl.arange(0, CHUNK)
    if (chunk + 1) * CHUNK <= count:
        values = tl.load(source + index)
    else:
        values = tl.load(source + index, mask=index < count, other=0.0)

    # Each step is a bijection, so a change of one element always shows. Several cancel with odds near 2**-64.
    salted = values.to(tl.uint32, bitcast=True) ^ (tl.arange(0, CHUNK).to(tl.uint32) * 0x61C88647)
    mixed = salted.to(tl.uint64) * 0x2545F4914F6CDD1D
    digest = tl.sum(mixed ^ (mixed >> 29)).to(tl.int64, bitcast=True)

    stored = tl.load(row + 2).to(tl.pointer_type(tl.int64)) + chunk
    changed = digest != tl.load(stored)
    tl.debug_barrier()  # every thread has read the old hash before one writes the new
    if changed:
        tl.store(stored, digest)
        cast = tl.load(row + 1).to(tl.pointer_type(like_cast.dtype.element_ty))
        taps, channels = tl.load(row + 5).to(tl.int32), tl.load(row + 6).to(tl.int32)
        for first in range(0, CHUNK, 128):  # in small pieces, so that this rare path costs the usual one no registers
            at = chunk * CHUNK + first + tl.arange(0, 128)
            inside = (at % (taps * channels)).to(tl.int32)
            place = at - inside + inside % taps * channels + inside // taps
            fresh = tl.load(source + at, mask=at < count)
            tl.store(cast + place, fresh.to(like_cast.dtype.element_ty), mask=at < count)
