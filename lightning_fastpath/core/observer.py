"""A dispatch mode that looks at each operator and changes nothing."""

from typing import Any

import torch
from torch import Tensor, nn

from lightning_fastpath._compat.dispatch import TorchDispatchMode, tree_leaves

PLAIN_ARGUMENTS = frozenset(
    {int, float, bool, complex, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format}
)


class ObserverMode(TorchDispatchMode):
    """Compiled code still runs as compiled under it, and shows only the operators that it calls."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        self.note(op, args, kwargs, result)
        return result

    def note(self, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        raise NotImplementedError


def tensors_in(tree: Any) -> list[Tensor]:
    """An operator's arguments take a short way, since each Python call is slow during an analysis."""
    found: list[Tensor] = []
    for node in tree if type(tree) in (tuple, list) else tree.values() if type(tree) is dict else [tree]:
        if (kind := type(node)) is Tensor or kind is nn.Parameter:
            found += [node]
        elif kind in (tuple, list, dict):
            found += tensors_in(node) if node else ()
        elif kind not in PLAIN_ARGUMENTS:
            found += [leaf for leaf in tree_leaves(node) if isinstance(leaf, Tensor)]
    return found
