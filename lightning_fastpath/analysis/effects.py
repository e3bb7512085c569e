"""What a call does on the level of tensor operations."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode

from lightning_fastpath._compat import dispatch
from lightning_fastpath._compat.autograd import in_backward
from lightning_fastpath._compat.rnn import CUDNN_RNN
from lightning_fastpath._compat.tensors import is_view, storage_id
from lightning_fastpath.analysis import host, random_maps
from lightning_fastpath.analysis.constants import Constants
from lightning_fastpath.analysis.host import HostWork
from lightning_fastpath.analysis.locations import calling_line
from lightning_fastpath.analysis.random_maps import RandomMap
from lightning_fastpath.analysis.work import WorkLog
from lightning_fastpath.core.log import handling
from lightning_fastpath.core.observer import ObserverMode, tensors_in
from lightning_fastpath.core.pytree import is_ordinary
from lightning_fastpath.core.reasons import Code, Reason

Copies = list[tuple[Tensor, Tensor]]

aten = torch.ops.aten
_MATMULS = {*dispatch.CONVOLUTIONS, aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.mv, aten.addmv}
_STATISTICS = ("running_mean", "running_var")
_DROPOUT_ARGUMENTS = ("dropout_p", "dropout")


@dataclass
class OpEffects:
    """Tensors are filed by storage. An outside tensor is one that existed before the call."""

    keeps_errors: bool = False
    outside: dict[int, Tensor] = field(default_factory=dict)
    trainable: dict[int, Tensor] = field(default_factory=dict)  # outside and in need of a gradient, by identity
    written: dict[int, list[Tensor]] = field(default_factory=dict)
    statistics: set[int] = field(default_factory=set)  # those of them that a batch norm updates
    uses: dict[int, list[Any]] = field(default_factory=dict)  # the dtype of each cast, and None for any other use
    matmul_work: Counter[torch.dtype] = field(default_factory=Counter)  # multiplications, convolutions' included
    largest_fp32_matmul: tuple[int, str | None] = (0, None)  # with its line
    first_read: str | None = None  # the line of the first read of data
    devices: set[torch.device] = field(default_factory=set)
    draws_random: bool = False
    random_maps: set[RandomMap] = field(default_factory=set)
    draws_in_attention: bool = False  # where each kernel has masks of its own
    cudnn_attention_calls: int = 0
    slow_attention: bool = False
    reads_values: bool = False  # into Python, where they may steer the code
    reads_data: bool = False  # and not only values that are the same in every call
    asks_about_capture: bool = False
    flattens_weights: bool = False  # an RNN's
    unnoted: Callable[[], None] | None = None  # a probe's work, which the listener may do in its place
    constants: Constants = field(default_factory=Constants)
    host: HostWork = field(default_factory=HostWork)
    work: WorkLog = field(default_factory=WorkLog)
    made: set[int] = field(default_factory=set)  # the ids of the tensors that operators have returned
    obstacle: Reason | None = None  # why the call cannot be repeated or replaced
    graph_obstacle: Reason | None = None

    def inspecting(self) -> handling:
        """Probes run inside the user's call, so a probe's own failure must not be raised there."""
        return handling(Exception, self._note_failure)

    def _note_failure(self, error: Exception) -> None:
        self.obstacle = Code.ANALYSIS_FAILED.caught(error, self.keeps_errors)

    def catch_up(self) -> None:
        work, self.unnoted = self.unnoted, None
        if work:
            with self.inspecting():
                work()
                if self.obstacle and not self.obstacle.line:
                    self.obstacle = self.obstacle.at(calling_line())

    def note_data_read(self, value: object) -> None:
        self.reads_values = self.reads_data = True
        self.first_read = self.first_read or calling_line()
        self.work.note_read(value)

    def include_other_path(self, other: "OpEffects") -> None:
        """Later calls may take either."""
        self.reads_values |= other.reads_values
        self.random_maps |= other.random_maps
        self.draws_in_attention |= other.draws_in_attention
        self.host.draws_random |= other.host.draws_random

    def release_tensors(self) -> None:
        """They include the batch."""
        self.outside.clear()
        self.trainable.clear()
        self.made.clear()
        self.work = WorkLog()


class MatmulProbe(ObserverMode):
    """Notes the dtypes in which convolutions and matmuls run, in compiled code too."""

    def __init__(self) -> None:
        super().__init__()
        self.dtypes: set[torch.dtype] = set()

    def note(self, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        if getattr(op, "overloadpacket", None) in _MATMULS:
            self.dtypes.add(args[1].dtype)


class WriteProbe(ObserverMode):
    """Notes the storages that operators write to."""

    def __init__(self) -> None:
        super().__init__()
        self.storages: set[int] = set()

    def note(self, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        if isinstance(op, dispatch.OpOverload):
            self.storages.update(map(storage_id, filter(is_ordinary, written_by(op, args, kwargs))))


def autograd_nodes(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> set[Any]:
    """Those between the two."""
    ends = {None, *(get_gradient_edge(tensor).node for tensor in inputs if tensor.requires_grad)}
    waiting: list[Any] = [output.grad_fn for output in outputs]
    nodes = set()
    while waiting:
        if (node := waiting.pop()) not in nodes and node not in ends:
            nodes.add(node)
            waiting += [following for following, _ in node.next_functions]
    return nodes


def note_hidden_work(effects: OpEffects, nodes: set[Any], buffers: Copies) -> None:
    """Triton kernels and C extensions go past the probe. Autograd shows their weights, and copies their writes."""
    for node in nodes:
        if isinstance(leaf := getattr(node, "variable", None), Tensor) and id(leaf) not in effects.made:
            effects.trainable[id(leaf)] = leaf
            effects.outside.setdefault(storage_id(leaf), leaf)
            effects.uses.setdefault(storage_id(leaf), [None])
    for buffer, before in buffers:
        if storage_id(buffer) not in effects.written and not _same_bits(buffer, before):
            effects.written[storage_id(buffer)] = [buffer]


def _same_bits(now: Tensor, before: Tensor) -> bool:
    return torch.equal(now.reshape(-1).contiguous().view(torch.uint8), before.reshape(-1).view(torch.uint8))


class OpProbe(ObserverMode):
    """Fills an OpEffects without changing what the call computes."""

    def __init__(self, effects: OpEffects, device_type: str) -> None:
        super().__init__()
        self._effects, self._device_type = effects, device_type
        self._created: set[int] = set()

    def note(self, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        # Python is twice as slow under a profiler, but not inside its hook. This call lets the hook do the work.
        self._effects.unnoted = partial(self._note, op, args, kwargs, result)
        self._effects.catch_up()

    def _note(self, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        effects = self._effects
        inputs, outputs = tensors_in((args, kwargs)), tensors_in(result)
        if not isinstance(op, dispatch.OpOverload):
            effects.obstacle = Code.HIGHER_ORDER_OPERATOR(str(op))
        elif not all(map(is_ordinary, inputs + outputs)):
            effects.obstacle = Code.SPECIAL_TENSORS()
        elif op.namespace in dispatch.COLLECTIVE_NAMESPACES:
            effects.obstacle = Code.COLLECTIVES()
        elif in_backward():
            effects.obstacle = Code.INNER_BACKWARD()
        else:
            arguments = dict(zip(_argument_names(op), args, strict=False), **kwargs)
            with dispatch.DisableTorchFunction():
                self._note_memory(op, arguments, inputs, outputs)
                self._note_effects(op, arguments, inputs, outputs)
                self._note_reads(op, args, kwargs, inputs, result)
                effects.constants.note_operator(op, inputs, (*outputs, *_written(op, arguments)))

    def _note_memory(self, op: Any, arguments: dict[str, Any], inputs: list[Tensor], outputs: list[Tensor]) -> None:
        effects = self._effects
        if op is not aten.lift_fresh.default:  # its input is the tensor that `torch.tensor` has just made
            cast_to = outputs[0].dtype if op is dispatch.TO_COPY else None
            for tensor in inputs:
                if (storage := storage_id(tensor)) not in self._created:
                    effects.outside.setdefault(storage, tensor)
                    effects.uses.setdefault(storage, []).append(cast_to)
                    # The walk over autograd finds a view's weight.
                    if tensor.requires_grad and not is_view(tensor) and id(tensor) not in effects.made:
                        effects.trainable[id(tensor)] = tensor
        for tensor in _written(op, arguments):
            is_new_alias = torch.Tag.inplace_view in op.tags and id(tensor) in effects.made  # as `set_` makes one
            if (storage := storage_id(tensor)) not in self._created and not is_new_alias:
                effects.written.setdefault(storage, []).append(tensor)
        effects.statistics.update(map(storage_id, tensors_in([arguments.get(name) for name in _STATISTICS])))
        effects.made.update(set(map(id, outputs)).difference(map(id, inputs)))
        self._created.update(storage for storage in map(storage_id, outputs) if storage not in effects.outside)

    def _note_effects(self, op: Any, arguments: dict[str, Any], inputs: list[Tensor], outputs: list[Tensor]) -> None:
        effects = self._effects
        if op.overloadpacket in _MATMULS:
            dtype, work = inputs[1].dtype, _multiplications(op, inputs, outputs[0])
            effects.matmul_work[dtype] += work
            if dtype == torch.float32 and work > effects.largest_fp32_matmul[0]:
                effects.largest_fp32_matmul = work, calling_line()
        effects.devices.update(tensor.device for tensor in (*inputs, *outputs))
        effects.work.note_operator(op, outputs)
        effects.cudnn_attention_calls += "cudnn_attention" in op.name()
        effects.slow_attention |= op is dispatch.MATH_ATTENTION_SOFTMAX
        if op.overloadpacket in dispatch.EMBEDDINGS and arguments.get("sparse"):
            effects.obstacle = Code.SPARSE_GRADIENTS()
        if torch.Tag.nondeterministic_seeded in op.tags and not _has_no_dropout(op, arguments):
            effects.draws_random = True
            if inputs and "attention" not in str(op):
                effects.random_maps.update(random_maps.drawn_like(inputs[0]))
            if arguments.get("generator") is not None:
                effects.obstacle = Code.OWN_GENERATOR()
            effects.draws_in_attention |= "attention" in op.name()
            if host.is_on_host(outputs[0], self._device_type):
                effects.host.is_present = effects.host.draws_random = True
            if op is CUDNN_RNN:
                effects.graph_obstacle = Code.RNN_DROPOUT()
                effects.work.note_uncapturable()

    def _note_reads(self, op: Any, args: Any, kwargs: dict[str, Any], inputs: list[Tensor], result: Any) -> None:
        effects, outputs = self._effects, tensors_in(result)
        on_host = [host.is_on_host(tensor, self._device_type) for tensor in (*inputs, *outputs)]
        if op is dispatch.READ_SCALAR and effects.constants.settles(inputs[0], result):
            effects.reads_values = True
        elif host.reads_back(op, args, kwargs):
            effects.note_data_read(bool(result) if isinstance(result, bool | None) else host.fingerprint(result))
        elif host.copies_to_host(op, args, result):
            effects.note_data_read(host.digest(outputs[0]))
        if host.cannot_be_traced(op, args):
            effects.work.note_untraceable()
        is_mixed = not all(on_host) and any(
            flag and (tensor.dim() or op in host.COPIES) for tensor, flag in zip(inputs, on_host, strict=False)
        )
        is_literal = op is aten.lift_fresh.default and not inputs[0].is_cpu
        effects.host.is_present |= is_mixed or is_literal or host.waits_inside(op, args)


class DtypeReadProbe(TorchFunctionMode):
    """Counts reading a tensor's dtype as a use: code may decide its own precision by it."""

    def __init__(self, effects: OpEffects) -> None:
        super().__init__()
        self._effects = effects

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
        if name in ("dtype", "type", "to", "type_as", "element_size", "new", "new_tensor", "result_type", "float"):
            for tensor in filter(is_ordinary, tensors_in(args)):
                if isinstance(tensor, torch.nn.Parameter):
                    self._effects.uses.setdefault(storage_id(tensor), []).append(None)
        return func(*args, **(kwargs or {}))


