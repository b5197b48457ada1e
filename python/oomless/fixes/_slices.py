"""Evaluates a function slice by slice, and recomputes each slice in backward. Only one slice's intermediate tensors
exist at a time, and neither the results nor the inputs' gradients are ever held twice."""

from __future__ import annotations

import collections
import contextlib
from typing import Any, Callable, Iterator, Optional, Sequence

import torch
from torch.utils.checkpoint import checkpoint

from oomless.fixes import EXERCISE

# For each tensor, the dimension that is cut; None if every slice takes, or gives, the same whole tensor.
Dims = Sequence[Optional[int]]

# The most slices that one call took, by the fix's id and module. `verify` reports it.
taken: collections.Counter[tuple[str, str]] = collections.Counter()


class NotSliceable(Exception):
    """A slice did not behave as the whole would."""


class _Take(torch.autograd.Function):
    """Gives a slice, and the whole again for the next one. In backward that chain fills one buffer."""

    @staticmethod
    def forward(ctx: Any, whole: Any, dim: int, start: int, size: int) -> Any:
        ctx.set_materialize_grads(False)
        ctx.place, ctx.shape = (dim, start, size), whole.shape
        return whole.view_as(whole), whole.narrow(dim, start, size)

    @staticmethod
    def backward(ctx: Any, of_whole: Any, of_slice: Any) -> Any:
        if of_slice is not None:
            if of_whole is None:
                of_whole = _empty_like(of_slice, ctx.shape).zero_()
            of_whole.narrow(*ctx.place).copy_(of_slice)
        return of_whole, None, None, None


class _Put(torch.autograd.Function):
    """Writes a slice where nothing was written before, so the gradient of the whole passes as it is."""

    @staticmethod
    def forward(ctx: Any, whole: Any, piece: Any, dim: int, start: int) -> Any:
        ctx.set_materialize_grads(False)
        ctx.place = dim, start, piece.shape[dim]
        whole.narrow(*ctx.place).copy_(piece)
        ctx.mark_dirty(whole)
        return whole

    @staticmethod
    def backward(ctx: Any, of_whole: Any) -> Any:
        return of_whole, None if of_whole is None else of_whole.narrow(*ctx.place), None, None


def _empty_like(piece: Any, shape: Sequence[int]) -> Any:
    """With the piece's order of dimensions in memory, which a later `view` relies on."""
    strides, step = [0] * len(shape), 1
    for dim in sorted(range(len(shape)), key=lambda dim: (piece.stride(dim) or piece.numel(), -dim)):
        strides[dim] = step
        step *= max(shape[dim], 1)
    return piece.new_empty_strided(shape, strides)


def _piece(tensors: list[Any], index: int, dim: int, start: int, size: int) -> Any:
    if not (torch.is_grad_enabled() and tensors[index].requires_grad):
        return tensors[index].narrow(dim, start, size)
    tensors[index], piece = _Take.apply(tensors[index], dim, start, size)
    return piece


@contextlib.contextmanager
def _without_cast_cache() -> Iterator[None]:
    """Slices that shared one half-precision copy of a weight would add up its gradient in half precision."""
    before = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(before)


def slice_size(length: int, largest: int) -> int:
    """The size of even slices of at most `largest`."""
    count = max(-(-length // max(largest, 1)), 3 if EXERCISE else 1)
    return -(-length // count)


def recomputed(compute: Callable[..., Any], *args: Any) -> Any:
    if not torch.is_grad_enabled():
        return compute(*args)
    with _without_cast_cache():
        return checkpoint(compute, *args, use_reentrant=False, preserve_rng_state=False)


def in_slices(
    compute: Callable[..., Sequence[Any]], inputs: Sequence[Any], cuts: Dims, joins: Dims, length: int, size: int
) -> list[Any]:
    """Joins the results of `compute(start, size, *pieces)`. A cut dimension's extent is a multiple of `length`."""
    inputs = list(inputs)
    results: list[Any] = []
    for start in range(0, length, size):
        count = min(size, length - start)
        pieces = list(inputs)
        for index, dim in enumerate(cuts):
            if dim is not None:
                unit = inputs[index].shape[dim] // length
                pieces[index] = _piece(inputs, index, dim, start * unit, count * unit)
        outputs = recomputed(compute, start, count, *pieces)
        if len(outputs) != len(joins):
            raise NotSliceable(f"it returned {len(outputs)} tensors, not {len(joins)}")
        if start == 0:
            results = [_room_for(piece, dim, count, length) for piece, dim in zip(outputs, joins)]
        _put(results, outputs, joins, start, count, length)
        del outputs
    return results


def _room_for(piece: Any, dim: int | None, size: int, length: int) -> Any:
    if dim is None:
        return piece
    if dim >= piece.dim() or piece.shape[dim] % size:
        raise NotSliceable(f"a slice of {size} gave a result of shape {list(piece.shape)}")
    return _empty_like(piece, _resized(piece, dim, piece.shape[dim] // size * length))


def _put(results: list[Any], pieces: Sequence[Any], joins: Dims, start: int, size: int, length: int) -> None:
    for index, (piece, dim) in enumerate(zip(pieces, joins)):
        if dim is not None:
            unit = results[index].shape[dim] // length
            if list(piece.shape) != _resized(results[index], dim, size * unit):
                raise NotSliceable(f"a slice of {size} gave a result of shape {list(piece.shape)}")
            results[index] = _Put.apply(results[index], piece, dim, start * unit)


def _resized(tensor: Any, dim: int, extent: int) -> list[int]:
    return [extent if index == dim else old for index, old in enumerate(tensor.shape)]
