"""Pinned host memory for tensors that come and go with each pass.

PyTorch's allocator would round each up to a power of two, keep the buffers of every shape apart, and take more while
the host runs ahead of the card. Here tensors lie one after the other in segments, and the streams order their reuse.
"""

from __future__ import annotations

import contextlib
import threading

import torch
from torch import Tensor, UntypedStorage

from oomless.residency.host_memory import HostFullError
from oomless.residency.transfers import Copy, Event, Transfers

_ALIGNMENT, _LARGEST_GROWTH, _POOL_PER_GROWTH = 256, 256 << 20, 16


class _Segment:
    def __init__(self, on_host: Tensor, device: torch.device, pinned: UntypedStorage | None) -> None:
        self.on_host, self.device, self.pinned = on_host, device, pinned
        self.size: int = on_host.numel()
        self.used = 0
        self.leases: set[int] = set()
        self.last_upload: Event | None = None  # one stream has them all, so it stands for the earlier ones


class Lease:
    """A place in the pool, for as long as this object lives."""

    def __init__(self, transfers: Transfers, segment: _Segment, count: int) -> None:
        self._transfers, self._segment, self._begin, self._count = transfers, segment, segment.used, count
        segment.used += _aligned(count)
        segment.leases.add(id(self))
        self.is_pinned = segment.pinned is not None

    def __del__(self) -> None:
        self._segment.leases.discard(id(self))

    def _bytes(self) -> Tensor:
        with self._transfers.unseen():
            return self._segment.on_host.narrow(0, self._begin, self._count)

    def download(self, storage: UntypedStorage) -> Copy:
        return self._transfers.download(storage, self._bytes(), self._segment.last_upload)

    def upload(self, download: Copy) -> Copy:
        copy = self._transfers.upload(self._bytes(), self._segment.device, download.done)
        self._segment.last_upload = copy.done
        return copy


class HostPool:
    """Of one card."""

    def __init__(self, transfers: Transfers, device: torch.device) -> None:
        self._transfers, self._device = transfers, device
        self._segments: list[_Segment] = []
        self._lock = threading.RLock()

    def lease(self, count: int) -> Lease:
        with self._lock:
            return Lease(self._transfers, self._with_room(count) or self._grow(_aligned(count)), count)

    def let_go_of_empty_segments(self) -> None:
        with self._lock:
            self._segments = [segment for segment in self._segments if segment.leases]

    def _with_room(self, count: int) -> _Segment | None:
        for segment in self._segments:
            if not segment.leases:
                segment.used = 0
            if segment.used + count <= segment.size:
                return segment
        return None

    def _grow(self, count: int) -> _Segment:
        host, before = self._transfers.host, len(self._segments)
        # Those that are empty were made for smaller shapes, which can use the new ones too.
        self.let_go_of_empty_segments()
        if len(self._segments) < before:
            host.sweep()
        growth = min(sum(segment.size for segment in self._segments) // _POOL_PER_GROWTH, _LARGEST_GROWTH)
        size, pinned = count * max(growth // count, 1), None
        with contextlib.suppress(HostFullError):
            pinned = host.allocate(size, self._device)
        on_host = self._transfers.pinned(size) if pinned is None else host.on_host(pinned)
        self._segments.append(_Segment(on_host, self._device, pinned))
        return self._segments[-1]


def _aligned(count: int) -> int:
    return -(-count // _ALIGNMENT) * _ALIGNMENT
