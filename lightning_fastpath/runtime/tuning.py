"""How a search or a saved plan steers a run. This policy leaves everything as the user set it."""

from collections.abc import Collection

import torch

from lightning_fastpath.compile.spec import CallSpec, Sample
from lightning_fastpath.config import RegionOptions
from lightning_fastpath.core.reasons import Reason
from lightning_fastpath.records import Decision
from lightning_fastpath.runtime.context import Context


class TuningPolicy:
    def __init__(self) -> None:
        self.notes: list[Decision] = []
        self.is_final = False  # nothing is left to find out by timing
        self.fuses_optimizer = True
        self.saved_to: str | None = None
        self._declined: dict[str, Reason] = {}
        self._users_threads: int | None = None

    def options_for(self, context: Context, spec: CallSpec, sample: Sample) -> RegionOptions | None:
        """Asked before each preparation. None lets this call run in eager."""
        return spec.options

    def step_ends(self, regions: int) -> dict[str, Reason]:
        """Returns the regions to leave to eager from now on."""
        declined, self._declined = self._declined, {}
        return declined

    def on_dropped(self, paths: Collection[str], optimizer: bool) -> None:
        """The A/B test has ended."""
        self.fuses_optimizer &= not optimizer

    def close(self) -> None:
        if self._users_threads is not None:
            torch.set_num_threads(self._users_threads)

    def _set_threads(self, count: int) -> None:
        self._users_threads = self._users_threads or torch.get_num_threads()
        torch.set_num_threads(count)
