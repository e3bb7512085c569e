"""The report's rows on what runs slower than it might: where, at what cost, and what to do."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from lightning_fastpath.analysis.locations import definition_of
from lightning_fastpath.core.advice import advice_for
from lightning_fastpath.core.reasons import Code, Reason
from lightning_fastpath.records import Fallback
from lightning_fastpath.runtime import reporting
from lightning_fastpath.runtime.region import Region
from lightning_fastpath.runtime.states import Active, Disabled, Dropped, Split

_IN_EAGER, _IN_PARTS = "it runs in eager", "its parts run one by one, and its own code in eager"
_NO_GRAPH, _NOT_COMPILED = "it has no CUDA graph, so the host launches each kernel", "it is not compiled"
_SOME_CALLS = "some calls run in eager"
_SOME_BACKWARD_PASSES = "its backward pass repeats the forward pass, both in eager"
_COSTS = {  # by the code of a fault, or by what was skipped
    Code.UNTOUCHED: _IN_EAGER,
    Code.WITHOUT_BACKEND: _NOT_COMPILED,
    Code.WITHOUT_GRAPH: _NO_GRAPH,
    Code.WITHOUT_REWRITES: "it lacks some rewrites",
    "cuda_graphs": _NO_GRAPH,
    "the compiler": _NOT_COMPILED,
    "some calls": _SOME_CALLS,
    "some backward passes": _SOME_BACKWARD_PASSES,
}


def fallbacks_of(regions: Sequence[Region]) -> tuple[Fallback, ...]:
    """Those of one code and cost are one row, with the slowest one's reason and line. The largest comes first."""
    rows: dict[tuple[str, str], tuple[Fallback, set[Region]]] = {}
    for region in sorted(regions, key=_step_ms, reverse=True):
        for cost, reason in _reasons(region):
            if advice := advice_for(reason):
                line = reason.root.line or (region.log.first_read if advice.code == "value-read" else None)
                line = line or definition_of(getattr(type(region.method.module), region.method.name, None))
                row = Fallback((), advice.code, cost, str(reason), line, advice.fix.format(path=region.path))
                rows.setdefault((advice.code, cost), (row, set()))[1].add(region)
    measured = (_measured(row, [each for each in regions if each in found], regions) for row, found in rows.values())
    return tuple(sorted(measured, key=lambda row: -(row.operators or 0)))


def _measured(row: Fallback, affected: Sequence[Region], regions: Sequence[Region]) -> Fallback:
    """Where only some calls fall back, what the others take says nothing of them."""
    row = replace(row, paths=tuple(region.path for region in affected))
    if row.cost in (_SOME_CALLS, _SOME_BACKWARD_PASSES):
        return row
    operators, times = [_own_operators(region, regions) for region in affected], list(map(_step_ms, affected))
    return replace(row, operators=sum(operators) or None, step_ms=sum(times) if all(times) else None)


def _own_operators(region: Region, regions: Sequence[Region]) -> int:
    """Of one forward pass, less those of its parts. 0 if it was never analysed."""
    profile = region.log.profile
    parts = (each for each in regions if each.whole is region)
    works = (profile.by_module.get(id(part.method.module), part.log.profile.whole) for part in parts)
    return max(profile.whole.operators - sum(work.operators for work in works), 0)


def _step_ms(region: Region) -> float:
    """0 if it was never timed, which happens when it is prepared."""
    main = reporting.main_entry(region)
    if main is None or (forecast := main.forecast) is None:
        return 0.0
    if not isinstance(main.state, Active):
        return forecast.eager_step_ms
    is_timed = forecast.is_replayed or forecast.direct.total_ms or not main.state.prepared.is_compiled
    return forecast.step_ms if is_timed else 0.0


def _reasons(region: Region) -> Iterator[tuple[str, Reason]]:
    if isinstance(state := region.state, Split | Dropped):
        yield _IN_PARTS if isinstance(state, Split) else _IN_EAGER, state.reason
        return
    if (main := reporting.main_entry(region)) and isinstance(main.state, Active | Disabled):
        yield from ((_COSTS.get(fault.code, _IN_EAGER), fault) for fault in main.state.faults)
    for what, reason in reporting.skipped_reasons(region):
        if what in _COSTS:
            yield _COSTS[what] if region.is_applied else _IN_EAGER, reason
