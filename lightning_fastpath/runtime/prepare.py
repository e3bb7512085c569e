"""Finds the fastest way to run a call that agrees with eager: build, compile, verify, capture, and verify again."""

import random
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial

import torch
from torch import Tensor

from lightning_fastpath._compat.cuda import is_refused_synchronization
from lightning_fastpath._compat.profiler import named_range
from lightning_fastpath.analysis.effects import MatmulProbe
from lightning_fastpath.backends import NO_COMPILER, backend_name
from lightning_fastpath.compile.program import DirectResult, Program
from lightning_fastpath.compile.spec import FULLGRAPH, CallSpec, CompileConfig, Sample
from lightning_fastpath.compile.warm_up import compile_program
from lightning_fastpath.core.log import log_swallowed
from lightning_fastpath.core.pytree import Structure
from lightning_fastpath.core.reasons import Code, Reason
from lightning_fastpath.core.snapshot import Snapshot
from lightning_fastpath.cudagraphs import capture, graphs
from lightning_fastpath.cudagraphs.buffers import static_copies
from lightning_fastpath.cudagraphs.constants import CaptureConstants, WaitProbe, constants_to_try
from lightning_fastpath.cudagraphs.graphs import CUDAGraphs, capture_program
from lightning_fastpath.runtime.context import Context
from lightning_fastpath.runtime.states import Disabled, Failures
from lightning_fastpath.verify.verifier import Mismatch, Verdict, Verifier


@dataclass(frozen=True)
class Prepared:
    """A verified program."""

    program: Program
    config: CompileConfig
    is_compiled: bool = False
    dtypes: frozenset[torch.dtype] = frozenset()  # of its matmuls
    verdict: Verdict = field(default_factory=Verdict)
    graphs: CUDAGraphs | None = None
    capturable_subgraph: int | None = None  # of a dynamic program, whose CUDA graphs come later
    faults: tuple[Reason, ...] = ()  # what was wanted and did not work
    declined: Mapping[str, Reason] = field(default_factory=dict)  # what "auto" left out


def prepare(
    context: Context, spec: CallSpec, sample: Sample, failures: Failures
) -> tuple[Prepared | Disabled, Failures]:
    """It changes no entry. Weights, gradients, buffers and the random state are left as they were."""
    python_random, preparation = random.getstate(), _Preparation(context, spec, sample, failures)
    try:
        with named_range(f"prepare {spec.path}"):
            return preparation.run(), preparation.failures()
    finally:
        random.setstate(python_random)


