"""A large 16-bit GELU between two linear layers, in trained, compiled blocks."""

from collections import Counter
from typing import Any

import torch
from torch import fx
from torch.nn import functional as F

from lightning_fastpath import kernels
from lightning_fastpath.kernels import gelu as _registers_the_ops  # noqa: F401
from lightning_fastpath.rewrites.nodes import example, fuse, has_static_shape, only_user
from lightning_fastpath.rewrites.protocol import Edit, Rewrite, Site

MIN_ELEMENTS = 1 << 22  # Inductor's kernels are done with fewer before ours are launched


class BiasGelu(Rewrite):
    name = "bias_gelu"

    def prepare(self, site: Site) -> Edit | None:
        return Edit(graph_pass=fuse_gelus) if kernels.on_gpu(site.global_state.device_type) else None


def fuse_gelus(module: fx.GraphModule) -> Counter[str]:
    graph, counts = module.graph, Counter[str]()
    for linear in graph.find_nodes(op="call_function", target=F.linear):
        gelu = only_user(linear)
        if gelu is None or gelu.target is not F.gelu or not _gains(linear, gelu):
            continue
        if (bias := linear.args[2]) is not None:
            with graph.inserting_before(linear):
                detached = graph.call_method("detach", (bias,))
            linear.update_arg(2, detached)
        fuse([gelu], torch.ops.fastpath.gelu.default, (linear, bias, gelu.kwargs.get("approximate") == "tanh"))
        counts[BiasGelu.name] += 1
    module.recompile()
    return counts


def _gains(linear: Any, gelu: fx.Node) -> bool:
    y = example(gelu)
    if len(linear.args) != 3 or y is None or not (y.requires_grad and has_static_shape(y)):
        return False
    bias = example(linear.args[2])
    is_per_column = bias is None or bias.shape == y.shape[-1:]
    return y.itemsize == 2 and y.numel() >= MIN_ELEMENTS and is_per_column and _feeds_a_linear_layer(gelu)


def _feeds_a_linear_layer(node: fx.Node) -> bool:
    """Inductor would fuse it with other readers."""
    user = only_user(node)
    if user is not None and user.target is F.dropout and user.args[1:2] == (0,):
        return _feeds_a_linear_layer(user)
    return user is not None and user.target is F.linear
