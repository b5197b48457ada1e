"""Keeps gradients in DDP's buckets and nowhere else.

`gradient_as_bucket_view` alone does that only in a synchronised backward pass. Under accumulation, the passes before
it allocate every gradient anew. So each new gradient is moved to its place in the bucket as soon as it exists, and an
unused parameter still has None.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import weakref
from typing import Any, Iterator

import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.parallel import DistributedDataParallel

from oomless.fixes import Fix, _saving


class _Places:
    """Where each gradient belongs. The buckets are held weakly, so that DDP can free them when it rebuilds."""

    def __init__(self, parameters: list[Any]) -> None:
        self.may_move = True  # DDP rebuilds its buckets once at most
        self._parameters = parameters
        self._places: dict[int, tuple[StorageWeakRef, tuple[Any, ...]]] = {}
        move_in = weakref.WeakMethod(self._move_in)
        hooks = [p.register_post_accumulate_grad_hook(functools.partial(_call_if_alive, move_in)) for p in parameters]
        weakref.finalize(self, lambda: [hook.remove() for hook in hooks]).atexit = False

    @contextlib.contextmanager
    def learning(self) -> Iterator[None]:
        """New buckets take over the gradients that exist. A stand-in without memory makes them show every place."""
        stand_ins = {}
        for parameter in self._parameters:
            if parameter.grad is None:
                parameter.grad = stand_ins[id(parameter)] = _zero(parameter.dtype, parameter.device).expand(
                    parameter.shape
                )
        before = [parameter.grad.data_ptr() for parameter in self._parameters]
        try:
            yield
        finally:
            for parameter, address in zip(self._parameters, before):
                gradient = parameter.grad
                if gradient.data_ptr() != address:
                    self._places[id(parameter)] = StorageWeakRef(gradient.untyped_storage()), _saving.geometry(gradient)
                if id(parameter) in stand_ins:
                    parameter.grad = None

    def _move_in(self, parameter: Any) -> None:
        gradient = parameter.grad
        if id(parameter) not in self._places or gradient is None or gradient.requires_grad:
            return
        bucket, geometry = self._places[id(parameter)]
        if gradient.layout == torch.strided and gradient.untyped_storage()._cdata != bucket.cdata:
            storage = torch.UntypedStorage._new_with_weak_ptr(bucket.cdata)
            if storage is not None:
                parameter.grad = _saving.view_of(storage, *geometry).copy_(gradient)


@functools.lru_cache(maxsize=None)
def _zero(dtype: Any, device: Any) -> Any:
    return torch.zeros((), dtype=dtype, device=device)


def _call_if_alive(method: Any, parameter: Any) -> None:
    if method() is not None:
        method()(parameter)


_by_reducer: dict[int, _Places] = {}


def install(fix: Fix) -> None:
    if not dist.is_available():
        return
    make_reducer, rebuild = DistributedDataParallel._ddp_init_helper, dist.Reducer._rebuild_buckets
    signature = inspect.signature(make_reducer)

    def make_with_views(wrapper: Any, *args: Any, **kwargs: Any) -> None:
        given = signature.bind(wrapper, *args, **kwargs).arguments
        wrapper.gradient_as_bucket_view = True
        places = _Places([p for p, sparse in zip(given["parameters"], given["expect_sparse_gradient"]) if not sparse])
        with places.learning():
            make_reducer(wrapper, *args, **kwargs)
        places.may_move = wrapper.static_graph or not wrapper.find_unused_parameters
        _by_reducer[id(wrapper.reducer)] = places
        weakref.finalize(wrapper, _by_reducer.pop, id(wrapper.reducer), None)

    def rebuild_with_views(reducer: Any) -> bool:
        places = _by_reducer.get(id(reducer))
        if places is None or not places.may_move:
            return bool(rebuild(reducer))
        with places.learning():
            rebuilt = bool(rebuild(reducer))
        places.may_move = not rebuilt
        return rebuilt

    DistributedDataParallel._ddp_init_helper = make_with_views
    dist.Reducer._rebuild_buckets = rebuild_with_views
