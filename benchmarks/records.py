"""Single-card counterparts of two published records. ``docs/benchmarking.md`` says where they differ."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.base import Batch, Part, Supervised, Workload
from benchmarks.inputs import own_loss

_LATENT_SCALE, _TIMES = 0.18215, 1000


def sd2(small: bool = False) -> Workload:
    """MLPerf's: the UNet alone, which predicts velocities from a VAE's stored moments and stored text features."""
    from diffusers import DDPMScheduler, UNet2DConditionModel

    images, side, features = (2, 8, 16) if small else (64, 64, 1024)
    widths, heads = ((32,) * 4, (2,) * 4) if small else ((320, 640, 1280, 1280), (5, 10, 20, 20))
    unet = UNet2DConditionModel(
        block_out_channels=widths, attention_head_dim=heads, cross_attention_dim=features, use_linear_projection=True
    )
    schedule = DDPMScheduler(_TIMES, 0.00085, 0.012, "scaled_linear")

    def loss(model: nn.Module, batch: Batch) -> Tensor:
        mean, log_variance = batch["moments"].chunk(2, 1)
        latents = _LATENT_SCALE * (mean + (log_variance / 2).exp() * torch.randn_like(mean))
        noise, times = torch.randn_like(latents), torch.randint(_TIMES, (len(latents),), device=latents.device)
        prediction = model(schedule.add_noise(latents, noise, times), times, batch["text"]).sample
        return F.mse_loss(prediction.float(), schedule.get_velocity(latents, noise, times).float())

    def make_batch() -> Batch:
        return {"moments": torch.randn(images, 8, side, side), "text": torch.randn(images, 77, features)}

    module = Supervised(unet, loss)
    return Workload(module, (Part("model"),), make_batch, clip=1.0, channels_last=True, precision="bf16-true")


def lora_8b(small: bool = False) -> Workload:
    """NeMo Automodel's: Llama 3.1 8B, with adapters on all linear layers but the head."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, LlamaConfig

    words, width, inner, layers, heads, length = (
        (128, 32, 64, 2, 8, 16) if small else (128256, 4096, 14336, 32, 32, 4096)
    )
    config = LlamaConfig(
        vocab_size=words, hidden_size=width, intermediate_size=inner, num_hidden_layers=layers,
        num_attention_heads=heads, num_key_value_heads=8, max_position_embeddings=length, use_cache=False,
    )  # fmt: skip
    adapters = LoraConfig(r=16, lora_alpha=32, lora_dropout=0.1, target_modules="all-linear", task_type="CAUSAL_LM")
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    module = Supervised(get_peft_model(model, adapters, autocast_adapter_dtype=False), own_loss)

    def make_batch() -> Batch:
        tokens = torch.randint(words, (1, length))
        return {"input_ids": tokens, "labels": tokens.clone()}

    return Workload(module, (Part("model.base_model.model.model.layers.*"),), make_batch, precision="bf16-true")


RECORDS: dict[str, Callable[..., Workload]] = {"sd2": sd2, "lora-8b": lora_8b}  # each takes `small`
