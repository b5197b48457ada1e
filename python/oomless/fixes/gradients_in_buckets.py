"""Keeps gradients in DDP's buckets and nowhere else.

`gradient_as_bucket_view` alone does that only in a synchronised backward pass. Under accumulation, the passes before
it allocate every gradient anew. So each new gradient is moved to its place in the bucket as soon as it exists, and an
unused parameter still has None.

Without the fix, a gradient that the script keeps past `zero_grad` is never touched again, and a tensor that the script
puts in `.grad` receives the result. Both stay so.

With `on_host`, the buckets are in host memory, where operators and NCCL work on them.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
import gc
import inspect
import weakref
from typing import Callable, ContextManager, Iterable, Iterator, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, UntypedStorage
from torch.nn.parallel import DistributedDataParallel

from oomless.residency.host_memory import HostMemory
from oomless.residency.placement import FlatTensorsOnHost
from oomless.runtime import storages
from oomless.runtime.plan import Fix
from oomless.runtime.runtime import Runtime


class _Place(NamedTuple):
    bucket: storages.WeakStorage  # weakly, so that DDP can free its buckets when it rebuilds them
    geometry: storages.Geometry

    def storage(self) -> UntypedStorage | None:
        return UntypedStorage._new_with_weak_ptr(self.bucket.cdata)

    def holds(self, tensor: Tensor | None) -> bool:
        return tensor is not None and storages.is_dense(tensor) and storages.identity(tensor) == self.bucket.cdata

    def overlaps(self, tensor: Tensor) -> bool:
        dtype, shape, _, offset = self.geometry
        start = tensor.storage_offset() * tensor.element_size() - offset * dtype.itemsize
        return self.holds(tensor) and 0 <= start < shape.numel() * dtype.itemsize


class _Reports(NamedTuple):
    moved: Callable[[], None]
    kept: Callable[[], None]
    lost: Callable[[], Exception]


class _Buckets:
    """Where each gradient of one DDP wrapper belongs."""

    def __init__(self, parameters: list[Tensor], reports: _Reports, may_overwrite: bool) -> None:
        self.may_move = True  # DDP rebuilds its buckets once at most
        self._parameters, self._reports, self._may_overwrite = parameters, reports, may_overwrite
        self._places: dict[int, _Place] = {}
        self._views: dict[int, weakref.ref[Tensor]] = {}  # the tensors that the script was given, by parameter
        self._own_holders: dict[int, int] = {}  # how many tensors DDP itself has of each bucket
        move_in = weakref.WeakMethod(self._move_in)
        hooks = [p.register_post_accumulate_grad_hook(functools.partial(_call_if_alive, move_in)) for p in parameters]
        weakref.finalize(self, lambda: [hook.remove() for hook in hooks]).atexit = False

    @contextlib.contextmanager
    def learning(self) -> Iterator[None]:
        """New buckets take over the gradients that exist. A stand-in without memory makes them show every place."""
        gradients = [parameter.grad for parameter in self._parameters]
        for parameter, gradient in zip(self._parameters, gradients):
            if gradient is None:
                parameter.grad = _zero(parameter.dtype, parameter.device).expand(parameter.shape)
        before = [storages.identity(parameter.grad) for parameter in self._parameters]
        scripts = [None if self._is_in_place(p) else gradient for p, gradient in zip(self._parameters, gradients)]
        had_none = [gradient is None for gradient in gradients]
        del gradients
        try:
            yield
        finally:
            for parameter, identity, was_none, own in zip(self._parameters, before, had_none, scripts):
                gradient = parameter.grad
                if storages.identity(gradient) != identity:
                    bucket = storages.WeakStorage(gradient.untyped_storage())
                    self._places[id(parameter)] = _Place(bucket, storages.geometry(gradient))
                if was_none or own is not None:
                    parameter.grad = own
            gradient = None
            self._hand_out()

    def _is_in_place(self, parameter: Tensor) -> bool:
        return id(parameter) in self._places and self._places[id(parameter)].holds(parameter.grad)

    def _move_in(self, parameter: Tensor) -> None:
        gradient, place = parameter.grad, self._places.get(id(parameter))
        if place is None or gradient is None or gradient.requires_grad or not storages.is_dense(gradient):
            return
        bucket = None if place.holds(gradient) else place.storage()
        if bucket is not None:
            parameter.grad = view = storages.view_of(bucket, place.geometry).copy_(gradient)
            self._views[id(parameter)] = weakref.ref(view)
            self._reports.moved()

    @contextlib.contextmanager
    def backward(self) -> Iterator[None]:
        if self._may_overwrite:
            yield
            return
        if self._separate_kept_gradients():
            self._reports.kept()
        scripts = [(p, p.grad) for p in self._parameters if p.grad is not None and not self._is_in_place(p)]
        try:
            yield
        finally:
            for parameter, own in scripts:
                if self._is_in_place(parameter) and storages.is_dense(own) and not own.requires_grad:
                    parameter.grad = own.copy_(parameter.grad)
                    self._reports.kept()
            self._hand_out()

    def _hand_out(self) -> None:
        """DDP puts its own tensors in `.grad`. The script gets others, which can be given new memory."""
        views: collections.Counter[int] = collections.Counter()
        for parameter in filter(self._is_in_place, self._parameters):
            given = self._views.get(id(parameter))
            if given is None or given() is not parameter.grad:
                parameter.grad = view = storages.view_of(
                    parameter.grad.untyped_storage(), storages.geometry(parameter.grad)
                )
                self._views[id(parameter)] = weakref.ref(view)
            views[self._places[id(parameter)].bucket.cdata] += 1
        self._own_holders = {key: storages.holders(bucket) - views[key] for key, bucket in self._buckets().items()}

    def _buckets(self) -> dict[int, UntypedStorage]:
        places = {place.bucket.cdata: place for place in self._places.values()}
        return {key: bucket for key, place in places.items() if (bucket := place.storage()) is not None}

    def _separate_kept_gradients(self) -> bool:
        found_any = False
        unlinked = [p for p in self._parameters if id(p) in self._places and not self._is_in_place(p)]
        linked = collections.Counter(
            self._places[id(p)].bucket.cdata for p in filter(self._is_in_place, self._parameters)
        )
        for key, bucket in self._buckets().items() if unlinked else ():
            places = [self._places[id(p)] for p in unlinked if self._places[id(p)].bucket.cdata == key]
            extra = storages.holders(bucket) - self._own_holders.get(key, 0) - linked[key]
            if places and extra > 0:
                given = [view for view in (reference() for reference in self._views.values()) if view is not None]
                kept = _within(places, given)
                if len(kept) < extra:
                    kept = list({id(one): one for one in (*kept, *_within(places, _scripts_tensors()))}.values())
                if len(kept) < extra and not linked[key]:
                    raise self._reports.lost()
                for place in places:
                    _separate(place, [tensor for tensor in kept if place.overlaps(tensor)])
                found_any |= bool(kept)
        return found_any


def _separate(place: _Place, views: list[Tensor]) -> None:
    """Gives the views of one gradient new memory, which they go on sharing."""
    if views:
        dtype, shape, _, start = place.geometry
        flat = storages.view_of(views[0].untyped_storage(), (dtype, torch.Size([shape.numel()]), (1,), start))
        own = flat.clone().untyped_storage()
        for view in views:
            offset = view.storage_offset() - start * dtype.itemsize // view.element_size()
            storages.rebind(view, own, (view.dtype, view.shape, view.stride(), offset))


def _within(places: list[_Place], tensors: Iterable[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if places[0].holds(tensor) and any(place.overlaps(tensor) for place in places)]


def _scripts_tensors() -> Iterator[Tensor]:
    """For a gradient that the script keeps as another view. Slow, but only such a script pays."""
    for thing in gc.get_objects():
        if type(thing) is Tensor and _use_count(thing) == 1:  # DDP's own have an owner in C++ as well
            yield from (thing,) if thing._base is None else (thing, thing._base)


def _use_count(tensor: Tensor) -> int:
    if hasattr(tensor, "_use_count"):
        return int(tensor._use_count())
    return ctypes.c_size_t.from_address(tensor._cdata + 8).value  # intrusive_ptr_target::refcount_, before 2.3


@functools.lru_cache(maxsize=None)
def _zero(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.zeros((), dtype=dtype, device=device)


def _call_if_alive(method: Callable[[], Callable[[Tensor], None] | None], parameter: Tensor) -> None:
    move_in = method()
    if move_in is not None:
        move_in(parameter)


class _GradientsInBuckets:
    def __init__(self, runtime: Runtime, fix: Fix) -> None:
        reason = "something other than Python keeps a cleared gradient, which this backward pass would overwrite"
        self._reports = _Reports(
            functools.partial(runtime.events.acted, fix, fix.target),
            functools.partial(runtime.events.gave_way, fix, fix.target, "released"),
            functools.partial(runtime.events.stop, fix, fix.target, reason),
        )
        self._placing: Callable[[], ContextManager[object]] = contextlib.nullcontext
        if fix.flag("on_host"):
            on_host_full = functools.partial(runtime.events.gave_way, fix, fix.target, "host_memory")
            self._placing = functools.partial(FlatTensorsOnHost, runtime.service(HostMemory), on_host_full)
        self._by_reducer: dict[int, _Buckets] = {}
        self._is_in_backward = False
        self._signature = inspect.signature(DistributedDataParallel._ddp_init_helper)
        runtime.around(DistributedDataParallel, "_ddp_init_helper", self._make_reducer)
        runtime.around(dist.Reducer, "_rebuild_buckets", self._rebuild)
        runtime.around(torch.autograd, "backward", self._backward)

    def _make_reducer(
        self, make: Callable[..., None], wrapper: DistributedDataParallel, /, *args: object, **kwargs: object
    ) -> None:
        given = self._signature.bind(wrapper, *args, **kwargs).arguments
        overwrites = wrapper.gradient_as_bucket_view  # the script's own choice, and then what it expects
        wrapper.gradient_as_bucket_view = True
        dense = [p for p, sparse in zip(given["parameters"], given["expect_sparse_gradient"]) if not sparse]
        buckets = _Buckets(dense, self._reports, overwrites)
        with buckets.learning(), self._placing():
            make(wrapper, *args, **kwargs)
        buckets.may_move = wrapper.static_graph or not wrapper.find_unused_parameters
        self._by_reducer[id(wrapper.reducer)] = buckets
        weakref.finalize(wrapper, self._by_reducer.pop, id(wrapper.reducer), None)

    def _rebuild(self, rebuild: Callable[..., bool], reducer: dist.Reducer) -> bool:
        buckets = self._by_reducer.get(id(reducer))
        if buckets is None or not buckets.may_move:
            return rebuild(reducer)
        with buckets.learning(), self._placing():
            rebuilt = rebuild(reducer)
        buckets.may_move = not rebuilt
        return rebuilt

    def _backward(self, backward: Callable[..., None], /, *args: object, **kwargs: object) -> None:
        with contextlib.ExitStack() as stack:
            if not self._is_in_backward:
                self._is_in_backward = True
                stack.callback(setattr, self, "_is_in_backward", False)
                for buckets in list(self._by_reducer.values()):
                    stack.enter_context(buckets.backward())
            backward(*args, **kwargs)


def install(runtime: Runtime, fix: Fix) -> None:
    if dist.is_available():
        _GradientsInBuckets(runtime, fix)
