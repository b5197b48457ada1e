"""Finds the modules that a plan names and wraps their calls. The modules themselves stay as they are, so that they
can still be copied and pickled."""

from __future__ import annotations

import contextlib
import difflib
import enum
import functools
import gc
import sys
import threading
import weakref
from typing import Callable, ContextManager, Dict, NamedTuple, Tuple

import torch
from torch.nn import Module

from oomless import hooks, naming
from oomless.runtime.events import PlanError
from oomless.runtime.foreign import Foreign
from oomless.runtime.plan import Fix
from oomless.runtime.runtime import Runtime

Args = Tuple[object, ...]
Kwargs = Dict[str, object]
Call = Callable[..., object]
# wrapper(module, call, args, kwargs), where call(*args, **kwargs) runs the wrappers further in and then the module.
Wrapper = Callable[[Module, Call, Args, Kwargs], object]


class Layer(enum.IntEnum):
    """Of several wrappers on one module, outermost first."""

    OFFLOAD_ACTIVATIONS = enum.auto()
    RECOMPUTE_RUN = enum.auto()
    RECOMPUTE = enum.auto()
    FETCH_WEIGHTS = enum.auto()
    ATTENTION = enum.auto()
    SLICE = enum.auto()


class _Wrapping(NamedTuple):
    layer: Layer
    wrapper: Wrapper
    fix: Fix
    name: str


class _Depth(threading.local):
    is_in_call = False


