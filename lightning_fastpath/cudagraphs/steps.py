"""A captured pass as a sequence of steps: CUDA graphs, and between them what no graph can hold."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch

from lightning_fastpath.core.precision import autocast
from lightning_fastpath.cudagraphs import capture

Step = Callable[[], object]


class Replayable(Protocol):
    def replay(self) -> None: ...


class _Steps:
    def __init__(self, steps: Sequence[Step], device_type: str, kept: Sequence[object]) -> None:
        self._steps, self._device_type, self._kept = steps, device_type, kept

    def replay(self) -> None:
        with torch.no_grad(), autocast(self._device_type, None):  # operators were recorded beneath both
            for step in self._steps:
                step()


def joined(passes: Sequence[Replayable], device_type: str) -> Replayable:
    return _Steps([each.replay for each in passes], device_type, ())


class StepRecorder:
    """For the forward and the backward pass of one call."""

    recording: capture.Recording

    def __init__(self, device: torch.device) -> None:
        self.device, self.checks = device, 0
        self._steps: list[Step] = []
        self._kept: list[object] = []
        self._not_run: list[Any] = []

    @contextmanager
    def capturing(self, pool: Any) -> Iterator[None]:
        try:
            with capture.recording(self.device, pool) as self.recording:
                yield
        except BaseException:
            self._steps, self._kept, self._not_run = [], [], []  # a traceback that is kept must not keep their memory
            raise

    def add(self, step: Step) -> None:
        """It comes before the graph that is open."""
        self._steps.append(step)

    def add_check(self, step: Step) -> None:
        """A step that can stop the replay."""
        self.checks += 1
        self.add(step)

    def keep(self, value: object) -> None:
        """For as long as the steps."""
        self._kept.append(value)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Ends the open graph, and runs all that is captured so far. So meanwhile tensors hold real values."""
        self._end_graph()
        self.recording.run(self._not_run)
        self._not_run = []
        yield
        self.recording.cut()

    def end(self) -> Replayable:
        """All steps since the last end."""
        graph = self._end_graph()
        steps, kept, self._steps, self._kept = self._steps, self._kept, [], []
        return graph if len(steps) == 1 else _Steps(steps, self.device.type, kept)

    def cut(self) -> Replayable:
        """Ends, and goes on with a new graph."""
        ended = self.end()
        self.recording.cut()
        return ended

    def _end_graph(self) -> Replayable:
        self.recording.finish()
        self._not_run.append(graph := self.recording.graphs[-1])
        self._steps.append(graph.replay)
        return graph
