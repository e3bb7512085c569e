"""Gives large upsampling in compiled blocks a backward pass without atomics."""

import math
import operator
from collections import Counter
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional as F

from lightning_fastpath import kernels
from lightning_fastpath.kernels import upsampling as _registers_the_ops  # noqa: F401
from lightning_fastpath.rewrites.nodes import example, fuse, has_static_shape
from lightning_fastpath.rewrites.protocol import Edit, Rewrite, Site

MIN_ELEMENTS = 1 << 20  # of the result. A smaller one's atomics take less than the matmuls' launches
_MAX_SIDE = 256  # of a bilinear one's input. Each element of the gradient costs as many multiplications
_MAX_COPIES = 16  # of each element. Their sum is written out
_NEAREST = ("nearest", "nearest-exact")  # the same for a whole factor


class Upsampling(Rewrite):
    name = "upsampling"

    def prepare(self, site: Site) -> Edit | None:
        state = site.global_state
        would_round_more = state.tf32[0] and state.autocast is None  # the bilinear one's matmuls would run in TF32
        graph_pass = _replace_nearest if would_round_more else replace_upsampling
        return Edit(graph_pass=graph_pass) if state.device_type == "cuda" else None


def replace_upsampling(module: fx.GraphModule, max_side: int = _MAX_SIDE) -> Counter[str]:
    counts: Counter[str] = Counter()
    for node in module.graph.find_nodes(op="call_function", target=F.interpolate):
        source, mode, align_corners = _arguments(*node.args, **node.kwargs)
        x, y = example(source), example(node)
        if x is None or y is None or not _gains(x, y):
            continue
        sides, size = x.shape[2:], list(y.shape[2:])
        factors = [large // small for small, large in zip(sides, size, strict=True) if large % small == 0]
        if mode == "bilinear" and max(sides) <= max_side:
            fuse([node], torch.ops.fastpath.upsample_bilinear.default, (source, size, align_corners, y.dtype))
        elif mode in _NEAREST and len(factors) == len(sides) and math.prod(factors) <= _MAX_COPIES:
            fuse([node], torch.ops.fastpath.upsample_nearest.default, (source, factors, y.dtype))
        else:
            continue
        counts[Upsampling.name] += 1
    module.recompile()
    return counts


def _replace_nearest(module: fx.GraphModule) -> Counter[str]:
    return replace_upsampling(module, max_side=0)


def _gains(x: Tensor, y: Tensor) -> bool:
    if not (has_static_shape(x) and has_static_shape(y) and y.requires_grad and y.dtype in kernels.DTYPES):
        return False
    return y.numel() >= MIN_ELEMENTS and all(map(operator.lt, x.shape[2:], y.shape[2:]))


def _arguments(
    input: Any,
    size: Any = None,
    scale_factor: Any = None,
    mode: Any = "nearest",
    align_corners: Any = None,
    recompute_scale_factor: Any = None,
    antialias: Any = False,
) -> tuple[Any, str | None, bool]:
    """With no mode, unless the two sizes tell all. A factor that is not whole places the samples otherwise."""
    factors = scale_factor if isinstance(scale_factor, list | tuple) else [scale_factor or 1]
    are_whole = all(isinstance(each, int | float) and each % 1 == 0 for each in factors)
    is_plain = are_whole and antialias is False and align_corners in (None, False, True)
    return input, mode if is_plain else None, bool(align_corners)
