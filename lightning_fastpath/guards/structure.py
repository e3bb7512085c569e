"""The guard of a dynamic entry, which serves any values in a module's attributes."""

from lightning_fastpath._compat.modules import BUFFERS, HOOKS, MODULES, PARAMETERS
from lightning_fastpath.core import members
from lightning_fastpath.core.method import Method
from lightning_fastpath.guards.guard import Guard


def structure_guard(method: Method) -> Guard:
    """Guards a module's members, modes and hooks, and none of its other attributes."""
    guard, module, sharded = Guard(), method.module, bool(method.unsharded)
    stored = {(id(store.entry[0]), store.entry[1]) for store in method.stores}
    for path, member in module.named_modules():
        attributes = vars(member)
        guard.add_entry(attributes, "training", path)
        guard.add_type(member, path)
        tables = (BUFFERS, MODULES) if sharded else (PARAMETERS, BUFFERS, MODULES)
        for name in (*HOOKS, *tables):
            guard.add_length(attributes[name], f"{path}.{name}")
        for name in tables:
            for key in attributes[name]:
                if (id(attributes[name]), key) not in stored:
                    guard.add_entry(attributes[name], key, path)
    for path, parameter in () if sharded else members.named_parameters(module):
        guard.add_tensor(parameter, path)
    return guard
