"""Hands peers to the harness in groups that fit on the card, and keeps the record of all of them."""

import statistics
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from benchmarks.common import DEVICE, library_versions
from benchmarks.packing import Packing
from benchmarks.pipeline import measure_groups
from lightning_fastpath.bench.jobs import Job
from lightning_fastpath.bench.rounds import Results, Schedule
from lightning_fastpath.bench.workloads import PER_VARIANT, split_name
from lightning_fastpath.core.storage import writable
from lightning_fastpath.runs import Run, record_path, timestamp

NOT_RUN = "not_run"  # the key in `settings` of each failed peer's reason


def peer_job(file: str, workload: str, peer: str, **more: Any) -> Job:
    """For the function ``fit`` in that file. Its caches start empty, so that no peer warms up on another's work."""
    arguments = {"workload": workload, "peer": peer, **more}
    return Job(file, "fit", arguments, name=f"{workload}/{peer}", has_own_trainer=True, caches="caches")


def recorded_peers(run: Run) -> list[tuple[str, str]]:
    """Each with its workload, as their groups started. The fastest come first, and so share a group on any card."""
    in_order = sorted(run.variants, key=lambda each: (each.group or 0, statistics.median(each.step_ms)))
    return [split_name(each.name) for each in in_order]


def run_and_save(
    name: str,
    jobs: Sequence[Job],
    schedule: Schedule,
    output: Path,
    parallel: int,
    processes: int = 1,
    like: Run | None = None,
) -> Run:
    """Saves after each group, so that a run that is cut short keeps what it has."""
    writable(record_path(output))
    memory_gib = torch.cuda.get_device_properties(0).total_memory / 2**30 if DEVICE.type == "cuda" else 16
    packing, run, shown = Packing(memory_gib, like), None, 0
    for results in measure_groups(packing.grouped(jobs) * processes, schedule, parallel, packing.has_room):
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
