"""The user's call on the user's own parameters, differentiated without touching a gradient or firing a hook."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from lightning_fastpath._compat.autograd import gradient_hooks
from lightning_fastpath.compile.program import Binding, Program
from lightning_fastpath.compile.spec import CallSpec
from lightning_fastpath.core.patching import swapped


class NeedsAliases(Exception):
    """The backward pass adds to ``.grad`` by a pass of its own, as a reentrant checkpoint does. DDP would see it."""


class RealModel(Program):
    def __init__(self, spec: CallSpec, device: torch.device) -> None:
        super().__init__(spec, device, spec.parameters, {})

    def bind(self) -> Binding:
        return Binding(self.trainable, [])

    def differentiate(
        self, outputs: Sequence[Tensor], gradients: Sequence[Tensor], leaves: Sequence[Tensor], retain: bool = False
    ) -> list[Tensor | None]:
        wanted = [leaf for leaf in leaves if leaf.requires_grad]
        if not wanted:
            return [None] * len(leaves)
        with _set_aside(wanted), _without_inner_backward():
            try:
                found = torch.autograd.grad(outputs, wanted, gradients, retain_graph=retain, allow_unused=True)
            except RuntimeError as error:  # torch's reentrant checkpoint refuses `grad`
                raise NeedsAliases from error
            if any(leaf.grad is not None for leaf in wanted):
                raise NeedsAliases
        remaining = iter(found)
        return [next(remaining) if leaf.requires_grad else None for leaf in leaves]


@contextmanager
def _set_aside(leaves: Sequence[Tensor]) -> Iterator[None]:
    """Their gradients and their hooks."""
    gradients = [leaf.grad for leaf in leaves]
    tables = [(table, table.copy()) for table in map(gradient_hooks, leaves) if table]
    try:
        for leaf in leaves:
            leaf.grad = None
        for table, _ in tables:
            table.clear()
        yield
    finally:
        for table, hooks in tables:
            table.update(hooks)
        for leaf, gradient in zip(leaves, gradients, strict=True):
            leaf.grad = gradient


@contextmanager
def _without_inner_backward() -> Iterator[None]:
    backward, thread = torch.autograd.backward, threading.get_ident()

    def refusing(*args: Any, **kwargs: Any) -> None:
        if threading.get_ident() == thread:
            raise NeedsAliases
        backward(*args, **kwargs)

    with swapped([(vars(torch.autograd), "backward", refusing)]):
        yield