class _Preparation:
    """Tries one config after another, and keeps note of what each fallback has cost."""

    def __init__(self, context: Context, spec: CallSpec, sample: Sample, known: Failures) -> None:
        self._context, self._spec, self._sample, self._known = context, spec, sample, known
        self._build = lru_cache(maxsize=1)(partial(context.builder.build, spec))
        self._failed = dict(known.configs)
        self._faults: list[Reason] = []
        self._declined: dict[str, Reason] = {}

    def failures(self) -> Failures:
        return replace(self._known, configs=self._failed)

    def run(self) -> Prepared | Disabled:
        spec, has_compiler = self._spec, backend_name(self._spec.options.backend) != NO_COMPILER
        wants_graph = not spec.dynamic and self._may_capture(self._known.capture)
        try:
            verifier = Verifier(spec, self._sample, self._context.device)
        except Exception as error:  # the eager call that follows raises it again if it is the user's own
            return self._disabled(Code.REFERENCE_FAILED.caught(error, spec.options.strict))
        best = FULLGRAPH if has_compiler and spec.prefers_fullgraph else CompileConfig(has_compiler, wants_graph)
        build = self._build(best)
        rewrites, layout, demanded = build.rewrites, build.layout_rewrites, build.demanded
        del build  # its copies of the weights must not outlive its attempt
        for config in _fallback_order(best, rewrites, layout):
            if config in self._failed:
                continue
            try:
                prepared = self._with_graph(config, verifier) if wants_graph else None
                if prepared is None:
                    wants_graph = False
                    prepared = self._verified(config, verifier)
            except Exception as error:
                self._failed[config] = self._explain(error)
                continue
            self._declined.update(self._build(prepared.config).declined)
            if spec.dynamic:
                prepared = self._with_later_graphs(prepared, verifier)
            self._note_fallbacks(best, prepared, optional=layout - demanded)
            return replace(prepared, faults=tuple(self._faults), declined=self._declined)
        return self._disabled(Code.UNTOUCHED(next(iter(self._failed.values()))))

    def _verified(self, config: CompileConfig, verifier: Verifier, told: CaptureConstants | None = None) -> Prepared:
        """Build, compile and verify. ``told`` is what the capture that follows will tell the code."""
        program, sample, probe = self._build(config).program, self._sample, MatmulProbe()
        if config.cuda_graph:  # compiled code is tied to strides, so it has to meet inputs like the graph's own
            sample = replace(sample, inputs=replace(sample.inputs, tensors=static_copies(sample.inputs.tensors)))

        def forward(_: list[Tensor], structure: Structure) -> DirectResult:
            with probe:
                return program.forward(sample.inputs.tensors, structure)

        with told.on_capturing() if told else nullcontext():
            compile_program(program, self._spec, sample)
            if config.compiler:
                unreached = verifier.unreached(program) if self._may_drop_zero_gradients(config) else frozenset()
                program.specialize(sample.used_outputs, unreached)
            verdict = verifier.check(program, forward)
        if not config.cuda_graph:
            program.seal()
        return Prepared(program, config, program.last_subgraph is not None, frozenset(probe.dtypes), verdict)

    def _with_graph(self, config: CompileConfig, verifier: Verifier) -> Prepared | None:
        """None if the program is right, but cannot be replayed."""
        for constants in constants_to_try(self._spec.analysis.effects):
            prepared = self._verified(replace(config, cuda_graph=True), verifier, constants)
            captured = self._captured(prepared, verifier, constants)
            if isinstance(captured, Prepared):
                prepared.program.seal()
                return captured
            obstacle = captured
        self._may_capture(obstacle, expected=obstacle.code is Code.WAITS_FOR_DEVICE)
        return None

    def _captured(self, prepared: Prepared, verifier: Verifier, constants: CaptureConstants) -> Prepared | Reason:
        """Capture, and verify the replay."""
        try:
            if self._spec.analysis.effects.reads_values and self._waits(prepared.program, constants):
                return Code.WAITS_FOR_DEVICE()
            cuda_graphs = capture_program(prepared.program, self._spec, self._sample, self._context.memory, constants)
            verdict = verifier.check_replay(prepared.program, cuda_graphs.replay)
        except Exception as error:
            cause = self._explain(error)
            waits = replace(Code.WAITS_FOR_DEVICE(), error=cause.error)
            return waits if is_refused_synchronization(error) else Code.CAPTURE_FAILED(cause)
        return replace(
            prepared, graphs=cuda_graphs, verdict=verdict._replace(doubt=prepared.verdict.doubt or verdict.doubt)
        )

    def _waits(self, program: Program, constants: CaptureConstants) -> bool:
        before, probe = Snapshot(self._spec.state, program.device), WaitProbe(constants)
        try:
            program.before_call()
            with constants.on_capturing(), probe:
                program.forward(static_copies(self._sample.inputs.tensors), self._sample.inputs.structure)
        finally:
            before.restore()
        return probe.waits

    def _with_later_graphs(self, prepared: Prepared, verifier: Verifier) -> Prepared:
        """Find out whether a dynamic program can be replayed. The graph is not kept: its shape may never come back."""
        obstacle = self._known.capture or (None if prepared.config.fullgraph else Code.DYNAMIC_WITHOUT_FULLGRAPH())
        if not self._may_capture(obstacle):
            return prepared
        subgraph = prepared.program.last_subgraph
        with torch.compiler.set_stance("fail_on_recompile"):
            captured = self._captured(prepared, verifier, CaptureConstants())
        if isinstance(captured, Reason):
            self._may_capture(captured)
        else:
            prepared = replace(prepared, capturable_subgraph=subgraph)
        del captured
        capture.make_space(self._context.device)
        return prepared

    def _may_capture(self, obstacle: Reason | None, expected: bool = True) -> bool:
        spec = self._spec
        if spec.options.cuda_graphs is False:
            return False
        obstacle = graphs.why_no_graphs(spec.global_state.device_type) or obstacle or spec.analysis.graph_obstacle
        if obstacle and expected and spec.options.cuda_graphs == "auto":
            self._declined["cuda_graphs"] = obstacle
        elif obstacle:
            self._faults.append(Code.WITHOUT_GRAPH(obstacle))
        return obstacle is None

    def _may_drop_zero_gradients(self, config: CompileConfig) -> bool:
        """On another path they could be real ones. A CUDA graph or a fullgraph has no Python that could take one."""
        has_spare_outputs = self._sample.used_outputs != self._spec.analysis.differentiable_outputs
        return config.cuda_graph or config.fullgraph or (has_spare_outputs and not self._spec.may_branch)

    def _note_fallbacks(self, best: CompileConfig, prepared: Prepared, optional: frozenset[str]) -> None:
        """To lose only ``optional`` rewrites is no fault."""
        config, backend = prepared.config, backend_name(self._spec.options.backend)
        if best.compiler and not config.compiler:
            self._faults.append(Code.WITHOUT_BACKEND(backend, self._last_failure(compiler=True)))
        elif best.compiler and not prepared.is_compiled:
            self._faults.append(Code.WITHOUT_BACKEND(backend, Code.NOTHING_TRACED()))
        elif best.fullgraph and not config.fullgraph:
            self._declined["compiling it whole"] = self._failed[best]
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


def _fallback_order(best: CompileConfig, rewrites: frozenset[str], layout: frozenset[str]) -> Iterator[CompileConfig]:
    """From the best to the plainest. The layout goes first, because a ``view`` in the model can forbid it."""
    if best.fullgraph:
        yield best
    for compiler in dict.fromkeys([best.compiler, False]):
        for without in dict.fromkeys([frozenset(), layout, rewrites]):
            yield CompileConfig(compiler, without=without)
