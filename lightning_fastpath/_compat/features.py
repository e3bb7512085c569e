"""Whether this torch has the private names that are looked up during a step, where nothing could fall back.

A name that is looked up at import shows itself there, and one that only the compiler needs costs only the compiler.
"""

from operator import attrgetter

import torch

_NEEDED = (
    "_C._are_functorch_transforms_active",
    "_C._autograd._get_current_graph_task_keep_graph",
    "_C._autograd._top_saved_tensors_default_hooks",
    "_C._construct_storage_from_data_pointer",
    "_C._current_graph_task_id",
    "_C._data_address",
    "_C._FunctionBase.apply",
    "_C._get_function_stack_at",
    "_C._len_torch_dispatch_stack",
    "_C._len_torch_function_stack",
    "_C._only_lift_cpu_tensors",
    "_C._profiler._RecordFunctionFast",
    "_C._set_only_lift_cpu_tensors",
    "_C._storage_Use_Count",
    "_fused_adam_",
    "_fused_adamw_",
    "_lazy_clone",
    "autograd._is_checkpoint_valid",
    "autograd._profiler_enabled",
    "autograd.forward_ad._current_level",
)


def first_missing() -> str | None:
    for name in _NEEDED:
        try:
            attrgetter(name)(torch)
        except AttributeError:
            return f"torch.{name}"
    return None
