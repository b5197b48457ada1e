"""Owns every PyTorch attribute that the agent, a plan or `verify` replaces.

An attribute is replaced once, however many hooks it has, and is put back when the last one is removed. Hooks nest by
`Order`, so the order of imports does not matter.
"""

from __future__ import annotations

import enum
import functools
import gc
import inspect
import os
from types import BuiltinFunctionType, CodeType, FunctionType, GetSetDescriptorType, ModuleType
from typing import Callable, Iterator

import torch
from torch.optim import Optimizer

# hook(call, *args, **kwargs), where call(*args, **kwargs) runs the hooks further in and then PyTorch's own code.
Hook = Callable[..., object]

# True while torch.compile traces the caller. It has had a public name since PyTorch 2.3.
is_compiling: Callable[[], bool] = getattr(torch.compiler, "is_dynamo_compiling", None) or torch._utils.is_compiling


class Order(enum.IntEnum):
    """Outermost first."""

    COUNTING = enum.auto()  # hears of calls that a check passes over too
    FAST_FORWARD = enum.auto()  # may answer for everything further in
    CAPTURE = enum.auto()  # `verify` records what the script sees
    PLAN = enum.auto()
    AGENT = enum.auto()  # a check records what the plan really does
    NAMING = enum.auto()


class Handle:
    """Takes a hook off again."""

    def __init__(self, remove: Callable[[], None]) -> None:
        self._remove: Callable[[], None] | None = remove

    def remove(self) -> None:
        remove, self._remove = self._remove, None
        if remove is not None:
            remove()


class _Chain:
    def __init__(self) -> None:
        self.hooks: list[tuple[Order, Hook]] = []  # innermost first

    def add(self, order: Order, hook: Hook) -> None:
        """Of two hooks with one order, the later is further out."""
        self.hooks = sorted([*self.hooks, (order, hook)], key=lambda entry: -entry[0])

    def discard(self, hook: Hook) -> None:
        self.hooks = [entry for entry in self.hooks if entry[1] is not hook]

    def wrap(self, original: Callable[..., object]) -> Callable[..., object]:
        nested: tuple[object, Callable[..., object]] = None, original  # for which list of hooks

        @functools.wraps(original)
        def hooked(*args: object, **kwargs: object) -> object:
            nonlocal nested
            if is_compiling():
                return original(*args, **kwargs)
            hooks, call = nested
            if hooks is not self.hooks:
                hooks, call = self.hooks, original
                for _, hook in hooks:
                    call = functools.partial(hook, call)
                nested = hooks, call
            return call(*args, **kwargs)

        return hooked


class _Patch:
    def __init__(self, owner: object, name: str) -> None:
        self.chain = _Chain()
        self._owner, self._name = owner, name
        self._original = vars(owner).get(name)  # None if it is inherited
        hooked = self.chain.wrap(getattr(owner, name))
        is_static = isinstance(owner, type) and isinstance(
            inspect.getattr_static(owner, name), (staticmethod, BuiltinFunctionType)
        )
        self._installed = staticmethod(hooked) if is_static else hooked
        setattr(owner, name, self._installed)

    def undo(self) -> bool:
        """False if a library has wrapped the attribute since. The patch then stays, and passes every call on."""
        if vars(self._owner).get(self._name) is not self._installed:
            return False
        if self._original is None:
            delattr(self._owner, self._name)
        else:
            setattr(self._owner, self._name, self._original)
        return True


_patches: dict[tuple[int, str], _Patch] = {}


def around(owner: object, name: str, order: Order, hook: Hook) -> Handle:
    """Sends calls of a class's or a module's function through `hook`, except while torch.compile traces them."""
    key = id(owner), name
    if key not in _patches:
        _patches[key] = _Patch(owner, name)
    patch = _patches[key]
    patch.chain.add(order, hook)

    def remove() -> None:
        patch.chain.discard(hook)
        if not patch.chain.hooks and patch.undo():
            del _patches[key]

    return Handle(remove)


