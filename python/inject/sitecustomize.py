"""Python imports this at start-up, as oomless puts its folder first on PYTHONPATH."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys
from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))


def _load(spec: Any) -> None:
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


def _start() -> None:
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _HERE]
    # By path, so that this version serves even where another oomless is installed.
    _load(importlib.machinery.PathFinder.find_spec("oomless", [os.path.dirname(_HERE)]))
    importlib.import_module("oomless.startup").start()
    own = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if own is not None:
        _load(own)


_start()
