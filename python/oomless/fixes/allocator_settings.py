"""Adds the option `settings` to PYTORCH_CUDA_ALLOC_CONF."""

from __future__ import annotations

import os
import re
from typing import Any

from oomless import imports
from oomless.fixes import Fix

_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


def _add_to_environment(settings: str) -> str:
    variable = next((name for name in _VARIABLES if os.environ.get(name)), _VARIABLES[0])
    kept = os.environ.get(variable, "")
    for key in re.findall(r"(\w+):", re.sub(r"\[.*?]", "", settings)):
        kept = re.sub(rf"\b{key}:(\[.*?]|[^,]*),?", "", kept)
    os.environ[variable] = ",".join(part for part in (kept.strip(", "), settings) if part)
    return os.environ[variable]


def install(fix: Fix) -> None:
    settings = fix.options.get("settings", "expandable_segments:True")
    _add_to_environment(settings)

    def confirm(torch: Any) -> None:
        """PyTorch may have read the variable already, or the script may set it later."""
        newer = getattr(torch._C, "_accelerator_setAllocatorSettings", None)
        set_settings = newer or torch.cuda.memory._set_allocator_settings
        torch.cuda._lazy_call(lambda: set_settings(_add_to_environment(settings)))

    imports.when_imported("torch", confirm)
