"""Recording a CUDA graph so that a failure leaves the process usable."""

import gc
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from lightning_fastpath._compat.cuda import allocating_from, borrowing, device_wide_calls, leave_capture_pool
from lightning_fastpath.core.allocation import allocated_bytes, make_workspaces
from lightning_fastpath.core.log import swallowing
from lightning_fastpath.core.patching import swapped
from lightning_fastpath.cudagraphs.buffers import weak_ref_tensor

_capturing = threading.RLock()


class Recording:
    def __init__(self, device: torch.device, pool: Any) -> None:
        self._device, self._pool = device, pool
        self.graphs: list[torch.cuda.CUDAGraph] = []
        self._open = False

    def cut(self) -> None:
        """What follows goes into a new graph."""
        self.finish()
        self.graphs.append(torch.cuda.CUDAGraph())
        self._open = True
        # thread_local: the data loader's pinning thread and NCCL's watchdog keep calling CUDA meanwhile.
        self.graphs[-1].capture_begin(pool=self._pool, capture_error_mode="thread_local")

    def finish(self) -> None:
        if self._open:
            self._open = False
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The CUDA Graph is empty")
                _end(self.graphs[-1], self._device, self._pool)

    def run(self, graphs: Sequence[torch.cuda.CUDAGraph]) -> None:
        """While none is open."""
        for graph in graphs:
            graph.replay()
        _stream(self._device).synchronize()

    def pooled_copy(self, tensor: Tensor) -> Tensor:
        """While none is open."""
        with borrowing(self._pool, torch.cuda.current_device()):
            pooled = tensor.new_empty_strided(tensor.shape, tensor.stride())
        return pooled.copy_(tensor)

    def reference(self, tensor: Tensor) -> Tensor:
        """By which a replay finds it. A tensor on the host is in no pool, so it is held."""
        return tensor.detach() if tensor.is_cpu else weak_ref_tensor(tensor)


@contextmanager
def recording(device: torch.device, pool: Any) -> Iterator[Recording]:
    recorder = Recording(device, pool)
    with _others_wait(), _on_capture_stream(device), _no_collection():
        try:
            recorder.cut()
            # A capture must end on the thread that began it, also when it is cut inside a backward pass.
            with torch.autograd.set_multithreading_enabled(False):
                yield recorder
        except BaseException:
            with swallowing(RuntimeError, "a failed capture could not be ended"):
                recorder.finish()
            recorder.graphs.clear()  # a traceback that is kept must not keep their memory
            raise
        recorder.finish()


def make_space(device: torch.device) -> int:
    """Return cached memory to the device, since a graph's pool cannot use it. Gives the bytes still reserved."""
    torch.cuda.synchronize(device)
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved(device)


@contextmanager
def working_in(device: torch.device, pool: Any) -> Iterator[Callable[[], int]]:
    """Eager work takes its memory from a pool of graphs. Gives a function for the bytes that it still holds there."""
    current, own = torch.cuda.current_stream(device), _stream(device)  # a pool's blocks belong to the capture's stream
    _renew_workspaces(device)
    own.wait_stream(current)
    allocated = allocated_bytes(device)
    try:
        with (
            torch.cuda.device(device),
            torch.cuda.stream(own),
            _no_collection(),
            borrowing(pool, torch.cuda.current_device()),
        ):
            yield lambda: allocated_bytes(device) - allocated
    finally:
        current.wait_stream(own)


@contextmanager
def returning_memory(device: torch.device) -> Iterator[None]:
    """For eager work that steady steps do not repeat: what it has made the allocator reserve is given back."""
    reserved = torch.cuda.memory_reserved(device) if device.type == "cuda" else None
    yield
    if reserved is not None and torch.cuda.memory_reserved(device) > reserved:
        torch.cuda.empty_cache()


def spare_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0]


def usable_bytes(device: torch.device) -> int:
    """What no tensor and no other process holds."""
    return spare_bytes(device) + torch.cuda.memory_reserved(device) - allocated_bytes(device)


def new_pool() -> Any:
    return torch.cuda.graph_pool_handle()


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def _on_capture_stream(device: torch.device) -> Iterator[None]:
    _renew_workspaces(device)
    _stream(device).synchronize()
    with torch.cuda.device(device), torch.cuda.stream(_stream(device)):
        yield


def _renew_workspaces(device: torch.device) -> None:
    """Graphs hold the address of cuBLAS's workspace. Made in a capture, it would pin that capture's pool.

    Lightning drops all workspaces around each fit, and newer torch drops the stream's whenever one of its graphs dies.
    So they come from a pool that is never released, where only the next workspace can take their place.
    """
    with torch.cuda.device(device), torch.cuda.stream(_stream(device)):
        index, pool = torch.cuda.current_device(), _workspace_pool(device)
        with swallowing(RuntimeError, "the allocator has no pools"), allocating_from(pool, index):
            make_workspaces(device)
        make_workspaces(device)


@cache
def _workspace_pool(device: torch.device) -> Any:
    return new_pool()


def _end(graph: torch.cuda.CUDAGraph, device: torch.device, pool: Any) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        # CUDA has invalidated the capture, and torch has left its allocator and random generator in capture mode.
        with swallowing(RuntimeError, "the allocator had left the capture's pool already"):
            leave_capture_pool(pool, device.index)
        spare = torch.cuda.CUDAGraph()
        spare.capture_begin(capture_error_mode="thread_local")
        torch.zeros(1, device=device)
        spare.capture_end()
        raise


@contextmanager
def _others_wait() -> Iterator[None]:
    """CUDA refuses any thread a wait for the whole device during a capture. So such a call waits for its end."""

    def between_captures(call: Callable[..., Any], /, *args: Any) -> Any:
        with _capturing:  # which also keeps the next one from beginning under it
            return call(*args)

    waiting = [(holder, name, partial(between_captures, holder[name])) for holder, name in device_wide_calls()]
    with _capturing, swapped(waiting):
        yield


@contextmanager
def _no_collection() -> Iterator[None]:
    """Destroying an old graph during a capture would invalidate it."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
