"""Takes over tensors that autograd saves for backward, and gives them back as autograd itself would."""

from __future__ import annotations

import contextlib
import functools
import operator
import threading
import weakref
from typing import Callable, Iterable, Iterator, Protocol

import torch
from torch import Tensor, UntypedStorage
from torch.autograd.graph import saved_tensors_hooks

from oomless import hooks
from oomless.runtime import storages
from oomless.runtime.runtime import Runtime
from oomless.runtime.writes import Watcher, Writes

# Gives a saved tensor back.
Kept = Callable[[], Tensor]
# Takes a tensor over, or returns None to leave it to the hooks further out.
Pack = Callable[[Tensor], "Kept | None"]

_PLAIN = (Tensor, torch.nn.Parameter)
_NOTHING = torch.empty(0, device="cpu")
_next_node_number: Callable[[], int] = torch._C._autograd._get_sequence_nr


class ModifiedError(RuntimeError):
    """Autograd's own complaint, which it leaves to whoever takes a tensor over."""

    def __init__(self, shape: torch.Size) -> None:
        super().__init__(
            "one of the variables needed for gradient computation has been modified by an inplace operation: a tensor "
            f"of shape {list(shape)}"
        )


class Held(weakref.ref):
    """A saved tensor that stays where it is. It is a weak reference to that, so that an assignment to the tensor's
    `.data` can find it."""

    __slots__ = ("_next_node", "_version", "tensor")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor if tensor.is_leaf else tensor.detach()  # an output would keep its own graph alive
        self._version, self._next_node = storages.version_of(tensor), _next_node_number()

    def follows(self, tensor: Tensor) -> bool:
        """Autograd keeps an operator's input itself, but only the memory of its output."""
        return tensor.grad_fn is None or tensor.grad_fn._sequence_nr() != self._next_node - 1

    def hold(self) -> Held:
        """Keeps the tensor where it is."""
        if not self.tensor.is_leaf:
            self.tensor = self.tensor.detach()
        return self

    def follow(self, tensor: Tensor) -> None:
        self.tensor = tensor.detach()

    def __call__(self) -> Tensor:
        if storages.version_of(self.tensor) != self._version:
            raise ModifiedError(self.tensor.shape)
        return self.tensor


class Saved(Held, Watcher):
    """One that may be displaced."""

    _source: Kept | None = None
    _other: Kept | None = None
    _original: storages.WeakStorage | None = None

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor  # until `hold` or `displace`
        self._version, self._next_node = storages.version_of(tensor), _next_node_number()

    def displace(self, source: Kept, form: storages.Geometry | None = None) -> Saved:
        """Lets go of the memory. `source` will give a tensor, of that form, whose storage has the same bytes."""
        self._source, self._geometry = source, storages.geometry(self.tensor)
        self._needs_view = form != self._geometry
        self.tensor = self.tensor.detach()  # for its version counter
        storages.release_memory(self.tensor)
        return self

    def hand_over(self, keep: Callable[[Tensor], Kept]) -> None:
        """Leaves the tensor to other hooks after all."""
        self._other = keep(self.tensor.detach())
        self.tensor = _NOTHING

    def watch(self, writes: Writes, original: UntypedStorage) -> None:
        self._original = writes.watch(original, self)

    def before_write(self, storage: UntypedStorage) -> None:
        """Backward would see a write through `.data`, so it needs the storage itself after all."""
        if self._source is not None:
            self._source = None
            storages.rebind(self.tensor, storage, self._geometry)

    before_release_by_fsdp = before_write

    def follow(self, tensor: Tensor) -> None:
        self.tensor, self._source, self._other = tensor.detach(), None, None

    def __call__(self) -> Tensor:
        if self._other is not None:
            return self._other()
        if storages.version_of(self.tensor) != self._version:
            raise ModifiedError(self.tensor.shape if self._source is None else self._geometry[1])
        if self._source is None:
            return self.tensor
        # The graph of a gradient saves this again, and must see later writes to the original too.
        if self._original is not None and torch.is_grad_enabled():
            original = UntypedStorage._new_with_weak_ptr(self._original.cdata)
            if original is not None:
                return storages.view_of(original, self._geometry)
        return storages.view_beside(self._source(), self._geometry) if self._needs_view else self._source()


def _assign_data(assign: Callable[[Tensor, Tensor], None], tensor: Tensor, value: Tensor) -> None:
    saves = [reference for reference in weakref.getweakrefs(tensor) if isinstance(reference, Held)]
    followers = [saved for saved in saves if saved.hold().follows(tensor)]
    assign(tensor, value)
    for saved in followers:
        saved.follow(tensor)


