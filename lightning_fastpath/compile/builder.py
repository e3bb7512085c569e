"""Builds programs for the regions of one run, sharing compiled code between them."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial

import torch

from lightning_fastpath import rewrites
from lightning_fastpath._compat.tensors import storage_id
from lightning_fastpath.analysis.random_maps import dropout_orders
from lightning_fastpath.backends import GraphCompiler, create_compiler
from lightning_fastpath.compile.blocks import BlockCompiler
from lightning_fastpath.compile.program import Blocks, Program
from lightning_fastpath.compile.spec import CallSpec, CompileConfig
from lightning_fastpath.compile.subgraphs import CompiledSubgraph, Subgraph, compile_subgraph, unless_on_host
from lightning_fastpath.core.log import log_swallowed
from lightning_fastpath.core.method import Method
from lightning_fastpath.core.reasons import Code, Reason
from lightning_fastpath.rewrites.protocol import Declined, Edit, GraphPass, Rewrite, Site


@dataclass(frozen=True)
class Build:
    program: Program
    rewrites: frozenset[str]  # those that it has
    layout_rewrites: frozenset[str]  # those of them that change a memory layout
    demanded: frozenset[str]  # those of them with an option that the user has set
    declined: Mapping[str, Reason]


class ProgramBuilder:
    """Building compiles nothing. A program's first run does."""

    def __init__(self, device: torch.device, chosen: Sequence[Rewrite] | None = None) -> None:
        self.device = device
        self._rewrites = [create() for create in rewrites.REWRITES] if chosen is None else chosen
        self._compilers: dict[tuple[object, ...], BlockCompiler | None] = {}
        self._around_compile: Callable[[], AbstractContextManager[None]] = nullcontext

    def with_new_compilers(self, around_compile: Callable[[], AbstractContextManager[None]]) -> "ProgramBuilder":
        """It shares the rewrites, and what they keep, but traces each block anew."""
        other = copy.copy(self)
        other._compilers, other._around_compile = {}, around_compile
        return other

    def build(self, spec: CallSpec, config: CompileConfig) -> Build:
        edits, declined = self._edits(spec, config)
        compiler = self._compiler(spec, edits, config.fullgraph) if config.compiler else None
        demanded = (each.name for each in self._rewrites if any(map(spec.options.sets, each.options)))
        return Build(
            self._program(spec, config, edits, compiler),
            frozenset(edits),
            frozenset(name for name, edit in edits.items() if edit.layouts),
            frozenset(demanded).intersection(edits),
            {what: Code.REWRITE_DECLINED(why) for what, why in declined.items()},
        )

    def build_with(
        self, compile_one: Callable[[Subgraph], CompiledSubgraph], spec: CallSpec, config: CompileConfig
    ) -> Program:
        """With a function in place of the graph passes and the backend. It shares no compiled code."""
        compiler = BlockCompiler(compile_one, spec.dynamic, spec.may_branch, config.fullgraph)
        return self._program(spec, config, self._edits(spec, config)[0], compiler)

    def _edits(self, spec: CallSpec, config: CompileConfig) -> tuple[dict[str, Edit], dict[str, str]]:
        analysis, autocast = spec.analysis, spec.global_state.autocast
        uses = [(parameter, analysis.effects.uses[storage_id(parameter)]) for parameter in analysis.parameters]
        site = Site(
            spec.options,
            spec.global_state,
            spec.modules,
            [(parameter, len(each)) for parameter, each in uses if set(each) == {autocast} != {None}],
            bool(analysis.effects.random_maps),
            _has_one_path(spec, config),
            config.cuda_graph,
            planned_attention=analysis.effects.cudnn_attention_calls * spec.dynamic,
            draws_in_attention=analysis.effects.draws_in_attention,
            dropout_orders=dropout_orders(analysis.effects.random_maps) if _has_one_path(spec, config) else {},
            has_grouped_matmuls=bool(analysis.profile.untraceable),
        )
        edits: dict[str, Edit] = {}
        declined: dict[str, str] = {}
        for rewrite in self._rewrites:
            answer = None if rewrite.name in config.without else _prepared(rewrite, site)
            if isinstance(answer, Declined):
                declined[rewrite.name] = answer.reason
            elif answer is not None:
                edits[rewrite.name] = answer
                declined.update(answer.declined)
                layouts = {**site.module_layouts, **answer.layouts}
                site = replace(site, earlier=frozenset(edits), module_layouts=layouts)
        return edits, declined

    def _program(
        self, spec: CallSpec, config: CompileConfig, edits: Mapping[str, Edit], compiler: BlockCompiler | None
    ) -> Program:
        parameters = spec.analysis.parameters if _has_one_path(spec, config) else spec.parameters
        blocks = _blocks(spec, compiler, config) if compiler else None
        return Program(spec, self.device, parameters, edits, blocks)

    def _compiler(self, spec: CallSpec, edits: Mapping[str, Edit], fullgraph: bool) -> BlockCompiler | None:
        backend, options = spec.options.backend, spec.options.backend_options
        passes = tuple(edit.graph_pass for edit in edits.values() if edit.graph_pass)
        settings = (spec.dynamic, spec.may_branch, fullgraph)
        draws_on_host = spec.analysis.effects.host.draws_random
        key = (backend if isinstance(backend, str) else id(backend), repr(options), passes, draws_on_host, *settings)
        if key not in self._compilers:
            compiler = create_compiler(backend, options)
            compile_one = partial(_compiled, self._around_compile, compiler, passes) if compiler else None
            if compile_one and draws_on_host:
                compile_one = partial(unless_on_host, compile_one)
            self._compilers[key] = BlockCompiler(compile_one, *settings) if compile_one else None
        return self._compilers[key]


def eager_program(spec: CallSpec, device: torch.device) -> Program:
    """The user's own code, on aliases of the parameters."""
    return Program(spec, device, spec.parameters, {})


def _compiled(
    around: Callable[[], AbstractContextManager[None]],
    compiler: GraphCompiler,
    passes: Sequence[GraphPass],
    subgraph: Subgraph,
) -> CompiledSubgraph:
    with around():
        return compile_subgraph(subgraph, compiler, passes)


def _prepared(rewrite: Rewrite, site: Site) -> Edit | Declined | None:
    """If it raises, as when there is no memory for its casts, so does the program, which then falls back."""
    try:
        return rewrite.prepare(site)
    except Exception as error:
        log_swallowed(f"{rewrite.name} cannot be prepared", error)
        return Edit(before_call=partial(_raise, error))


def _raise(error: Exception) -> None:
    raise error


def _has_one_path(spec: CallSpec, config: CompileConfig) -> bool:
    return config.cuda_graph or not spec.may_branch


def _blocks(spec: CallSpec, compiler: BlockCompiler, config: CompileConfig) -> Blocks:
    method, called = spec.method, spec.analysis.called
    repeated = [] if compiler.fullgraph else spec.blocks
    # Layer drop leaves some out of each call. In eager they would have other strides, and cuDNN would plan for both.
    kinds = set() if _has_one_path(spec, config) else {type(block) for block in repeated if id(block) in called}
    blocks = [Method(block, "forward") for block in repeated if id(block) in called or type(block) in kinds]
    traced, holders, stepped_over = blocks or [method], [], spec.untraceable
    if blocks and config.shell and (shell := spec.shell):
        traced = [*blocks, method if shell.module is method.module else Method(shell.module, "forward")]
        holders = shell.holders
    traced = [each for each in traced if each.module not in stepped_over]
    return Blocks(compiler, traced, [Method(each, "forward") for each in (*holders, *stepped_over)])
