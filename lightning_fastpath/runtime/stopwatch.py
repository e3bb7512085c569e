"""Times a region's forward and backward pass on the user's batch, and leaves no trace of it."""

import statistics
from functools import partial
from itertools import islice

from lightning_fastpath.compile.builder import eager_program
from lightning_fastpath.compile.program import Program
from lightning_fastpath.compile.spec import CallSpec, CompileConfig, Sample
from lightning_fastpath.compile.warm_up import Forward, run_sample, timed_calls
from lightning_fastpath.core.log import swallowing
from lightning_fastpath.metrics.timing import CallTime
from lightning_fastpath.runtime.context import Context
from lightning_fastpath.runtime.payback import UNKNOWN
from lightning_fastpath.runtime.prepare import Prepared

_MIN_CALLS, _MAX_CALLS = 3, 25
_MILLISECONDS = 200


def eager_call(context: Context, spec: CallSpec, sample: Sample) -> CallTime:
    with swallowing(Exception, "an eager call cannot be timed"):  # the preparation meets it again, and reports it
        program = eager_program(spec, context.device)
        return _quicker_of_two(spec, sample, program, program.forward)
    return UNKNOWN


def tier_times(spec: CallSpec, sample: Sample, prepared: Prepared) -> tuple[CallTime, float]:
    """A call that launches its kernels itself, and one from a graph. On a CPU nothing depends on the first."""
    program = prepared.program
    if later := prepared.later_graphs:
        return CallTime(later.direct_ms, later.direct_ms), later.graph_ms
    with swallowing(Exception, "a tier cannot be timed"):
        if prepared.graphs:
            return UNKNOWN, _quicker_of_two(spec, sample, program, prepared.graphs.replay).total_ms
        if program.device.type != "cpu":
            return _quicker_of_two(spec, sample, program, program.forward), 0.0
    return UNKNOWN, 0.0


def eager_ms(context: Context, spec: CallSpec, sample: Sample) -> float:
    context.memory.evict_for_preparation()
    return prepared_ms(spec, sample, Prepared(eager_program(spec, context.device), CompileConfig()))


def prepared_ms(spec: CallSpec, sample: Sample, prepared: Prepared) -> float:
    program = prepared.program
    forward = prepared.graphs.replay if prepared.graphs else program.forward
    calls = timed_calls(partial(run_sample, program, forward, sample), spec, program.device)
    next(calls)
    times = [call.total_ms for call in islice(calls, _MIN_CALLS)]
    while len(times) < _MAX_CALLS and sum(times) < _MILLISECONDS:
        times.append(next(calls).total_ms)
    return statistics.median(times)


def _quicker_of_two(spec: CallSpec, sample: Sample, program: Program, forward: Forward) -> CallTime:
    """The first may find the allocator's cache empty."""
    calls = timed_calls(partial(run_sample, program, forward, sample), spec, program.device)
    return min(islice(calls, 2), key=lambda call: call.total_ms)
