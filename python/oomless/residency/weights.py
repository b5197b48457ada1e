"""Weights that live in host memory, and have a copy on the card while a module's call uses them."""

from __future__ import annotations

import contextlib
import operator
import weakref
from typing import ContextManager, Iterable, Sequence

import torch
from torch import Tensor, UntypedStorage
from torch.nn import Module

from oomless import hooks, nested
from oomless.residency.home import Home
from oomless.residency.prefetcher import prefetch
from oomless.residency.schedule import Schedule
from oomless.residency.transfers import Copy, Transfers
from oomless.runtime import graphs, storages
from oomless.runtime.runtime import Runtime
from oomless.runtime.saving import Kept, Saved, Saving
from oomless.runtime.targets import Args, Call, Kwargs, Targets
from oomless.runtime.writes import Watcher, Writes

# A dispatch mode, such as a tape, would take longer over each move than the move itself.
_below_modes = torch._C._DisableTorchDispatch
_PLAIN = (torch.nn.Parameter, Tensor)
_members_of = operator.attrgetter("_parameters", "_buffers", "_modules")


class OffloadedWeight(Watcher):
    def __init__(self, weights: Weights, tensor: Tensor, read_only: bool) -> None:
        self._weights, self._transfers, self._writes = weights, weights.transfers, weights.writes
        key, by_tensor = id(tensor), weights.by_tensor
        self._tensor = weakref.ref(tensor, lambda _: by_tensor.pop(key, None))
        self._read_only, self._is_floating = read_only, tensor.is_floating_point()
        if not self._transfers.host.holds(tensor):
            self._transfers.move_to_host(tensor)
        self.home: UntypedStorage = tensor.untyped_storage()
        with self._transfers.unseen():
            self._place = Home(self._transfers.host, self.home, tensor)
        self.size: int = self.home.nbytes()
        self.card = tensor.get_device()
        self.is_dirty = False
        self.users = 0
        self._upload: Copy | None = None
        self._arrived: Tensor | None = None  # a copy that is not bound to the tensor
        self._views: dict[int, weakref.ref[Tensor]] = {}
        self._on_card: UntypedStorage | None = None
        self._at_home: Tensor | None = None  # as the tensor was before it was bound to its copy
        self._form: storages.Geometry | None = None  # of that
        self._version = 0

    def is_at_home(self, tensor: Tensor) -> bool:
        """False once the script has assigned other memory to the tensor's `.data`."""
        return self._on_card is not None or storages.identity(tensor) == self._place.key

    def bytes_to_fetch(self) -> int:
        return self.size

    def source(self) -> Tensor | None:
        is_away = self._on_card is None and self._upload is None and self._arrived is None
        return self._place.on_host if is_away else None

    def expect(self, upload: Copy) -> None:
        self._upload = upload
        self._writes.watch_own(self.home, self)

    def cancel_prefetch(self) -> None:
        self._upload = self._arrived = None
        if self._on_card is None:
            self._writes.unwatch(self.home, self)

    def _await_arrival(self) -> Tensor:
        if self._arrived is None:
            if self._upload is None:
                with self._transfers.unseen():
                    prefetch(self._transfers, [self])
            assert self._upload is not None
            self._arrived, self._upload = self._upload.result(), None
        return self._arrived

    def fetch(self) -> Tensor:
        """Its present bytes, on the card."""
        arrived = self._await_arrival() if self._on_card is None else storages.bytes_of(self._on_card)
        self._weights.schedule.ask(self)
        return arrived

    def make_resident(self) -> bool:
        """Unseen. False if it stays in host memory."""
        tensor = self._tensor()
        if tensor is not None and self._on_card is None:
            if not self._read_only and storages.holders(self.home) > 1:
                self.cancel_prefetch()  # a view would not see what the call writes, so the call works on the host's
                return False
            arrived, self._arrived = self._await_arrival(), None
            on_card = self._on_card = arrived.untyped_storage()
            self._at_home, self._version = storages.data_of(tensor), storages.version_of(tensor)
            self._form = self._place.bind(tensor, arrived)
            self._weights.saving.cached[on_card._cdata] = self
            self._writes.watch_own(on_card, self)
        return True

    def evict(self, even_if_viewed: bool = False) -> None:
        """Unseen. Unless a view of the copy is alive, which is tried again later."""
        tensor, on_card = self._tensor(), self._on_card
        if on_card is None or (self.users and not even_if_viewed):
            return
        key = on_card._cdata
        is_bound = tensor is not None and storages.identity(tensor) == key
        views = self._living_views(tensor, key) if self._views else []
        if storages.holders(on_card) > is_bound + len(views) and not even_if_viewed:
            self._weights.pending_evictions[id(self)] = self
            return
        self._weights.pending_evictions.pop(id(self), None)
        del self._weights.saving.cached[key]
        at_home, self._at_home, self._on_card = self._at_home, None, None
        self._writes.unwatch(self.home, self)
        self._writes.unwatch(on_card, self)
        was_written = self.is_dirty or (tensor is not None and storages.version_of(tensor) != self._version)
        if was_written or not self._read_only:
            self._transfers.download(on_card, self._transfers.host.on_host(self.home)).finish()
        if is_bound and storages.geometry(tensor) == self._form:
            storages.set_data(tensor, at_home)
        elif is_bound:
            views.append(tensor)
        for view in views:
            storages.rebind(view, self.home)
        self.is_dirty = False
        self._views.clear()

    def _living_views(self, tensor: Tensor | None, key: int) -> list[Tensor]:
        views = (reference() for reference in self._views.values())
        return [view for view in views if view is not None and view is not tensor and storages.identity(view) == key]

    def adopt(self, view: Tensor) -> None:
        for one in (view, view._base):
            if one is not None:
                self._views[id(one)] = weakref.ref(one)

    def before_write(self, storage: UntypedStorage) -> None:
        if storage._cdata == self.home._cdata:  # through a view that was taken while it was not resident
            self._upload = self._arrived = None
            with self._transfers.unseen():
                self.evict(even_if_viewed=True)
        else:
            self._writes.unwatch(self.home, self)
            self._writes.announce_storage(self.home)
            self._writes.watch_own(self.home, self)
            self.is_dirty = True

    def fears_foreign_code(self) -> bool:
        """Quantised weights are handed to foreign kernels in every call, and are never written."""
        return self._is_floating

    def save(self, tensor: Tensor) -> Kept:
        with self._transfers.unseen():
            return Saved(tensor).displace(self._for_backward)

    def _for_backward(self) -> Tensor:
        if torch.is_grad_enabled() and not self.is_dirty:  # the graph of a gradient would keep a stale copy
            return storages.bytes_of(self.home)
        return self.fetch()


