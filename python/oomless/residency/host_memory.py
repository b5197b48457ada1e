"""Pinned host memory that CUDA tensors can live in.

Under unified addressing a card reads and writes pinned host memory at the host's own address. So an offloaded tensor
is an ordinary CUDA tensor whose storage is such memory, and any code that is handed it gets the right bytes: operators,
extensions, TorchScript, NCCL, `torch.save`. Copying it to the card before a use only makes that use quicker.
"""

from __future__ import annotations

import ctypes
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from oomless.runtime import storages
from oomless.runtime.runtime import Runtime

_PORTABLE_AND_MAPPED = 0x01 | 0x02  # CU_MEMHOSTALLOC_PORTABLE, CU_MEMHOSTALLOC_DEVICEMAP
COPIED_AS_THEY_ARE = (torch.float32, torch.bfloat16, torch.float16)


class HostFullError(Exception):
    """The driver would pin no more memory."""


def _load_driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


class _Allocation(NamedTuple):
    storage: storages.WeakStorage
    address: int
    device: torch.device
    on_host: Tensor  # the same bytes as a CPU tensor, for the copy engines
    views: dict[storages.Geometry, Tensor]  # of that, in the form that was last asked for


class HostMemory:
    """It asks the driver itself, as PyTorch rounds pinned allocations up to a power of two and never returns them."""

    def __init__(self, runtime: Runtime) -> None:
        self._allocations: dict[int, _Allocation] = {}  # by storage
        self._driver: ctypes.CDLL | None = None
        self._bytes = self._bytes_at_last_sweep = 0
        self.has_been_full = False
        runtime.on_close(self.sweep)

    def allocate(self, count: int, device: torch.device) -> UntypedStorage:
        if self._bytes + count > self._bytes_at_last_sweep * 9 // 8:
            self.sweep()
        self._driver = self._driver or _load_driver()
        pointer = ctypes.c_void_p()
        with torch.cuda.device(device):
            torch.cuda.current_stream().query()  # makes the device's context current on this thread
            if self._driver.cuMemHostAlloc(ctypes.byref(pointer), ctypes.c_size_t(count), _PORTABLE_AND_MAPPED):
                self.has_been_full = True
                raise HostFullError
        address = pointer.value or 0
        storage = torch._C._construct_storage_from_data_pointer(address, device, count)
        on_host = storages.bytes_of(torch._C._construct_storage_from_data_pointer(address, torch.device("cpu"), count))
        self._allocations[storage._cdata] = _Allocation(storages.WeakStorage(storage), address, device, on_host, {})
        self._bytes += count
        return storage

    def is_empty(self) -> bool:
        return not self._allocations

    def holds(self, tensor: Tensor) -> bool:
        return storages.identity(tensor) in self._allocations

    def on_host(self, storage: UntypedStorage) -> Tensor:
        return self._allocations[storage._cdata].on_host

    def on_host_like(self, storage: UntypedStorage, like: Tensor) -> Tensor:
        """In the form of a tensor that fills such a storage, if an upload can then take its place with no view in
        between. Otherwise as bytes."""
        allocation = self._allocations[storage._cdata]
        if like.dtype not in COPIED_AS_THEY_ARE or not like.is_contiguous() or like.is_inference():
            return allocation.on_host
        form = storages.geometry(like)
        if form not in allocation.views:
            allocation.views.clear()
            allocation.views[form] = storages.view_of(allocation.on_host.untyped_storage(), form)
        return allocation.views[form]

    def sweep(self) -> None:
        """Frees the memory of tensors that are gone. Kernels may still be using it, so this waits for the card."""
        if torch.cuda._is_in_bad_fork():
            return
        unused = [self._allocations.pop(key) for key, one in list(self._allocations.items()) if one.storage.expired()]
        for device in {one.device for one in unused}:
            torch.cuda.synchronize(device)
        for one in unused:
            assert self._driver is not None
            with torch.cuda.device(one.device):
                self._driver.cuMemFreeHost(ctypes.c_void_p(one.address))
            self._bytes -= one.on_host.numel()
        self._bytes_at_last_sweep = self._bytes
