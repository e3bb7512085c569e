"""What the regions of one engine share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from lightning_fastpath.compile.builder import ProgramBuilder
from lightning_fastpath.cudagraphs.pools import GraphMemory
from lightning_fastpath.runtime.audit import AuditSchedule
from lightning_fastpath.runtime.ddp import StaticGraph
from lightning_fastpath.workers.pool import Workers

if TYPE_CHECKING:
    from lightning_fastpath.runtime.tuning import TuningPolicy


@dataclass(frozen=True)
class Schedule:
    """What the loop knows of the run ahead, and how it speaks to the user."""

    waits_for_compiler: bool
    steps_left: Callable[[], int | None]
    say: Callable[[str], None] | None


class Context:
    def __init__(self, device: torch.device, tuning: "TuningPolicy", schedule: Schedule) -> None:
        self.device, self.tuning, self.schedule, self.workers = device, tuning, schedule, Workers()
        self.compiled_in = 0  # the last step in which the trainer did a share of a background compile
        self.builder, self.memory = ProgramBuilder(device), GraphMemory(device)
        self.audits, self.static_graph = AuditSchedule(), StaticGraph()
        self._preparing_calls = 0

    @property
    def one_off_work(self) -> int:
        """A step in which this grows has analysed, probed, prepared or captured, and later ones will not."""
        return self._preparing_calls + self.memory.captures

    def note_one_off_work(self) -> None:
        self._preparing_calls += 1
