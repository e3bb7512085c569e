"""The manual's charts and the README's tables, from the benchmarks' records. Each workload comes from one of them."""

import argparse
import json
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchmarks import start_up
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
EVERYDAY = {
    "lora": "LoRA on Qwen2.5-0.5B",
    "dino": "DINO",
    "detr": "DETR",
    "moe": "Mixtral, small",
    "lstm": "An LSTM forecaster",
    "dcgan": "DCGAN",
    "whisper": "Whisper base",
    "lora-any": "LoRA, with no length twice",
    "faster-rcnn": "Faster R-CNN",
    "gnn": "A graph network",
    "wav2vec2": "wav2vec 2.0",
}
RESULTS = Path(__file__).parent / "results"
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


def whole_fits() -> dict[str, Any]:
    """One record, with the last runs of each workload that were timed with eager."""
    records = [json.loads(path.read_text()) for path in sorted(RESULTS.glob("start_up_*.json"))]
    workloads = {name: runs for each in records for name, runs in each["workloads"].items() if "eager" in runs}
    return {**records[-1], "workloads": workloads}


def everyday_table() -> str:
    times, fits = step_times(RESULTS.glob("everyday_*.json")), whole_fits()["workloads"]

    def row(name: str) -> list[str]:
        ours, eager = fits[name]["fastpath"], fits[name]["eager"]
        speeds = (f"{times[name][peer] / times[name]['fastpath']:.2f}x" for peer in ("eager", "tuned"))
        whole = f"{ours['fit_s']:.0f} s for {eager['fit_s']:.0f}"
        return [EVERYDAY[name], *speeds, f"{ours['final_tier_s']:.0f} s", whole]

    header = ["Model", "Against eager", "Against tuned torch.compile", "Steady after", "1,000 steps, for eager's"]
    return markdown(header, map(row, EVERYDAY))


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
    start_up.plot(whole_fits(), ["dit", "sd"], arguments.output.with_name("start-up.png"))
    print(start_up.final_tiers(Run.load(RESULTS / "final_tiers_h200.json")), end="\n\n")
    print(table(times), everyday_table(), sep="\n\n")


if __name__ == "__main__":
    main()
