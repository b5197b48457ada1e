"""Notes for the causes that only the interpreter can name: which variable keeps what, and who got no gradient."""

from __future__ import annotations

import collections
import weakref
from typing import Any

import torch

from oomless.agent import native, owners, phases, variables

_LOOKS = 6  # at the variables, while training and again while validating
_LOOPS = ("setup", "training", "validation")
_MARK = "oomless batches"


class _Seen:
    first_optimizer: weakref.ref[Any] | None = None
    looks: collections.Counter[str] = collections.Counter()
    graph_holder = False
    loads = 0


# For each optimizer, the ids of its parameters that have had no gradient so far.
_without_gradient: weakref.WeakKeyDictionary[Any, set[int]] = weakref.WeakKeyDictionary()


def _note_gradients(optimizer: Any) -> None:
    waiting = _without_gradient.get(optimizer)
    if waiting is not None and not waiting:
        return
    with torch._C.DisableTorchFunction():
        trainable = [item for group in optimizer.param_groups for item in group["params"] if item.requires_grad]
        missing = {id(item) for item in trainable if item.is_leaf and item.grad is None and item.numel()}
    if waiting is None:
        native.note("trainable_parameters", value=len(trainable))
    kind, changed = ("no_gradient", missing) if waiting is None else ("late_gradient", waiting - missing)
    for parameter in trainable:
        if id(parameter) in changed:
            native.note(kind, tensor=parameter)
    _without_gradient[optimizer] = missing if waiting is None else waiting & missing


def _batches_in_graph(root: Any, batch: int) -> frozenset[int]:
    """The looks at which parts of this graph were first seen. The answer is left on the node for later looks."""
    if _MARK not in root.metadata:
        batches = {batch}
        queue = collections.deque([root])
        # In `total + loss` the old graph is on the left, so that edge is followed far and the others a little.
        for visits in range(600):
            if not queue:
                break
            node = queue.popleft()
            batches.update(node.metadata.get(_MARK, ()))
            inputs = [] if _MARK in node.metadata else [edge for edge, _ in node.next_functions if edge is not None]
            if visits < 300 and inputs:
                queue.appendleft(inputs.pop(0))
            queue.extend(inputs)
        root.metadata[_MARK] = frozenset(batches)
    return root.metadata[_MARK]


def _look_for_graphs(loop: str) -> None:
    if _Seen.graph_holder or _Seen.looks[loop] >= _LOOKS:
        return
    _Seen.looks[loop] += 1
    batch = _Seen.looks[loop] + 2 * _LOOKS * _LOOPS.index(loop)
    held: dict[str, set[int]] = collections.defaultdict(set)
    graphs = 0
    with torch._C.DisableTorchFunction():
        for name, tensor in variables.tensors_in_variables(width=64, depth=4, budget=4000):
            try:
                node = tensor.grad_fn if tensor.requires_grad else None
            except RuntimeError:  # a view whose base was changed in place
                continue
            if node is None:
                continue
            batches = held[name]
            batches |= _batches_in_graph(node, batch)
            if any({first + 1, first + 2} <= batches for first in batches):
                _Seen.graph_holder = True
                native.note("graph_holder", name, tensor=tensor)
                return
            graphs += 1
            if graphs == 256:
                return


def _look_for_checkpoint() -> None:
    """Only the trace knows which blocks a load made, so it gets a few tensors of each variable."""
    noted: collections.Counter[str] = collections.Counter()
    with torch._C.DisableTorchFunction():
        for name, tensor in variables.tensors_in_variables(width=8, depth=4, budget=4000):
            if tensor.is_cuda and noted[name] < 32 and not isinstance(tensor, torch.nn.Parameter):
                noted[name] += 1
                native.note("variable", name, tensor=tensor)


def _before_step(optimizer: Any) -> None:
    _note_gradients(optimizer)
    # One look an iteration, however many optimizers take turns in it.
    if _Seen.first_optimizer is None or _Seen.first_optimizer() is None:
        _Seen.first_optimizer = weakref.ref(optimizer)
    if _Seen.first_optimizer() is optimizer:
        _look_for_graphs("training")


def _on_backward_end() -> None:
    if not owners.optimizers:
        _look_for_graphs("training")


def _on_model_call(model: Any) -> None:
    if not _Seen.looks["setup"]:  # a constant with a history belongs to no batch
        _look_for_graphs("setup")
    if phases.times_entered["load"] > _Seen.loads and _Seen.looks["checkpoint"] < 3:
        _Seen.loads = phases.times_entered["load"]
        _Seen.looks["checkpoint"] += 1
        _look_for_checkpoint()
    only_infers = not (model.training or owners.optimizers or phases.times_entered["backward"])
    if torch.is_grad_enabled() and (only_infers or phases.current() == "validation"):
        _look_for_graphs("validation")


def install() -> None:
    phases.before_step.append(_before_step)
    phases.after_step.append(_note_gradients)  # a closure computes its gradients inside the step
    phases.on_backward_end.append(_on_backward_end)
    phases.on_model_call.append(_on_model_call)
