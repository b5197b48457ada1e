"""Drops what a module saves for backward, and calls the module again when backward needs it.

The autograd graph is the first call's, so every gradient is summed in the same order as without the fix. With the
option `run`, that many consecutive modules keep only the first one's input.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from typing import Any, Callable

import torch

from oomless.fixes import Fix, _calls, _saving, _structure
from oomless.fixes._conditions import Conditions


class _Enough(BaseException):
    """Ends the second call once everything has been made again."""


class _Dropped:
    """Stands for one tensor. Autograd lets go of it, and so of the tensor, when it would have freed the tensor."""

    def __init__(self, call: _Call, tensor: Any) -> None:
        self._call: _Call | None = call
        self._kept: _saving.Kept | None = None
        self.form = _form(tensor)

    def fill(self, tensor: Any) -> None:
        self._call, self._kept = None, _saving.keep(tensor, None)

    def __call__(self) -> Any:
        if self._call is not None:
            self._call.repeat()
        assert self._kept is not None
        return self._kept()


def _form(tensor: Any) -> tuple[Any, ...]:
    return tensor.dtype, None if tensor.is_nested else tuple(tensor.shape)


class _Input:
    def __init__(self, kept: _saving.Kept, requires_grad: bool) -> None:
        self._kept, self._requires_grad = kept, requires_grad
        self.is_overwritten = False

    def tensor(self) -> Any:
        tensor = self._kept().detach().requires_grad_(self._requires_grad)
        return tensor.clone() if self.is_overwritten else tensor


class _Call:
    def __init__(self, refuse: Callable[[str], Exception], run: Callable[..., Any]) -> None:
        self._refuse, self._run = refuse, run
        self._outer = _saving.innermost()
        self._saved: list[weakref.ref[_Dropped]] = []
        self._outputs: list[tuple[weakref.ref[Any], int]] = []
        self._wanted_outputs: list[tuple[int, weakref.ref[_Dropped]]] = []

    def first(self, module: Any, args: tuple, kwargs: dict, previous: _Call | None) -> Any:
        inputs: list[tuple[Any, int, _Input, bool]] = []
        generators: list[Any] = []

        def keep(value: Any) -> Any:
            if isinstance(value, torch.Generator):
                generators.append(value)
            if isinstance(value, (torch.Generator, torch.nn.Parameter)) or value.is_inference():
                return value
            remade = previous and previous._as_output(value, self._outer)
            kept = _Input(remade or _saving.keep(value, self._outer), value.requires_grad)
            inputs.append((value, value._version, kept, remade is not None))
            return kept

        self._arguments = _structure.rebuilt((args, kwargs), (torch.Tensor, torch.Generator), keep)
        self._conditions = Conditions(module, generators)
        with self._conditions.first_call(self._saved.__len__), _saving.Hooks(self._drop):
            result = self._run(*args, **kwargs)
        for tensor, version, kept, is_remade in inputs:
            kept.is_overwritten = tensor._version != version
            if kept.is_overwritten and not is_remade:
                raise self._refuse("it changes its input in place.")
        self._require_repeatable()
        outputs = _structure.tensors_in(result)
        self._outputs = [(weakref.ref(tensor), -1 if tensor.is_inference() else tensor._version) for tensor in outputs]
        return result

    def _require_repeatable(self) -> None:
        obstacle = self._conditions.obstacle()
        if obstacle is not None:
            raise self._refuse(f"{obstacle}.")

    def _drop(self, tensor: Any) -> _Dropped:
        dropped = _Dropped(self, tensor)
        self._saved.append(weakref.ref(dropped))
        return dropped

    def _as_output(self, tensor: Any, outer: Any) -> _Dropped | None:
        for index, (output, version) in enumerate(self._outputs):
            if tensor._version == version and output() is tensor and outer is self._outer:
                dropped = _Dropped(self, tensor)
                self._wanted_outputs.append((index, weakref.ref(dropped)))
                return dropped
        return None

    def repeat(self) -> None:
        self._require_repeatable()
        with torch.enable_grad():
            args, kwargs = _structure.rebuilt(self._arguments, _Input, _Input.tensor)
        needs_outputs = any(dropped() is not None for _, dropped in self._wanted_outputs)
        needed = max((count for count, dropped in enumerate(self._saved, 1) if dropped() is not None), default=0)
        seen = 0

        def collect(tensor: Any) -> _saving.Kept:
            nonlocal seen
            if seen < needed:
                self._fill(self._saved[seen](), tensor)
            seen += 1
            if seen >= needed and not needs_outputs:
                raise _Enough
            return _saving.keep(tensor, None)

        with contextlib.suppress(_Enough), self._conditions.restored(), _saving.Hooks(collect):
            outputs = _structure.tensors_in(self._run(*args, **kwargs))
            if seen != len(self._saved) or len(outputs) != len(self._outputs):
                raise self._differs()
            for index, dropped in self._wanted_outputs:
                self._fill(dropped(), outputs[index])

    def _fill(self, dropped: _Dropped | None, tensor: Any) -> None:
        if dropped is not None:
            if dropped.form != _form(tensor):
                raise self._differs()
            dropped.fill(tensor)

    def _differs(self) -> Exception:
        return self._refuse("a second call with the same arguments computed something else.")


class _Run:
    """The modules of one fix."""

    def __init__(self, fix: Fix) -> None:
        self._fix = fix
        length = fix.options.get("run", 1)
        self.order = _calls.RECOMPUTE if length == 1 else _calls.RECOMPUTE_RUN
        self._starts = set(fix.names()[::length])
        self._latest: Callable[[], _Call | None] = lambda: None

    def call(self, name: str, module: Any, run: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
        if not torch.is_grad_enabled():
            return run(*args, **kwargs)
        call = _Call(functools.partial(self._fix.error, name=name), run)
        result = call.first(module, args, kwargs, None if name in self._starts else self._latest())
        self._latest = weakref.ref(call)
        return result


def install(fix: Fix) -> None:
    run = _Run(fix)
    _calls.when_found(fix, lambda module, name: _calls.wrap(module, functools.partial(run.call, name), run.order))
