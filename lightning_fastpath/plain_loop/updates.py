"""Finds the optimizers of a module, and hears of their updates."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from lightning_fastpath.core import members

_PATIENCE = 1024  # calls without a new optimizer, after which the weights that are left are taken to have none


class Updates:
    """Nothing tells of a new optimizer but its ``step``. So all are heard, until each trainable weight has one."""

    def __init__(self, module: nn.Module, on_update: Callable[[Optimizer], None]) -> None:
        """``on_update`` is a method. Optimizers that outlive its object do not keep it alive."""
        self._newest: Optimizer | None = None  # found, and not yet listened to by itself
        self._met: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._unclaimed = {id(each) for each in members.parameters(module) if each.requires_grad}
        self._on_update, self._calls = weakref.WeakMethod(on_update), 0
        self._search = self._listening(register_optimizer_step_post_hook, self._meet)
        self._marker: weakref.finalize[Any, Any] | None = None

    def note_call(self) -> None:
        """Hooks are changed here, since an optimizer may be going through them when it calls one."""
        if self._search.alive:
            self._calls += 1
            if self._newest:
                self._marker, self._newest = self._listening(self._newest.register_step_post_hook, self._tell), None
            if not self._unclaimed or self._calls > _PATIENCE:
                self._search()

    def close(self) -> None:
        for end in filter(None, (self._search, self._marker)):
            end()

    def _meet(self, optimizer: Optimizer) -> None:
        if optimizer in self._met:
            return
        self._met.add(optimizer)
        held = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
        if not held.isdisjoint(self._unclaimed):
            self._unclaimed -= held
            self._newest, self._calls = optimizer, 0
            if self._marker:  # a step ends with the last of them
                self._marker()
            self._tell(optimizer)

    def _tell(self, optimizer: Optimizer) -> None:
        if on_update := self._on_update():
            on_update(optimizer)

    def _listening(
        self, register: Callable[[Any], RemovableHandle], method: Callable[[Optimizer], None]
    ) -> "weakref.finalize[Any, Any]":
        """Until the result is called, or this object is gone."""
        reference = weakref.WeakMethod(method)

        def hook(optimizer: Optimizer, *_: Any) -> None:
            if not torch.compiler.is_compiling() and (listener := reference()):
                listener(optimizer)

        return weakref.finalize(self, register(hook).remove)
