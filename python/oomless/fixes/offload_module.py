"""Keeps a module's weights in host memory between uses, and with `gradients` their gradients too.

A call fetches the largest parts that hold at most `block_bytes`, and a few times as many bytes are prefetched.
"""

from __future__ import annotations

import functools
import threading
import weakref

from torch import Tensor
from torch.nn import Module

from oomless.residency.arrivals import Arrivals
from oomless.residency.gradients import Gradients
from oomless.residency.host_memory import HostFullError
from oomless.residency.schedule import Schedule
from oomless.residency.steps import StreamedSteps
from oomless.residency.weights import OffloadedWeight, Weights, weights_in
from oomless.runtime import stepping, storages
from oomless.runtime.plan import Fix
from oomless.runtime.runtime import Runtime
from oomless.runtime.targets import Args, Call, Kwargs, Layer, Targets


class _Thread(threading.local):
    is_in_block = False


class _OffloadModule:
    def __init__(self, runtime: Runtime, fix: Fix) -> None:
        self._fix, self._events = fix, runtime.events
        self._weights, self._targets = runtime.service(Weights), runtime.service(Targets)
        self._gradients = runtime.service(Gradients) if fix.flag("gradients") else None
        self._attached: weakref.WeakValueDictionary[str, Module] = weakref.WeakValueDictionary()
        self._takes_trained, self._min_bytes = fix.flag("all_parameters"), fix.integer("min_bytes")
        self._is_host_full = False

    def _weights_of(self, name: str, module: Module, recurse: bool) -> list[OffloadedWeight]:
        """It offloads those that have come to the card, or been frozen, since it last looked."""
        found, give_way = [], functools.partial(self._give_way, name)
        for tensor in weights_in(module, recurse):
            weight = self._weights.find(tensor)
            if weight is None and storages.size_of(tensor) >= self._min_bytes:
                weight = self._offload(name, tensor)
            if weight is not None:
                found.append(weight)
                if self._gradients is not None and tensor.requires_grad and tensor.is_leaf:
                    self._gradients.offload(tensor, give_way)
        return found

    def _offload(self, name: str, tensor: Tensor) -> OffloadedWeight | None:
        if self._is_host_full or (tensor.requires_grad and not self._takes_trained):
            return None
        try:
            weight = self._weights.offload(tensor, self._fix.flag("read_only"))
        except HostFullError:
            self._give_way(name)
            return None
        if weight is not None:
            self._events.acted(self._fix, name)
        return weight

    def _give_way(self, name: str) -> None:
        self._is_host_full = True
        self._events.gave_way(self._fix, name, "host_memory")

    def claim(self) -> None:
        for name, target in self._attached.items():
            self._weights_of(name, target, recurse=True)

    def attach(self, target: Module, name: str) -> None:
        self._attached[name] = target
        self._weights_of(name, target, recurse=True)
        thread = _Thread()
        for module in target.modules():
            is_block = sum(map(storages.size_of, weights_in(module, recurse=True))) <= self._fix.integer("block_bytes")
            call = functools.partial(self._call, name, thread, is_block)
            self._targets.wrap(self._fix, name, module, Layer.FETCH_WEIGHTS, call)

    def _call(
        self, name: str, thread: _Thread, is_block: bool, module: Module, call: Call, args: Args, kwargs: Kwargs
    ) -> object:
        if thread.is_in_block:
            return call(*args, **kwargs)
        weights = self._weights_of(name, module, is_block)
        thread.is_in_block = is_block
        try:
            return self._weights.call(weights, call, args, kwargs) if weights else call(*args, **kwargs)
        finally:
            thread.is_in_block = False


def install(runtime: Runtime, fix: Fix) -> None:
    offload, schedule = _OffloadModule(runtime, fix), runtime.service(Schedule)
    runtime.service(Targets).when_found(fix, offload.attach)
    schedule.window = max(schedule.window, fix.integer("block_bytes") * fix.integer("blocks_prefetched"))
    if fix.flag("gradients"):
        schedule.outbound = schedule.window
    if fix.flag("all_parameters"):
        steps = runtime.service(StreamedSteps)
        steps.group_bytes = max(steps.group_bytes, fix.integer("block_bytes") // fix.integer("groups_in_block"))
        runtime.service(stepping.Stepping).add_layer(stepping.Order.STREAM, steps)
    if any(other.id == fix.id and other.flag("from_start") for other in runtime.fixes):
        arrivals = runtime.service(Arrivals)
        arrivals.min_bytes = min(arrivals.min_bytes or fix.integer("min_bytes"), fix.integer("min_bytes"))
        arrivals.claimants.append(offload.claim)
