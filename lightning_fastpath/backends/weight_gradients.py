"""A pass over the backward graph that Inductor is about to lower. Weights' gradients move to a side stream.

Nothing in that graph waits for them, so they can fill the device while the chain of input gradients leaves it idle.
"""

import operator
from collections import deque
from typing import Any

import torch
from torch import Tensor, fx

from lightning_fastpath.core.shapes import has_static_shape
from lightning_fastpath.kernels import side_stream as _registers_the_ops  # noqa: F401

_MOST_PENDING = 4  # each keeps an activation and its gradient in memory
_aten, _ops = torch.ops.aten, torch.ops.fastpath
_CAST = torch.ops.prims.convert_element_type.default
_RELAYS = (_aten.reshape.default, _aten.clone.default, _aten.constant_pad_nd.default, _CAST, operator.getitem)


def fork_weight_gradients(graph: fx.Graph) -> None:
    if not any(node.name.startswith("tangents") for node in graph.find_nodes(op="placeholder")):
        return
    pending: deque[fx.Node] = deque()
    for node in list(graph.nodes):
        if (finish := _forked(node)) is not None:
            pending.append(finish)
            if len(pending) > _MOST_PENDING:
                _move_before(pending.popleft(), finish.all_input_nodes[0])
    for finish in pending:
        _move_before(finish, graph.output_node())


def _forked(node: Any) -> fx.Node | None:
    """The `finish` that now gives the weight's gradient, if ``node`` computes one."""
    if node.target is _aten.mm.default and _only_leaves(node):
        return _replace(node, node, _ops.start_mm.default, node.args)
    if node.target is _aten.convolution_backward.default:
        readers = [user for user in node.users if user.args[1] == 1]
        if len(readers) == 1 and _only_leaves(readers[0]):
            dy, x, weight, _, *settings, (of_input, _, of_bias) = node.args
            finish = _replace(readers[0], node, _ops.start_filter_gradient.default, (dy, x, weight, *settings))
            node.update_arg(len(node.args) - 1, [of_input, False, of_bias])
            node.meta["val"] = (node.meta["val"][0], None, node.meta["val"][2])
            if not node.users:
                node.graph.erase_node(node)
            return finish
    return None


def _only_leaves(node: fx.Node) -> bool:
    """Whether the graph does no more than hand it on, in whatever shape and dtype."""
    value = node.meta.get("val")
    return (not isinstance(value, Tensor) or has_static_shape(value)) and all(
        user.op == "output" or (_is_relay(user) and _only_leaves(user)) for user in node.users
    )


def _is_relay(node: fx.Node) -> bool:
    return len(node.all_input_nodes) == 1 and (node.target in _RELAYS or getattr(node.target, "is_view", False))


def _replace(result: fx.Node, source: fx.Node, start: Any, operands: tuple[Any, ...]) -> fx.Node:
    graph, value = result.graph, result.meta["val"]
    with graph.inserting_before(source):
        token = graph.call_function(start, operands)
        finish = graph.call_function(_ops.finish.default, (token, list(value.shape), list(value.stride())))
    with value.fake_mode:
        token.meta["val"], finish.meta["val"] = value.new_empty(0), value
    result.replace_all_uses_with(finish)
    graph.erase_node(result)
    return finish


def _move_before(node: fx.Node, place: fx.Node) -> None:
    """With all that reads it."""
    place.prepend(node)
    for user in node.users:
        if user.op != "output":
            _move_before(user, place)
