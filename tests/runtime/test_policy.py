"""The policy needs no model, no tensor and no clock."""

import copy
from types import SimpleNamespace

import pytest

from lightning_fastpath.compile.spec import FULLGRAPH, CompileConfig
from lightning_fastpath.core.reasons import Code
from lightning_fastpath.runtime import policy
from lightning_fastpath.runtime.policy import Action, CallFacts, Stats
from lightning_fastpath.runtime.states import Active, Cold, Disabled, Failures, Invalidated, Probing


def active(config=CompileConfig(), later_graphs=None):  # noqa: B008
    return Active(None, SimpleNamespace(config=config, later_graphs=later_graphs), Failures())


def seen(steps, **more):
    return Stats(**{"first_step": 2, "last_step": 2, "steps": steps, "used_outputs": (True,), **more})


ACTIONS = {
    "a first sighting": (Cold(), seen(1), CallFacts(2), Action.EAGER),
    "a second one": (Cold(), seen(2), CallFacts(3), Action.PREPARE),
    "the last step that is not rare": (Cold(), seen(2), CallFacts(41), Action.PREPARE),
    "a short last batch": (Cold(), seen(2), CallFacts(42), Action.EAGER),
    "a shape that may be chance": (Cold(), seen(3), CallFacts(5, dynamic=active()), Action.DELEGATE),
    "a common shape": (Cold(), seen(4), CallFacts(20, dynamic=active()), Action.PREPARE),
    "one with a graph already": (Cold(), seen(4), CallFacts(20, dynamic=active(FULLGRAPH, 0)), Action.DELEGATE),
    "unknown outputs": (Cold(), seen(2, used_outputs=None), CallFacts(3), Action.PROBE),
    "still unknown": (Probing(None, 2), seen(4, used_outputs=None), CallFacts(5), Action.PROBE),
    "never known": (Probing(None, 2), seen(5, used_outputs=None), CallFacts(6), Action.PREPARE),
    "known": (Probing(None, 2), seen(3), CallFacts(4), Action.PREPARE),
    "a steady call": (active(), seen(9), CallFacts(10), Action.RUN),
    "a new path": (active(), seen(9), CallFacts(10, met_unverified_path=True), Action.PREPARE),
    "one too many": (active(), seen(9, preparations=16), CallFacts(10, met_unverified_path=True), Action.RUN),
    "a new shape": (active(), seen(9, verified_shapes={1, 2}), CallFacts(10, None, False, True), Action.PREPARE),
    "a fourth": (active(), seen(9, verified_shapes={1, 2, 3}), CallFacts(10, None, False, True), Action.RUN),
    "rare recomputes": (active(), seen(9, runs=12, recomputes=3), CallFacts(10), Action.RUN),
    "regular ones": (active(), seen(9, runs=11, recomputes=3), CallFacts(10), Action.DISABLE),
    "a gradient penalty": (Cold(), seen(1), CallFacts(2, Code.DOUBLE_BACKWARD()), Action.DISABLE),
    "after a failure": (Invalidated(Failures()), seen(9, used_outputs=None), CallFacts(10), Action.PREPARE),
    "disabled": (Disabled(()), seen(9), CallFacts(10, Code.DOUBLE_BACKWARD()), Action.EAGER),
}


@pytest.mark.parametrize("case", ACTIONS)
def test_the_next_action_follows_from_its_arguments_and_changes_none(case):
    state, stats, call, expected = ACTIONS[case]
    before = copy.deepcopy(stats)
    assert policy.next_action(state, stats, call) is expected and stats == before


def test_a_failure_costs_no_more_than_it_has_to():
    capture, call, state = Code.LATER_CAPTURE_FAILED("x"), Code.CALL_FAILED("x"), active(FULLGRAPH)
    assert policy.state_after(state, Code.NO_FREE_GRAPH()) is state
    assert policy.state_after(state, capture) == Invalidated(Failures(capture=capture))
    assert policy.state_after(state, call) == Invalidated(Failures({FULLGRAPH: call}))
    assert policy.state_after(active(), call) == Disabled((Code.UNTOUCHED(call),))
    assert isinstance(policy.state_after(state, Code.CHANGES_STATE("net.calls")), Disabled)
