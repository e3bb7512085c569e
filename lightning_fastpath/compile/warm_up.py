"""Tracing, compiling and timing, each by a pass over the sample that changes neither the model nor the random state."""

import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch.autograd.graph import saved_tensors_hooks

from lightning_fastpath._compat import dynamo
from lightning_fastpath.compile.builder import ProgramBuilder
from lightning_fastpath.compile.program import ForwardResult, Program
from lightning_fastpath.compile.spec import CallSpec, CompileConfig, Sample
from lightning_fastpath.compile.subgraphs import CompiledSubgraph, Subgraph
from lightning_fastpath.core.pytree import Structure
from lightning_fastpath.core.snapshot import Snapshot
from lightning_fastpath.metrics.timing import CallTime, synchronized_time

Forward = Callable[[list[torch.Tensor], Structure], ForwardResult]

# They are about the compiler, which the user has not called. The report has what follows from them.
_COMPILERS_WARNINGS = r"Dynamo |Error detected in \w+\. Traceback|TensorFloat32 tensor cores|\s*Online softmax"


@contextmanager
def tracing_quietly() -> Iterator[None]:
    with warnings.catch_warnings(), dynamo.without_timing_guards():
        warnings.filterwarnings("ignore", _COMPILERS_WARNINGS)
        yield


def saving_nothing() -> AbstractContextManager[None]:
    """For a forward pass that is never differentiated. It then needs little memory beside the graphs' pools."""
    return saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0))


def trace(builder: ProgramBuilder, spec: CallSpec, config: CompileConfig, sample: Sample) -> list[Subgraph]:
    """The distinct graphs that Dynamo finds, as the rewrites' passes would get them. Nothing is compiled."""
    subgraphs: list[Subgraph] = []

    def keep(subgraph: Subgraph) -> CompiledSubgraph:
        subgraphs.append(subgraph)
        return CompiledSubgraph(subgraph.as_traced)

    compile_program(builder.build_with(keep, spec, config), spec, sample)
    return subgraphs


def compile_program(program: Program, spec: CallSpec, sample: Sample) -> None:
    """Compile all that the sample's forward and backward pass need, kernels included. Nothing is compared.

    Dynamo hands each graph to the backend as soon as it is traced, because Inductor adds to the guards on its shapes.
    """
    before = Snapshot(spec.state, program.device)
    contexts: list[Callable[[], AbstractContextManager[None]]] = [*program.dry_runs, nullcontext]
    for context in contexts:
        try:
            with context(), tracing_quietly():
                run_sample(program, program.forward, sample)
        finally:
            before.restore()
    spec.analysis.guard.refresh()  # libraries fill caches while they are traced; that happens once


def run_sample(program: Program, forward: Forward, sample: Sample) -> None:
    """One forward and backward pass, by the program itself or by its graphs. The caller restores the state."""
    program.before_call()
    result = forward(sample.inputs.tensors, sample.inputs.structure)
    flags = zip(result.take_outputs(), sample.used_outputs, result.differentiable, strict=True)
    gradients = [torch.ones_like(output) if wanted and possible else None for output, wanted, possible in flags]
    del flags
    if any(gradient is not None for gradient in gradients):
        # On this thread, as in a capture: cuDNN keeps its choice of algorithms for each thread.
        with torch.autograd.set_multithreading_enabled(False):
            result.backward(gradients)


def timed_calls(call: Callable[[], None], spec: CallSpec, device: torch.device) -> Iterator[CallTime]:
    """Without end, and each from the same state."""
    before = Snapshot(spec.state, device)
    while True:
        try:
            began = synchronized_time(device)
            call()
            launched, ended = time.perf_counter(), synchronized_time(device)
        finally:
            before.restore()
        yield CallTime((launched - began) * 1e3, (ended - began) * 1e3)
