"""Streams offloaded parameters, gradients and state through the card for an optimizer's step: one group arrives while
one is stepped and one leaves. No code of the script's runs meanwhile."""

from __future__ import annotations

import contextlib
from typing import Callable, ContextManager, List

from torch import Tensor, UntypedStorage
from torch.optim import Optimizer

from oomless.residency.deferred import Deferred, Reader
from oomless.residency.host_memory import COPIED_AS_THEY_ARE
from oomless.residency.transfers import Copy, Transfers
from oomless.runtime import stepping, storages
from oomless.runtime.runtime import Runtime
from oomless.runtime.writes import Watcher, Writes

# Starts to move a piece of state that is on the card to the host, if it can.
Evict = Callable[[Tensor], List[Copy]]


class _Group(Watcher):
    """What a group of parameters has in host memory, of one card."""

    def __init__(self, transfers: Transfers, writes: Writes, tensors: list[Tensor], gradients: set[int]) -> None:
        self._transfers, self._writes, self._tensors, self._gradients = transfers, writes, tensors, gradients
        self._homes = [tensor.untyped_storage() for tensor in tensors]
        self._on_host = list(map(transfers.host.on_host_like, self._homes, tensors))
        self._upload = transfers.upload_all(self._on_host, tensors[0].get_device())
        self._on_card: list[Tensor] = []
        self._at_home: list[Tensor] = []  # as the tensors were; PyTorch's own optimizers change no tensor's form
        self._clean: set[int] = set()  # storages on the card

    def bind(self) -> None:
        """Unseen."""
        self._on_card = self._upload.finish()
        self._at_home = list(map(storages.data_of, self._tensors))
        for tensor, home, arrived in zip(self._tensors, self._homes, self._on_card):
            self._writes.announce_storage(home)
            if arrived.dtype in COPIED_AS_THEY_ARE:
                storages.set_data(tensor, arrived)
            else:
                storages.rebind(tensor, arrived.untyped_storage())
            if id(tensor) in self._gradients:
                self._clean.add(storages.identity(arrived))
                self._writes.watch_own(arrived.untyped_storage(), self)

    def before_write(self, storage: UntypedStorage) -> None:
        self._clean.discard(storage._cdata)

    def leave(self) -> list[Copy]:
        """Unseen."""
        on_card, self._on_card = self._on_card, []
        for tensor, at_home in zip(self._tensors, self._at_home):
            storages.set_data(tensor, at_home)
        self._at_home = []
        for arrived in on_card:
            if storages.identity(arrived) in self._clean:
                self._writes.unwatch(arrived.untyped_storage(), self)
        written = [pair for pair in zip(on_card, self._on_host) if storages.identity(pair[0]) not in self._clean]
        return [self._transfers.download_all(*map(list, zip(*written)))] if written else []


class StreamedSteps:
    def __init__(self, runtime: Runtime) -> None:
        self._transfers, self._writes = runtime.service(Transfers), runtime.service(Writes)
        self._deferred = runtime.service(Deferred)
        self.group_bytes = 1  # of the parameters that `split` steps at once

    def _is_offloaded(self, tensor: Tensor) -> bool:
        """One that shares its storage is stepped where it is."""
        return storages.has_storage(tensor) and self._transfers.host.holds(tensor) and self._transfers.can_move(tensor)

    def _prefetch(self, optimizer: Optimizer, parameters: list[Tensor], with_state: bool) -> list[_Group]:
        state = stepping.state_of(optimizer, parameters) if with_state else ()
        written = {id(one): one for one in (*parameters, *state)}
        gradients = {id(one): one for one in map(storages.gradient_of, parameters) if id(one) not in written}
        by_card: dict[int, list[Tensor]] = {}
        with self._transfers.unseen():
            for tensor in filter(self._is_offloaded, (*gradients.values(), *written.values())):
                by_card.setdefault(tensor.get_device(), []).append(tensor)
            return [_Group(self._transfers, self._writes, tensors, set(gradients)) for tensors in by_card.values()]

    def run(
        self, optimizer: Optimizer, groups: list[list[Tensor]], step: stepping.Step, evict: Evict | None = None
    ) -> None:
        """With `evict`, the state is offloaded as well. Deferred writes to a gradient are made on the card."""
        with self._deferred.read_by(Reader.OPTIMIZER):
            self._run(optimizer, groups, step, evict)

    def _run(self, optimizer: Optimizer, groups: list[list[Tensor]], step: stepping.Step, evict: Evict | None) -> None:
        downloads: list[Copy] = []
        upcoming = self._prefetch(optimizer, groups[0] if groups else [], evict is not None)
        try:
            for group, following in zip(groups, [*groups[1:], []]):
                arrivals, upcoming = upcoming, self._prefetch(optimizer, following, evict is not None)
                try:
                    with self._transfers.unseen():
                        for arrival in arrivals:
                            arrival.bind()
                    step(group)
                finally:
                    finish(downloads)
                    with self._transfers.unseen():
                        downloads = [copy for arrival in arrivals for copy in arrival.leave()]
                if evict is not None:
                    downloads += (copy for tensor in stepping.state_of(optimizer, group) for copy in evict(tensor))
        finally:
            finish(downloads)

    def split(self, optimizer: Optimizer, parameters: list[Tensor], step: stepping.Step) -> None:
        """As a layer of its own, for a plan that offloads trained weights and has no fix for the optimizer."""
        if any(map(self._is_offloaded, parameters)):
            self.run(optimizer, stepping.in_groups(optimizer, parameters, self.group_bytes), step)
        else:
            step(parameters)

    def around_whole(self, optimizer: Optimizer) -> ContextManager[None]:
        return contextlib.nullcontext()


def finish(copies: list[Copy]) -> None:
    for copy in copies:
        copy.finish()
