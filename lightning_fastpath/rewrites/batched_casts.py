"""Autocast's casts of trained weights become a few launches.

In a CUDA graph they all come at its start. Their gradients stay in 16 bits until they are copied out of the graph,
which is then the cast back. Without a graph, each compiled subgraph casts its small linear weights together.
"""

import operator
from collections import Counter, defaultdict
from typing import Any

import torch
from torch import fx
from torch.nn import functional as F

from lightning_fastpath import kernels
from lightning_fastpath.kernels import packed_cast as _registers_the_ops  # noqa: F401
from lightning_fastpath.kernels.convert import Converter
from lightning_fastpath.rewrites.nodes import example, has_static_shape
from lightning_fastpath.rewrites.protocol import Edit, Rewrite, Site

_MAX_ELEMENTS = 1 << 22  # a larger cast takes longer than its launch
_ALIGNED = 8
_FEWEST = 4


class BatchedCasts(Rewrite):
    name = "batched_casts"

    def prepare(self, site: Site) -> Edit | None:
        if not site.graph:
            return Edit(graph_pass=pack_casts) if site.global_state.device_type == "cuda" else None
        # A weight that is cast twice has its two gradients added in fp32, which one copy could not do.
        trained = [parameter for parameter, casts in site.only_cast if parameter.requires_grad and casts == 1]
        if not trained:
            return None
        targets = [
            torch.empty_like(parameter, dtype=site.global_state.autocast, device="meta", memory_format=layout)
            for parameter, layout in zip(trained, site.layouts(trained), strict=True)
        ]
        convert = Converter(trained, targets, use_kernel=kernels.on_gpu(site.global_state.device_type))
        return Edit(counts={self.name: len(trained)}, weights=lambda: zip(trained, convert(), strict=True))


def pack_casts(module: fx.GraphModule) -> Counter[str]:
    operands: dict[tuple[torch.dtype, torch.device], list[fx.Node]] = defaultdict(list)
    for node in module.graph.nodes:
        output = example(node) if node.target is F.linear else None
        if output is not None and output.requires_grad and output.dtype in (torch.float16, torch.bfloat16):
            operands[output.dtype, output.device] += [each for each in node.args[1:] if _can_pack(each, node)]
    packs = {dtype_and_device: nodes for dtype_and_device, nodes in operands.items() if len(nodes) >= _FEWEST}
    weights = sum(_pack(module.graph, nodes, dtype) for (dtype, _), nodes in packs.items())
    module.recompile()
    return Counter({BatchedCasts.name: weights})


def _weights_in(operand: Any) -> list[Any]:
    """Joined layers read a concatenation, which the pack then is."""
    is_joined = isinstance(operand, fx.Node) and operand.target is torch.cat and len(operand.args) == 1
    return list(operand.args[0]) if is_joined and not operand.kwargs else [operand]


def _can_pack(operand: Any, linear: fx.Node) -> bool:
    weights = _weights_in(operand)
    is_private = all(isinstance(each, fx.Node) and len(each.users) == 1 for each in (operand, *weights))
    return is_private and operand is not linear.args[0] and all(map(_is_small_weight, weights))


def _is_small_weight(node: fx.Node) -> bool:
    value = example(node)
    if node.op != "placeholder" or value is None or value.dtype != torch.float32 or not value.requires_grad:
        return False
    is_dense = has_static_shape(value) and value.is_contiguous()
    return is_dense and 0 < value.numel() <= _MAX_ELEMENTS and value.numel() % _ALIGNED == 0


def _pack(graph: fx.Graph, operands: list[fx.Node], dtype: torch.dtype) -> int:
    groups = list(map(_weights_in, operands))
    weights = [weight for group in groups for weight in group]
    readers = [next(iter(operand.users)) for operand in operands]
    with graph.inserting_before(readers[0]):  # where gradients are known to be enabled
        packed = graph.call_function(torch.ops.fastpath.packed_cast.default, (weights, list(map(len, groups)), dtype))
        for index, (operand, reader) in enumerate(zip(operands, readers, strict=True)):
            reader.replace_input_with(operand, graph.call_function(operator.getitem, (packed, index)))
    for operand in operands:
        if not operand.users:
            graph.erase_node(operand)
    return len(weights)
