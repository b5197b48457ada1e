"""Lives with torch.compile, Triton and CUDA graphs, whose kernels do not pass through the dispatcher."""

from __future__ import annotations

import functools
import os
from types import ModuleType
from typing import Any, Callable

import torch

from oomless import hooks
from oomless.agent import native
from oomless.agent.operators import COMPUTE_ALL
from oomless.imports import when_imported


def _spoiling(launch: Callable[..., Any], written: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(launch)
    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        if COMPUTE_ALL:
            native.abandon(
                "not_computable", "Triton kernels, which torch.compile makes too (set TORCHDYNAMO_DISABLE=1)"
            )
        for tensor in written(self, args, kwargs):
            if isinstance(tensor, torch.Tensor) and tensor.is_cuda:
                native.make_unknown(tensor)
        return launch(self, *args, **kwargs)

    return run


def _watch_inductor(heuristics: Any) -> None:
    def outputs(kernel: Any, args: tuple[Any, ...], _: Any) -> list[Any]:
        return [value for name, value in zip(kernel.fn.arg_names, args) if not name.startswith("in_ptr")]

    native.note("compiled")
    heuristics.CachingAutotuner.run = _spoiling(heuristics.CachingAutotuner.run, outputs)


def _watch_triton(jit: Any) -> None:
    # Nothing says which arguments a kernel writes. Indices and masks are seldom among them, and matter most.
    def floats(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        return [
            item for item in (*args, *kwargs.values()) if isinstance(item, torch.Tensor) and item.is_floating_point()
        ]

    if hasattr(jit.JITFunction, "run"):
        jit.JITFunction.run = _spoiling(jit.JITFunction.run, floats)


def _lend_driver(build: ModuleType) -> None:
    """Triton 2.1 asks `ldconfig` alone. Later ones read this variable."""
    vars(build)["libcuda_dirs"] = lambda: [os.environ["TRITON_LIBCUDA_PATH"]]


def _watch_graph_replays() -> None:
    replay = torch.cuda.CUDAGraph.replay

    @functools.wraps(replay)
    def counted(self: Any) -> None:
        replay(self)
        if not native.call_depth():
            native.count_pass(False)

    torch.cuda.CUDAGraph.replay = counted


def install() -> None:
    when_imported("torch._dynamo.eval_frame", hooks.hide_from_dynamo)
    when_imported("torch._inductor.runtime.triton_heuristics", _watch_inductor)
    when_imported("torch._inductor.triton_heuristics", _watch_inductor)
    when_imported("triton.runtime.jit", _watch_triton)
    when_imported("triton.common.build", _lend_driver)
    _watch_graph_replays()
