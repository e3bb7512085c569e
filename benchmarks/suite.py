"""Hands peers to the harness in groups that fit on the card, and keeps the record of all of them."""

import statistics
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from benchmarks.common import DEVICE, library_versions
from benchmarks.pipeline import measure_groups
from lightning_fastpath.bench.jobs import Job
from lightning_fastpath.bench.rounds import Results, Schedule
from lightning_fastpath.bench.workloads import PER_VARIANT, split_name
from lightning_fastpath.core.storage import writable
from lightning_fastpath.runs import Run, record_path, timestamp

NOT_RUN = "not_run"  # the key in `settings` of each failed peer's reason
# Roughly, for one process with its CUDA context. The other workloads take 4.
MEMORY_GIB = {
    "sd": 30, "gpt2": 18, "resnet50": 5, "t5-small": 6, "nemo-16": 11, "nemo-bf16": 11,
    "lora": 12, "lora-any": 13, "moe": 5, "whisper": 9, "wav2vec2": 12, "detr": 5, "faster-rcnn": 8, "dino": 8,
    "dcgan": 2, "lstm": 2, "gnn": 2, "tft": 2, "tabular": 2, "chemprop": 2, "scvi": 2, "asteroid": 7,
    "tutorial": 2, "bert": 6, "clip": 7, "dit": 8, "qwen": 25, "llama": 23, "convnext": 6, "efficientnet": 5,
    "vit": 7, "deeplab": 9, "sd2": 68, "lora-8b": 68,
}  # fmt: skip


def peer_job(file: str, workload: str, peer: str, **more: Any) -> Job:
    """For the function ``fit`` in that file. Its caches start empty, so that no peer warms up on another's work."""
    arguments = {"workload": workload, "peer": peer, **more}
    return Job(file, "fit", arguments, name=f"{workload}/{peer}", has_own_trainer=True, caches="caches")


def recorded_peers(run: Run) -> list[tuple[str, str]]:
    """Each with its workload. The slowest to warm up start first, and the closest rivals share a group."""
    by_warm_up = [split_name(each.name)[0] for each in sorted(run.variants, key=lambda each: -(each.warm_up_s or 0))]
    names = [split_name(each.name) for each in sorted(run.variants, key=lambda each: statistics.median(each.step_ms))]
    return sorted(names, key=lambda name: by_warm_up.index(name[0]))


def grouped(jobs: Sequence[Job], memory_gib: float) -> list[list[Job]]:
    """A workload's peers stay together where they fit."""
    groups: list[list[Job]] = []
    for workload in dict.fromkeys(job.arguments["workload"] for job in jobs):
        peers = [job for job in jobs if job.arguments["workload"] == workload]
        size = max(int(memory_gib // _gib(peers[:1])), 1)
        groups += (peers[start : start + size] for start in range(0, len(peers), size))
    return groups


def run_and_save(
    name: str, jobs: Sequence[Job], schedule: Schedule, output: Path, parallel: int, processes: int = 1
) -> Run:
    """Saves after each group, so that a run that is cut short keeps what it has."""
    writable(record_path(output))
    memory_gib = torch.cuda.get_device_properties(0).total_memory / 2**30 if DEVICE.type == "cuda" else 16
    groups, run, shown = grouped(jobs, memory_gib) * processes, None, 0
    for results in measure_groups(groups, schedule, parallel, lambda together: _gib(together) <= memory_gib):
        for failure in results.failures[shown:]:
            output_tail = f"{failure.output}\n" if failure.advice else ""  # a ConfigError says it all
            print(f"{output_tail}{failure.label}: {failure.cause}", file=sys.stderr)
        shown = len(results.failures)
        run = _record(name, results, parallel) if results.measurements else None
        if run:
            run.save(output)
            print(f"Saved {len(run.variants)} of {len(jobs)} to {output}", flush=True)
    if run is None:
        raise SystemExit("No peer has run.")
    return run


def _gib(jobs: Sequence[Job]) -> int:
    return sum(MEMORY_GIB.get(job.arguments["workload"], 4) for job in jobs)


def _record(name: str, results: Results, parallel: int) -> Run:
    figures = {
        each.name: {"warm_up_memory_gib": warm_up["memory_gib"], "losses": warm_up["losses"]}
        for each, warm_up in zip(results.measurements, results.warm_ups, strict=True)
    }
    settings = {"parallel": parallel, PER_VARIANT: figures}
    if not_run := {failure.label: failure.cause for failure in results.failures if failure.label not in figures}:
        settings[NOT_RUN] = not_run
    # A step that calls no backward hook, as a whole-step graph does, would count as all optimizer.
    variants = [
        each if any(each.phases_ms["backward"]) else replace(each, phases_ms={}) for each in results.measurements
    ]
    variants.sort(key=lambda each: split_name(each.name)[1] != "eager")  # the first is a report's baseline
    return Run("bench", name, timestamp(), results.environment | library_versions(), tuple(variants), settings)
