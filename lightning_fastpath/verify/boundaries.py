"""What passes from block to block in a run, and putting eager's values there instead.

A deep net can amplify rounding error until it is as large as the gradients. A block that is given eager's own inputs
and output gradients adds only its own.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from lightning_fastpath._compat.dispatch import tree_map_only
from lightning_fastpath._compat.modules import around_call
from lightning_fastpath._compat.tensors import is_dense
from lightning_fastpath.core.observer import tensors_in
from lightning_fastpath.core.patching import swapped
from lightning_fastpath.core.pytree import is_ordinary
from lightning_fastpath.verify.rounding import Nudge
from lightning_fastpath.verify.sketches import Sketch, sketch

_MAX_KEPT_BYTES = 8 << 30  # on the host. Errors pass on through a boundary that is not kept
_MAX_TENSOR_BYTES = 1 << 30


class Watching:
    """Sketches what each block returns, and changes nothing."""

    def __init__(self, blocks: Mapping[nn.Module, str]) -> None:
        """``blocks`` come with their paths."""
        self.outputs: dict[str, Sketch | None] = {}
        self.gradients: dict[str, Sketch | None] = {}
        self.calls: Counter[nn.Module] = Counter()
        self._blocks = blocks

    @contextmanager
    def in_force(self) -> Iterator[None]:
        with swapped([around_call(block, partial(self._call, block)) for block in self._blocks]):
            yield

    def _call(self, block: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = call(*args, **kwargs)
        if torch.compiler.is_compiling():
            return result
        self.calls[block] += 1
        which = f" in call {self.calls[block]}" if self.calls[block] > 1 else ""
        return self._returned(result, (f"output {index} of {self._blocks[block]}{which}" for index in count()))

    def _returned(self, result: Any, names: Iterator[str]) -> Any:
        for tensor, name in zip(tensors_in(result), names, strict=False):
            self._note(tensor, name)
        return result

    def _note(self, tensor: Tensor, name: str) -> None:
        # Whole numbers, such as a router's choices, have no size by which to tell rounding from a fault.
        if is_ordinary(tensor) and tensor.is_floating_point():
            self.outputs[name] = sketch(tensor)


@dataclass
class Recording:
    """The values of one eager run, by name."""

    values: dict[str, Tensor] = field(default_factory=dict)
    is_complete: bool = False
    _bytes: int = 0

    def keep(self, name: str, tensor: Tensor) -> None:
        if tensor.nbytes <= min(_MAX_TENSOR_BYTES, _MAX_KEPT_BYTES - self._bytes):
            self.values[name] = tensor.detach().to("cpu", copy=True)
            self._bytes += tensor.nbytes


class Forcing(Watching):
    """Passes on the recorded value of each output and of its gradient. The first run makes the recording."""

    def __init__(self, blocks: Mapping[nn.Module, str], recording: Recording, nudge: Nudge) -> None:
        super().__init__(blocks)
        self._recording, self._nudge, self._indices = recording, nudge, count(1 << 19)

    def _returned(self, result: Any, names: Iterator[str]) -> Any:
        return tree_map_only(Tensor, lambda tensor: self._forced(tensor, next(names)), result)

    def _forced(self, tensor: Tensor, name: str) -> Tensor:
        self._note(tensor, name)
        # A copy of anything else would have other strides, and so meet other compiled code.
        return _Replaced.apply(tensor, name, self) if is_ordinary(tensor) and is_dense(tensor) else tensor

    def replacement(self, tensor: Tensor, name: str) -> Tensor:
        if not self._recording.is_complete:
            self._recording.keep(name, tensor)
        recorded = self._recording.values.get(name)
        fits = self._recording.is_complete and recorded is not None and recorded.shape == tensor.shape
        copy = torch.empty_like(tensor).copy_(recorded if fits and recorded is not None else tensor)
        return self._nudge.copy_of(copy, next(self._indices)) if self._nudge.step and copy.is_floating_point() else copy


class _Replaced(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, name: str, forcing: Forcing) -> Tensor:
        ctx.name, ctx.forcing = f"the gradient of {name}", forcing
        ctx.set_materialize_grads(False)
        return forcing.replacement(tensor, name)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None, None]:
        if gradient is None or not is_ordinary(gradient):
            return gradient, None, None
        ctx.forcing.gradients[ctx.name] = sketch(gradient)
        return ctx.forcing.replacement(gradient, ctx.name), None, None
