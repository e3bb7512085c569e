"""Times a region's forward and backward pass on the user's batch, and leaves no trace of it."""

import statistics
from collections.abc import Callable

import torch

from lightning_fastpath.analysis.call import CallInputs
from lightning_fastpath.compile.builder import CallSpec, ProgramBuilder
from lightning_fastpath.compile.program import ForwardResult, Program
from lightning_fastpath.core.snapshot import Snapshot
from lightning_fastpath.metrics.timing import synchronized_time
from lightning_fastpath.runtime.prepare import Outcome

_MIN_CALLS, _MAX_CALLS = 3, 25
_SECONDS = 0.2


def eager_ms(builder: ProgramBuilder, subject: CallSpec, arguments: CallInputs, used: tuple[bool, ...]) -> float:
    builder.memory.clear_for_trial()
    return outcome_ms(builder, subject, arguments, used, Outcome(builder.eager(subject)))


def outcome_ms(
    builder: ProgramBuilder, subject: CallSpec, arguments: CallInputs, used: tuple[bool, ...], outcome: Outcome
) -> float:
    assert outcome.program is not None
    runner, before = outcome.replayer or outcome.program, Snapshot(subject.state, builder.device)
    seconds: list[float] = []
    try:
        while len(seconds) <= _MIN_CALLS or (len(seconds) <= _MAX_CALLS and sum(seconds[1:]) < _SECONDS):
            started = synchronized_time(builder.device)
            _call(outcome.program, lambda: runner.start(arguments.tensors, arguments.spec), used)
            seconds.append(synchronized_time(builder.device) - started)
            before.restore()
    finally:
        before.restore()
    return statistics.median(seconds[1:]) * 1e3


def _call(program: Program, start: Callable[[], ForwardResult | None], used: tuple[bool, ...]) -> None:
    program.before_call()
    flight = start()
    assert flight is not None
    flags = zip(flight.take_outputs(), used, flight.differentiable, strict=True)
    gradients = [torch.ones_like(output) if wanted and possible else None for output, wanted, possible in flags]
    if any(gradient is not None for gradient in gradients):
        flight.backward(gradients)
