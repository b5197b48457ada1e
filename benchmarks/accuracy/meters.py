from __future__ import annotations

from typing import Any, Callable

import torch


def growth(call: Callable[[], Any]) -> int:
    """The peak of one warmed-up call, above the level just before it."""
    call()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before
