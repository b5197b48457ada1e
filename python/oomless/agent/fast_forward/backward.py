"""The autograd node that stands in for a module call's graph, and the backward passes that meet one."""

from __future__ import annotations

import contextlib
import functools
import weakref
from typing import Callable, Iterable, NamedTuple, Sequence

import torch

from oomless import hooks, nested
from oomless.agent import native, phases
from oomless.agent.fast_forward import branches, distributed, gradients

# After a backward pass that reached real graphs alone.
on_real_backward: list[Callable[[], None]] = []


class _Pass:
    accumulates = keeps_graph = False
    is_selective = False  # the script has given `inputs` to a backward pass, which a stand-in cannot honour
    met_stand_in = False


class Withheld:
    """Tells the recorder what a real call would keep, for as long as this lives."""

    def __init__(self, size: int) -> None:
        native.withhold(size, 1)
        self.release = weakref.finalize(self, native.withhold, -size, -1)
        self.release.atexit = False


class Graph(NamedTuple):
    allocate: Callable[[], list[torch.Tensor]]
    differentiable: Sequence[bool]  # for each result
    weights: list[torch.Tensor]
    hooked: list[torch.Tensor]
    kept_bytes: int


_nodes: weakref.WeakSet[Withheld] = weakref.WeakSet()


@functools.lru_cache(maxsize=None)
def _anchor() -> torch.Tensor:
    """Takes the place of the weights as the node's input."""
    return torch.empty(0, device="cpu", requires_grad=True)


def _empty(forms: Iterable[tuple[torch.Size, torch.dtype, torch.device]]) -> list[torch.Tensor]:
    return [torch.empty(shape, dtype=dtype, device=device) for shape, dtype, device in forms]


def allocated(allocate: Callable[[], list[torch.Tensor]]) -> list[torch.Tensor]:
    native.standing_in(True)
    try:
        return allocate()
    finally:
        native.standing_in(False)


class _StandIn(torch.autograd.Function):
    @staticmethod
    def forward(node: torch.autograd.function.FunctionCtx, graph: Graph, *inputs: torch.Tensor) -> object:
        results = allocated(graph.allocate)
        node.set_materialize_grads(False)
        node.mark_non_differentiable(*(item for item, flag in zip(results, graph.differentiable) if not flag))
        node.graph, node.withheld = graph, Withheld(graph.kept_bytes)
        node.forms = [(item.shape, item.dtype, item.device) for item in inputs[1:]]
        _nodes.add(node.withheld)
        return tuple(results)

    @staticmethod
    def backward(node: torch.autograd.function.FunctionCtx, *_: torch.Tensor | None) -> object:
        _Pass.met_stand_in = True
        if not _Pass.keeps_graph:
            node.withheld.release()
        if _Pass.accumulates:
            gradients.hand_out(node.graph.weights, node.graph.hooked)
        made = _like(node.forms, node.graph, torch.is_grad_enabled())
        return None, None, *made


def _like(
    forms: list[tuple[torch.Size, torch.dtype, torch.device]], graph: Graph, with_graph: bool
) -> list[torch.Tensor]:
    allocate = functools.partial(_empty, forms)
    if not with_graph or not forms:
        return allocated(allocate)
    with torch.enable_grad():
        return stand_in(graph._replace(allocate=allocate, differentiable=[True] * len(forms)), [])


def stand_in(graph: Graph, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    return list(_StandIn.apply(graph, _anchor(), *inputs))


def is_selective() -> bool:
    return _Pass.is_selective


def _run(accumulates: bool, given: dict[str, object], run: Callable[[], object]) -> object:
    keeps_graph = bool(given.get("retain_graph") or given.get("create_graph"))
    native.repeats(hash((accumulates, keeps_graph, bool(given.get("create_graph")))), native.TRAINING)
    _Pass.accumulates, _Pass.keeps_graph, _Pass.met_stand_in = accumulates, keeps_graph, False
    # Handing a few nodes to autograd's own thread takes longer than running them.
    threads = torch.autograd.set_multithreading_enabled(False) if native.passing() else contextlib.nullcontext()
    with threads, branches.Paused(), distributed.with_unknown_results():
        return run()


def _backward(run: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    if phases.in_backward() or not torch.cuda.is_initialized():
        return run(*args, **kwargs)
    given = dict(zip(("retain_graph", "create_graph", "grad_variables", "inputs"), args[2:]), **kwargs)
    _Pass.is_selective |= given.get("inputs") is not None
    result = _run(True, given, functools.partial(run, *args, **kwargs))
    for listener in () if _Pass.met_stand_in else on_real_backward:
        listener()
    return result


def _grad(run: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    if phases.in_backward() or not torch.cuda.is_initialized():
        return run(*args, **kwargs)
    names = ("outputs", "inputs", "grad_outputs", "retain_graph", "create_graph", "only_inputs", "allow_unused")
    given = dict(zip(names, args), **kwargs)
    if not _nodes or len(args) > len(names) or isinstance(given["inputs"], dict):
        return _run(False, given, functools.partial(run, *args, **kwargs))
    # A stand-in has no edges to the weights, so autograd would call them unused.
    inputs = given["inputs"] = (given["inputs"],) if torch.is_tensor(given["inputs"]) else tuple(given["inputs"])  # type: ignore[arg-type]
    found: tuple[torch.Tensor | None, ...]
    found = _run(False, given, functools.partial(run, **{**given, "allow_unused": True}))  # type: ignore[assignment]
    missing: list[torch.Tensor] = [
        item for item, gradient in zip(inputs, found) if gradient is None and torch.is_tensor(item)
    ]
    weights = [item for item in nested.tensors_in(missing) if item.is_leaf]
    graph = Graph(list, [], weights, [], 0)
    forms = [(item.shape, item.dtype, item.device) for item in missing]
    made = iter(_like(forms, graph, bool(given.get("create_graph"))))
    return tuple(next(made, None) if gradient is None else gradient for gradient in found)


def install() -> None:
    hooks.around(torch.autograd, "backward", hooks.Order.FAST_FORWARD, _backward)
    hooks.around(torch.autograd, "grad", hooks.Order.FAST_FORWARD, _grad)
