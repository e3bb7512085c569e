"""Trains a NeMo Conformer to spell out sequences of tones. Add ++model.fastpath=true to turn FastPath on."""

import json
import random
from pathlib import Path

import numpy as np
import soundfile
from lightning.pytorch import Trainer, seed_everything
from nemo.collections.asr.models import EncDecCTCModel
from nemo.core.config import hydra_runner
from nemo.utils.exp_manager import exp_manager
from omegaconf import DictConfig
from summary import write_summary

RECORDINGS, TONES, TONE_SECONDS = 32, 5, 0.2


def record_tones(folder: Path, letters: list[str], rate: int) -> Path:
    """Each letter has its own pitch. Returns the manifest."""
    draw, time, rows = random.Random(0), np.arange(int(TONE_SECONDS * rate)) / rate, []
    folder.mkdir(parents=True, exist_ok=True)
    for index in range(RECORDINGS):
        text, path = "".join(draw.choices(letters, k=TONES)), folder / f"{index}.wav"
        tones = [
            np.sin(2 * np.pi * 300 * (1 + letters.index(letter)) * time) * np.hanning(len(time)) for letter in text
        ]
        soundfile.write(path, np.concatenate(tones) / 2, rate)
        rows.append(json.dumps({"audio_filepath": str(path), "duration": TONES * TONE_SECONDS, "text": text}))
    (folder / "manifest.json").write_text("\n".join(rows))
    return folder / "manifest.json"


@hydra_runner(config_path="../../configs/nemo", config_name="conformer")
def main(config: DictConfig) -> None:
    seed_everything(0)
    trainer = Trainer(**config.trainer)
    folder = exp_manager(trainer, config.exp_manager)
    data = config.model.train_ds
    data.manifest_filepath = data.manifest_filepath or str(
        record_tones(folder / "tones", data.labels, data.sample_rate)
    )
    model = EncDecCTCModel(config.model, trainer)
    trainer.fit(model)
    model.save_to(str(folder / "conformer.nemo"))
    write_summary(trainer, folder)


if __name__ == "__main__":
    main()
