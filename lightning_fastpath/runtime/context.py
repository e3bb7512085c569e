"""What the regions of one engine share."""

from typing import TYPE_CHECKING

import torch

from lightning_fastpath.compile.builder import ProgramBuilder
from lightning_fastpath.cudagraphs.pools import GraphMemory
from lightning_fastpath.runtime.audit import AuditSchedule
from lightning_fastpath.runtime.ddp import StaticGraph

if TYPE_CHECKING:
    from lightning_fastpath.runtime.tuning import TuningPolicy


class Context:
    def __init__(self, device: torch.device, tuning: "TuningPolicy") -> None:
        self.device, self.tuning = device, tuning
        self.builder, self.memory = ProgramBuilder(device), GraphMemory(device)
        self.audits, self.static_graph = AuditSchedule(), StaticGraph()
        self._preparing_calls = 0

    @property
    def one_off_work(self) -> int:
        """A step in which this grows has analysed, probed, prepared or captured, and later ones will not."""
        return self._preparing_calls + self.memory.captures

    def note_one_off_work(self) -> None:
        self._preparing_calls += 1
