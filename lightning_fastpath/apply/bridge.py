"""Joins a fast pass to the user's autograd graph.

A fast backward pass runs once, gives first-order gradients, and may be tied to a set of outputs. For anything
else, and if it fails, the bridge takes a detour: it repeats the forward pass in eager and differentiates that.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_fastpath.apply.program import Flight, Gradients, Program
from lightning_fastpath.apply.snapshot import Snapshot
from lightning_fastpath.errors import FallbackError, summarize
from lightning_fastpath.observe.guard import Guard
from lightning_fastpath.observe.intercept import all_lifted, swapped
from lightning_fastpath.observe.tree import Spec, flatten, unflatten


@dataclass
class Crossing:
    program: Program
    flight: Flight
    input_spec: Spec
    before: Snapshot
    guard: Guard
    on_backward: Callable[[tuple[bool, ...], str | None], None]  # which outputs had gradients; the cause of a detour

    def result(self, inputs: Sequence[Tensor]) -> Any:
        if any(self.flight.differentiable):
            outputs = _cross(self, len(inputs), *inputs, *self.program.trainable)
        else:
            outputs = self.flight.take_outputs()
        return unflatten(outputs, self.flight.spec)

    def backward(self, gradients: Gradients, inputs: Callable[[], Sequence[Tensor]]) -> Sequence[Tensor | None]:
        used = tuple(gradient is not None for gradient in gradients)
        if torch.is_grad_enabled():
            cause = "the step differentiates it twice, as a gradient penalty does"
        elif not self.flight.can_differentiate(gradients):
            cause = "the step runs several backward passes through it, or through other outputs than at first"
        else:
            try:
                result = self.flight.backward(gradients)
            except Exception as error:
                cause = f"its backward pass failed ({summarize(error)})"
            else:
                self.on_backward(used, None)
                return result
        self.on_backward(used, cause)
        with swapped(all_lifted(self.program.method.module)):
            return self._detour(gradients, inputs(), cause)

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
            with self.program.ambient.restored():
                # Views, so that a gradient stops here even if an input depends on the same parameters.
                views = [tensor.view_as(tensor) for tensor in (*inputs, *self.program.trainable)]
            swaps = method.parameter_swaps(
                dict(zip(map(id, self.program.trainable), views[len(inputs) :], strict=True))
            )
            with swapped(swaps):
                with self.program.ambient.restored():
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


class _Bridge(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, crossing: Crossing, input_count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs = crossing.flight.take_outputs()
        ctx.crossing = crossing
        ctx.save_for_backward(*tensors[:input_count])
        ctx.set_materialize_grads(False)
        flags = crossing.flight.differentiable
        ctx.mark_non_differentiable(*(output for output, flag in zip(outputs, flags, strict=True) if not flag))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        if all(gradient is None for gradient in gradients):
            return (None,) * len(ctx.needs_input_grad)
        return (None, None, *ctx.crossing.backward(gradients, lambda: ctx.saved_tensors))


# Past Function.apply, which only looks each argument over for function transforms. No region runs inside one.
_cross = super(torch.autograd.Function, _Bridge).apply  # type: ignore[misc]
