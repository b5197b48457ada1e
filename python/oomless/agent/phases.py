"""Follows the run through its steps and phases."""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import re
import sys
import threading
from types import FrameType
from typing import Any, Callable, Hashable, Iterable, Iterator

import torch

from oomless import hooks
from oomless.agent import native, owners, pauses, steps
from oomless.runtime.storages import gradient_of

_PHASES = ("setup", "forward", "backward", "optimizer", "validation", "save", "load")  # trace::Phase
_VALIDATING_FUNCTION = re.compile(r"(^|_)(val|valid|validate|validation|eval|evaluate|evaluation|test)(_|$)")
_SAMPLING_FUNCTION = re.compile(r"(^|_)(sample|sampling|generate|inference|visuali[sz]e|log_images)(_|$)")

# Listeners, which hear nothing of what is passed over. After an outermost backward pass, and around an outermost
# optimizer step, which they are given.
on_backward_end: list[Callable[[], None]] = []
before_step: list[Callable[[Any], None]] = []
after_step: list[Callable[[Any], None]] = []
# Before an outermost module call, outside backward; they are given the module.
on_model_call: list[Callable[[Any], None]] = []
# After every step, passed over or not.
on_step_end: list[Callable[[], None]] = []

times_entered: collections.Counter[str] = collections.Counter()


class _Run:
    phase = "setup"
    changing_phase = threading.RLock()
    backward_depth = step_depth = 0
    stepped_in_backward = updates_in_backward = False
    trained = built_optimizer = has_stepped = False


class _Models:
    """Outermost modules, by handle."""

    has_trained_weights: dict[int, bool] = {}
    trained_in_train_mode: set[int] = set()
    trained_in_eval_mode: set[int] = set()
    presumed_validating: set[int] = set()  # in eval mode with gradients on, until a backward pass says otherwise


def current() -> str:
    return _Run.phase


def in_backward() -> bool:
    return _Run.backward_depth > 0


def updates_in_backward() -> bool:
    return _Run.updates_in_backward


def _enter(name: str) -> None:
    times_entered[name] += 1
    _Run.phase = name
    native.enter_phase(_PHASES.index(name))


class _Interlude:
    """Those of several threads may end in any order."""

    open: list[_Interlude] = []

    def __init__(self) -> None:
        self._before = _Run.phase
        self.open.append(self)

    def end(self) -> None:
        later = self.open[self.open.index(self) + 1 :]
        self.open.remove(self)
        if later:
            later[0]._before = self._before
        else:
            _enter(self._before)


@contextlib.contextmanager
def phase(name: str) -> Iterator[None]:
    if not _Run.backward_depth:
        _catch_up()
    with _Run.changing_phase:
        interlude = _Interlude()
        _enter(name)
    try:
        yield
    finally:
        with _Run.changing_phase:
            interlude.end()


@functools.lru_cache(maxsize=None)
def _purpose(function: str) -> str:
    if _VALIDATING_FUNCTION.search(function) and not function.startswith("test_") or function == "test_step":
        return "validating"
    return "sampling" if _SAMPLING_FUNCTION.search(function) else ""


def _has_trained_weights(model: torch.nn.Module, handle: int) -> bool:
    if handle not in _Models.has_trained_weights or not native.passing():
        trained = {id(item) for optimizer in owners.optimizers for item in _weights_of(optimizer)}
        _Models.has_trained_weights[handle] = any(id(parameter) in trained for parameter in model.parameters())
    return _Models.has_trained_weights[handle]


def _is_validation(model: torch.nn.Module) -> bool:
    """Not every call without gradients is: training steps also run frozen encoders and teachers."""
    handle, gradients = owners.handle_of(model), torch.is_grad_enabled()
    if gradients and model.training:
        _Models.trained_in_train_mode.add(handle)
        return False
    if not (owners.optimizers or _Run.trained):
        return False
    frame: FrameType | None = sys._getframe(2)
    sampling = False
    while frame is not None:
        name = frame.f_code.co_name
        if _purpose(name) == "validating":
            return True
        is_pipeline = name == "__call__" and ".pipelines." in frame.f_globals.get("__name__", "")
        sampling = sampling or is_pipeline or _purpose(name) == "sampling"
        frame = frame.f_back
    if sampling and not gradients:
        return True
    if model.training:
        return False
    if not gradients:
        return _Run.phase == "validation" or _has_trained_weights(model, handle)
    # A model that is trained in eval mode, to freeze its statistics, has gradients on too.
    switched = _Run.trained and handle in _Models.trained_in_train_mode and handle not in _Models.trained_in_eval_mode
    if switched and _has_trained_weights(model, handle):
        _Models.presumed_validating.add(handle)
    return bool(_Models.presumed_validating)


