"""Prefetches offloaded tensors in the order in which the last pass of the same kind asked for them.

A pass is an outermost module call or a backward pass. Nothing is prefetched across passes, as the script may write to
a tensor between them in ways that nobody announces.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from typing import Callable, Iterable, Iterator, Protocol

import torch
from torch import Tensor

from oomless import hooks
from oomless.residency.home import Home
from oomless.residency.transfers import Copy, Transfers
from oomless.runtime.runtime import Runtime
from oomless.runtime.targets import Targets

# Starting copies costs the host as much as one of them, so they start in batches of this share of the window.
BATCHES_IN_WINDOW = 4


class Prefetchable(Protocol):
    def bytes_to_fetch(self) -> int: ...
    def source(self) -> Home | None:
        """None if there is nothing to upload."""

    def expect(self, upload: Copy) -> None: ...
    def cancel_prefetch(self) -> None: ...


def prefetch(transfers: Transfers, items: Iterable[Prefetchable]) -> None:
    """Unseen. They are distinct."""
    by_card: dict[torch.device, tuple[list[Prefetchable], list[Tensor]]] = {}
    for item in items:
        home = item.source()
        if home is not None:
            wanting, sources = by_card.setdefault(home.device, ([], []))
            wanting.append(item)
            sources.append(home.on_host)
    for device, (wanting, sources) in by_card.items():
        for item, upload in zip(wanting, transfers.upload_all(sources, device).split()):
            item.expect(upload)


class _Pass:
    def __init__(self, transfers: Transfers, is_backward: bool, window: int) -> None:
        self._transfers, self.is_backward, self.is_open = transfers, is_backward, True
        self._window, self._batch_bytes = window, window // BATCHES_IN_WINDOW
        self.asked: list[weakref.ref[Prefetchable]] = []
        self.expected: list[weakref.ref[Prefetchable]] = []
        self.when_done: list[Callable[[], None]] = []
        self._position = self._frontier = self._bytes = 0
        self._ahead: dict[Prefetchable, int] = {}  # how often each comes between position and frontier
        self._sizes: dict[Prefetchable, int] = {}

    def advance(self, item: Prefetchable) -> None:
        reference, position, passed = weakref.ref(item), self._position, [item]
        self.asked.append(reference)
        if position < self._frontier and self.expected[position] is reference:
            self._position += 1
            self._leave_behind(item)
        else:
            passed += self._skip_to(reference)
        if self._position >= self._frontier or self._bytes + self._batch_bytes <= self._window:
            self._frontier = max(self._position, self._frontier)
            with self._transfers.unseen():
                self._fill_window()
        for earlier in passed:
            if earlier not in self._ahead:
                earlier.cancel_prefetch()

    def _skip_to(self, reference: weakref.ref[Prefetchable]) -> list[Prefetchable]:
        """Returns what was prefetched on the way there."""
        start = self._position
        with contextlib.suppress(ValueError):
            self._position = self.expected.index(reference, start) + 1
        references = self.expected[start : min(self._position, self._frontier)]
        skipped = [item for item in (reference() for reference in references) if item is not None]
        for item in skipped:
            self._leave_behind(item)
        return skipped

    def _leave_behind(self, item: Prefetchable) -> None:
        times = self._ahead.pop(item)
        if times > 1:
            self._ahead[item] = times - 1
        else:
            self._bytes -= self._sizes.pop(item)

    def _fill_window(self) -> None:
        ahead, expected = self._ahead, self.expected
        batch: list[Prefetchable] = []
        full_at = self._bytes + self._batch_bytes
        while self._frontier < len(expected):
            item = expected[self._frontier]()
            if item in ahead:
                ahead[item] += 1
            elif item is not None:
                size = item.bytes_to_fetch()
                if self._bytes and self._bytes + size > self._window:
                    break
                if batch and self._bytes >= full_at:  # its first tensor waits for its last
                    prefetch(self._transfers, batch)
                    batch, full_at = [], self._bytes + self._batch_bytes
                ahead[item], self._sizes[item] = 1, size
                self._bytes += size
                batch.append(item)
            self._frontier += 1
        if batch:
            prefetch(self._transfers, batch)

    def close(self) -> None:
        self.is_open = False
        for item in self._ahead:
            item.cancel_prefetch()
        self._ahead.clear()
        self._sizes.clear()
        for action in self.when_done:
            action()


class _Thread(threading.local):
    current: _Pass | None = None


class Schedule:
    def __init__(self, runtime: Runtime) -> None:
        self.window = 0  # bytes that may be prefetched, though one tensor always is
        self.outbound = 0  # bytes of gradients that may be leaving; a forward pass has their room too
        self._transfers, self._thread = runtime.service(Transfers), _Thread()
        self._backward_passes: list[_Pass] = []
        # By the first tensor that a forward pass, or a backward pass, asked for.
        self._orders: list[weakref.WeakKeyDictionary[Prefetchable, list[weakref.ref[Prefetchable]]]] = [
            weakref.WeakKeyDictionary() for _ in range(2)
        ]
        runtime.service(Targets).around_outermost_calls.append(self._forward_pass)
        runtime.on_close(hooks.inside_optimizer_steps(hooks.Order.PLAN, self._step).remove)
        runtime.on_close(self._end_failed_backward_passes)

    def ask(self, item: Prefetchable) -> None:
        """The item has just been fetched. It stays on the card if the pass is soon to ask for it again."""
        current = self._current()
        if current is None:
            return item.cancel_prefetch()
        if not current.asked:
            current.expected = self._orders[current.is_backward].get(item, [])
        current.advance(item)

    def ask_all(self, items: Iterable[Prefetchable]) -> None:
        """As `ask` for each."""
        current = self._current()
        for item in items:
            if current is None or not current.asked:
                self.ask(item)
            else:
                current.advance(item)

    def at_end_of_backward(self, action: Callable[[], None]) -> None:
        current = self._current()
        assert current is not None
        if action not in current.when_done:
            current.when_done.append(action)

    def _current(self) -> _Pass | None:
        current = self._thread.current
        if current is not None and current.is_open and (current.is_backward or not is_in_backward()):
            return current
        if not is_in_backward():
            return None
        started = self._thread.current = _Pass(self._transfers, True, self.window)
        self._backward_passes.append(started)
        torch.autograd.Variable._execution_engine.queue_callback(functools.partial(self._end, started))
        return started

    def _end(self, ended: _Pass) -> None:
        if ended.is_open:
            if ended.is_backward:
                self._backward_passes.remove(ended)
            ended.close()
            first = ended.asked[0]() if ended.asked else None
            if first is not None:
                self._orders[ended.is_backward][first] = ended.asked

    def _end_failed_backward_passes(self) -> None:
        for failed in [] if is_in_backward() else list(self._backward_passes):
            self._end(failed)

    @contextlib.contextmanager
    def _forward_pass(self) -> Iterator[None]:
        if is_in_backward():  # the script's own checkpointing
            yield
            return
        self._end_failed_backward_passes()
        started = self._thread.current = _Pass(self._transfers, False, self.window + self.outbound)
        try:
            yield
        finally:
            self._end(started)

    def _step(self, step: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        self._end_failed_backward_passes()
        return step(*args, **kwargs)


def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)
