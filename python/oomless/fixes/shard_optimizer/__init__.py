"""Gives each parameter that DDP synchronises to one rank, which keeps its state, steps it and sends it to the others.

To the script `optimizer.state` is still whole: the first look at it after a step fetches the other ranks' parts into
host memory. They serve those from a thread, as most scripts save on rank 0 alone.
"""

from __future__ import annotations

import collections
import contextlib
import os
import weakref
import zlib
from typing import Callable, Container, ContextManager, Iterator

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from oomless.fixes.shard_optimizer.agreement import disagreement
from oomless.fixes.shard_optimizer.peers import PeerLostError, Peers, Shard, State, from_all_ranks
from oomless.residency.host_memory import HostFullError
from oomless.residency.transfers import Transfers
from oomless.runtime import stepping, storages
from oomless.runtime.plan import Fix
from oomless.runtime.runtime import Runtime


class _PartialState(collections.defaultdict):  # type: ignore[type-arg]
    """`optimizer.state` between a sharded step and the next use of it, which makes it whole."""

    complete: Callable[[], None] | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return collections.defaultdict, (dict,), None, None, iter(self.items())


def _completing(name: str) -> Callable[..., object]:
    def method(state: _PartialState, /, *args: object) -> object:
        complete, state.complete = state.complete, None
        if complete is not None:
            complete()
        return getattr(collections.defaultdict, name)(state, *args)

    return method


for _name in (
    *("__contains__", "__delitem__", "__eq__", "__getitem__", "__iter__", "__len__", "__setitem__", "clear", "copy"),
    *("get", "items", "keys", "pop", "popitem", "setdefault", "update", "values"),
):
    setattr(_PartialState, _name, _completing(_name))


class _Sharding:
    """Of one optimizer."""

    def __init__(self, fix: _ShardOptimizer, device: torch.device, names: list[str]) -> None:
        self._fix, self._rank = fix, dist.get_rank()
        self._loads = [0] * dist.get_world_size()
        self._numbered: list[Tensor] = []  # the parameters that have an owner, in the same order on every rank
        self._owners: dict[int, int | None] = {}
        self._state: _PartialState | None = None
        self._is_whole = True
        self.has_given_way = False
        self._shard = Shard(device)
        self._peers = fix.peers(device)
        self._number = self._peers.offer(self._shard)
        with torch.cuda.device(device):
            # Under ZeroRedundancyOptimizer each rank's optimizer has its own part already.
            self.is_alike_on_all_ranks = len(set(from_all_ranks(f"{zlib.crc32(repr(names).encode()):08x}"))) == 1

    def assign(self, parameters: list[Tensor], synchronised: Callable[[], Container[int]]) -> list[Tensor]:
        """Returns those that have an owner. One outside DDP may differ by rank, so it has none."""
        new = [parameter for parameter in parameters if id(parameter) not in self._owners]
        shared = synchronised() if new else ()
        for parameter in sorted(new, key=storages.size_of, reverse=True):
            self._owners[id(parameter)] = None
            weakref.finalize(parameter, self._owners.pop, id(parameter), None).atexit = False
            if id(parameter) in shared:
                owner = self._owners[id(parameter)] = self._loads.index(min(self._loads))
                self._loads[owner] += storages.size_of(parameter)
                self._numbered.append(parameter)
        return [parameter for parameter in parameters if self._owners[id(parameter)] is not None]

    def is_mine(self, parameter: Tensor) -> bool:
        return self._owners.get(id(parameter)) in (None, self._rank)

    def step(self, optimizer: Optimizer, parameters: list[Tensor], step: stepping.Step) -> None:
        if optimizer.state is not self._state:
            self._state = optimizer.state = _PartialState(dict, optimizer.state)
        state = self._state
        assert state is not None
        state.complete = None
        for parameter in self._numbered if self._is_whole else ():
            if not self.is_mine(parameter):
                state.pop(parameter, None)
        step(list(filter(self.is_mine, parameters)))
        self._shard.publish({n: dict(state[p]) for n, p in enumerate(self._numbered) if p in state})
        self._is_whole, state.complete = False, self.complete
        self.broadcast(parameters)

    def broadcast(self, parameters: list[Tensor]) -> None:
        for owner in range(len(self._loads)):
            tensors = [parameter.detach() for parameter in parameters if self._owners[id(parameter)] == owner]
            if tensors:
                dist._broadcast_coalesced(dist.group.WORLD, tensors, self._fix.broadcast_bytes, _process_of(owner))

    def complete(self) -> None:
        state, self._is_whole = self._state, True
        assert state is not None
        self._shard.freeze()
        for owner in range(len(self._loads)):
            numbers = [n for n, parameter in enumerate(self._numbered) if self._owners[id(parameter)] == owner]
            if owner != self._rank and numbers:
                for number, part, on_card in self._fix.ask(
                    self._peers, owner, self._number, self._shard.steps, numbers
                ):
                    parameter = self._numbered[number]
                    state[parameter] = {
                        key: self._fix.offloaded(value, parameter.device) if key in on_card else value
                        for key, value in part.items()
                    }


def _process_of(rank: int) -> int:
    """In a check, the last process that runs stands for all later ranks."""
    return min(rank, int(os.environ.get("OOMLESS_PRESENT_RANKS", rank + 1)) - 1)


