"""In a CUDA graph of Inductor's code, the weight gradients of linear layers and convolutions run on a side stream."""

from collections import Counter

import torch
from torch import fx
from torch.nn import functional as F

from lightning_fastpath.kernels.side_stream import MARK
from lightning_fastpath.rewrites.nodes import example, has_static_shape
from lightning_fastpath.rewrites.protocol import Edit, Option, Rewrite, Site

_OPTION = Option("side_stream", (True, False))
_DEVICES = ("cuda",)
_CONVOLUTIONS = (F.conv1d, F.conv2d, F.conv3d, F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)
_PLACE_OF_WEIGHT: dict[object, int] = {F.linear: 1, torch.addmm: 2, **dict.fromkeys(_CONVOLUTIONS, 1)}


class SideStream(Rewrite):
    name = "side_stream"
    options = (_OPTION,)

    def prepare(self, site: Site) -> Edit | None:
        state = site.global_state
        is_possible = site.graph and site.options.backend in ("auto", "inductor") and state.device_type in _DEVICES
        return Edit(graph_pass=_mark) if is_possible and state.grad_enabled and site.options[_OPTION] else None


def _mark(module: fx.GraphModule) -> Counter[str]:
    """The backward pass does not exist yet, so the backend does the work."""
    layers = sum(map(_trains_a_weight, module.graph.nodes))
    module.meta[MARK] = bool(layers)
    return Counter({SideStream.name: layers})


def _trains_a_weight(node: fx.Node) -> bool:
    place = _PLACE_OF_WEIGHT.get(node.target, len(node.args))
    weight, output = example(node.args[place]) if place < len(node.args) else None, example(node)
    if weight is None or output is None:
        return False
    return weight.requires_grad and output.requires_grad and has_static_shape(output)
