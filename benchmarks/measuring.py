"""Runs a command, and measures its time and the host memory of all of its processes together."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).resolve().parents[1]
WORKLOADS = Path(os.environ.get("OOMLESS_SHARED", ROOT.parent / "shared")) / "workloads"
OOMLESS = os.environ.get("OOMLESS", "oomless")
GIB = 2**30


@dataclass
class Measured:
    status: int
    seconds: float
    host_bytes: int
    output: str
    report: dict[str, Any] = field(default_factory=dict)


def _memory_of(pid: int) -> int:
    total = 0
    with contextlib.suppress(psutil.Error):
        tree = psutil.Process(pid)
        for process in [tree, *tree.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                total += process.memory_full_info().pss
    return total


def measure(*words: Any, env: dict[str, str] | None = None) -> Measured:
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        start, peak = time.monotonic(), 0
        child = subprocess.Popen(list(map(str, words)), stdout=output, stderr=output, env={**os.environ, **(env or {})})
        while True:
            try:
                status = child.wait(timeout=1)
                break
            except subprocess.TimeoutExpired:
                peak = max(peak, _memory_of(child.pid))
        seconds = time.monotonic() - start
        output.seek(0)
        return Measured(status, seconds, peak, output.read())


def report_of(command: str, *words: Any, env: dict[str, str] | None = None) -> Measured:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "report.json"
        measured = measure(OOMLESS, command, "--json", file, *words, env=env)
        measured.report = json.loads(file.read_text()) if file.exists() else {}
        return measured
