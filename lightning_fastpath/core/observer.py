"""A dispatch mode that looks at each operator and changes nothing."""

from typing import Any

from torch import Tensor

from lightning_fastpath._compat.dispatch import TorchDispatchMode, tree_leaves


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
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
