"""Writes to an offloaded gradient that wait until it is next on the card, so that it need not cross the link for them.

Only a gradient that nothing but its parameter holds can wait. Python then reaches it through `.grad` alone, which makes
the writes first, on any thread. So does every entrance to code that would not ask `.grad`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import sys
import threading
import weakref
from typing import Callable, Iterator, List

import torch
from torch import Tensor
from torch.nn import Parameter

from oomless import hooks
from oomless.residency.transfers import Transfers, current_stream
from oomless.runtime import storages
from oomless.runtime.foreign import Foreign
from oomless.runtime.runtime import Runtime
from oomless.runtime.writes import Writes

Write = Callable[[List[Tensor]], object]

_ENTRANCES = (
    (torch.autograd, "backward"),
    (torch.jit.ScriptFunction, "__call__"),
    (torch._C.ScriptMethod, "__call__"),
    (torch.cuda.CUDAGraph, "capture_begin"),
    (torch.cuda.CUDAGraph, "replay"),
)


class Reader(enum.Enum):
    """Who asks for `.grad` on a thread."""

    SCRIPT = enum.auto()
    OPTIMIZER = enum.auto()  # PyTorch's own, on the stream that steps
    WATCHED = enum.auto()  # code whose every use of a tensor is seen first


class _Thread(threading.local):
    reader = Reader.SCRIPT


@dataclasses.dataclass
class Private:
    """A gradient that the script has not been given since it went to the host."""

    parameter: weakref.ref[Tensor]
    gradient: Tensor
    stream: torch.cuda.Stream
    on_shown: Callable[[], None]
    owed: list[Write] = dataclasses.field(default_factory=list)


def _references(private: Private) -> tuple[int, ...]:
    gradient = private.gradient
    in_python = sys.getrefcount(gradient), weakref.getweakrefcount(gradient)
    return (*in_python, gradient._use_count(), storages.holders(gradient.untyped_storage()))


def _references_when_alone() -> tuple[int, ...]:
    """They differ between versions of Python and PyTorch."""
    with torch.inference_mode(False):
        probe = Parameter(torch.zeros(1, device="cpu"))
        probe.grad = torch.zeros(1, device="cpu")
    return _references(Private(weakref.ref(probe), storages.gradient_of(probe), None, lambda: None))


class Deferred:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._transfers, self._writes = runtime.service(Transfers), runtime.service(Writes)
        self._by_parameter: dict[int, Private] = {}
        self._by_gradient: dict[int, Private] = {}
        self._alone: tuple[int, ...] | None = None
        self._thread, self._lock = _Thread(), threading.RLock()
        self._late: set[torch.cuda.Stream] = set()  # with writes that the script takes for long issued
        self._may_owe = False

    def _install(self) -> None:
        self._alone = _references_when_alone()
        self._runtime.on_close(hooks.around_reads(Parameter, "grad", self._read).remove)
        self._runtime.on_close(self.pay_all)
        self._runtime.service(Foreign).on_entry.append(self.pay_all)
        for owner, name in _ENTRANCES:
            self._runtime.around(owner, name, self._enter)

    def keep(self, parameter: Tensor, on_shown: Callable[[], None]) -> Private | None:
        """For a gradient that has just gone to the host. None if anything else holds it."""
        if type(parameter) is not Parameter or not hasattr(Tensor, "_use_count"):
            return None
        if self._alone is None:
            self._install()
        stream = current_stream(parameter.get_device())
        private = Private(weakref.ref(parameter), storages.gradient_of(parameter), stream, on_shown)
        if type(private.gradient) is not Tensor or _references(private) != self._alone:
            return None
        self._by_parameter[id(parameter)] = self._by_gradient[id(private.gradient)] = private
        return private

    def forget(self, parameter_id: int) -> None:
        """For a parameter that is gone."""
        private = self._by_parameter.pop(parameter_id, None)
        if private is not None:
            del self._by_gradient[id(private.gradient)]

    def find(self, gradient: Tensor) -> Private | None:
        return self._by_gradient.get(id(gradient))

    def owing(self) -> set[int]:
        """The storages that are still to be written."""
        with self._lock:
            return {storages.identity(private.gradient) for private in self._by_parameter.values() if private.owed}

    def defer(self, private: Private, write: Write) -> None:
        private.owed.append(write)
        self._may_owe = True

    def pay(self, private: Private) -> None:
        """Makes the writes, wherever the gradient is now."""
        with self._lock:
            owed, private.owed = private.owed, []
            parameter = private.parameter()
            if not owed or parameter is None:
                return
            with self._transfers.unseen(), torch.no_grad():
                if storages.gradient_of(parameter) is not private.gradient:
                    return
                self._writes.announce(private.gradient)
                with _on_stream(private.stream):
                    for write in owed:
                        write([private.gradient])
            self._late.add(current_stream(private.stream.device_index))

    def release(self, parameter: Tensor | None) -> Private | None:
        """After this the gradient is as it would be without a plan."""
        with self._lock:
            private = self._by_parameter.get(id(parameter))
            if private is not None:
                if private.owed:
                    self.pay(private)
                self.forget(id(parameter))
        return private

    def show(self, private: Private) -> None:
        self.release(private.parameter())
        private.on_shown()

    def pay_all(self) -> None:
        if torch.cuda._is_in_bad_fork():
            return
        if self._may_owe:
            with self._lock:
                for private in list(self._by_parameter.values()):
                    self.pay(private)
                self._may_owe = False
        self._catch_up()

    def _catch_up(self) -> None:
        """The script may have ordered its other streams after the writes at the time that it asked for them."""
        if self._late:
            with self._lock:
                while self._late:
                    self._late.pop().synchronize()

    @contextlib.contextmanager
    def read_by(self, reader: Reader) -> Iterator[None]:
        """No other thread can make the writes meanwhile."""
        with self._lock:
            before, self._thread.reader = self._thread.reader, reader
            try:
                yield
            finally:
                self._thread.reader = before
                if reader is Reader.WATCHED and before is not Reader.WATCHED:
                    self._show_what_has_escaped()

    def _show_what_has_escaped(self) -> None:
        with torch._C.DisableTorchFunction():
            escaped = [private for private in self._by_parameter.values() if _references(private) != self._alone]
        for private in escaped:
            self.show(private)
        if escaped:
            self._catch_up()

    def _read(self, read: Callable[[Tensor], object], parameter: Tensor) -> object:
        reader = self._thread.reader
        if reader is not Reader.WATCHED:
            private = self.release(parameter)
            if private is not None:
                private.on_shown()
            if reader is Reader.SCRIPT:
                self._catch_up()
        return read(parameter)

    def _enter(self, call: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        self.pay_all()
        return call(*args, **kwargs)


@contextlib.contextmanager
def _on_stream(stream: torch.cuda.Stream) -> Iterator[None]:
    """In order with the current one."""
    current = current_stream(stream.device_index)
    if current is stream:
        yield
        return
    stream.wait_stream(current)
    with torch.cuda.stream(stream):
        yield
    current.wait_stream(stream)
