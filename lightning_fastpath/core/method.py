"""A method of a module, called with flattened arguments."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from types import MethodType
from typing import Any

from torch import Tensor, nn

from lightning_fastpath._compat.fsdp import Slot
from lightning_fastpath._compat.modules import parameter_table
from lightning_fastpath._compat.rnn import KEEP_FLAT_WEIGHTS, weight_list_swaps
from lightning_fastpath.core.arguments import Arguments
from lightning_fastpath.core.patching import Swap, swapped
from lightning_fastpath.core.pytree import Structure, unflatten
from lightning_fastpath.core.static_weights import StaticWeights
from lightning_fastpath.core.stores import Store


@dataclass(frozen=True)
class Method:
    """A module's method. Its calls are flattened from (args, kwargs, unsharded parameters, *states of its stores).

    Calling it leaves the stores as they were. ``deliver`` takes what it returned, and makes the call count.
    """

    module: nn.Module
    name: str
    unsharded: tuple[Slot, ...] = ()  # FSDP's parameters come and go with each call, so they are treated as inputs
    stores: tuple[Store, ...] = ()
    static_weights: StaticWeights | None = None
    volatile: tuple[tuple[object, str], ...] = ()  # attributes that have changed between calls
    changes_arguments: bool = False  # then its result is as `Arguments.record` gives it

    def __call__(self, tensors: Sequence[Tensor], structure: Structure) -> Any:
        args, kwargs, _, *contents = unflatten(tensors, structure)
        arguments = Arguments(args, kwargs) if self.changes_arguments else None
        returned = self.run(args, kwargs, contents)
        return self.recorded(returned, arguments) if arguments else returned

    def recorded(self, returned: Any, arguments: Arguments) -> Any:
        """From what ``run`` has returned to what calling it returns."""
        if not self.changes_arguments:
            return returned
        return (arguments.record(returned[0]), returned[1]) if self.stores else arguments.record(returned)

    def run(self, args: Any, kwargs: Any, contents: Sequence[Any], changes: list[Any] | None = None) -> Any:
        """``changes`` is filled even if the call raises."""
        changes = [] if changes is None else changes
        with swapped([KEEP_FLAT_WEIGHTS] if self.rnns else ()), self._stores_holding(contents) as readers:
            try:
                result = getattr(self.module, self.name)(*args, **kwargs)
            finally:
                changes += [read() for read in readers]
        return (result, changes) if changes else result

    def deliver(self, returned: Any) -> Any:
        if not self.stores:
            return returned
        for store, change in zip(self.stores, returned[1], strict=True):
            store.apply(change)
        return returned[0]

    def contents(self) -> list[Any]:
        return [store.content() for store in self.stores]

    @contextmanager
    def as_left_by(self, tensors: Sequence[Tensor], structure: Structure, returned: Any) -> Iterator[None]:
        """The stores as that call has left them, for a checkpoint that runs a part of it again."""
        with self._stores_holding(unflatten(tensors, structure)[3:] if self.stores else ()):
            self.deliver(returned)
            yield

    @contextmanager
    def _stores_holding(self, contents: Sequence[Any]) -> Iterator[list[Callable[[], Any]]]:
        with ExitStack() as stack:
            yield [stack.enter_context(store.holding(each)) for store, each in zip(self.stores, contents, strict=True)]

    @cached_property
    def rnns(self) -> list[nn.RNNBase]:
        return [member for member in self.module.modules() if isinstance(member, nn.RNNBase)]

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
        swaps: list[Swap] = [
            (table, name, substitutes[id(parameter)])
            for table in map(parameter_table, self.module.modules())
            for name, parameter in table.items()
            if id(parameter) in substitutes
        ]
        return swaps + [swap for rnn in self.rnns for swap in weight_list_swaps(rnn, substitutes)]
