"""Tells fixes of a write to a storage before it happens, through whichever tensor it comes.

Version counters cannot do this: they tell only afterwards, and not at all of a write through `.data`.
"""

from __future__ import annotations

import functools
import sys
import traceback
import weakref
from typing import Callable, Iterator, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, UntypedStorage
from torch.library import Library

from oomless import nested
from oomless.runtime import interposer, storages
from oomless.runtime.pause import Pause
from oomless.runtime.runtime import Runtime

# Their schemas do not say that they write these arguments.
_UNDECLARED = {
    "aten::native_batch_norm": ("running_mean", "running_var"),
    "aten::cudnn_batch_norm": ("running_mean", "running_var"),
    "aten::batch_norm_update_stats": ("running_mean", "running_var"),
    "aten::batch_norm_gather_stats": ("running_mean", "running_var"),
    "aten::batch_norm_gather_stats_with_counts": ("running_mean", "running_var"),
    "aten::rrelu_with_noise": ("noise",),
}
# These change a tensor's size or flags, and none of its bytes.
_METADATA_ONLY = frozenset({
    "as_strided_", "detach_", "rename_", "requires_grad_", "resize_", "resize_as_", "_resize_output_", "retain_grad",
    "set_", "set_data", "record_stream", "_coalesced_", "sparse_resize_", "sparse_resize_and_clear_",
    "resize_as_sparse_",
})  # fmt: skip
_NUMBERS = frozenset((bool, int, float, complex))
_COLLECTIVES = ("all", "broadcast", "gather", "recv", "reduce", "scatter")


class Written:
    """Which arguments an operator writes."""

    def __init__(self, schema: torch.FunctionSchema) -> None:
        undeclared = _UNDECLARED.get(schema.name, ())
        self.arguments = [
            (position, argument.name)
            for position, argument in enumerate(schema.arguments)
            if argument.name in undeclared or (argument.alias_info is not None and argument.alias_info.is_write)
        ]
        names = [argument.name for argument in schema.arguments]
        self.is_first_alone = self.arguments == [(0, "self")] and str(schema.arguments[0].type) == "Tensor"
        self._training = names.index("training") if undeclared and "training" in names else None

    def tensors(self, args: Sequence[object], kwargs: Mapping[str, object]) -> Iterator[Tensor]:
        if self._training is not None and not (self._training < len(args) and args[self._training]):
            return
        for position, name in self.arguments:
            value = args[position] if position < len(args) else kwargs.get(name)
            for item in value if isinstance(value, (list, tuple)) else (value,):
                if isinstance(item, Tensor):
                    yield item


class Watcher:
    """Hears of the next write to each storage that it watches, for as long as it lives."""

    def before_write(self, storage: UntypedStorage) -> None:
        raise NotImplementedError

    def before_collective(self, storage: UntypedStorage) -> None:
        """It may write the storage at any time until the script waits for it."""
        self.before_write(storage)

    def fears_foreign_code(self) -> bool:
        """Whether to assume a write when the storage is handed to code that PyTorch cannot see into."""
        return True

    def before_release_by_fsdp(self, storage: UntypedStorage) -> None:
        """FSDP empties the storage of its weights, and fills it again before their module's backward pass."""


class _Watched(storages.WeakStorage):
    """A storage's watchers. As a weak reference, it keeps another storage from taking the same identity."""

    def __init__(self, storage: UntypedStorage, registry: dict[int, _Watched]) -> None:
        super().__init__(storage)
        self.watchers: dict[int, weakref.ref[Watcher]] = {}
        self._registry = registry

    def forget(self, key: int, _: object = None) -> None:
        self.watchers.pop(key, None)
        if not self.watchers and self._registry.get(self.cdata) is self:
            del self._registry[self.cdata]


