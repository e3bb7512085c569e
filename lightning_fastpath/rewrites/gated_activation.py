"""GEGLU and SwiGLU in trained, compiled blocks: ``a, b = x.chunk(2, -1)`` and then ``a * act(b)``."""

import operator
from collections import Counter
from typing import Any

import torch
from torch import fx
from torch.nn import functional as F

from lightning_fastpath import kernels
from lightning_fastpath.kernels import gate as _registers_the_op  # noqa: F401
from lightning_fastpath.rewrites.nodes import example, fuse, only_user
from lightning_fastpath.rewrites.protocol import Edit, Rewrite, Site

_ACTIVATIONS = {F.gelu: "gelu", F.silu: "silu"}


class GatedActivation(Rewrite):
    name = "gated_activation"

    def prepare(self, site: Site) -> Edit | None:
        return Edit(graph_pass=fuse_gates) if kernels.on_gpu(site.global_state.device_type) else None


def fuse_gates(module: fx.GraphModule) -> Counter[str]:
    counts: Counter[str] = Counter()
    for chunk in [node for node in module.graph.nodes if node.target in ("chunk", torch.chunk)]:
        source, pieces, dim = _arguments(*chunk.args, **chunk.kwargs)
        x, halves = example(source), sorted(chunk.users)
        if x is None or not x.requires_grad or x.dtype not in kernels.DTYPES or len(source.users) > 1:
            continue
        if pieces != 2 or dim not in (-1, x.dim() - 1) or x.shape[-1] % 2:
            continue
        if [(half.target, half.args[1:]) for half in halves] != [(operator.getitem, (0,)), (operator.getitem, (1,))]:
            continue
        for gate, value in (halves, halves[::-1]):
            activation = only_user(gate)
            if activation is None or activation.target not in _ACTIVATIONS or not _has_defaults(activation):
                continue
            product = next(iter(value.users), None)
            if product is None or [*value.users, *activation.users] != [product, product]:
                continue
            if product.target in (operator.mul, torch.mul) and not product.kwargs:
                arguments = (source, _ACTIVATIONS[activation.target], gate is halves[0])
                fuse([chunk, *halves, activation, product], torch.ops.fastpath.gate.default, arguments)
                counts[GatedActivation.name] += 1
                break
    module.recompile()
    return counts


def _arguments(input: Any, chunks: Any, dim: Any = 0) -> tuple[Any, Any, Any]:
    return input, chunks, dim


def _has_defaults(activation: fx.Node) -> bool:
    return len(activation.args) == 1 and all(value in (False, "none") for value in activation.kwargs.values())
