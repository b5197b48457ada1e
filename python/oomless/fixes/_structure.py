"""Copies the containers and plain objects around tensors, as arguments and results have them."""

from __future__ import annotations

import copy
import enum
import types
from typing import Any, Callable

import torch

_DEEPEST = 8
_SHARED = (types.ModuleType, enum.Enum, str, int, float, type(None))


def rebuilt(value: Any, kinds: Any, replace: Callable[[Any], Any]) -> Any:
    """A copy of `value` in which `replace` has been applied once to each distinct instance of `kinds`."""
    return _Copier(kinds, replace).copy(value, _DEEPEST)


def tensors_in(value: Any) -> list[Any]:
    found: list[Any] = []
    rebuilt(value, torch.Tensor, found.append)
    return found


class _Copier:
    def __init__(self, kinds: Any, replace: Callable[[Any], Any]) -> None:
        self._kinds, self._replace = kinds, replace
        self._copies: dict[int, Any] = {}

    def copy(self, value: Any, depth: int) -> Any:
        if id(value) not in self._copies:
            self._copies[id(value)] = value  # what a cycle leads back to
            self._copies[id(value)] = self._new(value, depth - 1)
        return self._copies[id(value)]

    def _new(self, value: Any, depth: int) -> Any:
        if isinstance(value, self._kinds):
            return self._replace(value)
        if depth < 0 or isinstance(value, _SHARED) or callable(value):
            return value
        kind: Any = type(value)
        if isinstance(value, (list, tuple)):
            items = [self.copy(item, depth) for item in value]
            if isinstance(value, tuple) and all(new is old for new, old in zip(items, value)):
                return value
            return kind(*items) if hasattr(kind, "_fields") else kind(items)
        if isinstance(value, dict):
            result = {} if kind is dict else copy.copy(value)
            for key, item in value.items():
                result[key] = self.copy(item, depth)
            return result
        return self._new_object(value, depth)

    def _new_object(self, value: Any, depth: int) -> Any:
        """Such as a cache of keys and values, which the call will add to."""
        kind: Any = type(value)
        is_plain = kind.__new__ is object.__new__ or kind is types.SimpleNamespace
        if (
            not is_plain
            or not hasattr(value, "__dict__")
            or hasattr(kind, "__del__")
            or hasattr(kind, "__slots__")
            and kind.__slots__
        ):
            return value
        result = kind.__new__(kind)
        vars(result).update({key: self.copy(item, depth) for key, item in vars(value).items()})
        return result
