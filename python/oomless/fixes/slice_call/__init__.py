"""Slices a module's `forward` along a dimension that the planner has shown to pass through it independently.

The module's own hooks stay outside the slices, and see the whole call. Options name a tensor by its argument ("0",
"mask"), and further tensors within one argument as "0.1", "0.2".
"""

from __future__ import annotations

import functools
from typing import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules import module as module_globals

from oomless import nested
from oomless.fixes.slice_call.independence import dependence
from oomless.fixes.slice_call.purity import Impure, Trial
from oomless.replay.segment import Replay
from oomless.replay.slices import NotSliceable, Slicer
from oomless.runtime import storages
from oomless.runtime.events import PlanError
from oomless.runtime.plan import Fix
from oomless.runtime.runtime import Runtime
from oomless.runtime.targets import Args, Call, Kwargs, Layer, Targets

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class _SliceCall:
    def __init__(self, runtime: Runtime, fix: Fix, name: str) -> None:
        self._fix, self._name, self._events, self._has_values = fix, name, runtime.events, runtime.has_values
        self._replay = runtime.service(Replay)
        self._slicer = Slicer(self._replay, fix, name, fix.flag("offload"))
        outputs = fix.dimensions("outputs")
        self._joins = [None if outputs[str(index)] < 0 else outputs[str(index)] for index in range(len(outputs))]
        self._dependences: dict[int, str | None] = {}  # by path
        self._modes: set[tuple[bool, bool]] = set()

    def __call__(self, module: Module, call: Call, args: Args, kwargs: Kwargs) -> object:
        attributes, forward = vars(module), module.forward
        own = {"forward": attributes["forward"]} if "forward" in attributes else {}

        def put_back() -> None:
            if attributes.get("forward") is sliced:
                del attributes["forward"]
                attributes.update(own)

        def sliced(*args: object, **kwargs: object) -> object:
            put_back()
            return self._forward(module, forward, args, kwargs)

        attributes["forward"] = sliced
        try:
            return call(*args, **kwargs)
        finally:
            put_back()

    def _forward(self, module: Module, forward: Call, args: Args, kwargs: Kwargs) -> object:
        tensors, inputs = _tensors_by_name(args, kwargs), self._fix.dimensions("inputs")
        length = self._length(module, tensors)
        if not length:
            if sum(tensor.numel() for tensor in tensors.values()) > self._fix.integer("elements"):
                self._events.gave_way(self._fix, self._name, "as_planned")
            return forward(*args, **kwargs)
        elements = sum(tensors[name].numel() for name in inputs)
        size = self._slicer.size(length, self._fix.integer("elements") * length // elements)
        if size < length:
            try:
                _require_no_hooks(module)
                return self._in_slices(module, forward, (args, kwargs), tensors, length, size)
            except Impure as reason:
                if Trial.current() is not None:
                    raise  # the sliced call around this one is impure too
                self._events.gave_way(self._fix, self._name, "pure", str(reason))
            except (torch.cuda.OutOfMemoryError, PlanError):
                raise
            except (NotSliceable, RuntimeError, AssertionError, ValueError, IndexError) as error:
                self._events.gave_way(self._fix, self._name, "independent", str(error).partition("\n")[0])
        with self._slicer.recomputing(list(tensors.values())):
            return forward(*args, **kwargs)

    def _length(self, module: Module, tensors: dict[str, Tensor]) -> int:
        """Of the dimension to cut; 0 if the call is not of the kind that was planned."""
        if {name: tensor.dim() for name, tensor in tensors.items()} != self._fix.dimensions("ranks"):
            return 0
        cut = [(tensors[name], dim) for name, dim in self._fix.dimensions("inputs").items()]
        if (module.training and not self._fix.flag("training")) or not all(
            t.numel() and storages.is_dense(t) for t, _ in cut
        ):
            return 0
        length = min(tensor.shape[dim] for tensor, dim in cut)
        return 0 if any(tensor.shape[dim] % length for tensor, dim in cut) else int(length)

    def _in_slices(
        self,
        module: Module,
        forward: Call,
        arguments: tuple[Args, Kwargs],
        tensors: dict[str, Tensor],
        length: int,
        size: int,
    ) -> object:
        structure, wholes = nested.hollow(arguments), list(tensors.values())
        cuts = [self._fix.dimensions("inputs").get(name) for name in tensors]
        result: list[object] = []

        def run(*pieces: Tensor) -> list[Tensor]:
            args, kwargs = nested.filled(structure, pieces)
            returned = forward(*args, **kwargs)
            result[:] = result or [nested.hollow(returned)]
            return nested.tensors_in(returned)

        def compute(start: int, _size: int, *pieces: Tensor) -> Sequence[Tensor]:
            if start:
                return run(*pieces)
            args, kwargs = nested.filled(structure, pieces)
            trial = Trial(
                self._replay.recording, module, (args, kwargs), [p for p, dim in zip(pieces, cuts) if dim is not None]
            )
            with trial.undoing_on_failure():
                with trial.watching():
                    returned = forward(*args, **kwargs)
                trial.require_unchanged()
                result.append(nested.hollow(returned))
                _require_plain(result[0])
                backward = trial.watch_backward_of(nested.tensors_in(returned))
                test = functools.partial(dependence, run, wholes, cuts, self._joins, length, backward)
                self._require_independent(module, trial, hash((trial.path(), backward)), size, test)
            return nested.tensors_in(returned)

        joined = self._slicer.run(compute, wholes, cuts, self._joins, length, size)
        return nested.filled(result[0], joined)

    def _require_independent(
        self, module: Module, trial: Trial, path: int, size: int, test: Callable[[], str | None]
    ) -> None:
        mode = module.training, torch.is_grad_enabled()
        if path not in self._dependences:
            found = None
            # Two rows may not fit where a slice has one. The planner has seen each mode's first path.
            if self._has_values and (size > 1 or mode in self._modes):
                with self._replay.recording.paused():
                    found = test()
                trial.require_unchanged()
            self._dependences[path] = found
            self._modes.add(mode)
        if self._dependences[path] is not None:
            raise NotSliceable(self._dependences[path])


def _tensors_by_name(args: Args, kwargs: Kwargs) -> dict[str, Tensor]:
    return {
        f"{name}.{index}" if index else str(name): tensor
        for name, value in (*enumerate(args), *kwargs.items())
        for index, tensor in enumerate(nested.tensors_in(value))
    }


def _require_no_hooks(module: Module) -> None:
    inner = [part for part in module.modules() if part is not module]
    has_global_hooks = any(getattr(module_globals, f"_global{kind}") for kind in _HOOKS)
    if (inner and has_global_hooks) or any(getattr(part, kind) for part in inner for kind in _HOOKS):
        raise Impure("a module inside it has hooks, which would see each slice")
    if any(isinstance(part, torch.nn.modules.batchnorm._BatchNorm) and part.training for part in module.modules()):
        raise NotSliceable("it takes batch statistics")


def _require_plain(result: object) -> None:
    """Only tensors are joined, so any other part of the result would be that of the first slice."""
    for leaf in nested.leaves_in(result):
        if not (leaf is None or nested.is_hole(leaf) or isinstance(leaf, (bool, str, torch.dtype, torch.device))):
            raise NotSliceable(f"it returns a {type(leaf).__name__} beside its tensors")


def install(runtime: Runtime, fix: Fix) -> None:
    ranks, outputs = fix.dimensions("ranks"), fix.dimensions("outputs")
    for name, dim in fix.dimensions("inputs").items():
        if not 0 <= dim < ranks.get(name, 0):
            raise runtime.events.stop(fix, fix.target, f"its argument `{name}` has no dimension {dim}")
    if set(outputs) != set(map(str, range(len(outputs)))):
        raise runtime.events.stop(fix, fix.target, "its `outputs` must be numbered from 0")
    runtime.service(Replay)
    runtime.service(Targets).wrap_each(fix, Layer.SLICE, functools.partial(_SliceCall, runtime, fix))
