"""Attaches every part of the agent to a freshly imported torch."""

from __future__ import annotations

import atexit
import os
import sys
from typing import Any

import torch

from oomless import naming
from oomless.agent import (
    arithmetic,
    backward_options,
    compilers,
    cpu_forms,
    disk,
    fast_forward,
    hollow,
    kernels,
    modules,
    native,
    nodes,
    operators,
    own_errors,
    owners,
    phases,
    ranks,
    requirements,
    settings,
    sharded_steps,
    sources,
    suspects,
    workers,
)

_memory_fraction: list[float] = []


def attach() -> None:
    with torch._C._DisableTorchDispatch():  # the CUDA sanitizer's mode would start CUDA before the recorder is ready
        probe = torch.zeros(1, device="cpu")
    services = {
        "Tensor": torch.Tensor,
        "data_ptr": arithmetic.data_ptr,
        "strided": torch.strided,
        "DisableTorchFunction": torch._C.DisableTorchFunction,
        "current_autograd_node": torch._C._current_autograd_node,
        "NOT_COMPUTED": arithmetic.NOT_COMPUTED,
        "before_halt": _before_halt,
    }
    for function in (
        operators.describe_dtype,
        operators.describe_operator,
        operators.has_own_memory,
        operators.wrap_numbers,
        operators.written_argument,
        arithmetic.compute,
        arithmetic.compute_uniform,
        arithmetic.count_results,
        backward_options.built_in_backward,
        fast_forward.drop_stand_ins,
        fast_forward.read_true_value,
        fast_forward.repeat_draws,
        hollow.is_weight,
        kernels.dense_kernel,
        sources.describe_code,
        sources.source_line,
        suspects.held_tensors,
    ):
        services[function.__name__] = function
    addresses = probe._cdata, probe.untyped_storage()._cdata, probe.data_ptr(), torch._C._cuda_cudaHostAllocator()
    if not native.attach(services, *addresses):
        native.abandon("refused", f"The internals of PyTorch {torch.__version__} are not what this oomless knows.")

    torch.manual_seed(0)
    naming.install()
    for part in (modules, owners, phases, hollow, compilers, workers, sources, suspects, settings, backward_options):
        part.install()
    disk.install()
    fast_forward.install()
    kernels.install_on_host()
    kernels.watch_extensions()
    if operators.MAY_COMPUTE_ALL:
        cpu_forms.run_recurrent_layers_by_cell()
        # TorchScript's fused kernels bypass the dispatcher, and would leave their results unwritten.
        torch._C._jit_set_texpr_fuser_enabled(False)
        torch._C._jit_override_can_fuse_on_gpu(False)
    else:
        sharded_steps.install()
    ranks.install(_identify)
    nodes.install()
    _watch_allocator_calls()
    torch.cuda._lazy_call(own_errors.guarded(_on_first_use))
    atexit.register(_on_exit)


def _on_first_use() -> None:
    requirements.check_allocator(torch)
    kernels.install_on_device()
    native.measure_host()
    _identify()


def _watch_allocator_calls() -> None:
    empty_cache, set_fraction = torch._C._cuda_emptyCache, torch._C._cuda_setMemoryFraction

    def emptying() -> None:
        empty_cache()
        native.emptied_cache()

    def limiting(fraction: float, device: Any) -> None:
        set_fraction(fraction, device)
        _memory_fraction[:] = [fraction]
        _identify()

    torch._C._cuda_emptyCache, torch._C._cuda_setMemoryFraction = emptying, limiting


def _allocator_settings() -> str:
    ask = getattr(torch._C, "_accelerator_getAllocatorSettings", None)
    settings = ask() if ask else os.environ.get("PYTORCH_CUDA_ALLOC_CONF", os.environ.get("PYTORCH_ALLOC_CONF", ""))
    return ",".join([settings, *(f"per_process_memory_fraction:{fraction}" for fraction in _memory_fraction)])


def _identify() -> None:
    native.identify(*ranks.identity(), str(torch.__version__), _allocator_settings())


def _sum_up() -> None:
    if torch.cuda.is_initialized():
        owners.tag_everything()
        native.measure_host()
        _identify()
    sources.flush_output()


def _before_halt() -> None:
    fast_forward.note_lines_not_run()
    _sum_up()


def _on_exit() -> None:
    if torch.cuda.is_initialized():
        phases.finish()
        native.conclude()
    _sum_up()
    if not hasattr(sys, "last_value"):
        native.note("finished")
    # PyTorch would wait ten seconds for an autograd thread that src/record/late_threads.h has parked.
    os.environ.setdefault("TORCH_AUTOGRAD_SHUTDOWN_WAIT_LIMIT", "1")
    native.exiting()
    kernels.remove()
