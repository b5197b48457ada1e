"""Stands in for optimizer steps that have been seen, and for the clipping and unscaling before them."""

from __future__ import annotations

import functools
import sys
import weakref
from types import ModuleType
from typing import Callable, Hashable, Mapping

import torch
from torch.optim import Optimizer

from oomless import hooks, imports
from oomless.agent import native, phases, sources
from oomless.agent.fast_forward import backward, branches, distributed, sampled_steps, values
from oomless.runtime.storages import gradient_of

# Every step of these is like the second. Others may start a preconditioner, or keep a history, at any step.
_STEADY = ("torch.optim.", "bitsandbytes.optim.", "transformers.optimization")
_UNSTEADY = ("LBFGS",)
_WEIGHTS_AN_OPERATOR = 64
_MOST_COUNTERS = 32  # of an optimizer's `step` counters, so many are kept true

_steps_run: weakref.WeakKeyDictionary[Optimizer, dict[Hashable, int]] = weakref.WeakKeyDictionary()
# The count of exchanged collectives when an optimizer's own work began, until a step has ended without another.
_exchanges: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
_norms: dict[Hashable, tuple[torch.dtype, torch.device]] = {}


def _is_steady(kind: type) -> bool:
    return kind.__module__.startswith(_STEADY) and kind.__name__ not in _UNSTEADY


def _has_script_hooks(optimizer: Optimizer) -> bool:
    shared = sys.modules[Optimizer.__module__]
    tables = (
        *(getattr(optimizer, f"_optimizer_step_{when}_hooks", {}) for when in ("pre", "post")),
        *(getattr(shared, f"_global_optimizer_{when}_hooks") for when in ("pre", "post")),
    )
    return any(
        not str(getattr(hook, "__module__", "")).startswith("oomless") for table in tables for hook in table.values()
    )


def _held_state(optimizer: Optimizer) -> Mapping[torch.Tensor, dict[str, object]]:
    """What this rank has. Under `shard_optimizer`, asking `optimizer.state` would fetch the other ranks' parts."""
    state = optimizer.state
    return dict(dict.items(state)) if hasattr(state, "complete") else state


def _advance(optimizer: Optimizer, weights: list[torch.Tensor]) -> None:
    """A script may take its step number from the optimizer's state."""
    counters, states = [], _held_state(optimizer)
    for weight in weights if len(weights) <= _MOST_COUNTERS else (weights[0], weights[-1]):
        state = states.get(weight, {})
        count = state.get("step")
        if isinstance(count, int):
            state["step"] = count + 1
        elif isinstance(count, torch.Tensor) and not count.is_cuda:
            counters.append(count)
    if counters:
        torch._foreach_add_(counters, 1)


