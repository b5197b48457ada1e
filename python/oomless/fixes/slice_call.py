"""Slices a module's call along a dimension that the planner has shown to pass through it independently.

Options name a tensor by its argument ("0", "mask"), and further tensors within one argument as "0.1", "0.2":
    ranks     every tensor argument, with its number of dimensions. Any other kind of call runs whole.
    inputs    the dimension to cut, for the arguments that are cut
    outputs   the dimension to join, for every tensor of the result; -1 if it is the same in each slice
    elements  the most elements of the cut arguments that one slice may hold
    training  false if the module was seen in evaluation only
"""

from __future__ import annotations

import functools
import os
import warnings
from typing import Any, Callable

import torch

from oomless import naming, nested
from oomless.fixes import Fix, PlanError, _calls, _slices


def install(fix: Fix) -> None:
    for option, kind in (("ranks", dict), ("inputs", dict), ("outputs", dict), ("elements", int)):
        if not isinstance(fix.options.get(option), kind) or not fix.options[option]:
            raise fix.error(f"its option `{option}` is missing or empty.")
    for name, dim in fix.options["inputs"].items():
        if not 0 <= dim < fix.options["ranks"].get(name, 0):
            raise fix.error(f"its argument `{name}` has no dimension {dim}.")
    if set(fix.options["outputs"]) != set(map(str, range(len(fix.options["outputs"])))):
        raise fix.error("its `outputs` must be numbered from 0.")
    _calls.around(fix, functools.partial(_call, fix), _calls.SLICE)


def _tensors_by_name(args: tuple, kwargs: dict) -> dict[str, Any]:
    return {
        f"{name}.{index}" if index else str(name): tensor
        for name, value in (*enumerate(args), *kwargs.items())
        for index, tensor in enumerate(nested.tensors_in(value))
    }


def _is_as_planned(fix: Fix, module: Any, tensors: dict[str, Any]) -> bool:
    return (
        {name: tensor.dim() for name, tensor in tensors.items()} == fix.options["ranks"]
        and (fix.options.get("training", True) or not module.training)
        and not any(
            isinstance(part, torch.nn.modules.batchnorm._BatchNorm) and part.training for part in module.modules()
        )
    )


def _call(fix: Fix, module: Any, call: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
    tensors = _tensors_by_name(args, kwargs)
    if not _is_as_planned(fix, module, tensors):
        return call(*args, **kwargs)
    cut = [(tensors[name], dim) for name, dim in fix.options["inputs"].items()]
    length, elements = min(tensor.shape[dim] for tensor, dim in cut), sum(tensor.numel() for tensor, _ in cut)
    if not length or not elements or any(tensor.shape[dim] % length for tensor, dim in cut):
        return call(*args, **kwargs)
    size = _slices.slice_size(length, fix.options["elements"] * length // elements)
    outputs = fix.options["outputs"]
    joins = [None if outputs[str(index)] < 0 else outputs[str(index)] for index in range(len(outputs))]
    arguments = nested.hollow((args, kwargs))
    result: list[Any] = []
    generator = _generator(cut[0][0])

    def compute(_start: int, _size: int, *pieces: Any) -> list[Any]:
        sliced_args, sliced_kwargs = nested.filled(arguments, pieces)
        before = generator.get_state()
        returned = call(*sliced_args, **sliced_kwargs)
        if not torch.equal(before, generator.get_state()):
            generator.set_state(before)
            raise _slices.NotSliceable("it draws random numbers")
        result[:] = [nested.hollow(returned)]
        return nested.tensors_in(returned)

    name = naming.named(module).name or fix.target
    cuts = [fix.options["inputs"].get(key) for key in tensors]
    try:
        joined = _slices.in_slices(compute, list(tensors.values()), cuts, joins, length, size)
    except (torch.cuda.OutOfMemoryError, PlanError):
        raise
    except (_slices.NotSliceable, RuntimeError, AssertionError, ValueError, IndexError) as error:
        refusal = fix.error(f"its call cannot be sliced: {error}", name)
    else:
        _slices.taken[fix.id, name] = max(_slices.taken[fix.id, name], -(-length // size))
        return nested.filled(result[0], joined)
    # A dry run should report this. A real one may be hours old, and the whole call may still fit.
    if os.environ.get("OOMLESS_TRACE"):
        raise refusal
    warnings.warn(f"{refusal} It runs whole instead.", stacklevel=1)
    return call(*args, **kwargs)


def _generator(tensor: Any) -> Any:
    return torch.cuda.default_generators[tensor.device.index] if tensor.is_cuda else torch.default_generator
