"""Tells the script's code from the machinery under it, and records how the script fails."""

from __future__ import annotations

import contextlib
import functools
import linecache
import os
import sys
import traceback
from types import CodeType, FrameType, TracebackType

import torch

from oomless.agent import native

_SCRIPT, _LIBRARY, _COMMUNICATION, _FIX = range(4)  # CodeKind in src/record/origin.cpp
_TORCH = os.path.dirname(torch.__file__) + os.sep
_OOMLESS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD = os.path.dirname(os.__file__) + os.sep
# Other code without a file is a library's, such as the wrappers that beartype and attrs write.
_TYPED_IN = ("<string>", "<stdin>", "<ipython-input", "<python-input")
_COMMUNICATING = (
    "nn/parallel/distributed.py",
    "distributed/fsdp/",
    "distributed/_composable/fsdp/",
    "distributed/utils.py",
)


def _kind(path: str) -> int:
    if path.startswith(_TORCH):
        return _COMMUNICATION if path[len(_TORCH) :].startswith(_COMMUNICATING) else _LIBRARY
    if path.startswith(_OOMLESS):
        return _LIBRARY if path[len(_OOMLESS) :].startswith(("agent", "hooks", "naming", "imports")) else _FIX
    standard = path.startswith(_STANDARD) and "-packages" not in path[len(_STANDARD) :]
    generated = (path.startswith("<") and not path.startswith(_TYPED_IN)) or "/torchinductor_" in path
    return _LIBRARY if standard or generated else _SCRIPT


@functools.lru_cache(maxsize=None)
def is_own(path: str) -> bool:
    """Whether the file is the user's, and no part of Python or of an installed package."""
    return _kind(path) == _SCRIPT and "-packages" + os.sep not in path


def describe_code(code: CodeType) -> tuple[int, str, str]:
    kind = _kind(code.co_filename)
    # A tensor subclass or mode passes on every operator, so its line says nothing about any of them.
    relays = kind == _SCRIPT and code.co_name in ("__torch_function__", "__torch_dispatch__")
    return _LIBRARY if relays else kind, code.co_filename, code.co_name


def calling_line() -> tuple[str, int]:
    """The file and line of the innermost caller outside torch."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and _kind(frame.f_code.co_filename) != _SCRIPT:
        frame = frame.f_back
    return ("", 0) if frame is None else (frame.f_code.co_filename, frame.f_lineno)


def source_line(path: str, line: int) -> str:
    return linecache.getline(path, line).strip()[:240]


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


def install() -> None:
    previous = sys.excepthook

    def record(kind: type[BaseException], error: BaseException, stack: TracebackType | None) -> None:
        lines_of_context = 8
        for frame in traceback.extract_tb(stack):
            line = frame.lineno or 0
            if _kind(frame.filename) == _SCRIPT:
                context = [source_line(frame.filename, line - back) for back in range(lines_of_context)]
                native.note("traceback_frame", "\n".join([frame.filename, frame.name, *context]), line)
        native.note("exception", "".join(traceback.format_exception_only(kind, error))[:2000])
        previous(kind, error, stack)

    sys.excepthook = record
