"""Puts a recording kernel in front of each operator's own.

Dispatch modes, function modes and the sanitizer's callbacks would be simpler, but each changes what PyTorch allocates.
"""

from __future__ import annotations

import functools
import warnings
from typing import Any, Callable

import torch

from oomless.agent import native, phases
from oomless.agent.operators import COMPUTE_ALL, MAY_COMPUTE_ALL, tensors_in

_DEVICE, _HOST, _ANY = range(3)  # KernelScope in src/record/kernel.h
# From PyTorch 2.9 a kernel can be replaced and still called. Before that, ours sits on the key above the backends.
_CAN_REPLACE = hasattr(torch.library, "get_kernel")
# Its own kernel sits on that key, as a factory's does. Unseen, no cast or its gradient would have a maker.
_CAST = "aten::_to_copy"

# They compute nothing, and either cannot pass through Python or must keep their tensor's identity.
_LEFT_ALONE = {
    f"aten::{name}"
    for name in (
        *("detach", "detach_", "alias", "as_strided", "as_strided_", "lift", "lift_fresh", "set_", "set_data"),
        *("resize_", "resize_as_", "_resize_output_", "record_stream", "is_set_to", "is_same_size", "is_pinned"),
        *("_pin_memory", "_fused_sdp_choice", "_has_compatible_shallow_copy_type", "_has_same_storage_numel"),
        *("_conj", "_neg_view", "_fw_primal", "_make_dual", "_efficientzerotensor", "_lazy_clone", "is_coalesced"),
        *(
            "dense_dim",
            "sparse_dim",
            "_print",
            "_assert_scalar",
            "_assert_tensor_metadata",
            "_cudnn_init_dropout_state",
        ),
        "pow.Tensor_Tensor_out",  # `2 ** x` gives it a wrapped number that lives on the GPU
    )
}
# These move no values of their own, or take objects that cannot pass through Python.
_FOREIGN_NAMESPACES = (
    *("prim", "c10d", "_c10d", "_dtensor", "symm_mem", "fsdp", "inductor", "profiler", "debug", "rngprims"),
    *("quantized", "_quantized", "onednn", "mkl", "sparse", "_test", "static_runtime", "streams", "export"),
)
_ON_HOST = (
    *("copy_", "fill_.Scalar", "zero_", "normal_", "uniform_"),
    *("mul_.Tensor", "add_.Tensor", "sub_.Tensor", "div_.Tensor", "erfinv_", "clamp_", "lerp_.Scalar"),
)
# The timeline prices an optimizer that steps on the host. An older PyTorch's kernel of ours serves every backend.
_OPTIMIZING_ON_HOST = ("addcmul_", "addcdiv_", "_fused_adam_", "_fused_adamw_", "_fused_sgd_") if _CAN_REPLACE else ()

_libraries: dict[str, Any] = {}
_seen: set[str] = set()
_registered: set[str] = set()
_has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
_BACKENDS = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
_ONLY_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_ONLY_META = torch._C.DispatchKeySet(torch._C.DispatchKey.Meta)
_EXPLICIT = ("CompositeExplicitAutogradNonFunctional", "CompositeExplicitAutograd")


def _schema_of(name: str) -> torch.FunctionSchema | None:
    packet, _, overload = name.partition(".")
    try:
        return torch._C._dispatch_find_schema_or_throw(packet, overload).schema()
    except RuntimeError:  # a library may register a kernel for an operator that it never defines
        return None


def _passes_through_python(name: str) -> bool:
    schema = _schema_of(name)
    return schema is not None and "__torch__" not in str(schema)


def _runs_on_cuda(name: str) -> bool:
    if name in _LEFT_ALONE or name.partition(".")[0] in _LEFT_ALONE or name.startswith(_FOREIGN_NAMESPACES):
        return False
    if not name.startswith("aten::") and not _passes_through_python(name):
        return False
    if _has_kernel(name, "CUDA"):
        return True
    # A kernel of ours on a composite operator would take its autograd away.
    explicit = any(_has_kernel(name, key) for key in _EXPLICIT)
    return explicit and not _has_kernel(name, "CompositeImplicitAutograd")


@functools.lru_cache(maxsize=None)
def _overload(name: str) -> Any:
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


