import math
import random
from dataclasses import replace

import pytest

from lightning_fastpath.bench.stats import noise
from lightning_fastpath.runs import Measurement
from tests.cli.records import measurement

TRIES = 300


def simulated(rng, ms=10.0, count=10, processes=1, offset=0.0, jitter=0.01, memory=0.0, **fields):
    """Each process is off by a factor of its own, and its noise is autoregressive."""
    times = []
    for _ in range(processes):
        level, wander = rng.gauss(0, offset), rng.gauss(0, jitter)
        for _ in range(count):
            wander = memory * wander + math.sqrt(1 - memory**2) * rng.gauss(0, jitter)
            times.append(ms * math.exp(level + wander))
    return Measurement("eager", tuple(times), processes=processes, **fields)


def share(verdicts, slowdown=1.0, same_run=False, **model):
    rng = random.Random(0)
    pairs = [(simulated(rng, **model), simulated(rng, 10 * slowdown, **model)) for _ in range(TRIES)]
    return sum(noise.change(*pair, same_run=same_run).verdict in verdicts for pair in pairs) / TRIES


NOISES = {
    "processes differ more than their rounds": {"offset": 0.007, "jitter": 0.001},
    "rounds that take turns": {"offset": 0.01, "jitter": 0.08, "same_run": True, "group": 0},
    "a drifting machine": {"offset": 0.01, "jitter": 0.06, "memory": 0.7},
    "the steps of a fit": {"count": 500, "jitter": 0.08, "memory": 0.99},
    "very unlike processes": {"offset": 0.05, "processes": 5},
}


@pytest.mark.parametrize("model", NOISES.values(), ids=NOISES)
def test_false_alarms_are_rarer_than_one_in_twenty_and_real_changes_are_found(model):
    assert share(("faster", "slower"), **model) <= 0.05
    assert share(("slower",), slowdown=1.35, **model) >= 0.9
    assert share(("faster",), slowdown=1 / 1.35, **model) >= 0.9


def test_an_interval_holds_the_true_mean_95_times_in_100():
    rng = random.Random(0)
    for count in (3, 7, 10):
        found = [noise.estimate([rng.gauss(10, 1) for _ in range(count)]) for _ in range(2000)]
        assert sum(abs(each.mean - 10) < each.margin for each in found) / 2000 == pytest.approx(0.95, abs=0.015)


def test_taking_turns_cancels_what_both_variants_felt():
    load = (1.0, 1.6, 1.1, 1.9, 1.0, 1.4)
    before, after = (Measurement("x", tuple(ms * factor for factor in load), group=0) for ms in (10, 10.5))
    assert noise.change(before, after, same_run=True).verdict == "slower"
    assert noise.change(before, after, same_run=False).verdict == "within noise"
    assert noise.change(before, replace(after, group=1), same_run=True).verdict == "within noise"


def test_a_busier_machine_explains_only_a_slower_step_on_the_same_host():
    before, slower = measurement(10, host_ms=(20.0,)), measurement(12, host_ms=(25.0,))
    assert noise.change(before, slower, same_run=False).verdict == "within noise"
    assert noise.change(before, slower, same_run=False, same_host=False).verdict == "slower"
    assert noise.change(before, measurement(9, host_ms=(25.0,)), same_run=False).verdict == "faster"
