"""Copies a part of an FX graph."""

from collections.abc import Sequence

from torch import fx


def copy_to_new_graph(nodes: Sequence[fx.Node]) -> tuple[fx.Graph, list[fx.Node], dict[fx.Node, fx.Node]]:
    """Gives the new graph, the outside nodes that its inputs stand for, and each node's copy."""
    graph, inside = fx.Graph(), set(nodes)
    inputs = list(dict.fromkeys(each for node in nodes for each in node.all_input_nodes if each not in inside))
    copies = {node: graph.placeholder(f"input_{index}") for index, node in enumerate(inputs)}
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    return graph, inputs, copies
