"""Autocast's casts that tracing loses."""

from typing import Any

import torch
from torch import fx
from torch.nn import functional as F

from lightning_fastpath._compat import dynamo
from lightning_fastpath.core.shapes import example


def widen_interpolation(module: fx.GraphModule, device_type: str = "cuda") -> None:
    """CUDA's autocast interpolates in fp32. Tracing decomposes the operator before autocast sees it."""
    graph, enabled = module.graph, [torch.is_autocast_enabled(device_type)]
    for node in list(graph.nodes):
        if node.target is dynamo.ENTER_AUTOCAST:
            enabled.append(node.args[2] if node.args[0] == device_type else enabled[-1])
        elif node.target is dynamo.EXIT_AUTOCAST:
            enabled.pop()
        elif node.target is F.interpolate and enabled[-1] and (source := _narrow_input(node, device_type)):
            with graph.inserting_before(node):
                wide = graph.call_method("float", (source,))
            node.replace_input_with(source, wide)
            for each, value in ((wide, source.meta["example_value"]), (node, node.meta["example_value"])):
                with value.fake_mode, torch.set_grad_enabled(value.requires_grad):
                    each.meta["example_value"] = value.float()
            module.recompile()


def _narrow_input(node: fx.Node, device_type: str) -> fx.Node | None:
    given: dict[str, Any] = dict(zip(("input", "size", "scale_factor", "mode"), node.args, strict=False), **node.kwargs)
    x = example(given["input"])
    is_narrow = x is not None and x.device.type == device_type and x.dtype in (torch.float16, torch.bfloat16)
    return given["input"] if is_narrow and given.get("mode") != "area" else None
