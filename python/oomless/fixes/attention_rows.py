"""Computes the hand-written attention inside a module's call by blocks of query rows.

Options:
    block_bytes  the most that one block of scores may take
    from_bytes   smaller products are left alone
    fuse         plain attention may go to `scaled_dot_product_attention`
"""

from __future__ import annotations

import functools
import types
from typing import Any, Callable

import torch

from oomless import naming, nested
from oomless.fixes import EXERCISE, Fix, _calls, _deferred, _fused_attention
from oomless.fixes._products import product_of
from oomless.fixes._row_graph import busy


def install(fix: Fix) -> None:
    block_bytes = fix.options.get("block_bytes", 2**28)
    from_bytes = fix.options.get("from_bytes", block_bytes)
    if not all(isinstance(size, int) and size > 0 for size in (block_bytes, from_bytes)):
        raise fix.error("`block_bytes` and `from_bytes` must be positive whole numbers.")

    def call_deferring(module: Any, call: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
        name, fuse = naming.named(module).name or fix.target, bool(fix.options.get("fuse"))
        with Deferring(_deferred.Settings(name, block_bytes, 0 if EXERCISE else from_bytes, fuse)):
            return call(*args, **kwargs)

    _calls.around(fix, call_deferring, _calls.FETCH)


class Deferring(torch.overrides.TorchFunctionMode):
    def __init__(self, settings: _deferred.Settings) -> None:
        super().__init__()
        self.settings = settings

    def __torch_function__(self, function: Any, kinds: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        call = _deferred.call_of(function, args, kwargs)
        if call.name == "baddbmm" and args and call.kwargs.get("beta") == 0:
            kinds = map(type, nested.tensors_in((args[1:], call.kwargs)))  # the first argument is ignored
        if not busy.depth and set(kinds) <= {torch.Tensor, torch.nn.Parameter}:
            result = self._instead(call)
            if result is not None:
                return result
            _deferred.before_writing(call)
        return function(*args, **call.kwargs)

    def _instead(self, call: Any) -> Any:
        if call.name == "multi_head_attention_forward":
            with self:
                return _seen_inside(call.function)(*call.args, **call.kwargs)
        if call.function is torch.empty:
            return _deferred.defer_empty(call, self.settings)
        if call.name == "scaled_dot_product_attention":
            outcome = _fused_attention.unfused_by_rows(call, self.settings.block_bytes, self.settings.from_bytes)
            if outcome is not None:
                self.settings.note(outcome[1])
                return outcome[0]
        product = product_of(call.name, call.args, call.kwargs)
        if product is None or product.elements() * product.operands[0].element_size() < max(
            self.settings.from_bytes, 1
        ):
            return None
        return _deferred.defer(call, product, self.settings)


@functools.lru_cache(maxsize=None)
def _seen_inside(function: Any) -> Any:
    """A copy of a function of torch.nn.functional that does not hand itself to the mode as a whole."""
    names = {**function.__globals__, "has_torch_function": lambda _: False}
    copy = types.FunctionType(function.__code__, names, function.__name__, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
