"""What a workload consists of."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import lightning as L
import torch
from torch import Tensor, nn

Batch = Any  # a dict of tensors, unless the model's library has its own form


@dataclass(frozen=True)
class Part:
    """A sub-model that a peer compiles."""

    path: str  # `*` stands for each child. Repeated blocks share their code, so they compile once
    dynamic: bool = False  # its shapes vary
    graphs: bool = True  # Inductor's CUDA graphs can serve it

    def modules(self, root: nn.Module) -> list[nn.Module]:
        found = [root]
        for name in self.path.split("."):
            found = [sub for each in found for sub in (each.children() if name == "*" else [each.get_submodule(name)])]
        return found


@dataclass(frozen=True)
class Workload:
    module: L.LightningModule  # with a method `loss(batch)`, if its step is nothing more
    parts: tuple[Part, ...]
    make_batch: Callable[[], Batch]  # on the default device, from torch's random state
    clip: float | None = None  # the gradients' norm
    batches: int = 4
    varies: bool = False  # in size, from batch to batch
    recurs: bool = True  # the same batches come round again. Otherwise each round has so many new ones
    channels_last: bool = False  # is the faster layout
    precision: str = "bf16-mixed"


class Supervised(L.LightningModule):
    def __init__(self, model: nn.Module, loss: Callable[[nn.Module, Batch], Tensor]) -> None:
        super().__init__()
        self.model, self._loss = model.train(), loss

    def loss(self, batch: Batch) -> Tensor:
        return self._loss(self.model, batch)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        loss = self.loss(batch)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-4)
