"""Finds the fastest way to run a call that agrees with eager: build, compile, verify, capture, and verify again."""

import random
import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial

import torch
from torch import Tensor

from lightning_fastpath._compat.cuda import is_refused_synchronization
from lightning_fastpath._compat.profiler import named_range
from lightning_fastpath.analysis import host
from lightning_fastpath.analysis.effects import MatmulProbe
from lightning_fastpath.backends import backend_name
from lightning_fastpath.compile.blocks import TracingBudget
from lightning_fastpath.compile.builder import ProgramBuilder, eager_program
from lightning_fastpath.compile.program import DirectResult, Program
from lightning_fastpath.compile.spec import FULLGRAPH, CallSpec, CompileConfig, Sample
from lightning_fastpath.compile.warm_up import Forward, compile_program, run_sample, timed_calls
from lightning_fastpath.core.log import log_swallowed, swallowing
from lightning_fastpath.core.pytree import Structure
from lightning_fastpath.core.reasons import Code, Reason
from lightning_fastpath.core.snapshot import Snapshot
from lightning_fastpath.cudagraphs import capture, graphs
from lightning_fastpath.cudagraphs.breaks import OtherValues
from lightning_fastpath.cudagraphs.buffers import static_copies
from lightning_fastpath.cudagraphs.constants import CaptureConstants, ReadProbe
from lightning_fastpath.cudagraphs.graphs import CUDAGraphs, capture_program
from lightning_fastpath.runtime.context import Context
from lightning_fastpath.runtime.states import Disabled, Failures
from lightning_fastpath.verify.verifier import Mismatch, Verdict, Verifier


@dataclass(frozen=True)
class LaterGraphs:
    """Of a program that can branch. One call has been verified from a graph, and others may get theirs."""

    verified: Hashable  # its operators and its compiled code
    used: tuple[bool, ...]  # the outputs that get a gradient
    direct_ms: float
    graph_ms: float


@dataclass(frozen=True)
class Prepared:
    """A verified program."""

    program: Program
    config: CompileConfig
    is_compiled: bool = False
    dtypes: frozenset[torch.dtype] = frozenset()  # of its matmuls
    verdict: Verdict = field(default_factory=Verdict)
    graphs: CUDAGraphs | None = None
    later_graphs: LaterGraphs | None = None
    faults: tuple[Reason, ...] = ()  # what was wanted and did not work
    declined: Mapping[str, Reason] = field(default_factory=dict)  # what "auto" left out


class Postponed(Exception):
    """A preparation has stopped after a program's first run. What that has compiled stays compiled."""


def prepare(
    context: Context,
    spec: CallSpec,
    sample: Sample,
    failures: Failures,
    builder: ProgramBuilder | None = None,
    postpones: Callable[[float], bool] = lambda seconds: False,
) -> tuple[Prepared | Disabled, Failures]:
    """It changes no entry. Weights, gradients, buffers and the random state are left as they were.

    Raises Postponed if ``postpones`` says so, given the seconds that a program's first run has taken.
    """
    python_random = random.getstate()
    preparation = _Preparation(context, spec, sample, failures, builder or context.builder, postpones)
    try:
        with named_range(f"prepare {spec.path}"):
            return preparation.run(), preparation.failures()
    finally:
        random.setstate(python_random)


