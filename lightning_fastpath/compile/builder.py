"""Builds programs for the regions of one run, sharing compiled code between them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor, nn

from lightning_fastpath._compat.apex import require_apex
from lightning_fastpath._compat.tensors import storage_id
from lightning_fastpath.analysis.call import CallAnalysis
from lightning_fastpath.backends import create_compiler
from lightning_fastpath.compile.blocks import BlockCompiler, has_own_method
from lightning_fastpath.compile.program import Method, Program
from lightning_fastpath.config import Options, RegionOptions
from lightning_fastpath.core import members
from lightning_fastpath.core.allocation import make_workspaces
from lightning_fastpath.core.calls import Call
from lightning_fastpath.core.global_state import GlobalState
from lightning_fastpath.core.pytree import plain_buffers
from lightning_fastpath.cudagraphs import graphs
from lightning_fastpath.errors import ConfigError
from lightning_fastpath.partition.blocks import find_blocks, find_shell, is_best_fullgraph
from lightning_fastpath.rewrites import REWRITES
from lightning_fastpath.rewrites.protocol import Declined, Edit, Site


@dataclass(frozen=True)
class CallSpec:
    """One kind of call of one region."""

    method: Method
    label: str
    options: RegionOptions
    global_state: GlobalState
    analysis: CallAnalysis
    dynamic: bool  # it stands for calls of any size, and with any values in the module's attributes

    @property
    def path(self) -> str:
        return Call(self.label, self.method.name).path

    @property
    def may_branch(self) -> bool:
        """Whether a call can take another path than the watched one took."""
        return self.dynamic or self.analysis.effects.reads_values

    @property
    def parameters(self) -> list[nn.Parameter]:
        return [] if self.method.unsharded else list(members.parameters(self.method.module))

    @property
    def modules(self) -> list[nn.Module]:
        """Those that ran."""
        root = self.method.module
        return [member for member in root.modules() if member is root or id(member) in self.analysis.called]

    @property
    def prefers_fullgraph(self) -> bool:
        """Whether to try it first as one piece of compiled code."""
        module, called = self.method.module, self.analysis.called
        if not self.dynamic or self.method.unsharded or not has_own_method(module, self.method.name):
            return False
        return not find_blocks(module, called) or is_best_fullgraph(self.modules, called)

    @cached_property
    def state(self) -> list[Tensor]:
        """The tensors that a call may update, each once."""
        buffers = plain_buffers(self.method.module) if self.may_branch else ()
        tensors = (*self.analysis.state, *(each.data for each in buffers))
        return list({(storage_id(t), t.storage_offset(), t.shape, t.stride(), t.dtype): t for t in tensors}.values())


@dataclass(frozen=True)
class CompileConfig:
    compiler: bool = False
    graph: bool = False
    without: frozenset[str] = frozenset()  # rewrites
    fullgraph: bool = False  # compiled in one piece, even if it has blocks


FULLGRAPH = CompileConfig(compiler=True, fullgraph=True)


@dataclass(frozen=True)
class Build:
    program: Program
    rewrites: frozenset[str]
    declined: Mapping[str, str]


def check_options(options: Options, device_type: str | None) -> None:
    """Raise if the options ask for what cannot exist, on that kind of device if it is known."""
    if options.optimizer == "apex":
        require_apex("optimizer", device_type)
    for each in options.region_options:
        create_compiler(each.backend, each.backend_options)
        if device_type and each.cuda_graphs is True and (reason := graphs.why_no_graphs(device_type)):
            raise ConfigError(f'`cuda_graphs=True` cannot be honoured: {reason}. Use `cuda_graphs="auto"`.')
        for rewrite in REWRITES:
            rewrite().check(each, device_type)


class ProgramBuilder:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        if device.type == "cuda":
            make_workspaces(device)
        self.memory = graphs.GraphMemory(device)
        self.preparations = 0  # it grows with each call that is watched, learnt from or tried out
        self._rewrites = [create() for create in REWRITES]
        self._compilers: dict[tuple[object, ...], BlockCompiler | None] = {}

    def eager(self, subject: CallSpec, *edits: Edit) -> Program:
        orders = subject.analysis.output_orders
        return Program(subject.method, subject.global_state, self.device, subject.parameters, orders, edits)

    def build(self, subject: CallSpec, config: CompileConfig) -> Build:
        analysis, method = subject.analysis, subject.method
        one_path = config.graph or not subject.may_branch
        uses = [(parameter, analysis.effects.uses[storage_id(parameter)]) for parameter in analysis.parameters]
        site = Site(
            subject.options,
            subject.global_state,
            subject.modules,
            [
                (parameter, len(each))
                for parameter, each in uses
                if set(each) == {subject.global_state.autocast} != {None}
            ],
            analysis.effects.draws_random_maps,
            one_path,
            config.graph,
        )
        edits: dict[str, Edit] = {}
        declined: dict[str, str] = {}
        for rewrite in self._rewrites:
            if rewrite.name not in config.without:
                answer = rewrite.prepare(replace(site, earlier=frozenset(edits)))
                if isinstance(answer, Declined):
                    declined[rewrite.name] = answer.reason
                elif answer is not None:
                    edits[rewrite.name] = answer
                    declined.update(answer.declined)
        repeated = [] if config.fullgraph else find_blocks(method.module, analysis.called)
        blocks = [Method(block, "forward") for block in repeated if id(block) in analysis.called]
        holders = [Method(each, "forward") for each in find_shell(method.module, repeated, analysis.called)]
        program = Program(
            method,
            subject.global_state,
            self.device,
            analysis.parameters if one_path else subject.parameters,
            analysis.output_orders,
            list(edits.values()),
            self._compiler(subject, edits, config.fullgraph) if config.compiler else None,
            [*blocks, method] if holders or not blocks else blocks,
            holders,
        )
        return Build(program, frozenset(edits), declined)

    def _compiler(self, subject: CallSpec, edits: Mapping[str, Edit], fullgraph: bool) -> BlockCompiler | None:
        backend, options = subject.options.backend, subject.options.backend_options
        passes = tuple(edit.graph_pass for edit in edits.values() if edit.graph_pass)
        settings = (passes, subject.dynamic, subject.may_branch, fullgraph)
        key = (backend if isinstance(backend, str) else id(backend), repr(options), *settings)
        if key not in self._compilers:
            compiler = create_compiler(backend, options)
            self._compilers[key] = BlockCompiler(compiler, *settings) if compiler else None
        return self._compilers[key]
