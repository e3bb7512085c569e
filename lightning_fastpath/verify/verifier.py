"""Runs a program on the user's batch and compares it with eager: end to end, and block by block where that is blunt."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from lightning_fastpath.compile.program import Program
from lightning_fastpath.compile.spec import CallSpec, Sample
from lightning_fastpath.compile.warm_up import Forward
from lightning_fastpath.core.log import swallowing
from lightning_fastpath.core.reasons import Code, Reason
from lightning_fastpath.verify import rounding
from lightning_fastpath.verify.boundaries import Forcing, Recording, Watching
from lightning_fastpath.verify.numerics import Findings, Noise, relative_difference
from lightning_fastpath.verify.rounding import Nudge
from lightning_fastpath.verify.runs import Results, SampleRuns
from lightning_fastpath.verify.sketches import Sketches

_OPPOSED_PAIRS = 3  # of eager runs, at most, before a program is refused
_ENDS, _BOUNDARIES = ("forward", "backward", "buffers"), ("block_outputs", "block_gradients")  # fields of Results


class Mismatch(Exception):
    """A program does not compute what eager computes."""

    def __init__(self, reason: Reason) -> None:
        super().__init__(str(reason))
        self.reason = reason


class Verdict(NamedTuple):
    """On a program that was not refused."""

    difference: float | None = None  # from eager, relative. None with `verify=False`
    doubt: Reason | None = None  # why the check could not have told a wrong program from a right one


class _Baseline:
    """Eager's results in one kind of run, and its own rounding error there."""

    def __init__(self, reference: Results, run: Callable[[Nudge], Results], step: float, floor: float) -> None:
        self.reference, self._run, self._step, self._floor = reference, run, step, floor
        self._rerun = run(Nudge(step))
        self._opposed: list[tuple[Results, Results]] = []

    def judge(self, results: Results, expected: Results, groups: tuple[str, ...]) -> Findings:
        doubts = []
        for group in groups:
            actual, wanted = getattr(results, group), getattr(expected, group)
            opposed = [(getattr(first, group), getattr(second, group)) for first, second in self._opposed]
            floor = self._floor if group in ("backward", "block_gradients") else 0.0
            noise = Noise(getattr(self.reference, group), getattr(self._rerun, group), opposed, self._step, floor)
            findings = noise.judge(_in_common(actual, wanted) if group in _BOUNDARIES else actual, wanted)
            if findings.fault:
                return findings
            # An output or buffer of zeros is what it is. A gradient of zeros hides all that lies before it.
            if findings.doubt and (group == "backward" or findings.doubt.code is Code.TOO_NOISY):
                doubts.append(findings.doubt)
        return Findings(None, min(doubts, key=lambda doubt: doubt.code is not Code.TOO_NOISY, default=None))

    def verdict(self, results: Results, groups: tuple[str, ...]) -> Verdict:
        """Raises Mismatch."""
        while (findings := self.judge(results, self.reference, groups)).fault:
            if not self._add_opposed_pair():
                raise Mismatch(findings.fault)
        differences = (relative_difference(getattr(results, each), getattr(self.reference, each)) for each in _ENDS)
        return Verdict(max(differences), findings.doubt)

    def _add_opposed_pair(self) -> bool:
        """Its runs are compared only with each other, so that nothing a program has changed by now can excuse it."""
        if (draw := len(self._opposed) + 1) <= _OPPOSED_PAIRS:
            with swallowing(Exception, "eager cannot run again, so the mismatch stands"):  # a graph may have the memory
                self._opposed.append((self._run(Nudge(self._step, draw)), self._run(Nudge(-self._step, draw))))
        return len(self._opposed) == draw


