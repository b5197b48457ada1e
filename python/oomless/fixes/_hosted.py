"""Parameters that wait on the host. One that is away still says that it is on the card, and any use of it fetches it.

While away, it is an instance of a subclass whose __torch_function__ does that, and its memory is one shared NaN.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from typing import Any, Callable, Iterable, Iterator

import torch
from torch.utils._pytree import tree_flatten, tree_map

from oomless.fixes import EXERCISE, _saving, _transfer

_SMALLEST = 1 if EXERCISE else 64 * 2**10  # as in src/plan/idle_modules.cpp
_FOREACH_LENGTH = 2 if EXERCISE else 8

# What the stand-in can answer by itself.
_DESCRIPTIVE = frozenset({
    "shape", "dtype", "device", "layout", "ndim", "itemsize", "nbytes", "requires_grad", "requires_grad_", "grad",
    "grad_fn", "is_leaf", "is_cuda", "is_cpu", "is_meta", "is_sparse", "is_nested", "is_quantized", "size", "dim",
    "ndimension", "numel", "nelement", "element_size", "is_floating_point", "is_complex", "is_inference",
    "get_device", "__hash__", "__len__", "_version",
})  # fmt: skip
# Savers compare these to find tied weights, so they must not be of memory that is about to be reused.
_ADDRESSES = frozenset(("data_ptr", "untyped_storage", "storage", "_typed_storage"))

_homes: dict[int, Home] = {}
_by_storage: dict[int, Home] = {}  # of those on the card
_lingering: dict[int, Home] = {}  # on the card only because a view of them is alive


def _holders(tensor: Any) -> int:
    return int(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata))


_SOLE_HOLDER = _holders(torch.empty(1, device="cpu"))


@functools.lru_cache(maxsize=None)
def _nan(dtype: Any, device: Any) -> Any:
    with torch.inference_mode(False):
        return torch.full((), float("nan") if dtype.is_floating_point else 0, dtype=dtype, device=device)


class Home:
    """One parameter's place on the host."""

    def __init__(self, parameter: Any, read_only: bool) -> None:
        key, forget = id(parameter), _homes.pop
        self._parameter = weakref.ref(parameter, lambda _: forget(key, None))
        self.read_only = read_only  # module calls do not write to it
        self.device = parameter.device
        self.may_differ = True
        self.users = 0
        self._host: Any = None
        self._written: Any = None
        self._arriving: _transfer.Copy | None = None
        self._take(parameter.data)
        self._version = parameter._version

    def _take(self, on_card: Any) -> None:
        self.on_card = on_card
        self._storage = on_card.untyped_storage()._cdata
        _by_storage[self._storage] = self

    def request(self) -> None:
        if self.on_card is None and self._arriving is None:
            self._arriving = _transfer.fetch(self._host, self.device, self._written)

    def cancel(self) -> None:
        self._arriving = None

    def copy_on_card(self) -> Any:
        if self.on_card is not None:
            return self.on_card
        self.request()
        arriving, self._arriving = self._arriving, None
        assert arriving is not None
        return arriving.finish()

    def on_host(self) -> Any:
        self._written.synchronize()
        return self._host

    def arrive(self) -> None:
        if self.on_card is None:
            self._take(self.copy_on_card())
            parameter = self._parameter()
            if parameter is not None:
                parameter.__class__ = torch.nn.Parameter
                parameter.data = self.on_card

    def leave(self) -> None:
        """Goes to the host unless something still uses its memory."""
        parameter = self._parameter()
        if self.on_card is None or self.users:
            return
        if parameter is not None and not _is_same(parameter, self.on_card):  # the script assigned to `.data`
            self.stay()
            adopt(parameter, self.read_only)
        elif _holders(self.on_card) > _SOLE_HOLDER + (parameter is not None):
            _lingering[id(self)] = self
            self.may_differ |= not self.read_only
        else:
            self._depart(parameter)

    def _depart(self, parameter: Any) -> None:
        if self.may_differ or (parameter is not None and parameter._version != self._version):
            self._host = _transfer.pinned_like(self.on_card) if self._host is None else self._host
            copy = _transfer.send(self.on_card, self._host)
            copy.finish()
            self._written, self.may_differ = copy.done, False
        self._forget_card()
        self.on_card = None
        if parameter is not None:
            self._version = parameter._version
            parameter.data = self.stand_in()
            parameter.__class__ = _AwayParameter

    def _forget_card(self) -> None:
        _by_storage.pop(self._storage, None)
        _lingering.pop(id(self), None)

    def stand_in(self) -> Any:
        return _nan(self._host.dtype, self.device).expand(self._host.shape)

    def stay(self) -> None:
        """Makes it an ordinary parameter again."""
        self.arrive()
        self._forget_card()
        self.users += 1
        _homes.pop(id(self._parameter()), None)

    def is_trained(self) -> bool:
        parameter = self._parameter()
        return parameter is not None and parameter.requires_grad


def _is_same(one: Any, other: Any) -> bool:
    return bool(one.data_ptr() == other.data_ptr()) and _saving.geometry(one) == _saving.geometry(other)


