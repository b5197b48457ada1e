"""Records each call of an nn.Module. Global hooks would take PyTorch and torch.compile off their usual path."""

from __future__ import annotations

import functools
from typing import Any

import torch

from oomless import naming
from oomless.agent import native, owners, phases


def install() -> None:
    original = torch.nn.Module._call_impl

    @functools.wraps(original)
    def _call_impl(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if naming.is_compiling():
            return original(self, *args, **kwargs)
        handle = owners.handle_of(self)
        if not native.call_depth():
            phases.model_called(self)
        native.begin_call(handle, self.training, args, kwargs)
        output = None
        try:
            output = original(self, *args, **kwargs)
            return output
        finally:
            native.end_call(output)

    torch.nn.Module._call_impl = _call_impl
