"""Draws the README's chart from the records of `python -m benchmarks`. Each workload comes from one of them."""

import argparse
import statistics
from collections.abc import Iterable
from pathlib import Path

from benchmarks.common import markdown
from lightning_fastpath.bench.workloads import split_name
from lightning_fastpath.runs import Run

WORKLOADS = {
    "sd": "Stable Diffusion 1.5, batch 8",
    "sd-small": "Its one-level UNet, batch 1",
    "gpt2": "GPT-2 medium with clipping, batch 4",
    "deepvit": "DeepViT, batch 64",
}
PEERS = {
    "eager": ("Eager", "#bbbbbb"),
    "compile-graphs": ("torch.compile with CUDA graphs", "#56b4e9"),
    "expert": ("Hand-tuned", "#009e73"),
    "fastpath": ("FastPath", "#d55e00"),
}
Times = dict[str, dict[str, float]]  # by workload and peer


def step_times(paths: Iterable[Path]) -> Times:
    times: Times = {}
    for path in paths:
        rows = [(*split_name(each.name), statistics.median(each.step_ms)) for each in Run.load(path).variants]
        for workload, _, _ in rows:  # peers compare only within one run
            times[workload] = {peer: ms for name, peer, ms in rows if name == workload}
    return times


def table(times: Times) -> str:
    rows = ([title, *(f"{times[workload][peer]:.1f}" for peer in PEERS)] for workload, title in WORKLOADS.items())
    return markdown(["Milliseconds a step", *(title for title, _ in PEERS.values())], rows)


def plot(times: Times, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 2.9), layout="constrained")
    axes = figure.subplots()
    for index, (peer, (title, colour)) in enumerate(PEERS.items()):
        places = [place + 0.21 * (index - 1.5) for place in range(len(WORKLOADS))]
        speeds = [times[workload]["eager"] / times[workload][peer] for workload in WORKLOADS]
        axes.bar_label(axes.bar(places, speeds, 0.2, label=title, color=colour), fmt="%.1f", fontsize=9)
    axes.set_xticks(range(len(WORKLOADS)), [title.replace(", ", "\n") for title in WORKLOADS.values()])
    axes.set(ylabel="Speed, against eager", ymargin=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(PEERS), frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("records", nargs="+", type=Path)
    parser.add_argument("--output", type=Path, default=Path("docs/speed.png"))
    arguments = parser.parse_args()
    times = step_times(arguments.records)
    if missing := [f"{name} with {peer}" for name in WORKLOADS for peer in PEERS if peer not in times.get(name, ())]:
        parser.error(f"The records have no time for {', '.join(missing)}. Add one that has.")
    plot(times, arguments.output)
    print(table(times))


if __name__ == "__main__":
    main()
