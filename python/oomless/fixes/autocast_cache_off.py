"""Keeps autocast from holding a half-precision copy of every trained weight until its region ends.

With PyTorch's cache, the uses of a weight in one region share a node in autograd, so their gradients are summed in
half precision. This keeps that node and drops only the memory: a second use casts again, and joins the first's node.
"""

from __future__ import annotations

import functools
import threading
import weakref
from typing import Callable

import torch
from torch import Tensor, UntypedStorage
from torch.autograd.function import FunctionCtx
from torch.autograd.graph import saved_tensors_hooks

from oomless import hooks
from oomless.residency.transfers import Transfers
from oomless.runtime import interposer, storages
from oomless.runtime.plan import Fix
from oomless.runtime.runtime import Runtime
from oomless.runtime.writes import Watcher, Writes


class _Holder(torch.autograd.Function):
    """Never differentiated. Unpacking what it saved gives new values that tensor's place in the graph.

    A node in between would sum some of its gradients before the others, in a double backward.
    """

    @staticmethod
    def forward(context: FunctionCtx, cast: Tensor) -> Tensor:
        context.save_for_backward(cast)
        return torch.empty(0, dtype=cast.dtype, device="cpu")


class _Cast(Watcher):
    """What PyTorch's cache would hold for one weight."""

    def __init__(self, transfers: Transfers, weight: Tensor, cast: Tensor) -> None:
        self._transfers, self._geometry, self._dtype = transfers, storages.geometry(weight), cast.dtype
        self.has_gradient, self._is_parked = cast.requires_grad, False
        self._weight = weight  # so that no other takes its address
        self._values: Callable[[], Tensor] = weight.detach
        self._kept: Tensor | None = None
        if self.has_gradient and _may_hold():
            reference = weakref.proxy(self)
            with saved_tensors_hooks(lambda _: None, lambda _: reference._cast()):
                self._holder = _Holder.apply(cast)
        elif self.has_gradient:
            self._kept = cast

    def _cast(self) -> Tensor:
        return self._values().to(self._dtype)

    def again(self) -> Tensor:
        if self._kept is not None:
            return self._kept
        return self._holder.grad_fn.saved_tensors[0] if self.has_gradient else self._cast()

    def before_write(self, storage: UntypedStorage) -> None:
        """The cache would go on serving the old values."""
        if not self._is_parked:
            self._is_parked, old = True, self._transfers.park(storages.bytes_of(storage))
            self._values = lambda: storages.view_beside(old(), self._geometry)

    def fears_foreign_code(self) -> bool:
        return False


class _Thread(threading.local):
    """Autocast as the script has set it. PyTorch's own cache is off."""

    def __init__(self) -> None:
        self.wants_cache = True
        self.dtype: torch.dtype | None = None  # to which autocast casts on the card, while it is on and caches
        # By the weight's address: older PyTorch gives a kernel a new Python object each time.
        self.casts: dict[tuple[int, torch.dtype], _Cast] = {}


class _AutocastCacheOff:
    def __init__(self, runtime: Runtime, fix: Fix) -> None:
        self._fix, self._events = fix, runtime.events
        self._writes, self._transfers = runtime.service(Writes), runtime.service(Transfers)
        self._thread = _Thread()
        self._caches_without_gradients = _caches_without_gradients()
        runtime.around(torch, "is_autocast_cache_enabled", lambda _: self._thread.wants_cache)
        runtime.around(torch, "set_autocast_cache_enabled", self._set_cache)
        runtime.around(torch, "clear_autocast_cache", self._clear)
        runtime.on_close(hooks.around_assignments(Tensor, "data", self._assign_data).remove)

    def _assign_data(self, assign: Callable[[Tensor, Tensor], None], tensor: Tensor, value: Tensor) -> None:
        for dtype in (torch.float16, torch.bfloat16):
            known = self._thread.casts.get((tensor._cdata, dtype))
            if known is not None:
                known.before_write(tensor.untyped_storage())
        assign(tensor, value)

    def _set_cache(self, set_cache: Callable[[bool], None], wanted: bool) -> None:
        """Entering and leaving a region both end with this."""
        thread, was_casting = self._thread, self._thread.dtype is not None
        is_casting = wanted and torch.is_autocast_enabled()
        thread.wants_cache, thread.dtype = wanted, _autocast_dtype() if is_casting else None
        set_cache(wanted and not is_casting)
        self._writes.stays_armed += is_casting - was_casting
        interposer.arm(not self._writes.is_idle())

    def _clear(self, clear: Callable[[], None]) -> None:
        self._thread.casts.clear()
        clear()

    def cast(self, tensor: Tensor, dtype: torch.dtype) -> Tensor | None:
        """None unless this is autocast's own cast of a weight, for the time of which it switches itself off."""
        if dtype is not self._thread.dtype or torch.is_autocast_enabled() or not _is_cacheable(tensor):
            return None
        known = self._thread.casts.get((tensor._cdata, dtype))
        if known is not None and (known.has_gradient or self._caches_without_gradients):
            return known.again()
        cast = tensor.to(dtype)
        first = self._thread.casts[tensor._cdata, dtype] = _Cast(self._transfers, tensor, cast)
        self._writes.watch(tensor.untyped_storage(), first)
        self._events.acted(self._fix, self._fix.target)
        return cast


def _may_hold() -> bool:
    """torch.func allows neither the hooks nor the function."""
    return torch._C._autograd._saved_tensors_hooks_is_enabled() and not torch._C._are_functorch_transforms_active()


def _autocast_dtype() -> torch.dtype:
    return torch.get_autocast_dtype("cuda") if hasattr(torch, "get_autocast_dtype") else torch.get_autocast_gpu_dtype()


def _is_cacheable(tensor: Tensor) -> bool:
    """As in cached_cast, in PyTorch's autocast_mode.cpp."""
    is_weight = tensor.dtype is torch.float32 and tensor.requires_grad and tensor.is_leaf and not tensor._is_view()
    return is_weight and tensor.is_cuda and storages.is_dense(tensor) and not torch.is_inference_mode_enabled()


def _caches_without_gradients() -> bool:
    """Older PyTorch serves a cast made under no_grad to later uses too, and so loses their gradients."""
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", cache_enabled=True):
        weight = torch.ones(1, 1, dtype=torch.float32, device="cpu", requires_grad=True)
        with torch.no_grad():
            weight.mm(weight)
        return not weight.mm(weight).requires_grad


# The kernel stays for the life of the process, and serves whichever runtime is open.
_open: list[_AutocastCacheOff] = []


def _cast_kernel(tensor: Tensor, dtype: torch.dtype, /, *args: object, **kwargs: object) -> Tensor:
    with interposer.bypassed(), torch._C.DisableTorchFunction():
        cast = _open[-1].cast(tensor, dtype) if _open else None
        return torch.ops.aten.to.dtype(tensor, dtype, *args, **kwargs) if cast is None else cast


@functools.lru_cache(maxsize=None)
def _interpose_casts() -> None:
    interposer.interpose("aten::to.dtype", _cast_kernel)


def install(runtime: Runtime, fix: Fix) -> None:
    _interpose_casts()
    _open.append(_AutocastCacheOff(runtime, fix))
    runtime.on_close(_open.pop)
