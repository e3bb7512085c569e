"""The autograd nodes that join a runner's forward pass to the user's graph.

One node stands for the whole call. Where several outputs are differentiable, each has a node of its own behind it,
with edges to the outputs that it derives from in eager. A backward pass in stages becomes a chain of nodes, so that
DDP can send one stage's gradients during the next.

A fast backward pass runs once, gives first-order gradients, and goes from the outputs straight to the inputs and
weights. Anything else is recomputed in eager.
"""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_fastpath._compat.autograd import (
    backward_pass_id,
    gradient_hooks,
    in_accumulating_backward,
    keeps_graph,
    native_apply,
)
from lightning_fastpath._compat.fabric import is_fabric_hook
from lightning_fastpath._compat.fsdp import is_fsdp_hook
from lightning_fastpath.analysis.call import CallInputs
from lightning_fastpath.compile.program import ForwardResult, Gradients
from lightning_fastpath.compile.spec import CallSpec
from lightning_fastpath.core.arguments import Arguments
from lightning_fastpath.core.pytree import unflatten
from lightning_fastpath.core.reasons import Code, Reason
from lightning_fastpath.runtime.recompute import SavedCall
from lightning_fastpath.runtime.runners import Ran


def attach(
    ran: Ran, spec: CallSpec, inputs: CallInputs, weights: Sequence[Tensor], save: Callable[[], SavedCall]
) -> Any:
    """What the user's call returns. ``weights`` get the gradients of the program's trainable parameters."""
    result, analysis = ran.result, spec.analysis
    aliases = spec.aliases
    if any(result.differentiable):
        state, owners = BackwardState(result), [*inputs.tensors, *weights]
        for index in result.idle_inputs:
            owners[index] = owners[index].detach()
        first, *later = [[owners[index] for index in stage] for stage in result.stages] or [owners]
        link = None
        for stage in reversed(later):
            link = StageFunction.apply(state, link, *stage)
        own = [index for index, flag in enumerate(result.differentiable) if flag and index not in aliases]
        outputs = list(_apply_region(state, save() if len(own) < 2 else None, link, *first))
        if len(own) > 1:
            _link_outputs(outputs, own, analysis.ancestors, state, save())
    else:
        outputs = result.take_outputs()
    for index, alias in aliases.items():
        outputs[index] = alias.of([*inputs.tensors, *outputs])
    returned = unflatten(outputs, result.structure)
    returned = spec.method.deliver(returned) if spec.method.stores else returned
    return Arguments(*inputs.given[:2]).replay(returned) if spec.method.changes_arguments else returned


class BackwardState:
    """What the nodes of one call share. After a pass that frees the graph, it holds no tensor."""

    def __init__(self, result: ForwardResult) -> None:
        self.result: ForwardResult | None = result
        self._stage_indices = result.stages
        self._stages: Iterator[Gradients] | None = None  # those of a backward pass that is under way
        self._pass = -1
        self._call: SavedCall | None = None  # handed over for that pass
        self._recomputed: list[Gradients] = []  # in that pass, from single outputs

    def join(self, call: SavedCall | None, recomputed: Gradients | None = None) -> None:
        """A pass may end before the call's own node, so what an earlier one has left is dropped."""
        if self._pass != backward_pass_id():
            self._pass, self._call, self._recomputed = backward_pass_id(), None, []
        self._call = call or self._call
        self._recomputed += [recomputed] if recomputed else []

    def start(self, gradients: Gradients) -> None:
        call, parts, result = self._call, self._recomputed, self.result
        self._call, self._recomputed, self._stages = None, [], None
        if not keeps_graph():
            self.result = None
        if any(gradient is not None for gradient in gradients):
            if call is None:
                raise RuntimeError(_FREED)
            cause = Code.OUTPUT_WATCHED() if parts else self._start_fast(call, result, gradients)
            if cause is None:
                return
            parts.append(call.recompute(gradients, cause)[0])
        if parts:
            total = [_sum(each) for each in zip(*parts, strict=True)]
            self._stages = iter(
                [[total[index] for index in stage] for stage in self._stage_indices or [range(len(total))]]
            )

    def next_stage(self, last: bool) -> Gradients | None:
        """None if no output had a gradient."""
        gradients = None if self._stages is None else next(self._stages)
        if last:
            self._stages = None  # autograd takes over a gradient only if nobody else holds it
        return gradients

    def _start_fast(self, call: SavedCall, result: ForwardResult | None, gradients: Gradients) -> Reason | None:
        """Returns why it could not."""
        if torch.is_grad_enabled():
            return Code.DOUBLE_BACKWARD()
        if result is None or not result.can_differentiate(gradients):
            return Code.OTHER_OUTPUTS_USED()
        if changed := call.changed_for_backward():
            return Code.BACKWARD_STATE_CHANGED(changed)
        stages = result.staged_backward(gradients)
        try:
            self._stages = _after([next(stages)], stages)
        except Exception as error:
            return Code.BACKWARD_FAILED.caught(error, call.strict)
        call.on_backward(tuple([gradient is not None for gradient in gradients]), None)
        return None


