"""Cuts a graph in two where a rewrite wants one of its calls left uncompiled."""

from collections.abc import Callable
from typing import Any

from torch import fx

from lightning_fastpath.core.subgraphs import copy_to_new_graph
from lightning_fastpath.rewrites.nodes import with_dependents
from lightning_fastpath.rewrites.protocol import UNCOMPILED


def cut_off_tail(module: fx.GraphModule) -> Callable[..., Any] | None:
    """Take out the marked nodes and all that depends on them. Gives a function from the new outputs to the old ones."""
    graph, output = module.graph, module.graph.output_node()
    if not (uncompiled := with_dependents(graph, lambda node: node.meta.get(UNCOMPILED, False))):
        return None
    tail, read, _ = copy_to_new_graph([*uncompiled, output])
    output.args = (tuple(read),)
    for node in reversed(uncompiled):
        graph.erase_node(node)
    module.recompile()
    return fx.GraphModule({}, tail).forward
