"""Inductor's hook for a pass over the graphs that it lowers. Importing this imports Inductor."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass

from torch import fx
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files

OPTION = "post_grad_custom_post_pass"


@dataclass(frozen=True)
class LatePass(CustomGraphPass):
    """It can be pickled, and the cache's keys cover its function's file."""

    function: Callable[[fx.Graph], None]

    def __call__(self, graph: fx.Graph) -> None:
        self.function(graph)

    def uuid(self) -> bytes:
        return get_hash_for_files((inspect.getfile(self.function),))
