"""Keeps the tensors that one line of code makes in host memory, such as the list of an average's weights.

They are CUDA tensors all the same, and operators work on them where they are. The line is named by its file and its
text, so that it may move.
"""

from __future__ import annotations

import linecache
import os
import sys
import traceback
from typing import Callable

import torch
from torch import Tensor

from oomless.residency.host_memory import HostFullError
from oomless.residency.staging import Staging
from oomless.residency.transfers import Transfers
from oomless.runtime import storages
from oomless.runtime.pause import Pause
from oomless.runtime.plan import Fix
from oomless.runtime.runtime import Runtime

_METHODS = ("to", "cuda", "clone", "float", "half", "bfloat16")
_FUNCTIONS = ("cat", "clone", "zeros_like", "ones_like", "empty_like")


class _OffloadTensors:
    def __init__(self, runtime: Runtime, fix: Fix) -> None:
        self._fix, self._events, self._transfers = fix, runtime.events, runtime.service(Transfers)
        self._pause = runtime.service(Pause)

    def _is_called_by_target(self) -> bool:
        for frame, line in traceback.walk_stack(sys._getframe()):
            path, package = frame.f_code.co_filename, frame.f_globals.get("__name__", "").partition(".")[0]
            if package != "torch" and os.path.basename(path) == self._fix.target:
                return linecache.getline(path, line).strip().startswith(self._fix.text("code"))
            if package not in ("torch", "oomless", "copy"):
                break
        return False

    def make(self, call: Callable[..., Tensor], /, *args: object, **kwargs: object) -> Tensor:
        result = call(*args, **kwargs)
        if self._pause.pauses or type(result) is not Tensor or any(result is argument for argument in args):
            return result
        with torch._C.DisableTorchFunction():
            is_large = result.is_cuda and storages.size_of(result) >= self._fix.integer("min_bytes")
            is_wanted = is_large and self._is_called_by_target() and self._transfers.can_move(result)
        if is_wanted and not torch.cuda.is_current_stream_capturing():
            try:
                self._transfers.move_to_host(result)
                self._events.acted(self._fix, self._fix.target)
            except HostFullError:
                self._events.gave_way(self._fix, self._fix.target, "host_memory")
        return result


def install(runtime: Runtime, fix: Fix) -> None:
    offload = _OffloadTensors(runtime, fix)
    runtime.service(Staging)
    for name in _METHODS:
        runtime.around(Tensor, name, offload.make)
    for name in _FUNCTIONS:
        runtime.around(torch, name, offload.make)
