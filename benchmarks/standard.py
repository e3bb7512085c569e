"""Common models without obstacles to a graph. A ``small`` one has the same code, and suits a CPU."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import lightning as L
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.base import Batch, Part, Supervised, Workload
from benchmarks.inputs import classification_loss, draw, labelled_images, own_loss, padding_mask

_WHOLE = (Part("model"),)
_SMALL_ENCODER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}


class Tutorial(L.LightningModule):
    """A first Lightning model: its layers are on the module, with a metric and two logged values."""

    def __init__(self) -> None:
        from torchmetrics import Accuracy

        super().__init__()
        self.conv1, self.conv2, self.conv3 = (nn.Conv2d(*pair, 3, padding=1) for pair in pairwise([3, 32, 64, 128]))
        self.head, self.accuracy = nn.Linear(128 * 4 * 4, 10), Accuracy("multiclass", num_classes=10)

    def forward(self, x: Tensor) -> Tensor:
        for conv in (self.conv1, self.conv2, self.conv3):
            x = F.max_pool2d(F.relu(conv(x)), 2)
        return self.head(x.flatten(1))

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        logits = self(batch["image"])
        self.log("loss", loss := F.cross_entropy(logits, batch["label"]))
        self.log("accuracy", self.accuracy(logits, batch["label"]))
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


def tutorial(small: bool = False) -> Workload:
    parts = tuple(map(Part, ("conv1", "conv2", "conv3", "head")))
    return Workload(Tutorial(), parts, partial(labelled_images, 4 if small else 128, 32, 10), channels_last=True)


def bert(small: bool = False) -> Workload:
    from transformers import BertConfig, BertForSequenceClassification

    config = BertConfig(**(_SMALL_ENCODER | {"vocab_size": 128} if small else {}))
    texts, shortest, longest = (2, 8, 16) if small else (32, 64, 128)

    def make_batch() -> Batch:
        length = draw(shortest, longest)
        mask = padding_mask(texts, shortest // 4, length, length)
        tokens = torch.randint(1, config.vocab_size, mask.shape) * mask
        return {"input_ids": tokens, "attention_mask": mask.long(), "labels": torch.randint(2, (texts,))}

    module = Supervised(BertForSequenceClassification(config), own_loss)
    return Workload(module, (Part("model", dynamic=True),), make_batch, batches=16, varies=True)


def clip(small: bool = False) -> Workload:
    from transformers import CLIPConfig, CLIPModel

    pairs, side = (2, 64) if small else (64, 224)
    sizes = {"text_config": _SMALL_ENCODER, "vision_config": _SMALL_ENCODER | {"image_size": side}}
    config = CLIPConfig(**(sizes if small else {}))

    def make_batch() -> Batch:
        tokens = torch.randint(config.text_config.eos_token_id, (pairs, 77))
        tokens[:, -1] = config.text_config.eos_token_id
        return {"input_ids": tokens, "pixel_values": torch.randn(pairs, 3, side, side)}

    module = Supervised(CLIPModel(config), lambda model, batch: model(**batch, return_loss=True).loss)
    return Workload(module, _WHOLE, make_batch)


def dit(small: bool = False) -> Workload:
    from diffusers import DiTTransformer2DModel

    latents, side, layers, heads, width = (2, 8, 2, 2, 16) if small else (32, 32, 12, 12, 64)
    model = DiTTransformer2DModel(heads, width, in_channels=4, num_layers=layers, sample_size=side, patch_size=2)

    def loss(model: nn.Module, batch: Batch) -> Tensor:
        return F.mse_loss(model(batch["noisy"], batch["time"], batch["label"]).sample.float(), batch["noise"])

    def make_batch() -> Batch:
        maps = {name: torch.randn(latents, 4, side, side) for name in ("noisy", "noise")}
        return maps | {name: torch.randint(1000, (latents,)) for name in ("time", "label")}

    return Workload(Supervised(model, loss), _WHOLE, make_batch)


def _language_model(family: str, small: bool, length: int, **sizes: int | bool) -> Workload:
    from transformers import AutoConfig, AutoModelForCausalLM

    few = _SMALL_ENCODER | {"vocab_size": 128, "num_key_value_heads": 1}
    config = AutoConfig.for_model(family, use_cache=False, **(sizes | few if small else sizes))

    def make_batch() -> Batch:
        tokens = torch.randint(config.vocab_size, (4, 16 if small else length))
        return {"input_ids": tokens, "labels": tokens.clone()}

    return Workload(Supervised(AutoModelForCausalLM.from_config(config), own_loss), _WHOLE, make_batch)


def qwen(small: bool = False) -> Workload:
    return _language_model(
        "qwen2", small, 1024, vocab_size=151936, hidden_size=896, intermediate_size=4864, num_hidden_layers=24,
        num_attention_heads=14, num_key_value_heads=2, tie_word_embeddings=True,
    )  # fmt: skip


def llama(small: bool = False) -> Workload:
    return _language_model(
        "llama", small, 2048, vocab_size=32000, hidden_size=2048, intermediate_size=8192, num_hidden_layers=8,
        num_attention_heads=32, num_key_value_heads=8,
    )  # fmt: skip


def _classifier(name: str, small_name: str, channels_last: bool, small: bool = False) -> Workload:
    import timm

    model = timm.create_model(small_name if small else name, drop_path_rate=0.1)
    make_batch = partial(labelled_images, *((2, 160) if small else (64, 224)))
    return Workload(Supervised(model, classification_loss), _WHOLE, make_batch, channels_last=channels_last)


def deeplab(small: bool = False) -> Workload:
    from torchvision.models import segmentation

    build = segmentation.deeplabv3_mobilenet_v3_large if small else segmentation.deeplabv3_resnet50
    images, side = (2, 32) if small else (8, 512)

    def loss(model: nn.Module, batch: Batch) -> Tensor:
        maps = model(batch["image"])
        return F.cross_entropy(maps["out"], batch["mask"]) + 0.5 * F.cross_entropy(maps["aux"], batch["mask"])

    def make_batch() -> Batch:
        return {"image": torch.randn(images, 3, side, side), "mask": torch.randint(21, (images, side, side))}

    module = Supervised(build(weights_backbone=None, aux_loss=True), loss)
    return Workload(module, _WHOLE, make_batch, channels_last=True)


class UNet3d(nn.Module):
    def __init__(self, widths: list[int], classes: int) -> None:
        def stage(inputs: int, outputs: int, stride: int) -> nn.Module:
            convs = nn.Conv3d(inputs, outputs, 3, stride, 1), nn.Conv3d(outputs, outputs, 3, 1, 1)
            layers = ([conv, nn.InstanceNorm3d(outputs, affine=True), nn.LeakyReLU(inplace=True)] for conv in convs)
            return nn.Sequential(*(layer for three in layers for layer in three))

        super().__init__()
        self.down = nn.ModuleList([stage(1, widths[0], 1), *(stage(*pair, 2) for pair in pairwise(widths))])
        self.grow = nn.ModuleList(nn.ConvTranspose3d(*pair, 2, 2) for pair in pairwise(widths[::-1]))
        self.up = nn.ModuleList(stage(2 * width, width, 1) for width in widths[-2::-1])
        self.head = nn.Conv3d(widths[0], classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = [x := stage(x) for stage in self.down]
        for grow, stage, skip in zip(self.grow, self.up, skips[-2::-1], strict=True):
            x = stage(torch.cat([grow(x), skip], 1))
        return self.head(x)


def unet3d(small: bool = False) -> Workload:
    widths, side = ([4, 8], 8) if small else ([32, 64, 128, 256], 96)

    def make_batch() -> Batch:
        return {"image": torch.randn(2, 1, side, side, side), "label": torch.randint(3, (2, side, side, side))}

    return Workload(Supervised(UNet3d(widths, 3), classification_loss), _WHOLE, make_batch)


STANDARD: dict[str, Callable[..., Workload]] = {  # each takes `small`
    "tutorial": tutorial,
    "bert": bert,
    "clip": clip,
    "dit": dit,
    "qwen": qwen,
    "llama": llama,
    "convnext": partial(_classifier, "convnext_tiny", "test_convnext", True),
    "efficientnet": partial(_classifier, "efficientnet_b0", "test_efficientnet", True),
    "vit": partial(_classifier, "vit_base_patch16_224", "test_vit", False),
    "deeplab": deeplab,
    "unet3d": unet3d,
}
