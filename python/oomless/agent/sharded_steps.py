"""Keeps `shard_optimizer` working in a check, where nothing holds the ranks together: large collectives are not
exchanged, and each rank passes over other steps."""

from __future__ import annotations

import contextlib
import pickle
from types import ModuleType
from typing import Callable, Mapping

import torch

from oomless import hooks, imports
from oomless.agent import native
from oomless.agent.fast_forward import distributed
from oomless.agent.stored import without_values


def _broadcast(broadcast: Callable[..., None], /, *args: object) -> None:
    with distributed.with_unknown_results() if native.may_pass_over() else contextlib.nullcontext():
        broadcast(*args)


def _is_reducing(is_reducing: Callable[[torch.nn.Module], bool], wrapper: torch.nn.Module) -> bool:
    return is_reducing(wrapper) or distributed.would_reduce(wrapper)


def _parts(parts: Callable[..., object], shard: object, steps: int, numbers: list[int]) -> object:
    """Their owner may have run fewer steps than the rank that asks, and may never run another."""
    return parts(shard, 1 if native.may_pass_over() else steps, numbers)


def _pack(_pack: object, _shard: object, part: Mapping[str, object] | None, on_card: list[str]) -> bytes:
    """Forms only. A copy would seem to race with a step of the owner's, which a real run could not have begun."""
    if part is None:
        return pickle.dumps((None, {}))
    forms = {key: (value.shape, value.dtype) for key in on_card if isinstance(value := part[key], torch.Tensor)}
    return pickle.dumps(({key: None if key in forms else value for key, value in part.items()}, forms))


def _unpack(_unpack: object, message: bytes) -> tuple[dict[str, object] | None, list[str]]:
    part, forms = pickle.loads(message)
    for key, form in forms.items():
        part[key] = without_values(*form)
    return part, list(forms)


def _watch(fix: ModuleType) -> None:
    for owner, name, hook in (
        (fix._Sharding, "broadcast", _broadcast),
        (fix, "is_reducing", _is_reducing),
        (fix.Shard, "parts", _parts),
        (fix.Shard, "pack", _pack),
        (fix.peers, "unpack", _unpack),
    ):
        hooks.around(owner, name, hooks.Order.AGENT, hook)


def install() -> None:
    imports.when_imported("oomless.fixes.shard_optimizer", _watch)
