"""Keeps what a module saves for backward in pinned host memory, and fetches it ahead of its use.

Whole storages are moved, so that views come back with their strides and alignment. At most `window` bytes are on
their way out between calls, and as many on their way back.
"""

from __future__ import annotations

import collections
import functools
import weakref
from typing import Any, Callable

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from oomless.fixes import EXERCISE, Fix, _calls, _saving, _transfer

_SMALLEST = 1 if EXERCISE else 2**20  # as in src/plan/memory_model.cpp
_DEFAULT_WINDOW = 256 * 2**20


class _Stored:
    """One storage on the host, shared by every saved view of it."""

    def __init__(self, tensor: Any, previous: _Stored | None) -> None:
        storage = tensor.untyped_storage()
        self.size: int = storage.nbytes()
        self.source = StorageWeakRef(storage)
        self._previous = weakref.ref(previous) if previous else lambda: None
        self._device = tensor.device
        self._host = _transfer.pinned_bytes(self.size)
        self._leaving = _transfer.send(_saving.view_of(storage, torch.uint8), self._host)
        self._original: _saving.Kept | None = _saving.keep(tensor, None)
        self._arriving: _transfer.Copy | None = None
        self._returned: Any = None

    def let_go(self) -> None:
        original, self._original = self._original, None
        self._leaving.finish()
        if original is not None:
            original()  # raises if it was changed while the copy was under way

    def _request(self) -> None:
        if self._arriving is None:
            self._arriving = _transfer.fetch(self._host, self._device, self._leaving.done)

    def view(self, geometry: tuple[Any, ...], window: int) -> Any:
        if self._returned is None:
            _release(0)
            self._request()
            assert self._arriving is not None
            self._returned = self._arriving.finish()
            self._request_earlier(window)
        return _saving.view_of(self._returned.untyped_storage(), *geometry)

    def _request_earlier(self, window: int) -> None:
        """Backward needs tensors in about the reverse of the order in which they were saved."""
        earlier = self._previous()
        while earlier is not None and earlier.size <= window:
            window -= earlier.size
            earlier._request()
            earlier = earlier._previous()


_leaving: collections.deque[weakref.ref[_Stored]] = collections.deque()
_by_storage: weakref.WeakValueDictionary[tuple[int, int], _Stored] = weakref.WeakValueDictionary()
_latest: Callable[[], _Stored | None] = lambda: None  # noqa: E731


def _release(window: int) -> None:
    """Lets go of the oldest tensors on the card until `window` bytes of them are left."""
    held = [stored for stored in (reference() for reference in _leaving) if stored is not None]
    total = sum(stored.size for stored in held)
    _leaving.clear()
    for stored in held:
        if total > window:
            total -= stored.size
            stored.let_go()
        else:
            _leaving.append(weakref.ref(stored))


def _is_worth_moving(tensor: Any) -> bool:
    base = tensor if tensor._base is None else tensor._base
    if isinstance(base, torch.nn.Parameter) or not tensor.is_cuda or not _saving.is_dense(tensor):
        return False
    return bool(tensor.untyped_storage().nbytes() >= _SMALLEST)


def _pack(window: int, tensor: Any) -> _saving.Kept | None:
    global _latest
    if not _is_worth_moving(tensor):
        return None
    # The weak reference in _Stored keeps another storage from getting this identity.
    key = (tensor.untyped_storage()._cdata, tensor._version)
    stored = _by_storage.get(key)
    if stored is None:
        _release(window)
        stored = _by_storage[key] = _Stored(tensor, _latest())
        _latest = weakref.ref(stored)
        _leaving.append(_latest)
    return functools.partial(stored.view, _saving.geometry(tensor), window)


def install(fix: Fix) -> None:
    window = 4096 if EXERCISE else fix.options.get("window", _DEFAULT_WINDOW)

    def offloading(module: Any, call: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
        if not torch.is_grad_enabled() or not _saving.only_moves(_saving.innermost()):
            return call(*args, **kwargs)
        with _saving.Hooks(functools.partial(_pack, window), moves=True):
            result = call(*args, **kwargs)
        _release(window)
        return result

    _calls.around(fix, offloading, _calls.OFFLOAD)
