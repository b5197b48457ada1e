"""Lets each rank pass over steps by itself. One may meet something new while the others do not."""

from __future__ import annotations

import contextlib
import functools
from typing import Callable, Iterator

import torch
from torch.nn.parallel import DistributedDataParallel

from oomless import hooks
from oomless.agent import native

_EXCHANGED, _KEEP_OWN_VALUES, _UNKNOWN_VALUES = range(3)  # Collectives in src/record/fast_forward.h
# DDP has agreed on its buckets by then, and no rank has passed over a step. Every rank counts alike.
_STEPS_IN_LOCKSTEP = 3


class _Ranks:
    # Under Join, a rank without data shadows each collective of the others. Gloo's collectives are real.
    in_lockstep = False
    have_bucket_views = False
    kept_from_reducing: set[int] = set()  # wrappers that the script has not put under no_sync


def have_bucket_views() -> bool:
    return _Ranks.have_bucket_views


def must_keep_pace() -> bool:
    return _Ranks.in_lockstep


@contextlib.contextmanager
def _alone(collectives: int) -> Iterator[None]:
    if _Ranks.in_lockstep or native.steps_ended() < _STEPS_IN_LOCKSTEP:
        yield
        return
    before = native.set_collectives(collectives)
    try:
        yield
    finally:
        native.set_collectives(before)


with_unknown_results = functools.partial(_alone, _UNKNOWN_VALUES)


def _around_forward(run: Callable[..., object], wrapper: torch.nn.Module, /, *args: object, **kwargs: object) -> object:
    is_nccl = "nccl" in str(torch.distributed.get_backend(wrapper.process_group))
    _Ranks.in_lockstep |= bool(wrapper._join_config.enable) or not is_nccl
    _Ranks.have_bucket_views |= bool(wrapper.gradient_as_bucket_view)
    with _alone(_KEEP_OWN_VALUES):
        return run(wrapper, *args, **kwargs)


@contextlib.contextmanager
def without_reducing(module: torch.nn.Module) -> Iterator[None]:
    """DDP's reducer would wait for hooks that a stand-in does not run."""
    if not isinstance(module, DistributedDataParallel) or native.passing() != native.OVER_STEPS:
        yield
        return
    if module.require_backward_grad_sync:
        _Ranks.kept_from_reducing.add(id(module))
    try:
        with module.no_sync():
            yield
    finally:
        _Ranks.kept_from_reducing.discard(id(module))


def would_reduce(wrapper: torch.nn.Module) -> bool:
    return id(wrapper) in _Ranks.kept_from_reducing


def install() -> None:
    for method in ("_pre_forward", "_post_forward"):
        hooks.around(DistributedDataParallel, method, hooks.Order.FAST_FORWARD, _around_forward)
