"""Repeats a call in eager, as it was, and differentiates that."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from lightning_fastpath._compat.profiler import named_range
from lightning_fastpath._compat.tensors import version
from lightning_fastpath.analysis.call import CallInputs
from lightning_fastpath.compile.program import Gradients
from lightning_fastpath.compile.spec import CallSpec
from lightning_fastpath.core import members
from lightning_fastpath.core.log import logger
from lightning_fastpath.core.patching import all_lifted, swapped
from lightning_fastpath.core.pytree import flatten
from lightning_fastpath.core.reasons import Reason
from lightning_fastpath.errors import FallbackError
from lightning_fastpath.runtime.runners import Ran

OnBackward = Callable[[tuple[bool, ...], Reason | None], None]  # which outputs had gradients; why it was recomputed


class SavedCall:
    """What it takes to repeat one call."""

    def __init__(self, ran: Ran, spec: CallSpec, inputs: CallInputs, on_backward: OnBackward) -> None:
        self.on_backward, self.strict, self.outputs = on_backward, spec.options.strict, len(ran.result.differentiable)
        self._program, self._before, self._guard = ran.program, ran.before, ran.guard
        self._inputs, self._structure = inputs.tensors, inputs.structure
        self._versions = [0 if each.is_inference() else version(each) for each in inputs.tensors]
        self._backward_guard = spec.analysis.backward.guard and spec.analysis.backward.guard.as_of_now()

    def changed_for_backward(self) -> str | None:
        """What the user's backward functions would read differently now. Fast code has the forward pass's values."""
        if self._backward_guard is None or self._backward_guard.holds():
            return None
        with swapped(all_lifted(self._program.method.module)):
            return self._backward_guard.changed()

    def recompute(self, gradients: Gradients, cause: Reason, ends: Sequence[int] = ()) -> tuple[Gradients, Gradients]:
        """The gradients of the inputs and trainable parameters, and of the outputs in ``ends``, where they stop."""
        self.on_backward(tuple([gradient is not None for gradient in gradients]), cause)
        program, method, create_graph = self._program, self._program.method, torch.is_grad_enabled()
        logger.debug("%s: a backward pass is recomputed in eager (%s)", type(method.module).__name__, str(cause))
        with named_range("recompute in eager"), swapped(all_lifted(method.module)), ExitStack() as stack:
            if method.static_weights:
                stack.enter_context(method.static_weights.in_force())
            with self._as_it_was(cause), program.global_state.restored():
                owners = [_stand_in(each, create_graph) for each in (*self._inputs, *program.trainable)]
                inputs, weights = owners[: len(self._inputs)], owners[len(self._inputs) :]
                thawed = {id(each): each.detach() for each in members.parameters(method.module) if each.requires_grad}
                substitutes = (
                    {} if method.unsharded else thawed | dict(zip(map(id, program.trainable), weights, strict=True))
                )
                stack.enter_context(swapped(method.parameter_swaps(substitutes)))
                stack.enter_context(swapped(method.unsharded_swaps(inputs, self._structure)))
                outputs, _ = flatten(returned := method(inputs, self._structure))
            stack.enter_context(self._leaving_no_trace())
            stack.enter_context(method.as_left_by(inputs, self._structure, returned))
            stopped: list[Tensor | None] = [None] * len(ends)
            for place, end in enumerate(outputs[index] for index in ends):
                if end.grad_fn is not None:
                    stack.enter_context(end.grad_fn.register_prehook(partial(_stop, stopped, place, end.output_nr)))
            pairs = [
                (out, given)
                for out, given in zip(outputs, gradients, strict=True)
                if given is not None and out.requires_grad
            ]
            return _differentiate(pairs, owners, create_graph), stopped

    @contextmanager
    def _as_it_was(self, cause: Reason) -> Iterator[None]:
        """Python state, buffers and the random state, as the forward pass found them."""
        with self._leaving_no_trace(), self._guard.rewound() as changed:
            versions = [0 if each.is_inference() else version(each) for each in self._inputs]
            if changed := changed or ("an argument" if versions != self._versions else None):
                method = self._program.method
                raise FallbackError(
                    f"{type(method.module).__name__}.{method.name} must be run again because {cause}, but {changed} "
                    "has changed since its forward pass. Add this module to `exclude`."
                ) from cause.error
            self._before.restore()
            yield

    @contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        after = self._before.again()
        try:
            yield
        finally:
            after.restore()


def _stand_in(tensor: Tensor, create_graph: bool) -> Tensor:
    """A gradient stops here, even if an input depends on the same parameters."""
    if create_graph:
        stand_in = tensor.view_as(tensor)
    elif isinstance(tensor, nn.Parameter):
        stand_in = nn.Parameter(tensor.detach(), tensor.requires_grad)
    else:
        stand_in = tensor.detach().requires_grad_(tensor.requires_grad)
    stand_in.__dict__ = vars(tensor)
    return stand_in


def _stop(stopped: list[Tensor | None], place: int, number: int, gradients: Gradients) -> tuple[Tensor | None, ...]:
    stopped[place] = gradients[number]
    return tuple([None if index == number else gradient for index, gradient in enumerate(gradients)])


def _differentiate(pairs: Sequence[tuple[Tensor, Tensor]], owners: Sequence[Tensor], create_graph: bool) -> Gradients:
    if not pairs:
        return [None] * len(owners)
    outputs, gradients = zip(*pairs, strict=True)
    if not create_graph:  # a reentrant checkpoint refuses `grad`
        torch.autograd.backward(outputs, gradients)
        return [owner.grad for owner in owners]
    wanted = [owner for owner in owners if owner.requires_grad]
    found = iter(torch.autograd.grad(outputs, wanted, gradients, create_graph=True, allow_unused=True))
    return [next(found) if owner.requires_grad else None for owner in owners]