class Cached(Protocol):
    """A tensor whose lasting memory is on the host, and of which the card has a passing copy."""

    home: UntypedStorage
    is_dirty: bool

    def save(self, tensor: Tensor) -> Kept: ...
    def adopt(self, view: Tensor) -> None: ...
    def fetch(self) -> Tensor: ...


class _Hooks(saved_tensors_hooks):
    def __init__(self, keep: Callable[[Tensor], Kept], drops: bool, is_ours: bool) -> None:
        super().__init__(keep, _unpack)
        self.drops = drops  # these hooks, or ones further out, recompute what they are given
        self.is_ours = is_ours  # and so are all those further out


_unpack: Callable[[Kept], Tensor] = operator.methodcaller("__call__")


class _Thread(threading.local):
    def __init__(self) -> None:
        self.hooks: list[saved_tensors_hooks] = []  # PyTorch calls only the last


class Saving:
    def __init__(self, runtime: Runtime) -> None:
        self.cached: dict[int, Cached] = {}  # by the identity of the copy on the card
        self._thread = _Thread()
        runtime.around(saved_tensors_hooks, "__enter__", self._enter)
        runtime.around(saved_tensors_hooks, "__exit__", self._exit)
        runtime.around(torch._C._autograd, "_saved_tensors_hooks_disable", self._disable)
        runtime.on_close(hooks.around_assignments(Tensor, "data", _assign_data).remove)

    def _enter(self, enter: Callable[..., object], pair: saved_tensors_hooks) -> object:
        result = enter(pair)
        self._thread.hooks.append(pair)
        return result

    def _exit(self, leave: Callable[..., object], pair: saved_tensors_hooks, *error: object) -> object:
        if self.innermost() is pair:
            self._thread.hooks.pop()
        return leave(pair, *error)

    def _disable(self, disable: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        """torch.func refuses to run under any hooks. The rest of the call then saves as it would without the plan."""
        while isinstance(self.innermost(), _Hooks):
            self._thread.hooks[-1].__exit__(None, None, None)
        return disable(*args, **kwargs)

    def innermost(self) -> saved_tensors_hooks | None:
        pair = self._thread.hooks
        return pair[-1] if pair else None

    def may_hook(self) -> bool:
        return bool(torch.is_grad_enabled() and torch._C._autograd._saved_tensors_hooks_is_enabled())

    def is_free(self) -> bool:
        """False under the script's own hooks, such as its checkpointing, which must be shown every tensor."""
        pair = self.innermost()
        return self.may_hook() and (pair is None or getattr(pair, "is_ours", False))

    def is_dropping(self) -> bool:
        return bool(getattr(self.innermost(), "drops", False))

    def adopt(self, tensors: Iterable[Tensor]) -> None:
        """Those that are views of a weight's copy on the card will follow it back to the host."""
        for tensor in filter(storages.is_dense, tensors):
            cached = self.cached.get(storages.identity(tensor))
            if cached is not None:
                cached.adopt(tensor)

    def keep(self, tensor: Tensor, pair: saved_tensors_hooks | None) -> Kept:
        """Saves a tensor as autograd would under that pair of hooks."""
        if pair is None:
            return Held(tensor)
        return functools.partial(pair.unpack_hook, pair.pack_hook(tensor))

    @contextlib.contextmanager
    def packing(self, pack: Pack | None = None, drops: bool = False) -> Iterator[None]:
        outer, is_ours, cached = self.innermost(), self.is_free(), self.cached
        has_storage, identity = storages.has_storage, storages.identity

        def keep(tensor: Tensor) -> Kept:
            if cached and type(tensor) not in _PLAIN and storages.wraps_others(type(tensor)):
                self.adopt(storages.parts_of(tensor))
            elif cached and has_storage(tensor) and identity(tensor) in cached and storages.is_dense(tensor):
                if is_ours:
                    return cached[identity(tensor)].save(tensor)
                tensor = tensor.detach()  # the weight itself is about to go back to the host
            return (pack and pack(tensor)) or (Held(tensor) if outer is None else self.keep(tensor, outer))

        pair = _Hooks(keep, drops or self.is_dropping(), is_ours)
        pair.__enter__()
        try:
            yield
        finally:
            if self.innermost() is pair:
                pair.__exit__(None, None, None)
