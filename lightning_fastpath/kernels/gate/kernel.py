# mypy: ignore-errors
import torch
import triton
import triton.language as tl

from lightning_fastpath.kernels.gelu.kernel import normal_share

_BLOCK_ROWS, _BLOCK_COLUMNS = 8, 256


@triton.jit
def gate_tiles(
    x, y, dx, R, C, GELU: tl.constexpr, GATE_FIRST: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr
):
    """Writes ``y``; or, given ``dx``, reads the output's gradient from ``y`` and writes the input's."""
    column_blocks = tl.cdiv(C, BLOCK_C)
    r = ((tl.program_id(0) // column_blocks).to(tl.int64) * BLOCK_R + tl.arange(0, BLOCK_R))[:, None]
    c = (tl.program_id(0) % column_blocks * BLOCK_C + tl.arange(0, BLOCK_C))[None, :]
    mask = (r < R) & (c < C)
    at_gate = r * 2 * C + c + (0 if GATE_FIRST else C)
    at_value = r * 2 * C + c + (C if GATE_FIRST else 0)
    gate, value = tl.load(x + at_gate, mask=mask).to(tl.float32), tl.load(x + at_value, mask=mask).to(tl.float32)
    # Both activations are gate * share(gate).
    if GELU:
        share, slope = normal_share(gate)
    else:
        share = tl.sigmoid(gate)
        slope = share * (1.0 - share)
    if dx is None:
        tl.store(y + r * C + c, (value * gate * share).to(y.dtype.element_ty), mask=mask)
    else:
        dy = tl.load(y + r * C + c, mask=mask).to(tl.float32)
        tl.store(dx + at_value, (dy * gate * share).to(dx.dtype.element_ty), mask=mask)
        tl.store(dx + at_gate, (dy * value * (share + gate * slope)).to(dx.dtype.element_ty), mask=mask)


def run(x, y, dx, activation: str, gate_first: bool) -> None:
    if not x.numel():
        return
    rows, columns = y.numel() // y.shape[-1], y.shape[-1]
    grid = (triton.cdiv(rows, _BLOCK_ROWS) * triton.cdiv(columns, _BLOCK_COLUMNS),)
    with torch.cuda.device_of(x):
        gate_tiles[grid](
            x,
            y,
            dx,
            rows,
            columns,
            activation == "gelu",
            gate_first,
            _BLOCK_ROWS,
            _BLOCK_COLUMNS,
            enable_fp_fusion=True,
        )
