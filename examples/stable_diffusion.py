"""Train Stable Diffusion with FastPath, and compare it with eager.

python examples/stable_diffusion.py
python examples/stable_diffusion.py data.folder=my_photos model.pretrained=my_model trainer.max_steps=1000
python examples/stable_diffusion.py --config my_settings.yaml model.fastpath.backend=eager
"""

import argparse
import gc
import statistics
import sys
import warnings
from collections import defaultdict
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import lightning as L
import torch
import yaml
from latent_diffusion import CONFIGS, build, model_config
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.loggers import TensorBoardLogger
from matplotlib.figure import Figure
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from photographs import Crops, captioned_images, shipped_photographs
from torch.nn.attention import SDPBackend, sdpa_kernel

from lightning_fastpath import FastPath, ThroughputLogger
from lightning_fastpath.errors import nearest

OPEN_SECTIONS = ("trainer", "model.fastpath", "model.vae", "model.text_encoder", "model.unet")
WARM_UP_STEPS = 5
EAGER, CONTROL = "Eager", "Eager with another attention kernel"
ON_A_CPU = """
On a CPU this shows that the results agree, and the step may well be slower than eager's. The speed comes from what
only a GPU has: CUDA graphs, and the GroupNorm and optimizer kernels. docs/benchmarks.md has those figures."""


class RememberingLogger(TensorBoardLogger):
    """Also keeps the scalars, for the summary."""

    def __init__(self, save_dir: str, name: str) -> None:
        super().__init__(save_dir, name, default_hp_metric=False)
        self.history: dict[str, list[float]] = defaultdict(list)

    def log_metrics(self, metrics: dict[str, float], step: int | None = None) -> None:
        super().log_metrics(metrics, step)
        for name, value in metrics.items():
            self.history[name].append(value)

    def step_time(self) -> float:
        times = self.history["fastpath/step_time_ms"]
        return statistics.median(times[WARM_UP_STEPS:] or times)


def load_config(path: Path | None, overrides: list[str]) -> DictConfig:
    if malformed := [override for override in overrides if "=" not in override]:
        raise ValueError(f"An override looks like trainer.max_steps=50, not {malformed[0]!r}.")
    own = OmegaConf.create(yaml.safe_load(path.read_bytes()) or {}) if path else {}
    user = OmegaConf.merge(own, OmegaConf.from_dotlist([override.lstrip("+") for override in overrides]))
    base = OmegaConf.load(CONFIGS / "stable_diffusion.yaml")
    name = OmegaConf.select(user, "model.name", default="auto")
    if name == "auto":
        name = "sd" if is_on_gpu(user) else "tiny"
    defaults = OmegaConf.merge(base, model_config(name))
    reject_unknown_keys(user, defaults)
    return OmegaConf.merge(defaults, user, {"model": {"name": name}})


def reject_unknown_keys(given: DictConfig, known: DictConfig, prefix: str = "") -> None:
    for key, value in given.items():
        if key not in known.keys():  # noqa: SIM118 (a DictConfig's `in` is False for a missing value)
            raise ValueError(f"Unknown setting {prefix}{key}. {nearest(key, map(str, known))}")
        if isinstance(value, DictConfig) and isinstance(known[key], DictConfig) and prefix + key not in OPEN_SECTIONS:
            reject_unknown_keys(value, known[key], f"{prefix}{key}.")


def train(config: DictConfig, pairs: list, fastpath: FastPath | None, **changes: object) -> RememberingLogger:
    L.seed_everything(config.seed, verbose=False)
    logger = RememberingLogger(config.log_dir, "fastpath" if fastpath else "eager")
    settings = {"log_every_n_steps": 1, "enable_model_summary": False, **config.trainer, **changes}
    bar = [TQDMProgressBar()] if settings.get("enable_progress_bar", True) else []
    trainer = L.Trainer(
        plugins=[fastpath] if fastpath else None, callbacks=[ThroughputLogger(), *bar], logger=logger, **settings
    )
    with nullcontext() if config.model.pretrained else trainer.init_module():  # random weights are quicker on a GPU
        model, tokenize = build(config.model)
    batches = trainer.max_steps * trainer.accumulate_grad_batches * trainer.world_size
    samples = batches * config.data.batch_size if trainer.max_steps > 0 else len(pairs)
    loader = torch.utils.data.DataLoader(
        Crops(pairs, tokenize, config.data.image_size, samples, config.seed),
        batch_size=config.data.batch_size,
        num_workers=config.data.workers,
        pin_memory=trainer.strategy.root_device.type == "cuda",
    )
    trainer.fit(model, loader)
    del model, trainer
    gc.collect()
    torch.cuda.empty_cache()
    return logger


