"""Says which blocks are weights, gradients and optimizer state, and whose."""

from __future__ import annotations

import weakref
from typing import Any, Callable, Iterator

import torch

from oomless import hooks, naming
from oomless.agent import kernels, native
from oomless.runtime.storages import gradient_of

WEIGHTS, GRADIENTS, OPTIMIZER = range(3)  # trace::Role
_ORIGINAL_HANDLE = "_oomless_original"

optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
_handles: dict[int, int] = {}  # by naming.Entry.number


def _handle(entry: naming.Entry) -> int:
    """Another thread may have given the module its name, and not yet have declared it."""
    if entry.number not in _handles:
        with naming.Turn.lock:
            if entry.number not in _handles:
                parent = None if entry.parent is None else _handle(entry.parent)
                _handles[entry.number] = native.declare_module(entry.name or "", type(entry.module()).__name__, parent)
    return _handles[entry.number]


def handle_of(module: Any) -> int:
    """The module's number in the trace."""
    handle = module.__dict__.get(_ORIGINAL_HANDLE)
    return _handle(naming.named(module)) if handle is None else handle


def _replicating(replicate: Callable[..., object], module: torch.nn.Module, /) -> object:
    """DataParallel makes new replicas for every call. In the trace they are the module that they copy."""
    replica = replicate(module)
    replica.__dict__[_ORIGINAL_HANDLE] = handle_of(module)
    return replica


def _declare(module: Any, entry: naming.Entry) -> None:
    _tag_weights(module, _handle(entry))
    if entry.parent is None and torch.cuda.is_initialized():
        kernels.install_on_device()


def _tag(tensor: Any, role: int, handle: int | None, name: str) -> None:
    if isinstance(tensor, torch.Tensor):
        native.tag(getattr(tensor, "_local_tensor", tensor), role, handle, name)


def _tag_weights(module: Any, handle: int | None) -> None:
    for group in ("_parameters", "_buffers"):
        for name, tensor in module.__dict__.get(group, {}).items():
            _tag(tensor, WEIGHTS, handle, name)


def _parameters() -> Iterator[tuple[Any, int | None, str]]:
    for module, entry in naming.live_modules():
        for name, parameter in module.__dict__.get("_parameters", {}).items():
            if parameter is not None:
                yield parameter, _handles.get(entry.number), name
    for optimizer in list(optimizers):
        for group in getattr(optimizer, "param_groups", ()):
            yield from ((parameter, None, "") for parameter in group["params"])


def tag_gradients() -> None:
    with torch._C.DisableTorchFunction():
        for parameter, handle, name in _parameters():
            if parameter.is_leaf:
                _tag(gradient_of(parameter), GRADIENTS, handle, name)


def _tag_state(state: Any, handle: int | None, name: str) -> None:
    if isinstance(state, (dict, list, tuple)):
        for item in dict.values(state) if isinstance(state, dict) else state:
            _tag_state(item, handle, name)
    else:
        _tag(state, OPTIMIZER, handle, name)


def tag_lasting() -> None:
    naming.name_all()
    for module, entry in naming.live_modules():
        _tag_weights(module, _handles.get(entry.number))
    owners = {}
    for parameter, handle, name in _parameters():
        if id(parameter) not in owners:
            owners[id(parameter)] = (handle, name)
            if handle is None:
                _tag(parameter, WEIGHTS, None, "")
    for optimizer in list(optimizers):
        states = getattr(optimizer, "state", {})
        # A sharded optimizer's own methods would fetch the other ranks' state.
        for parameter, state in list(dict.items(states) if isinstance(states, dict) else states.items()):
            _tag_state(state, *owners.get(id(parameter), (None, "")))


def tag_everything() -> None:
    tag_lasting()
    tag_gradients()


def _moving(apply: Callable[..., object], module: torch.nn.Module, /, *args: object, **kwargs: object) -> object:
    """Weights that are moved twice, or moved off again, would never be seen otherwise."""
    entry = naming.entry_if_named(module)
    handle = None if entry is None else _handles.get(entry.number)
    _tag_weights(module, handle)
    result = apply(module, *args, **kwargs)
    _tag_weights(module, handle)
    return result


def _constructing(construct: Callable[..., None], optimizer: object, /, *args: object, **kwargs: object) -> None:
    construct(optimizer, *args, **kwargs)
    optimizers.add(optimizer)


def install() -> None:
    naming.on_named.append(_declare)
    hooks.around(torch.nn.Module, "_apply", hooks.Order.AGENT, _moving)
    hooks.around(torch.nn.Module, "_replicate_for_data_parallel", hooks.Order.AGENT, _replicating)
    hooks.around(torch.optim.Optimizer, "__init__", hooks.Order.AGENT, _constructing)
