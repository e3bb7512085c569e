"""Spares ``self.log`` most of its time, which goes into moves that change nothing and into reading a signature."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import lru_cache, partial
from types import FunctionType, MethodType
from typing import Any

import torch

from lightning_fastpath.analysis.waits import wait_causes
from lightning_fastpath.core.patching import Interceptor, swapped
from lightning_fastpath.cudagraphs import graphs
from lightning_fastpath.integrations.lightning import internals
from lightning_fastpath.records import Decision


class LoggedValues:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._sizes: dict[int, int] = {}  # of each loop's results
        self._cleanup = ExitStack()

    def __enter__(self) -> "LoggedValues":
        checks = internals.signature_checks()
        self._cleanup.enter_context(swapped([(holder, name, _remembering(holder[name])) for holder, name in checks]))
        return self

    def __exit__(self, *error: object) -> None:
        self._cleanup.close()

    def adopt_new(self) -> None:
        """Before a batch. Lightning makes a result when its name is first logged."""
        results = internals.active_results(self._trainer)
        if len(results) != self._sizes.get(id(results), 0):
            self._sizes[id(results)] = len(results)
            new = (each for each in results.values() if not isinstance(each.to, Interceptor))
            interceptors = [Interceptor(each, "to", partial(_move_if_needed, each)) for each in new]
            self._cleanup.enter_context(swapped([each.placed() for each in interceptors]))

    def waits(self) -> list[Decision]:
        """Lightning reads these values after each training step, with or without a bar."""
        if graphs.why_no_graphs(self._trainer.strategy.root_device.type):
            return []
        kinds = (each.meta for each in internals.training_results(self._trainer).values())
        names = [repr(kind.name) for kind in kinds if kind.prog_bar and kind.on_step]
        fix = "Log with `on_step=False, on_epoch=True`, or without the bar"
        return wait_causes("`prog_bar=True` makes Lightning read {} in each step. " + fix, names)


def _move_if_needed(result: Any, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and not kwargs and internals.is_result_on(result, args[0]):
        return result
    return type(result).to(result, *args, **kwargs)


def _remembering(check: Callable[..., bool]) -> Callable[..., bool]:
    """A method has the answers of its function, which holds no model."""
    remembered = lru_cache(check)

    def answer(hook: Any, *args: Any, **kwargs: Any) -> bool:
        if not torch.compiler.is_compiling() and type(hook) is MethodType and type(hook.__func__) is FunctionType:
            return remembered(hook.__func__, *args, **kwargs)
        return check(hook, *args, **kwargs)

    return answer