class Weights:
    def __init__(self, runtime: Runtime) -> None:
        self.transfers, self.writes = runtime.service(Transfers), runtime.service(Writes)
        self.saving, self.schedule = runtime.service(Saving), runtime.service(Schedule)
        self.by_tensor: dict[int, OffloadedWeight] = {}
        self.pending_evictions: dict[int, OffloadedWeight] = {}  # on the card only because a view of them is alive
        runtime.service(Targets).around_outermost_calls.append(self._retrying_evictions)
        runtime.on_close(hooks.inside_optimizer_steps(hooks.Order.PLAN, self._step).remove)
        runtime.around(torch.nn.parallel.DistributedDataParallel, "__init__", _replicate)

    def _step(self, step: Call, /, *args: object, **kwargs: object) -> object:
        self.retry_evictions()
        return step(*args, **kwargs)

    def _retrying_evictions(self) -> ContextManager[None]:
        self.retry_evictions()
        return contextlib.nullcontext()

    def retry_evictions(self) -> None:
        if self.pending_evictions:
            with self.transfers.unseen():
                for weight in list(self.pending_evictions.values()):
                    weight.evict()

    def find(self, tensor: Tensor) -> OffloadedWeight | None:
        weight = self.by_tensor.get(id(tensor))
        if weight is not None and not weight.is_at_home(tensor):
            del self.by_tensor[id(tensor)]
            return None
        return weight

    def may_offload(self, tensor: Tensor) -> bool:
        is_free = self.transfers.can_move(tensor) and storages.identity(tensor) not in self.saving.cached
        return is_free and storages.identity(tensor) not in self.writes.managed_by_fsdp

    def offload(self, tensor: Tensor, read_only: bool) -> OffloadedWeight | None:
        """None while it cannot be moved. Raises HostFullError."""
        with torch._C.DisableTorchFunction():
            if not self.may_offload(tensor):
                return None
            weight = self.by_tensor[id(tensor)] = OffloadedWeight(self, tensor, read_only)
        return weight

    def call(self, weights: Sequence[OffloadedWeight], call: Call, args: Args, kwargs: Kwargs) -> object:
        """With those weights, which are distinct, on the card."""
        self.retry_evictions()
        first_node = torch._C._autograd._get_sequence_nr()
        with self.transfers.unseen(), _below_modes():
            prefetch(self.transfers, weights)
            resident = [weight for weight in weights if weight.make_resident()]
            for weight in weights:
                weight.users += 1
            self.schedule.ask_all(resident)
        try:
            with self.saving.packing() if self.saving.may_hook() else contextlib.nullcontext():
                result = call(*args, **kwargs)
        finally:
            with self.transfers.unseen(), _below_modes():
                for weight in weights:
                    weight.users -= 1
                    weight.evict()
        if self.pending_evictions and any(id(weight) in self.pending_evictions for weight in weights):
            # A custom function may keep a weight in an attribute, as those of bitsandbytes do.
            for function in graphs.custom_functions(nested.tensors_in(result), first_node):
                self.saving.adopt(nested.tensors_in(vars(function)))
            self.retry_evictions()
        return result


def _replicate(construct: Call, /, *args: object, **kwargs: object) -> None:
    """Lightning has DDP write rank 0's weights on a stream that it never waits for. Across the link that takes long."""
    construct(*args, **kwargs)
    if torch.cuda.is_initialized():
        torch.cuda.current_stream().synchronize()


def weights_in(module: Module, recurse: bool) -> Iterable[Tensor]:
    """Each once. Module.parameters takes several times as long, and this runs in every call of a block."""
    tensors: list[Tensor | None] = []
    modules, seen = [module], {id(None)}
    while modules:
        part = modules.pop()
        if id(part) not in seen:
            seen.add(id(part))
            parameters, buffers, children = _members_of(part)
            if parameters:
                tensors += parameters.values()
            if buffers:
                tensors += buffers.values()
            if children and recurse:
                modules += [*children.values()][::-1]
    found: dict[int, Tensor] = {}
    for tensor in tensors:
        if type(tensor) in _PLAIN:
            found[id(tensor)] = tensor
        elif tensor is not None and not torch.nn.parameter.is_lazy(tensor):
            found.update((id(one), one) for one in storages.parts_of(tensor))
    return found.values()
