"""Takes the tensors out of a call's arguments or result, and puts others in their place.

Unlike torch's pytree it opens plain objects too, such as a dataclass or a distribution, and a tensor's attributes.
"""

import enum
import types
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_fastpath._compat.tensors import OWN_MARKS

Structure = tuple[Any, ...]  # hashable: (kind, ...)

_VARYING = (int, float, complex, str, bytes, torch.Size)
_CONSTANTS = (*_VARYING, type(None), range, torch.dtype, torch.device, torch.memory_format, enum.Enum, type)
_EXACT = frozenset([bool, int, str, bytes, type(None), torch.Size, torch.dtype])  # for which `==` says all
_FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType)
_HEAP_TYPE = 1 << 9
_MAX_DEPTH = 12


class OpaqueValue(Exception):
    """A value that may hide tensors or state."""


class _Unread(Tensor):
    """Stands in for an old tensor that the analysed call replaced without a look at it."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise RuntimeError("it reads a stored tensor that it only replaced when it was analysed")


class _ByIdentity:
    """A constant for which no equal one can stand: it defines ``==``, or is a number or string with attributes."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other.value is self.value


class _Key(NamedTuple):
    """A dict's key that is no string. A new dict gets the very same one, since it may be hashed by its identity."""

    value: Any
    structure: Structure


_UNREAD = torch.empty(0).as_subclass(_Unread)


