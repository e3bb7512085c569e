# mypy: ignore-errors
import triton
import triton.language as tl


@triton.jit
def convert_many(
    table, owners, like_source, buffer,
    TO_CHANNELS_LAST: tl.constexpr, ROWS: tl.constexpr, TAPS: tl.constexpr, VECTOR: tl.constexpr,
):  # fmt: skip
    """A row of ``table``: source address; output offset, rows and channels, in vectors; first program; taps."""
    entry = table + tl.load(owners + tl.program_id(0)) * 6
    source = tl.multiple_of(tl.load(entry).to(tl.pointer_type(like_source.dtype.element_ty)), 16)
    target = buffer + tl.load(entry + 1) * VECTOR
    rows = tl.load(entry + 2) * VECTOR
    piece = tl.program_id(0) - tl.load(entry + 4)
    taps = tl.load(entry + 5).to(tl.int32)
    if taps == 1:
        index = piece * (ROWS * TAPS) + tl.arange(0, ROWS * TAPS)
        tl.store(target + index, tl.load(source + index, mask=index < rows).to(buffer.dtype.element_ty), index < rows)
    else:
        channels = tl.load(entry + 3).to(tl.int32) * VECTOR
        row = (piece.to(tl.int32) * ROWS + tl.arange(0, ROWS))[:, None]  # counts output and input channel together
        tap = tl.arange(0, TAPS)[None, :]
        mask = (row < rows.to(tl.int32)) & (tap < taps)
        contiguous = row * taps + tap
        channels_last = row + (row // channels * (taps - 1) + tap) * channels
        values = tl.load(source + (contiguous if TO_CHANNELS_LAST else channels_last), mask=mask)
        tl.store(target + (channels_last if TO_CHANNELS_LAST else contiguous), values.to(buffer.dtype.element_ty), mask)
