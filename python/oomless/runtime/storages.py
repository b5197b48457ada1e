"""Tensors as what they are to memory: a storage, and a place in it."""

from __future__ import annotations

import functools
from typing import Callable, Sequence, Tuple

import torch
from torch import Tensor, UntypedStorage

Geometry = Tuple[torch.dtype, torch.Size, Tuple[int, ...], int]

_NO_DISPATCH = torch._C._disabled_torch_dispatch_impl
set_data: Callable[[Tensor, Tensor], None] = Tensor.__base__.data.__set__  # past the hook in saving.py
data_of: Callable[[Tensor], Tensor] = Tensor.__base__.data.__get__
gradient_of: Callable[[Tensor], Tensor] = Tensor.__base__.grad.__get__  # or None; past the hook in deferred.py
has_storage: Callable[[Tensor], bool] = torch._C._has_storage
_use_count: Callable[[int], int] = torch._C._storage_Use_Count


def wraps_others(kind: type[Tensor]) -> bool:
    """Whether tensors of this class only stand for others, as quantised and distributed ones do."""
    return kind is not Tensor and kind.__torch_dispatch__ is not _NO_DISPATCH


def is_dense(tensor: Tensor) -> bool:
    """Whether it is no more than a storage and strides."""
    return (
        tensor.layout is torch.strided
        and (tensor.is_cuda or tensor.is_cpu)
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
        and (type(tensor) is Tensor or not wraps_others(type(tensor)))
        and has_storage(tensor)
    )


def parts_of(tensor: Tensor) -> list[Tensor]:
    """The tensors that hold the bytes of a quantised one; any other is its own part."""
    if not (wraps_others(type(tensor)) and hasattr(tensor, "__tensor_flatten__")):
        return [tensor]
    inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [part for one in inner if isinstance(one, Tensor) for part in parts_of(one)]


# Of a tensor's storage. Another storage can take this number only once no weak reference to this one is left.
identity: Callable[[Tensor], int] = torch._C._storage_id


class WeakStorage:
    """As PyTorch's StorageWeakRef, which prints an error if it outlives `torch.storage` when Python ends."""

    __slots__ = ("cdata",)

    def __init__(self, storage: UntypedStorage) -> None:
        self.cdata: int = storage._weak_ref()

    def expired(self) -> bool:
        return bool(UntypedStorage._expired(self.cdata))

    def __del__(self, free: Callable[[int], None] = UntypedStorage._free_weak_ref) -> None:
        free(self.cdata)


def geometry(tensor: Tensor) -> Geometry:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()


def view_of(storage: UntypedStorage, place: Geometry) -> Tensor:
    dtype, shape, strides, offset = place
    return _new_empty(dtype, storage.device).set_(storage, offset, shape, strides)


def view_beside(tensor: Tensor, place: Geometry) -> Tensor:
    """Another view of the tensor's storage."""
    if tensor.dtype is place[0]:
        return tensor.as_strided(place[1], place[2], place[3])
    return view_of(tensor.untyped_storage(), place)


def empty_in_order_of(piece: Tensor, shape: Sequence[int]) -> Tensor:
    """With the piece's order of dimensions in memory, which a later `view` relies on."""
    strides, step = [0] * len(shape), 1
    for dim in sorted(range(len(shape)), key=lambda dim: (piece.stride(dim) or piece.numel(), -dim)):
        strides[dim] = step
        step *= max(shape[dim], 1)
    return piece.new_empty_strided(shape, strides)


def bytes_of(storage: UntypedStorage) -> Tensor:
    return _new_empty(torch.uint8, storage.device).set_(storage)


def size_of(tensor: Tensor) -> int:
    return int(tensor.numel() * tensor.element_size())


def version_of(tensor: Tensor) -> int:
    try:
        return tensor._version  # type: ignore[no-any-return]
    except RuntimeError:  # an inference tensor has none
        return 0


def holders(storage: UntypedStorage) -> int:
    """How many tensors use it."""
    return _use_count(storage._cdata) - 1


def is_alone(tensor: Tensor) -> bool:
    """Whether a dense tensor is all of its storage, so that moving it would leave no view behind."""
    storage = tensor.untyped_storage()
    return tensor._base is None and 0 < tensor.nbytes == storage.nbytes() and _use_count(storage._cdata) == 2


def rebind(tensor: Tensor, storage: UntypedStorage, place: Geometry | None = None) -> None:
    """Gives the tensor other memory, by default with the same layout. It stays the same object, at the same version."""
    with torch._C.DisableTorchFunction():
        if tensor.is_inference() == torch.is_inference_mode_enabled():
            return set_data(tensor, view_of(storage, place or geometry(tensor)))
        with torch.inference_mode(tensor.is_inference()):
            set_data(tensor, view_of(storage, place or geometry(tensor)))


def release_memory(alias: Tensor) -> None:
    """Leaves it its version counter and its place in autograd."""
    set_data(alias, _nothing(alias.dtype, alias.device))


def _new_empty(dtype: torch.dtype, device: torch.device) -> Tensor:
    """An alias is quicker to make than a tensor, but is never an inference tensor."""
    if torch.is_inference_mode_enabled():
        return torch.empty(0, dtype=dtype, device=device)
    return data_of(_nothing(dtype, device))


@functools.lru_cache(maxsize=None)
def _nothing(dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.empty(0, dtype=dtype, device=device)
