"""Everything besides its arguments that decides what a module's call computes, kept so that the call can be repeated
later without leaving a mark."""

from __future__ import annotations

import contextlib
import random
import sys
from typing import Any, Callable, Iterator

import torch

from oomless.fixes import _transfer

# Larger buffers are not copied at each call. src/plan/recompute.cpp leaves out modules that write to one.
_LARGEST_COPIED_BUFFER = 2**20


def _global_settings(generators: list[Any]) -> Iterator[tuple[Callable[[], Any], Callable[[Any], Any]]]:
    yield torch.get_rng_state, torch.set_rng_state
    if torch.cuda.is_initialized():
        generators = [*generators, torch.cuda.default_generators[torch.cuda.current_device()]]
    for generator in generators:
        yield generator.get_state, generator.set_state
    for kernel in ("flash", "mem_efficient", "math", "cudnn"):
        if hasattr(torch.backends.cuda, f"{kernel}_sdp_enabled"):
            yield (
                getattr(torch.backends.cuda, f"{kernel}_sdp_enabled"),
                getattr(torch.backends.cuda, f"enable_{kernel}_sdp"),
            )
    yield torch._C._get_cudnn_enabled, torch._C._set_cudnn_enabled


def _shared_generators() -> Iterator[tuple[Callable[[], Any], Callable[[Any], Any]]]:
    """Other threads draw from these too, so they are wound back only if the call used them."""
    yield random.getstate, random.setstate
    numpy_random: Any = sys.modules.get("numpy.random")
    if numpy_random is not None:
        yield lambda: tuple(_comparable(part) for part in numpy_random.get_state()), numpy_random.set_state


def _comparable(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _autocast_states() -> list[dict[str, Any]]:
    if hasattr(torch, "get_autocast_dtype"):
        states = [(kind, torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cuda", "cpu")]
    else:
        states = [
            ("cuda", torch.is_autocast_enabled(), torch.get_autocast_gpu_dtype()),
            ("cpu", torch.is_autocast_cpu_enabled(), torch.get_autocast_cpu_dtype()),
        ]
    usable = states if torch.cuda.is_initialized() else states[1:]
    return [{"device_type": kind, "enabled": enabled, "dtype": dtype} for kind, enabled, dtype in usable]


class _Attributes:
    """Copies modules' attributes one level deep, and the small tensors among them."""

    def __init__(self) -> None:
        self._clones: dict[int, Any] = {}
        self.uncopied: list[tuple[Any, int]] = []
        self.generators: list[Any] = []

    def copy(self, attributes: dict[str, Any]) -> dict[str, Any]:
        result = dict(attributes)
        for key, value in attributes.items():
            if key == "_buffers" and isinstance(value, dict):
                result[key] = {name: self._tensor(buffer) for name, buffer in value.items()}
            elif isinstance(value, (dict, list, set)) and type(value).__module__ in ("builtins", "collections"):
                result[key] = value.copy()
            elif type(value) is torch.Tensor:
                result[key] = self._tensor(value)
            elif type(value) is torch.Generator:
                self.generators.append(value)
        return result

    def _tensor(self, tensor: Any) -> Any:
        if tensor is None or tensor.requires_grad or tensor.is_inference():
            return tensor
        if _transfer.size_of(tensor) > _LARGEST_COPIED_BUFFER:
            self.uncopied.append((tensor, tensor._version))
            return tensor
        if id(tensor) not in self._clones:
            self._clones[id(tensor)] = tensor.clone()
        return self._clones[id(tensor)]


class Conditions:
    def __init__(self, module: Any, generators: list[Any]) -> None:
        copier = _Attributes()
        self._modules = [(part, copier.copy(vars(part))) for part in module.modules()]
        self._uncopied = copier.uncopied
        self._trainable = [
            (parameter, parameter.requires_grad)
            for part, _ in self._modules
            for parameter in part._parameters.values()
            if parameter is not None
        ]
        self._settings = [(read, write, read()) for read, write in _global_settings(generators + copier.generators)]
        self._autocast = _autocast_states()

    def obstacle(self) -> str | None:
        """Why a second call would differ from the first or change the model."""
        if any(tensor._version != version for tensor, version in self._uncopied):
            return "a buffer of more than 1 MiB is changed in place"
        if any(
            isinstance(part, torch.jit.ScriptModule) and any(True for _ in part.buffers()) for part, _ in self._modules
        ):
            return "it holds a TorchScript module with buffers"
        return None

    @contextlib.contextmanager
    def first_call(self, count_saved: Callable[[], int]) -> Iterator[None]:
        shared = [(read, write, read()) for read, write in _shared_generators()]
        watched = [
            (part._forward_hooks, kept["_forward_hooks"], key, _WatchedHook(hook, count_saved))
            for part, kept in self._modules
            for key, hook in kept["_forward_hooks"].items()
        ]
        for hooks, _, key, watcher in watched:
            hooks[key] = watcher
        try:
            yield
        finally:
            for hooks, kept_hooks, key, watcher in watched:
                if key in hooks:
                    hooks[key] = watcher.hook
                if watcher.only_looked:
                    del kept_hooks[key]
        self._settings += [(read, write, value) for read, write, value in shared if read() != value]

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for read, write, value in self._settings:
                stack.callback(write, read())
                write(value)
            copier = _Attributes()
            for part, kept in self._modules:
                stack.callback(object.__setattr__, part, "__dict__", vars(part))
                object.__setattr__(part, "__dict__", copier.copy(kept))
            for parameter, was_trainable in self._trainable:
                if parameter.requires_grad != was_trainable:
                    stack.callback(parameter.requires_grad_, not was_trainable)
                    parameter.requires_grad_(was_trainable)
            for state in self._autocast:
                stack.enter_context(torch.autocast(**state, cache_enabled=False))
            stack.enter_context(torch.enable_grad())
            yield


class _WatchedHook:
    """A forward hook that only looks, such as one that collects features, must not see the second call."""

    def __init__(self, hook: Callable[..., Any], count_saved: Callable[[], int]) -> None:
        self.hook, self._count_saved = hook, count_saved
        self.only_looked = True

    def __call__(self, *args: Any) -> Any:
        outputs = args[-1] if isinstance(args[-1], (list, tuple)) else args[-1:]

        def marks() -> list[int]:
            return [self._count_saved(), *(output._version for output in outputs if isinstance(output, torch.Tensor))]

        before = marks()
        result = self.hook(*args)
        self.only_looked &= result is None and marks() == before
        return result
