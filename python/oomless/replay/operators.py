"""What a tape must know of each operator, and the global state that decides an operator's result."""

from __future__ import annotations

import enum
import functools
from typing import Callable, Mapping, Sequence, Tuple

import torch
from torch import Tensor

from oomless.runtime.writes import Written

# Other namespaces may hold the script's own Python, which must not run twice.
_PURE_LIBRARIES = frozenset(
    {"aten", "prims", "bitsandbytes", "flash_attn", "flash_attn_3", "quanto", "torchao", "torchvision", "xformers"}
)
# Their results depend on state that is not among their arguments, or on whether autograd is on.
_STATEFUL = frozenset({"_cudnn_rnn", "_cudnn_init_dropout_state", "miopen_rnn", "mkldnn_rnn_layer", "_pin_memory"})
_GROWING = frozenset({"resize_", "resize_as_"})
_UNDECLARED_VIEWS = frozenset({"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "record_stream", "set_data"})
_READ_SETTINGS = ("mm", "mv", "dot", "conv", "linear", "matmul", "attention", "batch_norm", "grid_sampler", "cdist")


class Kind(enum.Enum):
    IGNORED = enum.auto()  # makes no bytes and changes none
    REPLAYABLE = enum.auto()
    OPAQUE = enum.auto()  # writes what its schema says, but cannot be repeated
    UNDECLARED = enum.auto()  # may write any argument, as collectives do


class Operator:
    def __init__(self, overload: torch._ops.OpOverload) -> None:
        self.overload = overload
        schema = getattr(overload, "_schema", None)
        self.call: Callable[..., object] = overload if schema is None else overload._op
        self.is_aten = schema is not None and schema.name.startswith("aten::")
        if schema is None:  # a higher-order operator
            self.kind, self.name = Kind.UNDECLARED, ""
            return
        namespace, _, self.name = schema.name.partition("::")
        self.written = Written(schema)
        self.writes = bool(self.written.arguments)
        self.kind = self._kind(namespace, schema)
        self.is_random = torch.Tag.nondeterministic_seeded in overload.tags or namespace not in ("aten", "prims")
        self.reads_settings = namespace != "aten" or any(word in self.name for word in _READ_SETTINGS)
        self.makes_tensors = any(result.alias_info is None for result in schema.returns)
        self.only_resizes = self.name in _GROWING
        self.leaves_unwritten = self.name.startswith(("empty", "new_empty"))
        # Of their first argument, these read only the layout, or only the type.
        self.is_like, self.is_new = self.name.endswith("_like"), self.name.startswith("new_")
        self.has_beta = any(argument.name == "beta" for argument in schema.arguments) and "mm" in self.name

    def _kind(self, namespace: str, schema: torch.FunctionSchema) -> Kind:
        if "c10d" in namespace:
            return Kind.UNDECLARED
        is_view = any(result.alias_info is not None and not result.alias_info.is_write for result in schema.returns)
        is_view |= self.name in _UNDECLARED_VIEWS or torch.Tag.inplace_view in self.overload.tags
        gives_nothing = not self.writes and not any("Tensor" in str(result.type) for result in schema.returns)
        if (is_view and self.name not in _GROWING) or gives_nothing:
            return Kind.IGNORED
        return Kind.REPLAYABLE if namespace in _PURE_LIBRARIES and self.name not in _STATEFUL else Kind.OPAQUE


_operators: dict[int, Operator] = {}


def describe(overload: torch._ops.OpOverload) -> Operator:
    operator = _operators.get(id(overload))
    if operator is None:
        operator = _operators[id(overload)] = Operator(overload)
    return operator


def generator_of(args: Sequence[object], kwargs: Mapping[str, object]) -> torch.Generator:
    """The one that a random operator will draw from: that of the card it runs on, which may not be the current one."""
    device = None
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor):
            device = value.device if device is None and value.is_cuda else device
        elif type(value) is torch.device:
            device = value
        elif issubclass(type(value), torch.Generator):
            return value
    if device is None or device.type != "cuda":
        return torch.default_generator
    if not torch.cuda.default_generators:
        torch.cuda.init()
    return torch.cuda.default_generators[torch.cuda.current_device() if device.index is None else device.index]


def _accessors() -> list[tuple[Callable[[], object], Callable[..., object]]]:
    names = ["cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic", "mkldnn_enabled"]
    names += [f"cublas_allow_{kind}16_reduced_precision_reduction" for kind in ("fp", "bf")]
    names += ["cublas_allow_fp16_accumulation"]
    accessors: list[tuple[Callable[[], object], Callable[..., object]]] = []
    if hasattr(torch._C, "_get_fp32_precision_getter"):  # the older getters raise once a script has used this one
        for key in (("cuda", "matmul"), ("cuda", "conv"), ("mkldnn", "matmul"), ("mkldnn", "conv")):
            read, write = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter
            accessors.append((functools.partial(read, *key), functools.partial(write, *key)))
    else:
        names += ["float32_matmul_precision", "cudnn_allow_tf32"]
    present = (name for name in names if hasattr(torch._C, f"_get_{name}"))
    return accessors + [(getattr(torch._C, f"_get_{name}"), getattr(torch._C, f"_set_{name}")) for name in present]


_ACCESSORS = _accessors()
Settings = Tuple[object, ...]


def kernel_settings() -> Settings:
    """What decides the kernel and the precision of a product or a convolution."""
    return tuple([read() for read, _ in _ACCESSORS])


class Conditions:
    """Puts global state back to what each step found, and on leaving to what the script has now."""

    def __enter__(self) -> Conditions:
        self._settings_before = self._settings = kernel_settings()
        self._dtype_before = torch.get_default_dtype()
        self._generators: dict[int, tuple[torch.Generator, Tensor]] = {}
        return self

    def __exit__(self, *_: object) -> None:
        self.use(self._dtype_before, self._settings_before)
        for generator, state in reversed(self._generators.values()):
            generator.set_state(state)

    def use(self, dtype: torch.dtype, settings: Settings | None) -> None:
        if dtype is not torch.get_default_dtype():
            torch.set_default_dtype(dtype)
        if settings is not None and settings != self._settings:
            for (_, write), value, old in zip(_ACCESSORS, settings, self._settings):
                if value != old:
                    write(*(value if isinstance(value, tuple) else (value,)))
            self._settings = settings

    def rewind(self, generator: torch.Generator, state: Tensor) -> None:
        if id(generator) not in self._generators:
            self._generators[id(generator)] = generator, generator.get_state()
        generator.set_state(state)
