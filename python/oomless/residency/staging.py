"""Keeps the offloaded tensors that a loop has just used on the card, so that its operators cross the link once for each
tensor, and not each for itself. This is for code that cannot be split: any optimizer's step, or an average's update.

A staged tensor is bound to its copy, so it is valid for any code. Everything goes back when the loop ends, and before
a module, a backward pass or foreign code runs.
"""

from __future__ import annotations

import collections
import contextlib
import weakref
from types import ModuleType
from typing import Callable, ContextManager, Iterable, List, Mapping, Sequence

import torch
from torch import Tensor

from oomless import nested
from oomless.replay import operators
from oomless.residency.schedule import is_in_backward
from oomless.residency.transfers import Copy, Transfers, current_stream
from oomless.runtime import storages
from oomless.runtime.recording import Observer, Recording
from oomless.runtime.runtime import Runtime
from oomless.runtime.targets import Targets
from oomless.runtime.writes import Writes

_MOST_STAGED = 6  # a parameter with its gradient and its state
_MOST_LEAVING = _MOST_COMING = 8  # with fewer, the link idles where sizes differ

_Order = List["weakref.ref[Tensor]"]


class _Staged:
    """All of its methods are unseen."""

    def __init__(self, tensor: Tensor, on_host: Tensor, upload: Copy) -> None:
        self._tensor, self._on_host, self._upload = tensor, on_host, upload
        self.home = tensor.untyped_storage()
        self.size: int = self.home.nbytes()
        self.is_dirty = False

    def bind(self) -> None:
        self._arrived = self._upload.result()
        self.on_card = self._arrived.untyped_storage()
        self._at_home, self._form = storages.data_of(self._tensor), storages.geometry(self._tensor)
        storages.rebind(self._tensor, self.on_card, self._form)

    def is_bound(self) -> bool:
        return storages.identity(self._tensor) == self.on_card._cdata and self.on_card.nbytes() == self.size

    def is_viewed(self) -> bool:
        return storages.holders(self.on_card) > self.is_bound() + 1

    def leave(self, transfers: Transfers) -> Copy | None:
        if not self.is_bound():  # the script has given it other memory
            return None
        if storages.geometry(self._tensor) == self._form and not self._tensor.is_inference():
            storages.set_data(self._tensor, self._at_home)
        else:
            storages.rebind(self._tensor, self.home)
        return transfers.download_all([self._arrived], [self._on_host]) if self.is_dirty else None


