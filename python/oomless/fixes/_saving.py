"""Lets hooks for saved tensors nest. PyTorch calls only the innermost pair."""

from __future__ import annotations

import functools
import threading
from typing import Any, Callable

import torch
from torch.autograd.graph import saved_tensors_hooks

# Gives a saved tensor back.
Kept = Callable[[], Any]


class _Stack(threading.local):
    def __init__(self) -> None:
        self.hooks: list[Any] = []


_stack = _Stack()


def innermost() -> Any:
    return _stack.hooks[-1] if _stack.hooks else None


def only_moves(hooks: Any) -> bool:
    """False under recomputation, ours or the script's, which must be shown the same tensors in both of its passes."""
    return hooks is None or getattr(hooks, "only_moves", False)


class Hooks(saved_tensors_hooks):
    """`pack(tensor)` returns a Kept, or None to leave the tensor to the hooks further out."""

    def __init__(self, pack: Callable[[Any], Kept | None], moves: bool = False) -> None:
        outer = innermost()
        self.only_moves = moves and only_moves(outer)
        super().__init__(lambda tensor: pack(tensor) or keep(tensor, outer), lambda kept: kept())


def keep(tensor: Any, hooks: Any) -> Kept:
    """Saves a tensor as autograd would under `hooks`."""
    if hooks is not None:
        return functools.partial(hooks.unpack_hook, hooks.pack_hook(tensor))
    return functools.partial(unchanged, tensor.detach(), tensor._version)


def unchanged(tensor: Any, version: int) -> Any:
    """Autograd leaves this check out under hooks."""
    if tensor._version != version:
        raise RuntimeError(
            f"a tensor of shape {list(tensor.shape)} that is needed for gradient computation has been modified by an "
            "inplace operation"
        )
    return tensor


def is_dense(tensor: Any) -> bool:
    """Whether it is no more than a storage and strides."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
    )


def geometry(tensor: Any) -> tuple[Any, ...]:
    return tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()


def view_of(storage: Any, dtype: Any, *place: Any) -> Any:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *place)


def _track() -> None:
    enter, leave = saved_tensors_hooks.__enter__, saved_tensors_hooks.__exit__

    def tracked_enter(self: Any) -> Any:
        result = enter(self)
        _stack.hooks.append(self)
        return result

    def tracked_exit(self: Any, *args: Any) -> Any:
        if innermost() is self:
            _stack.hooks.pop()
        return leave(self, *args)

    saved_tensors_hooks.__enter__, saved_tensors_hooks.__exit__ = tracked_enter, tracked_exit


_track()
