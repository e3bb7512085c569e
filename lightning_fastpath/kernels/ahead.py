"""Compiles kernels on other threads while the model's Python runs on. One at a time, they take a minute for a UNet."""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from lightning_fastpath.core.log import swallowing

_MAX_THREADS = 8
_is_ahead = ContextVar("fastpath_compiling_ahead", default=False)
is_ahead = _is_ahead.get
_in_background: list[threading.Thread] = []


class _Builders(ThreadPoolExecutor):
    def submit(self, compile_kernel: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
        return super().submit(_with_launcher, partial(compile_kernel, *args, **kwargs))


def _with_launcher(compile_kernel: Callable[[], Any]) -> Any:
    """Triton builds a kernel's launcher with a C compiler at the first launch, unless its cache has it."""
    from triton.runtime import driver

    kernel = compile_kernel()
    with swallowing(Exception, "a launcher was not built ahead"):  # then the first launch builds it, or says why not
        driver.active.launcher_cls(kernel.src, kernel.metadata)
    return kernel


@contextmanager
def compiling_ahead() -> Iterator[None]:
    """For a pass whose results are thrown away. A kernel that fails to compile does so again at its first launch."""
    import triton

    with (
        _Builders(min(os.cpu_count() or 1, _MAX_THREADS)) as threads,
        triton.AsyncCompileMode(threads, ignore_errors=True),
    ):
        token = _is_ahead.set(True)
        try:
            yield
        finally:
            _is_ahead.reset(token)


def launcher(kernel: Any, programs: int) -> Callable[..., Any]:
    """Ahead of time it launches nothing, so the caller has to fill the outputs itself."""
    return partial(kernel.run, grid=(programs,), warmup=is_ahead(), enable_fp_fusion=True)


def compile_in_background(launch: Callable[[], object]) -> None:
    """The kernels that ``launch`` would launch. Triton's own start, which takes a second, comes with the first."""

    def compile_kernels() -> None:
        with swallowing(Exception, "a kernel was not compiled in the background"), compiling_ahead():
            launch()

    (thread := threading.Thread(target=compile_kernels, name="FastPath's kernels")).start()
    _in_background.append(thread)


def wait_for_background() -> None:
    for thread in _in_background:
        thread.join()


if os.name == "posix":  # a loader's worker would inherit the pipe on which such a thread waits for its C compiler
    os.register_at_fork(before=wait_for_background)