def flatten(value: Any, resolve: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> tuple[list[Tensor], Structure]:
    """The distinct tensors in ``value``, each passed through ``resolve``, and how to build it again."""
    found: dict[int, tuple[int, Tensor]] = {}
    structure = _describe(value, found, resolve, ())
    return [tensor for _, tensor in found.values()], structure


def objects_in(value: Any) -> Iterator[Any]:
    """The lists, dicts and other objects of which ``unflatten`` would make new ones. ``value`` can be flattened."""
    if isinstance(value, (Tensor, weakref.ref, *_CONSTANTS, *_FUNCTIONS)):
        return
    if not isinstance(value, tuple):
        yield value
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    for each in (*items, *_fields(value).values()):
        yield from objects_in(each)


def with_objects_replaced(value: Any, replacements: Mapping[int, Any]) -> Any:
    """A copy with the same tensors, and with a replacement for each object that has one by its id."""
    found = {key: (index, each) for index, (key, each) in enumerate(replacements.items())}
    structure = _describe(value, found, lambda tensor: found.setdefault(id(tensor), (len(found), tensor))[1], ())
    return unflatten([each for _, each in found.values()], structure)


def without_tensors(value: Any) -> Any:
    """A copy in which any use of a tensor raises. Flattened, it has none."""
    if type(value) is tuple and list(map(type, value)) == [Tensor]:  # by far the commonest
        return (_UNREAD,)
    return unflatten((), flatten(value, lambda _: _UNREAD)[1])


def _describe(
    item: Any, found: dict[int, tuple[int, Tensor]], resolve: Callable[[Tensor], Tensor], around: tuple[Any, ...]
) -> Structure:
    """``around`` has an entry for each level above the item: the object, or None for a sequence or tensor."""
    if isinstance(item, Tensor):
        if (item := resolve(item)) is _UNREAD:
            return ("unread",)
        if id(item) in found:
            return "tensor", found[id(item)][0], ()
        if not is_ordinary(item):
            raise OpaqueValue(f"a sparse, nested or subclassed tensor ({type(item).__name__})")
        index, _ = found[id(item)] = len(found), item
        if not vars(item):
            return "tensor", index, ()
        described = [(key, _describe(value, found, resolve, (*around, None))) for key, value in _attributes(item)]
        return "tensor", index, tuple(described)
    cls: type = type(item)
    if type(cls).__hash__ is None:
        raise OpaqueValue(f"a {cls.__name__}, whose class has no hash")
    if cls in _EXACT:
        return "constant", cls, item
    if isinstance(item, _CONSTANTS + _FUNCTIONS):
        return _describe_constant(item)
    if id(item) in found:  # it is to be replaced as a tensor is
        return "tensor", found[id(item)][0], ()
    if cls is weakref.ref:  # such as that from a graph batch's storage back to the batch
        for level, each in enumerate(around):
            if each is not None and each is item():
                return "reference", level
    elif len(around) < _MAX_DEPTH:
        if cls is list or (isinstance(item, tuple) and not getattr(item, "__dict__", None)):
            around = (*around, None)
            return "sequence", cls, tuple([_describe(entry, found, resolve, around) for entry in item])
        if _is_plain_class(cls):
            items, around = item.items() if isinstance(item, dict) else (), (*around, item)
            parts = [(k if type(k) is str else _describe_key(k, around), v) for k, v in items], _fields(item).items()
            pairs = [tuple([(k, _describe(v, found, resolve, around)) for k, v in part]) for part in parts]
            return "object", cls, *pairs
    raise OpaqueValue(f"a {cls.__name__}")


def _describe_constant(item: Any) -> Structure:
    """Equal structures must mean the same behaviour, and equal values need not: 0.0 and -0.0 are equal."""
    cls: Any = type(item)
    has_own_equality = cls.__hash__ is None or isinstance(cls.__eq__, types.FunctionType)
    if has_own_equality or (isinstance(item, _VARYING) and cls not in _VARYING and _fields(item)):
        return "identity", _ByIdentity(item)
    return "constant", cls, item, repr(item) if isinstance(item, float | complex | range) else ""


def _describe_key(key: Any, around: tuple[Any, ...]) -> _Key:
    try:
        return _Key(key, _describe(key, {}, lambda tensor: tensor, around))
    except OpaqueValue:
        return _Key(key, ("constant", object, key))


def _fields(item: Any) -> dict[str, Any]:
    fields = dict(getattr(item, "__dict__", ()))
    cls: type = type(item)
    for name, slot in _slots(cls).items():
        with suppress(AttributeError):  # it is empty
            fields[name] = slot.__get__(item)
    return fields


@cache
def _slots(cls: type) -> dict[str, Any]:
    members = (pair for base in cls.__mro__ if "__slots__" in vars(base) for pair in vars(base).items())
    return {name: each for name, each in members if isinstance(each, types.MemberDescriptorType)}


def _attributes(tensor: Tensor) -> list[tuple[str, Any]]:
    return [(key, value) for key, value in vars(tensor).items() if not key.startswith(OWN_MARKS)]


def plain_buffers(module: nn.Module) -> list[Tensor]:
    """The buffers that can be copied, compared and put back."""
    return [buffer for buffer in module.buffers() if is_ordinary(buffer) and buffer.is_contiguous()]


def is_ordinary(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested


def unflatten(tensors: Sequence[Tensor], structure: Structure, around: tuple[Any, ...] = ()) -> Any:
    kind = structure[0]
    if kind == "tensor":
        tensor = tensors[structure[1]]
        for key, entry in structure[2]:
            vars(tensor).setdefault(key, unflatten(tensors, entry, (*around, None)))
        return tensor
    if kind == "constant":
        return structure[2]
    if kind == "identity":
        return structure[1].value
    if kind == "unread":
        return _UNREAD
    if kind == "reference":
        return weakref.ref(around[structure[1]])
    cls = structure[1]
    if kind == "sequence":
        items = [unflatten(tensors, entry, (*around, None)) for entry in structure[2]]
        return cls._make(items) if hasattr(cls, "_make") else cls(items)
    built = cls.__new__(cls)
    around, base = (*around, built), OrderedDict if isinstance(built, OrderedDict) else dict
    for key, entry in structure[2]:
        base.__setitem__(built, key.value if type(key) is _Key else key, unflatten(tensors, entry, around))
    for key, entry in structure[3]:
        if slot := _slots(cls).get(key):
            slot.__set__(built, unflatten(tensors, entry, around))
        else:
            vars(built)[key] = unflatten(tensors, entry, around)
    return built


def labels_of(tensor: Tensor) -> dict[str, Structure]:
    """Its attributes that hold no tensor, such as the type that a library has checked it against."""
    attributes = ((key, flatten(value)) for key, value in _attributes(tensor))
    return {key: structure for key, (tensors, structure) in attributes if not tensors}


def outline(structure: Structure) -> Structure:
    """The structure without the numbers and strings that may change from call to call."""
    kind = structure[0]
    if kind == "constant" and structure[1] in _VARYING:
        return structure[:2]
    if kind == "tensor" and structure[2]:
        return (*structure[:2], tuple((key, outline(entry)) for key, entry in structure[2]))
    if kind == "sequence":
        return (*structure[:2], tuple(map(outline, structure[2])))
    if kind == "object":
        return (*structure[:2], *(tuple((key, outline(entry)) for key, entry in pairs) for pairs in structure[2:]))
    return structure


def listed_text(structure: Structure) -> list[str]:
    """The strings inside lists and tuples, where a batch keeps its captions."""
    if structure[0] == "object":
        return [text for _, entry in (*structure[2], *structure[3]) for text in listed_text(entry)]
    entries = structure[2] if structure[0] == "sequence" else ()
    return [text for each in entries for text in ([each[2]] if each[:2] == ("constant", str) else listed_text(each))]


def constants(structure: Structure) -> Iterator[Any]:
    if structure[0] == "constant":
        yield structure[2]
    elif structure[0] == "identity":
        yield structure[1].value
    elif structure[0] == "tensor":
        for _, entry in structure[2]:
            yield from constants(entry)
    elif structure[0] == "sequence":
        for entry in structure[2]:
            yield from constants(entry)
    elif structure[0] == "object":
        yield structure[1]
        for key, entry in (*structure[2], *structure[3]):
            yield from constants(key.structure) if type(key) is _Key else ()
            yield from constants(entry)


@cache
def _is_plain_class(cls: type) -> bool:
    """Whether an instance is wholly described by its items, its ``__dict__`` and its slots."""
    if cls in (dict, OrderedDict, types.SimpleNamespace):
        return True
    has_fields = cls.__dictoffset__ or hasattr(cls, "__slots__")
    if issubclass(cls, nn.Module) or not has_fields or hasattr(cls, "__del__"):
        return False
    return all(
        base in (object, dict, OrderedDict) or (base.__flags__ & _HEAP_TYPE and not is_native(base))
        for base in cls.__mro__
    )


def is_native(cls: type) -> bool:
    """Whether it is written in C, and may keep state there."""
    return isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)
