"""Runs code just after a module has been imported, without importing it."""

from __future__ import annotations

import importlib.util
import sys
import threading
from types import ModuleType
from typing import Any, Callable

_waiting: dict[str, list[Callable[[Any], None]]] = {}


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        name = module.__spec__.name
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for action in _waiting.pop(name, ()):
            action(sys.modules.get(name, module))


class _Finder(threading.local):
    searching = False

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> Any:
        if name not in _waiting or self.searching:
            return None
        self.searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader)
        return spec


_finder = _Finder()


def when_imported(name: str, action: Callable[[Any], None]) -> None:
    """Calls `action(module)` now if it is already imported."""
    if name in sys.modules:
        action(sys.modules[name])
        return
    _waiting.setdefault(name, []).append(action)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
