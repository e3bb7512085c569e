"""Runs a candidate on the user's batch and compares it with eager."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_fastpath.apply.program import Flight, Program
from lightning_fastpath.apply.snapshot import Snapshot, random_state
from lightning_fastpath.apply.workshop import Subject, Workshop
from lightning_fastpath.measure import numerics
from lightning_fastpath.observe.tree import Spec, outline
from lightning_fastpath.observe.watch import Arguments
from lightning_fastpath.rewrites.protocol import Edit


class Mismatch(Exception):
    """A candidate does not compute what eager computes."""


@dataclass(frozen=True)
class _Results:
    spec: Spec
    forward: numerics.Sketches
    backward: numerics.Sketches
    random_state: list[Tensor]


class Verifier:
    """Each run starts from the state that the step had reached, and puts it back."""

    def __init__(self, workshop: Workshop, subject: Subject, arguments: Arguments, used: tuple[bool, ...]) -> None:
        self._subject, self._arguments, self._used, self._device = subject, arguments, used, workshop.device
        self._before = Snapshot(subject.findings.state, workshop.device)
        self._names = {id(parameter): name for name, parameter in subject.method.module.named_parameters()}
        if subject.options.verify:
            findings = subject.findings
            dtypes = findings.footprint.product_dtypes | {parameter.dtype for parameter in findings.parameters}
            self._step = numerics.rounding_step(dtypes, workshop.device.type == "cuda" and any(subject.ambient.tf32))
            nudge = Edit(weights=numerics.nudged(findings.parameters, self._step).copy)
            self._reference = self._run_eager(workshop.eager(subject))
            self._rerun = self._run_eager(workshop.eager(subject, nudge))

    def check(self, program: Program, start: Callable[[], Flight | None], first_run: bool) -> None:
        """Raise what the candidate raises, or Mismatch. With ``verify=False`` the values are not compared."""
        results = self._run(program, start)
        guard = self._subject.findings.guard
        if first_run and not guard.holds():
            guard.refresh()  # libraries fill caches while they are traced; that happens once
            results = self._run(program, start)
        if changed := guard.changed():
            raise Mismatch(f"running it changed {changed}")
        if not self._subject.options.verify:
            return
        reference, rerun = self._reference, self._rerun
        if results.spec != reference.spec:
            raise Mismatch("it returns another structure than eager")
        if fault := (
            numerics.disagreement(results.forward, reference.forward, rerun.forward, self._step)
            or numerics.disagreement(results.backward, reference.backward, rerun.backward, self._step)
        ):
            raise Mismatch(fault)
        if not all(map(torch.equal, results.random_state, reference.random_state)):
            raise Mismatch("it draws other random numbers than eager")

    def _run_eager(self, program: Program) -> _Results:
        return self._run(program, lambda: program.start(self._arguments.tensors, self._arguments.spec))

    def _run(self, program: Program, start: Callable[[], Flight | None]) -> _Results:
        sketch = numerics.sketch if self._subject.options.verify else lambda _: None
        try:
            program.before_call()
            flight = start()
            assert flight is not None
            outputs = flight.take_outputs()
            forward = {f"output {index}": sketch(output) for index, output in enumerate(outputs)}
            forward |= {f"buffer {index}": sketch(state) for index, state in enumerate(self._subject.findings.state)}
            used = [wanted and possible for wanted, possible in zip(self._used, flight.differentiable, strict=True)]
            names = [f"input {index}" for index in range(len(self._arguments.tensors))]
            backward = {f"the gradient of {name}": None for name in (*names, *self._names.values())}
            if any(used):
                directions = [_direction(output, seed) if used[seed] else None for seed, output in enumerate(outputs)]
                del outputs
                names += [self._names[id(parameter)] for parameter in program.trainable]
                for name, gradient in zip(names, flight.backward(directions), strict=True):
                    backward[f"the gradient of {name}"] = sketch(gradient)  # type: ignore[assignment]
            return _Results(outline(flight.spec), forward, backward, random_state(self._device))
        finally:
            self._before.restore()


def _direction(output: Tensor, seed: int) -> Tensor:
    """A random gradient, small enough that its sums do not overflow fp16."""
    generator = torch.Generator(output.device).manual_seed(seed)
    direction = torch.randn(output.shape, generator=generator, device=output.device, dtype=output.dtype)
    return direction.mul_(max(output.numel(), 1) ** -0.25)
