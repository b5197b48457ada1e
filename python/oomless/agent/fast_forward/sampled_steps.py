"""Has an optimizer whose steps may differ step only one weight of each shape, in a step that is passed over.

Its own code runs, so a preconditioner that begins at step 1,000 still shows. That step is then recorded again, with
every weight.
"""

from __future__ import annotations

import functools
import types
import weakref
from typing import Callable, Dict, Hashable, Union

import torch
from torch import Tensor
from torch.optim import Optimizer

from oomless import hooks
from oomless.agent import native, phases
from oomless.agent.fast_forward import branches, distributed, values
from oomless.runtime.storages import gradient_of

# A step is worth it if it costs so many operators in all and for each weight, and the sample is so much smaller.
_LEAST_WORK, _LEAST_WORK_A_WEIGHT, _WEIGHTS_A_SAMPLE = 1000, 5, 3
_WEIGHTS_AN_OPERATOR = 16


_Table = Dict[Hashable, Union[int, Tensor]]  # as far as its counters go


def _state_of(optimizer: Optimizer, weight: Tensor) -> _Table:
    state = optimizer.state.get(weight)
    return state if isinstance(state, dict) else {}


def _counters(table: _Table) -> dict[Hashable, float]:
    return {
        name: value if isinstance(value, int) else value.item()
        for name, value in dict.items(table)
        if type(value) is int or (isinstance(value, Tensor) and value.dim() == 0 and value.is_cpu)
    }


def _advance(table: _Table, before: dict[Hashable, float], after: dict[Hashable, float]) -> None:
    for name in before.keys() & after.keys() & table.keys():
        table[name] += after[name] - before[name]


class _Sample:
    """The first weight of each kind stands for the others. A script may count steps by the last weight's state."""

    def __init__(self, optimizer: Optimizer, weights: list[list[Tensor]]) -> None:
        self.chosen: list[list[Tensor]] = []  # by group
        self._kinds: list[tuple[list[Tensor], dict[Hashable, float]]] = []  # with the first one's counters
        for group in weights:
            kinds: dict[Hashable, list[Tensor]] = {}
            for weight in group[:-1]:
                kinds.setdefault((weight.shape, weight.dtype, weight.device), []).append(weight)
            self.chosen.append([alike[0] for alike in kinds.values()] + group[-1:])
            self._kinds += ((alike, _counters(_state_of(optimizer, alike[0]))) for alike in kinds.values())

    def step(self, optimizer: Optimizer, run: Callable[[], object]) -> object:
        """If that fails, the counters are as they were."""
        whole = [(group, group["params"]) for group in optimizer.param_groups]
        states = (_state_of(optimizer, weight) for chosen in self.chosen for weight in chosen)
        counted = [(table, _counters(table)) for table in (vars(optimizer), *optimizer.param_groups, *states)]
        for group, chosen in zip(optimizer.param_groups, self.chosen):
            group["params"] = list(chosen)
        try:
            return run()
        except Exception:
            for table, before in counted:
                _advance(table, _counters(table), before)
            raise
        finally:
            for group, weights in whole:
                group["params"] = weights

    def advance_the_others(self, optimizer: Optimizer) -> None:
        for (first, *others), before in self._kinds:
            after = _counters(_state_of(optimizer, first))
            for weight in others:
                _advance(_state_of(optimizer, weight), before, after)


class _Steps:
    """Of one optimizer."""

    def __init__(self) -> None:
        self.key: Hashable = None  # of the weights that had gradients in the last step
        self.is_worth_sampling = self.is_running = self.needs_every_weight = False
        self.sample: _Sample | None = None

    def end_sample(self, optimizer: Optimizer) -> None:
        sample, self.sample = self.sample, None
        if sample is not None:
            sample.advance_the_others(optimizer)


_steps: weakref.WeakKeyDictionary[Optimizer, _Steps] = weakref.WeakKeyDictionary()
_bound_steps: weakref.WeakSet[Callable[..., object]] = weakref.WeakSet()


def _bytes_in_use() -> int:
    stats = (torch._C._cuda_memoryStats(card) for card in range(torch.cuda.device_count()))
    return sum(one["requested_bytes"]["all"]["current"] for one in stats)


