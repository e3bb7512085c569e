"""What the card, or Lightning, does to the compiler."""

from contextlib import contextmanager

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from tests.training import Block, ConvNet, Task, compare


def test_a_graph_that_inductor_skips_gives_inductors_reason(monkeypatch):
    from torch._inductor import compile_fx

    def as_on_a_card_without_bf16(graph):
        raise torch._dynamo.exc.SkipFrame("BF16 is not supported")

    monkeypatch.setattr(compile_fx, "_check_triton_bf16_support", as_on_a_card_without_bf16)
    options = {"backend": "inductor", "backend_options": {"fx_graph_cache": False}}
    run = compare(lambda: Task(nn.Sequential(nn.Flatten(), nn.Linear(108, 2))), options=options, warns=1)
    assert "BF16 is not supported" in run.warnings[0] and "BF16 is not supported" in run.region()["reason"]


class Centering(Block):
    def forward(self, x):
        with torch.no_grad():
            mean = x.mean()
        return super().forward(x - mean)


def test_a_precision_plugin_that_replaces_no_grad_breaks_no_graph(monkeypatch):
    """As Lightning's main branch does in each step, to empty autocast's cache."""
    stock, no_grad = MixedPrecision.forward_context, torch.no_grad

    @contextmanager
    def emptying_the_cache():
        with no_grad():
            yield
        torch.clear_autocast_cache()

    @contextmanager
    def forward_context(self):
        with stock(self), pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch, "no_grad", ours := lambda: emptying_the_cache())
            yield
            assert torch.no_grad is ours

    def train():
        graphs = []
        options = {"backend": lambda graph, inputs: graphs.append(graph) or graph.forward}
        run = compare(lambda: Task(ConvNet(Centering)), options=options, precision="bf16-mixed", tolerance=1e-2)
        run.assert_fast()
        return len(graphs), run.report["causes"], run.region()["fast_calls"]

    expected = train()
    monkeypatch.setattr(MixedPrecision, "forward_context", forward_context)
    assert train() == expected
