"""DDP's options that depend on how a backward pass reaches each parameter.

A region's node reaches each of its parameters once, at its end, with a gradient or without. Eager reaches only those
that were used, and reaches one anew in the backward pass of each reentrant checkpoint. Most of DDP cannot tell.
"""

import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from lightning_fastpath._compat.distributed import active_ddp, starts_delayed_all_reduce
from lightning_fastpath.core import members
from lightning_fastpath.core.reasons import Code, Reason


def why_eager_under_ddp() -> Reason | None:
    """For an option that no region can serve."""
    ddp = active_ddp()
    if ddp is None:
        return None
    if ddp.find_unused_parameters and getattr(ddp, "skip_all_reduce_unused_params", False):
        return Code.DDP_SKIPS_UNUSED()
    return None


def early_all_reduce(module: nn.Module) -> Reason | None:
    """Its hook would run before the region has handed over the gradients that it sends."""
    return Code.DDP_DELAYS() if any(map(starts_delayed_all_reduce, members.parameters(module))) else None


@dataclass(frozen=True)
class _Visits:
    """What eager's backward pass does, by the ids of parameters and modules."""

    detached: frozenset[int] = frozenset()  # parameters that only a checkpoint's own pass reaches, or none
    repeating: frozenset[int] = frozenset()  # modules with a parameter that is reached several times


class StaticGraph:
    """Under ``static_graph=True``, DDP sends a gradient after as many visits as its first step made to the parameter.

    So regions wait for one eager backward pass, in which those visits are counted, and then make the same ones.
    """

    def __init__(self) -> None:
        self._counter: _VisitCounter | None = None
        self._visits: _Visits | None = None

    def must_wait(self) -> bool:
        """Ask before each call. It starts and ends the count."""
        ddp = active_ddp()
        if self._visits or ddp is None or not ddp.static_graph:
            return False
        if self._counter is None:
            self._counter = _VisitCounter(ddp.module)
            self._counter.start()
        elif self._counter.has_counted:
            self._visits = self._counter.result()
            self.close()
        return self._visits is None

    def obstacle(self, module: nn.Module) -> Reason | None:
        return Code.DDP_COUNTS_VISITS() if self._visits and id(module) in self._visits.repeating else None

    def owners(self, parameters: Sequence[Tensor]) -> Sequence[Tensor]:
        """What a region's node takes in place of its parameters."""
        detached = self._visits.detached if self._visits else None
        if not detached or not (hidden := [each for each in parameters if id(each) in detached]):
            return parameters
        stand_ins = iter(_OwnPass.apply(hidden[0].new_empty(0).requires_grad_(), hidden))
        return [next(stand_ins) if id(each) in detached else each for each in parameters]

    def close(self) -> None:
        if self._counter:
            self._counter.stop()
        self._counter = None


class _VisitCounter:
    def __init__(self, root: nn.Module) -> None:
        self._root, self._counts = root, Counter[int]()
        self._detached: set[int] = set()
        self._hooks: list[tuple[Any, Any]] = []  # each with its node, which lives only while it is held

    @property
    def has_counted(self) -> bool:
        return bool(self._counts)

    def start(self) -> None:
        for parameter in members.parameters(self._root):
            if parameter.requires_grad:
                node = get_gradient_edge(parameter).node
                self._hooks.append((node.register_hook(partial(self._count, id(parameter))), node))
                self._detached.add(id(parameter))

    def stop(self) -> None:
        while self._hooks:
            self._hooks.pop()[0].remove()

    def result(self) -> _Visits:
        repeated = {key for key, count in self._counts.items() if count > 1}
        modules = [each for each in self._root.modules() if not repeated.isdisjoint(map(id, members.parameters(each)))]
        return _Visits(frozenset(self._detached), frozenset(map(id, modules)))

    def _count(self, key: int, *_: Any) -> None:
        self._counts[key] += 1
        if not _is_inside_a_node():
            self._detached.discard(key)


def _is_inside_a_node() -> bool:
    """Whether the ``backward`` of an autograd function has started the pass that is running."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_globals is not vars(torch.autograd.function):
        frame = frame.f_back
    return frame is not None


class _OwnPass(torch.autograd.Function):
    """Hides parameters from the graph, and visits those that get a gradient in a pass of its own."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, parameters: list[Tensor]) -> tuple[Tensor, ...]:
        ctx.parameters = parameters
        ctx.set_materialize_grads(False)
        return tuple([parameter.detach() for parameter in parameters])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, None]:
        if pairs := [pair for pair in zip(ctx.parameters, gradients, strict=True) if pair[1] is not None]:
            torch.autograd.backward(*zip(*pairs, strict=True))
        return None, None