def _step_all(steps: _Steps, optimizer: Optimizer, weights: list[list[Tensor]], run: Callable[[], object]) -> object:
    steps.end_sample(optimizer)
    work, exchanges, result = native.work_done(), native.collectives_exchanged(), run()
    count, chosen = sum(map(len, weights)), [one for group in _Sample(optimizer, weights).chosen for one in group]
    is_costly = native.work_done() - work >= max(_LEAST_WORK, _LEAST_WORK_A_WEIGHT * count)
    counts_on_card = any(getattr(_state_of(optimizer, one).get("step"), "is_cuda", False) for one in chosen)
    # Another rank may step every weight meanwhile.
    meets_ranks = native.collectives_exchanged() != exchanges or distributed.must_keep_pace()
    is_smaller = _WEIGHTS_A_SAMPLE * len(chosen) < count
    steps.is_worth_sampling = is_costly and is_smaller and not (counts_on_card or meets_ranks)
    return result


def _step_sample(steps: _Steps, optimizer: Optimizer, weights: list[list[Tensor]], run: Callable[[], object]) -> object:
    steps.sample = steps.sample or _Sample(optimizer, weights)
    try:
        return steps.sample.step(optimizer, run)
    except Exception:  # it keeps lists of its own beside the groups. A true error comes again.
        steps.needs_every_weight = True
        return _step_all(steps, optimizer, weights, run)


def step(run: Callable[[], object], optimizer: Optimizer) -> object:
    """`run` is its step, without a closure."""
    steps = _steps.setdefault(optimizer, _Steps())
    if steps.is_running or steps.needs_every_weight or phases.in_backward() or not torch.cuda.is_initialized():
        return run()
    with branches.Paused(), torch._C.DisableTorchFunction():
        weights = [[one for one in group["params"] if gradient_of(one) is not None] for group in optimizer.param_groups]
        last = next((group[-1] for group in weights if group), None)
        is_true = last is None or (native.truth_of(gradient_of(last)) == native.KNOWN and values.must_stay_true())
        key = hash(tuple(tuple(map(id, group)) for group in weights))
    native.add_work(sum(map(len, weights)) // _WEIGHTS_AN_OPERATOR)
    is_as_last, steps.key = key == steps.key, key
    samples = is_as_last and steps.is_worth_sampling and native.passing() == native.OVER_STEPS and not is_true
    before, steps.is_running = _bytes_in_use(), True
    try:
        result = (_step_sample if samples else _step_all)(steps, optimizer, weights, run)
    finally:
        steps.is_running = False
    # State that grows, or gradients that it frees, would do so for the sample alone.
    steps.needs_every_weight |= is_as_last and _bytes_in_use() != before
    if steps.needs_every_weight:
        steps.end_sample(optimizer)
    if samples and (steps.needs_every_weight or not native.passing()):
        native.ask_for_retake()
    return result


def _assigning(assign: Callable[..., None], optimizer: Optimizer, name: str, value: object, /) -> None:
    """A script may bind a function of its own in the place of `step`, which no hook of PyTorch's sees."""
    if name == "step" and isinstance(value, types.MethodType) and value.__self__ is optimizer:
        is_hooked = value.__func__ is getattr(type(optimizer), name) or value.__func__ in _bound_steps
        value = value if is_hooked else types.MethodType(_sampling(value.__func__), optimizer)
    assign(optimizer, name, value)


def _sampling(own: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(own)
    def sampling(optimizer: Optimizer, /, *args: object, **kwargs: object) -> object:
        run = functools.partial(own, optimizer, *args, **kwargs)
        return run() if has_arguments(args, kwargs) else step(run, optimizer)

    _bound_steps.add(sampling)
    return sampling


def has_arguments(args: tuple[object, ...], kwargs: dict[str, object]) -> bool:
    """Such as a closure, which may run the model."""
    return any(value is not None for value in (*args, *kwargs.values()))


def install() -> None:
    hooks.around(Optimizer, "__setattr__", hooks.Order.FAST_FORWARD, _assigning)
