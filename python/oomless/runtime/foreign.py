"""Notices code that can read and write tensors without PyTorch's dispatcher: extensions, Triton, ctypes, NumPy and
torch.compile."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.machinery
import os
import sys
import threading
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Callable, ContextManager, Iterator, Protocol, Sequence

import torch
from torch import Tensor

from oomless import hooks, nested
from oomless.runtime import interposer
from oomless.runtime.runtime import Runtime
from oomless.runtime.writes import Writes

_EXPOSING = ("data_ptr", "numpy", "__dlpack__")


class Listener(Protocol):
    def foreign_code(self, tensors: Sequence[Tensor]) -> ContextManager[None]:
        """Is entered around code that was given these tensors."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.listeners: list[Listener] = []
        self.is_in_compiled_code = False


class Foreign:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._writes = runtime, runtime.service(Writes)
        self.thread = _Thread()
        self.on_entry: list[Callable[[], None]] = []  # of an extension or of compiled code, which can reach any tensor
        for name in _EXPOSING:
            runtime.around(Tensor, name, self._exposing)
        runtime.around(importlib.machinery.ExtensionFileLoader, "exec_module", self._loading)
        for module in list(sys.modules.values()):
            if issubclass(type(module), ModuleType):
                self._watch_if_extension(module)
        runtime.when_imported("torch._dynamo.eval_frame", self._watch_compilation)

    @contextlib.contextmanager
    def heard_by(self, listener: Listener) -> Iterator[None]:
        self.thread.listeners.append(listener)
        try:
            yield
        finally:
            self.thread.listeners.pop()

    def _call(self, call: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        listeners = self.thread.listeners
        if not listeners:
            return call(*args, **kwargs)
        tensors = nested.tensors_in((args, kwargs))
        self.thread.listeners = []
        try:
            with contextlib.ExitStack() as stack:
                for listener in reversed(listeners):
                    stack.enter_context(listener.foreign_code(tensors))
                return call(*args, **kwargs)
        finally:
            self.thread.listeners = listeners

    def _exposing(self, call: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        if (self._writes.is_idle() and not self.thread.listeners) or _is_in_a_kernel():
            return call(*args, **kwargs)
        for tensor in nested.tensors_in((args, kwargs)):
            self._writes.announce_foreign_code(tensor)
        return self._call(call, *args, **kwargs)

    def _enter(self) -> None:
        for action in self.on_entry:
            action()

    def _entering(self, call: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        self._enter()
        return self._exposing(call, *args, **kwargs)

    def _loading(self, execute: Callable[..., None], loader: object, module: ModuleType) -> None:
        execute(loader, module)
        self._watch_if_extension(module)
        self._writes.notice_new_operators()

    def _watch_if_extension(self, module: ModuleType) -> None:
        path = vars(module).get("__file__")
        if isinstance(path, str) and path.endswith(".so") and _takes_tensors(path):
            self._watch_members(module, {id(module)})

    def _watch_members(self, owner: object, seen: set[int]) -> None:
        for name, member in list(vars(owner).items()):
            if name.startswith("__") and name != "__call__" or id(member) in seen:
                continue
            if isinstance(member, BuiltinFunctionType) or type(member).__name__ == "instancemethod":
                self._runtime.around(owner, name, self._entering)
            elif type(member).__name__ == "pybind11_type" or (type(member) is ModuleType and not member.__spec__):
                self._watch_members(member, seen | {id(member)})

    def _watch_compilation(self, eval_frame: ModuleType) -> None:
        hooks.hide_from_dynamo(eval_frame)
        self._runtime.around(eval_frame.OptimizeContext, "__call__", self._compiling)

    def _compiling(self, compile_: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        compiled = compile_(*args, **kwargs)
        if not isinstance(compiled, FunctionType):  # a module, whose forward has come through here
            return compiled

        @functools.wraps(compiled)
        def watched(*args: object, **kwargs: object) -> object:
            if hooks.is_compiling():
                return compiled(*args, **kwargs)
            self._enter()
            before, self.thread.is_in_compiled_code = self.thread.is_in_compiled_code, True
            try:
                return self._call(functools.partial(_uninterposed, compiled), *args, **kwargs)
            finally:
                self.thread.is_in_compiled_code = before

        return watched


def _is_in_a_kernel() -> bool:
    """An operator's schema has said what its kernel writes. Autograd has had its turn by then."""
    is_excluded = torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.AutogradFunctionality)
    return bool(is_excluded and not torch.is_inference_mode_enabled())


def _uninterposed(compiled: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    """Dynamo's guards include the dispatch keys in force, so it would compile again whenever they change."""
    with interposer.bypassed():
        return compiled(*args, **kwargs)


@functools.lru_cache(maxsize=None)
def _takes_tensors(path: str) -> bool:
    """Whether the library is linked against PyTorch's Python bindings, and is not PyTorch."""
    if path.startswith(os.path.dirname(torch.__file__) + os.sep):
        return False
    try:
        return hasattr(ctypes.CDLL(path, os.RTLD_NOLOAD | os.RTLD_LAZY), "THPVariableClass")
    except OSError:
        return False
