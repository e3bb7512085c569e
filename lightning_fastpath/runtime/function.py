"""Joins a fast pass to the user's autograd graph.

A fast backward pass runs once, gives first-order gradients, and may be tied to a set of outputs. For anything
else, and if it fails, the bridge takes a detour: it repeats the forward pass in eager and differentiates that.

A backward pass in stages becomes a chain of nodes, so that DDP can send one stage's gradients during the next.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_fastpath._compat.autograd import native_apply
from lightning_fastpath.compile.program import ForwardResult, Gradients, Program
from lightning_fastpath.core.patching import all_lifted, swapped
from lightning_fastpath.core.pytree import Spec, flatten, unflatten
from lightning_fastpath.core.snapshot import Snapshot
from lightning_fastpath.errors import FallbackError, summarize
from lightning_fastpath.guards.guard import Guard


@dataclass
class BackwardState:
    program: Program
    forward: ForwardResult
    input_spec: Spec
    before: Snapshot
    guard: Guard
    on_backward: Callable[[tuple[bool, ...], str | None], None]  # which outputs had gradients; the cause of a detour
    pending: Iterator[Gradients] | None = None  # the later stages of a backward pass

    def result(self, inputs: Sequence[Tensor]) -> Any:
        if not any(self.forward.differentiable):
            return unflatten(self.forward.take_outputs(), self.forward.spec)
        owners = [*inputs, *self.program.trainable]
        first, *later = [[owners[index] for index in stage] for stage in self.forward.stages] or [owners]
        link = None
        for stage in reversed(later):
            link = StageFunction.apply(self, link, *stage)
        return unflatten(_cross(self, inputs, link, *first), self.forward.spec)

    def backward(self, gradients: Gradients, inputs: Callable[[], Sequence[Tensor]]) -> Iterator[Gradients]:
        used = tuple(gradient is not None for gradient in gradients)
        if torch.is_grad_enabled():
            cause = "the step differentiates it twice, as a gradient penalty does"
        elif not self.forward.can_differentiate(gradients):
            cause = "the step runs several backward passes through it, or through other outputs than at first"
        else:
            stages = self.forward.staged_backward(gradients)
            try:
                first = next(stages)
            except Exception as error:
                cause = f"its backward pass failed ({summarize(error)})"
            else:
                self.on_backward(used, None)
                return _after([first], stages)
        self.on_backward(used, cause)
        with swapped(all_lifted(self.program.method.module)):
            return self._in_stages(self._detour(gradients, inputs(), cause))

    def next_stage(self, last: bool) -> Gradients:
        assert self.pending is not None
        gradients = next(self.pending)
        if last:
            self.pending = None  # autograd takes over a gradient only if nobody else holds it
        return gradients

    def _in_stages(self, gradients: Gradients) -> Iterator[Gradients]:
        stages = self.forward.stages or [range(len(gradients))]
        return iter([[gradients[index] for index in stage] for stage in stages])

    def _detour(self, gradients: Gradients, inputs: Sequence[Tensor], cause: str) -> Sequence[Tensor | None]:
        method, create_graph = self.program.method, torch.is_grad_enabled()
        if changed := self.guard.changed():
            raise FallbackError(
                f"{type(method.module).__name__}.{method.name} must be run again because {cause}, but {changed} "
                "has changed since its forward pass. Add this module to `exclude`."
            )
        after = self.before.again()
        self.before.restore()
        try:
            with self.program.global_state.restored():
                # Views, so that a gradient stops here even if an input depends on the same parameters.
                views = [tensor.view_as(tensor) for tensor in (*inputs, *self.program.trainable)]
            swaps = method.parameter_swaps(
                dict(zip(map(id, self.program.trainable), views[len(inputs) :], strict=True))
            )
            with swapped(swaps + method.unsharded_swaps(views, self.input_spec)):
                with self.program.global_state.restored():
                    outputs, _ = flatten(method(views[: len(inputs)], self.input_spec))
                pairs = [pair for pair in zip(outputs, gradients, strict=True) if pair[1] is not None]
                found = torch.autograd.grad(
                    [output for output, _ in pairs],
                    [view for view in views if view.requires_grad],
                    [gradient for _, gradient in pairs],
                    create_graph=create_graph,
                    allow_unused=True,
                )
        finally:
            after.restore()
        remaining = iter(found)
        return [next(remaining) if view.requires_grad else None for view in views]


def _after(first: list[Gradients], rest: Iterator[Gradients]) -> Iterator[Gradients]:
    """Unlike ``chain``, it lets go of what it has handed over."""
    yield first.pop()
    yield from rest


class RegionFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, state: BackwardState, inputs: Sequence[Tensor], link: Tensor | None, *owners: Tensor) -> Any:
        outputs = state.forward.take_outputs()
        ctx.state, ctx.last = state, link is None
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        flags = state.forward.differentiable
        ctx.mark_non_differentiable(*(output for output, flag in zip(outputs, flags, strict=True) if not flag))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        state = ctx.state
        if all(gradient is None for gradient in gradients):
            state.pending = None
            return (None,) * len(ctx.needs_input_grad)
        state.pending = state.backward(gradients, lambda: ctx.saved_tensors)
        return (None, None, None, *state.next_stage(ctx.last))


class StageFunction(torch.autograd.Function):
    """Its output only makes it run after the stage before."""

    @staticmethod
    def forward(ctx: Any, state: BackwardState, link: Tensor | None, *owners: Tensor) -> Tensor:
        ctx.state, ctx.last = state, link is None
        ctx.set_materialize_grads(False)
        return torch.empty(0, device=state.program.trainable[0].device)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor | None, ...]:
        if ctx.state.pending is None:
            return (None,) * len(ctx.needs_input_grad)
        return (None, None, *ctx.state.next_stage(ctx.last))


# Past Function.apply, which only looks each argument over for function transforms. No region runs inside one.
_cross = native_apply(RegionFunction)
