"""Finds the fastest recipe that works for a call, by trying one after another on the user's batch."""

import random
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial

import torch

from lightning_fastpath.analysis.call import CallInputs
from lightning_fastpath.analysis.effects import MatmulProbe
from lightning_fastpath.backends import NO_COMPILER, backend_name
from lightning_fastpath.compile.blocks import COMPILED_BLOCKS
from lightning_fastpath.compile.builder import FULLGRAPH, Build, CallSpec, CompileConfig, ProgramBuilder
from lightning_fastpath.compile.program import DirectResult, Program
from lightning_fastpath.cudagraphs import capture, graphs
from lightning_fastpath.cudagraphs.buffers import static_copies
from lightning_fastpath.cudagraphs.constants import CaptureConstants, answers_to_try
from lightning_fastpath.errors import summarize
from lightning_fastpath.verify.verifier import Mismatch, Verifier

_LAYOUT = frozenset({"channels_last"})
_CHANGING = "its input sizes or Python attributes keep changing, and it is not one piece of compiled code"
_WAITS = "synchronizing CUDA operation"


@dataclass
class Outcome:
    program: Program | None = None  # None: the region stays untouched
    replayer: graphs.Replayer | None = None
    replayable_piece: int | None = None  # of a program for any size, whose graphs come later
    dtypes: set[torch.dtype] = field(default_factory=set)
    difference: float | None = None
    declined: dict[str, str] = field(default_factory=dict)  # what "auto" left out, and why
    faults: list[str] = field(default_factory=list)  # what was wanted and did not work

    @property
    def compiled(self) -> bool:
        return self.program is not None and self.program.counts[COMPILED_BLOCKS] > 0


class _GraphFault(Exception):
    """The program is right, but it cannot be replayed."""

    def __init__(self, error: Exception) -> None:
        self.is_expected = _WAITS in str(error)
        waits = "it waits for the device, as .item() does"
        super().__init__(waits if self.is_expected else f"capture failed: {_explain(error)}")


def run_trial(
    builder: ProgramBuilder,
    subject: CallSpec,
    arguments: CallInputs,
    used: tuple[bool, ...],
    no_graph: str | None,
    failures: dict[CompileConfig, str],
) -> Outcome:
    """``used`` says which outputs get a gradient. ``no_graph`` and ``failures`` are known from earlier calls."""
    python_random = random.getstate()
    try:
        return _Trial(builder, subject, arguments, used).run(no_graph, failures)
    finally:
        random.setstate(python_random)


