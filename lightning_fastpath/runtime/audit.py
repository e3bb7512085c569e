"""A net under the guards: now and then a graph's call runs as real Python, and must issue what was captured."""

import time
from contextlib import nullcontext, suppress

import torch

from lightning_fastpath._compat.profiler import named_range
from lightning_fastpath.analysis import host
from lightning_fastpath.analysis.call import CallInputs
from lightning_fastpath.analysis.trace import Diverged, Trace
from lightning_fastpath.compile.builder import eager_program
from lightning_fastpath.compile.spec import CallSpec
from lightning_fastpath.compile.warm_up import saving_nothing
from lightning_fastpath.core.frames import with_deep_stack
from lightning_fastpath.core.log import log_swallowed
from lightning_fastpath.core.pytree import flatten
from lightning_fastpath.core.reasons import Code, Reason
from lightning_fastpath.core.snapshot import Snapshot
from lightning_fastpath.cudagraphs.buffers import static_copies
from lightning_fastpath.cudagraphs.graphs import CUDAGraphs
from lightning_fastpath.cudagraphs.pools import GraphMemory
from lightning_fastpath.runtime import policy


class AuditSchedule:
    """Opens *rounds* for a whole run. In a round, each cache entry with graphs is audited on its next call."""

    def __init__(self) -> None:
        self.step = self.round = self.audits = 0
        self._epochs = self._steps_in_round = 0
        self._interval = policy.audit_interval(0.0)
        self._was_evaluating = False
        self._round_began, self._seconds = time.perf_counter(), 0.0

    def step_begins(self, step: int, is_training: bool) -> None:
        self.step, self._steps_in_round = step, self._steps_in_round + 1
        if is_training and self._was_evaluating:  # all that a plain loop shows of its epochs
            self.epoch_begins()
        self._was_evaluating = not is_training
        if step % self._interval == 0:  # intervals are powers of two, so ranks tend to pause in the same steps
            self.open_round()

    def epoch_begins(self) -> None:
        self._epochs += 1
        if policy.audits_at_epoch_start(self._epochs, self._steps_in_round, self._interval):
            self.open_round()

    def open_round(self) -> None:
        now = time.perf_counter()
        if self._seconds and (step_seconds := (now - self._round_began - self._seconds) / max(self._steps_in_round, 1)):
            self._interval = policy.audit_interval(self._seconds / step_seconds)
        self.round, self._steps_in_round, self._round_began, self._seconds = self.round + 1, 0, now, 0.0

    def note_audit(self, seconds: float) -> None:
        self.audits, self._seconds = self.audits + 1, self._seconds + seconds


class Auditor:
    """For one cache entry. An audit leaves buffers and the random state as they were."""

    def __init__(self, schedule: AuditSchedule, memory: GraphMemory) -> None:
        self._schedule, self._memory = schedule, memory
        self._round, self._calls, self._last_good_step = schedule.round, 0, schedule.step

    def trace(self, spec: CallSpec, inputs: CallInputs, graphs: CUDAGraphs, captured: Trace | None = None) -> Trace:
        """What the Python issues now. It stops where it reads another value than in ``captured``."""
        try:
            with self._memory.lent_to(spec.path):
                return _trace(spec, inputs, graphs, captured)
        except torch.OutOfMemoryError as error:
            log_swallowed("an audit needs the graphs' memory", error)
        self._memory.evict()
        with self._memory.lent_to(spec.path):
            return _trace(spec, inputs, graphs, captured)

    def is_due(self, spec: CallSpec) -> bool:
        """Ask once for each call."""
        self._calls += 1
        return self._round != self._schedule.round or policy.audits_early_call(
            self._calls, spec.analysis.has_blind_spot
        )

    def audit(self, spec: CallSpec, inputs: CallInputs, graphs: CUDAGraphs, baseline: Trace) -> Reason | None:
        schedule, began, guard = self._schedule, time.perf_counter(), spec.analysis.guard
        try:
            with named_range("audit"):
                difference = self.trace(spec, inputs, graphs, baseline).difference(baseline)
        except Exception as error:  # the eager call that follows raises it again if it is the user's own
            difference = Code.CALL_FAILED.caught(error, spec.options.strict)
        if changed := guard.changed():
            difference = difference if difference == Code.OTHER_VALUES() else Code.CHANGES_STATE(changed)
            guard.roll_back()
        schedule.note_audit(time.perf_counter() - began)
        if difference == Code.OTHER_VALUES():  # this call is not one for these graphs
            return difference
        if difference:
            schedule.open_round()  # other regions may read the same state
            return Code.STALE_GRAPH(difference, self._last_good_step)
        self._round, self._last_good_step = schedule.round, schedule.step
        return None


@with_deep_stack
def _trace(spec: CallSpec, inputs: CallInputs, graphs: CUDAGraphs, captured: Trace | None) -> Trace:
    analysis, device, tensors = spec.analysis, inputs.device, static_copies(inputs.tensors)
    before, trace = (
        Snapshot(spec.state, device, analysis.effects.draws_random),
        Trace(tensors, analysis.storages, captured),
    )
    # Autograd's own backward pass follows from the forward's operators. One that the user wrote does not.
    with_backward = analysis.backward.guard is not None and any(graphs.used_outputs)
    try:
        with (
            suppress(Diverged),
            graphs.constants.on_capturing(),
            graphs.constants.on_values(),
            nullcontext() if with_backward else saving_nothing(),
            host.hearing_exports(trace.note_export),
        ):
            if with_backward:
                program = eager_program(spec, device)
                with trace:
                    result = program.forward(tensors, inputs.structure)
                    trace.note_result(result.outputs, result.structure)
                    result.dry_backward(graphs.used_outputs)
            else:
                with spec.global_state.restored(), trace:
                    trace.note_result(*flatten(spec.method(tensors, inputs.structure)))
    finally:
        before.restore()
        trace.end()
    return trace
