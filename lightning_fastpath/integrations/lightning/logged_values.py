"""Spares ``self.log`` most of its time, which goes into moving a result to the device that it is on already."""

from contextlib import ExitStack
from functools import partial
from typing import Any

from lightning_fastpath.core.patching import Interceptor, swapped
from lightning_fastpath.integrations.lightning import internals


class LoggedValues:
    def __init__(self, trainer: Any) -> None:
        self._results = internals.training_results(trainer)
        self._adopted = 0
        self._cleanup = ExitStack()

    def adopt_new(self) -> None:
        """Lightning makes a result when its name is first logged."""
        if len(self._results) != self._adopted:
            self.close()
            interceptors = [Interceptor(each, "to", partial(_move_if_needed, each)) for each in self._results.values()]
            self._cleanup.enter_context(swapped([each.placed() for each in interceptors]))
            self._adopted = len(interceptors)

    def close(self) -> None:
        self._cleanup.close()


def _move_if_needed(result: Any, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and not kwargs and internals.is_result_on(result, args[0]):
        return result
    return type(result).to(result, *args, **kwargs)