class Targets:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._events = runtime, runtime.events
        self._thread = runtime.service(Foreign).thread
        self.around_outermost_calls: list[Callable[[], ContextManager[None]]] = []
        self._depth = _Depth()
        self._wanted: dict[str, list[tuple[Fix, Callable[[Module, str], None]]]] = {}
        self._wrappings: dict[int, list[_Wrapping]] = {}  # innermost first
        self._finalizers: list[weakref.finalize] = []
        self._fresh: list[naming.Entry] = []
        self._found: set[str] = set()
        self._compiled_seen: weakref.WeakSet[Module] = weakref.WeakSet()
        self._has_optimizer = self._roots_checked = self._sees_compiled_calls = False
        naming.install()
        naming.on_named.append(self._named)
        runtime.on_close(self._close)
        if not getattr(torch.__spec__, "_initializing", False):
            self._notice_what_exists()
        runtime.on_close(hooks.around_module_calls(hooks.Order.PLAN, self._call).remove)
        runtime.on_close(hooks.inside_optimizer_steps(hooks.Order.PLAN, self._step).remove)
        runtime.around(torch.optim.Optimizer, "__init__", self._new_optimizer)
        runtime.around(Module, "_replicate_for_data_parallel", self._replicate)
        runtime.around(Module, "compile", self._compile)

    def _close(self) -> None:
        naming.on_named.remove(self._named)
        for finalizer in self._finalizers:
            finalizer.detach()

    def _notice_what_exists(self) -> None:
        """For a plan that is applied in the middle of a script."""
        existing = gc.get_objects()
        naming.notice(thing for thing in existing if issubclass(type(thing), Module))
        self._has_optimizer = any(issubclass(type(thing), torch.optim.Optimizer) for thing in existing)
        self._fresh += (entry for _, entry in naming.live_modules() if entry.name is not None)

    def when_found(self, fix: Fix, action: Callable[[Module, str], None]) -> None:
        """Calls `action(module, name)` for each module that `fix` names, before that module's first call."""
        for name in fix.modules():
            self._wanted.setdefault(name, []).append((fix, action))

    def wrap(self, fix: Fix, name: str, module: Module, layer: Layer, wrapper: Wrapper) -> None:
        if id(module) not in self._wrappings:
            self._finalizers.append(weakref.finalize(module, self._wrappings.pop, id(module), None))
        wrappings = self._wrappings.setdefault(id(module), [])
        wrappings.append(_Wrapping(layer, wrapper, fix, name))
        wrappings.sort(key=lambda wrapping: -wrapping.layer)

    def wrap_each(self, fix: Fix, layer: Layer, wrapper_for: Callable[[str], Wrapper]) -> None:
        self.when_found(fix, lambda module, name: self.wrap(fix, name, module, layer, wrapper_for(name)))

    def _named(self, _: Module, entry: naming.Entry) -> None:
        self._fresh.append(entry)

    def _call(self, call: Call, module: Module, /, *args: object, **kwargs: object) -> object:
        if self._thread.is_in_compiled_code:
            return call(module, *args, **kwargs)
        if self._depth.is_in_call and self._roots_checked and not self._fresh and id(module) in self._wrappings:
            return self._through_wrappers(call, module, args, kwargs)  # it has its name and its fixes already
        return self._wrapped(call, module, args, kwargs)

    def _compile(self, compile_: Call, /, *args: object, **kwargs: object) -> object:
        """`module.compile()` compiles `_call_impl` itself, so the fixes must go around that."""
        if not self._sees_compiled_calls:
            self._sees_compiled_calls = True
            self._runtime.around(Module, "__call__", self._call_compiled)
        return compile_(*args, **kwargs)

    def _call_compiled(self, call: Call, module: Module, /, *args: object, **kwargs: object) -> object:
        if module._compiled_call_impl is None or self._thread.is_in_compiled_code:
            return call(module, *args, **kwargs)
        return self._wrapped(call, module, args, kwargs)

    def _wrapped(self, call: Call, module: Module, args: Args, kwargs: Kwargs) -> object:
        entry = naming.named(module)
        if self._fresh:
            with naming.Turn.lock:
                self._attach()
        if entry.parent is None and self._has_optimizer and not self._roots_checked and _trains(module):
            self._require_roots()
        if self._depth.is_in_call:
            return self._through_wrappers(call, module, args, kwargs)
        with contextlib.ExitStack() as stack:
            self._depth.is_in_call = True
            stack.callback(setattr, self._depth, "is_in_call", False)
            for context in self.around_outermost_calls:
                stack.enter_context(context())
            return _with_room_for_frames(self._through_wrappers, call, module, args, kwargs)

    def _through_wrappers(self, call: Call, module: Module, args: Args, kwargs: Kwargs) -> object:
        wrappings = self._wrappings.get(id(module))
        if type(module).__name__ == "OptimizedModule" or module._compiled_call_impl is not None:
            wrappings = self._around_compiled(module)
        if not wrappings:
            return call(module, *args, **kwargs)
        call = functools.partial(call, module)
        if len(wrappings) > 1:
            for wrapping in wrappings[:-1]:
                call = functools.partial(_enter, wrapping.wrapper, module, call)
        return wrappings[-1].wrapper(module, call, args, kwargs)

    def _around_compiled(self, module: Module) -> list[_Wrapping]:
        """A compiled module is one unit. Its activations and weights can be offloaded around it, and no more."""
        unit = module._modules.get("_orig_mod", module)
        own = self._wrappings.get(id(unit), ())
        usable = [one for one in own if one.layer in (Layer.OFFLOAD_ACTIVATIONS, Layer.FETCH_WEIGHTS)]
        if module not in self._compiled_seen:
            self._compiled_seen.add(module)
            self._give_way(unit, "not_compiled", [one.fix for one in usable])
        return usable

    def _give_way(self, module: Module, condition: str, unaffected: list[Fix]) -> None:
        for part in module.modules():
            for wrapping in self._wrappings.get(id(part), ()):
                if wrapping.fix not in unaffected:
                    self._events.gave_way(wrapping.fix, wrapping.name, condition)

    def _replicate(self, replicate: Call, module: Module) -> object:
        for wrapping in self._wrappings.get(id(module), ()):
            if wrapping.layer != Layer.FETCH_WEIGHTS:  # the copies are made from the offloaded weights
                self._events.gave_way(wrapping.fix, wrapping.name, "not_replicated")
        return replicate(module)

    def _new_optimizer(self, construct: Call, /, *args: object, **kwargs: object) -> None:
        self._has_optimizer = True
        construct(*args, **kwargs)

    def _step(self, step: Call, /, *args: object, **kwargs: object) -> object:
        # Lightning enters the first step before the first forward pass, when no module has a name yet.
        if not self._roots_checked and any(entry.name is not None for _, entry in naming.live_modules()):
            self._require_roots()
        return step(*args, **kwargs)

    def _attach(self) -> None:
        fresh = {entry.name or "": entry.module() for entry in self._fresh}
        self._fresh.clear()
        for name, actions in self._wanted.items():
            module = fresh.get(name)
            if module is not None:
                self._found.add(name)
                for fix, action in actions:
                    expected, actual = fix.text("type"), type(module).__name__
                    if expected not in ("", actual) and actual not in expected.split(" or "):
                        raise self._mismatch(fix, name, f"the plan was made for a {expected}, not a {actual}")
                    action(module, name)
            elif name not in self._found and name.partition(".")[0] in fresh:
                raise self._missing(actions[0][0], name)

    def _require_roots(self) -> None:
        """Training has begun, so every model must exist, except those that the plan knows to come later."""
        with naming.Turn.lock:
            naming.name_all()
            self._attach()
        for name, actions in self._wanted.items():
            for fix, _ in actions:
                if name not in self._found and not fix.flag("late"):
                    raise self._missing(fix, name)
        self._roots_checked = True

    def _missing(self, fix: Fix, name: str) -> PlanError:
        names = [entry.name for _, entry in naming.live_modules() if entry.name is not None]
        nearest = "".join(f". The nearest is `{near}`" for near in difflib.get_close_matches(name, names, 1))
        return self._mismatch(fix, name, f"this run has no such module{nearest}")

    def _mismatch(self, fix: Fix, name: str, reason: str) -> PlanError:
        return self._events.stop(fix, name, reason, "If the model has changed, run `oomless fit` again.")


def _enter(wrapper: Wrapper, module: Module, call: Call, /, *args: object, **kwargs: object) -> object:
    return wrapper(module, call, args, kwargs)


def _with_room_for_frames(call: Call, /, *args: object) -> object:
    """Python maps and unmaps memory for each call that crosses the end of a 16 KiB chunk of frames, and wrappers make
    a model's calls deep. A large frame gets a chunk of its own, with as much room left.

    https://github.com/python/cpython/issues/142183
    """
    return call(*args)


if sys.version_info >= (3, 11):
    _with_room_for_frames.__code__ = _with_room_for_frames.__code__.replace(co_stacksize=2**14)


def _trains(module: Module) -> bool:
    return bool(torch.is_grad_enabled()) and any(parameter.requires_grad for parameter in module.parameters())
