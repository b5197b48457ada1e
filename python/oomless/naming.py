"""Gives each nn.Module a name that is the same in a check and in the real run, so that a plan can point at it."""

from __future__ import annotations

import collections
import itertools
import os
import threading
import weakref
from typing import Callable, Iterable, Iterator

from torch.nn import Module

from oomless import hooks

# Wrappers come and go with the launcher, so they add nothing to a name.
_WRAPPED_CHILD = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "OptimizedModule": "_orig_mod",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "CheckpointWrapper": "_checkpoint_wrapped_module",
}


class Entry:
    """What is known of one module. It is kept apart from the module, which users copy and pickle."""

    __slots__ = ("module", "name", "number", "parent")

    def __init__(self, module: weakref.ref[Module], number: int) -> None:
        self.module = module
        self.number = number
        self.name: str | None = None
        self.parent: Entry | None = None


class Turn:
    """Names are given one by one, so a thread that needs a whole model's waits for the one that is giving them."""

    lock = threading.RLock()


os.register_at_fork(after_in_child=lambda: setattr(Turn, "lock", threading.RLock()))

_entries: dict[int, Entry] = {}
_numbers = itertools.count()
_roots_by_class: collections.Counter[str] = collections.Counter()
_installed = False

# Each is called with (module, entry) when a module gets its name, parents first.
on_named: list[Callable[[Module, Entry], None]] = []


def install() -> None:
    """Starts to notice new modules, copies and unpickled ones included."""
    global _installed
    if _installed:
        return
    _installed = True
    for method in ("__init__", "__setstate__"):
        hooks.around(Module, method, hooks.Order.NAMING, _noticing)


def notice(modules: Iterable[Module]) -> None:
    """Takes in modules that were made before install(). Their order is a guess."""
    for module in modules:
        _entry(module)


def _noticing(method: Callable[..., None], module: Module, /, *args: object, **kwargs: object) -> None:
    method(module, *args, **kwargs)
    _entry(module)


def _entry(module: Module) -> Entry:
    key = id(module)
    entry = _entries.get(key)
    if entry is None:
        forget = _entries.pop
        entry = _entries[key] = Entry(weakref.ref(module, lambda _: forget(key, None)), next(_numbers))
    return entry


def live_modules() -> Iterator[tuple[Module, Entry]]:
    for entry in list(_entries.values()):
        module = entry.module()
        if module is not None:
            yield module, entry


def entry_if_named(module: Module) -> Entry | None:
    entry = _entries.get(id(module))
    return entry if entry is not None and entry.name is not None else None


def named(module: Module) -> Entry:
    """The module's entry. Asking for one without a name names every module alive, for good."""
    entry = _entries.get(id(module)) or _entry(module)
    if entry.name is None:
        with Turn.lock:
            name_all()
            if entry.name is None:  # in a cycle of modules, which has no root
                _name_tree(module, None, None)
    return entry


def name_all() -> None:
    """Roots are named by class, in order of creation ("UNet", "UNet#2"), the others by their path from a root."""
    with Turn.lock:
        modules = list(live_modules())
        if all(entry.name is not None for _, entry in modules):
            return
        children = {id(child) for module, _ in modules for child in _children(module).values()}
        seen: set[int] = set()
        for module, _ in modules:
            if id(module) not in children:
                _name_tree(module, None, None, seen)


def _children(module: Module) -> dict[str, Module]:
    return module.__dict__.get("_modules", {})


def _name_tree(module: Module, name: str | None, parent: Entry | None, seen: set[int] | None = None) -> None:
    seen = set() if seen is None else seen
    if id(module) in seen:
        return
    seen.add(id(module))
    entry = _entry(module)
    wrapped = _children(module).get(_WRAPPED_CHILD.get(type(module).__name__, ""))
    if wrapped is not None:
        _name_tree(wrapped, name, parent, seen)
        if entry.name is None:
            _set_name(module, entry, f"{_entry(wrapped).name}<{type(module).__name__}>", parent)
        return
    if entry.name is None:
        _set_name(module, entry, name or _root_name(module), parent)
    for key, child in _children(module).items():
        if child is not None:
            _name_tree(child, f"{entry.name}.{key}", entry, seen)


def _root_name(module: Module) -> str:
    name = type(module).__name__
    _roots_by_class[name] += 1
    return name if _roots_by_class[name] == 1 else f"{name}#{_roots_by_class[name]}"


def _set_name(module: Module, entry: Entry, name: str, parent: Entry | None) -> None:
    entry.name, entry.parent = name, parent
    for listener in on_named:
        listener(module, entry)
