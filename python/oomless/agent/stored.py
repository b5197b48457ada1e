"""Which stored tensors a dry run reads, and what stands for the others."""

from __future__ import annotations

import ctypes
import os
from typing import Any, Sequence

import torch

from oomless.agent import hollow


def is_worth_reading(dtype: Any, size: int) -> bool:
    """Large integer tensors are data, such as token ids and lengths, and decide shapes. Bytes are quantised weights."""
    return size <= hollow.LARGE or dtype in (torch.int64, torch.int32, torch.int16, torch.bool)


def has_holes(file: Any) -> bool:
    """True of a download that brought only the outline."""
    try:
        status = os.fstat(file.fileno())
    except (AttributeError, OSError):  # a buffer
        return False
    return status.st_blocks * 512 < status.st_size


def without_values(shape: Sequence[int], dtype: Any) -> Any:
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    size = tensor.numel() * tensor.element_size()
    if 0 < size <= hollow.LARGE:  # a large one is cleared without being touched
        ctypes.memset(tensor.data_ptr(), 0, size)
    hollow.make_hollow(tensor)
    return tensor
