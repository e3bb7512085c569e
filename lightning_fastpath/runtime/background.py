"""The second tier of a cache entry: compiled code that is made ready while the first tier trains.

Its blocks are traced over some calls, and what Inductor's cache lacks goes to workers. Once they have filled the cache,
the blocks are traced again and loaded from it. So the code that runs is always found by the trainer's own compiler.
A graph that the cache lacks later, for a new size or branch, starts another round.

Where an earlier run has left the code in the cache, there is no first tier, unless a graph turns out to be missing.
"""

import time
import weakref
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import fx

from lightning_fastpath._compat.aot_cache import Miss
from lightning_fastpath.backends import backend_name, inductor
from lightning_fastpath.compile.blocks import TracingBudget
from lightning_fastpath.compile.builder import ProgramBuilder
from lightning_fastpath.compile.program import Program
from lightning_fastpath.compile.spec import FULLGRAPH, CallSpec, CompileConfig, Sample
from lightning_fastpath.compile.warm_up import saving_nothing, tracing_quietly
from lightning_fastpath.config import RegionOptions
from lightning_fastpath.core import earlier_runs
from lightning_fastpath.core.frames import with_deep_stack
from lightning_fastpath.core.log import StateMachine, swallowing
from lightning_fastpath.core.reasons import Code, Reason
from lightning_fastpath.core.snapshot import Snapshot
from lightning_fastpath.cudagraphs import capture, graphs
from lightning_fastpath.cudagraphs.buffers import static_copies
from lightning_fastpath.metrics.environment import environment
from lightning_fastpath.runtime import policy, stopwatch
from lightning_fastpath.runtime.context import Context
from lightning_fastpath.runtime.payback import CachedTier, Forecast
from lightning_fastpath.runtime.prepare import Prepared
from lightning_fastpath.runtime.states import Disabled
from lightning_fastpath.workers import pool
from lightning_fastpath.workers.jobs import Job
from lightning_fastpath.workers.pool import Outcome


@dataclass(frozen=True)
class Undecided:
    """The first tier has yet to show how long a step takes."""


@dataclass(frozen=True)
class Tracing:
    """Graphs that the cache lacks are sent to workers, or left for the next round."""


@dataclass(frozen=True)
class Compiling:
    """Only the workers have something to do."""


@dataclass(frozen=True)
class Loading:
    """What no worker can compile is compiled here."""


@dataclass(frozen=True)
class Ready:
    """To be verified and captured."""


@dataclass(frozen=True)
class Ended:
    """Without a reason, the compiled code has had its turn, in this run or an earlier one."""

    reason: Reason | None = None


State = Undecided | Tracing | Compiling | Loading | Ready | Ended


def has_workers(options: RegionOptions, device: torch.device, local_ranks: int) -> bool:
    """On a CPU, they would take the cores that train."""
    is_for_workers = backend_name(options.backend) == "inductor" and options.verify  # their code is not taken on trust
    if not is_for_workers or torch.are_deterministic_algorithms_enabled() or graphs.why_no_graphs(device.type):
        return False
    return pool.capacity(device, local_ranks) > 0


def suits(context: Context, spec: CallSpec) -> bool:
    """Otherwise the entry waits for its compiler."""
    if context.run.waits_for_compiler or not spec.wants_compiler or spec.method.unsharded:  # FSDP has no graphs
        return False
    return has_workers(spec.options, context.device, context.run.local_ranks)


