"""Puts Python kernels in front of chosen operators, on a dispatch key that PyTorch itself does not use.

Unlike a dispatch mode, this costs nothing for all other operators, changes no choice of kernel, and need not nest with
the script's own contexts. A kernel runs only on a thread that has called `arm`, and in the backward passes that it
starts.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
from typing import Callable, ContextManager, Iterator

import torch

_KEY_NAME = "TESTING_ONLY_GenericMode"
_KEY = torch._C._dispatch_key_parse(_KEY_NAME)
_KEYS = torch._C.DispatchKeySet(_KEY)

# arm(True) and arm(False) act on the calling thread.
arm: Callable[[bool], None] = functools.partial(torch._C._dispatch_tls_set_dispatch_key_included, _KEY)
# A context in which no interposed kernel runs.
bypassed: Callable[[], ContextManager[None]] = functools.partial(torch._C._ExcludeDispatchKeyGuard, _KEYS)


@contextlib.contextmanager
def staying_as_it_is() -> Iterator[None]:
    """Around the end of an inference mode, which puts back the dispatch keys that the thread had at its start."""
    is_armed = torch._C._dispatch_tls_is_dispatch_key_included(_KEY)
    yield
    arm(is_armed)


_libraries: dict[str, torch._C._DispatchModule] = {}


def _library(namespace: str) -> torch._C._DispatchModule:
    if namespace not in _libraries:
        _libraries[namespace] = torch._C._dispatch_library("IMPL", namespace, _KEY_NAME)
    return _libraries[namespace]


def interpose(name: str, kernel: Callable[..., object]) -> None:
    """For the life of the process. `name` is as in "aten::add_.Tensor"."""
    _library(name.partition("::")[0]).impl(name, _KEY, kernel)


def overload(name: str) -> torch._ops.OpOverload:
    namespace, _, rest = name.partition("::")
    packet, _, variant = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), variant or "default")


@atexit.register
def _remove() -> None:
    """Kernels that call Python must not outlive it."""
    arm(False)
    for library in _libraries.values():
        getattr(library, "reset", lambda: None)()


_library("_").fallback_fallthrough()
