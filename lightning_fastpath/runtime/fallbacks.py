"""The report's rows on what runs slower than it might: where, at what cost, and what to do."""

from collections.abc import Iterable, Iterator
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
_COSTS = {  # by the code of a fault, or by what was skipped
    Code.UNTOUCHED: _IN_EAGER,
    Code.WITHOUT_BACKEND: _NOT_COMPILED,
    Code.WITHOUT_GRAPH: _NO_GRAPH,
    Code.WITHOUT_REWRITES: "it lacks some rewrites",
    "cuda_graphs": _NO_GRAPH,
    "the compiler": _NOT_COMPILED,
    "some calls": "some calls run in eager",
    "some backward passes": "its backward pass repeats the forward pass, both in eager",
}


def fallbacks_of(regions: Iterable[Region]) -> tuple[Fallback, ...]:
    """Those of one code and cost are one row, with the first one's reason and line."""
    rows: dict[tuple[str, str], Fallback] = {}
    for region in regions:
        for cost, reason in _reasons(region):
            if advice := advice_for(reason):
                line = reason.root.line or (region.log.first_read if advice.code == "value-read" else None)
                line = line or definition_of(getattr(type(region.method.module), region.method.name, None))
                row = Fallback((), advice.code, cost, str(reason), line, advice.fix.format(path=region.path))
                row = rows.setdefault((advice.code, cost), row)
                rows[advice.code, cost] = replace(row, paths=tuple(dict.fromkeys([*row.paths, region.path])))
    return tuple(rows.values())


def _reasons(region: Region) -> Iterator[tuple[str, Reason]]:
    if isinstance(state := region.state, Split | Dropped):
        yield _IN_PARTS if isinstance(state, Split) else _IN_EAGER, state.reason
        return
    if (main := reporting.main_entry(region)) and isinstance(main.state, Active | Disabled):
        yield from ((_COSTS.get(fault.code, _IN_EAGER), fault) for fault in main.state.faults)
    for what, reason in reporting.skipped_reasons(region):
        if what in _COSTS:
            yield _COSTS[what] if region.is_applied else _IN_EAGER, reason
