"""Models for the `fastpath` command, with random weights and data. docs/diagnosing.md has the commands."""

import lightning as L
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

_DEEPVITS = {
    "small": {"image_size": 64, "patch_size": 8, "dim": 128, "depth": 2, "heads": 4, "mlp_dim": 256},
    "full": {"image_size": 256, "patch_size": 32, "dim": 1024, "depth": 6, "heads": 16, "mlp_dim": 2048},
}


class Classifier(L.LightningModule):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        images, labels = batch
        return F.cross_entropy(self.model(images), labels)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


class _WastefulNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias, eps, repeats):
        y, mean, rstd = torch.native_layer_norm(x, weight.shape, weight, bias, eps)
        ctx.save_for_backward(x, mean, rstd, weight, bias)
        ctx.repeats = repeats
        return y

    @staticmethod
    def backward(ctx, dy):
        x, mean, rstd, weight, bias = ctx.saved_tensors
        dy = dy.contiguous()
        for _ in range(ctx.repeats):
            grads = torch.ops.aten.native_layer_norm_backward(dy, x, weight.shape, mean, rstd, weight, bias, [True] * 3)
        return *grads, None, None


class SlowLayerNorm(nn.Module):
    """A regression on purpose: the same results, from a backward kernel that runs several times."""

    def __init__(self, norm: nn.LayerNorm, repeats: int) -> None:
        super().__init__()
        self.weight, self.bias, self.eps, self.repeats = norm.weight, norm.bias, norm.eps, repeats

    def forward(self, x: Tensor) -> Tensor:
        return _WastefulNorm.apply(x.to(self.weight.dtype).contiguous(), self.weight, self.bias, self.eps, self.repeats)


def deepvit(size: str = "small", batch_size: int | None = None, norm_repeats: int = 1):
    """``size="full"`` is the benchmarks' DeepViT. ``norm_repeats`` above 1 slows LayerNorm's backward pass."""
    from vit_pytorch.deepvit import DeepViT

    model = DeepViT(**_DEEPVITS[size], num_classes=1000, dropout=0.1, emb_dropout=0.1)
    for path, module in list(model.named_modules()):
        if isinstance(module, nn.LayerNorm) and norm_repeats > 1:
            model.set_submodule(path, SlowLayerNorm(module, norm_repeats))
    return Classifier(model), _batches(batch_size or (64 if size == "full" else 8), _DEEPVITS[size]["image_size"])


def resnet50(image_size: int = 112, batch_size: int = 4):
    import timm

    return Classifier(timm.create_model("resnet50")), _batches(batch_size, image_size)


def vit(image_size: int = 112, batch_size: int = 8):
    import timm

    return Classifier(timm.create_model("vit_tiny_patch16_224", img_size=image_size)), _batches(batch_size, image_size)


def _batches(batch_size: int, image_size: int) -> DataLoader:
    """Ready on the GPU if there is one, so that no loader is timed."""
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        batch = torch.randn(batch_size, 3, image_size, image_size), torch.randint(1000, (batch_size,))
    return DataLoader([batch] * 1000, batch_size=None)
