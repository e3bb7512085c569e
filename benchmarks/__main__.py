"""Time FastPath and its peers through Trainer.fit in turns, and save a record that `fastpath compare` reads."""

import argparse
import statistics
from dataclasses import replace
from itertools import product
from pathlib import Path

from benchmarks import training
from benchmarks.common import markdown
from benchmarks.peers import PEERS
from benchmarks.suite import NOT_RUN, peer_job, recorded_peers, run_and_save
from benchmarks.workloads import WORKLOADS
from lightning_fastpath.bench.jobs import parse_target
from lightning_fastpath.bench.rounds import Schedule
from lightning_fastpath.bench.workloads import PER_VARIANT, split_name
from lightning_fastpath.cli.arguments import at_least
from lightning_fastpath.errors import ConfigError, nearest
from lightning_fastpath.metrics.environment import usable_cores
from lightning_fastpath.runs import Run

# The slowest to warm up go first.
DEFAULT_WORKLOADS = ["sd", "gpt2", "sd-small", "deepvit"]
DEFAULT_PEERS = ["expert", "compile-graphs", "compile", "fastpath", "eager", "apex"]


def table(*runs: Run) -> str:
    """In Markdown, with each peer's median round as a multiple of FastPath's."""
    header = ["Step, ms", "Range, ms", "FastPath is", "Reserved, GiB", "In warm-up, GiB", "Warm-up, s"]
    rows = {}
    for run in runs:
        rows |= {name: [f"not run: {why}", *[""] * 5] for name, why in run.settings.get(NOT_RUN, {}).items()}
        step_ms = {each.name: statistics.median(each.step_ms) for each in run.variants}
        for each in run.variants:
            workload, peer = split_name(each.name)
            # Another loop's eager is compared with FastPath in that loop.
            ours = peer.removesuffix("eager") + "fastpath" if peer.endswith("-eager") else "fastpath"
            base = step_ms.get(f"{workload}/{ours}") if peer != ours else None
            memory = each.peak_memory_gib, run.settings[PER_VARIANT][each.name]["warm_up_memory_gib"]
            rows[each.name] = [
                f"{step_ms[each.name]:.1f}",
                f"{min(each.step_ms):.1f} to {max(each.step_ms):.1f}",
                f"{step_ms[each.name] / base:.2f}x" if base else "",
                *(f"{gib:.1f}" if gib else "" for gib in memory),
                f"{each.warm_up_s:.0f}",
            ]
    peers = dict.fromkeys([*PEERS, *(split_name(name)[1] for name in rows)])
    lines = ([name, peer, *rows[f"{name}/{peer}"]] for name in WORKLOADS for peer in peers if f"{name}/{peer}" in rows)
    return markdown(["Workload", "Peer", *header], lines, labels=2)


def _peer(text: str) -> tuple[str, str | None]:
    """Its name, and its file unless it is built in."""
    if text in PEERS:
        return text, None
    try:
        file, function = parse_target(text)
    except ConfigError as error:
        raise argparse.ArgumentTypeError(f"{error} {nearest(text, PEERS)}") from None
    return function, file


def _recorded(run: Run, workloads: list[str] | None) -> list[tuple[str, str]]:
    rows = recorded_peers(run)
    if foreign := ["/".join(filter(None, row)) for row in rows if row[0] not in WORKLOADS or row[1] not in PEERS]:
        advice = "Run the command that made it, or name --workloads and --peers."
        raise ConfigError(f"The record has {foreign[0]}, which is not built in here. {advice}")
    if absent := set(workloads or ()).difference(name for name, _ in rows):
        raise ConfigError(f"The record has no {', '.join(sorted(absent))}. Name the peers with --peers instead.")
    return [(name, peer) for name, peer in rows if workloads is None or name in workloads]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--workloads", nargs="+", choices=WORKLOADS, help=f"by default {', '.join(DEFAULT_WORKLOADS)}")
    kinds = f"{', '.join(PEERS)}, or FILE.py:FUNCTION"
    which = parser.add_mutually_exclusive_group().add_argument
    which("--peers", nargs="+", type=_peer, default=list(map(_peer, DEFAULT_PEERS)), help=kinds)
    which("--like", metavar="RECORD", help="time its workloads, with the peers and groups that they have there")
    add("--output", type=Path, default=Path("runs/benchmark.json"))
    add("--rounds", type=at_least(3), default=10, help="turns of each process")
    add("--processes", type=at_least(1), default=1, help="for each peer")
    add("--parallel", type=at_least(1), default=max(usable_cores() // 2, 1), help="processes that compile at a time")
    add("--profile", action="store_true", help="also save the time of each kernel")
    add("--caches", type=Path, help="keep compiled code here, so that a second run starts warm")
    arguments = parser.parse_args()
    if len(peers := dict(arguments.peers)) < len(set(arguments.peers)):
        parser.error("Two peers have one name. Rename a function.")

    workloads = dict.fromkeys(arguments.workloads or DEFAULT_WORKLOADS)
    try:
        like = Run.load(arguments.like) if arguments.like else None
        rows = _recorded(like, arguments.workloads) if like else list(product(workloads, peers))
    except ConfigError as error:
        parser.error(str(error))
    jobs = [peer_job(training.__file__, name, peer, peer_file=peers.get(peer)) for name, peer in rows]
    if arguments.caches:
        jobs = [replace(job, caches=str(arguments.caches.resolve() / job.name.replace("/", "."))) for job in jobs]
    schedule = Schedule(arguments.rounds, profile=arguments.profile)
    run = run_and_save("benchmarks", jobs, schedule, arguments.output, arguments.parallel, arguments.processes, like)
    print(table(run))


if __name__ == "__main__":
    main()
