"""Times a region's forward and backward pass on the user's batch, and leaves no trace of it."""

import statistics

from lightning_fastpath.compile.builder import eager_program
from lightning_fastpath.compile.spec import CallSpec, CompileConfig, Sample
from lightning_fastpath.compile.warm_up import run_sample
from lightning_fastpath.core.snapshot import Snapshot
from lightning_fastpath.metrics.timing import synchronized_time
from lightning_fastpath.runtime.context import Context
from lightning_fastpath.runtime.prepare import Prepared

_MIN_CALLS, _MAX_CALLS = 3, 25
_SECONDS = 0.2


def eager_ms(context: Context, spec: CallSpec, sample: Sample) -> float:
    context.memory.evict_for_preparation()
    return prepared_ms(spec, sample, Prepared(eager_program(spec, context.device), CompileConfig()))


def prepared_ms(spec: CallSpec, sample: Sample, prepared: Prepared) -> float:
    program, device = prepared.program, prepared.program.device
    before = Snapshot(spec.state, device)
    seconds: list[float] = []
    try:
        while len(seconds) <= _MIN_CALLS or (len(seconds) <= _MAX_CALLS and sum(seconds[1:]) < _SECONDS):
            started = synchronized_time(device)
            run_sample(program, prepared.graphs.replay if prepared.graphs else program.forward, sample)
            seconds.append(synchronized_time(device) - started)
            before.restore()
    finally:
        before.restore()
    return statistics.median(seconds[1:]) * 1e3
