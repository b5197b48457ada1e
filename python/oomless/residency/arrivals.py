"""Offloads weights as they reach the card, for models that are larger than it.

Modules have no names at that time, so it takes all. The next module call brings back those that no fix has claimed.
"""

from __future__ import annotations

import contextlib
import weakref
from typing import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from oomless.residency.host_memory import HostFullError
from oomless.residency.transfers import Transfers
from oomless.residency.weights import Weights, weights_in
from oomless.runtime import storages
from oomless.runtime.runtime import Runtime
from oomless.runtime.targets import Targets


class Arrivals:
    def __init__(self, runtime: Runtime) -> None:
        self._transfers, self._weights = runtime.service(Transfers), runtime.service(Weights)
        self.min_bytes: int | None = None
        self.claimants: list[Callable[[], None]] = []  # each offloads the weights of its own targets
        self._newest: list[weakref.ref[Tensor]] = []  # a parameter's parts
        self._unclaimed: list[weakref.ref[Tensor]] = []
        runtime.around(Module, "_apply", self._apply)
        runtime.around(Parameter, "__new__", self._new_parameter)
        runtime.service(Targets).around_outermost_calls.append(self._settling)

    def _apply(self, apply: Callable[..., object], module: Module, /, *args: object, **kwargs: object) -> object:
        result = apply(module, *args, **kwargs)
        for tensor in weights_in(module, recurse=False):
            self._offload(tensor)
        return result

    def _new_parameter(self, make: Callable[..., Tensor], /, *args: object, **kwargs: object) -> Tensor:
        """A new parameter still shares its memory with the tensor that it is made from, so it moves at the next."""
        parameter = make(*args, **kwargs)
        if self._is_large(parameter):
            self._offload_newest()
            # A quantised parameter is moved by `swap_tensors`, which refuses one that has a weak reference.
            self._newest = list(map(weakref.ref, storages.parts_of(parameter)))
        return parameter

    def _offload_newest(self) -> None:
        newest, self._newest = self._newest, []
        for part in (reference() for reference in newest):
            if part is not None:
                self._offload(part)

    def _is_large(self, tensor: Tensor) -> bool:
        with torch._C.DisableTorchFunction():
            return self.min_bytes is not None and tensor.is_cuda and storages.size_of(tensor) >= self.min_bytes

    def _offload(self, tensor: Tensor) -> None:
        """Some trainers move their model to the card again in every step."""
        if not storages.has_storage(tensor) or self._transfers.host.holds(tensor) or not self._is_large(tensor):
            return
        with self._transfers.unseen(), contextlib.suppress(HostFullError):
            if self._weights.may_offload(tensor):
                self._transfers.move_to_host(tensor)
                self._unclaimed.append(weakref.ref(tensor))

    @contextlib.contextmanager
    def _settling(self) -> Iterator[None]:
        if self._unclaimed:
            for claim in self.claimants:
                claim()
            unclaimed, self._unclaimed, self._newest = self._unclaimed, [], []
            with self._transfers.unseen():
                for tensor in (reference() for reference in unclaimed):
                    is_movable = tensor is not None and self._weights.may_offload(tensor)
                    if is_movable and self._weights.find(tensor) is None and self._transfers.host.holds(tensor):
                        self._transfers.restore(tensor)
            self._transfers.host.sweep()
        yield