@functools.lru_cache(maxsize=None)
def _serving_key(name: str, backend: Any) -> Any:
    """A kernel can only be called under the key that it was registered with, which may be an alias."""
    for key in (backend, *(getattr(torch._C.DispatchKey, alias) for alias in _EXPLICIT)):
        if _has_kernel(name, key):
            return key
    raise NotImplementedError(f"Could not run '{name}' with arguments from the '{backend.name}' backend.")


def _backend_kernel(name: str) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        keys = _ONLY_META if torch._C._meta_in_tls_dispatch_include() else _ONLY_CPU  # as a fake tensor asks
        for tensor in tensors_in([args, *kwargs.values()]):
            keys = keys | torch._C._dispatch_keys(tensor)
        key = _serving_key(name, (keys & _BACKENDS).highestPriorityTypeId())
        return _overload(name)._op_dk(key, *args, **kwargs)

    return call


def dense_kernel(name: str, on_device: bool) -> Callable[..., Any] | None:
    """What `_backend_kernel` would call for dense tensors. The recorder calls it directly, which is much quicker."""
    try:
        key = _serving_key(name, torch._C.DispatchKey.CUDA if on_device else torch._C.DispatchKey.CPU)
    except NotImplementedError:
        return None
    return functools.partial(_overload(name)._op_dk, key)


def _cast(_keys: None, /, *args: object, **kwargs: object) -> object:
    return _overload(_CAST)._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)


def _register(name: str, key: str, scope: int) -> None:
    _registered.add(name)
    namespace = name.partition("::")[0]
    if namespace not in _libraries:
        _libraries[namespace] = torch._C._dispatch_library("IMPL", namespace, "")
    extra: tuple[bool, ...]
    if _CAN_REPLACE:
        original = torch._C._dispatch_get_computed_kernel_for_dispatch_key(name, getattr(torch._C.DispatchKey, key))
        kernel, extra = native.kernel(name, original.call_boxed, scope), (True,)
    elif name == _CAST:
        kernel, extra = functools.partial(native.kernel(name, _cast, scope), None), ()
    else:
        kernel, key, extra = native.kernel(name, _backend_kernel(name), _ANY), "BackendSelect", ()
    _libraries[namespace].impl(name, key, kernel, *extra)


def install_on_host() -> None:
    if COMPUTE_ALL:
        return
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in (*_ON_HOST, *_OPTIMIZING_ON_HOST):
            _register(f"aten::{name}", "CPU", _HOST)
            if not _CAN_REPLACE:
                _seen.add(f"aten::{name}")


def install_on_device() -> None:
    """Call again to take in the operators of libraries that were imported since."""
    new = [name for name in torch._C._dispatch_get_all_op_names() if name not in _seen]
    _seen.update(new)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in new:
            # A factory's BackendSelect kernel picks the device; the operators inside it are seen instead.
            if _runs_on_cuda(name) and (_CAN_REPLACE or name == _CAST or not _has_kernel(name, "BackendSelect")):
                _register(name, "CUDA", _DEVICE)


@functools.lru_cache(maxsize=None)
def _install_updates(_kind_of_optimizer: int) -> None:
    """Takes in operators that only write, and that Python has given their kernels since CUDA began: 8-bit Adam's.

    One with a result is left alone. It often calls PyTorch's own, whose arithmetic a kernel of ours would hide.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in set(torch._C._dispatch_get_all_op_names()) - _registered:
            schema = None if name.startswith("aten::") else _schema_of(name)
            if schema is not None and schema.is_mutable and not schema.returns and _runs_on_cuda(name):
                _seen.add(name)
                _register(name, "CUDA", _DEVICE)


def watch_extensions() -> None:
    if not MAY_COMPUTE_ALL:  # the CPU's form of such a kernel is other arithmetic
        phases.before_step.append(lambda optimizer: _install_updates(id(type(optimizer))))
    load = type(torch.ops).load_library

    @functools.wraps(load)
    def loading(self: Any, path: Any) -> None:
        load(self, path)
        if torch.cuda.is_initialized():
            install_on_device()

    type(torch.ops).load_library = loading


def remove() -> None:
    """Kernels that call Python must not outlive it."""
    for library in _libraries.values():
        getattr(library, "reset", lambda: None)()
    _libraries.clear()
