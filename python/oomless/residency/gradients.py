"""Gradients that leave for host memory as backward finishes them, and come back to be accumulated into.

A gradient stays bound to its memory on the card until its download is over, so it is valid at every moment.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import weakref
from typing import Callable

import torch
from torch import Tensor, UntypedStorage
from torch.utils.hooks import unserializable_hook

from oomless.residency.clipping import Clipping
from oomless.residency.home import Home
from oomless.residency.host_memory import HostFullError
from oomless.residency.idle_memory import IdleMemory
from oomless.residency.prefetcher import BATCHES_IN_WINDOW
from oomless.residency.schedule import Schedule
from oomless.residency.transfers import Copy, Transfers, current_stream
from oomless.runtime import storages
from oomless.runtime.runtime import Runtime
from oomless.runtime.writes import Watcher, Writes


class _Download(Watcher):
    def __init__(self, queue: _Queue, on_card: UntypedStorage) -> None:
        self._queue, self.on_card = queue, on_card
        self.started: Copy | None = None
        self.is_current = self.may_be_repeated = True

    def copy(self) -> Copy:
        if self.started is None:
            self._queue.start()
        assert self.started is not None
        return self.started

    def before_write(self, storage: UntypedStorage) -> None:
        """As by a hook of the script's. One on another stream may still be at work when backward ends."""
        self.may_be_repeated = self.copy().is_owners_turn()
        self.is_current = False
        self.copy().finish()

    def before_collective(self, storage: UntypedStorage) -> None:
        self.before_write(storage)
        self.may_be_repeated = False


class _Queue:
    """Small gradients of one stream, which wait for each other to start their downloads as one batch."""

    def __init__(self, transfers: Transfers, stream: torch.cuda.Stream) -> None:
        self._transfers, self._stream = transfers, stream
        self._waiting: list[tuple[_Download, Tensor, Tensor]] = []  # with source and target
        self.bytes = 0

    def add(self, on_card: UntypedStorage, source: Tensor, target: Tensor) -> _Download:
        download = _Download(self, on_card)
        self._waiting.append((download, source, target))
        self.bytes += on_card.nbytes()
        return download

    def start(self) -> None:
        downloads, sources, targets = zip(*self._waiting)
        self._waiting, self.bytes = [], 0
        is_current = current_stream(self._stream.device_index) is self._stream
        with self._transfers.unseen(), contextlib.nullcontext() if is_current else torch.cuda.stream(self._stream):
            copies = self._transfers.download_all(list(sources), list(targets)).split()
        for download, copy in zip(downloads, copies):
            download.started = copy


class _Gradient(Watcher):
    """Of one parameter."""

    def __init__(self, gradients: Gradients, parameter: Tensor, on_host_full: Callable[[], None]) -> None:
        self._gradients, self._transfers, self._on_host_full = gradients, gradients.transfers, on_host_full
        self._parameter = weakref.ref(parameter)
        self.size, self.card = storages.size_of(parameter), parameter.get_device()
        self._home: Home | None = None  # kept between steps, as pinning is slow
        self._upload: Copy | None = None
        self._forecast = gradients.clipping.forecast_for(parameter)

    def _tensor(self) -> Tensor | None:
        parameter = self._parameter()
        gradient = None if parameter is None else storages.gradient_of(parameter)
        return gradient if gradient is not None and storages.is_dense(gradient) and not gradient.requires_grad else None

    def _in(self, storage: int) -> Tensor | None:
        """The gradient, if it has that storage, which it was dense to get."""
        parameter = self._parameter()
        gradient = None if parameter is None else storages.gradient_of(parameter)
        if gradient is None or gradient.requires_grad or not storages.has_storage(gradient):
            return None
        return gradient if storages.identity(gradient) == storage else None

    def _at_home(self) -> Tensor | None:
        gradient = None if self._home is None else self._in(self._home.key)
        return gradient if gradient is not None and storages.is_alone(gradient) else None

    def bytes_to_fetch(self) -> int:
        parameter = self._parameter()
        return 0 if parameter is None or storages.gradient_of(parameter) is None else self.size

    def source(self) -> Tensor | None:
        is_away = self._upload is None and self._at_home() is not None
        return self._home.on_host if self._home is not None and is_away else None

    def expect(self, upload: Copy) -> None:
        assert self._home is not None
        self._upload = upload
        self._gradients.writes.watch_own(self._home.storage, self)

    def cancel_prefetch(self) -> None:
        if self._upload is not None and self._home is not None:
            self._upload = None
            self._gradients.writes.unwatch(self._home.storage, self)

    def before_write(self, storage: UntypedStorage) -> None:
        self._upload = None

    def before_accumulation(self) -> None:
        with self._transfers.unseen():
            self._gradients.clipping.deferred.release(self._parameter())
            gradient = self._at_home()
            self._forecast.before_accumulation(is_first=gradient is None and self._tensor() is None)
            if self._home is not None and gradient is not None:
                upload = self._upload or self._transfers.upload_all([self._home.on_host], self.card)
                self._home.bind(gradient, upload.result())
            self.cancel_prefetch()
            self._gradients.schedule.ask(self)

    def download(self) -> _Download | None:
        gradient, host = self._tensor(), self._transfers.host
        if gradient is None or not gradient.is_cuda or host.holds(gradient):
            return None
        on_card = gradient.untyped_storage()
        if on_card.nbytes() != self.size:
            return None
        self.cancel_prefetch()
        if self._home is None or storages.holders(self._home.storage):  # the script has kept an earlier gradient
            try:
                self._home = Home(host, host.allocate(self.size, gradient.device), gradient)
                self.card = gradient.get_device()
            except HostFullError:
                self._on_host_full()
                return None
        queue = self._gradients.queue_of(gradient.get_device())
        download = queue.add(on_card, self._home.source_of(gradient), self._home.on_host)
        self._gradients.writes.watch_own(on_card, download)
        if queue.bytes >= self._gradients.schedule.outbound // BATCHES_IN_WINDOW:
            queue.start()
        return download

    def let_go_of_idle_home(self) -> None:
        if self._home is not None and not storages.holders(self._home.storage):
            self.cancel_prefetch()
            self._home = None

    def leave(self, download: _Download) -> bool:
        """False if the gradient is still on the card, and may be downloaded again."""
        copy = download.copy()
        copy.finish()
        self._gradients.writes.unwatch(download.on_card, download)
        gradient = self._in(download.on_card._cdata)
        if gradient is None or self._home is None:
            return True
        if not download.is_current or not storages.is_alone(gradient):
            return not download.may_be_repeated
        storages.rebind(gradient, self._home.storage)
        del gradient  # it would count as the script's
        if not self._forecast.was_shown and copy.is_owners_turn():
            private = self._gradients.clipping.deferred.keep(self._parameter(), self._forecast.show)
            if private is not None and not storages.holders(download.on_card):
                self._forecast.answer(private, download.on_card)
        return True