_FREED = "Trying to backward through the graph a second time. Specify retain_graph=True in the first backward pass."


def _sum(gradients: Gradients) -> Tensor | None:
    present = [gradient for gradient in gradients if gradient is not None]
    return sum(present[1:], present[0]) if present else None


def _after(first: list[Gradients], rest: Iterator[Gradients]) -> Iterator[Gradients]:
    """Unlike ``chain``, it lets go of what it has handed over."""
    yield first.pop()
    yield from rest


def _saved_call(ctx: Any) -> SavedCall | None:
    """It is freed when autograd would free saved tensors, because the user may keep a loss for the whole epoch."""
    call, ctx.call = ctx.call, ctx.call if keeps_graph() else None
    return call


class RegionFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, state: BackwardState, call: SavedCall | None, link: Tensor | None, *owners: Tensor) -> Any:
        assert state.result is not None
        outputs, flags = state.result.take_outputs(), state.result.differentiable
        ctx.state, ctx.call, ctx.last = state, call, link is None
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(output for output, flag in zip(outputs, flags, strict=True) if not flag))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.state.join(_saved_call(ctx))
        ctx.state.start(gradients)
        return _next_stage(ctx, 3)


class StageFunction(torch.autograd.Function):
    """Its output only makes it run after the stage before."""

    @staticmethod
    def forward(ctx: Any, state: BackwardState, link: Tensor | None, *owners: Tensor) -> Tensor:
        ctx.state, ctx.last = state, link is None
        ctx.set_materialize_grads(False)
        return torch.empty(0, device=owners[-1].device if owners else None)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor | None, ...]:
        return _next_stage(ctx, 2)


def _next_stage(ctx: Any, other_arguments: int) -> tuple[Tensor | None, ...]:
    gradients = ctx.state.next_stage(ctx.last)
    return (None,) * len(ctx.needs_input_grad) if gradients is None else (*[None] * other_arguments, *gradients)


class _Ancestor:
    """An output that others derive from. It is not held, and its hooks outlive it."""

    def __init__(self, index: int, output: Tensor) -> None:
        assert output.grad_fn is not None
        with output.register_hook(print), output.grad_fn.register_prehook(print) as handle:  # makes the hooks' tables
            self._node_hooks = handle.hooks_dict_ref()
        self.index, self._output, self._hooks = index, weakref.ref(output), gradient_hooks(output)

    @property
    def is_watched(self) -> bool:
        output = self._output()
        is_hooked = bool(self._node_hooks) or any(map(_reads_gradient, self._hooks.values()))
        return is_hooked or (output is not None and output.retains_grad)


def _reads_gradient(hook: object) -> bool:
    return not (is_fsdp_hook(hook) or is_fabric_hook(hook))


def _link_outputs(
    outputs: list[Tensor], own: list[int], ancestors: Mapping[int, Sequence[int]], state: BackwardState, call: SavedCall
) -> None:
    watchers: dict[int, _Ancestor] = {}
    for index in [*(each for each in ancestors if each in own), *(each for each in own if each not in ancestors)]:
        sources = [each for each in ancestors.get(index, ()) if each in own]
        watchers |= {each: _Ancestor(each, outputs[each]) for each in sources if each not in watchers}
        link = state, call, index, [watchers[each] for each in sources]
        outputs[index] = _apply_output(link, outputs[index], *(outputs[each] for each in sources))


class OutputFunction(torch.autograd.Function):
    """Sends its gradient straight to the call's node, unless someone could tell that it went past the ancestors."""

    @staticmethod
    def forward(
        ctx: Any, link: tuple[BackwardState, SavedCall, int, list[_Ancestor]], output: Tensor, *_: Tensor
    ) -> Tensor:
        ctx.state, ctx.call, ctx.index, ctx.ancestors = link
        ctx.set_materialize_grads(False)
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        call, ancestors = _saved_call(ctx), ctx.ancestors
        if gradient is not None and call is None:
            raise RuntimeError(_FREED)
        is_plain = in_accumulating_backward() and not torch.is_grad_enabled()
        if (
            call is None
            or gradient is None
            or not ancestors
            or (is_plain and not any(each.is_watched for each in ancestors))
        ):
            ctx.state.join(call)
            return None, gradient, *[None] * len(ancestors)
        gradients = [gradient if index == ctx.index else None for index in range(call.outputs)]
        cause = Code.DOUBLE_BACKWARD() if torch.is_grad_enabled() else Code.OUTPUT_WATCHED()
        of_owners, of_ancestors = call.recompute(gradients, cause, [each.index for each in ancestors])
        ctx.state.join(call, of_owners)
        return None, None, *of_ancestors


# No region runs inside a function transform.
_apply_region, _apply_output = native_apply(RegionFunction), native_apply(OutputFunction)