def is_on_gpu(config: DictConfig) -> bool:
    return torch.cuda.is_available() and OmegaConf.select(config, "trainer.accelerator") != "cpu"


def other_attention(config: DictConfig) -> AbstractContextManager[None]:
    """A kernel that eager would not choose. It is as exact, and rounds differently."""
    return sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION] * is_on_gpu(config) + [SDPBackend.MATH])


def summarize(run: RememberingLogger, baselines: dict[str, RememberingLogger]) -> None:
    print()
    if losses := run.history["loss"]:
        tenth = max(len(losses) // 10, 1)
        first, last = statistics.mean(losses[:tenth]), statistics.mean(losses[-tenth:])
        print(f"Loss: {first:.4f} over the first {tenth} steps, {last:.4f} over the last {tenth}")
    if eager := baselines.get(EAGER):
        print("Training amplifies rounding, so eager with another kernel shows how far two sound runs drift apart.")
        for name, other in (("FastPath", run), (CONTROL, baselines[CONTROL])):
            pairs = zip(other.history["loss"], eager.history["loss"], strict=False)
            if gaps := [abs(own / expected - 1) for own, expected in pairs]:
                mean, largest = statistics.mean(gaps), max(gaps)
                print(f"  {name}: from eager's loss over {len(gaps)} steps, mean {mean:.3%}, largest {largest:.3%}")
        # Another program may have slowed one of them, which would flatter FastPath.
        fast, slow = run.step_time(), min(each.step_time() for each in baselines.values())
        print(f"Step time: {fast:.1f} ms with FastPath, {slow:.1f} ms in eager ({slow / fast:.2f}x)")
        plot({"FastPath": run, **baselines}, path := Path(run.log_dir, "losses.png").resolve())
        print(f"Loss curves: {path}")
    else:
        print(f"Step time: {run.step_time():.1f} ms")
    print(f"TensorBoard log: {Path(run.log_dir).resolve()}")
    print(f"View it with: tensorboard --logdir {run.save_dir}")


def plot(runs: dict[str, RememberingLogger], path: Path) -> None:
    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes = figure.subplots()
    for (name, run), style in zip(runs.items(), ("-", "--", ":"), strict=True):
        axes.plot(run.history["loss"], style, label=name)
    axes.set(xlabel="Step", ylabel="Loss", yscale="log")
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--config", type=Path, help="a YAML file laid over configs/stable_diffusion.yaml")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    arguments = parser.parse_intermixed_args()
    try:
        config = load_config(arguments.config, arguments.overrides)
        fastpath = None if config.model.fastpath is False else FastPath.from_config(config)
        folder = config.data.folder
        pairs = captioned_images(Path(str(folder)).expanduser()) if folder else shipped_photographs()
    except (ValueError, OSError, OmegaConfBaseException, yaml.YAMLError) as error:
        sys.exit(f"error: {error}")

    warnings.filterwarnings("ignore", ".*(in eval mode at the start|does not have many workers|LeafSpec).*")
    print(f"Training {config.model.pretrained or config.model.name} on {len(pairs)} images.")
    baselines = {}
    if fastpath and config.baseline_steps:
        steps = config.trainer.max_steps
        steps = min(config.baseline_steps, steps) if steps > 0 else config.baseline_steps
        print(f"First {steps} steps in eager, twice, to compare with.")
        baselines[EAGER] = train(config, pairs, None, max_steps=steps, enable_checkpointing=False)
        with other_attention(config):
            baselines[CONTROL] = train(config, pairs, None, max_steps=steps, enable_checkpointing=False)
    if fastpath:
        print("Now with FastPath. The third step compiles, which can take minutes the first time.")
    run = train(config, pairs, fastpath)
    if run.history["fastpath/step_time_ms"]:  # only the first rank logs
        summarize(run, baselines)
        if fastpath and not is_on_gpu(config):
            print(ON_A_CPU)


if __name__ == "__main__":
    main()