def is_reducing(wrapper: DistributedDataParallel) -> bool:
    return bool(wrapper.require_backward_grad_sync)


class _ShardOptimizer:
    def __init__(self, runtime: Runtime, fix: Fix) -> None:
        self._fix, self._events = fix, runtime.events
        self._stepping, self._transfers = runtime.service(stepping.Stepping), runtime.service(Transfers)
        self.broadcast_bytes = fix.integer("broadcast_bytes")
        self._wrappers: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
        self._shardings: weakref.WeakKeyDictionary[Optimizer, _Sharding] = weakref.WeakKeyDictionary()
        self._unsynchronised: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()  # in their latest pass
        self._has_values = runtime.has_values
        self._peers: Peers | None = None
        runtime.around(DistributedDataParallel, "_pre_forward", self._notice)

    def _notice(
        self, call: Callable[..., object], wrapper: DistributedDataParallel, /, *args: object, **kwargs: object
    ) -> object:
        self._wrappers.add(wrapper)
        if torch.is_grad_enabled():
            (self._unsynchronised.discard if is_reducing(wrapper) else self._unsynchronised.add)(wrapper)
        return call(wrapper, *args, **kwargs)

    def _synchronised(self) -> dict[int, str]:
        """Names, by parameter."""
        return {
            id(parameter): name
            for wrapper in self._wrappers
            if wrapper.process_group.size() == dist.get_world_size()
            for name, parameter in wrapper.module.named_parameters()
            if name not in wrapper.parameters_to_ignore
        }

    def peers(self, device: torch.device) -> Peers:
        with torch.cuda.device(device):  # objects are gathered on the current card, which the script may never set
            self._peers = self._peers or Peers()
        return self._peers

    def ask(
        self, peers: Peers, rank: int, shard: int, steps: int, numbers: list[int]
    ) -> Iterator[tuple[int, State, list[str]]]:
        try:
            yield from peers.ask(rank, shard, steps, numbers)
        except PeerLostError as error:
            reason = f"rank {rank}, which has a part of the optimizer's state, no longer answers"
            raise self._events.stop(self._fix, self._fix.target, reason, "See why that rank ended.") from error

    def offloaded(self, value: object, device: torch.device) -> object:
        assert isinstance(value, Tensor)
        on_card = value.to(device)
        if on_card.dim() > 0 and self._transfers.can_move(on_card):
            with contextlib.suppress(HostFullError):
                self._transfers.move_to_host(on_card)
        return on_card

    def split(self, optimizer: Optimizer, parameters: list[Tensor], step: stepping.Step) -> None:
        sharding = self._shardings.get(optimizer)
        if sharding is None:
            everything = stepping.all_parameters(optimizer)
            known = self._synchronised() if self._wrappers and dist.get_world_size() > 1 else {}
            names = [known[id(parameter)] for parameter in everything if id(parameter) in known]
            if not names:
                return step(parameters)
            sharding = self._shardings[optimizer] = _Sharding(self, everything[0].device, names)
        if not sharding.has_given_way:
            shared = sharding.assign(
                [p for p in stepping.all_parameters(optimizer) if p.requires_grad], self._synchronised
            )
            reason = self._obstacle(optimizer, shared) if shared else None
            if reason is None:
                self._events.acted(self._fix, self._fix.target)
                return sharding.step(optimizer, parameters, step)
            self._give_way(optimizer, "synchronised", reason)
        step(list(filter(sharding.is_mine, parameters)))
        with self._stepping.working_in_host_memory(optimizer):
            step([parameter for parameter in parameters if not sharding.is_mine(parameter)])

    def _obstacle(self, optimizer: Optimizer, shared: list[Tensor]) -> str | None:
        if any(wrapper._join_config.enable for wrapper in self._wrappers):
            return "under join() the ranks may take different numbers of steps"
        if not self._shardings[optimizer].is_alike_on_all_ranks:
            return "the ranks' optimizers hold different parameters"
        if self._has_values:
            return disagreement(optimizer, shared)
        unsynchronised = {id(parameter) for wrapper in self._unsynchronised for parameter in wrapper.parameters()}
        is_local = any(id(parameter) in unsynchronised and parameter.grad is not None for parameter in shared)
        return "the ranks step on gradients that DDP has not synchronised" if is_local else None

    def _give_way(self, optimizer: Optimizer, condition: str, detail: str) -> None:
        self._events.gave_way(self._fix, self._fix.target, condition, detail)
        sharding = self._shardings.get(optimizer)
        if sharding is not None and not sharding.has_given_way:
            sharding.has_given_way = True
            optimizer.state = collections.defaultdict(dict, optimizer.state.items())

    def around_whole(self, optimizer: Optimizer) -> ContextManager[None]:
        if self._wrappers and dist.get_world_size() > 1:
            self._give_way(optimizer, "separable", type(optimizer).__name__)
        return contextlib.nullcontext()


def install(runtime: Runtime, fix: Fix) -> None:
    if dist.is_available():
        steps = runtime.service(stepping.Stepping)
        steps.load_state_to_host()
        steps.add_layer(stepping.Order.SHARD, _ShardOptimizer(runtime, fix))
