"""Chooses the parts to compute as the script reaches them, and lists them in parts.jsonl."""

from __future__ import annotations

import collections
import concurrent.futures
import dataclasses
import json
import os
import sys
import threading
from typing import Callable, NamedTuple, TypeVar

import torch
from torch.nn import Module
from torch.optim import Optimizer

from oomless import hooks, naming
from oomless.agent import phases, ranks
from oomless.parts import trials
from oomless.parts.block import Block, Surroundings
from oomless.parts.optimizer import OptimizerSample
from oomless.parts.stand_ins import UntestableError
from oomless.runtime.plan import Fix, definitions, read_plan

Result = TypeVar("Result")
Call = Callable[..., object]

_FOLDER = os.environ["OOMLESS_VERIFY_PARTS"]
_MOST_WEIGHTS = int(os.environ["OOMLESS_VERIFY_MOST_WEIGHTS"])
_MOST_REPEATED_WEIGHTS = 64_000_000  # beyond this, computing one of the like blocks saves minutes
_PASSES_AFTER_AN_UPDATE = 2  # a GAN has stepped both of its optimizers by then
_MOST_STEPS = 4  # for a script that gets its gradients without `backward`


class _Use(NamedTuple):
    """Of one of the plan's fixes in a block."""

    fix: int  # its position in the plan
    planned: str  # the module that the plan names
    local: str  # that one, or the block itself if it lies inside that one


class _Thread(threading.local):
    is_covered = False  # within a trial, or a call that one stands for


def _is_within(name: str, outer: str) -> bool:
    return name == outer or name.startswith(outer + ".")


def _suits_any_module(fix: Fix) -> bool:
    """Options that have no default describe the call of one module."""
    return not any(option.get("required") for option in definitions()[fix.id]["options"].values())


