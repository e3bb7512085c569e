"""Reads state that no dict holds, in a form that can be compared."""

import pickle
import random
import sys
from contextlib import suppress
from typing import Any


def buffer_size(value: Any) -> int | None:
    with suppress(TypeError, ValueError), memoryview(value) as view:
        return view.nbytes
    return None


def buffer_bytes(value: Any) -> bytes:
    with memoryview(value) as view:  # one that is kept would stop the buffer from growing
        return view.tobytes()


def global_random_state() -> bytes:
    numpy = sys.modules.get("numpy")
    return pickle.dumps((random.getstate(), numpy and numpy.random.get_state(legacy=False)))


def contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None
