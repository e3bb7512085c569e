"""Where a step's own code makes the host wait for the device."""

from collections.abc import Callable, Sequence
from typing import Any

from lightning_fastpath._compat.dispatch import OpOverload
from lightning_fastpath.analysis import host
from lightning_fastpath.analysis.locations import own_line
from lightning_fastpath.core.log import swallowing
from lightning_fastpath.core.observer import ObserverMode, tensors_in
from lightning_fastpath.records import Decision

_MAX_PLACES = 3


class WaitProbe(ObserverMode):
    def __init__(self, device_type: str, is_in_step_itself: Callable[[], bool]) -> None:
        super().__init__()
        self.lines: dict[str | None, None] = {}
        self._device_type, self._is_in_step_itself = device_type, is_in_step_itself

    def note(self, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        if not isinstance(op, OpOverload) or not self._is_in_step_itself():
            return
        with swallowing(Exception, "an operator cannot be inspected"):
            reads = host.reads_back(op, args, kwargs) or host.copies_to_host(op, args, result)
            if reads and not all(host.is_on_host(each, self._device_type) for each in tensors_in(args)):
                self.lines[own_line()] = None


def wait_causes(sentence: str, places: Sequence[str]) -> list[Decision]:
    """The report's row, if there are ``places``. The first few fill the gap in ``sentence``."""
    listed = ", ".join(places[:_MAX_PLACES]) + " and more" * (len(places) > _MAX_PLACES)
    return [Decision("", "wait for the device", sentence.format(listed))] if places else []
