"""Kernels that are compiled while the first step runs."""

import os
import subprocess
import sys
import threading

import pytest

from lightning_fastpath.kernels import ahead

pytest.importorskip("triton")


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_a_fork_waits_for_the_thread_and_nothing_else_does():
    may_end, seen = threading.Event(), []
    ahead.compile_in_background(lambda: may_end.wait(60) and seen.append(ahead.is_ahead()))
    assert not ahead.is_ahead() and not seen
    threading.Timer(0.2, may_end.set).start()
    if not (child := os.fork()):
        os._exit(seen == [True])
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1


@pytest.mark.gpu
def test_the_optimizers_first_update_compiles_nothing():
    script = """if True:
        import torch, triton
        from lightning_fastpath.kernels import ahead, optimizer

        compiled, device = [], torch.device("cuda", 0)
        triton.knobs.runtime.jit_cache_hook = lambda **_: compiled.append(ahead.is_ahead())
        optimizer.compile_ahead(device)
        print(optimizer.fault_on(device), compiled)
    """
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.stdout.strip() == "None [True, True]", run.stderr
