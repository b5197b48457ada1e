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
from typing import Callable, ContextManager, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from oomless import nested
from oomless.replay import operators
from oomless.residency.deferred import Deferred
from oomless.residency.prefetcher import Prefetcher
from oomless.residency.schedule import is_in_backward
from oomless.residency.staged import Departures, Place, Staged
from oomless.residency.transfers import Transfers, current_stream
from oomless.runtime import storages
from oomless.runtime.recording import Observer, Recording
from oomless.runtime.runtime import Runtime
from oomless.runtime.targets import Targets
from oomless.runtime.writes import Writes

_MOST_STAGED = 6  # a parameter with its gradient and its state
_LARGEST_WINDOW, _ROOM_PER_WINDOW = 512 << 20, 4


class _Loop(Observer):
    def __init__(self, runtime: Runtime, expected: list[Place]) -> None:
        """It prefetches in the order in which the last such loop used its tensors."""
        super().__init__()
        self.used: list[Place] = []
        self._transfers, self._writes = runtime.service(Transfers), runtime.service(Writes)
        self._pause = runtime.service(Recording).thread
        self._card = torch.cuda.current_device()
        self._stream = current_stream(self._card)
        # The card has had room for that much before. The other half is left to the loop's own temporaries.
        self._room = (torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) // 2
        window = min(self._room // _ROOM_PER_WINDOW, _LARGEST_WINDOW)
        self._room -= window if expected else 0
        self._places = {place.key: place for place in expected}
        owing = runtime.service(Deferred).owing()
        for place in expected:
            place.may_prefetch, place.is_in_use = place.size <= window and place.key not in owing, False
        self._prefetcher = Prefetcher(self._transfers, list(map(weakref.ref, expected)), window)
        self.is_on = True
        self.staged: collections.OrderedDict[int, Staged] = collections.OrderedDict()  # by copy, the latest used last
        self._leaving = Departures(self._transfers, window)

    def __torch_dispatch__(
        self,
        overload: torch._ops.OpOverload,
        types: Sequence[type[Tensor]],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        operator, kwargs = operators.describe(overload), kwargs or {}
        if self._pause.pauses:  # the runtime's own work, such as a deferred write
            self._cancel_those_in(map(storages.identity, filter(storages.has_storage, nested.tensors_in(args))))
        elif self.is_on:
            self._prepare(operator, any(map(storages.wraps_others, types)), args, kwargs)
        return operator.call(*args, **kwargs)

    def _prepare(
        self, operator: operators.Operator, has_wrappers: bool, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> None:
        tensors = nested.tensors_in((args, kwargs) if kwargs else args)
        is_plain = operator.is_aten and not has_wrappers and all(map(storages.has_storage, tensors))
        if not is_plain or current_stream(self._card) is not self._stream:
            return self.before_foreign_code(tensors)
        in_use = set(map(storages.identity, tensors))
        for key in in_use:
            if key in self.staged:
                self.staged.move_to_end(key)
        at_home = list(filter(self._transfers.host.holds, tensors))
        if at_home:
            with self._transfers.unseen():
                while not in_use.isdisjoint(self._leaving.places):
                    self._room += self._leaving.finish_oldest()
                for tensor in at_home if len(tensors) <= _MOST_STAGED else ():
                    self._stage(tensor, in_use)
                self._cancel_those_in(in_use)
        if operator.writes and self.staged:
            for key in map(storages.identity, operator.written.tensors(args, kwargs)):
                if key in self.staged:
                    self._dirty(self.staged[key])

    def _stage(self, tensor: Tensor, in_use: set[int]) -> None:
        transfers = self._transfers
        if not (transfers.host.holds(tensor) and tensor.get_device() == self._card and transfers.can_move(tensor)):
            return
        place = self._places.get(storages.identity(tensor))
        if place is None:
            place = self._places[storages.identity(tensor)] = Place(transfers.host, tensor)
        if not self._make_room(place.size, in_use):
            return
        upload, place.upload = place.upload or transfers.upload_all([place.on_host], place.card), None
        self._room -= place.size
        place.is_in_use = True
        self.used.append(place)
        self._prefetcher.advance(place)
        staged = Staged(tensor, place, upload.result())
        self.staged[staged.on_card._cdata] = staged
        in_use.add(staged.on_card._cdata)

    def _cancel_those_in(self, used_on_host: Iterable[int]) -> None:
        for key in used_on_host:
            if key in self._places:
                self._places[key].cancel_prefetch()

    def _dirty(self, staged: Staged) -> None:
        if not staged.is_dirty:
            with self._transfers.unseen():
                self._writes.announce_storage(staged.home)
            staged.is_dirty = True

    def _make_room(self, count: int, in_use: set[int]) -> bool:
        for key in list(self.staged):
            if len(self.staged) < _MOST_STAGED and self._room >= count:
                return True
            if key not in in_use and not self.staged[key].is_viewed():
                self._evict(key)
                while self._leaving.places and (self._leaving.is_full() or self._room < count):
                    self._room += self._leaving.finish_oldest()
        return len(self.staged) < _MOST_STAGED and self._room >= count

    def _evict(self, key: int) -> None:
        staged = self.staged.pop(key)
        written = staged.leave()
        if written is None:
            self._room += staged.place.size
            staged.place.is_in_use = False
        else:
            self._leaving.add(staged.place, written, staged.home)

    def before_foreign_code(self, tensors: Sequence[Tensor]) -> None:
        """What is viewed must stay, and that code may write it. Code that is given tensors may keep their addresses."""
        self.is_on = self.is_on and not tensors
        with self._transfers.unseen(), torch.cuda.stream(self._stream):
            self._prefetcher.cancel()
            for key, staged in list(self.staged.items()):
                if staged.is_viewed():
                    self._dirty(staged)
                else:
                    self._evict(key)
            while self._leaving.places:
                self._room += self._leaving.finish_oldest()
        if current_stream(self._card) is not self._stream:
            self._stream.synchronize()  # the script has ordered its other stream after less than these copies


class Staging:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._recording = runtime, runtime.service(Recording)
        self._host = runtime.service(Transfers).host
        self._loop: _Loop | None = None
        self._orders: dict[type, list[Place]] = {}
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