class _Trial:
    def __init__(
        self, builder: ProgramBuilder, subject: CallSpec, arguments: CallInputs, used: tuple[bool, ...]
    ) -> None:
        self._builder, self._subject, self._arguments, self._used = builder, subject, arguments, used
        self._outcome = Outcome()
        self._build = lru_cache(maxsize=1)(partial(builder.build, subject))

    def run(self, no_graph: str | None, failures: dict[CompileConfig, str]) -> Outcome:
        outcome, options = self._outcome, self._subject.options
        graph = not self._subject.dynamic and self._may_capture(no_graph)
        try:
            verifier = Verifier(self._builder, self._subject, self._arguments, self._used)
        except Exception as error:  # the eager call that follows raises it again if it is the user's own
            outcome.faults.append(f"it could not be tried out ({summarize(error)})")
            return outcome

        compiles = backend_name(options.backend) != NO_COMPILER
        first = FULLGRAPH if compiles and self._subject.prefers_fullgraph else CompileConfig(compiles, graph)
        for config in _ladder(first, self._build(first).rewrites):
            if config in failures:
                continue
            try:
                if graph:
                    try:
                        build = self._attempt_graph(config, verifier)
                    except _GraphFault as fault:
                        graph = self._may_capture(str(fault), fault.is_expected)
                if not graph:
                    build = self._attempt(config, verifier)
            except Exception as error:
                failures[config] = _explain(error)
                continue
            outcome.declined.update(build.declined)
            if self._subject.dynamic and self._may_capture(no_graph or (None if config.fullgraph else _CHANGING)):
                self._try_replaying(build.program, verifier)
            self._note_steps_down(first, config, failures)
            return outcome
        outcome.faults.append(f"it is left untouched: {next(iter(failures.values()))}")
        return outcome

    def _note_steps_down(self, first: CompileConfig, config: CompileConfig, failures: dict[CompileConfig, str]) -> None:
        outcome, options = self._outcome, self._subject.options
        unused = f"{backend_name(options.backend)} is not used"
        if first.compiler and not config.compiler:
            outcome.faults.append(f"{unused}: {[cause for failed, cause in failures.items() if failed.compiler][-1]}")
        elif first.compiler and not outcome.compiled:
            outcome.faults.append(f"{unused}: Dynamo found nothing in it that it could trace")
        elif first.fullgraph and not config.fullgraph:
            outcome.declined["compiling it whole"] = failures[first]
        if config.without:
            cause = [cause for failed, cause in failures.items() if failed.compiler == config.compiler][-1]
            if config.without == _LAYOUT and options.channels_last == "auto":
                outcome.declined["channels_last"] = cause
            else:
                outcome.faults.append(f"it runs without {', '.join(sorted(config.without))}: {cause}")

    def _may_capture(self, obstacle: str | None, expected: bool = True) -> bool:
        subject = self._subject
        if subject.options.cuda_graphs is False:
            return False
        obstacle = graphs.why_no_graphs(subject.global_state.device_type) or obstacle or subject.analysis.graph_obstacle
        if obstacle and expected and subject.options.cuda_graphs == "auto":
            self._outcome.declined["cuda_graphs"] = obstacle
        elif obstacle:
            self._outcome.faults.append(f"it runs without a CUDA graph: {obstacle}")
        return obstacle is None

    def _attempt_graph(self, config: CompileConfig, verifier: Verifier) -> Build:
        *preferred, last = answers_to_try(self._subject.analysis.effects)
        for answers in preferred:
            with suppress(_GraphFault):
                return self._attempt(config, verifier, answers)
        return self._attempt(config, verifier, last)

    def _attempt(self, config: CompileConfig, verifier: Verifier, answers: CaptureConstants | None = None) -> Build:
        """With ``answers``, it is captured too."""
        config = replace(config, graph=answers is not None)
        build = self._build(config)
        program, spec, probe = build.program, self._arguments.spec, MatmulProbe()
        # Compiled code is tied to strides, so a graph's rehearsal takes inputs like the graph's own.
        tensors = static_copies(self._arguments.tensors) if config.graph else self._arguments.tensors
        if config.compiler:
            program.tied_to = self._used
            if self._may_drop_zero_gradients(config):
                program.ledger.unreached = verifier.unreached(program)

        def rehearse() -> DirectResult:
            with probe:
                return program.start(tensors, spec)

        with answers.on_capturing() if answers else nullcontext():
            verifier.check(program, rehearse, first_run=True)
        if answers:
            self._outcome.replayer = self._verified_replayer(program, verifier, answers)
        program.ledger.on_trial = False
        self._outcome.program, self._outcome.dtypes = program, probe.dtypes
        self._outcome.difference = verifier.difference
        return build

    def _may_drop_zero_gradients(self, config: CompileConfig) -> bool:
        """On another path they could be real ones. A graph or a whole piece has no Python that could take one."""
        has_spare_outputs = self._used != self._subject.analysis.differentiable_outputs
        return config.graph or config.fullgraph or (has_spare_outputs and not self._subject.may_branch)

    def _verified_replayer(self, program: Program, verifier: Verifier, answers: CaptureConstants) -> graphs.Replayer:
        replayer = graphs.Replayer(program, self._builder.memory, self._used, answers)
        try:
            verifier.check(program, partial(replayer.start, self._arguments.tensors, self._arguments.spec), False)
        except Exception as error:
            replayer.release()
            raise _GraphFault(error) from None
        return replayer

    def _try_replaying(self, program: Program, verifier: Verifier) -> None:
        """The graph is not kept: this size may never come back."""
        piece = program.ledger.last_piece
        try:
            with torch.compiler.set_stance("fail_on_recompile"):
                self._verified_replayer(program, verifier, CaptureConstants()).release()
            self._outcome.replayable_piece = piece
        except _GraphFault as fault:
            self._may_capture(str(fault))
        capture.make_space(self._builder.device)


def _ladder(first: CompileConfig, rewrites: frozenset[str]) -> Iterator[CompileConfig]:
    """Recipes from the best to the plainest. The layout goes first, because a ``view`` in the model can forbid it."""
    if first.fullgraph:
        yield first
    for compiler in dict.fromkeys([first.compiler, False]):
        for without in dict.fromkeys([frozenset(), rewrites & _LAYOUT, rewrites]):
            yield CompileConfig(compiler, False, without)


def _explain(error: Exception) -> str:
    return str(error) if isinstance(error, Mismatch) else summarize(error)
