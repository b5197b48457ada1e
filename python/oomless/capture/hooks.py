"""Tells the recorder about backward passes, clipping, optimizer steps and, where nothing is trained, results."""

from __future__ import annotations

import atexit
import os
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from oomless import hooks, naming, nested
from oomless.capture.by_hand import UpdatesByHand
from oomless.capture.recorder import Recorder


def install(seed: int) -> None:
    torch.manual_seed(seed)
    if not os.environ.get("OOMLESS_TRACE"):
        torch.use_deterministic_algorithms(True, warn_only=True)
    naming.install()
    recorder = Recorder(os.environ["OOMLESS_VERIFY"], os.environ.get("OOMLESS_VERIFY_REFERENCE"))
    atexit.register(recorder.finish)
    recorder.saved_files.watch()
    watcher = _Hooks(recorder)
    register_optimizer_step_pre_hook(watcher.before_step)
    register_optimizer_step_post_hook(watcher.after_step)
    order = hooks.Order.CAPTURE
    hooks.around(torch.optim.Optimizer, "__init__", order, watcher.new_optimizer)
    hooks.around(torch.autograd, "backward", order, watcher.backward)
    hooks.around(torch.autocast, "__enter__", order, watcher.autocast)
    for name in {"clip_grad_norm_", "get_total_norm"} & set(vars(torch.nn.utils)):
        hooks.around(torch.nn.utils, name, order, watcher.clip)
    hooks.around_module_calls(order, watcher.module_call)


class _Hooks:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._has_optimizer = self._in_backward = self._in_call = False
        self._step_depth = 0
        self._by_hand = UpdatesByHand()

    def new_optimizer(self, original: Any, /, *args: Any, **kwargs: Any) -> None:
        self._has_optimizer = True
        original(*args, **kwargs)
        self._by_hand.watch(args[0])
        self._recorder.jitter_once(tensor for group in args[0].param_groups for tensor in group["params"])

    def autocast(self, original: Any, context: Any) -> Any:
        if context._enabled:
            self._recorder.types_used.add(context.fast_dtype)
        return original(context)

    def clip(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Clipping would hide a gradient that is too large throughout."""
        norm = original(*args, **kwargs)
        self._recorder.scalar("norm", norm)
        return norm

    def backward(self, original: Any, tensors: Any, *args: Any, **kwargs: Any) -> None:
        if self._in_backward:
            original(tensors, *args, **kwargs)
            return
        self._by_hand.look()
        for loss in nested.tensors_in(tensors):
            self._recorder.scalar("loss", loss.detach().sum())
        self._in_backward = True
        try:
            original(tensors, *args, **kwargs)
        finally:
            self._in_backward = False
        if not self._has_optimizer or self._by_hand.are_made:
            self._recorder.before_update(None)
            self._recorder.after_update(None)

    def module_call(self, original: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._recorder.jitter_once(tensor for tensor in module._parameters.values() if tensor is not None)
        if self._in_call or self._has_optimizer or not self._recorder.wants_outputs():
            return original(module, *args, **kwargs)
        self._in_call = True
        try:
            result = original(module, *args, **kwargs)
        finally:
            self._in_call = False
        tensors = [tensor for tensor in nested.tensors_in(result) if not tensor.is_meta]
        if not any(tensor.requires_grad for tensor in tensors):
            self._recorder.types_used.update(tensor.dtype for tensor in tensors)
            self._recorder.outputs(module, tensors)
        return result

    def before_step(self, optimizer: Any, args: tuple, kwargs: dict) -> Any:
        self._by_hand.rule_out()
        self._step_depth += 1
        if self._step_depth > 1:
            return None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            self._recorder.before_update(optimizer)
            return None
        recorded: list[bool] = []

        def recording_closure(*closure_args: Any, **closure_kwargs: Any) -> Any:
            loss = closure(*closure_args, **closure_kwargs)
            if not recorded:
                recorded.append(True)
                self._recorder.before_update(optimizer)
            return loss

        if "closure" in kwargs:
            return args, {**kwargs, "closure": recording_closure}
        return (args[0], recording_closure, *args[2:]), kwargs

    def after_step(self, optimizer: Any, _args: tuple, _kwargs: dict) -> None:
        self._step_depth -= 1
        if not self._step_depth:
            self._recorder.after_update(optimizer)
