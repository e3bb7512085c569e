"""cuBLAS's workspaces come and go under the graphs that use them."""

import pytest
import torch
from torch import nn

from lightning_fastpath import FastPath
from tests.training import Target, Task, batches, compare, fit

pytestmark = pytest.mark.gpu
CUDA = Target("cuda", graphs=True)


def products():
    """Their long sums of few results are what cuBLAS splits, and gathers in its workspace."""
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * 128 * 128, 64), nn.Tanh(), nn.Linear(64, 2))


def test_a_graph_outlives_the_workspace_that_it_was_captured_with():
    class Dropping(Task):
        def on_train_batch_start(self, batch, batch_idx):
            torch._C._cuda_clearCublasWorkspaces()
            torch.cuda.empty_cache()
            self.bystanders = [torch.zeros(8 << 20, device=self.device) for _ in range(4)]

        def on_train_batch_end(self, *_):
            assert not any(each.any() for each in self.bystanders)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1e-4)

    data = batches((32,) * 8, side=128)
    compare(lambda: Dropping(products()), CUDA, tolerance=2e-2, data=data, precision="bf16-mixed").assert_fast(CUDA)


def test_no_workspace_pins_the_pool_of_a_later_fit():
    class Looking(Task):
        def on_train_batch_end(self, *_):
            pools = [each for each in torch.cuda.memory_snapshot() if each["segment_pool_id"] != (0, 0)]
            self.held = {each["segment_pool_id"] for each in pools if each["allocated_size"] >= 1 << 20}

    first, second = (
        fit(lambda: Looking(products()), FastPath(backend="eager"), CUDA, batches(side=128)) for _ in range(2)
    )
    second.assert_fast(CUDA)
    assert first.model.held == second.model.held
