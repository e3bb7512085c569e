"""A region's rows of the report, from its states and its log."""

from collections import Counter
from collections.abc import Iterator

import torch

from lightning_fastpath.analysis.waits import wait_causes
from lightning_fastpath.backends import NO_COMPILER, backend_name
from lightning_fastpath.compile.blocks import COMPILED_BLOCKS
from lightning_fastpath.core.calls import Work
from lightning_fastpath.core.precision import dtype_name
from lightning_fastpath.core.reasons import Code, Reason
from lightning_fastpath.records import Decision, RegionRecord
from lightning_fastpath.runtime.entry import CacheEntry
from lightning_fastpath.runtime.region import Region
from lightning_fastpath.runtime.region_log import joined
from lightning_fastpath.runtime.shapes import ShapeGraphRunner
from lightning_fastpath.runtime.states import Active, Disabled, Dispatching

_SOME_CALLS = "some calls"


def record(region: Region) -> RegionRecord:
    entry, log = main_entry(region), region.log
    if entry is None or not isinstance(state := entry.state, Active):
        return RegionRecord(region.path, NO_COMPILER, "fallback", _names(log.eager_dtypes), _why_eager(region, entry))
    prepared, wanted = state.prepared, backend_name(entry.spec.options.backend)
    blocks = prepared.program.counts[COMPILED_BLOCKS]
    as_wanted = blocks > 0 or not entry.spec.wants_compiler or _why_first_tier(entry) is not None
    met_unverified = prepared.program.met_unverified_path or Code.UNVERIFIED_PATH() in log.notes
    uncompiled = Code.UNVERIFIED_PATH() if met_unverified else Code.OUT_OF_COMPILES()
    has_shape_graphs = prepared.later_graphs is not None and entry.stats.has_replayed
    return RegionRecord(
        path=region.path,
        backend=wanted if blocks else NO_COMPILER,
        status="active" if as_wanted else "fallback",
        dtype=_names(prepared.dtypes),
        reason=joined(state.faults) or (None if as_wanted else str(uncompiled)),
        compiled_blocks=blocks,
        cuda_graph=prepared.graphs is not None or has_shape_graphs,
        verified=entry.spec.options.verify and prepared.verdict.doubt is None,
        fast_calls=log.fast_calls,
        graph_replays=log.graph_replays,
        difference=prepared.verdict.difference,
    )


def workload(region: Region) -> tuple[object, ...]:
    row, entry = record(region), main_entry(region)
    work = entry.spec.analysis.profile.whole if entry else Work()
    runs_as = row.backend, row.dtype, row.compiled_blocks, row.cuda_graph, sorted(rewrite_counts(region).items())
    return region.path, type(region.method.module).__name__, *runs_as, work.operators, work.cost


def rewrite_counts(region: Region) -> Counter[str]:
    entry = main_entry(region)
    counts = entry.state.program.counts if entry and isinstance(entry.state, Active) else Counter()
    return Counter({name: count for name, count in counts.items() if name != COMPILED_BLOCKS})


def skipped(region: Region) -> list[Decision]:
    headline, rows = record(region).reason, skipped_reasons(region)
    return list(dict.fromkeys(reason.decision(region.path, what) for what, reason in rows if str(reason) != headline))


def skipped_reasons(region: Region) -> list[tuple[str, Reason]]:
    """Each with what was skipped."""
    main, rows = main_entry(region), [(_SOME_CALLS, note) for note in region.log.notes]
    for entry in region.cache.entries:
        rows += _skipped_by(entry, is_main=entry is main)
    if main is not None:
        rows += [(_SOME_CALLS, Code.TOO_RARE()) for _ in region.cache.left_to_eager()]
    return rows


def causes(region: Region) -> list[Decision]:
    programs = [entry.state.program for entry in region.cache.entries if isinstance(entry.state, Active)]
    left = sorted({name for program in programs for name in program.left_to_eager})
    uncompiled = [("left to eager", f"the backend does not compile {', '.join(left)}")] if left else []
    return [Decision(region.path, *row) for row in (*region.log.causes, *uncompiled)]


def waits(lines: list[str]) -> list[Decision]:
    fix = "Keep the value a tensor, as `self.log` takes it, and give torchmetrics `validate_args=False`"
    return wait_causes("the step reads from it at {}. " + fix, lines)


def _skipped_by(entry: CacheEntry, is_main: bool) -> Iterator[tuple[str, Reason]]:
    if isinstance(state := entry.state, Active | Disabled):
        yield from state.declined.items()
        yield from ((_SOME_CALLS, fault) for fault in state.faults if not is_main)
    if isinstance(state, Active):
        if reason := _why_first_tier(entry):
            yield "the compiler", reason
        if doubt := state.prepared.verdict.doubt:
            yield "a conclusive verification", doubt
        if state.program.met_unverified_path:
            yield _SOME_CALLS, Code.UNVERIFIED_PATH()
        if isinstance(state.runner, ShapeGraphRunner) and (state.runner.has_given_up or not entry.stats.has_replayed):
            yield "cuda_graphs", state.runner.why_no_graph
        if entry.stats.last_recompute:
            yield "some backward passes", entry.stats.last_recompute


def _why_first_tier(entry: CacheEntry) -> Reason | None:
    return entry.background.why_uncompiled if entry.background else None


def main_entry(region: Region) -> CacheEntry | None:
    """Of the entries still in use, the one that has done the most work."""
    entries = region.cache.entries
    latest = max((entry.stats.last_step for entry in entries), default=0)
    decided = [entry for entry in entries if entry.is_decided]
    return max(decided, key=lambda entry: (latest - entry.stats.last_step <= 1, entry.stats.runs), default=None)


def _why_eager(region: Region, entry: CacheEntry | None) -> str:
    if entry is not None and isinstance(entry.state, Disabled):
        return joined(entry.state.faults or tuple(entry.state.declined.values()))
    if not isinstance(region.state, Dispatching):
        return str(region.state.reason)
    return str(next(iter(region.log.notes), Code.NOT_YET_PREPARED() if region.was_called else Code.NOT_CALLED()))


def _names(dtypes: set[torch.dtype] | frozenset[torch.dtype]) -> str | None:
    return "+".join(sorted(map(dtype_name, dtypes))) or None