class Verifier:
    def __init__(self, spec: CallSpec, sample: Sample, device: torch.device) -> None:
        """Runs the references, before any program can have changed something."""
        self._spec, self._runs = spec, SampleRuns(spec, sample, device)
        dtypes = {*spec.analysis.effects.matmul_work, *(weight.dtype for weight in self._runs.weights)}
        self._step = rounding.rounding_step(dtypes, device.type == "cuda" and any(spec.global_state.tf32))
        self._floor = rounding.underflow(dtypes)
        blocks = set(spec.blocks if spec.options.verify else ())
        self._blocks = {each: path for path, each in spec.method.module.named_modules() if path and each in blocks}
        run = partial(self._runs.eager, watch=partial(Watching, self._blocks))
        self._reference = run(Nudge())
        self._whole = _Baseline(self._reference, run, self._step, self._floor) if spec.options.verify else None
        self._by_blocks: tuple[Results, _Baseline, Verdict] | None = None  # of the last such check

    def unreached(self, program: Program) -> frozenset[int]:
        """Which of the program's gradients eager does not give."""
        names = self._runs.gradient_names(program)
        return frozenset(index for index, name in enumerate(names) if name not in self._reference.differentiated)

    def check(self, program: Program, forward: Forward) -> Verdict:
        """``forward`` runs the program directly. Raises Mismatch, or what it raises."""
        self._by_blocks = None
        blocks = {block: path for block, path in self._blocks.items() if block not in program.inlined}
        results = self._checked_run(program, forward, blocks)
        if self._whole is None:
            return Verdict()
        verdict = self._whole.verdict(results, _ENDS)
        self._check_random_state(results)
        # A block's output is not refused yet: rounding before it may have sent it other rows, as a router's does.
        inner = self._whole.judge(results, self._reference, _BOUNDARIES)
        is_noisy = verdict.doubt is not None and verdict.doubt.code is Code.TOO_NOISY
        blocks = {each: path for each, path in blocks.items() if results.block_calls[each] == self._calls(each) > 0}
        if blocks and (is_noisy or any(inner)):
            with swallowing(torch.OutOfMemoryError, "there is no room to check the blocks one by one"):
                return self._check_blocks(program, forward, blocks, results)
        return verdict._replace(doubt=verdict.doubt or inner.fault or inner.doubt)

    def check_replay(self, program: Program, replay: Forward) -> Verdict:
        """Of the program that has just passed ``check``. Raises Mismatch, or what ``replay`` raises."""
        results = self._checked_run(program, replay, {})
        if self._whole is None:
            return Verdict()
        self._check_random_state(results)
        if self._by_blocks:  # nothing reaches into a graph, but it runs the same kernels as the checked run did
            direct, baseline, verdict = self._by_blocks
            if not baseline.judge(results, direct, _ENDS).fault:
                return verdict
        return self._whole.verdict(results, _ENDS)

    def _calls(self, block: nn.Module) -> int:
        return self._reference.block_calls[block]

    def _check_blocks(
        self, program: Program, forward: Forward, blocks: Mapping[nn.Module, str], direct: Results
    ) -> Verdict:
        recording = Recording()

        def run(nudge: Nudge) -> Results:
            return self._runs.eager(nudge, partial(Forcing, blocks, recording, nudge))

        reference = run(Nudge())
        recording.is_complete = True
        try:
            baseline = _Baseline(reference, run, self._step, self._floor)
            results = self._runs.of(program, forward, Forcing(blocks, recording, Nudge()))
            verdict = baseline.verdict(results, ("block_outputs", *_ENDS, "block_gradients"))
        finally:
            recording.values.clear()
        self._by_blocks = direct, baseline, verdict
        return verdict

    def _checked_run(self, program: Program, forward: Forward, blocks: Mapping[nn.Module, str]) -> Results:
        results, reference = self._runs.of(program, forward, Watching(blocks)), self._reference
        if changed := self._spec.analysis.guard.changed():
            raise Mismatch(Code.RUN_CHANGED_STATE(changed))
        if extra := results.differentiated - reference.differentiated:  # the optimizer would step on zeros
            raise Mismatch(Code.EXTRA_TENSOR(min(extra)))
        if self._whole and results.structure != reference.structure:
            raise Mismatch(Code.OTHER_STRUCTURE())
        return results

    def _check_random_state(self, results: Results) -> None:
        if not all(map(torch.equal, results.random_state, self._reference.random_state)):
            raise Mismatch(Code.OTHER_RANDOM_NUMBERS())


def _in_common(actual: Sketches, expected: Sketches) -> Sketches:
    """Between blocks a rewrite may defer or narrow a value, and data may decide a size."""
    return {
        name: got
        for name, got in actual.items()
        if got and (wanted := expected.get(name)) and (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
    }