class BackgroundCompile:
    def __init__(self, name: str, context: Context, spec: CallSpec, forecast: Forecast) -> None:
        self._context, self._forecast = context, forecast
        self._machine: StateMachine[State] = StateMachine(name, Undecided())
        self._setup, self._loading_seconds = _setup(context, spec), 0.0
        if (cached := earlier_runs.load(CachedTier, self._setup)) and context.payback.repays_loading(cached):
            self._machine.move(Ended(), "an earlier run has compiled it")
        self._jobs: dict[Future[Outcome], Job] = {}
        self._rounds, self._has_missed = 0, False
        self.builder = self._new_builder()
        self.failed: dict[CompileConfig, Reason] = {}  # what a preparation need not try
        operators = spec.analysis.profile.whole.operators
        if operators > policy.MAX_TRACED_OPERATORS and spec.blocks:
            self.failed[FULLGRAPH] = Code.LONG_TRACE(operators)

    @property
    def state(self) -> State:
        return self._machine.state

    @property
    def progress(self) -> tuple[int, int]:
        """The graphs that workers have finished, and all that they were given."""
        return sum(job.done() for job in self._jobs), len(self._jobs)

    @property
    def why_uncompiled(self) -> Reason | None:
        return self.state.reason if isinstance(self.state, Ended) else Code.STILL_COMPILING()

    @property
    def has_code(self) -> bool:
        """Whether a preparation is to use the compiler."""
        return isinstance(self.state, Ready) or self.state == Ended()

    def takes_turn(self, spec: CallSpec) -> bool:
        """Whether the trainer is to do a share of it in this call."""
        context, forecast, step = self._context, self._forecast, self._forecast.stats.last_step
        if not isinstance(self.state, Undecided):
            return context.compile_turns.take(forecast, step)
        context.compile_turns.enlist(forecast, step)
        if spec.options.backend != "auto":
            self._machine.move(Tracing(), "it is asked for")
        elif context.payback.can_weigh_compile(forecast):
            reason = context.payback.why_not_compile(forecast)
            self._machine.move(Ended(reason) if reason else Tracing(), reason or "the run can repay it")
        return False

    def conclude(self, spec: CallSpec, sample: Sample, first: Prepared, second: Prepared | Disabled) -> bool:
        """Whether the second tier takes the first one's place. Only graphs are timed closely enough to tell a loss."""
        reason = second.faults[-1] if isinstance(second, Disabled) else None
        if isinstance(second, Prepared) and first.graphs and second.graphs and spec.options.backend == "auto":
            compiled, plain = _milliseconds(spec, sample, second), self._forecast.graph_ms
            if not 0 < compiled < plain:  # only then is it worth the memory to capture the first tier again
                plain = _milliseconds(spec, sample, first)
            reason = Code.COMPILED_NO_FASTER(compiled, plain) if second.is_compiled and 0 < plain < compiled else None
        self._machine.move(Ended(reason), reason or "it is prepared")
        if reason is None and isinstance(second, Prepared) and second.is_compiled:
            earlier_runs.save(CachedTier(self._loading_seconds, self._forecast.step_ms), self._setup)
        return reason is None

    def is_due(self) -> bool:
        """Whether the trainer's process has something to do for it."""
        if isinstance(self.state, Compiling):
            return all(job.done() for job in self._jobs)
        return not isinstance(self.state, Ended)

    @with_deep_stack
    def advance(self, spec: CallSpec, sample: Sample, first_tier: Prepared) -> None:
        """By one forward pass, which changes nothing."""
        if isinstance(self.state, Compiling):
            if any(job.result() is Outcome.CRASHED for job in self._jobs):
                self._machine.move(Ended(Code.WORKER_CRASHED()), Code.WORKER_CRASHED())
                return
            self.builder = self._new_builder()  # the compilers so far hold the graphs as traced
            self._rounds, self._has_missed, self._loading_seconds = self._rounds + 1, False, 0.0
            self._machine.move(Loading(), f"{len(self._jobs)} jobs are done")
        began, is_traced = time.monotonic(), self._pass(spec, sample, first_tier)
        self._loading_seconds += time.monotonic() - began
        if not is_traced:
            return
        if self._has_missed:
            self._machine.move(Compiling(), f"{len(self._jobs)} jobs")
        else:
            self._machine.move(Ready(), "all is traced")

    def _pass(self, spec: CallSpec, sample: Sample, first_tier: Prepared) -> bool:
        """Whether nothing is left to trace. After a failure nothing is, and the preparation finds the fallback."""
        is_whole, device = spec.prefers_fullgraph and FULLGRAPH not in self.failed, self._context.device
        config = FULLGRAPH if is_whole else replace(first_tier.config, compiler=True)
        self._context.memory.make_room()
        before, deadline = Snapshot(spec.state, device), time.monotonic() + policy.TRACING_SECONDS
        budget = TracingBudget(lambda: time.monotonic() > deadline)
        try:
            with capture.returning_memory(device), budget.in_force():
                self._forward(self.builder.build(spec, config).program, sample, first_tier)
        except Exception as error:
            reason = Code.ERROR.caught(error)
            spec.analysis.guard.roll_back()
            if is_whole:
                self.failed[FULLGRAPH] = reason
            return not is_whole
        finally:
            before.restore()
        spec.analysis.guard.refresh()  # libraries fill caches while they are traced
        return not budget.has_skipped

    def _forward(self, program: Program, sample: Sample, first_tier: Prepared) -> None:
        """As the preparation will run it, so that Dynamo's guards hold there."""
        tensors, has_graphs = sample.inputs.tensors, first_tier.graphs or first_tier.later_graphs
        with ExitStack() as stack:
            for context in program.dry_runs:
                stack.enter_context(context())
            if first_tier.graphs:
                stack.enter_context(first_tier.graphs.constants.on_capturing())
            stack.enter_context(tracing_quietly())
            stack.enter_context(saving_nothing())
            program.before_call()
            program.forward(static_copies(tensors) if has_graphs else tensors, sample.inputs.structure)

    def _new_builder(self) -> ProgramBuilder:
        """Dynamo may keep a compiler for good, and that must not keep the run alive."""
        reference = weakref.WeakMethod(self._take)

        def take(*offer: Any) -> bool:
            return (method := reference()) is not None and method(*offer)

        return self._context.builder.with_new_compilers(partial(inductor.handing_over, take))

    def _take(self, module: fx.GraphModule, options: Mapping[str, Any], miss: Miss) -> bool:
        """Whether a graph that the cache lacks is left to a later round. Otherwise the trainer compiles it now."""
        is_taken = isinstance(self.state, Tracing)
        with swallowing(Exception, "a graph cannot be sent to a worker"):
            job = Job.of(miss, module, options)
            if self._rounds < policy.MAX_COMPILE_ROUNDS and not self._was_in_vain(job):
                self._jobs[self._context.workers.submit(job)], is_taken = job, True
        self._has_missed |= is_taken
        if is_taken and self.has_code:
            self._machine.move(Compiling(), "a new size or branch needs other code")
        return is_taken

    def _was_in_vain(self, job: Job) -> bool:
        """At other dynamic sizes, a graph that is cached may need other code under the same key."""
        done = ((earlier, future.result()) for future, earlier in self._jobs.items() if future.done())
        return any(each == job if outcome is Outcome.CACHED else each.key == job.key for each, outcome in done)


def _setup(context: Context, spec: CallSpec) -> object:
    """What its code is for. If two calls are mistaken for each other, Inductor's cache still tells them apart."""
    work = spec.analysis.profile.whole
    region = spec.path, type(spec.method.module).__name__, work.operators, None if spec.dynamic else work.sizes
    return environment(context.device), torch.compiler.config.cache_key_tag, region, spec.options, spec.global_state


def _milliseconds(spec: CallSpec, sample: Sample, prepared: Prepared) -> float:
    """0 if it is not known."""
    with swallowing(Exception, "a tier cannot be timed"):
        return stopwatch.prepared_ms(spec, sample, prepared)
    return 0.0