class _Loop(Observer):
    def __init__(self, runtime: Runtime, expected: _Order) -> None:
        """It prefetches in the order in which the last such loop used its tensors."""
        super().__init__()
        self.used: _Order = []
        self._expected = [reference for reference in expected if reference() is not None]
        self._positions = {id(reference()): position for position, reference in enumerate(self._expected)}
        self._coming: dict[int, _Staged] = {}  # by tensor
        self._transfers, self._writes = runtime.service(Transfers), runtime.service(Writes)
        self._pause = runtime.service(Recording).thread
        self._card = torch.cuda.current_device()
        self._stream = current_stream(self._card)
        # The card has had room for that much before. The other half is left to the loop's own temporaries.
        self._room = (torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) // 2
        self.is_on = True
        self.staged: collections.OrderedDict[int, _Staged] = collections.OrderedDict()  # by copy, the latest used last
        self._leaving: collections.OrderedDict[int, tuple[Copy, int]] = collections.OrderedDict()  # by home

    def __torch_dispatch__(
        self,
        overload: torch._ops.OpOverload,
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        operator, kwargs = operators.describe(overload), kwargs or {}
        if self._pause.pauses:  # the runtime's own work, such as a deferred write
            self._cancel_those_in({storages.identity(one) for one in nested.tensors_in(args) if storages.is_dense(one)})
        elif self.is_on:
            with self._transfers.unseen():
                self._prepare(operator, args, kwargs)
        return operator.call(*args, **kwargs)

    def _prepare(self, operator: operators.Operator, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        tensors = nested.tensors_in((args, kwargs) if kwargs else args)
        is_plain = getattr(operator.overload, "namespace", "") == "aten" and all(map(storages.is_dense, tensors))
        if not is_plain or current_stream(self._card) is not self._stream:
            return self.before_foreign_code(tensors)
        in_use = set(map(storages.identity, tensors))
        for key in in_use & self.staged.keys():
            self.staged.move_to_end(key)
        if any(map(self._transfers.host.holds, tensors)):
            for key in in_use & self._leaving.keys():
                self._finish(key)
            for tensor in filter(self._is_stageable, tensors if len(tensors) <= _MOST_STAGED else ()):
                self._stage(tensor, in_use)
            self._cancel_those_in(in_use)
        if operator.writes:
            for key in map(storages.identity, operator.written.tensors(args, kwargs)):
                if key in self.staged:
                    self._dirty(self.staged[key])

    def _stage(self, tensor: Tensor, in_use: set[int]) -> None:
        staged = self._coming.pop(id(tensor), None)
        self._room += 0 if staged is None else staged.size
        if not self._make_room(storages.size_of(tensor), in_use):
            return
        if staged is None or staged.home._cdata != storages.identity(tensor):
            staged = self._upload(tensor)
        self._room -= staged.size
        self.used.append(weakref.ref(tensor))
        if id(tensor) in self._positions:
            following = self._positions[id(tensor)] + 1
            self._prefetch(self._expected[following : following + _MOST_COMING])
        staged.bind()
        self.staged[staged.on_card._cdata] = staged
        in_use.add(staged.on_card._cdata)

    def _upload(self, tensor: Tensor) -> _Staged:
        on_host = self._transfers.host.on_host(tensor.untyped_storage())
        return _Staged(tensor, on_host, self._transfers.upload_all([on_host], tensor.device))

    def _prefetch(self, order: _Order) -> None:
        tensors = {id(tensor): tensor for reference in order if (tensor := reference()) is not None}
        self._cancel(self._coming.keys() - tensors.keys())
        for key, tensor in tensors.items():
            if key in self._coming or not self._is_stageable(tensor) or storages.identity(tensor) in self._leaving:
                continue
            if storages.size_of(tensor) <= self._room:
                coming = self._coming[key] = self._upload(tensor)
                self._room -= coming.size

    def _cancel_those_in(self, used_on_host: set[int]) -> None:
        self._cancel([key for key, coming in self._coming.items() if coming.home._cdata in used_on_host])

    def _cancel(self, keys: Iterable[int]) -> None:
        for key in keys:
            self._room += self._coming.pop(key).size

    def _is_stageable(self, tensor: Tensor) -> bool:
        is_here = self._transfers.host.holds(tensor) and tensor.get_device() == self._card
        return is_here and self._transfers.can_move(tensor)

    def _dirty(self, staged: _Staged) -> None:
        if not staged.is_dirty:
            self._writes.announce_storage(staged.home)
            staged.is_dirty = True

    def _make_room(self, count: int, in_use: set[int]) -> bool:
        for key in list(self.staged):
            if len(self.staged) < _MOST_STAGED and self._room >= count:
                return True
            if key not in in_use and not self.staged[key].is_viewed():
                self._evict(key)
                while self._leaving and (len(self._leaving) > _MOST_LEAVING or self._room < count):
                    self._finish(next(iter(self._leaving)))
        return len(self.staged) < _MOST_STAGED and self._room >= count

    def _evict(self, key: int) -> None:
        staged = self.staged.pop(key)
        download = staged.leave(self._transfers)
        if download is None:
            self._room += staged.size
        else:
            self._leaving[staged.home._cdata] = download, staged.size

    def _finish(self, key: int) -> None:
        download, count = self._leaving.pop(key)
        download.finish()
        self._room += count

    def before_foreign_code(self, tensors: Sequence[Tensor]) -> None:
        """What is viewed must stay, and that code may write it. Code that is given tensors may keep their addresses."""
        self.is_on = self.is_on and not tensors
        with self._transfers.unseen(), torch.cuda.stream(self._stream):
            self._cancel(list(self._coming))
            for key, staged in list(self.staged.items()):
                if staged.is_viewed():
                    self._dirty(staged)
                else:
                    self._evict(key)
            for key in list(self._leaving):
                self._finish(key)
        if current_stream(self._card) is not self._stream:
            self._stream.synchronize()  # the script has ordered its other stream after less than these copies


class Staging:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._recording = runtime, runtime.service(Recording)
        self._host = runtime.service(Transfers).host
        self._loop: _Loop | None = None
        self._orders: dict[type, _Order] = {}
        self._unfit: set[type] = set()  # classes whose loops are left alone
        runtime.service(Targets).around_outermost_calls.append(self._aside)
        for owner, name in ((torch.autograd, "backward"), (torch.autograd, "grad"), (torch.cuda.CUDAGraph, "replay")):
            runtime.around(owner, name, self._call_aside)
        runtime.when_imported("diffusers.training_utils", self._watch_diffusers)

    def _watch_diffusers(self, module: ModuleType) -> None:
        self._runtime.around(module.EMAModel, "step", self.call)

    def call(self, call: Callable[..., object], owner: object, /, *args: object, **kwargs: object) -> object:
        """Of a method of `owner`."""
        if type(owner) in self._unfit or self._loop is not None or self._host.is_empty() or not may_stage_now():
            return call(owner, *args, **kwargs)
        loop = self._loop = _Loop(self._runtime, self._orders.get(type(owner), []))
        try:
            with self._recording.observed_by(loop):
                return call(owner, *args, **kwargs)
        finally:
            self._loop = None
            loop.before_foreign_code([])
            self._orders[type(owner)] = loop.used
            if loop.staged or not loop.is_on:  # with views that outlive it, each step would leave more on the card
                self._unfit.add(type(owner))

    def _aside(self) -> ContextManager[None]:
        return contextlib.nullcontext() if self._loop is None else self._recording.without(self._loop)

    def _call_aside(self, call: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        with self._aside():
            return call(*args, **kwargs)


def may_stage_now() -> bool:
    return not (is_in_backward() or torch._C._len_torch_dispatch_stack() or torch.cuda.is_current_stream_capturing())
