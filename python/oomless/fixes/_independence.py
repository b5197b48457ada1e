"""Finds out whether an optimizer gives the same bits when it steps its parameters one by one."""

from __future__ import annotations

import collections
import copy
from typing import Any, Callable

import torch

_KNOWN = {
    "Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax", "ASGD", "Muon", "NAdam", "RAdam",
    "RMSprop", "Rprop", "SGD",
}  # fmt: skip
_STEPS = 3
_SHAPES = ((8, 6), (5, 8), (6, 6))


def treats_parameters_alone(optimizer: Any, step: Callable[[Any], Any]) -> bool:
    kind = type(optimizer)
    if kind.__module__.startswith("torch.optim"):
        return kind.__name__ in _KNOWN
    with torch.random.fork_rng(devices=[]):
        before = torch.get_rng_state()
        try:
            together, apart = (_train(optimizer, step, one_by_one) for one_by_one in (False, True))
        except Exception:  # it needs a GPU, a closure or its own set-up, so nothing is known
            return False
        draws = not torch.equal(before, torch.get_rng_state())
    return not draws and all(torch.equal(one, other) for one, other in zip(together, apart))


def _train(optimizer: Any, step: Callable[[Any], Any], one_by_one: bool) -> list[Any]:
    """Steps a copy of the optimizer on small tensors on the host."""
    generator = torch.Generator().manual_seed(0)

    def draw(shape: tuple[int, ...]) -> Any:
        return torch.randn(shape, generator=generator, device="cpu")

    parameters = [draw(shape).requires_grad_() for shape in _SHAPES]
    start = [parameter.detach().clone() for parameter in parameters]
    twin = object.__new__(type(optimizer))
    for key, value in vars(optimizer).items():
        if key not in ("step", "grad_scale", "found_inf"):
            is_hooks = key.endswith("_hooks")
            vars(twin)[key] = type(value)() if is_hooks else copy.copy(value) if type(value) in (list, dict) else value
    twin.state = collections.defaultdict(dict)
    settings = copy.deepcopy({key: value for key, value in optimizer.param_groups[0].items() if key != "params"})
    if "lr" in settings and not settings["lr"] and settings["lr"] is not None:
        settings["lr"] = 1e-3  # warm-up starts at zero
    for _ in range(_STEPS):
        for index, parameter in enumerate(parameters):
            parameter.grad = draw(parameter.shape) * 100**index
        for part in [[parameter] for parameter in parameters] if one_by_one else [parameters]:
            twin.param_groups = [{**settings, "params": part}]
            step(twin)
        settings = twin.param_groups[0]
    if any(torch.equal(parameter, first) for parameter, first in zip(parameters, start)):
        raise ValueError("the steps changed nothing")
    # An adaptive step size may not have moved yet, but the sums behind it have.
    sums = [float(value) for value in [*settings.values(), *vars(twin).values()] if isinstance(value, (int, float))]
    return [*parameters, torch.tensor(sums, dtype=torch.float64, device="cpu")]
