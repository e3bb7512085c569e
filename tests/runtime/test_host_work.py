"""The Python that FastPath runs in a steady step. It counts calls, so no clock can make it fail."""

import sys
from collections import Counter

import pytest
from torch import nn

from lightning_fastpath import FastPath
from tests.training import Block, ConvNet, Task, batches, fit, prepare_target

STEPS = 4


def calls_in_a_step(blocks, target):
    """Of Python functions, by the function of ours that made them. The Trainer's and the test's do not count."""
    counts = Counter()

    def count(frame, event, _):
        is_ours = event == "call" and "lightning_fastpath" in frame.f_globals.get("__name__", "")
        if is_ours or (event == "call" and "lightning_fastpath" in frame.f_back.f_globals.get("__name__", "")):
            counts[frame.f_code.co_name] += 1 / STEPS

    class Counted(Task):
        def on_train_batch_start(self, batch, batch_idx):
            sys.setprofile(count if 10 <= batch_idx < 10 + STEPS else None)

    def make():
        net = ConvNet()
        net.blocks = nn.ModuleList(Block() for _ in range(blocks))
        return Counted(net)

    try:
        fit(make, FastPath(backend="eager", throughput=False), target, batches((4,) * 16)).assert_fast(target)
    finally:
        sys.setprofile(None)
    return counts


@pytest.mark.parametrize(
    ("name", "most", "most_per_parameter"), [("simulated", 315, 2), pytest.param("cuda", 275, 0, marks=pytest.mark.gpu)]
)
def test_a_replayed_step_makes_a_bounded_number_of_calls(name, most, most_per_parameter, monkeypatch):
    target = prepare_target(name, monkeypatch)
    small, large = calls_in_a_step(2, target), calls_in_a_step(12, target)
    added_parameters = 10 * len(list(Block().parameters()))
    assert 50 < small.total() <= most, small.most_common()
    assert large.total() - small.total() <= most_per_parameter * added_parameters, (large - small).most_common()
