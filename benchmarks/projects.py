"""Other projects' own models and LightningModules. Each needs its library, which no extra installs.

``ldm`` and ``sgm`` are the packages in github.com/CompVis/stable-diffusion and Stability-AI/generative-models.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.base import Batch, Supervised, Workload

_UNET = {
    "in_channels": 4, "out_channels": 4, "model_channels": 128, "num_res_blocks": 2, "channel_mult": (1, 2, 4),
    "attention_resolutions": (2, 4), "num_heads": 8, "context_dim": 768, "use_checkpoint": True,
}  # fmt: skip


def ldm() -> Workload:
    """In fp32, as it was trained: its checkpoints recompute without autocast, and raise in mixed precision."""
    from ldm.modules.diffusionmodules.openaimodel import UNetModel

    unet = UNetModel(image_size=32, use_spatial_transformer=True, legacy=False, **_UNET)
    return replace(_denoising(unet), precision="32-true")


def sgm() -> Workload:
    from sgm.modules.diffusionmodules.openaimodel import UNetModel

    return _denoising(UNetModel(**_UNET))


def _denoising(unet: nn.Module) -> Workload:
    def make_batch() -> Batch:
        return {
            "latents": torch.randn(4, 4, 32, 32),
            "steps": torch.randint(1000, (4,)),
            "text": torch.randn(4, 77, 768),
        }

    def loss(model: nn.Module, batch: Batch) -> Tensor:
        noise = torch.randn_like(batch["latents"])
        return F.mse_loss(model(batch["latents"] + noise, batch["steps"], batch["text"]), noise)

    return Workload(Supervised(unet, loss), (), make_batch)


def conformer() -> Workload:
    from nemo.collections.asr.modules.conformer_encoder import ConformerEncoder

    def loss(model: nn.Module, batch: Batch) -> Tensor:
        encoded, _ = model(audio_signal=batch["spectrum"], length=batch["frames"])
        return F.mse_loss(encoded, torch.ones_like(encoded))

    def make_batch() -> Batch:
        return {"spectrum": torch.randn(16, 80, 800), "frames": torch.randint(400, 801, (16,))}

    return Workload(Supervised(ConformerEncoder(feat_in=80, n_layers=16, d_model=176), loss), (), make_batch)


def tft() -> Workload:
    """With the sizes and the kinds of variables of the library's tutorial on demand."""
    import numpy as np
    import pandas as pd
    from pytorch_forecasting import TemporalFusionTransformer, TimeSeriesDataSet

    random, (series, months) = np.random.default_rng(0), np.divmod(np.arange(100 * 60), 60)
    known, unknown = ["price", "discount"], ["volume", "industry", "temperature"]
    frame = pd.DataFrame(
        {"time": months, "agency": (series // 10).astype(str), "sku": (series % 10).astype(str)}
        | {"month": (months % 12).astype(str), "population": series / 100}
        | {name: random.gamma(2, size=len(months)) for name in known + unknown}
    )
    with torch.device("cpu"):  # where a loader works
        data = TimeSeriesDataSet(
            frame, time_idx="time", target="volume", group_ids=["agency", "sku"], min_encoder_length=12,
            max_encoder_length=24, min_prediction_length=1, max_prediction_length=6,
            static_categoricals=["agency", "sku"], static_reals=["population"],
            time_varying_known_categoricals=["month"], time_varying_known_reals=known,
            time_varying_unknown_reals=unknown, add_relative_time_idx=True, add_target_scales=True,
            add_encoder_length=True,
        )  # fmt: skip
        module = TemporalFusionTransformer.from_dataset(data, hidden_size=16, attention_head_size=2)
    loader = data.to_dataloader(train=True, batch_size=128)
    return Workload(_unscheduled(module), (), _loaded(lambda: next(iter(loader))), clip=0.1, batches=16)


def tabular() -> Workload:
    """pytorch-tabular's FT-Transformer."""
    from omegaconf import OmegaConf
    from pytorch_tabular.config import DataConfig, InferredConfig, OptimizerConfig, TrainerConfig
    from pytorch_tabular.models import FTTransformerConfig, FTTransformerModel

    numbers, categories = [f"x{index}" for index in range(10)], [f"c{index}" for index in range(4)]
    sections = (
        DataConfig(target=["y"], continuous_cols=numbers, categorical_cols=categories),
        FTTransformerConfig(task="classification"),
        TrainerConfig(),
        OptimizerConfig(),
    )
    # Not through `TabularModel`, which writes to the working directory.
    config = OmegaConf.merge(*(OmegaConf.to_container(OmegaConf.structured(each)) for each in sections))
    inferred = InferredConfig(
        categorical_dim=4, continuous_dim=10, output_dim=7, output_cardinality=[7], categorical_cardinality=[40] * 4
    )

    def make_batch() -> Batch:
        return {
            "continuous": torch.randn(1024, 10),
            "categorical": torch.randint(40, (1024, 4)),
            "target": torch.randint(7, (1024, 1)),
        }

    return Workload(
        FTTransformerModel(config, inferred_config=OmegaConf.structured(inferred)), (), make_batch, batches=16
    )


def chemprop() -> Workload:
    """Its message-passing net, on chains of 10 to 40 atoms with random features."""
    import numpy as np
    from chemprop import models
    from chemprop import nn as layers
    from chemprop.data.collate import collate_batch
    from chemprop.data.molgraph import MolGraph

    def molecule() -> tuple[object, ...]:
        atoms = int(torch.randint(10, 41, ()))
        bonds = np.stack([np.arange(atoms - 1), np.arange(1, atoms)], 1)
        edges = np.stack([bonds.ravel(), bonds[:, ::-1].ravel()])
        features = torch.rand(atoms, 72).numpy(), torch.rand(edges.shape[1], 14).numpy()
        graph = MolGraph(*features, edges, np.arange(edges.shape[1]) ^ 1)
        return graph, None, None, torch.randn(1).numpy(), 1.0, None, None

    module = models.MPNN(layers.BondMessagePassing(), layers.MeanAggregation(), layers.RegressionFFN(), batch_norm=True)
    make_batch = _loaded(lambda: collate_batch([molecule() for _ in range(64)]))
    return Workload(_unscheduled(module), (), make_batch, batches=32, varies=True, recurs=False)


def scvi() -> Workload:
    """scvi-tools' variational autoencoder for the counts of 2,000 genes, under its training plan."""
    from scvi.module import VAE
    from scvi.train import TrainingPlan

    def make_batch() -> Batch:
        zeros = torch.zeros(128, 1, dtype=torch.long)
        return {"X": torch.poisson(torch.rand(128, 2000)), "batch": torch.randint(4, (128, 1)), "labels": zeros}

    return Workload(TrainingPlan(VAE(2000, n_batch=4)), (), make_batch, batches=16)


def asteroid() -> Workload:
    """Conv-TasNet separates two speakers in three seconds at 8 kHz."""
    from asteroid.engine.system import System
    from asteroid.losses import PITLossWrapper, pairwise_neg_sisdr
    from asteroid.models import ConvTasNet

    def make_batch() -> Batch:
        sources = torch.randn(4, 2, 24_000)
        return sources.sum(1), sources

    model, loss = ConvTasNet(n_src=2), PITLossWrapper(pairwise_neg_sisdr, pit_from="pw_mtx")
    return Workload(System(model, torch.optim.Adam(model.parameters()), loss, None), (), make_batch, clip=5.0)


def torchgeo() -> Workload:
    """Its segmentation task, with a UNet on ResNet-18 and four bands."""
    from torchgeo.trainers import SemanticSegmentationTask

    module = SemanticSegmentationTask(model="unet", backbone="resnet18", in_channels=4, num_classes=7)

    def make_batch() -> Batch:
        return {"image": torch.randn(16, 4, 256, 256), "mask": torch.randint(7, (16, 256, 256))}

    return Workload(_unscheduled(module), (), make_batch)


def _unscheduled(module: nn.Module) -> nn.Module:
    """Its own schedule needs a validation or a last step, and a benchmark has neither."""
    module.configure_optimizers = lambda: torch.optim.AdamW(module.parameters(), lr=1e-4)
    return module


def _loaded(load: Callable[[], Batch]) -> Callable[[], Batch]:
    """For batches that a library collates on the host."""
    from lightning.fabric.utilities import move_data_to_device

    def make_batch() -> Batch:
        with torch.device("cpu"):
            batch = load()
        return move_data_to_device(batch, torch.empty(0).device)

    return make_batch


PROJECTS: dict[str, Callable[[], Workload]] = {
    each.__name__: each for each in (ldm, sgm, conformer, tft, tabular, chemprop, scvi, asteroid, torchgeo)
}