def model_called(model: torch.nn.Module) -> None:
    """An outermost module call begins."""
    if _Run.backward_depth or not torch.cuda.is_initialized() or _Run.phase in ("save", "load"):
        return
    _catch_up()
    pauses.Progress.batches += 1
    validating = _is_validation(model)
    if not validating:
        _Models.presumed_validating.clear()
    _enter("validation" if validating else "forward")
    _tell(on_model_call, model)
    if not _Run.step_depth:
        native.count_pass(bool(owners.optimizers))


def _tell(listeners: Iterable[Callable[..., None]], *args: object) -> None:
    for listener in () if native.passing() else listeners:
        listener(*args)


def _end_step() -> None:
    if not native.passing():
        owners.tag_lasting()
    native.count_step()
    for listener in on_step_end:
        listener()
    _enter("forward")


_rounds = steps.Rounds(_end_step)
_by_hand = steps.UpdateByHand()


def _weights_of(optimizer: torch.optim.Optimizer) -> Iterator[torch.Tensor]:
    return (item for group in getattr(optimizer, "param_groups", ()) for item in group["params"])


def _updater(optimizer: torch.optim.Optimizer) -> int:
    """A new optimizer for the same weights takes the old one's turn."""
    return id(next(_weights_of(optimizer), optimizer))


def _others_hold_gradients(updaters: Iterable[Hashable]) -> bool:
    done = set(updaters)
    with torch._C.DisableTorchFunction():
        others = (optimizer for optimizer in owners.optimizers if _updater(optimizer) not in done)
        return any(item.is_leaf and gradient_of(item) is not None for other in others for item in _weights_of(other))


def _catch_up() -> None:
    """Ends a step that only now turns out to be over."""
    if _by_hand.has_happened(in_backward=False):
        _rounds.updated(steps.BY_HAND, lambda _: False)
    _rounds.training_goes_on()


def finish() -> None:
    """The script has ended."""
    _catch_up()
    _rounds.close()


def _begin_training_backward() -> None:
    _catch_up()
    if _Models.presumed_validating and _Run.phase == "validation":
        native.retract_validation()
        _Models.trained_in_eval_mode |= _Models.presumed_validating
    _Models.presumed_validating.clear()
    if not _Run.has_stepped:
        _by_hand.before_backward(owners.optimizers)


def _watched_backward(accumulates: bool, run: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    if not torch.cuda.is_initialized():
        return run(*args, **kwargs)
    before, outermost = _Run.phase, not _Run.backward_depth
    if outermost and accumulates:
        _begin_training_backward()
    _Run.backward_depth += 1
    _enter("backward")
    native.begin_backward()
    try:
        result = run(*args, **kwargs)
    finally:
        native.end_backward()
        _Run.backward_depth -= 1
        if outermost and accumulates and not native.passing():
            owners.tag_gradients()
    if outermost and accumulates:
        _backward_ended()
    elif outermost:  # a gradient penalty, or guidance while sampling
        _enter(before)
    return result


def _backward_ended() -> None:
    _Run.trained = True
    _tell(on_backward_end)
    native.count_backward()
    _rounds.backward_ended()
    _by_hand.after_backward()
    if _Run.step_depth:
        _enter("optimizer")
        return
    updated = _Run.stepped_in_backward or _by_hand.has_happened(in_backward=True)
    _Run.stepped_in_backward = False
    _Run.updates_in_backward |= updated
    if updated or not owners.optimizers:
        _rounds.updated(steps.BY_HAND, _others_hold_gradients)


def watched_step(step: Callable[..., object], optimizer: Any, /, *args: object, **kwargs: object) -> object:
    if _Run.step_depth or not torch.cuda.is_initialized():
        return step(optimizer, *args, **kwargs)
    _Run.has_stepped = True
    _by_hand.forget()
    if _Run.backward_depth:
        _Run.stepped_in_backward = True
        with phase("optimizer"):
            return step(optimizer, *args, **kwargs)
    owners.optimizers.add(optimizer)
    _tell(before_step, optimizer)
    _enter("optimizer")
    _Run.step_depth += 1
    try:
        result = step(optimizer, *args, **kwargs)
    finally:
        _Run.step_depth -= 1
    _tell(after_step, optimizer)
    _rounds.updated(_updater(optimizer), _others_hold_gradients)
    _enter("forward")
    return result


def _constructing(construct: Callable[..., None], optimizer: object, /, *args: object, **kwargs: object) -> None:
    construct(optimizer, *args, **kwargs)
    if not _Run.built_optimizer:
        _Run.built_optimizer = True
        native.note("optimizer")


def install() -> None:
    os.register_at_fork(after_in_child=lambda: setattr(_Run, "changing_phase", threading.RLock()))
    hooks.around(torch.optim.Optimizer, "__init__", hooks.Order.AGENT, _constructing)
    hooks.around(torch.autograd, "backward", hooks.Order.AGENT, functools.partial(_watched_backward, True))
    hooks.around(torch.autograd, "grad", hooks.Order.AGENT, functools.partial(_watched_backward, False))
    hooks.around_optimizer_steps(hooks.Order.AGENT, watched_step)
