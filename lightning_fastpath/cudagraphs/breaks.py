"""Breaks a graph where the host is involved, so that this costs only the operator itself.

- A constant that is built on the host is copied to the device once.
- Work on the host that follows from a random draw is repeated in each replay.
- An operator that waits for the device runs in eager between two graphs.
- What the host reads is checked before the next graph, which holds only for that value.
- The random state is saved and put back between two graphs, as an activation checkpoint asks.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_fastpath._compat import dispatch
from lightning_fastpath._compat.cuda import is_refused_synchronization
from lightning_fastpath._compat.tensors import storage_id
from lightning_fastpath.analysis import host
from lightning_fastpath.analysis.effects import written_by
from lightning_fastpath.analysis.host import HostWork
from lightning_fastpath.core.observer import ObserverMode, tensors_in
from lightning_fastpath.core.patching import Swap, swapped
from lightning_fastpath.cudagraphs.steps import StepRecorder

# Only a failed capture shows that a library's own operator waits. Each is kept with the dtypes of its operands.
FOUND_TO_WAIT: set[tuple[Any, ...]] = set()


class OtherValues(Exception):
    """The host has read something else than in the capture. The replay has stopped there."""


class GraphBreaks(ObserverMode):
    def __init__(self, recorder: StepRecorder, work: HostWork) -> None:
        super().__init__()
        self._recorder, self._work, self._device = recorder, work, recorder.device
        self._varying: set[int] = set()  # storages on the host that get new values in each replay
        self._thread = threading.get_ident()
        generators = torch.cuda if self._device.type == "cuda" else torch
        self._get_state, self._set_state = generators.get_rng_state, generators.set_rng_state

    @contextmanager
    def in_force(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(swapped(self._random_state_swaps() if self._work.rewinds_random else ()))
            stack.enter_context(dispatch.literals_start_on_host())
            stack.enter_context(host.hearing_exports(self._exported))
            stack.enter_context(self)
            yield

    def expect_same_host_tensors(self, inputs: Sequence[Tensor]) -> None:
        with dispatch.without_modes():
            for tensor in (*self._work.tensors, *(inputs[index] for index in self._work.inputs)):
                self._recorder.add_check(partial(_expect, tensor, tensor.clone()))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is dispatch.SAVE_RANDOM_STATE:
            return self._random_state(self._get_state, self._device.type), self._again(args[0], args[1:], kwargs)
        if op is dispatch.WITH_RANDOM_STATE:
            present = self._random_state(partial(self._exchange_state, args[0]), self._device.type)
            result = self._again(args[1], args[2:], kwargs)
            self._random_state(self._set_state, self._device.type, present)
            return result
        if not isinstance(op, dispatch.OpOverload):
            return op(*args, **kwargs)
        inputs = tensors_in((args, kwargs))
        if (kind := (op, *[tensor.dtype for tensor in inputs])) in FOUND_TO_WAIT:
            return self._between_graphs(op, args, kwargs)
        try:
            return self._dispatch(op, args, kwargs, inputs)
        except RuntimeError as error:
            if is_refused_synchronization(error):
                FOUND_TO_WAIT.add(kind)
            raise

    def _again(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        with self:
            return op(*args, **kwargs)

    def _dispatch(self, op: Any, args: Any, kwargs: dict[str, Any], inputs: list[Tensor]) -> Any:
        on_host = list(filter(self._is_on_host, inputs))
        varies = any(storage_id(tensor) in self._varying for tensor in on_host)
        if self._lands_on_host(op, kwargs, inputs, on_host):
            if len(on_host) == len(inputs):
                return self._on_host(op, args, kwargs, varies)
            if op in host.COPIES:  # blocking, since the values are checked at once
                return self._between_graphs(op, args[:2], {**kwargs, "non_blocking": False})
        if varies or host.reads_back(op, args, kwargs) or host.waits_inside(op, args):
            return self._between_graphs(op, args, kwargs)
        if op in host.COPIES and on_host:
            args = dispatch.tree_map_only(Tensor, self._lifted, args)
        elif any(tensor.dim() for tensor in on_host):  # a kernel is given a scalar by value
            if op not in host.INDEXING:
                return self._between_graphs(op, args, kwargs)
            args = dispatch.tree_map_only(Tensor, self._lifted, args)
        return op(*args, **kwargs)

    def _is_on_host(self, tensor: Tensor) -> bool:
        return host.is_on_host(tensor, self._device.type) or (tensor.is_cpu and storage_id(tensor) in self._varying)

    def _lands_on_host(self, op: Any, kwargs: dict[str, Any], inputs: list[Tensor], on_host: list[Tensor]) -> bool:
        if inputs and kwargs.get("device") is None:
            return self._is_on_host(inputs[0]) if op is torch.ops.aten.copy_.default else len(on_host) == len(inputs)
        with dispatch.without_modes():
            return self._is_on_host(torch.empty(0, dtype=kwargs.get("dtype"), device=kwargs.get("device") or "cpu"))

    def _lifted(self, tensor: Tensor) -> Tensor:
        if not self._is_on_host(tensor):
            return tensor
        with dispatch.without_modes(), self._recorder.paused():
            self._recorder.keep(copy := tensor.to(self._device, copy=True))
        return copy

    def _on_host(self, op: Any, args: Any, kwargs: dict[str, Any], varies: bool) -> Any:
        with dispatch.without_modes():
            draws = torch.Tag.nondeterministic_seeded in op.tags
            if not (varies or draws) or op.is_view or torch.Tag.inplace_view in op.tags:
                return op(*args, **kwargs)
            for tensor in written_by(op, args, kwargs):
                if storage_id(tensor) not in self._varying:  # each replay starts from the values that it has now
                    whole = tensor.new_empty(0).set_(tensor.untyped_storage())
                    self._recorder.add(partial(whole.copy_, whole.clone()))
                    self._varying.add(storage_id(tensor))
            operands = dispatch.tree_map_only(Tensor, self._operand, (args, kwargs))
            result = op(*args, **kwargs)
            self._varying.update(map(storage_id, tensors_in(result)))
            effects = [
                partial(_refill, each.detach()) if isinstance(each, Tensor) else partial(_expect, expected=each)
                for each in dispatch.tree_leaves(result)
            ]
            self._recorder.add_check(partial(_repeat, op, operands, effects))
        return result

    def _between_graphs(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        recorder, given = self._recorder, set(map(storage_id, tensors_in((args, kwargs))))
        effects: list[Callable[[Any], object]] = []

        def settle(value: Any) -> Any:
            if not isinstance(value, Tensor) or self._is_on_host(value):
                effects.append(partial(_expect, expected=value.clone() if isinstance(value, Tensor) else value))
                return value
            static = value if storage_id(value) in given else recorder.recording.pooled_copy(value)
            effects.append(partial(_refill, recorder.recording.reference(static)))
            return static

        with dispatch.without_modes(), recorder.paused():
            operands = dispatch.tree_map_only(Tensor, self._operand, (args, kwargs))
            result = dispatch.tree_map(settle, op(*args, **kwargs))
            recorder.add_check(partial(_repeat, op, operands, effects))
        return result

    def _operand(self, tensor: Tensor) -> Tensor:
        """Where a replay finds it."""
        if not self._is_on_host(tensor):
            return self._recorder.recording.reference(tensor)
        return tensor.detach() if storage_id(tensor) in self._varying else tensor.clone()

    def _exported(self, tensor: Tensor) -> None:
        if not self._is_on_host(tensor):
            self._between_graphs(host.digest, (tensor,), {})
        elif storage_id(tensor) in self._varying:
            with dispatch.without_modes():
                self._recorder.add_check(partial(_expect, tensor.detach(), tensor.clone()))

    def _random_state_swaps(self) -> list[Swap]:
        homes = {torch: "cpu", torch.random: "cpu", torch.cuda: "cuda", torch.cuda.random: "cuda"}
        untraced = torch.compiler.disable(self._random_state)
        return [
            (vars(home), name, partial(untraced, vars(home)[name], device_type))
            for home, device_type in homes.items()
            for name in ("get_rng_state", "set_rng_state")
        ]

    def _exchange_state(self, state: Tensor) -> Tensor:
        present = self._get_state()
        self._set_state(state)
        return present

    def _random_state(self, function: Callable[..., Tensor | None], device_type: str, *args: Any, **kwargs: Any) -> Any:
        """A graph reads its generator when it is launched."""
        call = partial(function, *args, **kwargs)
        if threading.get_ident() != self._thread:
            return call()
        with dispatch.without_modes(), self._recorder.paused() if device_type == self._device.type else nullcontext():
            if (state := call()) is None:
                self._recorder.add(call)
            else:
                self._varying.add(storage_id(state))
                self._recorder.add(lambda: state.copy_(call()))  # type: ignore[arg-type]
        return state


def _repeat(op: Any, operands: tuple[Any, dict[str, Any]], effects: Sequence[Callable[[Any], object]]) -> None:
    try:
        result = op(*operands[0], **operands[1])
    except (RuntimeError, IndexError, ValueError) as error:  # the eager call that follows raises it for the user
        raise OtherValues from error
    for effect, value in zip(effects, dispatch.tree_leaves(result), strict=True):
        effect(value)


def _refill(static: Tensor, value: Tensor) -> None:
    if value.shape != static.shape:
        raise OtherValues
    if value.data_ptr() != static.data_ptr():
        static.copy_(value)


def _expect(value: Any, expected: Any) -> None:
    if not (torch.equal(value, expected) if isinstance(value, Tensor) else value == expected):
        raise OtherValues
