"""GroupNorm with SiLU against APEX, Inductor and eager: 32 groups, bf16 channels-last input, fp32 weights."""

import argparse
import math
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.common import environment, markdown, save
from lightning_fastpath._compat.apex import require_apex
from lightning_fastpath.errors import ConfigError
from lightning_fastpath.nn import GroupNorm

SHAPES = [
    (1, 128, 512),
    (8, 128, 512),
    (8, 256, 256),
    (8, 512, 64),
    (1, 320, 64),
    (16, 320, 64),
    (16, 960, 64),
    (16, 640, 32),
    (16, 1280, 16),
    (16, 2560, 8),
]
PEERS = ("eager", "inductor", "apex", "fastpath")
PASSES = ("forward", "both")
READ_TWICE_COPIES = {"forward": 1.5, "both": 4.0}
ROTATED_BYTES = 256 << 20  # of inputs, so that none is still in the L2 cache when its turn comes again
ROUNDS = 9


class TorchNorm(nn.GroupNorm):
    """As autocast runs it, with the cast that the next convolution would make."""

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.silu(super().forward(x.float())).to(x.dtype)


def norm_of(peer: str, channels: int) -> Callable[[Tensor], Tensor]:
    if peer == "apex":
        from apex.contrib.group_norm import GroupNorm as ApexGroupNorm

        return ApexGroupNorm(32, channels, act="silu").cuda()
    norm = (GroupNorm(32, channels, act="silu") if peer == "fastpath" else TorchNorm(32, channels)).cuda()
    if peer == "inductor":
        norm.compile(dynamic=False)
    return norm


def maps(shape: tuple[int, int, int], count: int) -> list[Tensor]:
    samples, channels, side = shape
    sizes = (samples, side, side, channels)
    return [torch.randn(sizes, device="cuda", dtype=torch.bfloat16).movedim(-1, 1) for _ in range(count)]


def calls_of(peer: str, channels: int) -> dict[str, Callable[[Tensor, Tensor], Any]]:
    norm = norm_of(peer, channels)

    def forward(x: Tensor, _: Tensor) -> Tensor:
        return norm(x.detach().requires_grad_()).detach()

    def both(x: Tensor, dy: Tensor) -> tuple[Tensor, ...]:
        x = x.detach().requires_grad_()
        y = norm(x)
        return y.detach(), *torch.autograd.grad(y, (x, *norm.parameters()), dy)

    return {"forward": forward, "both": both}


def compile_ahead(shape: tuple[int, int, int]) -> None:
    """Fills the compilers' caches on disk."""
    for peer in ("inductor", "fastpath"):
        calls_of(peer, shape[1])["both"](*maps(shape, 2))


def captured(call: Callable[[Tensor, Tensor], Any], inputs: list[Tensor], gradients: list[Tensor]) -> Any:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call(inputs[0], gradients[0])
    with torch.cuda.graph(graph, stream=stream):
        results = list(map(call, inputs, gradients))  # all alive at once, so that the outputs rotate too
    del results
    return graph


def microseconds(graph: torch.cuda.CUDAGraph) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()  # it keeps the device busy while the timed one is launched
    start.record(), graph.replay(), end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3


def measure(shape: tuple[int, int, int], peers: list[str]) -> dict[str, Any]:
    """The median, least and greatest time of each call over interleaved rounds."""
    count = max(math.ceil(ROTATED_BYTES / (2 * math.prod(shape) * shape[2])), 2)
    inputs, gradients = maps(shape, count), maps(shape, count)
    torch.compiler.reset()
    calls = {"copy": lambda x, _: -x}  # in a graph, clone() is far below the memory's speed on the largest map
    calls |= {f"{peer} {name}": call for peer in peers for name, call in calls_of(peer, shape[1]).items()}
    graphs = {name: captured(call, inputs, gradients) for name, call in calls.items()}
    rounds = [{name: microseconds(graph) / count for name, graph in graphs.items()} for _ in range(ROUNDS)]
    times = {name: [each[name] for each in rounds] for name in graphs}
    return {name: [round(pick(each), 2) for pick in (statistics.median, min, max)] for name, each in times.items()}


def label(shape: list[int]) -> str:
    return "{}x{}x{}²".format(*shape)


def speed_ups(record: dict[str, Any], peer: str, kind: str) -> list[float]:
    return [row["us"][f"{peer} {kind}"][0] / row["us"][f"fastpath {kind}"][0] for row in record["results"]]


def table(record: dict[str, Any]) -> str:
    peers = record["peers"]
    lines = []
    for row in record["results"]:
        us = {name: times[0] for name, times in row["us"].items()}
        cells = [" / ".join(f"{us[f'{peer} {kind}']:.1f}" for kind in PASSES) for peer in peers]
        limits = (us[f"fastpath {kind}"] / (us["copy"] * READ_TWICE_COPIES[kind]) for kind in PASSES)
        lines.append([label(row["shape"]), f"{us['copy']:.1f}", *cells, " / ".join(f"{each:.2f}" for each in limits)])
    means = ([statistics.geometric_mean(speed_ups(record, peer, kind)) for kind in PASSES] for peer in peers[:-1])
    cells = ["FastPath is, in geometric mean", "", *("{:.2f}x / {:.2f}x".format(*each) for each in means), "", ""]
    return markdown(["Shape", "One copy", *peers, "Of the read-twice limit"], [*lines, cells])


def plot(record: dict[str, Any], path: Path) -> None:
    import matplotlib

    matplotlib.use("agg")
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(1, 2, figsize=(9, 4.2), sharex=True, sharey=True, layout="constrained")
    places = range(len(record["results"]))
    rivals = [peer for peer in ("apex", "inductor") if peer in record["peers"]]
    for panel, kind, title in zip(axes, PASSES, ("Forward", "Forward and backward"), strict=True):
        for index, peer in enumerate(rivals):
            offsets = [place + 0.4 * index - 0.2 for place in places]
            bars = panel.barh(offsets, speed_ups(record, peer, kind), 0.38, label=f"against {peer}")
            panel.bar_label(bars, fmt="%.2f", padding=2, fontsize=7)
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set(title=title, xlabel="FastPath is so many times as fast", xmargin=0.1)
    axes[0].set_yticks(places, [label(row["shape"]) for row in record["results"]])
    axes[0].invert_yaxis()
    axes[0].legend(loc="lower right")
    figure.suptitle(f"GroupNorm with SiLU on an {record['environment']['device']}")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.group_norm", description=__doc__)
    parser.add_argument("--peers", nargs="+", choices=PEERS[:-1], default=PEERS[:-1], help="apex needs NVIDIA's APEX")
    parser.add_argument("--output", type=Path, default=Path("runs/group_norm.json"), help="the plot goes beside it")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA device")
    peers = [*dict.fromkeys(arguments.peers), "fastpath"]
    if "apex" in peers:
        try:
            require_apex("group_norm", "cuda")
        except ConfigError as error:
            parser.error(f"{error} To leave it out here, give --peers eager inductor.")
    with ProcessPoolExecutor(len(SHAPES), get_context("spawn")) as pool:
        list(pool.map(compile_ahead, SHAPES))
    results = [{"shape": shape, "us": measure(shape, peers)} for shape in SHAPES]
    record = {"environment": environment(), "peers": peers, "results": results}
    save(record, arguments.output)
    plot(record, arguments.output.with_suffix(".png"))
    print(table(record))


if __name__ == "__main__":
    main()
