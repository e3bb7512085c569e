"""A wide linear layer of odd width, such as a vocabulary of 50,257, is computed wider and cut back."""

from collections import Counter
from typing import Any

import torch
from torch import fx
from torch.nn import functional as F

from lightning_fastpath.rewrites.nodes import ALIGNED, example, has_static_shape, padded_rows
from lightning_fastpath.rewrites.protocol import Edit, Rewrite, Site

_MIN_WIDTH = 2048


class PaddedHeads(Rewrite):
    name = "padded_heads"

    def prepare(self, site: Site) -> Edit | None:
        return Edit(graph_pass=pad_heads) if site.global_state.device_type == "cuda" else None


def pad_heads(module: fx.GraphModule) -> Counter[str]:
    heads = [node for node in module.graph.find_nodes(op="call_function", target=F.linear) if _is_odd_head(node)]
    for node in heads:
        _pad(module.graph, node)
    module.recompile()
    return Counter({PaddedHeads.name: len(heads)})


def _is_odd_head(node: fx.Node) -> bool:
    output, weight = example(node), example(node.args[1]) if len(node.args) == 3 else None
    if output is None or weight is None or weight.dim() != 2 or not has_static_shape(weight):
        return False
    return output.dtype in (torch.float16, torch.bfloat16) and len(weight) >= _MIN_WIDTH and len(weight) % ALIGNED > 0


def _pad(graph: fx.Graph, node: Any) -> None:
    x, weight, bias = node.args
    width = len(weight.meta["example_value"])
    with graph.inserting_before(node):
        wide = graph.call_function(F.linear, (x, *padded_rows(weight, bias, width)))
        result = graph.call_method("contiguous", (graph.call_method("narrow", (wide, -1, 0, width)),))
    result.meta.update(node.meta)
    node.replace_all_uses_with(result)
    graph.erase_node(node)
