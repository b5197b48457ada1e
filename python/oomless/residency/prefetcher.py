"""Uploads tensors a fixed number of bytes ahead of their use, in the order in which they are expected."""

from __future__ import annotations

import contextlib
import weakref
from typing import Iterable, List, Protocol

from torch import Tensor

from oomless.residency.transfers import Copy, Transfers

# Starting copies costs the host as much as one of them, so they start in batches of this share of the window.
BATCHES_IN_WINDOW = 4


class Prefetchable(Protocol):
    card: int

    def bytes_to_fetch(self) -> int: ...
    def source(self) -> Tensor | None:
        """In host memory; None if there is nothing to upload."""

    def expect(self, upload: Copy) -> None: ...
    def cancel_prefetch(self) -> None: ...


Order = List["weakref.ref[Prefetchable]"]


def prefetch(transfers: Transfers, items: Iterable[Prefetchable]) -> None:
    """Unseen. They are distinct."""
    wanting: list[Prefetchable] = []
    sources: list[Tensor] = []
    elsewhere: list[Prefetchable] = []
    for item in items:
        if wanting and item.card != wanting[0].card:
            elsewhere.append(item)
        elif (source := item.source()) is not None:
            wanting.append(item)
            sources.append(source)
    if wanting:
        for item, upload in zip(wanting, transfers.upload_all(sources, wanting[0].card).split()):
            item.expect(upload)
    if elsewhere:
        prefetch(transfers, elsewhere)


class Prefetcher:
    """It holds `window` bytes at most, or one item that is larger."""

    def __init__(self, transfers: Transfers, expected: Order, window: int) -> None:
        self._transfers, self.expected = transfers, expected
        self.asked: Order = []
        self._window = window
        self._position = self._frontier = self._bytes = 0
        self._refill_at = 0  # bytes that are left ahead
        self._ahead: dict[Prefetchable, tuple[int, int]] = {}  # its last position before the frontier, and its bytes

    def advance(self, item: Prefetchable) -> None:
        """The item has just been fetched. It keeps its copy if it comes again within the window."""
        reference, position, ahead = weakref.ref(item), self._position, self._ahead
        self.asked.append(reference)
        skipped: Iterable[Prefetchable] = ()
        if position < self._frontier and self.expected[position] is reference:
            self._position = position + 1
            if ahead[item][0] == position:
                self._bytes -= ahead.pop(item)[1]
        else:
            skipped = self._skip_to(reference)
        if self._bytes <= self._refill_at or self._position >= self._frontier:
            self._fill()
        if item not in ahead:
            item.cancel_prefetch()
        for other in skipped:
            if other not in ahead:
                other.cancel_prefetch()

    def _skip_to(self, reference: weakref.ref[Prefetchable]) -> list[Prefetchable]:
        """Returns what was prefetched on the way there."""
        with contextlib.suppress(ValueError):
            self._position = self.expected.index(reference, self._position) + 1
        self._frontier = max(self._position, self._frontier)
        skipped = [item for item, (last, _) in self._ahead.items() if last < self._position]
        for item in skipped:
            self._bytes -= self._ahead.pop(item)[1]
        return skipped

    def _fill(self) -> None:
        ahead, expected, frontier, held = self._ahead, self.expected, self._frontier, self._bytes
        batches: list[list[Prefetchable]] = []
        batch_bytes, full_at = self._window // BATCHES_IN_WINDOW, 0
        while frontier < len(expected):
            item = expected[frontier]()
            if item in ahead:
                ahead[item] = frontier, ahead[item][1]
            elif item is not None:
                size = item.bytes_to_fetch()
                if held and held + size > self._window:
                    # Nothing can start before there is room for this one.
                    self._refill_at = max(self._window - max(size, batch_bytes), 0)
                    break
                if held >= full_at:  # a batch's first tensor waits for its last
                    batches.append([])
                    full_at = held + batch_bytes
                ahead[item] = frontier, size
                held += size
                batches[-1].append(item)
            frontier += 1
        else:
            self._refill_at = -1
        self._frontier, self._bytes = frontier, held
        if batches:
            with self._transfers.unseen():
                for batch in batches:
                    prefetch(self._transfers, batch)

    def cancel(self) -> None:
        """The next `advance` starts again from here, with half the window: that may be cancelled too."""
        if self._ahead:
            self._window //= 2
        for item in self._ahead:
            item.cancel_prefetch()
        self._ahead.clear()
        self._frontier, self._bytes = self._position, 0
