"""Time NeMo 2.4's own sd_train.py with and without ++model.fastpath=true. It needs a GPU, NeMo and APEX."""

import argparse
import itertools
import os
import statistics
from pathlib import Path
from typing import Any

from benchmarks.__main__ import run_and_save
from benchmarks.common import markdown
from benchmarks.scheduler import Job

WORKLOADS = ("nemo-16", "nemo-bf16")
PEERS = ("fastpath", "eager", "eager-again")  # the second eager run shows how far two runs drift apart by themselves
JOBS = [Job(workload, peer, "benchmarks.sd_train_worker") for workload in WORKLOADS for peer in PEERS]


def table(record: dict[str, Any]) -> str:
    rows = {(row["workload"], row["peer"]): row for row in record["results"]}
    header = ["Precision", "Run", "Step, ms", "Speed-up", "Loss, first ten steps", "Last ten", "Largest gap to eager"]
    lines = []
    for workload, peer in itertools.product(WORKLOADS, sorted(PEERS)):
        row, eager = rows[workload, peer], rows[workload, "eager"]
        losses = row["warm_up_losses"]
        gap = max(abs(ours - theirs) for ours, theirs in zip(losses, eager["warm_up_losses"], strict=True))
        means = [f"{statistics.mean(part):.4f}" for part in (losses[:10], losses[-10:])]
        cells = [f"{row['step_ms']:.1f}", f"{eager['step_ms'] / row['step_ms']:.2f}x", *means, f"{gap:.4f}"]
        lines.append([workload.removeprefix("nemo-"), peer, *cells])
    return markdown(header, lines, labels=2)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sd_train", description=__doc__)
    parser.add_argument("script", type=Path, help="sd_train.py in a checkout of NeMo at v2.4.0")
    parser.add_argument("--output", type=Path, default=Path("runs/sd_train.json"))
    arguments = parser.parse_args()
    if not (arguments.script.parent / "conf/sd_train.yaml").is_file():
        parser.error(f"{arguments.script} has no conf/sd_train.yaml beside it. Name the script in NeMo's checkout.")
    os.environ["SD_TRAIN"] = str(arguments.script.resolve())
    record = run_and_save(JOBS, arguments.output, parallel=len(JOBS), profile=False)
    if any("error" in row for row in record["results"]):
        raise SystemExit("A run has failed. Its output is above.")
    print(table(record))


if __name__ == "__main__":
    main()
