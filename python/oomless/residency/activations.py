"""Keeps saved tensors in pinned host memory, and prefetches them for backward.

Whole storages are moved, so that views come back with their strides and alignment. At most `window` bytes are on their
way out between calls, and as many on their way back.
"""

from __future__ import annotations

import collections
import weakref
from typing import Callable, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from oomless.residency.host_pool import HostPool, Lease
from oomless.residency.idle_memory import IdleMemory
from oomless.residency.transfers import Copy, Transfers
from oomless.runtime import storages
from oomless.runtime.plan import Fix
from oomless.runtime.runtime import Runtime
from oomless.runtime.saving import Kept, Saved
from oomless.runtime.writes import Watcher, Writes


class Limits(NamedTuple):
    fix: Fix
    window: int
    min_bytes: int

    @staticmethod
    def of(fix: Fix) -> Limits:
        return Limits(fix, fix.integer("window"), fix.integer("min_bytes"))


class _OffloadedStorage(Watcher):
    """Shared by every saved view of it."""

    def __init__(self, owner: Activations, storage: UntypedStorage, lease: Lease, window: int) -> None:
        self._owner, self._lease, self._window = owner, lease, window
        self.size: int = storage.nbytes()
        self.is_current = True
        self.previous = owner.latest
        self.download = lease.download(storage)
        self._upload: Copy | None = None
        self._on_card: Tensor | None = None

    def before_write(self, storage: UntypedStorage) -> None:
        self.download.finish()
        self.is_current = False

    before_release_by_fsdp = before_write

    def _prefetch(self) -> None:
        if self._upload is None:
            self._upload = self._lease.upload(self.download)

    def __call__(self) -> Tensor:
        if self._on_card is None:
            self._owner.release(0)
            self._prefetch()
            assert self._upload is not None
            self._on_card = self._upload.result()
            # Backward needs tensors in about the reverse of the order in which they were saved.
            room, earlier = self._window, self.previous() if self.previous else None
            while earlier is not None and earlier.size <= room:
                room -= earlier.size
                earlier._prefetch()
                earlier = earlier.previous() if earlier.previous else None
        return self._on_card


class Activations:
    def __init__(self, runtime: Runtime) -> None:
        self.transfers, self._writes = runtime.service(Transfers), runtime.service(Writes)
        self._events = runtime.events
        self._pools: dict[torch.device, HostPool] = {}
        self._idle = runtime.service(IdleMemory)
        self._defaults = Limits.of(Fix.of("offload_activations"))
        self.latest: weakref.ref[_OffloadedStorage] | None = None
        self._downloading: collections.deque[weakref.ref[_OffloadedStorage]] = collections.deque()
        self._by_storage: weakref.WeakValueDictionary[tuple[int, int], _OffloadedStorage] = (
            weakref.WeakValueDictionary()
        )
        runtime.around(torch.autograd, "backward", self._backward)

    def _backward(self, backward: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        """The peak comes at its start, which may be long before it needs any of these."""
        self.release(0)
        return backward(*args, **kwargs)

    def offload(self, tensor: Tensor, limits: Limits | None = None) -> Saved | None:
        """None if the tensor is not worth moving, or cannot be moved."""
        limits = limits or self._defaults
        with self.transfers.unseen():
            if not self._is_activation(tensor) or tensor.untyped_storage().nbytes() < limits.min_bytes:
                return None
            storage = tensor.untyped_storage()
            key = storage._cdata, storages.version_of(tensor)
            offloaded = self._by_storage.get(key)
            if offloaded is None or not offloaded.is_current:
                lease = self._lease(storage, limits.fix)
                if lease is None:
                    return None
                self.release(limits.window)
                offloaded = self._by_storage[key] = _OffloadedStorage(self, storage, lease, limits.window)
                self.latest = weakref.ref(offloaded)
                self._downloading.append(self.latest)
            saved = Saved(tensor).displace(offloaded)
        self._writes.watch(storage, offloaded)
        saved.watch(self._writes, storage)
        return saved

    def park(self, tensor: Tensor, fix: Fix) -> Kept:
        """Takes the tensor off the card at once, if it can. Each call of the result uploads it as it is now."""
        with self.transfers.unseen():
            is_movable = self._is_activation(tensor) and tensor.numel() > 0
            lease = self._lease(tensor.untyped_storage(), fix) if is_movable else None
            if lease is None:
                return lambda: tensor
            download, form = lease.download(tensor.untyped_storage()), storages.geometry(tensor)
            download.finish()
        return lambda: storages.view_beside(lease.upload(download).result(), form)

    def _lease(self, storage: UntypedStorage, fix: Fix) -> Lease | None:
        if torch.cuda.is_current_stream_capturing():  # the graph would write there long after the lease has ended
            return None
        if storage.device not in self._pools:
            self._pools[storage.device] = HostPool(self.transfers, storage.device)
            self._idle.holders.append(self._pools[storage.device].let_go_of_empty_segments)
        lease = self._pools[storage.device].lease(storage.nbytes())
        if not lease.is_pinned:
            self._events.gave_way(fix, fix.target, "pinned")
        return lease

    def _is_activation(self, tensor: Tensor) -> bool:
        if not tensor.is_cuda or not storages.is_dense(tensor) or self.transfers.host.holds(tensor):
            return False
        is_weight = isinstance(tensor if tensor._base is None else tensor._base, torch.nn.Parameter)
        return not is_weight and storages.identity(tensor) not in self._writes.managed_by_fsdp

    def release(self, window: int) -> None:
        """Lets go of the oldest tensors on the card until `window` bytes of them are left."""
        held = [offloaded for offloaded in (reference() for reference in self._downloading) if offloaded is not None]
        total = sum(offloaded.size for offloaded in held)
        self._downloading.clear()
        for offloaded in held:
            if total > window:
                total -= offloaded.size
                offloaded.download.finish()
            else:
                self._downloading.append(weakref.ref(offloaded))
