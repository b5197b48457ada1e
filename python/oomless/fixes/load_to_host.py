"""Loads checkpoints to the host. `load_state_dict` then copies each tensor to where it belongs.

The target is the name of the file that loads. A result that is not a dictionary is no checkpoint, and goes where the
script wanted it.
"""

from __future__ import annotations

import functools
import inspect
import os
import sys
from typing import Any, Callable

import torch

from oomless import imports
from oomless.fixes import Fix

_NOT_THE_SCRIPT = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, os.path.dirname(__file__)))


def _is_called_by(fix: Fix) -> bool:
    """Whether the file is among the callers: it may load through a library."""
    frame: Any = sys._getframe()
    while frame is not None:
        file = frame.f_code.co_filename
        if os.path.basename(file) == fix.target and not file.startswith(_NOT_THE_SCRIPT):
            return fix.options.get("function", frame.f_code.co_name) == frame.f_code.co_name
        frame = frame.f_back
    return fix.target == "*"


def _to_host(fix: Fix, load: Callable[..., Any], argument: str) -> Callable[..., Any]:
    signature = inspect.signature(load)

    @functools.wraps(load)
    def load_to_host(*args: Any, **kwargs: Any) -> Any:
        if not _is_called_by(fix):
            return load(*args, **kwargs)
        call = signature.bind(*args, **kwargs)
        if str(call.arguments.get(argument)) == "meta":
            return load(*args, **kwargs)
        call.arguments[argument] = "cpu"
        file = call.args[0]
        start = file.tell() if hasattr(file, "tell") else None
        result = load(*call.args, **call.kwargs)
        if isinstance(result, dict) and not any(isinstance(value, torch.nn.Module) for value in result.values()):
            return result
        del result
        if start is not None:
            file.seek(start)
        return load(*args, **kwargs)

    return load_to_host


def install(fix: Fix) -> None:
    def wrap_safetensors(module: Any) -> None:
        module.load_file = _to_host(fix, module.load_file, "device")

    torch.load = _to_host(fix, torch.load, "map_location")
    imports.when_imported("safetensors.torch", wrap_safetensors)
