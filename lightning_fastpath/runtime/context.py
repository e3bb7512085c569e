"""What the regions of one engine share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import torch

from lightning_fastpath.backends.inductor import handing_over
from lightning_fastpath.compile.builder import ProgramBuilder
from lightning_fastpath.core.pauses import Pause
from lightning_fastpath.cudagraphs.pools import GraphMemory
from lightning_fastpath.rewrites.protocol import Rewrite
from lightning_fastpath.runtime.audit import AuditSchedule
from lightning_fastpath.runtime.ddp import StaticGraph
from lightning_fastpath.runtime.payback import CompileTurns, Payback
from lightning_fastpath.workers.pool import Workers
from lightning_fastpath.workers.repair import repair

if TYPE_CHECKING:
    from lightning_fastpath.runtime.tuning import TuningPolicy


@dataclass(frozen=True)
class RunInfo:
    """What the loop knows of the run ahead, and how it speaks to the user."""

    waits_for_compiler: bool
    steps_left: Callable[[], int | None]
    step_ms: Callable[[], float | None]  # of a step without one-off work
    local_ranks: int
    say: Callable[[str], None] | None
    warns_of_fallbacks: bool = True


# For graphs of eager's own kernels. Nothing is compiled, and their fallbacks cost nothing against eager.
PLAIN_GRAPHS = RunInfo(True, lambda: None, lambda: None, 1, None, warns_of_fallbacks=False)


class Context:
    def __init__(
        self,
        device: torch.device,
        tuning: "TuningPolicy",
        run: RunInfo,
        rewrites: Sequence[Rewrite] | None = None,
    ) -> None:
        """Without ``rewrites``, it has all."""
        self.device, self.tuning, self.run = device, tuning, run
        self.workers, self.compile_turns = Workers(run.local_ranks), CompileTurns()
        self.payback = Payback(run.steps_left, run.step_ms)
        repairing = partial(handing_over, partial(repair, self.workers))
        self.builder, self.memory = ProgramBuilder(device, rewrites).with_new_compilers(repairing), GraphMemory(device)
        self.audits, self.static_graph = AuditSchedule(), StaticGraph()
        self.batch: object = None  # of this step, if the loop tells
        self.pause, self._preparing_calls = Pause(run.say), 0

    @property
    def one_off_work(self) -> int:
        """A step in which this grows has analysed, probed, prepared or captured, and later ones will not."""
        return self._preparing_calls + self.memory.captures

    def note_one_off_work(self, what: str) -> None:
        self.pause.begin(what)
        self._preparing_calls += 1
