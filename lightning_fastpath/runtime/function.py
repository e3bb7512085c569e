"""The autograd node that joins a runner's forward pass to the user's graph.

A fast backward pass runs once, gives first-order gradients, and may be tied to a set of outputs. For anything
else, and if it fails, the node recomputes the forward pass in eager and differentiates that.

A backward pass in stages becomes a chain of nodes, so that DDP can send one stage's gradients during the next.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_fastpath._compat.autograd import native_apply
from lightning_fastpath._compat.profiler import named_range
from lightning_fastpath.analysis.call import CallInputs
from lightning_fastpath.compile.program import Gradients
from lightning_fastpath.core.log import logger
from lightning_fastpath.core.patching import all_lifted, swapped
from lightning_fastpath.core.pytree import Structure, flatten, unflatten
from lightning_fastpath.core.reasons import Code, Reason
from lightning_fastpath.errors import FallbackError
from lightning_fastpath.guards.guard import Guard
from lightning_fastpath.runtime.runners import Ran

OnBackward = Callable[[tuple[bool, ...], Reason | None], None]  # which outputs had gradients; why it was recomputed


def attach(ran: Ran, inputs: CallInputs, guard: Guard, strict: bool, on_backward: OnBackward) -> Any:
    """What the user's call returns."""
    result = ran.result
    if not any(result.differentiable):
        return unflatten(result.take_outputs(), result.structure)
    state = BackwardState(ran, inputs.structure, guard, strict, on_backward)
    owners = [*inputs.tensors, *ran.program.trainable]
    first, *later = [[owners[index] for index in stage] for stage in result.stages] or [owners]
    link = None
    for stage in reversed(later):
        link = StageFunction.apply(state, link, *stage)
    return unflatten(_apply_region(state, inputs.tensors, link, *first), result.structure)


class BackwardState:
    """What the nodes of one call share."""

    def __init__(self, ran: Ran, structure: Structure, guard: Guard, strict: bool, on_backward: OnBackward) -> None:
        self.program, self.result, self._before = ran.program, ran.result, ran.before
        self._structure, self._guard, self._strict, self._on_backward = structure, guard, strict, on_backward
        self._stages: Iterator[Gradients] | None = None  # those of a backward pass that is under way

    def start(self, gradients: Gradients, inputs: Callable[[], Sequence[Tensor]]) -> None:
        used = tuple([gradient is not None for gradient in gradients])
        self._stages = None
        if not any(used):
            return
        if torch.is_grad_enabled():
            cause = Code.DOUBLE_BACKWARD()
        elif not self.result.can_differentiate(gradients):
            cause = Code.OTHER_OUTPUTS_USED()
        else:
            stages = self.result.staged_backward(gradients)
            try:
                self._stages = _after([next(stages)], stages)
            except Exception as error:
                cause = Code.BACKWARD_FAILED.caught(error, self._strict)
            else:
                self._on_backward(used, None)
                return
        self._on_backward(used, cause)
        module = self.program.method.module
        logger.debug("%s: a backward pass is recomputed in eager (%s)", type(module).__name__, str(cause))
        with named_range("recompute in eager"), swapped(all_lifted(module)):
            found = self._recompute(gradients, inputs(), cause)
        self._stages = iter([[found[index] for index in stage] for stage in self.result.stages or [range(len(found))]])

    def next_stage(self, last: bool) -> Gradients | None:
        """None if no output had a gradient."""
        gradients = None if self._stages is None else next(self._stages)
        if last:
            self._stages = None  # autograd takes over a gradient only if nobody else holds it
        return gradients

    def _recompute(self, gradients: Gradients, inputs: Sequence[Tensor], cause: Reason) -> Gradients:
        program, method, create_graph = self.program, self.program.method, torch.is_grad_enabled()
        if changed := self._guard.changed():
            raise FallbackError(
                f"{type(method.module).__name__}.{method.name} must be run again because {cause}, but {changed} "
                "has changed since its forward pass. Add this module to `exclude`."
            ) from cause.error
        after = self._before.again()
        self._before.restore()
        try:
            with program.global_state.restored():
                # Views, so that a gradient stops here even if an input depends on the same parameters.
                views = [tensor.view_as(tensor) for tensor in (*inputs, *program.trainable)]
            swaps = method.parameter_swaps(dict(zip(map(id, program.trainable), views[len(inputs) :], strict=True)))
            with swapped(swaps + method.unsharded_swaps(views, self._structure)):
                with program.global_state.restored():
                    outputs, _ = flatten(method(views[: len(inputs)], self._structure))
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
        outputs = state.result.take_outputs()
        ctx.state, ctx.last = state, link is None
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        flags = state.result.differentiable
        ctx.mark_non_differentiable(*(output for output, flag in zip(outputs, flags, strict=True) if not flag))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.state.start(gradients, lambda: ctx.saved_tensors)
        return _next_stage(ctx, 3)


class StageFunction(torch.autograd.Function):
    """Its output only makes it run after the stage before."""

    @staticmethod
    def forward(ctx: Any, state: BackwardState, link: Tensor | None, *owners: Tensor) -> Tensor:
        ctx.state, ctx.last = state, link is None
        ctx.set_materialize_grads(False)
        return torch.empty(0, device=state.program.trainable[0].device)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor | None, ...]:
        return _next_stage(ctx, 2)


def _next_stage(ctx: Any, other_arguments: int) -> tuple[Tensor | None, ...]:
    gradients = ctx.state.next_stage(ctx.last)
    return (None,) * len(ctx.needs_input_grad) if gradients is None else (*[None] * other_arguments, *gradients)


_apply_region = native_apply(RegionFunction)  # no region runs inside a function transform
