"""An ordinary latent-diffusion LightningModule. It knows nothing of FastPath."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import lightning as L
import torch
from diffusers import AutoencoderKL, DDPMScheduler, UNet2DConditionModel
from omegaconf import DictConfig, OmegaConf
from torch import Tensor
from torch.nn import functional as F
from transformers import AutoTokenizer, CLIPTextConfig, CLIPTextModel

CONFIGS = Path(__file__).resolve().parents[1] / "configs"
Tokenize = Callable[[str], Tensor]


class LatentDiffusion(L.LightningModule):
    def __init__(
        self,
        vae: AutoencoderKL,
        text_encoder: CLIPTextModel,
        unet: UNet2DConditionModel,
        schedule: DDPMScheduler,
        learning_rate: float = 1e-4,
    ) -> None:
        super().__init__()
        self.vae = vae.requires_grad_(False).eval()
        self.text_encoder = text_encoder.requires_grad_(False).eval()
        self.unet = unet.train()
        self.schedule, self.learning_rate = schedule, learning_rate

    def loss(self, batch: dict[str, Tensor]) -> Tensor:
        with torch.no_grad():
            latents = self.vae.encode(batch["image"]).latent_dist.sample() * self.vae.config.scaling_factor
            context = self.text_encoder(batch["tokens"]).last_hidden_state
        noise = torch.randn_like(latents)
        times = torch.randint(self.schedule.config.num_train_timesteps, (len(latents),), device=latents.device)
        prediction = self.unet(self.schedule.add_noise(latents, noise, times), times, context).sample
        velocity = self.schedule.config.prediction_type == "v_prediction"
        target = self.schedule.get_velocity(latents, noise, times) if velocity else noise
        return F.mse_loss(prediction.float(), target.float())

    def training_step(self, batch: dict[str, Tensor], batch_idx: int) -> Tensor:
        loss = self.loss(batch)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.unet.parameters(), lr=self.learning_rate)


def model_config(name: str) -> DictConfig:
    """The file ``configs/model/<name>.yaml``, laid over the one that it ``extends``."""
    known = sorted(path.stem for path in (CONFIGS / "model").glob("*.yaml"))
    if name not in known:
        raise ValueError(f"model.name cannot be {name!r}. Choose from {', '.join(known)}.")
    config = OmegaConf.load(CONFIGS / "model" / f"{name}.yaml")
    base = config.pop("extends", None)
    return OmegaConf.merge(model_config(base), config) if base else config


def build(config: DictConfig) -> tuple[LatentDiffusion, Tokenize]:
    if source := config.get("pretrained"):
        vae = AutoencoderKL.from_pretrained(source, subfolder="vae")
        text_encoder = CLIPTextModel.from_pretrained(source, subfolder="text_encoder", dtype=torch.float32)
        unet = UNet2DConditionModel.from_pretrained(source, subfolder="unet")
        schedule = DDPMScheduler.from_pretrained(source, subfolder="scheduler")
        tokenizer = AutoTokenizer.from_pretrained(source, subfolder="tokenizer")
        tokenize = partial(_pretrained_tokens, tokenizer, text_encoder.config.max_position_embeddings)
    else:
        vae = AutoencoderKL(**OmegaConf.to_object(config.vae))
        text_encoder = CLIPTextModel(CLIPTextConfig(**OmegaConf.to_object(config.text_encoder)))
        unet = UNet2DConditionModel(**OmegaConf.to_object(config.unet))
        schedule = DDPMScheduler(beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear")
        tokenize = partial(_byte_tokens, text_encoder.config)
    return LatentDiffusion(vae, text_encoder, unet, schedule, config.get("learning_rate", 1e-4)), tokenize


def _pretrained_tokens(tokenizer: Callable, length: int, caption: str) -> Tensor:
    return tokenizer(caption, padding="max_length", max_length=length, truncation=True, return_tensors="pt").input_ids[
        0
    ]


def _byte_tokens(config: CLIPTextConfig, caption: str) -> Tensor:
    """An untrained text encoder has no vocabulary to match, so a caption's bytes serve as its tokens."""
    length = config.max_position_embeddings
    tokens = [config.bos_token_id, *caption.encode()[: length - 2]]
    return torch.tensor(tokens + [config.eos_token_id] * (length - len(tokens)))
