# mypy: ignore-errors
import triton
import triton.language as tl


@triton.jit
def transpose_cast_tiles(x, y, R, C, BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr):
    program = tl.program_id(0)
    row_blocks, column_blocks = tl.cdiv(R, BLOCK_R), tl.cdiv(C, BLOCK_C)
    base = (program // (row_blocks * column_blocks)).to(tl.int64) * R * C
    r = (program // column_blocks % row_blocks * BLOCK_R + tl.arange(0, BLOCK_R))[:, None]
    c = (program % column_blocks * BLOCK_C + tl.arange(0, BLOCK_C))[None, :]
    mask = (r < R) & (c < C)
    tl.store(y + base + c * R + r, tl.load(x + base + r * C + c, mask=mask).to(y.dtype.element_ty), mask=mask)


def run(x, y) -> None:
    batch, rows, columns = x.shape
    narrow = min(triton.next_power_of_2(min(rows, columns)), 32)
    wide = 2048 // narrow
    block_rows, block_columns = (narrow, wide) if rows < columns else (wide, narrow)
    grid = (batch * triton.cdiv(rows, block_rows) * triton.cdiv(columns, block_columns),)
    transpose_cast_tiles[grid](x, y, rows, columns, block_rows, block_columns, enable_fp_fusion=True)
