"""Where rounding decides on which side of a jump a value falls, either side is right. Nothing else is excused."""

import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.nn import functional as F

from lightning_fastpath import FastPath
from lightning_fastpath.verify import numerics, runs, sketches, verifier
from tests.runtime.test_faults import BACKENDS, exact
from tests.training import Task, batches, compare, fit

HAIR = 1e-7
JUMPS = {
    "relu": F.relu,
    "abs": torch.abs,
    "clamp": lambda x: x.clamp(max=0),
    "maximum": lambda x: torch.maximum(x, -2 * x),
    "choice": lambda x: torch.where(x > 0, x + 1, x - 1),  # as a router's or a codebook's: the output jumps too
}


class OnTheEdge(nn.Module):
    """The input of the jump is a hair's breadth from zero, on the given side."""

    def __init__(self, jump, side):
        super().__init__()
        self.jump, self.side = jump, side
        self.level, self.head = nn.Parameter(torch.ones(1)), nn.Linear(6, 2)

    def forward(self, x):
        return self.head(x.mean((1, 2))) + self.jump((self.level - 1).add(self.side * HAIR))


class Still(Task):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)  # the level stays on the edge


def rounding_across(graph, example_inputs):
    (node,) = [node for node in graph.graph.nodes if node.args[1:] in ((HAIR,), (-HAIR,))]
    node.update_arg(1, -node.args[1])
    graph.recompile()
    return graph.forward


def skewing_the_head(graph, example_inputs):
    return lambda *args: [out * 1.001 if out is not None and out.dim() == 2 else out for out in graph(*args)]


@pytest.fixture(autouse=True)
def fresh_compiles():
    torch.compiler.reset()


@pytest.mark.parametrize("side", [1, -1])
@pytest.mark.parametrize("jump", JUMPS)
def test_a_backend_that_rounds_across_a_jump_is_kept(target, jump, side):
    backend = aot_autograd(fw_compiler=rounding_across, bw_compiler=exact)
    fast = fit(lambda: Still(OnTheEdge(JUMPS[jump], side)), FastPath(backend=backend, strict=True), target)
    fast.assert_fast(target)
    other_side = fit(lambda: Still(OnTheEdge(JUMPS[jump], -side)), None, target)
    torch.testing.assert_close(fast.model.losses[-1], other_side.model.losses[-1])
    torch.testing.assert_close(fast.model.net.level.grad, other_side.model.net.level.grad)


@pytest.mark.parametrize("side", [1, -1])
def test_a_jump_excuses_no_tensor_that_it_does_not_move(target, side):
    backend = aot_autograd(fw_compiler=rounding_across, bw_compiler=skewing_the_head)
    fast = compare(lambda: Still(OnTheEdge(F.relu, side)), target, {"backend": backend}, warns=1)
    assert "the gradient of head.weight differs" in fast.warnings[0]


def moved(index=0, by=0.0, size=64):
    values = torch.ones(size)
    values[index] += by
    return {"it": sketches.sketch(values)}


@pytest.mark.parametrize(
    ("candidate", "across", "excused"),
    [
        pytest.param(moved(3, 0.5), moved(3, 0.5), True, id="the jump"),
        pytest.param(moved(4, 0.5), moved(3, 0.5), False, id="as far, but elsewhere"),
        pytest.param(moved(3, 2.0), moved(3, 0.5), False, id="far beyond the jump"),
        pytest.param(moved(3, torch.nan), moved(3, 0.5), False, id="not a number"),
        pytest.param(moved(3, 0.5), moved(3, torch.inf), False, id="eager overflowed"),
        pytest.param(moved(3, 0.5), moved(3, 0.5, size=32), False, id="eager gave another size"),
        pytest.param(moved(3, 0.5), {"it": None}, False, id="eager gave nothing"),
    ],
)
def test_a_jump_excuses_only_a_difference_like_itself(candidate, across, excused):
    for pair in ((moved(), across), (across, moved())):
        assert (numerics.Noise(moved(), moved(), [pair], 1e-5).judge(candidate, moved()).fault is None) == excused


def test_a_backend_that_spoils_a_weight_is_not_excused_by_eager_runs_on_that_weight():
    def spoiling(graph, example_inputs):
        return lambda *args: (model.net.head.bias.data.add_(1), graph(*args))[1]

    model = Task()
    fast = fit(lambda: model, FastPath(backend=spoiling), data=batches((4,) * 4))
    assert "output 0 differs" in fast.warnings[0]


def test_a_mismatch_stands_if_eager_cannot_be_run_again(monkeypatch):
    run_nudged = runs.SampleRuns.eager

    def only_once(self, nudge, watch):
        if nudge.draw:
            raise torch.OutOfMemoryError("out of memory")
        return run_nudged(self, nudge, watch)

    monkeypatch.setattr(runs.SampleRuns, "eager", only_once)
    backend, cause = BACKENDS["wrong backward"]
    assert cause in compare(Task, options={"backend": backend}, warns=1).warnings[0]


def test_a_candidate_that_agrees_costs_no_further_runs(monkeypatch):
    measured = []
    monkeypatch.setattr(verifier._Baseline, "_add_opposed_pair", lambda self: measured.append(self))
    compare(Task, options={"backend": "aot_eager"}).assert_fast()
    assert not measured
