"""Gives back the pinned memory that only passes use when the script is about to save.

It is otherwise kept between steps, as pinning is slow. Most savers copy a whole model to the CPU, and would need room
for that beside it.
"""

from __future__ import annotations

import collections
import threading
from typing import Callable

import torch

from oomless import hooks
from oomless.residency.host_memory import HostMemory
from oomless.residency.schedule import is_in_backward
from oomless.runtime.runtime import Runtime


class IdleMemory:
    def __init__(self, runtime: Runtime) -> None:
        self._host = runtime.service(HostMemory)
        self.holders: list[Callable[[], None]] = []  # each lets go of what it is not using
        self._has_asked = False
        self._steps: collections.Counter[int] = collections.Counter()  # by optimizer, since the script last asked
        self._training_thread: int | None = None
        runtime.on_close(hooks.around_optimizer_steps(hooks.Order.COUNTING, self._step).remove)
        runtime.around(torch.nn.Module, "state_dict", self._state_dict)

    def _step(self, step: Callable[..., object], optimizer: object, /, *args: object, **kwargs: object) -> object:
        self._steps[id(optimizer)] += 1
        self._training_thread = threading.get_ident()
        return step(optimizer, *args, **kwargs)

    def _state_dict(self, state_dict: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        if self._steps and threading.get_ident() == self._training_thread:
            asks_in_every_step = self._has_asked and max(self._steps.values()) == 1  # as for an average
            self._has_asked = True
            self._steps.clear()
            if not asks_in_every_step and _may_wait_for_the_card():
                self.give_back()
        return state_dict(*args, **kwargs)

    def give_back(self) -> None:
        for let_go in self.holders:
            let_go()
        self._host.sweep()


def _may_wait_for_the_card() -> bool:
    is_usable = torch.cuda.is_initialized() and not is_in_backward()
    return is_usable and not torch.cuda.is_current_stream_capturing()
