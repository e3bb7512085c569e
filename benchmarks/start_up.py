"""Whole fits from empty caches, warm-up included: the longest step, the time to a fast one, and steps against time."""

import argparse
import os
import statistics
import tempfile
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from itertools import islice, pairwise, starmap
from multiprocessing import Manager, get_context
from operator import truediv
from pathlib import Path
from typing import Any

import lightning as L
import torch

from benchmarks.batches import NewBatches
from benchmarks.common import DEVICE, environment, markdown, now, save
from benchmarks.peers import PEERS
from benchmarks.training import set_up
from benchmarks.workloads import WORKLOADS
from lightning_fastpath.cli.arguments import at_least
from lightning_fastpath.errors import summarize
from lightning_fastpath.runs import Run

RUNS = {  # each with its peer, its title and its colour
    "eager": ("eager", "Eager", "#bbbbbb"),
    "tuned": ("tuned", "torch.compile", "#56b4e9"),
    "fastpath": ("fastpath-two-tiers", "FastPath", "#d55e00"),
    "long": ("fastpath-two-tiers", "FastPath, in a run without an end", "#e69f00"),
    "long-again": ("fastpath-two-tiers", "The same from a warm cache", "#009e73"),
}
WINDOW = 20  # steps, whose mean is a pace
_CURVE_POINTS = 25
_STEADY_STEPS = 100  # of FastPath's, before it may be stopped
_MAX_SECONDS = 600
_BUILT_AHEAD = 2  # runs