class Writes:
    def __init__(self, runtime: Runtime) -> None:
        self._watched: dict[int, _Watched] = {}
        self._owners: dict[int, Watcher] = {}
        self._pause = runtime.service(Pause)
        self.managed_by_fsdp: dict[int, storages.WeakStorage] = {}
        self.stays_armed = 0  # others that need the interposer
        runtime.around(UntypedStorage, "resize_", self._resize)
        for name in dir(dist.ProcessGroup) if dist.is_available() else ():
            if name.lstrip("_").startswith(_COLLECTIVES):
                runtime.around(dist.ProcessGroup, name, self._collective)
        self._knows_writers = False
        runtime.around(Library, "define", self._define)
        runtime.around(type(torch.ops), "load_library", self._load_library)
        _listeners.append(self)
        runtime.on_close(lambda: _listeners.remove(self))

    def _arm(self) -> None:
        if not self._knows_writers:
            self._knows_writers = True
            _interpose_writers()
        interposer.arm(True)

    def _define(self, define: Callable[..., str], library: Library, /, *args: object, **kwargs: object) -> str:
        """A library may be imported in the middle of a step."""
        defined = define(library, *args, **kwargs)
        name = defined.rpartition("::")[2].partition(".")[0]
        for schema in torch._C._jit_get_schemas_for_operator(f"{library.ns}::{name}") if self._knows_writers else ():
            if schema.is_mutable:
                _interpose(schema)
        return defined

    def _load_library(self, load: Callable[..., None], /, *args: object, **kwargs: object) -> None:
        load(*args, **kwargs)
        self.notice_new_operators()

    def notice_new_operators(self) -> None:
        if self._knows_writers:
            _interpose_writers()

    def watch(self, storage: UntypedStorage, watcher: Watcher) -> storages.WeakStorage:
        watched = self._watched.get(storage._cdata)
        if watched is None:
            watched = self._watched[storage._cdata] = _Watched(storage, self._watched)
        watched.watchers[id(watcher)] = weakref.ref(watcher, functools.partial(watched.forget, id(watcher)))
        self._arm()
        return watched

    def watch_own(self, storage: UntypedStorage, watcher: Watcher) -> None:
        """Quicker, for a watcher that keeps the storage alive until it calls `unwatch`."""
        if self._owners.setdefault(storage._cdata, watcher) is not watcher:
            self.watch(storage, watcher)
        self._arm()

    def unwatch(self, storage: UntypedStorage, watcher: Watcher) -> None:
        key = storage._cdata
        if self._owners.get(key) is watcher:
            del self._owners[key]
        if key in self._watched:
            self._watched[key].forget(id(watcher))

    def is_idle(self) -> bool:
        return not (self._watched or self._owners or self.stays_armed)

    def _is_watched(self, tensor: Tensor) -> bool:
        key = storages.identity(tensor) if storages.has_storage(tensor) else None
        return key in self._watched or key in self._owners

    def announce(self, tensor: Tensor) -> None:
        """Says that the tensor is about to be written."""
        if self._is_watched(tensor):
            self.announce_storage(tensor.untyped_storage())

    def announce_storage(self, storage: UntypedStorage) -> None:
        key = storage._cdata
        if (key in self._watched or key in self._owners) and key not in self.managed_by_fsdp:
            with self._pause:
                for watcher in self._take_watchers(storage):
                    watcher.before_write(storage)

    def announce_foreign_code(self, tensor: Tensor) -> None:
        if self._is_watched(tensor):
            with torch._C.DisableTorchFunction():
                storage = tensor.untyped_storage()
            for watcher in self._watchers(storage):
                if watcher.fears_foreign_code():
                    self.unwatch(storage, watcher)
                    with self._pause:
                        watcher.before_write(storage)

    def _watchers(self, storage: UntypedStorage) -> list[Watcher]:
        watched = self._watched.get(storage._cdata)
        watchers = [reference() for reference in list(watched.watchers.values())] if watched else []
        return [watcher for watcher in (self._owners.get(storage._cdata), *watchers) if watcher is not None]

    def _take_watchers(self, storage: UntypedStorage) -> list[Watcher]:
        watchers = self._watchers(storage)
        self._watched.pop(storage._cdata, None)
        self._owners.pop(storage._cdata, None)
        return watchers

    def _collective(self, start: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        """Their schemas do not say what they write."""
        for tensor in filter(storages.is_dense, () if self.is_idle() else nested.tensors_in((args, kwargs))):
            storage = tensor.untyped_storage()
            with self._pause:
                for watcher in [] if storage._cdata in self.managed_by_fsdp else self._take_watchers(storage):
                    watcher.before_collective(storage)
        return start(*args, **kwargs)

    def _resize(self, resize: Callable[..., object], storage: UntypedStorage, size: int) -> object:
        if size < storage.nbytes():
            if _is_called_by_fsdp():
                self.managed_by_fsdp.setdefault(storage._cdata, storages.WeakStorage(storage))
                for watcher in self._take_watchers(storage):
                    watcher.before_release_by_fsdp(storage)
            else:
                self.announce_storage(storage)
        return resize(storage, size)


def _is_called_by_fsdp() -> bool:
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    caller = next(name for name in callers if not name.startswith(("oomless", "torch.storage")))
    return caller.startswith("torch.distributed")


# Kernels cannot be taken off on every PyTorch, so they serve whichever runtime is open.
_listeners: list[Writes] = []


class _WriterKernel:
    def __init__(self, name: str, schema: torch.FunctionSchema) -> None:
        self._name, self._schema = name, schema

    @functools.cached_property
    def _facts(self) -> tuple[Callable[..., object], Written, list[int]]:
        takes_numbers = torch._C._should_allow_numbers_as_tensors(self._schema.name.partition("::")[2])
        tensors = [at for at, argument in enumerate(self._schema.arguments) if str(argument.type) == "Tensor"]
        return interposer.overload(self._name)._op, Written(self._schema), [] if takes_numbers else tensors

    def __call__(self, *args: object, **kwargs: object) -> object:
        operator, written, tensor_positions = self._facts
        if all(map(Writes.is_idle, _listeners)):
            interposer.arm(False)
        with interposer.bypassed(), torch._C.DisableTorchFunction():
            for tensor in (
                args[:1] if written.is_first_alone and type(args[0]) is Tensor else written.tensors(args, kwargs)
            ):
                for writes in _listeners:
                    writes.announce(tensor)
            for at in tensor_positions:
                # A number that C++ had wrapped as a tensor arrives as a number again.
                if at < len(args) and type(args[at]) in _NUMBERS:
                    dtype = {float: torch.float64, complex: torch.complex128}.get(type(args[at]))
                    args = (*args[:at], torch.tensor(args[at], dtype=dtype, device="cpu"), *args[at + 1 :])
            return operator(*args, **kwargs)


_looked_at: set[str] = set()
_interposed: set[str] = set()


def _interpose_writers() -> None:
    new = set(torch._C._dispatch_get_all_op_names()) - _looked_at
    _looked_at.update(new)
    for schema in torch._C._jit_get_all_schemas() if new else ():
        if (schema.is_mutable or schema.name in _UNDECLARED) and _name_of(schema) in new:
            _interpose(schema)


def _name_of(schema: torch.FunctionSchema) -> str:
    return f"{schema.name}.{schema.overload_name}" if schema.overload_name else str(schema.name)


def _interpose(schema: torch.FunctionSchema) -> None:
    name = _name_of(schema)
    if name not in _interposed and _passes_through_python(name, schema):
        _interposed.add(name)
        interposer.interpose(name, _WriterKernel(name, schema))


def _passes_through_python(name: str, schema: torch.FunctionSchema) -> bool:
    return (
        name.partition("::")[2].partition(".")[0] not in _METADATA_ONLY
        and "name" not in schema.overload_name  # of named dimensions
        and name != "aten::pow.Tensor_Tensor_out"  # `2 ** x` gives it a wrapped number that lives on the card
        and (name.startswith("aten::") or "__torch__" not in str(schema))
    )
