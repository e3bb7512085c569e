"""The example in the architecture page runs each stage of a preparation alone."""

import pytest
import torch

from lightning_fastpath.verify.verifier import Mismatch
from tests.test_docs import blocks
from tests.training import ConvNet


@pytest.fixture
def stages(target):
    torch.manual_seed(0)
    names = {"model": ConvNet().to(target.accelerator), "x": torch.randn(4, 3, 6, 6, device=target.accelerator)}
    set_up, *rest = blocks("architecture", "python")[-5:]
    exec(set_up, names)
    return names, dict(zip(("trace", "compile", "verify", "capture"), rest, strict=True))


def test_tracing_compiles_nothing_and_its_graph_compiles_alone(stages):
    names, code = stages
    exec(code["trace"], names)
    (subgraph,) = names["subgraphs"]  # the two blocks share it
    assert "conv2d" in subgraph.module.code
    (traced,), (compiled,) = (run(*subgraph.example_inputs) for run in (subgraph.as_traced, names["compiled"].run))
    torch.testing.assert_close(compiled, traced)


def test_compiling_verifying_and_capturing_each_leave_the_model_as_it_was(stages, target, monkeypatch):
    (names, code), random_state = stages, torch.get_rng_state()
    model = names["model"]
    exec(code["compile"], names)
    assert names["program"].last_subgraph is not None
    with torch.compiler.set_stance("fail_on_recompile"):  # verifying compiles nothing
        exec(code["verify"], names)
    assert names["verdict"].difference < 1e-5 and names["verdict"].doubt is None
    if target.graphs:
        exec(code["capture"], names)
        torch.testing.assert_close(names["outputs"], [model(names["x"])])
    assert all(each.grad is None for each in model.parameters()) and torch.equal(torch.get_rng_state(), random_state)

    model.head.bias.data.add_(1)
    with pytest.raises(Mismatch, match="output 0 differs"):
        names["verifier"].check(names["program"], names["program"].forward)
