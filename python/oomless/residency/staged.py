"""A tensor that a loop keeps on the card: its place in host memory, its copy, and its way back."""

from __future__ import annotations

import collections

from torch import Tensor, UntypedStorage

from oomless.residency.host_memory import HostMemory
from oomless.residency.prefetcher import BATCHES_IN_WINDOW
from oomless.residency.transfers import Copy, Transfers
from oomless.runtime import storages


class Place:
    """Host memory that a loop uses. It outlasts the tensor, as each step has new gradients in the same places."""

    def __init__(self, host: HostMemory, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        self._storage = storages.WeakStorage(storage)
        self.key, self.card, self.size = storage._cdata, storage.device.index, storage.nbytes()
        self.on_host = host.on_host_like(storage, tensor)
        self.upload: Copy | None = None
        self.is_in_use = False  # it is staged, or on its way back
        self.may_prefetch = False

    def bytes_to_fetch(self) -> int:
        return int(self.size)

    def source(self) -> Tensor | None:
        is_wanted = self.may_prefetch and self.upload is None and not self.is_in_use
        return self.on_host if is_wanted and not self._storage.expired() else None

    def expect(self, upload: Copy) -> None:
        self.upload = upload

    def cancel_prefetch(self) -> None:
        self.upload = None


class Staged:
    """All of its methods are unseen."""

    def __init__(self, tensor: Tensor, place: Place, arrived: Tensor) -> None:
        self._tensor, self.place, self._arrived = tensor, place, arrived
        self.home, self.on_card = tensor.untyped_storage(), arrived.untyped_storage()
        self.is_dirty = False
        self._at_home, self._form = storages.data_of(tensor), storages.geometry(tensor)
        if storages.geometry(arrived) == self._form and not tensor.is_inference():
            storages.set_data(tensor, arrived)
        else:
            storages.rebind(tensor, self.on_card, self._form)

    def is_bound(self) -> bool:
        return storages.identity(self._tensor) == self.on_card._cdata and self.on_card.nbytes() == self.place.size

    def is_viewed(self) -> bool:
        return storages.holders(self.on_card) > self.is_bound() + 1

    def leave(self) -> Tensor | None:
        """Returns what is to be downloaded."""
        if not self.is_bound():  # the script has given it other memory
            return None
        if storages.geometry(self._tensor) == self._form and not self._tensor.is_inference():
            storages.set_data(self._tensor, self._at_home)
        else:
            storages.rebind(self._tensor, self.home)
        return self._arrived if self.is_dirty else None


class Departures:
    """Written tensors on their way back, in batches. All of its methods are unseen."""

    def __init__(self, transfers: Transfers, window: int) -> None:
        self._transfers, self._window = transfers, window
        self.places: dict[int, Place] = {}
        self._waiting: dict[Place, tuple[Tensor, UntypedStorage]] = {}
        self._started: collections.deque[tuple[Copy, list[Place]]] = collections.deque()
        self._bytes = self._waiting_bytes = 0

    def add(self, place: Place, on_card: Tensor, home: UntypedStorage) -> None:
        """Its home must not be freed before the copy has started."""
        self.places[place.key], self._waiting[place] = place, (on_card, home)
        self._bytes += place.size
        self._waiting_bytes += place.size
        if self._waiting_bytes >= self._window // BATCHES_IN_WINDOW:
            self._start()

    def _start(self) -> None:
        waiting, self._waiting, self._waiting_bytes = self._waiting, {}, 0
        copy = self._transfers.download_all(
            [on_card for on_card, _ in waiting.values()], [place.on_host for place in waiting]
        )
        self._started.append((copy, list(waiting)))

    def is_full(self) -> bool:
        return self._bytes > self._window and len(self._started) > 1

    def finish_oldest(self) -> int:
        """Returns the bytes that this frees on the card."""
        if not self._started:
            self._start()
        (copy, places), before = self._started.popleft(), self._bytes
        copy.finish()
        for place in places:
            del self.places[place.key]
            self._bytes -= place.size
            place.is_in_use = False
        return before - self._bytes
