"""Copies between the card and pinned host memory, on side streams.

Card memory is only ever allocated and freed on the script's stream, which waits for a copy before it lets go. So the
allocator can reuse a block at once, and the peak does not depend on how far the host runs ahead of the card.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from typing import ContextManager

import torch
from torch import Tensor, UntypedStorage
from torch._C import _CudaEventBase as Event

from oomless.residency.host_memory import HostMemory
from oomless.runtime import interposer, storages
from oomless.runtime.pause import Pause
from oomless.runtime.runtime import Runtime
from oomless.runtime.saving import Kept

# torch.cuda's own functions and events wrap these, at several times the cost.
_current_stream, _set_stream = torch._C._cuda_getCurrentStream, torch._C._cuda_setStream
_empty_like = torch._C._VariableFunctions.empty_like  # past the hook in offload_tensors.py


@functools.lru_cache(maxsize=None)
def _stream(stream_id: int, device_index: int, device_type: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(stream_id=stream_id, device_index=device_index, device_type=device_type)


@functools.lru_cache(maxsize=None)
def _device(card: int) -> torch.device:
    return torch.device("cuda", card)


def current_stream(card: int) -> torch.cuda.Stream:
    """The same object for the same stream."""
    return _stream(*_current_stream(card))


class _Batch:
    """Copies that began together. The stream that started them has to wait for them only once."""

    __slots__ = ("card", "done", "is_awaited", "owner")

    def __init__(self, card: int, owner: tuple[int, int, int], done: Event) -> None:
        self.card, self.owner, self.done, self.is_awaited = card, owner, done, False

    def hold_owner(self) -> None:
        self.done.wait(_stream(*self.owner))
        self.is_awaited = True


class Copy:
    """Copies under way. It holds their bytes on the card until the script's stream has been told to wait."""

    __slots__ = ("_batch", "_on_card", "done")

    def __init__(self, on_card: list[Tensor], batch: _Batch) -> None:
        self._on_card, self._batch, self.done = on_card, batch, batch.done

    def is_owners_turn(self) -> bool:
        """Whether the stream that started the copy is the current one."""
        return _current_stream(self._batch.card) == self._batch.owner

    def finish(self) -> list[Tensor]:
        """The first call returns the bytes on the card, safe to use or to drop."""
        on_card, self._on_card = self._on_card, []
        if on_card:
            batch = self._batch
            if not batch.is_awaited:
                batch.hold_owner()
            if _current_stream(batch.card) != batch.owner:
                user = current_stream(batch.card)
                self.done.wait(user)
                for tensor in on_card:
                    tensor.record_stream(user)
        return on_card

    def result(self) -> Tensor:
        return self.finish()[0]

    def split(self) -> list[Copy]:
        """One for each tensor, so that each can leave the card by itself."""
        on_card, self._on_card = self._on_card, []
        return [Copy([tensor], self._batch) for tensor in on_card]

    def __del__(self) -> None:
        if self._on_card and not self._batch.is_awaited:
            self._batch.hold_owner()


class _Unseen:
    """Moving a tensor is no part of the script's arithmetic, and no write."""

    __slots__ = ("_bypassed", "_depth", "_pause", "_plain", "_without_inference")

    def __init__(self, pause: Pause) -> None:
        self._pause, self._depth = pause, 0
        self._bypassed, self._plain = interposer.bypassed(), torch._C.DisableTorchFunction()
        self._without_inference: contextlib.ExitStack | None = None

    def __enter__(self) -> None:
        self._depth += 1
        if self._depth == 1:
            self._pause.pauses += 1
            self._bypassed.__enter__()
            self._plain.__enter__()
            if torch.is_inference_mode_enabled():
                self._without_inference = stack = contextlib.ExitStack()
                stack.enter_context(torch.inference_mode(False))
                stack.enter_context(torch.no_grad())

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._depth -= 1
        if not self._depth:
            if self._without_inference is not None:
                with interposer.staying_as_it_is():
                    self._without_inference.close()
                self._without_inference = None
            self._plain.__exit__(None, None, None)
            self._bypassed.__exit__(None, None, None)
            self._pause.pauses -= 1


class _Thread(threading.local):
    def __init__(self, pause: Pause) -> None:
        self.unseen = _Unseen(pause)


