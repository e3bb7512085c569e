"""A method of a module, called with flattened arguments."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MethodType
from typing import Any

from torch import Tensor, nn

from lightning_fastpath._compat.fsdp import Slot
from lightning_fastpath._compat.modules import parameter_table
from lightning_fastpath.core.patching import Swap
from lightning_fastpath.core.pytree import Structure, unflatten


@dataclass(frozen=True)
class Method:
    """A module's method. Its calls are flattened from (args, kwargs, unsharded parameters)."""

    module: nn.Module
    name: str
    unsharded: tuple[Slot, ...] = ()  # FSDP's parameters come and go with each call, so they are treated as inputs

    def __call__(self, tensors: Sequence[Tensor], structure: Structure) -> Any:
        args, kwargs, _ = unflatten(tensors, structure)
        return getattr(self.module, self.name)(*args, **kwargs)

    @property
    def is_unpatched(self) -> bool:
        """Whether it is the class's, and not something set on this instance."""
        patched = vars(self.module).get(self.name)
        return patched is None or patched == MethodType(getattr(type(self.module), self.name), self.module)

    def unsharded_parameters(self, tensors: Sequence[Tensor], structure: Structure) -> list[Tensor]:
        return unflatten(tensors, structure)[2] if self.unsharded else []

    def unsharded_swaps(self, tensors: Sequence[Tensor], structure: Structure) -> list[Swap]:
        weights = self.unsharded_parameters(tensors, structure)
        return [(*slot, weight) for slot, weight in zip(self.unsharded, weights, strict=True)]

    def parameter_swaps(self, substitutes: Mapping[int, Tensor]) -> list[Swap]:
        """Puts each substitute wherever the parameter with that id is registered."""
        return [
            (table, name, substitutes[id(parameter)])
            for table in map(parameter_table, self.module.modules())
            for name, parameter in table.items()
            if id(parameter) in substitutes
        ]