class Timeline(L.Callback):
    """On the host's clock. It keeps the host one step ahead of the device at most, since graphs can queue many."""

    def __init__(self, seconds: float) -> None:
        """After ``seconds`` it stops the run, as soon as that has shown its steady pace."""
        self.ends: list[float] = []  # of each step, from the start of the first
        self.final_tier_s: float | None = None
        self.warm_steps, self._seconds = 0, seconds
        self.batches: object = None
        self._last_step = torch.get_device_module(DEVICE).Event()

    def time(self, clock: Callable[[], float]) -> float:
        """It stands still while new batches are made."""
        return clock() - (self.batches.seconds if isinstance(self.batches, NewBatches) else 0)

    def on_train_start(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        self.plugin = next((each for each in trainer.callbacks if hasattr(each, "warmed_up")), None)
        self._began = self.time(now)

    def on_train_batch_end(self, trainer: L.Trainer, *_: Any) -> None:
        self._last_step.synchronize()
        self._last_step.record()
        self.ends.append(self.time(time.perf_counter) - self._began)
        if self.plugin and self.plugin.warmed_up:
            self.final_tier_s, self.warm_steps = self.final_tier_s or self.ends[-1], self.warm_steps + 1
        else:
            self.final_tier_s, self.warm_steps = None, 0
        is_steady = self.warm_steps > _STEADY_STEPS if self.plugin else len(self.ends) > 2 * WINDOW
        trainer.should_stop = self.ends[-1] > (self._seconds if is_steady else _MAX_SECONDS)


def measure(
    workload: str, run: str, steps: int, seconds: float, caches: str, wait_for_turn: Callable[[], object]
) -> dict[str, Any]:
    """In a process that has compiled nothing."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"], os.environ["TRITON_CACHE_DIR"] = f"{caches}/inductor", f"{caches}/triton"
    os.environ.pop("FASTPATH", None)
    is_long = run.startswith("long")
    timeline = Timeline(0 if is_long else seconds)
    length = {} if is_long else {"limit_train_batches": steps}
    with tempfile.TemporaryDirectory() as folder:
        _, trainer, module, timeline.batches = set_up(workload, PEERS[RUNS[run][0]], folder, timeline, **length)
        wait_for_turn()
        began = timeline.time(now)
        trainer.fit(module, timeline.batches)
        fit_s = timeline.time(now) - began
    report = timeline.plugin.report().to_dict() if timeline.plugin else None
    return {"fit_s": fit_s, "ends": timeline.ends, "final_tier_s": timeline.final_tier_s, "report": report}


def condensed(measured: dict[str, Any], steps: int | None, eager_ms: float | None) -> dict[str, Any]:
    """A run that was stopped short of ``steps`` is taken on at the pace of its last steps, if they were steady."""
    ends = [0.0, *measured["ends"]]
    done, lengths = len(ends) - 1, [end - start for start, end in pairwise(ends)]
    pace = statistics.fmean(lengths[-min(max(done // 2, 1), _STEADY_STEPS) :])
    windows = zip(ends, ends[WINDOW:], strict=False)
    twice = (start for start, end in windows if eager_ms and (end - start) / WINDOW * 1e3 <= eager_ms / 2)
    stalls = {step + side for step, length in enumerate(lengths) if length > max(10 * pace, 0.2) for side in (0, 1)}
    points = sorted({*range(0, done, max(done // _CURVE_POINTS, 1)), *stalls, done})
    has_pace = done == steps or not measured["report"] or measured["final_tier_s"] is not None
    return {
        "steps_run": done,
        "fit_s": measured["fit_s"] + (steps - done) * pace if steps and has_pace else None,
        "longest_step_s": max(lengths),
        "twice_eager_s": next(twice, None),
        "final_tier_s": measured["final_tier_s"],
        "step_ms": pace * 1e3 if has_pace else None,
        "curve": {str(step): round(ends[step], 2) for step in points},
        "report": measured["report"],
    }


def table(*records: dict[str, Any]) -> str:
    fits = ["Fit, s", "Eager's, s", "Share"]
    times = ["Longest step, s", "2x eager from, s", "Steady from, s", "Last steps, ms"]
    rows, order = (row for record in records for row in _rows(record)), list(WORKLOADS)
    return markdown(["Workload", "Run", *fits, *times], sorted(rows, key=lambda row: order.index(row[0])), labels=2)


def _rows(record: dict[str, Any]) -> Iterator[list[str]]:
    def fit(run: dict[str, Any]) -> str:
        return f"{'about ' * (run['steps_run'] < record['steps'])}{run['fit_s']:.1f}" if run.get("fit_s") else ""

    for workload, runs in record["workloads"].items():
        eager = runs.get("eager", {})
        for name, run in runs.items():
            if "error" in run:
                yield [workload, name, f"not run: {run['error']}", *[""] * 6]
            elif name != "eager" or len(runs) == 1:
                times = (run[key] for key in ("longest_step_s", "twice_eager_s", "final_tier_s", "step_ms"))
                has_share = run["fit_s"] and eager.get("fit_s")
                share = [fit(eager), f"{run['fit_s'] / eager['fit_s']:.2f}"] if has_share else ["", ""]
                yield [workload, name, fit(run), *share, *("" if each is None else f"{each:.1f}" for each in times)]


def final_tiers(run: Run) -> str:
    """The steps with code from workers, against those after waiting for the compiler."""
    rounds = {each.name: each.step_ms for each in run.variants}

    def row(workload: str) -> list[str]:
        waiting, workers = rounds[f"{workload}/fastpath"], rounds[f"{workload}/fastpath-workers"]
        medians, ratios = list(map(statistics.median, (waiting, workers))), list(map(truediv, workers, waiting))
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        return [workload, *(f"{each:.1f}" for each in medians), f"{medians[1] / medians[0]:.3f}", spread]

    measured = (name for name in WORKLOADS if f"{name}/fastpath-workers" in rounds)
    return markdown(["Workload", "Waiting, ms", "Workers, ms", "Ratio", "In single rounds"], map(row, measured))


def plot(record: dict[str, Any], workloads: Sequence[str], path: Path) -> None:
    from matplotlib.figure import Figure

    figure, steps = Figure(figsize=(2 + 2.5 * len(workloads), 3.1), layout="constrained"), record["steps"]
    lines, panels = {}, figure.subplots(1, len(workloads), sharey=True, squeeze=False)[0]
    for axes, workload in zip(panels, workloads, strict=True):
        for name, run in record["workloads"][workload].items():
            if run.get("fit_s"):
                _, title, colour = RUNS[name]
                done, seconds = list(map(int, run["curve"])), list(run["curve"].values())
                (lines[title],) = axes.plot(seconds, done, color=colour)
                end = seconds[-1] + (steps - done[-1]) * run["step_ms"] / 1e3
                axes.plot([seconds[-1], end], [done[-1], steps], color=colour, linestyle=":")  # if it was stopped short
        axes.set(title=workload, xlabel="Seconds", xlim=(0, None), ylim=(0, steps))
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("Steps done")
    figure.legend(lines.values(), lines, loc="outside upper center", ncols=len(lines), frameon=False)
    figure.savefig(path, dpi=110)


def _in_turns(runs: Sequence[tuple[str, str]], arguments: argparse.Namespace) -> Iterator[Future[dict[str, Any]]]:
    """One at a time, since FastPath's workers take the free cores. The next ones build their models meanwhile."""

    def started(workload: str, name: str) -> tuple[ProcessPoolExecutor, Any, Future[dict[str, Any]]]:
        process, turn = ProcessPoolExecutor(1, get_context("spawn")), manager.Event()
        seconds = arguments.seconds if name == "fastpath" else arguments.peer_seconds
        folder = f"{caches}/{workload}.{name.removesuffix('-again')}"
        return process, turn, process.submit(measure, workload, name, arguments.steps, seconds, folder, turn.wait)

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches, Manager() as manager:
        upcoming = starmap(started, runs)
        waiting = deque(islice(upcoming, _BUILT_AHEAD))
        while waiting:
            waiting += islice(upcoming, 1)
            process, turn, measured = waiting.popleft()
            turn.set()
            process.shutdown()
            yield measured


def run_and_save(runs: Sequence[tuple[str, str]], arguments: argparse.Namespace) -> dict[str, Any]:
    record: dict[str, Any] = {"steps": arguments.steps, "environment": environment(), "workloads": {}}
    for (workload, name), measured in zip(runs, _in_turns(runs, arguments), strict=True):
        rows = record["workloads"].setdefault(workload, {})
        if error := measured.exception():
            traceback.print_exception(error)
            rows[name] = {"error": summarize(error)}
        else:
            length = None if name.startswith("long") else arguments.steps
            rows[name] = condensed(measured.result(), length, rows.get("eager", {}).get("step_ms"))
        save(record, arguments.output)  # so that a run that is cut short keeps what it has
    return record


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.start_up", description=__doc__)
    add = parser.add_argument
    add("--workloads", nargs="+", choices=WORKLOADS, default=["sd-small", "clip", "dit", "lora"])
    add("--runs", nargs="+", choices=RUNS, default=["eager", "tuned", "fastpath"])
    add("--steps", type=at_least(2 * WINDOW), default=1000)
    add("--seconds", type=float, default=_MAX_SECONDS, help="then FastPath stops once steady. The rest is projected")
    add("--peer-seconds", type=float, default=_MAX_SECONDS, help="the same for its peers")
    add("--output", type=Path, default=Path("runs/start_up.json"), help="the plot is saved beside it")
    arguments = parser.parse_args()
    if "long-again" in arguments.runs and "long" not in arguments.runs:
        parser.error("long-again starts from the cache of long. Add that to --runs.")
    runs = [(workload, name) for workload in arguments.workloads for name in RUNS if name in arguments.runs]
    record = run_and_save(list(dict.fromkeys(runs)), arguments)
    print(table(record))
    plot(record, list(record["workloads"])[:4], arguments.output.with_suffix(".png"))


if __name__ == "__main__":
    main()
