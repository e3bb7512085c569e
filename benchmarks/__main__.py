"""Time FastPath and its peers through Trainer.fit in one run, and save the results as JSON."""

import argparse
import datetime
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from benchmarks.common import markdown, save
from benchmarks.peers import PEERS
from benchmarks.scheduler import Job, run_jobs
from benchmarks.workloads import WORKLOADS

# The slowest to warm up go first.
DEFAULT_WORKLOADS = ["sd", "gpt2", "sd-small", "deepvit"]
DEFAULT_PEERS = ["expert", "compile-graphs", "compile", "fastpath", "eager", "apex"]


def table(rows: list[dict[str, Any]]) -> str:
    """In Markdown, with each peer's step time as a multiple of FastPath's."""
    header = ["Step, ms", "Windows, ms", "FastPath is", "Reserved, GiB", "In warm-up, GiB", "Warm-up, s"]
    lines = []
    ours = {row["workload"]: row.get("step_ms") for row in rows if row["peer"] == "fastpath"}
    for row in sorted(rows, key=lambda row: (list(WORKLOADS).index(row["workload"]), list(PEERS).index(row["peer"]))):
        if "error" in row:
            cells = [f"not run: {row['error']}", *[""] * 5]
        else:
            base = ours.get(row["workload"]) if row["peer"] != "fastpath" else None
            cells = [
                f"{row['step_ms']:.1f}",
                f"{min(row['windows_ms']):.1f} to {max(row['windows_ms']):.1f}",
                f"{row['step_ms'] / base:.2f}x" if base else "",
                *(f"{row[key]:.1f}" if row[key] else "" for key in ("reserved_gib", "warm_up_reserved_gib")),
                f"{row['warm_up_s']:.0f}",
            ]
        lines.append([row["workload"], row["peer"], *cells])
    return markdown(["Workload", "Peer", *header], lines, labels=2)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=DEFAULT_WORKLOADS)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=DEFAULT_PEERS)
    parser.add_argument("--output", type=Path, default=Path("runs/benchmark.json"))
    parser.add_argument("--parallel", type=int, default=max((os.cpu_count() or 1) // 2, 1), help="warm-ups at a time")
    parser.add_argument("--profile", action="store_true", help="also save the time of each kernel")
    parser.add_argument("--caches", type=Path, help="keep compiled code here, so that a second run starts warm")
    arguments = parser.parse_args()

    jobs = dict.fromkeys(Job(workload, peer) for workload in arguments.workloads for peer in arguments.peers)
    record = run_and_save(jobs, arguments.output, arguments.parallel, arguments.profile, arguments.caches)
    print(table(record["results"]))


def run_and_save(
    jobs: Iterable[Job], output: Path, parallel: int, profile: bool, caches: Path | None = None
) -> dict[str, Any]:
    memory_gib = torch.cuda.get_device_properties(0).total_memory / 2**30 if torch.cuda.is_available() else 16
    record: dict[str, Any] = {"date": str(datetime.date.today()), "parallel": parallel, "results": []}
    with tempfile.TemporaryDirectory() as scratch:
        for job, result in run_jobs(jobs, Path(scratch), caches, parallel, memory_gib, profile):
            if "environment" in result:
                record["environment"] = result.pop("environment")
            record["results"].append({"workload": job.workload, "peer": job.peer, **result})
            save(record, output)
            outcome = result.get("error") or f"{result['step_ms']:.1f} ms"
            print(f"{job.workload}, {job.peer}: {outcome}", flush=True)
    print(f"{record.get('environment', '')}\nSaved to {output}\n")
    return record


if __name__ == "__main__":
    main()
