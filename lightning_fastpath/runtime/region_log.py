"""What the user is told of one region. No decision reads it."""

import warnings

import torch

from lightning_fastpath.analysis.call import CallAnalysis
from lightning_fastpath.analysis.causes import Cause
from lightning_fastpath.core.calls import Profile
from lightning_fastpath.core.log import logger
from lightning_fastpath.core.reasons import Reason
from lightning_fastpath.errors import FallbackError, FastPathWarning


class RegionLog:
    def __init__(self, path: str, strict: bool, warns: bool, whole: "RegionLog | None") -> None:
        """``whole`` is that of the region which was split into this one and others."""
        self.fast_calls = self.graph_replays = 0
        self.notes: dict[Reason, None] = {}  # why some calls ran slower than the rest
        self.causes: dict[Cause, None] = {}
        self.eager_dtypes: set[torch.dtype] = set()
        self.first_read: str | None = None  # the line at which the host first reads a value
        self.profile = Profile()  # of the last analysed call
        self._path, self._strict, self._warns = path, strict, warns
        self.warned_of: list[Reason] = whole.warned_of if whole else []

    def count_fast_call(self, replayed: bool) -> None:
        self.fast_calls += 1
        self.graph_replays += replayed

    def note(self, reason: Reason) -> None:
        if reason not in self.notes:
            self.notes[reason] = None
            logger.debug("%s: some calls fall back (%s)", self._path, str(reason))

    def note_analysis(self, analysis: CallAnalysis, causes: list[Cause]) -> None:
        self.eager_dtypes.update(analysis.effects.matmul_work)
        self.first_read, self.profile = self.first_read or analysis.effects.first_read, analysis.profile
        self.causes.update(dict.fromkeys(causes))

    def fall_back(self, *faults: Reason) -> None:
        """Warn, once for a region and all its parts, or with ``strict=True`` raise."""
        if self._strict or (self._warns and not self.warned_of):
            self.warned_of.extend(faults)
            self.warn(*faults)

    def warn(self, *faults: Reason) -> None:
        """Whatever has been said before, or with ``strict=True`` raise."""
        message = f"FastPath, region {self._path}: {joined(faults)}"
        if self._strict:
            cause = next((fault.error for fault in faults if fault.error is not None), None)
            raise FallbackError(f"{message}. Add it to `exclude`, or set `strict=False`.") from cause
        warnings.warn(message, FastPathWarning, stacklevel=1)


def joined(faults: tuple[Reason, ...]) -> str:
    return "; ".join(map(str, faults))
