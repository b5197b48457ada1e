"""Keeps the slices of a call's arguments, results and gradients in host memory while the other slices are computed.

A result or a gradient is then whole on the card only once no slice needs room beside it.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Callable, Iterable, Iterator

import torch
from torch import Tensor, UntypedStorage
from torch.autograd.function import FunctionCtx

from oomless.replay.segment import Replay
from oomless.residency.activations import Limits
from oomless.runtime import storages
from oomless.runtime.plan import Fix
from oomless.runtime.saving import Kept
from oomless.runtime.writes import Watcher, Writes

Park = Callable[[Tensor], Kept]


def _stand_in(tensor: Tensor) -> Tensor:
    """It takes the tensor's place in the graph, and no memory."""
    return tensor.new_zeros(()).expand(tensor.shape)


class _Leave(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, tensor: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return _stand_in(tensor)

    @staticmethod
    def backward(ctx: FunctionCtx, gradient: Tensor | None) -> Tensor | None:
        return gradient


class _Return(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, _stand_in: Tensor, kept: Kept) -> Tensor:
        ctx.set_materialize_grads(False)
        return kept()

    @staticmethod
    def backward(ctx: FunctionCtx, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        return gradient, None


class _Split(torch.autograd.Function):
    """In backward it joins the gradients that `_Copy` has parked."""

    @staticmethod
    def forward(ctx: FunctionCtx, whole: Tensor, dim: int, extent: int, parked: dict[int, Kept]) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.dim, ctx.extent, ctx.parked, ctx.shape = dim, extent, parked, whole.shape
        return tuple(whole.split(extent, dim))

    @staticmethod
    def backward(ctx: FunctionCtx, *of_pieces: Tensor | None) -> tuple[Tensor | None, ...]:
        of_whole = None
        for index, given in enumerate(of_pieces):
            if given is not None:
                of_piece = ctx.parked.pop(index)() if index in ctx.parked else given
                if of_whole is None:
                    of_whole = storages.empty_in_order_of(of_piece, ctx.shape).zero_()
                of_whole.narrow(ctx.dim, index * ctx.extent, given.shape[ctx.dim]).copy_(of_piece)
                del of_piece
        return of_whole, None, None, None


class _Copy(torch.autograd.Function):
    """Gives a piece memory of its own, as offloading moves whole storages."""

    @staticmethod
    def forward(ctx: FunctionCtx, piece: Tensor, index: int, parked: dict[int, Kept], park: Park) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.index, ctx.parked, ctx.park = index, parked, park
        return piece.clone()

    @staticmethod
    def backward(ctx: FunctionCtx, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.parked.pop(ctx.index, None)  # left by a backward pass that failed
        if gradient is not None and not torch.is_grad_enabled():  # the graph of a gradient needs it as it is
            ctx.parked[ctx.index], gradient = ctx.park(gradient), _stand_in(gradient)
        return gradient, None, None, None


class _Argument(Watcher):
    """Autograd's backward would see a write through `.data` to a tensor that it has saved. Copies do not."""

    def __init__(self, writes: Writes, whole: Tensor) -> None:
        self._alias, self._version, self._is_written = whole.detach(), storages.version_of(whole), False
        storages.release_memory(self._alias)
        writes.watch(whole.untyped_storage(), self)

    def before_write(self, storage: UntypedStorage) -> None:
        self._is_written = True

    def fears_foreign_code(self) -> bool:
        return False

    def was_written_unseen(self) -> bool:
        """After any other write autograd either refuses, or needs the bytes as they were."""
        return self._is_written and storages.version_of(self._alias) == self._version


class OffloadedSlices:
    """For one fix on one module."""

    def __init__(self, replay: Replay, fix: Fix, name: str) -> None:
        self._replay, self._activations, self._name = replay, replay.activations, name
        self._limits = Limits(fix, window=0, min_bytes=1)

    @staticmethod
    def is_possible() -> bool:
        """A dispatch mode, such as the tape of a call further out, could not follow a tensor to the host and back."""
        return not torch._C._len_torch_dispatch_stack()

    def _park(self, tensor: Tensor) -> Kept:
        return self._activations.park(tensor, self._limits.fix)

    def pieces_of(self, whole: Tensor, dim: int, extent: int) -> Iterator[Tensor]:
        parked: dict[int, Kept] = {}
        for index, piece in enumerate(_Split.apply(whole, dim, extent, parked)):
            yield _Copy.apply(piece, index, parked, self._park)

    @contextlib.contextmanager
    def saving(self, pieces: Iterable[tuple[Tensor, Tensor]]) -> Iterator[None]:
        """Around one slice, which needs its pieces again in backward. Each comes with its whole."""
        saving, writes = self._replay.saving, self._replay.writes
        arguments = {storages.identity(piece): _Argument(writes, whole) for piece, whole in pieces}

        def offload(tensor: Tensor) -> Kept | None:
            argument = arguments.get(storages.identity(tensor)) if storages.has_storage(tensor) else None
            if argument is None:
                return None
            kept = self._activations.offload(tensor, self._limits) or saving.keep(tensor, outer)
            return functools.partial(self._give_back, argument, kept)

        outer = saving.innermost()
        with saving.packing(offload) if saving.is_free() else contextlib.nullcontext():
            yield
        self._activations.release(0)

    def _give_back(self, argument: _Argument, kept: Kept) -> Tensor:
        if argument.was_written_unseen():
            reason = "one of its arguments was written through `.data` before backward, which its slices cannot follow"
            raise self._replay.events.stop(self._limits.fix, self._name, reason)
        return kept()

    def put_aside(self, result: Tensor) -> Kept:
        kept, stand_in = self._park(result.detach()), _Leave.apply(result)
        return lambda: _Return.apply(stand_in, kept)