class _Preparation:
    """Tries one config after another, and keeps note of what each fallback has cost."""

    def __init__(
        self,
        context: Context,
        spec: CallSpec,
        sample: Sample,
        known: Failures,
        builder: ProgramBuilder,
        postpones: Callable[[float], bool],
    ) -> None:
        self._postpones = postpones
        self._context, self._spec, self._sample, self._known = context, spec, sample, known
        self._build = lru_cache(maxsize=1)(partial(builder.build, spec))
        self._failed = dict(known.configs)
        self._faults: list[Reason] = []
        self._declined: dict[str, Reason] = {}

    def failures(self) -> Failures:
        return replace(self._known, configs=self._failed)

    def run(self) -> Prepared | Disabled:
        spec, has_compiler = self._spec, self._spec.wants_compiler
        wants_graphs = self._may_capture(self._known.capture)
        try:
            constants = self._constants_for_one_graph() if wants_graphs else None
            verifier = Verifier(spec, self._sample, self._context.device)
        except Exception as error:  # the eager call that follows raises it again if it is the user's own
            return self._disabled(Code.REFERENCE_FAILED.caught(error, spec.options.strict))
        best = FULLGRAPH if has_compiler and spec.prefers_fullgraph else CompileConfig(has_compiler, bool(constants))
        build = self._build(best)
        rewrites, layout, demanded = build.rewrites, build.layout_rewrites, build.demanded
        del build  # its copies of the weights must not outlive its attempt
        for config in _fallback_order(best, rewrites, layout, spec):
            if config in self._failed:
                continue
            try:
                prepared = self._with_graph(config, verifier, constants) if constants else None
                if prepared is None:
                    wants_graphs &= self._known.capture is None
                    constants = None
                    prepared = self._verified(config, verifier, has_static_inputs=wants_graphs)
            except Postponed:
                raise
            except Exception as error:
                self._failed[config] = self._explain(error)
                continue
            self._declined.update(self._build(prepared.config).declined)
            if wants_graphs and not prepared.graphs:
                prepared = self._with_later_graphs(prepared, verifier)
            self._note_fallbacks(best, prepared, optional=layout - demanded)
            return replace(prepared, faults=tuple(self._faults), declined=self._declined)
        return self._disabled(Code.UNTOUCHED(next(iter(self._failed.values()))))

    def _verified(
        self, config: CompileConfig, verifier: Verifier, has_static_inputs: bool, told: CaptureConstants | None = None
    ) -> Prepared:
        """Build, compile and verify. ``told`` is what the capture that follows will tell the code."""
        program, sample, probe = self._build(config).program, self._sample, MatmulProbe()
        if has_static_inputs:  # compiled code is tied to strides, so it has to meet inputs like the graph's own
            sample = replace(sample, inputs=replace(sample.inputs, tensors=static_copies(sample.inputs.tensors)))

        def forward(_: list[Tensor], structure: Structure) -> DirectResult:
            with probe:
                return program.forward(sample.inputs.tensors, structure)

        with told.on_capturing() if told else nullcontext():
            began = time.monotonic()
            with (budget := TracingBudget(lambda: self._postpones(time.monotonic() - began))).in_force():
                compile_program(program, self._spec, sample)
            if budget.is_late():
                raise Postponed
            if config.compiler:
                unreached = verifier.unreached(program) if self._may_drop_zero_gradients(config) else frozenset()
                program.specialize(sample.used_outputs, unreached)
            verdict = verifier.check(program, forward)
        if not config.cuda_graph:
            program.seal()
        return Prepared(program, config, program.last_subgraph is not None, frozenset(probe.dtypes), verdict)

    def _constants_for_one_graph(self) -> CaptureConstants | None:
        """None if shapes, or values that the host reads, can lead down other paths."""
        spec, effects = self._spec, self._spec.analysis.effects
        if spec.dynamic or not effects.reads_data:
            return None if spec.dynamic else CaptureConstants.as_in_eager(effects)
        if not effects.asks_about_capture or effects.host.inputs or effects.host.tensors:
            return None
        told, probe, inputs = CaptureConstants.in_a_capture(effects), ReadProbe(), self._sample.inputs
        before = Snapshot(spec.state, self._context.device)
        try:
            with told.on_capturing(), probe, told.on_values(), host.hearing_exports(probe.note_export):
                eager_program(spec, self._context.device).forward(inputs.tensors, inputs.structure)
        finally:
            before.restore()
        return None if probe.reads else told

    def _with_graph(self, config: CompileConfig, verifier: Verifier, constants: CaptureConstants) -> Prepared | None:
        """None if one graph does not do."""
        try:
            prepared = self._verified(replace(config, cuda_graph=True), verifier, True, constants)
        except Mismatch as mismatch:
            if not constants.is_capturing:
                raise
            log_swallowed("its path for a capture differs from eager's own", mismatch)
            return None
        if (captured := self._captured(prepared, verifier, constants)) is not None:
            prepared.program.seal()
        return captured

    def _with_later_graphs(self, prepared: Prepared, verifier: Verifier) -> Prepared:
        """Find out whether the program can be replayed. The graph is not kept: its shape may never come back."""
        program, analysis = prepared.program, self._spec.analysis
        verified = analysis.profile.path, program.last_subgraph
        with torch.compiler.set_stance("fail_on_recompile"):
            captured = self._captured(prepared, verifier, CaptureConstants.as_in_eager(analysis.effects))
        if captured and captured.graphs:
            graph_ms = self._time(program, captured.graphs.replay)
            captured.graphs.release()
            direct_ms = self._time(
                program, lambda tensors, structure: program.forward(static_copies(tensors), structure)
            )
            prepared = replace(
                prepared, later_graphs=LaterGraphs(verified, self._sample.used_outputs, direct_ms, graph_ms)
            )
        del captured
        capture.make_space(self._context.device)
        return prepared

    def _captured(self, prepared: Prepared, verifier: Verifier, constants: CaptureConstants) -> Prepared | None:
        """Capture, and verify the replay."""
        try:
            cuda_graphs = capture_program(prepared.program, self._sample, self._context.memory, constants)
            verdict = verifier.check_replay(prepared.program, cuda_graphs.replay)
        except Exception as error:
            cause = self._explain(error)
            if isinstance(error, OtherValues):
                obstacle = Code.VALUES_VARY()
            elif is_refused_synchronization(error):
                obstacle = replace(Code.WAITS_FOR_DEVICE(), error=cause.error)
            else:
                obstacle = Code.CAPTURE_FAILED(cause)
            self._known = replace(self._known, capture=obstacle)
            self._may_capture(obstacle)
            return None
        return replace(
            prepared, graphs=cuda_graphs, verdict=verdict._replace(doubt=prepared.verdict.doubt or verdict.doubt)
        )

    def _time(self, program: Program, forward: Forward) -> float:
        """In milliseconds. Never 0, which would say that there is no graph."""

        def call() -> None:
            with swallowing(OtherValues, "a call that is timed has read other values"):
                run_sample(program, forward, self._sample)

        return next(timed_calls(call, self._spec, program.device)).total_ms

    def _may_capture(self, obstacle: Reason | None) -> bool:
        spec = self._spec
        if spec.options.cuda_graphs is False:
            return False
        obstacle = graphs.why_no_graphs(spec.global_state.device_type) or obstacle or spec.analysis.graph_obstacle
        is_error = obstacle is not None and obstacle.code in (Code.CAPTURE_FAILED, Code.LATER_CAPTURE_FAILED)
        if obstacle and not is_error and spec.options.cuda_graphs == "auto":
            self._declined["cuda_graphs"] = obstacle
        elif obstacle:
            self._faults.append(Code.WITHOUT_GRAPH(obstacle))
        return obstacle is None

    def _may_drop_zero_gradients(self, config: CompileConfig) -> bool:
        """On another path they could be real ones. A CUDA graph or a fullgraph has no Python that could take one."""
        analysis = self._spec.analysis
        has_spare = self._sample.used_outputs != analysis.differentiable_outputs or bool(analysis.idle_inputs)
        return config.cuda_graph or config.fullgraph or (has_spare and not self._spec.may_branch)

    def _note_fallbacks(self, best: CompileConfig, prepared: Prepared, optional: frozenset[str]) -> None:
        """To lose only ``optional`` rewrites is no fault."""
        config, backend = prepared.config, backend_name(self._spec.options.backend)
        if best.compiler and not config.compiler:
            self._faults.append(Code.WITHOUT_BACKEND(backend, self._last_failure(compiler=True)))
        elif best.compiler and not prepared.is_compiled:
            self._faults.append(Code.WITHOUT_BACKEND(backend, Code.NOTHING_TRACED()))
        elif best.fullgraph and not config.fullgraph:
            self._declined["compiling it whole"] = self._failed[best]
        if not config.shell:
            self._declined["compiling the code around its blocks"] = self._failed[CompileConfig(compiler=True)]
        if config.without:
            cause = self._last_failure(config.compiler)
            if config.without <= optional:
                self._declined.update(dict.fromkeys(sorted(config.without), cause))
            else:
                self._faults.append(Code.WITHOUT_REWRITES(", ".join(sorted(config.without)), cause))

    def _last_failure(self, compiler: bool) -> Reason:
        return [cause for config, cause in self._failed.items() if config.compiler == compiler][-1]

    def _disabled(self, reason: Reason) -> Disabled:
        return Disabled((*self._faults, reason), self._declined)

    def _explain(self, error: Exception) -> Reason:
        keep = self._spec.options.strict
        if not isinstance(error, Mismatch):
            return Code.ERROR.caught(error, keep)
        log_swallowed(error.reason, error)
        return replace(error.reason, error=error if keep else None)


def _fallback_order(
    best: CompileConfig, rewrites: frozenset[str], layout: frozenset[str], spec: CallSpec
) -> Iterator[CompileConfig]:
    """From the best to the plainest. The layout goes first, because a ``view`` in the model can forbid it."""
    if best.fullgraph:
        yield best
    withouts = dict.fromkeys([frozenset[str](), layout, rewrites])
    if best.compiler:
        yield from (CompileConfig(compiler=True, without=each) for each in withouts)
        if spec.shell:
            yield from (CompileConfig(compiler=True, without=each, shell=False) for each in withouts)
    yield from (CompileConfig(without=each) for each in withouts)
