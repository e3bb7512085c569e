"""A large 16-bit GELU between two linear layers, in trained, compiled blocks."""

import math
from collections import Counter
from operator import add, mul
from typing import Any

import torch
from torch import fx
from torch.nn import functional as F

from lightning_fastpath import kernels
from lightning_fastpath.kernels import gelu as _registers_the_ops  # noqa: F401
from lightning_fastpath.rewrites.nodes import dtype_of, example, fuse, has_static_shape, only_user
from lightning_fastpath.rewrites.protocol import Edit, Rewrite, Site

MIN_ELEMENTS = 1 << 22  # Inductor's kernels are done with fewer before ours are launched
_BIAS_PLACES: dict[Any, int] = {F.linear: 2, torch.addmm: 0}


def _formula(function: Any, *operands: Any) -> tuple[Any, frozenset[Any]]:
    """Sums and products are equal in either order."""
    return function, frozenset(repr(each) if isinstance(each, float) else each for each in operands)


_CUBIC = _formula(add, "x", _formula(mul, 0.044715, _formula(torch.pow, "x", 3.0)))
_TANH = _formula(torch.tanh, _formula(mul, math.sqrt(2 / math.pi), _CUBIC))
_WRITTEN_OUT = _formula(mul, _formula(mul, 0.5, "x"), _formula(add, 1.0, _TANH))  # as in its paper
_WRITTEN_OUT_NODES = 8


class BiasGelu(Rewrite):
    name = "bias_gelu"

    def prepare(self, site: Site) -> Edit | None:
        return Edit(graph_pass=fuse_gelus) if kernels.on_gpu(site.global_state.device_type) else None


def fuse_gelus(module: fx.GraphModule) -> Counter[str]:
    graph, counts = module.graph, Counter[str]()
    for layer in [node for node in graph.nodes if _is_linear(node)]:
        x = view if (view := only_user(layer)) and view.target == "view" else layer
        chain, place = _gelu_of(x), _BIAS_PLACES[layer.target]
        if not chain or not _gains(layer, x, layer.args[place], chain[-1]):
            continue
        if (bias := layer.args[place]) is not None:
            with graph.inserting_before(layer):
                detached = graph.call_method("detach", (bias,))
            layer.update_arg(place, detached)
        is_tanh = len(chain) > 1 or chain[0].kwargs.get("approximate") == "tanh"
        fuse(chain, torch.ops.fastpath.gelu.default, (x, bias, is_tanh))
        counts[BiasGelu.name] += 1
    module.recompile()
    return counts


def _is_linear(node: fx.Node) -> bool:
    return node.target in _BIAS_PLACES and len(node.args) == 3 and not node.kwargs


def _gelu_of(x: fx.Node) -> list[fx.Node]:
    """Its nodes, if it is all that reads ``x``. Otherwise empty."""
    if (user := only_user(x)) and user.target is F.gelu:
        return [user]
    formulas: dict[Any, Any] = {x: "x"}
    node = x
    for _ in range(_WRITTEN_OUT_NODES):
        node = node.next
        operands = (formulas.get(each) if isinstance(each, fx.Node) else repr(each) for each in node.args)
        formulas[node] = node.target, frozenset(operands)
        if node.kwargs or (node.target is torch.pow and node.args[0] is not x):
            return []
    is_private = all(user in formulas for each in formulas if each is not node for user in each.users)
    return list(formulas)[1:] if is_private and formulas[node] == _WRITTEN_OUT else []


def _gains(layer: fx.Node, x: fx.Node, bias: Any, gelu: fx.Node) -> bool:
    product, y, added = example(layer), example(x), example(bias)
    if product is None or y is None or not (y.requires_grad and has_static_shape(y)):
        return False
    is_per_column = product.shape[-1:] == y.shape[-1:] and (added is None or added.shape == y.shape[-1:])
    return y.itemsize == 2 and y.numel() >= MIN_ELEMENTS and is_per_column and _feeds_a_linear_layer(gelu, y.dtype)


def _feeds_a_linear_layer(node: fx.Node, dtype: torch.dtype) -> bool:
    """Inductor would fuse it with other readers."""
    if len(node.users) != 1:
        return False
    (user,) = node.users
    if user.target == "view" or (user.target is F.dropout and user.args[1:2] == (0,)):
        return _feeds_a_linear_layer(user, dtype)
    return user.target in _BIAS_PLACES and dtype_of(user) == dtype
