"""Small trained linear layers that read the same input, such as query, key and value, become one matmul."""

import math
import operator
from collections import Counter, defaultdict
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.nn import functional as F

from lightning_fastpath.rewrites.nodes import dtype_of, has_static_shape
from lightning_fastpath.rewrites.protocol import Edit, Rewrite, Site

_MAX_MULTIPLICATIONS = 1 << 33  # a larger matmul fills the device alone
_RESHAPES = ("view", "reshape", "unflatten")
_HARMLESS = (F.linear, "transpose", "permute", "size", operator.getitem, *_RESHAPES)


class SiblingLinears(Rewrite):
    name = "sibling_linears"

    def prepare(self, site: Site) -> Edit | None:
        return Edit(graph_pass=join_linears) if site.global_state.device_type == "cuda" else None


def join_linears(module: fx.GraphModule) -> Counter[str]:
    by_input: dict[tuple[Any, ...], list[fx.Node]] = defaultdict(list)
    stretch = 0  # of code in which nothing can be written to, and no mode can change
    for node in module.graph.nodes:
        stretch += node.target not in _HARMLESS
        if node.target is F.linear and _can_join(node):
            by_input[stretch, node.args[0], tuple(map(dtype_of, node.args))].append(node)
    joined = [siblings for siblings in by_input.values() if len(siblings) > 1]
    for siblings in joined:
        _join(module.graph, siblings)
    module.recompile()
    return Counter({SiblingLinears.name: sum(map(len, joined))})


def _can_join(node: Any) -> bool:
    if len(node.args) != 3 or any(each is not None and each.op != "placeholder" for each in node.args[1:]):
        return False
    output, weight = node.meta["example_value"], node.args[1].meta["example_value"]
    if not (has_static_shape(weight) and weight.requires_grad and output.requires_grad and weight.dim() == 2):
        return False
    multiplications = math.prod(map(_size_when_traced, output.shape)) * weight.shape[1]
    return multiplications <= _MAX_MULTIPLICATIONS and all(_divides_last_dimension(user, output) for user in node.users)


def _divides_last_dimension(user: fx.Node, output: torch.Tensor) -> bool:
    """A joined layer's result is a slice, of which only such a view can still be taken."""
    return user.target in _RESHAPES and statically_known_true(
        sym_eq(tuple(user.meta["example_value"].shape[: output.dim() - 1]), tuple(output.shape[:-1]))
    )


def _size_when_traced(size: Any) -> Any:
    """Without tying the code to it. A size that depends on the data has none."""
    return size if isinstance(size, int) else size.node.hint or math.inf


def _join(graph: fx.Graph, siblings: list[Any]) -> None:
    weights, biases = ([node.args[place] for node in siblings] for place in (1, 2))
    with graph.inserting_before(siblings[0]):
        weight = graph.call_function(torch.cat, (weights,))
        bias = None if biases[0] is None else graph.call_function(torch.cat, (biases,))
        product = graph.call_function(F.linear, (siblings[0].args[0], weight, bias))
        widths = [node.meta["example_value"].shape[-1] for node in siblings]
        parts = graph.call_method("split", (product, widths, -1))
        results = [graph.call_function(operator.getitem, (parts, index)) for index in range(len(siblings))]
    outputs = [node.meta["example_value"] for node in siblings]
    with outputs[0].fake_mode:
        product.meta["example_value"] = torch.cat(outputs, -1)
    for node, result in zip(siblings, results, strict=True):
        result.meta.update(node.meta)
        node.replace_all_uses_with(result)
        graph.erase_node(node)
