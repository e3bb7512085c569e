"""Runs a candidate on the user's batch and compares it with eager."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from lightning_fastpath.analysis.call import CallInputs
from lightning_fastpath.compile.builder import CallSpec, ProgramBuilder
from lightning_fastpath.compile.program import ForwardResult, Program
from lightning_fastpath.core import members
from lightning_fastpath.core.pytree import Spec, outline
from lightning_fastpath.core.snapshot import Snapshot, random_state
from lightning_fastpath.rewrites.protocol import Edit
from lightning_fastpath.verify import numerics

_OPPOSED_PAIRS = 3  # of eager runs, at most, before a candidate is refused


class Mismatch(Exception):
    """A candidate does not compute what eager computes."""


@dataclass(frozen=True)
class _Results:
    spec: Spec
    forward: numerics.Sketches
    backward: numerics.Sketches
    differentiated: set[str]
    random_state: list[Tensor]


class Verifier:
    """Each run starts from the state that the step had reached, and puts it back."""

    def __init__(
        self, builder: ProgramBuilder, subject: CallSpec, arguments: CallInputs, used: tuple[bool, ...]
    ) -> None:
        self._subject, self._arguments, self._used, self._device = subject, arguments, used, builder.device
        self._eager = partial(builder.eager, subject)
        self.difference: float | None = None  # of the last candidate that passed
        self._before = Snapshot(subject.state, builder.device)
        self._names = {id(parameter): name for name, parameter in members.named_parameters(subject.method.module)}
        analysis, tensors = subject.analysis, arguments.tensors
        self._reference = self._run_eager(self._eager(), tensors)
        if subject.options.verify:
            unsharded = subject.method.unsharded_parameters(tensors, arguments.spec)
            self._weights = [*analysis.parameters, *{id(weight): weight for weight in unsharded}.values()]
            dtypes = analysis.effects.matmul_dtypes | {weight.dtype for weight in self._weights}
            self._step = numerics.rounding_step(
                dtypes, builder.device.type == "cuda" and any(subject.global_state.tf32)
            )
            self._floor = numerics.underflow(dtypes)
            self._rerun = self._run_nudged(self._step, draw=0)
            self._opposed: list[tuple[_Results, _Results]] = []

    def unreached(self, program: Program) -> frozenset[int]:
        """Which of the program's gradients eager does not give."""
        names = self._gradient_names(program)
        return frozenset(index for index, name in enumerate(names) if name not in self._reference.differentiated)

    def check(self, program: Program, start: Callable[[], ForwardResult | None], first_run: bool) -> None:
        """Raise what the candidate raises, or Mismatch. With ``verify=False`` the values are not compared."""
        for dry_run in program.dry_runs if first_run else ():
            with dry_run():
                self._run(program, start)
        results = self._run(program, start)
        guard = self._subject.analysis.guard
        if first_run and not guard.holds():
            guard.refresh()  # libraries fill caches while they are traced; that happens once
            results = self._run(program, start)
        if changed := guard.changed():
            raise Mismatch(f"running it changed {changed}")
        if extra := results.differentiated - self._reference.differentiated:  # the optimizer would step on zeros
            raise Mismatch(f"{min(extra)} is present, but not in eager")
        if not self._subject.options.verify:
            return
        reference = self._reference
        if results.spec != reference.spec:
            raise Mismatch("it returns another structure than eager")
        while fault := self._disagreement(results):
            if not self._add_opposed_pair():
                raise Mismatch(fault)
        if not all(map(torch.equal, results.random_state, reference.random_state)):
            raise Mismatch("it draws other random numbers than eager")
        passes = ((results.forward, reference.forward), (results.backward, reference.backward))
        self.difference = max(numerics.relative_difference(*each) for each in passes)

    def _disagreement(self, results: _Results) -> str | None:
        reference, rerun, step, floor = self._reference, self._rerun, self._step, self._floor
        forward = [(first.forward, second.forward) for first, second in self._opposed]
        backward = [(first.backward, second.backward) for first, second in self._opposed]
        fault = numerics.disagreement(results.forward, reference.forward, rerun.forward, forward, step)
        return fault or numerics.disagreement(
            results.backward, reference.backward, rerun.backward, backward, step, floor
        )

    def _add_opposed_pair(self) -> bool:
        """Its runs are compared only with each other, so that nothing a candidate has changed by now can excuse it."""
        if (draw := len(self._opposed) + 1) > _OPPOSED_PAIRS:
            return False
        try:
            self._opposed.append((self._run_nudged(self._step, draw), self._run_nudged(-self._step, draw)))
        except Exception:  # as when a graph has taken the memory; the mismatch stands
            return False
        return True

    def _run_nudged(self, step: float, draw: int) -> _Results:
        nudged, unsharded = numerics.nudged(self._weights, step, draw), self._subject.method.unsharded
        moved = {id(weight): copy.requires_grad_(weight.requires_grad) for weight, copy in nudged if unsharded}
        program = self._eager(Edit(weights=None if unsharded else nudged.copy))
        return self._run_eager(program, [moved.get(id(tensor), tensor) for tensor in self._arguments.tensors])

    def _gradient_names(self, program: Program | None) -> list[str]:
        """Those of one program, or all that any could give."""
        inputs = [self._names.get(id(each), f"input {index}") for index, each in enumerate(self._arguments.tensors)]
        weights = [self._names[id(each)] for each in program.trainable] if program else self._names.values()
        return [f"the gradient of {name}" for name in (*inputs, *weights)]

    def _run_eager(self, program: Program, tensors: Sequence[Tensor]) -> _Results:
        return self._run(program, lambda: program.start(tensors, self._arguments.spec))

    def _run(self, program: Program, start: Callable[[], ForwardResult | None]) -> _Results:
        sketch = numerics.sketch if self._subject.options.verify else lambda _: None
        try:
            program.before_call()
            flight = start()
            assert flight is not None
            outputs = flight.take_outputs()
            forward = {f"output {index}": sketch(output) for index, output in enumerate(outputs)}
            forward |= {f"buffer {index}": sketch(state) for index, state in enumerate(self._subject.state)}
            used = [wanted and possible for wanted, possible in zip(self._used, flight.differentiable, strict=True)]
            gradients = {}
            if any(used):
                directions = [_direction(output, seed) if used[seed] else None for seed, output in enumerate(outputs)]
                del outputs
                # On this thread, as in a capture: cuDNN keeps its choice of algorithms for each thread.
                with torch.autograd.set_multithreading_enabled(False):
                    pairs = zip(self._gradient_names(program), flight.backward(directions), strict=True)
                gradients = {name: sketch(gradient) for name, gradient in pairs if gradient is not None}
            backward = {name: gradients.get(name) for name in self._gradient_names(None)}
            return _Results(outline(flight.spec), forward, backward, set(gradients), random_state(self._device))
        finally:
            self._before.restore()


def _direction(output: Tensor, seed: int) -> Tensor:
    """A random gradient, small enough that its sums do not overflow fp16."""
    generator = torch.Generator(output.device).manual_seed(seed)
    direction = torch.randn(output.shape, generator=generator, device=output.device, dtype=output.dtype)
    return direction.mul_(max(output.numel(), 1) ** -0.25)
