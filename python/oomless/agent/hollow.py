"""Hollow tensors: large CPU tensors that are allocated but never written, so they cost no memory.

They read as zeros, and whatever is copied from one is not known. The recorder skips the initialisation of large
weights, and copies from hollow tensors, by itself.
"""

from __future__ import annotations

import functools
import sys
from typing import Any, Callable

import torch

from oomless.agent import native
from oomless.agent.operators import COMPUTE_ALL, Operator

# The values of floating tensors over this many bytes are not kept.
LARGE = 256 << 10


def is_hollow(tensor: torch.Tensor) -> bool:
    """Also true of a GPU tensor whose values were never computed."""
    return native.truth_of(tensor) == native.UNKNOWN


def make_hollow(tensor: torch.Tensor) -> None:
    """On the host this takes effect only for memory that PyTorch allocated, not for a mapped file or an array."""
    native.make_unknown(tensor)


def _is_method_of_a_module(frame: Any) -> bool:
    # Reading `f_locals` would rewrite the dictionary that the script got from `locals()`.
    classes = (
        item for item in frame.f_globals.values() if isinstance(item, type) and issubclass(item, torch.nn.Module)
    )
    return any(getattr(vars(item).get(frame.f_code.co_name), "__code__", None) is frame.f_code for item in classes)


def is_weight(operator: Operator, args: tuple[Any, ...], _kwargs: Any, _: None) -> bool:
    """Whether this fill or draw initialises a model. A constant in a constructor may be a mask, so that is kept."""
    if isinstance(args[0], torch.nn.Parameter):
        return True
    random = operator.name in ("normal_", "uniform_")
    frame: Any = sys._getframe(1)
    while frame is not None:
        name = frame.f_code.co_name
        if frame.f_globals.get("__name__") == "torch.nn.init" or name in ("reset_parameters", "_init_weights"):
            return True
        if random and "init" in name and _is_method_of_a_module(frame):
            return True
        frame = frame.f_back
    return False


def _skipped_if_large(initialise: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(initialise)
    def skipping(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if tensor.device.type != "cpu" or tensor.numel() * tensor.element_size() <= LARGE:
            return initialise(tensor, *args, **kwargs)
        make_hollow(tensor)
        return tensor

    return skipping


def install() -> None:
    if not COMPUTE_ALL:
        # These two work through temporaries as large as the weight.
        for name in ("_no_grad_trunc_normal_", "orthogonal_"):
            setattr(torch.nn.init, name, _skipped_if_large(getattr(torch.nn.init, name)))
