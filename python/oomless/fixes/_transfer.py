"""Copies between the card and pinned host memory, on side streams.

Card memory is only ever allocated and freed on the script's stream, which waits for a copy before it lets go. So the
allocator can reuse a block at once, and the peak does not depend on how far the host runs ahead of the card.
"""

from __future__ import annotations

import collections
import functools
from typing import Any

import torch

from oomless.fixes import _saving

_ALIGNMENT = 512
_LARGEST_SLAB = 256 * 2**20


@functools.lru_cache(maxsize=None)
def _stream(device: Any, outbound: bool) -> Any:
    return torch.cuda.Stream(device)


class Copy:
    """A copy under way. It holds the tensor on the card until the script's stream has been told to wait."""

    def __init__(self, on_card: Any, on_host: Any, outbound: bool, after: Any = None) -> None:
        self._on_card = None
        self._owner = torch.cuda.current_stream(on_card.device)
        side = _stream(on_card.device, outbound)
        side.wait_stream(self._owner)
        if after is not None:
            side.wait_event(after)
        target, source = (on_host, on_card) if outbound else (on_card, on_host)
        with torch.cuda.stream(side), torch.no_grad():
            target.copy_(source, non_blocking=True)
        self.done = side.record_event()
        self._on_card = on_card

    def finish(self) -> Any:
        """The tensor on the card, safe to use or to drop. Only the first call returns it."""
        on_card, self._on_card = self._on_card, None
        if on_card is not None:
            self._owner.wait_event(self.done)
            user = torch.cuda.current_stream(on_card.device)
            if user != self._owner:
                user.wait_event(self.done)
                on_card.record_stream(user)
        return on_card

    def __del__(self) -> None:
        if self._on_card is not None:
            self._owner.wait_event(self.done)


def send(on_card: Any, on_host: Any) -> Copy:
    return Copy(on_card, on_host, outbound=True)


def fetch(on_host: Any, device: Any, after: Any = None) -> Copy:
    """`after` is the event of the copy that wrote `on_host`."""
    with torch.inference_mode(False):
        on_card = torch.empty_strided(on_host.shape, on_host.stride(), dtype=on_host.dtype, device=device)
        return Copy(on_card, on_host, outbound=False, after=after)


def pinned_bytes(count: int) -> Any:
    with torch.inference_mode(False):
        return torch.empty(count, dtype=torch.uint8, device="cpu", pin_memory=True)


class _Slabs:
    """PyTorch rounds each pinned allocation up to a power of two, so lasting tensors share such allocations."""

    def __init__(self) -> None:
        self._remainders: collections.deque[Any] = collections.deque(maxlen=8)
        self._taken = 0

    def take(self, count: int) -> Any:
        padded = -(-max(count, 1) // _ALIGNMENT) * _ALIGNMENT
        self._taken += padded
        index = next((n for n, (slab, used) in enumerate(self._remainders) if slab.nbytes() - used >= padded), -1)
        if index < 0:
            wanted = max(padded, min(self._taken, _LARGEST_SLAB))
            self._remainders.append((pinned_bytes(1 << (wanted - 1).bit_length()).untyped_storage(), 0))
        slab, used = self._remainders[index]
        self._remainders[index] = (slab, used + padded)
        return slab[used : used + count]  # a storage of its own, so that saving it saves no more


_slabs = _Slabs()


def pinned_like(tensor: Any) -> Any:
    """Lasting host memory with the tensor's shape and order of dimensions."""
    strides = torch.empty_like(tensor, device="meta").stride()
    with torch.inference_mode(False):
        return _saving.view_of(_slabs.take(size_of(tensor)), tensor.dtype, 0, tensor.shape, strides)


def size_of(tensor: Any) -> int:
    return int(tensor.numel() * tensor.element_size())
