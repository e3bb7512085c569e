"""How FastPath's own work in the first steps grows with the number of modules. It needs no GPU."""

import argparse
import itertools
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import lightning as L
import torch

from benchmarks.base import Supervised
from benchmarks.common import environment, markdown, save
from lightning_fastpath import FastPath
from lightning_fastpath.errors import FastPathWarning

LAYERS = (24, 240)  # GPT-2 medium's, and ten times as many
STEPS = 8
SETUPS: dict[str, Callable[[int], dict[str, Any]]] = {
    "one region": lambda layers: {},
    "one region, traced": lambda layers: {"backend": "aot_eager"},
    "each block by a glob": lambda layers: {"regions": ["model.transformer.h.*"]},
    "each block by its path": lambda layers: {"regions": [f"model.transformer.h.{i}" for i in range(layers)]},
    "a layer of each block excluded": lambda layers: {"exclude": ["*.mlp.c_proj"]},
    "a hook in each block": lambda layers: {},
}


def narrow_gpt2(layers: int, setup: str) -> L.LightningModule:
    """So narrow that its arithmetic hides nothing."""
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 16, "bos_token_id": 0, "eos_token_id": 0, "n_embd": 8, "n_head": 2, "n_layer": layers}
    model = GPT2LMHeadModel(GPT2Config(**sizes, use_cache=False))
    for block in model.transformer.h if "hook" in setup else ():
        block.ln_2.register_forward_hook(lambda *_: None)
    return Supervised(model, lambda model, tokens: model(tokens).logits.square().mean())


def fit(module: L.LightningModule, fastpath: FastPath | None) -> None:
    plugins = [fastpath] if fastpath else None
    trainer = L.Trainer(accelerator="cpu", max_steps=STEPS, plugins=plugins, barebones=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FastPathWarning)  # about the hooks
        trainer.fit(module, itertools.repeat(torch.arange(8)[None]))
    if fastpath and not any(region.fast_calls for region in fastpath.report().regions):
        raise RuntimeError(f"No region ran fast.\n{fastpath.report()}")


def create(layers: int, setup: str) -> FastPath:
    return FastPath(**{"backend": "eager", **SETUPS[setup](layers)})


def seconds(layers: int, setup: str | None) -> float:
    module, started = narrow_gpt2(layers, setup or ""), time.process_time()
    fit(module, setup and create(layers, setup))
    return time.process_time() - started


def table(record: dict[str, Any]) -> str:
    header = ["Setup", *(f"{count:,} modules, s" for count in record["modules"]), "Ratio"]
    rows = record["seconds"].items()
    return markdown(header, ([name, f"{few:.2f}", f"{many:.1f}", f"{many / few:.1f}"] for name, (few, many) in rows))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.planning", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="the fastest counts")
    parser.add_argument("--output", type=Path, default=Path("runs/planning.json"))
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    seconds(2, "one region, traced")  # imports
    times = {
        setup or "eager": [min(seconds(layers, setup) for _ in range(arguments.rounds)) for layers in LAYERS]
        for setup in (None, *SETUPS)
    }
    modules = [len(list(narrow_gpt2(layers, "").modules())) for layers in LAYERS]
    record = {"environment": environment() | {"device": "CPU"}, "modules": modules, "seconds": times}
    save(record, arguments.output)
    print(table(record))


if __name__ == "__main__":
    main()
