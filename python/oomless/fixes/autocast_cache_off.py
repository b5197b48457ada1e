"""Keeps autocast from holding a half-precision copy of every weight until its region ends."""

from __future__ import annotations

import functools
from typing import Any

import torch

from oomless.fixes import Fix


def install(fix: Fix) -> None:
    original = torch.autocast.__init__

    @functools.wraps(original)
    def without_cache(region: Any, *args: Any, **kwargs: Any) -> None:
        original(region, *args, **kwargs)
        region._cache_enabled = False

    torch.autocast.__init__ = without_cache
