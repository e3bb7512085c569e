"""Random inputs, and the losses that several workloads share."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.base import Batch


def draw(least: int, most: int) -> int:
    return int(torch.randint(least, most + 1, (), device="cpu"))


def padding_mask(rows: int, shortest: int, longest: int, padded: int) -> Tensor:
    """True where a row has content. The first row is the longest."""
    lengths = torch.tensor([longest, *(draw(min(shortest, longest), longest) for _ in range(rows - 1))])
    return torch.arange(padded) < lengths[:, None]


def labelled_images(samples: int, size: int, classes: int = 1000) -> Batch:
    return {"image": torch.randn(samples, 3, size, size), "label": torch.randint(classes, (samples,))}


def own_loss(model: nn.Module, batch: Batch) -> Tensor:
    return model(**batch).loss


def classification_loss(model: nn.Module, batch: Batch) -> Tensor:
    return F.cross_entropy(model(batch["image"]), batch["label"])
