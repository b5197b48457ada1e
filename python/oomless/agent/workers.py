"""Measures what a DataLoader's worker adds to the host: its own pages, and the batches that it has ready."""

from __future__ import annotations

import functools
import os
from typing import Any

import torch
from torch.utils.data._utils import fetch

from oomless.agent import native

_BATCHES_READY = 2  # DataLoader's default prefetch_factor
_BATCHES_MEASURED = 3


def _private_bytes() -> int:
    with open("/proc/self/smaps_rollup") as lines:
        return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("Private_Dirty"))


def _batch_bytes(batch: Any) -> int:
    if isinstance(batch, torch.Tensor):
        return batch.numel() * batch.element_size()
    if isinstance(batch, (dict, list, tuple)):
        return sum(map(_batch_bytes, batch.values() if isinstance(batch, dict) else batch))
    return 0


def _measuring(original: Any) -> Any:
    @functools.wraps(original)
    def measured(self: Any, indices: Any) -> Any:
        batch = original(self, indices)
        worker = torch.utils.data.get_worker_info()
        self._batches = getattr(self, "_batches", 0) + 1
        if worker is not None and self._batches <= _BATCHES_MEASURED:
            size = _private_bytes() + _BATCHES_READY * _batch_bytes(batch)
            native.note("loader_worker", f"{os.getppid()} {id(worker.dataset)} {worker.id}", size)
        return batch

    return measured


def install() -> None:
    for fetcher in (fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher):
        fetcher.fetch = _measuring(fetcher.fetch)
