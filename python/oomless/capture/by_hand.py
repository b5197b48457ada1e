"""Notices a script that builds an optimizer and updates the weights itself: in hooks, or in a `step` of its own."""

from __future__ import annotations

import weakref

import torch
from torch.optim import Optimizer

_SAMPLED_WEIGHTS, _SAMPLED_ELEMENTS = 16, 1024  # of each optimizer, and of each of those weights


def _sample_of(weight: torch.Tensor) -> str:
    """As text, in which NaN equals itself."""
    elements = weight.detach().flatten()
    return repr(elements[:: len(elements) // _SAMPLED_ELEMENTS + 1].tolist())


def _is_plain(weight: torch.Tensor) -> bool:
    return type(weight) is torch.nn.Parameter and weight.layout is torch.strided and not weight.is_meta


class UpdatesByHand:
    """Goes by values, as a write through `.data` leaves no other sign."""

    def __init__(self) -> None:
        self.are_made = False
        self._has_stepped = False
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._samples: dict[int, str] = {}  # by the id of the weight

    def watch(self, optimizer: Optimizer) -> None:
        self._optimizers.add(optimizer)

    def rule_out(self) -> None:
        """An optimizer's own `step` has been called."""
        self.are_made, self._has_stepped = False, True

    def look(self) -> None:
        """Before each backward pass."""
        if self._has_stepped or self.are_made:
            return
        before, self._samples = self._samples, {}
        for optimizer in self._optimizers:
            members = (item for group in optimizer.param_groups for item in group["params"])
            weights = [item for item in members if item.requires_grad and _is_plain(item)]
            for weight in weights[:: len(weights) // _SAMPLED_WEIGHTS + 1]:
                self._samples[id(weight)] = _sample_of(weight)
        self.are_made = any(before.get(key, sample) != sample for key, sample in self._samples.items())
