"""What a program is built from: one kind of call, a sample of it, and a choice of compiler and rewrites."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from lightning_fastpath._compat.modules import buffer_table
from lightning_fastpath._compat.tensors import storage_id
from lightning_fastpath.analysis.call import CallAnalysis, CallInputs
from lightning_fastpath.analysis.outputs import Alias
from lightning_fastpath.backends import NO_COMPILER, backend_name
from lightning_fastpath.config import RegionOptions
from lightning_fastpath.core import members
from lightning_fastpath.core.calls import Call
from lightning_fastpath.core.global_state import GlobalState
from lightning_fastpath.core.method import Method
from lightning_fastpath.core.pytree import is_ordinary, plain_buffers
from lightning_fastpath.partition.blocks import Shell, find_blocks, find_shell, is_best_fullgraph


@dataclass(frozen=True)
class CallSpec:
    """One kind of call of one region."""

    method: Method
    module_path: str
    options: RegionOptions
    global_state: GlobalState
    analysis: CallAnalysis
    dynamic: bool  # it stands for calls of any shape, and with any values in the module's attributes

    @property
    def path(self) -> str:
        return Call(self.module_path, self.method.name).path

    @property
    def may_branch(self) -> bool:
        """Whether a call can take another path than the analysed one took."""
        return self.dynamic or self.analysis.effects.reads_values

    @property
    def aliases(self) -> Mapping[int, Alias]:
        """The outputs that are handed over as views. On another path they might not be views."""
        return {} if self.may_branch else self.analysis.aliases

    @property
    def differentiable_outputs(self) -> tuple[bool, ...]:
        """Those whose gradient a program may be given. That of a view goes to its source."""
        return tuple(
            flag and index not in self.aliases for index, flag in enumerate(self.analysis.differentiable_outputs)
        )

    @property
    def parameters(self) -> list[nn.Parameter]:
        return [] if self.method.unsharded else list(members.parameters(self.method.module))

    @property
    def modules(self) -> list[nn.Module]:
        """Those that ran."""
        root = self.method.module
        return [member for member in root.modules() if member is root or id(member) in self.analysis.called]

    @property
    def untraceable(self) -> list[nn.Module]:
        """The modules whose own code a compiler has to step over."""
        found = self.analysis.profile.untraceable
        return [*self.method.rnns, *(each for each in self.modules if id(each) in found)]

    @property
    def wants_compiler(self) -> bool:
        return backend_name(self.options.backend) != NO_COMPILER and self.method.module not in self.untraceable

    def without_compiler(self) -> "CallSpec":
        return replace(self, options=replace(self.options, backend=NO_COMPILER, backend_options={}))

    @property
    def prefers_fullgraph(self) -> bool:
        """Whether to try it first as one graph of compiled code."""
        if not self.dynamic or self.method.unsharded or not self.method.is_unpatched:
            return False
        if self.untraceable or self.analysis.effects.host.draws_random:  # as layer drop does
            return False
        return not self.blocks or is_best_fullgraph(self.modules, self.analysis.called)

    @cached_property
    def blocks(self) -> list[nn.Module]:
        """The modules to compile one by one."""
        return find_blocks(self.method.module, self.analysis.called, self.analysis.profile)

    @property
    def shell(self) -> Shell | None:
        return find_shell(self.method.module, self.blocks, self.analysis.called, self.analysis.profile)

    @property
    def overwritten_buffers(self) -> list[tuple[dict[str, Any], str]]:
        """Where they are. Compiled code may keep one for its backward pass, although eager's keeps a copy."""
        effects = self.analysis.effects
        storages = effects.written.keys() - effects.statistics if self.global_state.grad_enabled else ()
        return [
            (table, name)
            for table in map(buffer_table, self.modules if storages else ())
            for name, each in table.items()
            if each is not None and is_ordinary(each) and each.is_floating_point() and storage_id(each) in storages
        ]

    @cached_property
    def state(self) -> list[Tensor]:
        """The tensors that a call may update, each once."""
        buffers = plain_buffers(self.method.module) if self.may_branch else ()
        tensors = (*self.analysis.state, *(each.data for each in buffers))
        return list({(storage_id(t), t.storage_offset(), t.shape, t.stride(), t.dtype): t for t in tensors}.values())


@dataclass(frozen=True)
class Sample:
    """A real call that may be repeated."""

    inputs: CallInputs
    used_outputs: tuple[bool, ...]  # those that get a gradient


@dataclass(frozen=True)
class CompileConfig:
    compiler: bool = False
    cuda_graph: bool = False  # it will be captured
    without: frozenset[str] = frozenset()  # rewrites
    fullgraph: bool = False  # compiled as one graph, even if it has blocks
    shell: bool = True  # the code around its blocks is compiled too, where that is worth it


FULLGRAPH = CompileConfig(compiler=True, fullgraph=True)
