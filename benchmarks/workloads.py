"""The models and batches. All have random weights, and most train with AdamW in bf16 autocast."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from benchmarks.base import Batch, Part, Supervised, Workload
from benchmarks.everyday import EVERYDAY
from benchmarks.inputs import classification_loss, labelled_images
from benchmarks.projects import PROJECTS
from benchmarks.records import RECORDS
from benchmarks.standard import STANDARD


def diffusion(name: str) -> Workload:
    from examples.latent_diffusion import build, model_config

    config = model_config(name)
    module, _ = build(config.model)
    size, samples, words = config.data.image_size, config.data.batch_size, module.text_encoder.config.vocab_size
    return Workload(
        module,
        (Part("vae.encoder"), Part("text_encoder"), Part("unet")),
        lambda: {"image": torch.rand(samples, 3, size, size) * 2 - 1, "tokens": torch.randint(words, (samples, 77))},
        channels_last=True,
        precision=config.get("trainer", {}).get("precision", Workload.precision),
    )


class _Encoding(nn.Module):
    """The head gives the Trainer something to train."""

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder, self.head = encoder.requires_grad_(False), nn.Linear(encoder.conv_out.out_channels, 1)

    def loss(self, batch: Batch) -> Tensor:
        with torch.no_grad():
            moments = self.encoder(batch["image"])
        return self.head(moments.mean((2, 3))).float().square().mean()


def vae_encoder() -> Workload:
    whole = diffusion("sd-small")
    module = Supervised(_Encoding(whole.module.vae.encoder), _Encoding.loss)
    return Workload(module, (Part("model.encoder"),), whole.make_batch, channels_last=True)


def gpt2() -> Workload:
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_embd=1024, n_layer=24, n_head=16, use_cache=False))
    model.loss_type = "ForCausalLM"  # or it logs a warning, which breaks the peers' graphs
    module = Supervised(model, lambda model, batch: model(batch["tokens"], labels=batch["tokens"]).loss)
    return Workload(
        module, (Part("model"),), lambda: {"tokens": torch.randint(model.config.vocab_size, (4, 1024))}, clip=1.0
    )


def deepvit() -> Workload:
    from vit_pytorch.deepvit import DeepViT

    model = DeepViT(
        image_size=256, patch_size=32, num_classes=1000, dim=1024, depth=6, heads=16, mlp_dim=2048,
        dropout=0.1, emb_dropout=0.1,
    )  # fmt: skip
    return Workload(Supervised(model, classification_loss), (Part("model"),), partial(labelled_images, 64, 256))


def resnet50() -> Workload:
    import timm

    module = Supervised(timm.create_model("resnet50"), classification_loss)
    return Workload(module, (Part("model"),), partial(labelled_images, 64, 224), channels_last=True)


def t5_small() -> Workload:
    from transformers import T5Config, T5ForConditionalGeneration

    def make_batch() -> Batch:
        source, target = (int(torch.randint(*span, ())) for span in ((64, 257), (16, 65)))
        return {"input_ids": torch.randint(32128, (16, source)), "labels": torch.randint(32128, (16, target))}

    model = T5ForConditionalGeneration(T5Config(decoder_start_token_id=0, use_cache=False))
    module = Supervised(model, lambda model, batch: model(**batch).loss)
    return Workload(module, (Part("model", dynamic=True),), make_batch, batches=32, varies=True)


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "sd-small": partial(diffusion, "sd-small"),
    "sd": partial(diffusion, "sd"),
    "vae-encoder": vae_encoder,
    "gpt2": gpt2,
    "deepvit": deepvit,
    "resnet50": resnet50,
    "t5-small": t5_small,
    "tiny": partial(diffusion, "tiny"),
    **STANDARD,
    **RECORDS,
    **EVERYDAY,
    **PROJECTS,
}