class Transfers:
    def __init__(self, runtime: Runtime) -> None:
        self.host = runtime.service(HostMemory)
        self._thread = _Thread(runtime.service(Pause))
        self._streams: dict[tuple[int, bool], tuple[torch.cuda.Stream, tuple[int, int, int]]] = {}

    def unseen(self) -> ContextManager[None]:
        return self._thread.unseen

    def _start(self, on_card: list[Tensor], on_host: list[Tensor], outbound: bool, after: Event | None) -> Copy:
        """They are on one card."""
        card = on_card[0].get_device()
        if torch._C._cuda_getDevice() != card:
            with torch.cuda.device(card):
                return self._start(on_card, on_host, outbound, after)
        if (card, outbound) not in self._streams:
            made = torch.cuda.Stream()
            self._streams[card, outbound] = made, (made.stream_id, made.device_index, made.device_type)
        (side, side_id), owner_id, event = self._streams[card, outbound], _current_stream(card), Event()
        event.record(_stream(*owner_id))
        event.wait(side)
        if after is not None:
            after.wait(side)
        _set_stream(*side_id)
        try:
            for target, source in zip(on_host, on_card) if outbound else zip(on_card, on_host):
                target.copy_(source, True)  # without blocking
        finally:
            _set_stream(*owner_id)
        event.record(side)  # the wait above stays one for the earlier record
        return Copy(on_card, _Batch(card, owner_id, event))

    def download(self, storage: UntypedStorage, on_host: Tensor, after: Event | None = None) -> Copy:
        """`after` ends a copy that read `on_host`, and the script's stream may not have waited for it."""
        with self._thread.unseen:
            return self._start([storages.bytes_of(storage)], [on_host], True, after)

    def upload(self, on_host: Tensor, device: torch.device, after: Event | None = None) -> Copy:
        """`after` ends a copy that wrote `on_host`, and the script's stream may not have waited for it."""
        with self._thread.unseen:
            return self._start([_empty_like(on_host, device=device)], [on_host], False, after)

    def download_all(self, on_card: list[Tensor], on_host: list[Tensor]) -> Copy:
        """Unseen."""
        return self._start(on_card, on_host, True, None)

    def upload_all(self, on_host: list[Tensor], card: int) -> Copy:
        """Unseen."""
        device = _device(card)
        return self._start([_empty_like(one, device=device) for one in on_host], on_host, False, None)

    def pinned(self, count: int) -> Tensor:
        """For a passing copy. PyTorch reuses it only once the copies that it has seen are done.

        Once the driver pins no more it is ordinary memory, which the driver stages through a small ring of its own.
        """
        with self.unseen():
            return torch.empty(count, dtype=torch.uint8, device="cpu", pin_memory=not self.host.has_been_full)

    def park(self, content: Tensor) -> Kept:
        """Copies the bytes to the host before the script's stream goes on."""
        on_host, device = self.pinned(content.numel()), content.device
        copy = self.download(content.untyped_storage(), on_host)
        copy.finish()
        return lambda: self.upload(on_host, device, copy.done).result()

    def can_move(self, tensor: Tensor) -> bool:
        return tensor.is_cuda and storages.is_dense(tensor) and storages.is_alone(tensor)

    def evict(self, tensor: Tensor) -> Copy:
        """Moves the tensor to the host. Its memory on the card goes, and it may be used, once the copy is finished."""
        with self.unseen():
            storage = tensor.untyped_storage()
            home = self.host.allocate(storage.nbytes(), tensor.device)
            copy = self.download(storage, self.host.on_host(home))
            storages.rebind(tensor, home)
            return copy

    def move_to_host(self, tensor: Tensor) -> None:
        """For good. The host waits, as the script may use the tensor on any stream: Lightning builds DDP on another."""
        copy = self.evict(tensor)
        copy.finish()
        copy.done.synchronize()

    def restore(self, tensor: Tensor) -> None:
        """Moves an offloaded tensor to the card for good. The host waits, for the same reason."""
        with self.unseen():
            copy = self.upload(self.host.on_host(tensor.untyped_storage()), tensor.device)
            storages.rebind(tensor, copy.result().untyped_storage())
            copy.done.synchronize()
