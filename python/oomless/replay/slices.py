"""Evaluates a function slice by slice, and recomputes each slice in backward. Only one slice's intermediate tensors
exist at a time, and neither the results nor the inputs' gradients are ever held twice."""

from __future__ import annotations

import contextlib
import itertools
from typing import Callable, ContextManager, Iterator, Optional, Sequence

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from oomless.replay.offloaded_slices import OffloadedSlices
from oomless.replay.segment import Replay, Segment
from oomless.runtime import storages
from oomless.runtime.plan import Fix

# For each tensor, the dimension that is cut; None if every slice takes, or gives, the same whole tensor.
Dims = Sequence[Optional[int]]
# compute(start, size, *pieces)
Compute = Callable[..., Sequence[Tensor]]


class NotSliceable(Exception):
    """A slice did not behave as the whole would."""


class _Take(torch.autograd.Function):
    """Gives a slice, and the whole again for the next one. In backward that chain fills one buffer."""

    @staticmethod
    def forward(ctx: FunctionCtx, whole: Tensor, dim: int, start: int, size: int) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.place, ctx.shape = (dim, start, size), whole.shape
        return whole.view_as(whole), whole.narrow(dim, start, size)

    @staticmethod
    def backward(ctx: FunctionCtx, of_whole: Tensor | None, of_slice: Tensor | None) -> tuple[Tensor | None, ...]:
        if of_slice is not None:
            if of_whole is None:
                of_whole = storages.empty_in_order_of(of_slice, ctx.shape).zero_()
            of_whole.narrow(*ctx.place).copy_(of_slice)
        return of_whole, None, None, None


class _Put(torch.autograd.Function):
    """Writes a slice where nothing was written before, so the gradient of the whole passes as it is."""

    @staticmethod
    def forward(ctx: FunctionCtx, whole: Tensor, piece: Tensor, dim: int, start: int) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.place = dim, start, piece.shape[dim]
        whole.narrow(*ctx.place).copy_(piece)
        ctx.mark_dirty(whole)
        return whole

    @staticmethod
    def backward(ctx: FunctionCtx, of_whole: Tensor | None) -> tuple[Tensor | None, ...]:
        return of_whole, None if of_whole is None else of_whole.narrow(*ctx.place), None, None


def _pieces_of(whole: Tensor, dim: int, extent: int) -> Iterator[Tensor]:
    for start in range(0, whole.shape[dim], extent):
        count = min(extent, whole.shape[dim] - start)
        if torch.is_grad_enabled() and whole.requires_grad:
            whole, piece = _Take.apply(whole, dim, start, count)
            yield piece
        else:
            yield whole.narrow(dim, start, count)


@contextlib.contextmanager
def _without_cast_cache() -> Iterator[None]:
    """Slices that shared one half-precision copy of a weight would add up its gradient in half precision."""
    before = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(before)


class Slicer:
    """For one fix on one module."""

    def __init__(self, replay: Replay, fix: Fix, name: str, offloads: bool = False) -> None:
        self.replay, self.fix, self.name = replay, fix, name
        self._offloaded = OffloadedSlices(replay, fix, name) if offloads else None

    def size(self, length: int, largest: int) -> int:
        """Of even slices of at most `largest`."""
        count = max(-(-length // max(largest, 1)), self.fix.integer("min_slices"))
        return -(-length // count)

    def recomputing(self, inputs: Sequence[Tensor]) -> ContextManager[None]:
        if not self.replay.is_possible():
            return contextlib.nullcontext()
        return Segment(self.replay, self.fix, self.name).recording(list(inputs))

    def run(
        self, compute: Compute, inputs: Sequence[Tensor], cuts: Dims, joins: Dims, length: int, size: int
    ) -> list[Tensor]:
        """Joins the slices' results. A cut dimension's extent is a multiple of `length`."""
        offloaded = self._offloaded if OffloadedSlices.is_possible() else None
        pieces_of = _pieces_of if offloaded is None else offloaded.pieces_of
        sources = [
            itertools.repeat(whole) if dim is None else pieces_of(whole, dim, whole.shape[dim] // length * size)
            for whole, dim in zip(inputs, cuts)
        ]

        def evaluate(start: int) -> Sequence[Tensor]:
            pieces = [next(source) for source in sources]
            cut = [(piece, whole) for piece, whole, dim in zip(pieces, inputs, cuts) if dim is not None]
            saving = contextlib.nullcontext() if offloaded is None else offloaded.saving(cut)
            with saving, _without_cast_cache(), self.recomputing(pieces):
                outputs = compute(start, min(size, length - start), *pieces)
                if len(outputs) != len(joins):
                    raise NotSliceable(f"it returned {len(outputs)} tensors, not {len(joins)}")
            return outputs

        starts = range(0, length, size)
        slices: Iterator[Sequence[Tensor]] = map(evaluate, starts)
        if offloaded is not None:
            aside = [list(map(offloaded.put_aside, evaluate(start))) for start in starts]
            slices = ([kept() for kept in aside.pop(0)] for _ in starts)
        results: list[Tensor] = []
        for start in starts:
            outputs, count = next(slices), min(size, length - start)
            if start == 0:
                results = [_room_for(piece, dim, count, length) for piece, dim in zip(outputs, joins)]
            _put(results, outputs, joins, start, count, length)
            del outputs
        self.replay.events.acted(self.fix, self.name, slices=len(starts))
        return results


def _room_for(piece: Tensor, dim: int | None, size: int, length: int) -> Tensor:
    if dim is None:
        return piece
    if dim >= piece.dim() or piece.shape[dim] % size:
        raise NotSliceable(f"a slice of {size} gave a result of shape {list(piece.shape)}")
    return storages.empty_in_order_of(piece, _resized(piece, dim, piece.shape[dim] // size * length))


def _put(results: list[Tensor], pieces: Sequence[Tensor], joins: Dims, start: int, size: int, length: int) -> None:
    for index, (piece, dim) in enumerate(zip(pieces, joins)):
        if dim is not None:
            unit = results[index].shape[dim] // length
            if list(piece.shape) != _resized(results[index], dim, size * unit):
                raise NotSliceable(f"a slice of {size} gave a result of shape {list(piece.shape)}")
            results[index] = _Put.apply(results[index], piece, dim, start * unit)


def _resized(tensor: Tensor, dim: int, extent: int) -> list[int]:
    return [extent if index == dim else old for index, old in enumerate(tensor.shape)]