def home_of(parameter: Any) -> Home | None:
    return _homes.get(id(parameter))


def adopt(parameter: Any, read_only: bool) -> None:
    if type(parameter) is not torch.nn.Parameter or id(parameter) in _homes or not parameter.is_cuda:
        return
    size = _transfer.size_of(parameter)
    if _saving.is_dense(parameter) and _SMALLEST <= size == parameter.untyped_storage().nbytes():
        home = _homes[id(parameter)] = Home(parameter, read_only)
        home.leave()


def sweep(latest: int | None = None) -> None:
    """Sends home those whose views have gone."""
    for home in list(_lingering.values())[-latest if latest else 0 :]:
        home.leave()


@contextlib.contextmanager
def visiting(homes: Iterable[Home], may_write: bool) -> Iterator[None]:
    homes = list(homes)
    for home in homes:
        home.request()
    for home in homes:
        home.arrive()
        home.users += 1
        home.may_differ |= may_write or not home.read_only
        if home.is_trained() and torch.is_grad_enabled():
            home.stay()
    try:
        with _weight_hooks() if torch.is_grad_enabled() else contextlib.nullcontext():
            yield
    finally:
        for home in homes:
            home.users -= 1
            home.leave()


class _SavedWeight:
    latest: Callable[[], _SavedWeight | None] = staticmethod(lambda: None)

    def __init__(self, home: Home, tensor: Any) -> None:
        self._home, self._geometry, self._previous = home, _saving.geometry(tensor), _SavedWeight.latest
        _SavedWeight.latest = weakref.ref(self)

    def __call__(self) -> Any:
        on_card = self._home.copy_on_card()
        previous = self._previous()
        if previous is not None:
            previous._home.request()
        return _saving.view_of(on_card.untyped_storage(), *self._geometry)


def _weight_hooks() -> Any:
    """Backward fetches the weights that it needs again."""
    outer = _saving.innermost()

    def pack(tensor: Any) -> _saving.Kept | None:
        home = _by_storage.get(tensor.untyped_storage()._cdata) if _saving.is_dense(tensor) else None
        if home is None:
            return None
        return _SavedWeight(home, tensor) if _saving.only_moves(outer) else _saving.keep(tensor.detach(), outer)

    return _saving.Hooks(pack, moves=True)


class _Listing(threading.local):
    state = False


listing = _Listing()


def _home(value: Any) -> Home | None:
    return value.home if type(value) is _AwayTensor else _homes.get(id(value))


def _intercept(function: Any, args: tuple, kwargs: dict) -> Any:
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        name = getattr(function.__self__, "__name__", "")
    if name in _DESCRIPTIVE:
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs)
    sweep(latest=2 * _FOREACH_LENGTH)
    first = _home(args[0]) if args else None
    if first is not None and first.on_card is None:
        if name in _ADDRESSES:
            return getattr(first.on_host(), name)(*args[1:])
        if name == "detach" and (listing.state or type(args[0]) is _AwayTensor):
            return _AwayTensor.of(first)
    if name.startswith("_foreach_") and name.endswith("_") and args and len(args[0]) > _FOREACH_LENGTH:
        return _in_parts(function, args, kwargs)
    homes = [home for home in map(_home, tree_flatten((args, kwargs))[0]) if home is not None]
    with visiting(homes, may_write=True):
        args, kwargs = tree_map(lambda x: x.home.on_card.detach() if type(x) is _AwayTensor else x, (args, kwargs))
        result = function(*args, **kwargs)
        del args, kwargs
        return result


def _in_parts(function: Any, args: tuple, kwargs: dict) -> Any:
    for start in range(0, len(args[0]), _FOREACH_LENGTH):
        part = slice(start, start + _FOREACH_LENGTH)
        function(
            *(value[part] if isinstance(value, (list, tuple)) else value for value in args),
            **{key: value[part] if isinstance(value, (list, tuple)) else value for key, value in kwargs.items()},
        )
    return args[0]


class _Away:
    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        return _intercept(function, args, kwargs or {})

    # Parameter's own forms of these do not go through __torch_function__.
    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return _intercept(lambda tensor: tensor.__deepcopy__(memo), (self,), {})

    def __repr__(self) -> str:
        return str(_intercept(repr, (self,), {}))


class _AwayParameter(_Away, torch.nn.Parameter):
    def __reduce_ex__(self, protocol: Any) -> Any:
        return _intercept(lambda parameter: parameter.__reduce_ex__(protocol), (self,), {})


class _AwayTensor(_Away, torch.Tensor):
    """An entry of a state_dict, so that making or saving one does not bring the whole model to the card."""

    home: Home

    @staticmethod
    def of(home: Home) -> Any:
        tensor = home.stand_in().detach()
        tensor.__class__ = _AwayTensor
        tensor.home = home
        return tensor

    def __reduce_ex__(self, protocol: Any) -> Any:
        self.home.leave()
        return (self.home.on_host() if self.home.on_card is None else self.home.on_card).__reduce_ex__(protocol)
