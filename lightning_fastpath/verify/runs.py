"""One forward and backward pass over the sample, by eager or by a program, reduced to sketches."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from lightning_fastpath.compile.builder import eager_program
from lightning_fastpath.compile.program import Program
from lightning_fastpath.compile.spec import CallSpec, Sample
from lightning_fastpath.compile.warm_up import Forward
from lightning_fastpath.core import members
from lightning_fastpath.core.log import swallowing
from lightning_fastpath.core.pytree import Structure, outline
from lightning_fastpath.core.snapshot import Snapshot, random_state
from lightning_fastpath.verify import sketches
from lightning_fastpath.verify.boundaries import Watching
from lightning_fastpath.verify.reference import NeedsAliases, RealModel
from lightning_fastpath.verify.rounding import Nudge
from lightning_fastpath.verify.sketches import Sketches


@dataclass(frozen=True)
class Results:
    structure: Structure
    forward: Sketches
    backward: Sketches
    buffers: Sketches  # after the backward pass, in which a checkpoint updates them again
    block_outputs: Sketches
    block_gradients: Sketches
    block_calls: Counter[nn.Module]
    differentiated: set[str]
    random_state: list[Tensor]


class SampleRuns:
    """Each run starts from the state that the step had reached, and puts it back."""

    def __init__(self, spec: CallSpec, sample: Sample, device: torch.device) -> None:
        self._spec, self._inputs, self._used, self._device = spec, sample.inputs, sample.used_outputs, device
        self._before = Snapshot(spec.state, device)
        self._names = {id(parameter): name for name, parameter in members.named_parameters(spec.method.module)}
        unsharded = spec.method.unsharded_parameters(sample.inputs.tensors, sample.inputs.structure)
        self._unsharded = {id(weight): weight.detach().requires_grad_(weight.requires_grad) for weight in unsharded}
        self.weights = [*spec.analysis.parameters, *self._unsharded.values()]
        self._needs_aliases = False

    def eager(self, nudge: Nudge, watch: Callable[[], Watching]) -> Results:
        tensors = [self._unsharded.get(id(tensor), tensor) for tensor in self._inputs.tensors]
        with nudge.applied_to(self.weights):
            real = RealModel(self._spec, self._device)
            if not self._needs_aliases:
                with swallowing(NeedsAliases, "the reference's gradients come from aliases of the weights"):
                    return self._run(real, real.forward, tensors, watch(), self._used)
            self._needs_aliases, aliased = True, eager_program(self._spec, self._device)
            forward = self._run(real, real.forward, tensors, watch(), (False,) * len(self._used)).forward
            return replace(self._run(aliased, aliased.forward, tensors, watch(), self._used), forward=forward)

    def of(self, program: Program, forward: Forward, watching: Watching) -> Results:
        return self._run(program, forward, self._inputs.tensors, watching, self._used)

    def gradient_names(self, program: Program | None) -> list[str]:
        """Those of one program, or all that any could give."""
        inputs = [self._names.get(id(each), f"input {index}") for index, each in enumerate(self._inputs.tensors)]
        weights = [self._names[id(each)] for each in program.trainable] if program else self._names.values()
        return [f"the gradient of {name}" for name in (*inputs, *weights)]

    def _run(
        self, program: Program, forward: Forward, tensors: list[Tensor], watching: Watching, wanted: tuple[bool, ...]
    ) -> Results:
        sketch = sketches.sketch if self._spec.options.verify else lambda _: None
        try:
            program.before_call()
            with watching.in_force():
                result = forward(list(tensors), self._inputs.structure)
            outputs = result.take_outputs()
            values = {f"output {index}": sketch(output) for index, output in enumerate(outputs)}
            values |= {f"buffer {index}": sketch(state) for index, state in enumerate(self._spec.state)}
            used = [flag and possible for flag, possible in zip(wanted, result.differentiable, strict=True)]
            gradients = {}
            if any(used):
                directions = [_direction(output, seed) if used[seed] else None for seed, output in enumerate(outputs)]
                del outputs
                # On this thread, as in a capture: cuDNN keeps its choice of algorithms for each thread.
                with torch.autograd.set_multithreading_enabled(False):
                    pairs = zip(self.gradient_names(program), result.backward(directions), strict=True)
                gradients = {name: sketch(gradient) for name, gradient in pairs if gradient is not None}
            backward = {name: gradients.get(name) for name in self.gradient_names(None)}
            state = enumerate(self._spec.state)
            buffers = {f"buffer {index} after the backward pass": sketch(each) for index, each in state}
            blocks = watching.outputs, watching.gradients, watching.calls
            return Results(
                outline(result.structure),
                values,
                backward,
                buffers,
                *blocks,
                set(gradients),
                random_state(self._device),
            )
        finally:
            self._before.restore()


def _direction(output: Tensor, seed: int) -> Tensor:
    """A random gradient, small enough that its sums do not overflow fp16."""
    generator = torch.Generator(output.device).manual_seed(seed)
    direction = torch.randn(output.shape, generator=generator, device=output.device, dtype=output.dtype)
    return direction.mul_(max(output.numel(), 1) ** -0.25)
