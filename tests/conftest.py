import functools
import gc
import logging
import os
import sys
import types
from importlib.util import find_spec

import pytest
import torch

from tests import interpreter

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # the real kernel source, run on the CPU
    if find_spec("triton"):
        interpreter.keep_conditions_boolean()
        interpreter.speed_up()
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")  # scalar C++ needs no probing, and compiles sooner
os.environ.setdefault("OMP_NUM_THREADS", "1")  # for the processes that tests start
os.environ.pop("FASTPATH", None)
torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    for item in items:
        if "kernel_device" in item.fixturenames and torch.cuda.is_available():
            item.add_marker(pytest.mark.gpu)  # so that `-m gpu` selects all that a CPU cannot check
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


def pytest_collection_finish():
    gc.freeze()  # each collection would walk the millions of objects that the imports have made
    gc.set_threshold(700 if torch.cuda.is_available() else 10_000)  # on a GPU, garbage holds memory that tests measure


@pytest.fixture(autouse=True)
def quiet_and_tidy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # so that fp32 can be compared tightly
    for name in ("lightning.pytorch", "pytorch_lightning", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)


@pytest.fixture(autouse=True)
def ab_test_only_on_request(request, monkeypatch):
    """The A/B test against eager depends on the time, so only a test that controls the clock, or asks, has one."""
    from tests.training import skip_the_ab_test

    if "clock" not in request.fixturenames and not request.node.get_closest_marker("ab_test"):
        skip_the_ab_test(monkeypatch)


@pytest.fixture(autouse=True)
def findings_of_this_test_alone(tmp_path_factory, monkeypatch):
    from lightning_fastpath.core import earlier_runs

    monkeypatch.setattr(earlier_runs, "folder", functools.cache(lambda: tmp_path_factory.mktemp("findings")))


@pytest.fixture(autouse=True)
def no_search_for_optimizers_outlasts_a_test():
    """An accelerated module that has met none listens until it is collected."""
    yield
    sys.modules["torch.optim.optimizer"]._global_optimizer_post_hooks.clear()


@pytest.fixture(autouse=True)
def workers_only_on_request(request, monkeypatch):
    """When workers finish depends on the time, so other tests wait for the compiler."""
    from lightning_fastpath.runtime import policy
    from lightning_fastpath.workers import pool

    for name in ("PREPARING_SECONDS", "KERNEL_SECONDS"):
        monkeypatch.setattr(policy, name, float("inf"))
    if not request.node.get_closest_marker("workers"):
        monkeypatch.setattr(pool, "capacity", lambda *_: 0)


@pytest.fixture(autouse=True)
def layout_kernel_only_on_request(request, monkeypatch):
    from tests.training import skip_the_interpreted_layout_kernel

    if "kernel_device" not in request.fixturenames and not request.node.get_closest_marker("lays_out"):
        skip_the_interpreted_layout_kernel(monkeypatch)


@pytest.fixture
def clock(monkeypatch):
    """Stands in for the host's clock. The test advances ``now``."""
    from lightning_fastpath.metrics import timing

    clock = types.SimpleNamespace(now=0.0)
    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: clock.now))
    return clock


@pytest.fixture
def kernel_device():
    pytest.importorskip("triton")
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=["cpu", "simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def target(request, monkeypatch):
    """Where to train: without graphs, with simulated ones, or with CUDA's."""
    from tests.training import prepare_target

    return prepare_target(request.param, monkeypatch)
