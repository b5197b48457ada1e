"""Lets fixes run an optimizer's step on some of its parameters at a time. The optimizer's own code does all the
arithmetic, and its hooks and schedulers still see one step."""

from __future__ import annotations

import functools
import inspect
from typing import Any, Callable, Iterator, List

import torch
from torch.optim import Optimizer

from oomless import imports
from oomless.fixes import EXERCISE, Fix, _transfer
from oomless.fixes._independence import treats_parameters_alone

Step = Callable[[List[Any]], None]
# layer(optimizer, parameters, step) calls `step` with lists that do not overlap.
Layer = Callable[[Any, List[Any], Step], None]

# Of several layers, the lowest is outermost.
SHARD, GROUP = range(2)

_DEFAULT_GROUP_BYTES = 128 * 2**20
_layers: list[tuple[int, Layer, Fix]] = []
_stepping: set[int] = set()
_judged: dict[type, bool] = {}


def add_layer(fix: Fix, layer: Layer, order: int) -> None:
    if not _layers:
        _wrap_steps()
    _layers.append((order, layer, fix))
    _layers.sort(key=lambda entry: -entry[0])


def has_layer(fix_id: str) -> bool:
    return any(fix.id == fix_id for _, _, fix in _layers)


def in_groups(parameters: list[Any], fix: Fix) -> list[list[Any]]:
    limit = fix.options.get("group_bytes", _DEFAULT_GROUP_BYTES)
    if EXERCISE:
        limit = min(limit, sum(map(_transfer.size_of, parameters)) // 3)
    groups: list[list[Any]] = []
    size = 0
    for parameter in parameters:
        size += _transfer.size_of(parameter)
        if size > limit or not groups:
            groups.append([])
            size = _transfer.size_of(parameter)
        groups[-1].append(parameter)
    return groups


def all_parameters(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def movable_state(state: dict[Any, Any]) -> list[tuple[Any, Any]]:
    """Counters stay wherever the optimizer puts them."""
    return [(key, value) for key, value in state.items() if _is_movable(key, value)]


def _is_movable(key: Any, value: Any) -> bool:
    return type(value) is torch.Tensor and key != "step" and value.dim() > 0 and value.layout == torch.strided


def bring_back(optimizer: Any, parameters: list[Any]) -> None:
    """Puts on the card for good any state that was loaded to the host."""
    for parameter in parameters:
        state = optimizer.state.get(parameter, {})
        for key, value in movable_state(state):
            if value.is_cpu:
                state[key] = value.to(parameter.device)


@functools.lru_cache(maxsize=None)
def load_state_to_host() -> None:
    """After this, loaded state waits on the host until the next step decides where it belongs."""
    original = Optimizer._process_value_according_to_param_policy

    def on_host(parameter: Any, value: Any, identity: Any, groups: Any, key: Any = None) -> Any:
        if not parameter.is_cuda or not _is_movable(key, value):
            return original(parameter, value, identity, groups, key)
        stand_in = torch.empty(0, dtype=parameter.dtype, device="cpu")
        return original(stand_in, value, identity, groups, key)

    Optimizer._process_value_according_to_param_policy = staticmethod(on_host)
    for package in ("lightning.fabric", "lightning_fabric"):
        imports.when_imported(f"{package}.utilities.optimizer", _keep_lightning_from_moving_state)


def _keep_lightning_from_moving_state(module: Any) -> None:
    original = module._optimizer_to_device

    def move(optimizer: Any, device: Any) -> None:
        if torch.device(device).type != "cuda" or not all(p.is_cuda for p in all_parameters(optimizer)):
            original(optimizer, device)

    module._optimizer_to_device = move


def _subclasses(kind: Any) -> Iterator[Any]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _wrap_steps() -> None:
    """PyTorch wraps each class's step in the code that runs hooks. The layers go inside that."""
    add_hooks = Optimizer.profile_hook_step
    Optimizer.profile_hook_step = staticmethod(lambda step: add_hooks(_layered(step)))
    # In a notebook, schedulers may hold on to a step that is wrapped already.
    for kind in set(_subclasses(Optimizer)):
        hooked: Any = vars(kind).get("step")
        for cell in getattr(hooked, "__closure__", None) or () if getattr(hooked, "hooked", False) else ():
            if cell.cell_contents is hooked.__wrapped__:
                cell.cell_contents = _layered(cell.cell_contents)


def _layered(step: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(step)
    def layered(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if id(optimizer) in _stepping or _is_on_host(optimizer) or _wraps_another(optimizer):
            return step(optimizer, *args, **kwargs)
        _stepping.add(id(optimizer))
        try:
            return _step_in_layers(step, optimizer, args, kwargs)
        finally:
            _stepping.discard(id(optimizer))

    return layered


def _is_on_host(optimizer: Any) -> bool:
    return not any(parameter.is_cuda for parameter in all_parameters(optimizer))


def _wraps_another(optimizer: Any) -> bool:
    return any(isinstance(value, Optimizer) for value in vars(optimizer).values())


def _step_in_layers(step: Callable[..., Any], optimizer: Any, args: tuple, kwargs: dict) -> Any:
    kind = type(optimizer)
    if kind not in _judged:
        _judged[kind] = treats_parameters_alone(optimizer, step)
    if not _judged[kind]:
        raise _layers[0][2].error(f"{kind.__name__} could not be shown to treat each parameter alone.")
    call = inspect.signature(step).bind(optimizer, *args, **kwargs)
    closure, loss = call.arguments.get("closure"), None
    if closure is not None:
        call.arguments["closure"] = None
        with torch.enable_grad():
            loss = closure()
    groups = _Groups(optimizer, lambda: step(*call.args, **call.kwargs))
    run: Step = groups.step
    for _, layer, _ in _layers:
        run = functools.partial(_enter, layer, optimizer, run)
    run([parameter for parameter in all_parameters(optimizer) if parameter.grad is not None])
    groups.keep_changes()
    return loss


def _enter(layer: Layer, optimizer: Any, step: Step, parameters: list[Any]) -> None:
    layer(optimizer, parameters, step)


class _Groups:
    """Some optimizers count steps in their parameter groups, so every partial step starts from the same settings."""

    def __init__(self, optimizer: Any, step: Callable[[], Any]) -> None:
        self._optimizer, self._step = optimizer, step
        self._groups = optimizer.param_groups
        self._changed: dict[int, dict[str, Any]] = {}

    def step(self, parameters: list[Any]) -> None:
        chosen = set(map(id, parameters))
        parts = {}
        for index, group in enumerate(self._groups):
            members = [parameter for parameter in group["params"] if id(parameter) in chosen]
            if members:
                parts[index] = {**group, "params": members}
        if not parts:
            return
        self._optimizer.param_groups = list(parts.values())
        try:
            self._step()
        finally:
            self._optimizer.param_groups = self._groups
        self._changed.update(parts)

    def keep_changes(self) -> None:
        for index, part in self._changed.items():
            self._groups[index].update({key: value for key, value in part.items() if key != "params"})
