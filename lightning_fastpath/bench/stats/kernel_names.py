"""Matches the kernels of two profiles, whose names differ with versions, types and tile sizes."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from lightning_fastpath.runs import Kernel

_MAX_NAME = 2000
# torch launches hundreds of operations through these, and only the functor among the arguments tells which.
_LAUNCHER = re.compile(r"elementwise_kernel|reduce_kernel|multi_tensor_apply|^Kernel\d?$|^(device_)?kernel$")
_FUNCTOR = re.compile(r"\w*(?:Functor|_functor|_kernel|Kernel|Ops|cutlass_|gemm_)\w*")
_PLUMBING = re.compile(r"gpu_kernel|^(?:[AB]?Unary|Binary)(?:Op\w*)?Functor$|^launch_|^PointwiseOp")


@dataclass(frozen=True)
class KernelChange:
    name: str
    before: Kernel
    after: Kernel

    @property
    def ms(self) -> float:
        return self.after.ms - self.before.ms


def short_name(name: str) -> str:
    """Without namespaces, template and call arguments, and Inductor's serial number."""
    name = name[:_MAX_NAME].replace("(anonymous namespace)::", "")
    found = re.match(r"(?:void |std::enable_if<.*?>::type )?([\w:]+)([<(].*)", name, re.DOTALL)
    base, arguments = (found[1].rpartition("::")[2], found[2]) if found else (name, "")
    if base.startswith(("triton_", "cpp_fused")):
        return re.sub(r"_\d+(_[\dcde]+)?$", "", base)
    words = re.findall(r"\w+", arguments) if _LAUNCHER.search(base) else ()
    functor = next((w for w in words if len(w) < 200 and _FUNCTOR.fullmatch(w) and not _PLUMBING.search(w)), None)
    return f"{base}[{functor}]" if functor else base


def totals(kernels: Sequence[Kernel], scale: float = 1.0) -> dict[str, Kernel]:
    groups = defaultdict(list)
    for kernel in kernels:
        groups[short_name(kernel.name)].append(kernel)
    return {name: _sum(name, group, scale) for name, group in groups.items()}


def ranked_changes(
    before: Sequence[Kernel], after: Sequence[Kernel], slower: bool, scales: tuple[float, float] = (1.0, 1.0)
) -> list[KernelChange]:
    """First comes the kernel that moved most in the direction that the step did."""
    old, new = totals(before, scales[0]), totals(after, scales[1])
    # A name that went and one that came are taken for one kernel if they are of one family.
    renamed = {_family(name) for name in old.keys() - new} & {_family(name) for name in new.keys() - old}
    rows: dict[str, tuple[list[Kernel], list[Kernel]]] = defaultdict(lambda: ([], []))
    for side, kernels in enumerate((old, new)):
        for name, kernel in kernels.items():
            is_renamed = not (name in old and name in new) and _family(name) in renamed
            rows[_family(name) if is_renamed else name][side].append(kernel)
    changes = [KernelChange(name, _sum(name, sides[0]), _sum(name, sides[1])) for name, sides in rows.items()]
    return sorted(changes, key=lambda each: each.ms, reverse=slower)


def _family(name: str) -> str:
    return re.sub(r"\d+(x\d+)+", "*", name.partition("[")[0])


def _sum(name: str, kernels: Sequence[Kernel], scale: float = 1.0) -> Kernel:
    return Kernel(name, sum(kernel.ms for kernel in kernels) * scale, sum(kernel.calls for kernel in kernels))
