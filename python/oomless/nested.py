"""Finds and replaces the tensors inside tuples, lists, dictionaries and dataclasses, always in the same order."""

from __future__ import annotations

import copy
import dataclasses
from typing import Callable, Iterable, TypeVar, cast

import torch

Nest = TypeVar("Nest")

_HOLE = object()
_SCALARS = frozenset((bool, int, float, str, type(None)))


def _items(value: object) -> Iterable[tuple[int | str, object]]:
    if isinstance(value, (tuple, list)):
        return enumerate(value)
    if isinstance(value, dict):
        return value.items()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return ((field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value))
    return ()


def leaves_in(value: object) -> list[object]:
    is_container = isinstance(value, (tuple, list, dict)) or dataclasses.is_dataclass(value)
    return [leaf for _, item in _items(value) for leaf in leaves_in(item)] if is_container else [value]


def is_hole(value: object) -> bool:
    return value is _HOLE


def tensors_in(value: object) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    found = []
    for item in value if isinstance(value, (tuple, list)) else [item for _, item in _items(value)]:
        if isinstance(item, torch.Tensor):
            found.append(item)
        elif type(item) not in _SCALARS:
            found += tensors_in(item)
    return found


def replaced(value: Nest, matches: Callable[[object], bool], replace: Callable[..., object]) -> Nest:
    """Copies only the containers in which something changes."""
    return cast(Nest, _replaced(value, matches, replace))


def _replaced(value: object, matches: Callable[[object], bool], replace: Callable[..., object]) -> object:
    if matches(value):
        return replace(value)
    changes = {key: new for key, old in _items(value) if (new := _replaced(old, matches, replace)) is not old}
    if not changes:
        return value
    if isinstance(value, tuple):
        items = [changes.get(index, item) for index, item in enumerate(value)]
        make: Callable[..., object] = type(value)
        return make(*items) if hasattr(value, "_fields") else make(items)
    result = copy.copy(value)
    for key, item in changes.items():
        if isinstance(result, (list, dict)):
            cast("dict[object, object]", result)[key] = item
        else:
            object.__setattr__(result, str(key), item)
    return result


def hollow(value: Nest) -> Nest:
    """The structure without its tensors, which it would keep alive."""
    return replaced(value, lambda item: isinstance(item, torch.Tensor), lambda _: _HOLE)


def filled(structure: Nest, tensors: Iterable[torch.Tensor]) -> Nest:
    remaining = iter(tensors)
    return replaced(structure, is_hole, lambda _: next(remaining))
