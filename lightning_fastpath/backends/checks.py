"""Operators that raise on bad values in eager. A compiler drops the check, and the step would go on with NaN."""

import torch
from torch import Tensor, fx
from torch.nn import functional as F

from lightning_fastpath.core.shapes import example

_SOLVERS = (
    "cholesky",
    "cholesky_inverse",
    "inv",
    "inverse",
    "solve",
    "lu_factor",
    "ldl_factor",
    "matrix_power",
    "tensorinv",
    "tensorsolve",
)
_EVERYWHERE = {getattr(home, name, None) for home in (torch, torch.linalg) for name in _SOLVERS} - {None}
_EVERYWHERE |= {name for name in _SOLVERS if hasattr(Tensor, name)}  # a method's node has its name for a target
# On a GPU eager's own check of these ends the process, so no step can count on it.
_ON_THE_HOST = {F.binary_cross_entropy, F.one_hot, torch.bernoulli, "bernoulli", torch.normal}


def checking_operators(module: fx.GraphModule) -> set[str]:
    graphs = (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))
    calls = (node for graph in graphs for node in graph.nodes if node.op in ("call_function", "call_method"))
    return {getattr(node.target, "__name__", str(node.target)) for node in calls if _checks(node)}


def _checks(node: fx.Node) -> bool:
    is_on_host = (value := example(node)) is not None and value.is_cpu
    return node.target in _EVERYWHERE or (is_on_host and node.target in _ON_THE_HOST)
