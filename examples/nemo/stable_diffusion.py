"""Trains NeMo 2.4's MegatronLatentDiffusion on synthetic data. Add ++model.fastpath=true to turn FastPath on."""

import stand_ins  # noqa: F401

# isort: split
from nemo.collections.multimodal.models.text_to_image.stable_diffusion.ldm.ddpm import MegatronLatentDiffusion
from nemo.collections.nlp.parts.megatron_trainer_builder import MegatronTrainerBuilder
from nemo.core.config import hydra_runner
from nemo.utils.exp_manager import exp_manager
from omegaconf import DictConfig
from summary import write_summary


@hydra_runner(config_path="../../configs/nemo", config_name="stable_diffusion")
def main(config: DictConfig) -> None:
    trainer = MegatronTrainerBuilder(config).create_trainer()
    folder = exp_manager(trainer, config.exp_manager)
    trainer.fit(MegatronLatentDiffusion(config.model, trainer))
    write_summary(trainer, folder)


if __name__ == "__main__":
    main()
