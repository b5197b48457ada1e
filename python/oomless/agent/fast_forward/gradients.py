"""Gives weights their gradients in a backward pass that is passed over.

Allocating thousands of them in each step would cost most of the time, so the last real ones are handed out again.
"""

from __future__ import annotations

import os
import sys
from types import ModuleType
from typing import Callable, Dict, Iterable, Iterator, Tuple

import torch

from oomless import hooks, imports
from oomless.agent import native, owners, phases
from oomless.agent.fast_forward import distributed
from oomless.runtime import storages

_HOOK_TABLES = ("_backward_hooks", "_post_accumulate_grad_hooks")
_WEIGHTS_AN_OPERATOR = 32  # handing out so many is as much work as one operator

_Places = Dict[int, Tuple[storages.WeakStorage, storages.Geometry]]  # by the id of the weight


class _Pool:
    gradients: dict[int, torch.Tensor] = {}  # by the id of the weight
    # Views of DDP's buckets are made anew. To a plan, one that is held here would look like one that the script keeps.
    in_buckets: _Places = {}
    # Where a plan keeps gradients in host memory. On the card, their stand-ins would undo the plan.
    homes: _Places = {}
    is_filled = False
    is_shared = False  # the script keeps gradients, so each must be a new one


def hooks_of(weight: torch.Tensor, table: str) -> list[Callable[[torch.Tensor], object]]:
    """A plan's hooks expect the forward pass that was passed over."""
    found = (getattr(weight, table, None) or {}).values()
    return [
        hook for hook in found if not str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith("oomless")
    ]


def has_hooks(weight: torch.Tensor) -> bool:
    return any(hooks_of(weight, table) for table in _HOOK_TABLES)


def optimized_weights() -> Iterator[torch.Tensor]:
    return (item for optimizer in owners.optimizers for group in optimizer.param_groups for item in group["params"])


def _note_homes() -> None:
    if native.passing():
        return
    with torch._C.DisableTorchFunction():
        for weight in optimized_weights():
            gradient = storages.gradient_of(weight) if weight.is_leaf else None
            if gradient is None or not (gradient.is_cuda and storages.is_dense(gradient)):
                continue
            if native.is_on_card(gradient):
                _Pool.homes.pop(id(weight), None)
            else:
                _Pool.homes[id(weight)] = _place_of(gradient)


def _place_of(gradient: torch.Tensor) -> tuple[storages.WeakStorage, storages.Geometry]:
    return storages.WeakStorage(gradient.untyped_storage()), storages.geometry(gradient)


def _view_in(places: _Places, weight: torch.Tensor) -> torch.Tensor | None:
    reference, place = places.get(id(weight), (None, None))
    if reference is None or place is None or place[:2] != (weight.dtype, weight.shape):
        return None
    storage = torch.UntypedStorage._new_with_weak_ptr(reference.cdata)
    return None if storage is None else storages.view_of(storage, place)


def _fill() -> None:
    if _Pool.is_filled or native.passing() != native.OVER_STEPS:
        return
    _Pool.is_filled, _Pool.in_buckets = True, {}
    if _Pool.is_shared:
        return native.release_stand_ins()
    weights = (item for item in optimized_weights() if id(item) not in _Pool.homes)
    with torch._C.DisableTorchFunction():
        _Pool.gradients = {
            id(item): storages.gradient_of(item)
            for item in weights
            if item.is_leaf and storages.gradient_of(item) is not None
        }
        for key, gradient in list(_Pool.gradients.items()) if distributed.have_bucket_views() else ():
            if storages.is_dense(gradient) and storages.holders(gradient.untyped_storage()) > 1:
                _Pool.in_buckets[key] = _place_of(_Pool.gradients.pop(key))
    native.keep_gradients(list(_Pool.gradients.values()))


def drop() -> None:
    """In place. Freeing a tensor lets other threads run, and CPython would still show them a replaced attribute."""
    _Pool.is_filled = False
    _Pool.gradients.clear()


def _script_keeps(weight: torch.Tensor) -> bool:
    gradient = _Pool.gradients.get(id(weight))
    if (
        gradient is None
        or storages.gradient_of(weight) is not None
        or type(gradient) is not torch.Tensor
        or gradient.is_sparse
    ):
        return False
    if sys.getrefcount(gradient) > 3:  # the pool, the variable and the argument
        return True
    storage = gradient.untyped_storage()
    is_whole = storage.nbytes() == gradient.numel() * gradient.element_size()  # and not a part of a bucket
    return is_whole and torch._C._storage_Use_Count(storage._cdata) > 2


def _new_gradient(weight: torch.Tensor) -> torch.Tensor:
    native.standing_in(True)
    try:
        gradient = _view_in(_Pool.homes, weight)
        if gradient is None:
            gradient = torch.empty_like(weight, requires_grad=False)
    finally:
        native.standing_in(False)
    native.add_work(1)
    if _Pool.is_shared:
        native.release_stand_ins()
    elif native.passing():
        _Pool.gradients[id(weight)] = gradient
    return gradient


def hand_out(weights: list[torch.Tensor], hooked: Iterable[torch.Tensor]) -> None:
    native.add_work(len(weights) // _WEIGHTS_AN_OPERATOR)
    if weights and any(map(_script_keeps, (weights[0], weights[len(weights) // 2], weights[-1]))):
        _Pool.is_shared = True
        _Pool.gradients.clear()
    pool = _Pool.gradients
    for weight in weights:
        if storages.gradient_of(weight) is None:
            try:
                view = _view_in(_Pool.in_buckets, weight) if _Pool.in_buckets else None
                weight.grad = pool[id(weight)] if view is None else view
            except (KeyError, RuntimeError):  # the weight is new, or has moved
                weight.grad = _new_gradient(weight)
    for weight in hooked:
        for hook in hooks_of(weight, "_backward_hooks"):
            hook(weight.grad)
        for hook in hooks_of(weight, "_post_accumulate_grad_hooks"):
            hook(weight)


def _give_back(give_back: Callable[..., None], memory: object) -> None:
    """Stand-ins would hold on to the homes, and only a real backward pass makes new ones. So each time is news."""
    if _Pool.homes:
        native.repeats(hash(("homes", native.steps_ended())), native.OTHER)
    give_back(memory)


def _watch_idle_memory(module: ModuleType) -> None:
    hooks.around(module.IdleMemory, "give_back", hooks.Order.FAST_FORWARD, _give_back)


def install() -> None:
    phases.on_step_end.append(_fill)
    if os.environ.get("OOMLESS_PLAN"):
        phases.on_backward_end.append(_note_homes)
        imports.when_imported("oomless.residency.idle_memory", _watch_idle_memory)
