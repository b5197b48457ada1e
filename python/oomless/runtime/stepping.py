"""Lets fixes run an optimizer's step on some of its parameters at a time. The optimizer's own code does all the
arithmetic, and its hooks and schedulers still see one step.

Only PyTorch's own optimizers are split, as their source shows that they treat each parameter alone. Any other optimizer
steps once, on all of its parameters, as it does without a plan.
"""

from __future__ import annotations

import collections
import contextlib
import enum
import functools
from typing import Callable, ContextManager, Dict, Iterator, List, Protocol, Tuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from oomless import hooks
from oomless.residency.host_memory import HostFullError
from oomless.residency.staging import Staging
from oomless.residency.transfers import Transfers
from oomless.runtime import storages
from oomless.runtime.runtime import Runtime

Step = Callable[[List[Tensor]], None]
_Places = Dict[int, List[Tuple[int, int, Tensor]]]  # by parameter: its group, and its position there

_SEPARABLE = frozenset({
    "Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax", "ASGD", "Muon", "NAdam", "RAdam", "RMSprop", "Rprop",
    "SGD",
})  # fmt: skip


class Order(enum.IntEnum):
    """Of several layers, outermost first."""

    SHARD = enum.auto()
    GROUP = enum.auto()
    STREAM = enum.auto()


class Layer(Protocol):
    def split(self, optimizer: Optimizer, parameters: list[Tensor], step: Step) -> None:
        """Calls `step` with lists that do not overlap."""

    def around_whole(self, optimizer: Optimizer) -> ContextManager[None]:
        """Is entered around a step that cannot be split."""


