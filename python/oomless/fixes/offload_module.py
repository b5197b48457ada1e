"""Keeps a frozen, idle or averaged module's parameters on the host between uses.

A call fetches the largest parts that hold at most `block_bytes`, one ahead of the one that runs.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any, Callable

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from oomless.fixes import EXERCISE, Fix, _calls, _hosted, _transfer

_DEFAULT_BLOCK_BYTES = 256 * 2**20


class _Streamed:
    def __init__(self, fix: Fix, target: Any) -> None:
        self._read_only = fix.options.get("read_only", False)
        self._block_bytes = fix.options.get("block_bytes", _DEFAULT_BLOCK_BYTES)
        if EXERCISE:
            self._block_bytes = min(self._block_bytes, _bytes(target) // 3)
        self._depth = 0
        self._inside_block = False
        self._latest: _Part | None = None
        self._requested: list[_hosted.Home] = []
        for parameter in target.parameters():
            if not parameter.requires_grad or fix.options.get("all_parameters", False):
                _hosted.adopt(parameter, self._read_only)
        for module in target.modules():
            part = _Part(module, _bytes(module) <= self._block_bytes)
            _calls.wrap(module, functools.partial(self._call, part), _calls.FETCH)

    def _call(self, part: _Part, module: Any, call: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
        was_inside = self._inside_block
        homes = part.homes(self._read_only) if not was_inside else []
        if homes:
            _hosted.sweep()
        self._depth += 1
        self._inside_block |= part.is_block
        try:
            with _hosted.visiting(homes, may_write=False):
                if homes:
                    self._look_ahead(part)
                return call(*args, **kwargs)
        finally:
            self._depth -= 1
            self._inside_block = was_inside
            if self._depth == 0:
                self._latest = None
                self._request([])

    def _look_ahead(self, part: _Part) -> None:
        if self._latest is not None:
            self._latest.following = part
        self._latest = part
        self._request(part.following.homes(self._read_only) if part.following and self._depth > 1 else [])

    def _request(self, homes: list[_hosted.Home]) -> None:
        for home in self._requested:
            home.cancel()
        self._requested = homes
        for home in homes:
            home.request()


class _Part:
    def __init__(self, module: Any, is_block: bool) -> None:
        self._module = weakref.ref(module)
        self.is_block = is_block
        self.following: _Part | None = None  # what ran next the last time

    def homes(self, read_only: bool) -> list[_hosted.Home]:
        module = self._module()
        parameters = [] if module is None else list(module.parameters(recurse=self.is_block))
        for parameter in parameters:
            if not parameter.requires_grad:
                _hosted.adopt(parameter, read_only)  # it may have come to the card, or been frozen, since
        return [home for home in map(_hosted.home_of, parameters) if home is not None]


def _bytes(module: Any) -> int:
    return sum(map(_transfer.size_of, module.parameters()))


def _adopt_while_moving(fix: Fix) -> None:
    """For a model larger than the card. Modules have no names yet, so this goes by class. A wrong guess does no harm:
    a parameter that is trained comes back for good at its first use."""
    original = torch.nn.Module._apply
    places = [name.partition(".")[::2] for name in fix.names()]
    moving: set[int] = set()

    @functools.wraps(original)
    def apply(module: Any, *args: Any, **kwargs: Any) -> Any:
        paths = [path for root, path in places if root.partition("#")[0] == type(module).__name__]
        parts = dict(module.named_modules()) if paths else {}
        added = {id(part) for path in paths if path in parts for part in parts[path].modules()} - moving
        moving.update(added)
        try:
            result = original(module, *args, **kwargs)
            for parameter in module.parameters(recurse=False) if id(module) in moving else ():
                _hosted.adopt(parameter, fix.options.get("read_only", False))
            return result
        finally:
            moving.difference_update(added)

    torch.nn.Module._apply = apply


@functools.lru_cache(maxsize=None)
def _install_once() -> None:
    original = torch.nn.Module._save_to_state_dict

    @functools.wraps(original)
    def list_state(*args: Any, **kwargs: Any) -> None:
        _hosted.listing.state = True
        try:
            original(*args, **kwargs)
        finally:
            _hosted.listing.state = False

    torch.nn.Module._save_to_state_dict = list_state
    _calls.before_root_call.append(_hosted.sweep)
    register_optimizer_step_pre_hook(lambda *_: _hosted.sweep())


def install(fix: Fix) -> None:
    def stream(module: Any, name: str) -> None:
        _Streamed(fix, module)

    _install_once()
    _calls.when_found(fix, stream)
    if fix.options.get("from_start", False):
        _adopt_while_moving(fix)
