"""What the step's own backward pass through an analysed call shows."""

import inspect
import weakref
from collections.abc import Callable, Collection, Sequence
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from lightning_fastpath._compat.autograd import NODE_ENTRIES, function_of, gradient_hooks
from lightning_fastpath._compat.fsdp import is_fsdp_hook
from lightning_fastpath.analysis.effects import OpEffects, WriteProbe
from lightning_fastpath.analysis.listener import CodeListener
from lightning_fastpath.core.patching import all_lifted, swapped
from lightning_fastpath.core.reasons import Code, Reason
from lightning_fastpath.guards.builder import GuardBuilder
from lightning_fastpath.guards.guard import Guard
from lightning_fastpath.guards.libraries import is_library


class BackwardAnalysis:
    """It is complete only once the step has differentiated the call."""

    def __init__(self) -> None:
        self.obstacle: Reason | None = None
        self.guard: Guard | None = None  # over what the user's own backward functions read, if there are any
        self.unfollowed: str | None = None

    def observe_outputs(self, outputs: Sequence[Tensor], with_descendants: Collection[int]) -> None:
        """Note if the step does more with them than one plain backward pass. ``with_descendants`` are their ids."""
        for output in outputs:
            self._observe_output(output, id(output) in with_descendants)

    def observe_functions(
        self, nodes: Collection[Any], module: nn.Module, forward: GuardBuilder, state: set[int]
    ) -> None:
        """A graph replays their Python no more than the forward's. ``state`` has the storages that are put back."""
        custom = [node for node in nodes if isinstance(node, BackwardCFunction) and _is_users(function_of(node))]
        if not custom:
            return
        guards = GuardBuilder(())
        self.guard = guards.guard
        for node in custom:
            guards.add_root(function := function_of(node), function.__name__)
            if isinstance(backward := inspect.unwrap(function.backward), FunctionType):  # in case it does not run
                guards.add_code(backward.__code__, backward.__globals__)
            for name, value in vars(node).items():
                if forward.has_visited(value):  # all else that a context holds is the call's own
                    guards.add_root(value, name)
        run = partial(self._run, guards, module, forward.storages - state, state)
        for node in custom:
            vars(node).update({name: partial(run, weakref.ref(node), name) for name in NODE_ENTRIES})

    def _run(
        self,
        guards: GuardBuilder,
        module: nn.Module,
        lasting: set[int],
        state: set[int],
        node: Callable[[], Any],
        entry: str,
        *gradients: Any,
    ) -> Any:
        effects, writes = OpEffects(), WriteProbe()
        listener = CodeListener(guards, effects, follows_modules=False)
        with swapped(all_lifted(module)):
            guards.guard.refresh()
            guards.untouched.refresh()
            with writes, listener.listening():
                result = getattr(type(node()), entry)(node(), *gradients)
            changed = guards.guard.changed() or guards.untouched.changed()
        effect = effects.obstacle or listener.obstacle or guards.obstacle
        effect = effect or (Code.CHANGES_STATE(changed) if changed else None)
        if writes.storages & (lasting | guards.storages - state):
            effect = Code.WRITES_TENSOR()
        if effect:
            self.obstacle = Code.BACKWARD_SIDE_EFFECT(effect)
        self.unfollowed = guards.unfollowed
        return result

    def _observe_output(self, output: Tensor, has_descendants: bool) -> None:
        passes = 0

        def on_gradient(_: Tensor) -> None:
            nonlocal passes
            passes += 1
            if torch.is_grad_enabled():
                self.obstacle = Code.DOUBLE_BACKWARD()
            elif passes > 1:
                self.obstacle = Code.REPEATED_BACKWARD()
            elif has_descendants and sum(not is_fsdp_hook(hook) for hook in hooks.values()) > 1:
                self.obstacle = Code.OUTPUT_HOOK()

        output.register_hook(on_gradient)
        hooks = gradient_hooks(output)


def _is_users(function: type) -> bool:
    """A custom operator's class is torch's, but it calls the backward function that was registered."""
    return not is_library(function.__module__) or function.__name__.startswith("GeneratedBackwardFor")