class Stepping:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._transfers = runtime, runtime.service(Transfers)
        self._staging = runtime.service(Staging)
        self._layers: list[tuple[Order, Layer]] = []  # innermost first
        self._stepping: set[int] = set()
        self._loads_to_host = False
        self._in_host_memory: set[int] = set()
        runtime.on_close(hooks.inside_optimizer_steps(hooks.Order.PLAN, self._step).remove)

    def add_layer(self, order: Order, layer: Layer) -> None:
        if (order, layer) not in self._layers:
            self._layers = sorted([*self._layers, (order, layer)], key=lambda entry: -entry[0])

    def load_state_to_host(self) -> None:
        """After this, loaded state waits in host memory until the next step decides where it belongs."""
        if not self._loads_to_host:
            self._loads_to_host = True
            self._runtime.around(Optimizer, "_process_value_according_to_param_policy", self._load)

    def _load(self, place: Callable[..., Tensor], parameter: Tensor, value: Tensor, /, *args: object) -> Tensor:
        result = place(parameter, value, *args)
        if result is not value and result.dim() > 0 and self._transfers.can_move(result):
            with contextlib.suppress(HostFullError):
                self._transfers.move_to_host(result)
        return result

    def _step(self, step: Callable[..., object], optimizer: Optimizer, /, *args: object, **kwargs: object) -> object:
        wraps_another = any(isinstance(value, Optimizer) for value in vars(optimizer).values())
        if id(optimizer) in self._stepping or wraps_another or not any(p.is_cuda for p in all_parameters(optimizer)):
            return step(optimizer, *args, **kwargs)
        self._stepping.add(id(optimizer))
        try:
            if self._layers and is_separable(optimizer):
                return self._step_in_parts(step, optimizer, *args, **kwargs)  # type: ignore[arg-type]
            with contextlib.ExitStack() as stack:
                for _, layer in reversed(self._layers):
                    stack.enter_context(layer.around_whole(optimizer))
                self.restore_state(optimizer, all_parameters(optimizer))
                return self._staging.call(step, optimizer, *args, **kwargs)
        finally:
            self._stepping.discard(id(optimizer))
            self._transfers.host.sweep()

    def _step_in_parts(
        self, step: Callable[..., object], optimizer: Optimizer, /, closure: Callable[[], object] | None = None
    ) -> object:
        """It takes what the `step` of every separable optimizer takes."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        whole = functools.partial(step, optimizer)
        run: Step = functools.partial(self._step_part, optimizer, _places_in(optimizer), whole)
        for _, layer in self._layers:
            run = functools.partial(layer.split, optimizer, step=run)
        run([parameter for parameter in all_parameters(optimizer) if storages.gradient_of(parameter) is not None])
        return loss

    def _step_part(
        self, optimizer: Optimizer, places: _Places, step: Callable[[], object], parameters: list[Tensor]
    ) -> None:
        self.restore_state(optimizer, parameters)
        groups, members = optimizer.param_groups, collections.defaultdict(list)
        for group, _, parameter in sorted(place for one in parameters for place in places[id(one)]):
            members[group].append(parameter)
        optimizer.param_groups = [{**groups[group], "params": chosen} for group, chosen in members.items()]
        try:
            step()
        finally:
            optimizer.param_groups = groups

    @contextlib.contextmanager
    def working_in_host_memory(self, optimizer: Optimizer) -> Iterator[None]:
        """Steps leave offloaded state where it is meanwhile."""
        was_already = id(optimizer) in self._in_host_memory
        self._in_host_memory.add(id(optimizer))
        try:
            yield
        finally:
            if not was_already:
                self._in_host_memory.discard(id(optimizer))

    def restore_state(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        if id(optimizer) not in self._in_host_memory and not self._transfers.host.is_empty():
            for tensor in state_of(optimizer, parameters):
                if self._transfers.host.holds(tensor) and self._transfers.can_move(tensor):
                    self._transfers.restore(tensor)


def _places_in(optimizer: Optimizer) -> _Places:
    places: _Places = collections.defaultdict(list)
    for number, group in enumerate(optimizer.param_groups):
        for position, parameter in enumerate(group["params"]):
            places[id(parameter)].append((number, position, parameter))
    return places


def is_separable(optimizer: Optimizer) -> bool:
    own = [kind for kind in type(optimizer).__mro__ if not kind.__module__.startswith("torch.optim")]
    base = next(kind for kind in type(optimizer).__mro__ if kind not in own)
    overrides = any(name in vars(kind) for kind in own for name in ("step", "_init_group"))
    # PyTorch picks a group's kernels by all of its parameters, so a part of a mixed group might get others.
    is_uniform = all(
        type(parameter) in (Tensor, torch.nn.Parameter) and parameter.is_cuda and not group.get("differentiable")
        for group in optimizer.param_groups
        for parameter in group["params"]
    )
    return base.__name__ in _SEPARABLE and not overrides and is_uniform and not torch.cuda.is_current_stream_capturing()


def all_parameters(optimizer: Optimizer) -> list[Tensor]:
    """Each once, though a tied one may be listed twice."""
    return list(
        {id(parameter): parameter for group in optimizer.param_groups for parameter in group["params"]}.values()
    )


def state_of(optimizer: Optimizer, parameters: list[Tensor]) -> Iterator[Tensor]:
    """Without the counters, which stay wherever the optimizer puts them, and without what is on disk."""
    for parameter in parameters:
        state = optimizer.state.get(parameter)
        for value in dict.values(state) if isinstance(state, dict) else ():
            if isinstance(value, Tensor) and value.is_cuda and value.dim() > 0 and storages.has_storage(value):
                yield value


def in_groups(optimizer: Optimizer, parameters: list[Tensor], limit: int) -> list[list[Tensor]]:
    """Groups that follow each other are about as large, so that the copies of one hide those of the next. New state
    must be made in the optimizer's own order, which checkpoints keep."""
    if all(map(optimizer.state.get, parameters)):
        parameters = sorted(parameters, key=storages.size_of)
    groups: list[list[Tensor]] = []
    size = 0
    for parameter in parameters:
        size += storages.size_of(parameter)
        if size > limit or not groups:
            groups.append([])
            size = storages.size_of(parameter)
        groups[-1].append(parameter)
    return groups
