"""Time NeMo 2.4's own sd_train.py with and without ++model.fastpath=true. It needs a GPU, NeMo and APEX."""

import argparse
import os
from pathlib import Path

from benchmarks.__main__ import run_and_save
from benchmarks.scheduler import Job

JOBS = [
    Job(name, peer, "benchmarks.sd_train_worker") for name in ("nemo-16", "nemo-bf16") for peer in ("fastpath", "eager")
]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sd_train", description=__doc__)
    parser.add_argument("script", type=Path, help="sd_train.py in a checkout of NeMo at v2.4.0")
    parser.add_argument("--output", type=Path, default=Path("runs/sd_train.json"))
    arguments = parser.parse_args()
    if not (arguments.script.parent / "conf/sd_train.yaml").is_file():
        parser.error(f"{arguments.script} has no conf/sd_train.yaml beside it. Name the script in NeMo's checkout.")
    os.environ["SD_TRAIN"] = str(arguments.script.resolve())
    run_and_save(JOBS, arguments.output, parallel=len(JOBS), profile=False)


if __name__ == "__main__":
    main()
