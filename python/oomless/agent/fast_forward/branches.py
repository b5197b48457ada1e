"""Names the branches of the training loop that never ran, for a run that is stopped before its end."""

from __future__ import annotations

import atexit
import os
import threading
from typing import Callable

import torch

from oomless import hooks
from oomless.agent import executed, native, phases, sources

_MOST_LINES = 200

_executed = executed.Executed(sources.is_own)


class _Tracing:
    has_started = is_paused = has_stepped = False


def lines_seen() -> int:
    """Rises whenever some of the script's code runs for the first time."""
    return _executed.count


class Paused:
    """A context in which nothing is traced, or with False one in which it is again. For the main thread only."""

    def __init__(self, paused: bool = True) -> None:
        self._paused = paused

    def _swap(self) -> None:
        if self._paused != _Tracing.is_paused and threading.current_thread() is threading.main_thread():
            _executed.pause(self._paused)
            self._paused, _Tracing.is_paused = _Tracing.is_paused, self._paused

    def __enter__(self) -> None:
        self._swap()

    def __exit__(self, *_: object) -> None:
        self._swap()


def _start(_model: object = None) -> None:
    if not _Tracing.has_started and threading.current_thread() is threading.main_thread():
        _Tracing.has_started = True
        _executed.start()
        _executed.pause(_Tracing.is_paused)


def _constructing(construct: Callable[..., None], /, *args: object, **kwargs: object) -> None:
    construct(*args, **kwargs)
    _start()


def _end_step() -> None:
    _start()
    if not _Tracing.has_stepped:
        _Tracing.has_stepped = True
        _executed.called.clear()  # what ran only before is no part of the loop


def note_lines_not_run() -> None:
    """The loops that are running come first, innermost first, and then the functions that they call."""
    _executed.stop()
    places = {frame.f_code: frame.f_lasti for frame in executed.running_frames() if frame.f_code in _executed.offsets}
    called = sorted(_executed.called, key=lambda code: (code.co_filename, code.co_firstlineno))
    lines: dict[tuple[str, int], None] = {}
    for code in (*places, *called):
        is_called_by_the_loop = _Tracing.has_stepped and code in _executed.called
        found = _executed.branches_not_taken(code, None if is_called_by_the_loop else places.get(code))
        lines.update(dict.fromkeys((code.co_filename, line) for line in sorted(found)))
    for file, line in list(lines)[:_MOST_LINES]:
        native.note("line_not_run", f"{file}\n{sources.source_line(file, line)}", line)


def install() -> None:
    hooks.around(torch.optim.Optimizer, "__init__", hooks.Order.FAST_FORWARD, _constructing)
    phases.on_model_call.append(_start)
    phases.on_step_end.append(_end_step)
    os.register_at_fork(after_in_child=_executed.stop)
    atexit.register(_executed.stop)  # Python empties the tracer's modules before it runs the last finalizers
