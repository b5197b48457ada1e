"""Prefetches offloaded tensors in the order in which the last pass of the same kind asked for them.

A pass is an outermost module call or a backward pass. Nothing is prefetched across passes, as the script may write to
a tensor between them in ways that nobody announces.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from typing import Callable, Iterable, Iterator

import torch

from oomless import hooks
from oomless.residency.prefetcher import Order, Prefetchable, Prefetcher
from oomless.residency.transfers import Transfers
from oomless.runtime.runtime import Runtime
from oomless.runtime.targets import Targets


class _Pass(Prefetcher):
    def __init__(self, transfers: Transfers, is_backward: bool, window: int) -> None:
        super().__init__(transfers, [], window)
        self.is_backward, self.is_open = is_backward, True
        self.when_done: list[Callable[[], None]] = []

    def close(self) -> None:
        self.is_open = False
        self.cancel()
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
        self._orders: list[weakref.WeakKeyDictionary[Prefetchable, Order]] = [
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
