"""Running a graph from Dynamo as it is."""

from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import checkpoint

_MARKER = torch.ops.higher_order.tag_activation_checkpoint


def runnable(module: fx.GraphModule) -> fx.GraphModule:
    """A copy with real activation checkpoints.

    Dynamo's marker for one leaves it to AOTAutograd to repeat random draws. Run alone, it draws new ones in backward.
    """
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    for node in graph.find_nodes(op="call_function", target=_MARKER):
        node.target, node.kwargs = activation_checkpoint, {}
    copy = fx.GraphModule(module, graph)
    for name, child in copy.named_children():
        if isinstance(child, fx.GraphModule):
            setattr(copy, name, runnable(child))
    return copy


def activation_checkpoint(body: fx.GraphModule, *args: Any) -> Any:
    return checkpoint(body, *args, use_reentrant=False)


def has_checkpoint(module: fx.GraphModule) -> bool:
    graphs = (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))
    return any(graph.find_nodes(op="call_function", target=_MARKER) for graph in graphs)