@cache
def _argument_names(op: Any) -> tuple[str, ...]:
    return tuple(argument.name for argument in dispatch.schema_arguments(op))


def written_by(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    return _written(op, dict(zip(_argument_names(op), args, strict=False), **kwargs))


def _written(op: Any, arguments: dict[str, Any]) -> list[Tensor]:
    names = _writable(op, arguments.get("training") is True)
    return tensors_in([arguments.get(name) for name in names]) if names else []


@cache
def _writable(op: Any, is_training: bool) -> list[str]:
    """Batch norm's schemas do not declare that they update the statistics."""
    return [
        each.name
        for each in dispatch.schema_arguments(op)
        if (each.alias_info is not None and each.alias_info.is_write) or (is_training and each.name in _STATISTICS)
    ]


def _multiplications(op: Any, inputs: list[Tensor], output: Tensor) -> int:
    is_convolution = op.overloadpacket in dispatch.CONVOLUTIONS
    return output.numel() * (inputs[1].shape[1:].numel() if is_convolution else inputs[-2].shape[-1])


def _has_no_dropout(op: Any, arguments: dict[str, Any]) -> bool:
    """Attention and RNN kernels are tagged as random even when their dropout is zero."""
    return any(name in _argument_names(op) and not arguments.get(name) for name in _DROPOUT_ARGUMENTS)
