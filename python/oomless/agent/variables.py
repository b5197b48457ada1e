"""Looks through the variables of the running script without changing what they keep alive."""

from __future__ import annotations

import collections
import inspect
import itertools
import os
import sys
from typing import Any, Iterator

import torch

_OWN_FOLDERS = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, os.path.dirname(__file__)))
_SEQUENCES = (list, tuple, collections.deque)
_OPAQUE = (type, type(sys), type(lambda: None), torch.optim.Optimizer)
_MODULE_TABLES = frozenset(vars(torch.nn.Module()))


def _variables_of(frame: Any) -> dict[str, Any]:
    values = frame.f_locals
    found = dict(values)
    # Before Python 3.13 a function's f_locals is a copy that the frame keeps, and it would keep tensors alive.
    # It stays if the script holds it too, through locals().
    if frame.f_code.co_flags & inspect.CO_OPTIMIZED and type(values) is dict and sys.getrefcount(values) <= 3:
        code = frame.f_code
        for name in code.co_varnames + code.co_cellvars + code.co_freevars:
            values.pop(name, None)
    return found


def script_variables() -> list[tuple[str, Any]]:
    """The variables of every caller outside torch, the script's own before its libraries'."""
    own: list[tuple[str, Any]] = []
    libraries: list[tuple[str, Any]] = []
    namespaces = {}
    frame: Any = sys._getframe(1)
    while frame is not None:
        file = frame.f_code.co_filename
        if "-packages" in file or file.startswith("<frozen"):
            if not file.startswith(_OWN_FOLDERS):
                libraries += _variables_of(frame).items()
        elif not file.startswith(_OWN_FOLDERS):
            own += _variables_of(frame).items()
            namespaces[id(frame.f_globals)] = frame.f_globals
        frame = frame.f_back
    for namespace in namespaces.values():
        own += list(namespace.items())
    return [(name, value) for name, value in own + libraries if not str(name).startswith("__")]


def _parts(name: str, value: Any, width: int) -> list[tuple[str, Any]]:
    """Reads storage directly: a property, __getattr__ or __iter__ of the user's could do anything."""
    kind = type(value)
    for base in _SEQUENCES:
        if issubclass(kind, base):
            items = base.__iter__(value) if base is tuple else base.__reversed__(value)  # type: ignore[attr-defined]
            return [(name, item) for item in itertools.islice(items, width)]
    if issubclass(kind, dict):
        return [(name, item) for item in itertools.islice(reversed(dict.values(value)), width)]
    if issubclass(kind, _OPAQUE) or not kind.__dictoffset__:
        return []
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return []
    skipped = _MODULE_TABLES if issubclass(kind, torch.nn.Module) else ()
    return [(f"{name}.{key}", item) for key, item in list(attributes.items())[:256] if key not in skipped]


def tensors_in_variables(width: int, depth: int, budget: int) -> Iterator[tuple[str, Any]]:
    """Tensors by the name that reaches them, nearest first. Of each container it takes the newest `width` items."""
    level = script_variables()
    seen = set()
    for remaining in range(depth, -1, -1):
        deeper: list[tuple[str, Any]] = []
        for name, value in level:
            if issubclass(type(value), torch.Tensor):
                yield name, value
            elif remaining and len(deeper) < budget and id(value) not in seen:
                seen.add(id(value))
                deeper += _parts(name, value, width)
        level = deeper