def around_assignments(owner: type, name: str, hook: Callable[..., None]) -> Handle:
    """hook(assign, instance, value), for an attribute that `owner` inherits from a class written in C."""
    return _around_attribute(owner, name, hook, is_read=False)


def around_reads(owner: type, name: str, hook: Hook) -> Handle:
    """hook(read, instance), for such an attribute whose assignments have no hook."""
    return _around_attribute(owner, name, hook, is_read=True)


def _around_attribute(owner: type, name: str, hook: Hook, is_read: bool) -> Handle:
    if name not in vars(owner):
        setattr(owner, name, _Attribute(getattr(owner, name), is_read))
    chain = vars(owner)[name].chain
    chain.add(Order.PLAN, hook)

    def remove() -> None:
        chain.discard(hook)
        if not chain.hooks:
            delattr(owner, name)

    return Handle(remove)


class _Attribute(property):
    def __init__(self, inherited: GetSetDescriptorType, is_read: bool) -> None:
        self.chain = _Chain()
        read = self.chain.wrap(inherited.__get__) if is_read else inherited.__get__
        assign = inherited.__set__ if is_read else self.chain.wrap(inherited.__set__)
        super().__init__(read, assign, inherited.__delete__)  # type: ignore[arg-type]
        self.__name__ = inherited.__name__  # by which `__torch_function__` handlers know it


def around_module_calls(order: Order, hook: Hook) -> Handle:
    """hook(call, module, *args, **kwargs). Global forward hooks would take PyTorch off its usual path."""
    return around(torch.nn.Module, "_call_impl", order, hook)


# PyTorch wraps each optimizer class's `step` for good, so these two chains stay in place and may be empty.
_outside_step_hooks, _inside_step_hooks = _Chain(), _Chain()


def around_optimizer_steps(order: Order, hook: Hook) -> Handle:
    """hook(call, optimizer, *args, **kwargs), around the step and the step hooks that the script registered."""
    return _add_to_steps(_outside_step_hooks, order, hook)


def inside_optimizer_steps(order: Order, hook: Hook) -> Handle:
    """hook(call, optimizer, *args, **kwargs), around the optimizer's own code alone."""
    return _add_to_steps(_inside_step_hooks, order, hook)


def _add_to_steps(chain: _Chain, order: Order, hook: Hook) -> Handle:
    _wrap_steps()
    chain.add(order, hook)
    return Handle(functools.partial(chain.discard, hook))


@functools.lru_cache(maxsize=None)
def _wrap_steps() -> None:
    run_step_hooks = Optimizer.profile_hook_step
    Optimizer.profile_hook_step = staticmethod(
        lambda step: _outside_step_hooks.wrap(run_step_hooks(_inside_step_hooks.wrap(step)))
    )
    # In a notebook, a scheduler may hold a step that PyTorch has wrapped already. Only its closure reaches both.
    for kind in set(_subclasses(Optimizer)):
        step = vars(kind).get("step")
        if step is not None and getattr(step, "hooked", False):
            for cell in step.__closure__ or ():
                if cell.cell_contents is step.__wrapped__:
                    cell.cell_contents = _outside_step_hooks.wrap(_inside_step_hooks.wrap(cell.cell_contents))


def _subclasses(kind: type) -> Iterator[type]:
    subclasses: list[type] = kind.__subclasses__()
    for subclass in subclasses:
        yield subclass
        yield from _subclasses(subclass)


def hide_from_dynamo(eval_frame: ModuleType) -> None:
    """Dynamo would try to compile oomless's own frames wherever a graph breaks."""

    def skip(code: CodeType) -> None:
        eval_frame.skip_code(code)
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                skip(constant)

    own = os.path.dirname(__file__) + os.sep
    for item in gc.get_objects():
        if type(item) is FunctionType and item.__code__.co_filename.startswith(own):
            skip(item.__code__)
