"""Runs a program on the user's batch and compares it with eager."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_fastpath.compile.builder import eager_program
from lightning_fastpath.compile.program import Program
from lightning_fastpath.compile.spec import CallSpec, Sample
from lightning_fastpath.compile.warm_up import Forward
from lightning_fastpath.core import members
from lightning_fastpath.core.log import swallowing
from lightning_fastpath.core.pytree import Structure, outline
from lightning_fastpath.core.reasons import Code, Reason
from lightning_fastpath.core.snapshot import Snapshot, random_state
from lightning_fastpath.rewrites.protocol import Edit
from lightning_fastpath.verify import numerics

_OPPOSED_PAIRS = 3  # of eager runs, at most, before a program is refused


class Mismatch(Exception):
    """A program does not compute what eager computes."""

    def __init__(self, reason: Reason) -> None:
        super().__init__(str(reason))
        self.reason = reason


@dataclass(frozen=True)
class _Results:
    structure: Structure
    forward: numerics.Sketches
    backward: numerics.Sketches
    differentiated: set[str]
    random_state: list[Tensor]


class Verifier:
    """Each run starts from the state that the step had reached, and puts it back."""

    _reference: _Results
    _rerun: _Results  # with nudged weights, which shows eager's own rounding error

    def __init__(self, spec: CallSpec, sample: Sample, device: torch.device) -> None:
        self._spec, self._inputs, self._used, self._device = spec, sample.inputs, sample.used_outputs, device
        self._before = Snapshot(spec.state, device)
        self._names = {id(parameter): name for name, parameter in members.named_parameters(spec.method.module)}
        unsharded = spec.method.unsharded_parameters(sample.inputs.tensors, sample.inputs.structure)
        self._weights = [*spec.analysis.parameters, *{id(weight): weight for weight in unsharded}.values()]
        dtypes = spec.analysis.effects.matmul_dtypes | {weight.dtype for weight in self._weights}
        self._step = numerics.rounding_step(dtypes, device.type == "cuda" and any(spec.global_state.tf32))
        self._floor = numerics.underflow(dtypes)
        self._opposed: list[tuple[_Results, _Results]] = []

    @classmethod
    def from_eager(cls, spec: CallSpec, sample: Sample, device: torch.device) -> "Verifier":
        """Run the references, before any program can have changed something."""
        self = cls(spec, sample, device)
        self._reference = self._run_eager(eager_program(spec, device), sample.inputs.tensors)
        if spec.options.verify:
            self._rerun = self._run_nudged(self._step, draw=0)
        return self

    def unreached(self, program: Program) -> frozenset[int]:
        """Which of the program's gradients eager does not give."""
        names = self._gradient_names(program)
        return frozenset(index for index, name in enumerate(names) if name not in self._reference.differentiated)

    def check(self, program: Program, forward: Forward) -> float | None:
        """The relative difference from eager. Raises Mismatch, or what ``forward`` raises.

        ``forward`` is the program's own, or its graphs' replay. With ``verify=False`` the values are not compared.
        """
        results, reference = self._run(program, forward, self._inputs.tensors), self._reference
        if changed := self._spec.analysis.guard.changed():
            raise Mismatch(Code.RUN_CHANGED_STATE(changed))
        if extra := results.differentiated - reference.differentiated:  # the optimizer would step on zeros
            raise Mismatch(Code.EXTRA_TENSOR(min(extra)))
        if not self._spec.options.verify:
            return None
        if results.structure != reference.structure:
            raise Mismatch(Code.OTHER_STRUCTURE())
        while fault := self._disagreement(results):
            if not self._add_opposed_pair():
                raise Mismatch(fault)
        if not all(map(torch.equal, results.random_state, reference.random_state)):
            raise Mismatch(Code.OTHER_RANDOM_NUMBERS())
        passes = ((results.forward, reference.forward), (results.backward, reference.backward))
        return max(numerics.relative_difference(*each) for each in passes)

    def _disagreement(self, results: _Results) -> Reason | None:
        reference, rerun, step, floor = self._reference, self._rerun, self._step, self._floor
        forward = [(first.forward, second.forward) for first, second in self._opposed]
        backward = [(first.backward, second.backward) for first, second in self._opposed]
        fault = numerics.disagreement(results.forward, reference.forward, rerun.forward, forward, step)
        return fault or numerics.disagreement(
            results.backward, reference.backward, rerun.backward, backward, step, floor
        )

    def _add_opposed_pair(self) -> bool:
        """Its runs are compared only with each other, so that nothing a program has changed by now can excuse it."""
        if (draw := len(self._opposed) + 1) <= _OPPOSED_PAIRS:
            with swallowing(Exception, "eager cannot run again, so the mismatch stands"):  # a graph may have the memory
                self._opposed.append((self._run_nudged(self._step, draw), self._run_nudged(-self._step, draw)))
        return len(self._opposed) == draw

    def _run_nudged(self, step: float, draw: int) -> _Results:
        nudged, are_inputs = numerics.nudged(self._weights, step, draw), bool(self._spec.method.unsharded)
        moved = {id(weight): copy.requires_grad_(weight.requires_grad) for weight, copy in nudged if are_inputs}
        program = eager_program(self._spec, self._device, {"nudge": Edit(weights=None if are_inputs else nudged.copy)})
        return self._run_eager(program, [moved.get(id(tensor), tensor) for tensor in self._inputs.tensors])

    def _gradient_names(self, program: Program | None) -> list[str]:
        """Those of one program, or all that any could give."""
        inputs = [self._names.get(id(each), f"input {index}") for index, each in enumerate(self._inputs.tensors)]
        weights = [self._names[id(each)] for each in program.trainable] if program else self._names.values()
        return [f"the gradient of {name}" for name in (*inputs, *weights)]

    def _run_eager(self, program: Program, tensors: Sequence[Tensor]) -> _Results:
        return self._run(program, program.forward, tensors)

    def _run(self, program: Program, forward: Forward, tensors: Sequence[Tensor]) -> _Results:
        sketch = numerics.sketch if self._spec.options.verify else lambda _: None
        try:
            program.before_call()
            result = forward(list(tensors), self._inputs.structure)
            outputs = result.take_outputs()
            values = {f"output {index}": sketch(output) for index, output in enumerate(outputs)}
            values |= {f"buffer {index}": sketch(state) for index, state in enumerate(self._spec.state)}
            used = [wanted and possible for wanted, possible in zip(self._used, result.differentiable, strict=True)]
            gradients = {}
            if any(used):
                directions = [_direction(output, seed) if used[seed] else None for seed, output in enumerate(outputs)]
                del outputs
                # On this thread, as in a capture: cuDNN keeps its choice of algorithms for each thread.
                with torch.autograd.set_multithreading_enabled(False):
                    pairs = zip(self._gradient_names(program), result.backward(directions), strict=True)
                gradients = {name: sketch(gradient) for name, gradient in pairs if gradient is not None}
            backward = {name: gradients.get(name) for name in self._gradient_names(None)}
            return _Results(outline(result.structure), values, backward, set(gradients), random_state(self._device))
        finally:
            self._before.restore()


def _direction(output: Tensor, seed: int) -> Tensor:
    """A random gradient, small enough that its sums do not overflow fp16."""
    generator = torch.Generator(output.device).manual_seed(seed)
    direction = torch.randn(output.shape, generator=generator, device=output.device, dtype=output.dtype)
    return direction.mul_(max(output.numel(), 1) ** -0.25)
