"""How a search or a saved plan steers a run. This one leaves everything as the user set it."""

from collections.abc import Collection

import torch

from lightning_fastpath.analysis.call import CallInputs
from lightning_fastpath.compile.builder import CallSpec, ProgramBuilder
from lightning_fastpath.config import RegionOptions
from lightning_fastpath.records import Decision


class TuningPolicy:
    def __init__(self) -> None:
        self.declined: dict[str, str] = {}  # the regions to leave to eager, and why
        self.notes: list[Decision] = []
        self.is_final = False  # nothing is left to find out by timing
        self.fuses_optimizer = True
        self.saved_to: str | None = None
        self._users_threads: int | None = None

    def options_for(
        self, builder: ProgramBuilder, subject: CallSpec, arguments: CallInputs, used: tuple[bool, ...]
    ) -> RegionOptions | None:
        """Asked before a trial, with a call that may be repeated. None lets this call run in eager."""
        return subject.options

    def step_ends(self, regions: int) -> None:
        return

    def on_dropped(self, paths: Collection[str]) -> None:
        return

    def close(self) -> None:
        if self._users_threads is not None:
            torch.set_num_threads(self._users_threads)

    def _set_threads(self, count: int) -> None:
        self._users_threads = self._users_threads or torch.get_num_threads()
        torch.set_num_threads(count)
