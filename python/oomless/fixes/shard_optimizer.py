"""Gives each parameter that DDP synchronises to one rank, which keeps its state, steps it and sends it to the others.

A state_dict is still whole, also when only one rank asks for it: the others serve their parts from a thread.
"""

from __future__ import annotations

import collections
import functools
import os
import weakref
from typing import Any

import torch
import torch.distributed as dist

from oomless.fixes import Fix, _stepping, _transfer
from oomless.fixes._peers import Peers, Shard

_BROADCAST_BYTES = 32 * 2**20  # as in src/plan/optimizer.cpp

_wrappers: weakref.WeakSet[Any] = weakref.WeakSet()
_shardings: weakref.WeakKeyDictionary[Any, _Sharding] = weakref.WeakKeyDictionary()


class _Sharding:
    def __init__(self, optimizer: Any) -> None:
        self._rank = dist.get_rank()
        self._loads = [0] * dist.get_world_size()
        self._owners: dict[int, int | None] = {}
        self._shard = Shard(optimizer)
        self._peers = Peers.connect()
        self._number = self._peers.offer(self._shard)

    def _assign(self, parameters: list[Any]) -> None:
        """Every rank reaches the same answer. A parameter outside DDP may differ by rank, so it has no owner."""
        new = [parameter for parameter in parameters if id(parameter) not in self._owners]
        synchronised = _synchronised() if new else set()
        for parameter in sorted(new, key=_transfer.size_of, reverse=True):
            self._owners[id(parameter)] = None
            if id(parameter) in synchronised:
                owner = self._owners[id(parameter)] = self._loads.index(min(self._loads))
                self._loads[owner] += _transfer.size_of(parameter)

    def step(self, optimizer: Any, parameters: list[Any], step: _stepping.Step, state_is_hosted: bool) -> None:
        self._assign(parameters)
        by_owner = collections.defaultdict(list)
        for parameter in parameters:
            by_owner[self._owners[id(parameter)]].append(parameter)
        mine = [parameter for parameter in parameters if self._owners[id(parameter)] in (None, self._rank)]
        for owner, owned in by_owner.items():
            for parameter in owned if owner not in (None, self._rank) else ():
                optimizer.state.pop(parameter, None)
        if not state_is_hosted:
            _stepping.bring_back(optimizer, mine)
        step(mine)
        self._shard.stepped()
        for owner in range(len(self._loads)):
            if by_owner[owner]:
                tensors = [parameter.detach() for parameter in by_owner[owner]]
                dist._broadcast_coalesced(dist.group.WORLD, tensors, _BROADCAST_BYTES, _process_of(owner))

    def whole_state(self, optimizer: Any) -> dict[Any, Any]:
        parameters = _stepping.all_parameters(optimizer)
        lacking = collections.defaultdict(list)
        for index, parameter in enumerate(parameters):
            owner = self._owners.get(id(parameter))
            if owner is not None and owner != self._rank and parameter not in optimizer.state:
                lacking[owner].append(index)
        state = dict(optimizer.state)
        for owner, indices in lacking.items():
            for index, part in self._peers.ask(owner, self._number, self._shard.steps, indices):
                state[parameters[index]] = part
        return {**{parameter: state[parameter] for parameter in parameters if parameter in state}, **state}


def _process_of(rank: int) -> int:
    """In a check, the last process that runs stands for all later ranks."""
    return min(rank, int(os.environ.get("OOMLESS_PRESENT_RANKS", rank + 1)) - 1)


def _synchronised() -> set[int]:
    return {
        id(parameter)
        for wrapper in _wrappers
        if wrapper.process_group.size() == dist.get_world_size()
        for name, parameter in wrapper.module.named_parameters()
        if name not in wrapper.parameters_to_ignore
    }


def _watch_ddp() -> None:
    original = torch.nn.parallel.DistributedDataParallel._pre_forward

    @functools.wraps(original)
    def notice(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        _wrappers.add(wrapper)
        return original(wrapper, *args, **kwargs)

    torch.nn.parallel.DistributedDataParallel._pre_forward = notice


def _gather_in_state_dict() -> None:
    original = torch.optim.Optimizer.state_dict

    def state_dict(optimizer: Any) -> Any:
        if optimizer not in _shardings:
            return original(optimizer)
        own = optimizer.state
        optimizer.state = _shardings[optimizer].whole_state(optimizer)
        try:
            return original(optimizer)
        finally:
            optimizer.state = own

    torch.optim.Optimizer.state_dict = state_dict


def install(fix: Fix) -> None:
    def step_own_part(optimizer: Any, parameters: list[Any], step: _stepping.Step) -> None:
        state_is_hosted = _stepping.has_layer("offload_optimizer")
        if _wrappers and dist.get_world_size() > 1:
            if optimizer not in _shardings:
                _shardings[optimizer] = _Sharding(optimizer)
            _shardings[optimizer].step(optimizer, parameters, step, state_is_hosted)
            return
        if not state_is_hosted:
            _stepping.bring_back(optimizer, parameters)
        step(parameters)

    _watch_ddp()
    _gather_in_state_dict()
    _stepping.load_state_to_host()
    _stepping.add_layer(fix, step_own_part, _stepping.SHARD)
