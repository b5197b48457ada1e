"""Starts all that stands between a dry run and stored weights: downloads, loading, saving and uploads."""

from __future__ import annotations

import importlib
import os
from typing import Any

from oomless.agent import downloads, trackers
from oomless.imports import when_imported

# The library's module, then ours and its function. Ours import torch, so each is loaded only when needed.
_WITHOUT_WEIGHTS = (
    ("safetensors.torch", "safetensors_files", "replace_saving"),
    ("diffusers.models.modeling_utils", "weightless", "support_diffusers"),
    ("transformers.modeling_utils", "weightless", "support_transformers"),
)


def _ours(name: str) -> Any:
    return importlib.import_module(f"{__package__}.{name}")


def start() -> None:
    real_weights = os.environ.get("OOMLESS_COMPUTE_ALL") == "1"
    downloads.start(real_weights)
    trackers.start()
    when_imported("torch", lambda _: _ours("torch_files").replace(real_weights))
    if real_weights:
        return
    when_imported("safetensors", _replace_safe_open)
    for library, ours, function in _WITHOUT_WEIGHTS:
        when_imported(library, lambda module, ours=ours, function=function: getattr(_ours(ours), function)(module))  # type: ignore[misc]


def _replace_safe_open(package: Any) -> None:
    original = package.safe_open

    class safe_open:  # a class, since libraries name it in annotations
        def __new__(cls, filename: Any, framework: str, device: Any = "cpu", **options: Any) -> Any:
            is_torch = framework in ("pt", "torch", "pytorch")
            opened = _ours("safetensors_files").try_open(filename, device) if is_torch else None
            return opened or original(filename, framework=framework, device=device, **options)

    package.safe_open = safe_open