class Gradients:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.transfers, self.writes = runtime.service(Transfers), runtime.service(Writes)
        self.schedule, self.clipping = runtime.service(Schedule), runtime.service(Clipping)
        self._known: dict[int, _Gradient] = {}  # by parameter
        self._downloads: collections.OrderedDict[_Gradient, _Download] = collections.OrderedDict()
        self._bytes = 0
        self._left_behind: dict[_Gradient, None] = {}
        self._queues: dict[int, _Queue] = {}  # by stream
        runtime.service(IdleMemory).holders.append(self._let_go_of_idle_homes)

    def queue_of(self, card: int) -> _Queue:
        stream = current_stream(card)
        if id(stream) not in self._queues:
            self._queues[id(stream)] = _Queue(self.transfers, stream)
        return self._queues[id(stream)]

    def _let_go_of_idle_homes(self) -> None:
        for gradient in list(self._known.values()):
            if gradient not in self._downloads:
                gradient.let_go_of_idle_home()

    def offload(self, parameter: Tensor, on_host_full: Callable[[], None]) -> None:
        known = self._known.get(id(parameter))
        if known is not None:
            return
        gradient = self._known[id(parameter)] = _Gradient(self, parameter, on_host_full)
        forget = weakref.finalize(parameter, self._forget, id(parameter))
        scripts = dict(parameter._post_accumulate_grad_hooks or {})
        before = parameter.register_hook(unserializable_hook(functools.partial(self._before_accumulation, gradient)))
        after = parameter.register_post_accumulate_grad_hook(functools.partial(self._after_accumulation, gradient))
        for key in scripts:  # they run later, so that what they write is announced
            parameter._post_accumulate_grad_hooks[key] = parameter._post_accumulate_grad_hooks.pop(key)
        for undo in (forget.detach, before.remove, after.remove):
            self._runtime.on_close(undo)

    def _forget(self, parameter_id: int) -> None:
        del self._known[parameter_id]
        self.clipping.deferred.forget(parameter_id)

    def _before_accumulation(self, gradient: _Gradient, _incoming: Tensor) -> None:
        self.schedule.at_end_of_backward(self._finish_all)
        self._left_behind[gradient] = None  # under autograd.grad, no accumulation follows
        gradient.before_accumulation()

    def _after_accumulation(self, gradient: _Gradient, _parameter: Tensor) -> None:
        with self.transfers.unseen():
            if gradient in self._downloads:
                self._finish(gradient)
            while self._downloads and self._bytes + gradient.size > self.schedule.outbound:
                self._finish_oldest_batch()
            self._left_behind.pop(gradient, None)
            download = gradient.download()
            if download is not None:
                self._downloads[gradient] = download
                self._bytes += gradient.size

    def _finish(self, gradient: _Gradient) -> None:
        self._bytes -= gradient.size
        if not gradient.leave(self._downloads.pop(gradient)):
            self._left_behind[gradient] = None

    def _finish_oldest_batch(self) -> None:
        """Its copies end together, and the host is quicker at one job than at several by turns."""
        done = next(iter(self._downloads.values())).copy().done
        for gradient, download in list(self._downloads.items()):
            if download.started is None or download.started.done is not done:
                break
            self._finish(gradient)

    def _finish_all(self) -> None:
        with self.transfers.unseen(), torch.no_grad():
            for gradient in list(self._downloads):
                self._finish(gradient)
            left, self._left_behind = self._left_behind, {}
            for gradient in left:
                download = gradient.download()
                if download is not None:
                    gradient.leave(download)
