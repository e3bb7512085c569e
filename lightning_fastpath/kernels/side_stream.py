"""Ops that run beside the kernels that follow them in a CUDA graph, from a `start` to its `finish`.

A `start` declares that its token aliases its operands. So compiled code leaves their memory alone while the token
lives. Outside a capture the work is done at `finish`, which lets verification notice if that ever fails to hold.
"""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

MARK = "fastpath_side_stream"  # in a traced graph's `meta`, if its backward pass is to use these ops
STREAMS: dict[torch.device, torch.cuda.Stream] = {}  # of the devices on which these ops have run
_unjoined: dict[int, set[torch.cuda.Event]] = {}  # of each capture that is open, by its thread


def capture_begins() -> None:
    _unjoined[threading.get_ident()] = set()


def capture_ends() -> None:
    """Just before. A capture may be cut between a `start` and its `finish`."""
    for event in _unjoined.pop(threading.get_ident(), ()):
        event.wait()


def _token(like: Tensor, *_: Any) -> Tensor:
    return like.new_empty(0)


def _start(work: Callable[[], Tensor], like: Tensor) -> Tensor:
    token, device = _token(like), like.device
    if like.is_cuda and device not in STREAMS:
        STREAMS[device] = torch.cuda.Stream(device)
    is_captured = like.is_cuda and threading.get_ident() in _unjoined
    vars(token).update(work=work, finish=_forked(work, device) if is_captured else work)  # `work` holds the operands
    return token


def _forked(work: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    side = STREAMS[device]
    side.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(side):
        try:
            result = work()
        finally:
            _unjoined[threading.get_ident()].add(done := side.record_event())

    def wait() -> Tensor:
        if done in (events := _unjoined.get(threading.get_ident(), set())):
            events.remove(done)
            done.wait(torch.cuda.current_stream(device))
        return result

    return wait


def _start_mm(left: Tensor, right: Tensor) -> Tensor:
    # Made here, it can take the place of an activation. The allocator keeps each stream's memory apart.
    result = left.new_empty(len(left), right.shape[1])
    return _start(partial(torch.mm, left, right, out=result), left)


def _start_filter_gradient(dy: Tensor, x: Tensor, weight: Tensor, *settings: Any) -> Tensor:
    gradients = partial(torch.ops.aten.convolution_backward, dy, x, weight, None, *settings, (False, True, False))
    return _start(lambda: gradients()[1], dy)


def _finish(token: Tensor, size: list[int], stride: list[int]) -> Tensor:
    result: Tensor = vars(token)["finish"]()
    vars(token).clear()
    return result


_OPS: dict[str, tuple[str, Callable[..., Tensor], Callable[..., Tensor]]] = {
    "start_mm": ("(Tensor(a) left, Tensor(a) right) -> Tensor(a)", _start_mm, _token),
    "start_filter_gradient": (
        "(Tensor(a) dy, Tensor(a) x, Tensor(a) weight, int[] stride, int[] padding, int[] dilation, bool transposed, "
        "int[] output_padding, int groups) -> Tensor(a)",
        _start_filter_gradient,
        _token,
    ),
    "finish": ("(Tensor token, int[] size, int[] stride) -> Tensor", _finish, Tensor.new_empty_strided),
}
for _name, (_schema, _real, _fake) in _OPS.items():
    torch.library.define(f"fastpath::{_name}", _schema)
    torch.library.impl(f"fastpath::{_name}", "CompositeExplicitAutograd", _real)
    torch.library.register_fake(f"fastpath::{_name}", _fake)
