"""Gives large bilinear upsampling in compiled blocks a backward pass without atomics."""

from collections import Counter
from typing import Any

import torch
from torch import fx
from torch.nn import functional as F

from lightning_fastpath import kernels
from lightning_fastpath.kernels import upsampling as _registers_the_op  # noqa: F401
from lightning_fastpath.rewrites.nodes import example, fuse, has_static_shape
from lightning_fastpath.rewrites.protocol import Edit, Rewrite, Site

MIN_ELEMENTS = 1 << 20  # of the result. A smaller one's atomics take less than the matmuls' launches
_MAX_SIDE = 256  # of the input. Each element of the gradient costs as many multiplications


class BilinearUpsampling(Rewrite):
    name = "bilinear_upsampling"

    def prepare(self, site: Site) -> Edit | None:
        state = site.global_state
        would_round_more = state.tf32[0] and state.autocast is None  # its matmuls would run in TF32
        return Edit(graph_pass=upsample_by_matmuls) if state.device_type == "cuda" and not would_round_more else None


def upsample_by_matmuls(module: fx.GraphModule) -> Counter[str]:
    counts: Counter[str] = Counter()
    for node in module.graph.find_nodes(op="call_function", target=F.interpolate):
        source, align_corners, is_plain = _arguments(*node.args, **node.kwargs)
        x, y = example(source), example(node)
        if not is_plain or x is None or y is None or not (has_static_shape(x) and has_static_shape(y)):
            continue
        is_upsampling = all(small < large for small, large in zip(x.shape[2:], y.shape[2:], strict=True))
        gains = y.requires_grad and y.numel() >= MIN_ELEMENTS and is_upsampling and max(x.shape[2:]) <= _MAX_SIDE
        if gains and y.dtype in kernels.DTYPES:
            arguments = source, list(y.shape[2:]), align_corners, y.dtype
            fuse([node], torch.ops.fastpath.upsample_bilinear.default, arguments)
            counts[BilinearUpsampling.name] += 1
    module.recompile()
    return counts


def _arguments(
    input: Any,
    size: Any = None,
    scale_factor: Any = None,
    mode: Any = "nearest",
    align_corners: Any = None,
    recompute_scale_factor: Any = None,
    antialias: Any = False,
) -> tuple[Any, bool, bool]:
    """A factor that is not whole places the samples otherwise than the two sizes would."""
    factors = scale_factor if isinstance(scale_factor, list | tuple) else [scale_factor or 1]
    are_whole = all(isinstance(each, int | float) and each % 1 == 0 for each in factors)
    is_plain = mode == "bilinear" and antialias is False and align_corners in (None, False, True)
    return input, bool(align_corners), is_plain and are_whole
