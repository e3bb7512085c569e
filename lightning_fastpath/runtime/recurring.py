"""CUDA graphs for a program that takes any size: one for each size, once sizes keep coming back.

No size is watched on its own. The program is a single piece of compiled code, so a call that runs the same piece as a
trial did takes that trial's path, and is covered by its guard.
"""

import copy
from collections import OrderedDict, deque
from collections.abc import Hashable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lightning_fastpath.analysis.call import CallAnalysis, CallInputs
from lightning_fastpath.compile.program import Program
from lightning_fastpath.core.snapshot import Snapshot
from lightning_fastpath.cudagraphs import capture
from lightning_fastpath.cudagraphs.buffers import static_copies
from lightning_fastpath.cudagraphs.constants import CaptureConstants
from lightning_fastpath.cudagraphs.graphs import GraphMemory, Replayer
from lightning_fastpath.errors import summarize

MAX_SIZES = 256
_WINDOW, _MIN_REPEATS = 16, 12  # graphs start when so many of the last calls had a size that was seen before
_CALLS_PER_EXTRA_SIZE = 50
_HEADROOM = 3  # the graphs' pool, the calls of new sizes beside it, and as much again


@dataclass
class _Size:
    piece: int | None = None  # the compiled code that its last direct call ran
    replayer: Replayer | None = None
    refused: bool = False


class RecurringSizes:
    def __init__(self, memory: GraphMemory) -> None:
        self._memory = memory
        self._sizes: OrderedDict[Hashable, _Size] = OrderedDict()
        self._repeats: deque[bool] = deque(maxlen=_WINDOW)
        self._covered: dict[int | None, CallAnalysis] = {}  # by piece
        self._calls = self._prepared = 0
        self._present = _Size()
        self.why_not = "its input sizes or Python attributes keep changing, and seldom come back"

    def cover(self, piece: int, analysis: CallAnalysis) -> None:
        """A trial has shown that this piece can be replayed, in the state that the guard holds now."""
        self._covered[piece] = replace(analysis, guard=copy.copy(analysis.guard))

    def find(
        self, program: Program, arguments: CallInputs, state: list[Tensor]
    ) -> tuple[Replayer, CallAnalysis] | None:
        """Without an answer the call is to run directly, and ``ran_directly`` is to follow.

        ``state`` has all tensors that any path may update.
        """
        size = self._present = self._meet((arguments.spec, *[(t.shape, t.stride()) for t in arguments.tensors]))
        analysis = self._covered.get(size.piece)
        if analysis is None or not (size.replayer or self._deserves_graph(size)) or not analysis.guard.holds():
            return None
        if size.replayer is None:
            self._prepared += 1
            size.refused = not self._can_be_captured(program, arguments, state, size.piece)
            if size.refused:
                return None
            size.replayer = Replayer(program, self._memory, program.tied_to or (), CaptureConstants())
        return size.replayer, analysis

    def ran_directly(self, piece: int | None) -> None:
        if self._present.replayer is None:
            self._present.piece = piece

    def release(self) -> None:
        for size in self._sizes.values():
            self._prepared -= size.replayer is not None
            size.replayer = None

    def _meet(self, key: Hashable) -> _Size:
        self._calls += 1
        self._repeats.append(key in self._sizes)
        size = self._sizes.setdefault(key, _Size())
        self._sizes.move_to_end(key)
        if len(self._sizes) > MAX_SIZES:
            self._sizes.popitem(last=False)
        return size

    def _deserves_graph(self, size: _Size) -> bool:
        allowed = MAX_SIZES + self._calls // _CALLS_PER_EXTRA_SIZE
        return not size.refused and sum(self._repeats) >= _MIN_REPEATS and self._prepared < allowed

    def _can_be_captured(self, program: Program, arguments: CallInputs, state: list[Tensor], piece: int | None) -> bool:
        if capture.usable_bytes(self._memory.device) < _HEADROOM * program.kept_bytes:
            self.why_not = "the device has no room for graphs beside the calls of new sizes"
            return False
        before, guard = Snapshot(state, self._memory.device), self._covered[piece].guard
        try:
            _rehearse(program, arguments)
            return program.ledger.last_piece == piece and guard.holds()
        except Exception as error:
            self.why_not = f"a size could not be rehearsed ({summarize(error)})"
            return False
        finally:
            before.restore()
            guard.roll_back()


def _rehearse(program: Program, arguments: CallInputs) -> None:
    """On inputs like a graph's own and on this thread, since cuDNN keeps its plans for each thread."""
    with torch.compiler.set_stance("fail_on_recompile"):
        flight = program.start(static_copies(arguments.tensors), arguments.spec)
    used = program.tied_to or ()
    if any(used):
        with torch.autograd.set_multithreading_enabled(False):
            pairs = zip(flight.outputs, used, strict=True)
            flight.raw_backward([torch.zeros_like(output) if flag else None for output, flag in pairs])
