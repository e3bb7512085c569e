"""A language model's head and its cross-entropy, where the block that holds them only returns the logits."""

import operator
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional as F

from lightning_fastpath import kernels
from lightning_fastpath._compat import dynamo
from lightning_fastpath._compat.tensors import storage_id, version
from lightning_fastpath.kernels.head_loss import head_loss
from lightning_fastpath.rewrites.nodes import example, has_static_shape, padded_rows, with_dependents
from lightning_fastpath.rewrites.protocol import UNCOMPILED, Edit, Rewrite, Site

MIN_ELEMENTS, MIN_CLASSES = 1 << 25, 2048  # of the logits. On fewer, its small launches cost more than it saves
_SAME_VALUES = ("float", "contiguous", "view", "reshape", "flatten")
_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv)


class HeadLoss(Rewrite):
    name = "head_loss"

    def prepare(self, site: Site) -> Edit | None:
        return Edit(graph_pass=fuse_head_losses) if kernels.on_gpu(site.global_state.device_type) else None


def fuse_head_losses(module: fx.GraphModule) -> Counter[str]:
    counts: Counter[str] = Counter()
    for loss in module.graph.find_nodes(op="call_function", target=F.cross_entropy):
        source, targets, settings = _arguments(*loss.args, **loss.kwargs)
        chain = _chain_from_head(source)
        if settings and chain and _gains(chain[0], source, targets) and _can_run_last(chain[0], loss):
            _fuse(chain, loss, targets, settings)
            counts[HeadLoss.name] += 1
    module.recompile()
    return counts


def _arguments(
    input: Any,
    target: Any,
    weight: Any = None,
    size_average: Any = None,
    ignore_index: Any = -100,
    reduce: Any = None,
    reduction: Any = "mean",
    label_smoothing: Any = 0.0,
) -> tuple[Any, Any, tuple[int, bool] | None]:
    """With no settings, unless it is a plain mean or sum."""
    is_plain = weight is size_average is reduce is None and label_smoothing == 0 and reduction in ("mean", "sum")
    return input, target, (ignore_index, reduction == "mean") if is_plain and isinstance(ignore_index, int) else None


def _chain_from_head(node: fx.Node) -> list[Any]:
    """The linear layer, and the nodes up to this one, which nothing else reads. Otherwise empty."""
    if node.target is F.linear:
        return [node] if sum(user.op != "output" for user in node.users) == 1 and len(node.args) == 3 else []
    source: Any = node.args[0] if node.target in _SAME_VALUES and len(node.users) == 1 else None
    earlier = source and _chain_from_head(source)
    return [*earlier, node] if earlier else []


def _gains(head: Any, source: fx.Node, targets: fx.Node) -> bool:
    logits, rows, classes = example(head), example(source), example(targets)
    if logits is None or rows is None or classes is None or not has_static_shape(logits) or logits.dim() < 2:
        return False
    is_by_row = rows.shape[1:] == logits.shape[-1:] and classes.shape == rows.shape[:1] and classes.dtype == torch.long
    is_large = logits.numel() >= MIN_ELEMENTS and logits.shape[-1] >= MIN_CLASSES
    return is_by_row and is_large and logits.requires_grad and logits.itemsize == 2


def _can_run_last(head: fx.Node, loss: fx.Node) -> bool:
    """After the compiled code, with what reads the loss. Autocast, the grad mode and writes must not matter there."""
    later = [node for node in head.graph.nodes if head < node and node.op != "output"]
    moved = set(with_dependents(head.graph, lambda node: node is loss))
    arithmetic = moved - {loss}
    # A version does not tell when the write was, and a traced slice starts with one.
    written = {storage_id(each) for each in _operands(node for node in later if node not in moved) if version(each)}
    return (
        all(node.target in _ARITHMETIC for node in arithmetic)
        and not any(node.target is dynamo.SET_GRAD_ENABLED for node in later)
        and written.isdisjoint(map(storage_id, _operands([head, *arithmetic])))
    )


def _operands(nodes: Iterable[fx.Node]) -> list[Tensor]:
    return [value for node in nodes for value in map(example, node.all_input_nodes) if value is not None]


def _fuse(chain: list[Any], loss: fx.Node, targets: fx.Node, settings: tuple[int, bool]) -> None:
    """It is not compiled, since compiled code would be given a gradient of zeros for logits that nobody reads."""
    head, graph = chain[0], loss.graph
    logits = head.meta["example_value"]
    with graph.inserting_before(head):
        x, weight, bias = (each and graph.call_method("to", (each, logits.dtype)) for each in head.args)
        operands = x, *padded_rows(weight, bias, logits.shape[-1])
    with graph.inserting_before(loss):
        fused = graph.call_function(head_loss, (*operands, targets, logits.shape[-1], *settings))
        fused.meta[UNCOMPILED] = True
        returned, total = (graph.call_function(operator.getitem, (fused, index)) for index in range(2))
        loss.replace_all_uses_with(graph.call_method("to", (total, loss.meta["example_value"].dtype)))
    for node in (loss, *chain[:0:-1]):
        graph.erase_node(node)
    head.replace_all_uses_with(returned)
    graph.erase_node(head)