def _passes_over(optimizer: Optimizer) -> bool:
    """If so, all that the script could notice of the step has been done."""
    groups = optimizer.param_groups
    reached = [gradient_of(weight) is not None for group in groups for weight in group["params"]]
    options = [value for group in groups for value in group.values() if value is None or isinstance(value, bool)]
    key = hash((id(optimizer), len(_held_state(optimizer)), *reached, *options))
    native.add_work(2 + len(reached) // _WEIGHTS_AN_OPERATOR)
    # In backward the recorder looks for nothing new, and each weight may have an optimizer of its own.
    repeats = native.passing() if phases.in_backward() else native.repeats(key, native.TRAINING)
    runs = _steps_run.setdefault(optimizer, {})
    weights = [weight for group in groups for weight in group["params"] if gradient_of(weight) is not None]
    is_true = bool(weights) and native.truth_of(gradient_of(weights[-1])) == native.KNOWN
    meets_ranks = optimizer in _exchanges or distributed.must_keep_pace()  # which may not pass over this step
    if not repeats or key not in runs or meets_ranks or (is_true and values.must_stay_true()):
        runs[key], _exchanges[optimizer] = 0, native.collectives_exchanged()
        return False
    if not runs[key]:
        for weight in weights:
            if weight.is_cuda:
                native.make_unknown(weight)
    runs[key] += 1
    _advance(optimizer, weights)
    return True


def _nothing(_optimizer: Optimizer) -> None:
    return None


def _run(step: Callable[..., object], optimizer: Optimizer, /, *args: object, **kwargs: object) -> object:
    loss = step(optimizer, *args, **kwargs)
    if _exchanges.get(optimizer) == native.collectives_exchanged():
        del _exchanges[optimizer]
    return loss


def _step(
    is_outer: bool, step: Callable[..., object], optimizer: Optimizer, /, *args: object, **kwargs: object
) -> object:
    """The script's step hooks must run. Without any, the plan's work around the step is passed over too."""
    if not torch.cuda.is_initialized() or is_outer == _has_script_hooks(optimizer):
        return step(optimizer, *args, **kwargs)
    closure = args[0] if args else kwargs.get("closure")
    if not _is_steady(type(optimizer)) or len(args) + len(kwargs) > 1 or (kwargs and "closure" not in kwargs):
        native.repeats(id(type(optimizer)), native.TRAINING)
        return step(optimizer, *args, **kwargs)
    if callable(closure) and not native.passing():
        return _run(step, optimizer, functools.partial(_closure_then_look, closure, optimizer))
    loss = None
    if callable(closure):
        with torch.enable_grad():
            loss = closure()
        args, kwargs = (lambda: loss,), {}
    with branches.Paused():
        if not _passes_over(optimizer):
            return _run(step, optimizer, *args, **kwargs)
        if is_outer:
            phases.watched_step(_nothing, optimizer)
        return loss


def _step_unsteady(step: Callable[..., object], optimizer: Optimizer, /, *args: object, **kwargs: object) -> object:
    run = functools.partial(step, optimizer, *args, **kwargs)
    if _is_steady(type(optimizer)) or sampled_steps.has_arguments(args, kwargs):
        return run()
    return sampled_steps.step(run, optimizer)


def _closure_then_look(closure: Callable[[], object], optimizer: Optimizer) -> object:
    loss = closure()
    _passes_over(optimizer)  # which it cannot, as this step is being recorded
    return loss


def _clip_norm(clip: Callable[..., torch.Tensor], /, *args: object, **kwargs: object) -> torch.Tensor:
    if not torch.cuda.is_initialized() or phases.in_backward():
        return clip(*args, **kwargs)
    place = sources.calling_line()
    with branches.Paused():
        if native.repeats(hash(place), native.OTHER) and place in _norms:
            dtype, device = _norms[place]
            return backward.allocated(lambda: [torch.empty((), dtype=dtype, device=device)])[0]
        norm = clip(*args, **kwargs)
    _norms.pop(place, None)
    is_true = native.truth_of(norm) == native.KNOWN
    if type(norm) is torch.Tensor and norm.is_cuda and not (is_true and values.must_stay_true()):
        _norms[place] = norm.dtype, norm.device
    return norm


def _scale_to_norm(scale: Callable[..., None], /, *args: object, **kwargs: object) -> None:
    """The second half of clipping, which accelerate calls on its own."""
    norm: torch.Tensor = args[2] if len(args) > 2 else kwargs.get("total_norm")
    if type(norm) is not torch.Tensor or not norm.is_cuda or phases.in_backward():
        return scale(*args, **kwargs)
    place = sources.calling_line()
    with branches.Paused():
        is_true = native.truth_of(norm) == native.KNOWN
        if not native.repeats(hash((place, "scale")), native.OTHER) or (is_true and values.must_stay_true()):
            scale(*args, **kwargs)


def _unscale(unscale: Callable[..., object], scaler: object, optimizer: Optimizer, /, *args: torch.Tensor) -> object:
    """Gradients that are not known are taken to be finite, so the flag stays as it is."""
    with branches.Paused():
        gradient = next(
            (
                gradient_of(item)
                for group in optimizer.param_groups
                for item in group["params"]
                if gradient_of(item) is not None
            ),
            None,
        )
        repeats = native.repeats(id(optimizer), native.OTHER)
        if not repeats or gradient is None or (native.truth_of(gradient) == native.KNOWN and values.must_stay_true()):
            return unscale(scaler, optimizer, *args)
        found_infinite = args[1]
        return {found_infinite.device: found_infinite}


def _leave_unstaged(staging: ModuleType) -> None:
    """A plan's copies around a loop over all weights would take most of the time of a step that is passed over."""
    hooks.around(staging, "may_stage_now", hooks.Order.FAST_FORWARD, lambda may: not native.passing() and may())


def install() -> None:
    imports.when_imported("oomless.residency.staging", _leave_unstaged)
    hooks.around_optimizer_steps(hooks.Order.FAST_FORWARD, functools.partial(_step, True))
    hooks.inside_optimizer_steps(hooks.Order.FAST_FORWARD, _step_unsteady)
    hooks.inside_optimizer_steps(hooks.Order.FAST_FORWARD, functools.partial(_step, False))
    hooks.around(torch.nn.utils, "clip_grad_norm_", hooks.Order.FAST_FORWARD, _clip_norm)
    if hasattr(torch.nn.utils, "get_total_norm"):
        hooks.around(torch.nn.utils, "get_total_norm", hooks.Order.FAST_FORWARD, _clip_norm)
        hooks.around(torch.nn.utils, "clip_grads_with_norm_", hooks.Order.FAST_FORWARD, _scale_to_norm)
    scaler = getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler)
    hooks.around(scaler, "_unscale_grads_", hooks.Order.FAST_FORWARD, _unscale)