def _weights_of(module: Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _repeated_weights(module: Module) -> int:
    """Those of the members of its lists that follow another of their class."""
    is_list = isinstance(module, (torch.nn.ModuleList, torch.nn.Sequential))
    seen, weights = set(), 0
    for child in module.children():
        weights += _weights_of(child) if is_list and type(child) in seen else _repeated_weights(child)
        seen.add(type(child))
    return weights


def _is_mostly_repeats(module: Module) -> bool:
    return _repeated_weights(module) > max(_MOST_REPEATED_WEIGHTS, _weights_of(module) / 2)


def _in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def _report(**entry: object) -> None:
    with open(os.path.join(_FOLDER, "parts.jsonl"), "a", encoding="utf-8") as file:
        file.write(json.dumps(entry) + "\n")


class _Selection:
    def __init__(self) -> None:
        self._plans = [read_plan(os.path.join(_FOLDER, name)) for name in ("shipped.json", "scaled_down.json")]
        self._fixes = self._plans[0]
        kinds = [definitions()[fix.id]["target"] for fix in self._fixes]
        self._everywhere = [at for at, kind in enumerate(kinds) if kind == "everywhere"]
        self._targets = [
            (at, name) for at, kind in enumerate(kinds) if kind == "module" for name in self._fixes[at].modules()
        ]
        self._thread = _Thread()
        self._lock = threading.Lock()
        self._parts: dict[object, int | None] = {}  # by kind; None if its children are tried instead
        self._calls: dict[tuple[str, bool], bool] = {}  # whether a part stands for it
        self._count = 0
        self._passes_since_update: int | None = None
        self._steps: collections.Counter[int] = collections.Counter()
        self._has_optimizer = False

    def _alone(self, work: Callable[[], Result]) -> Result:
        """A new thread has none of the script's saved-tensor hooks and modes."""
        device = torch.cuda.current_device()

        def run() -> Result:
            self._thread.is_covered = True
            torch.cuda.set_device(device)
            return work()

        with self._lock, concurrent.futures.ThreadPoolExecutor(1) as pool:
            return pool.submit(run).result()

    def _is_idle(self) -> bool:
        is_loader = torch.utils.data.get_worker_info() is not None
        return self._thread.is_covered or is_loader or not torch.cuda.is_initialized() or ranks.identity()[0] > 0

    def _compute(self, part: trials.Part, plans: list[list[Fix]], **description: object) -> int:
        self._count += 1
        try:
            self._alone(lambda: trials.compute(part, os.path.join(_FOLDER, str(self._count)), *plans))
        except UntestableError as problem:
            description["problem"] = str(problem)
        _report(part=self._count, **description)
        return self._count

    def _untestable(self, name: str, kind: type, problem: UntestableError) -> int:
        self._count += 1
        _report(part=self._count, name=name, type=kind.__name__, problem=str(problem))
        return self._count

    def module_call(self, call: Call, module: Module, /, *args: object, **kwargs: object) -> object:
        if self._is_idle() or _in_backward():
            return call(module, *args, **kwargs)
        key = str(naming.named(module).name), bool(torch.is_grad_enabled())
        if key not in self._calls:
            self._calls[key] = self._cover(key[0], module, args, kwargs)
        self._thread.is_covered = self._calls[key]
        try:
            return call(module, *args, **kwargs)
        finally:
            self._thread.is_covered = False

    def _uses_in(self, name: str) -> list[_Use]:
        around = [
            _Use(at, planned, name)
            for at, planned in self._targets
            if planned == name or (_is_within(name, planned) and _suits_any_module(self._fixes[at]))
        ]
        inside = [_Use(at, planned, planned) for at, planned in self._targets if planned.startswith(name + ".")]
        return around + inside if around else []

    def _cover(self, name: str, module: Module, args: tuple[object, ...], kwargs: dict[str, object]) -> bool:
        """False leaves it to the module's children."""
        uses, weights = self._uses_in(name), _weights_of(module)
        own = [self._fixes[use.fix] for use in uses if use.planned == name]
        if not uses or not (own or weights or module._modules):
            return False
        surroundings = Surroundings(module, (args, kwargs))
        may_descend = bool(module._modules) and all(map(_suits_any_module, own))
        if may_descend and (weights > _MOST_WEIGHTS or _is_mostly_repeats(module)):
            return False
        fixes = {(self._fixes[use.fix].id, repr(self._fixes[use.fix].values), use.local[len(name) :]) for use in uses}
        classes = frozenset(map(type, module.modules()))
        kind = type(module), classes, frozenset(fixes), surroundings.with_gradients, module.training
        if kind not in self._parts:
            try:
                if weights > _MOST_WEIGHTS:
                    raise UntestableError(f"its {weights / 1e6:,.0f} M weights are too many for this machine")
                block = self._alone(lambda: Block(module, args, kwargs, surroundings))
            except UntestableError as problem:
                self._parts[kind] = None if may_descend else self._untestable(name, type(module), problem)
            else:
                self._parts[kind] = self._compute(
                    block,
                    [self._plan_for(fixes, uses) for fixes in self._plans],
                    name=name,
                    type=type(module).__name__,
                    weights=block.weights,
                    shapes=block.shapes,
                    real_shapes=block.real_shapes,
                )
        if self._parts[kind] is not None:
            uses_by_path = [(self._fixes[use.fix].id, use.planned, use.local[len(name) :]) for use in uses]
            _report(like=self._parts[kind], name=name, uses=uses_by_path)
        return self._parts[kind] is not None

    def _plan_for(self, plan: list[Fix], uses: list[_Use]) -> list[Fix]:
        fixes = [plan[at] for at in self._everywhere]
        moved = set()
        for at in sorted({use.fix for use in uses}):
            own = [use for use in uses if use.fix == at]
            values = dict(plan[at].values)
            if any(use.local != use.planned for use in own):
                if (plan[at].id, own[0].local) in moved:
                    continue
                moved.add((plan[at].id, own[0].local))
                values.pop("type", None)
            target = "{" + ",".join(dict.fromkeys(use.local for use in own)) + "}"
            fixes.append(dataclasses.replace(plan[at], target=target, values=values))
        return fixes

    def new_optimizer(self, construct: Call, /, *args: object, **kwargs: object) -> None:
        self._has_optimizer = True
        construct(*args, **kwargs)

    def step(self, step: Call, optimizer: Optimizer, /, *args: object, **kwargs: object) -> object:
        if not self._thread.is_covered:
            self._passes_since_update = self._passes_since_update or 0
            self._steps[id(optimizer)] += 1
            if self._steps[id(optimizer)] > _MOST_STEPS:
                self._finish()
        wraps_another = any(isinstance(value, Optimizer) for value in vars(optimizer).values())
        if self._everywhere and not (self._is_idle() or wraps_another or type(optimizer) in self._parts):
            self._parts[type(optimizer)] = self._cover_optimizer(optimizer, any((*args, kwargs.get("closure"))))
        return step(optimizer, *args, **kwargs)

    def step_ended(self) -> None:
        """A script may update its weights without the optimizer's own `step`."""
        if self._has_optimizer and not self._lock.locked():
            self._passes_since_update = self._passes_since_update or 0

    def _cover_optimizer(self, optimizer: Optimizer, takes_closure: bool) -> int | None:
        plans = [[plan[at] for at in self._everywhere] for plan in self._plans]
        name = type(optimizer).__name__

        def sample_if_planned() -> OptimizerSample | None:
            """One that no fix touches need not be computable."""
            sample = OptimizerSample(optimizer, takes_closure)
            with trials.planned(plans[-1], "") as runtime:
                at_start = len(runtime.events.log)
                sample.rehearse(watched=False)
                if len(runtime.events.log) == at_start:
                    return None
            sample.rehearse(watched=True)
            return sample

        try:
            sample = self._alone(sample_if_planned)
        except UntestableError as problem:
            return self._untestable(name, type(optimizer), problem)
        if sample is None:
            return None
        return self._compute(
            sample, plans, name=name, type=name, weights=sample.weights, shapes=sample.shapes, of=sample.total
        )

    def backward(self, call: Call, /, *args: object, **kwargs: object) -> object:
        if not (self._thread.is_covered or _in_backward()):
            if self._passes_since_update is None and not self._has_optimizer:
                self._passes_since_update = 0
            if self._passes_since_update is not None:
                self._passes_since_update += 1
                if self._passes_since_update == _PASSES_AFTER_AN_UPDATE:
                    self._finish()
        return call(*args, **kwargs)

    def _finish(self) -> None:
        naming.name_all()
        names = {entry.name for _, entry in naming.live_modules()} | {name for name, _ in self._calls}
        for at, name in self._targets if ranks.identity()[0] <= 0 else ():
            if name not in names and not self._fixes[at].flag("late"):
                _report(missing=name, fix=self._fixes[at].id)
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        os._exit(0)


def install() -> None:
    naming.install()
    selection, order = _Selection(), hooks.Order.CAPTURE
    hooks.around_module_calls(order, selection.module_call)
    hooks.around_optimizer_steps(order, selection.step)
    hooks.around(Optimizer, "__init__", order, selection.new_optimizer)
    hooks.around(torch.autograd, "backward", order, selection.backward)
    phases.on_step_end.append(selection.step_ended)
