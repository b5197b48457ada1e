"""Finds and replaces the tensors inside tuples, lists, dictionaries and dataclasses, always in the same order."""

from __future__ import annotations

import copy
import dataclasses
from typing import Any, Callable, Iterable

import torch

_HOLE = object()


def _items(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, (tuple, list)):
        return enumerate(value)
    if isinstance(value, dict):
        return value.items()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return ((field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value))
    return ()


def tensors_in(value: Any) -> list[Any]:
    if isinstance(value, torch.Tensor):
        return [value]
    return [tensor for _, item in _items(value) for tensor in tensors_in(item)]


def replaced(value: Any, matches: Callable[[Any], bool], replace: Callable[[Any], Any]) -> Any:
    """Copies only the containers in which something changes."""
    if matches(value):
        return replace(value)
    changes = {key: new for key, old in _items(value) if (new := replaced(old, matches, replace)) is not old}
    if not changes:
        return value
    if isinstance(value, tuple):
        items = [changes.get(index, item) for index, item in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    result = copy.copy(value)
    for key, item in changes.items():
        if isinstance(result, (list, dict)):
            result[key] = item
        else:
            object.__setattr__(result, key, item)
    return result


def hollow(value: Any) -> Any:
    """The structure without its tensors, which it would keep alive."""
    return replaced(value, lambda item: isinstance(item, torch.Tensor), lambda _: _HOLE)


def filled(structure: Any, tensors: Iterable[Any]) -> Any:
    remaining = iter(tensors)
    return replaced(structure, lambda item: item is _HOLE, lambda _: next(remaining))
