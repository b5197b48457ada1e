"""Runs oomless for the benchmarks of this folder. $OOMLESS names it; oomless_plan_bench lies beside it."""

import json
import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
SHARED = Path(os.environ.get("OOMLESS_SHARED", HERE.parents[2] / "shared"))
OOMLESS = os.environ.get("OOMLESS") or shutil.which("oomless") or "oomless"
GIB = 2**30


def _processor_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _json_from(words):
    start = _processor_seconds()
    done = subprocess.run([*map(str, words)], stdout=subprocess.PIPE, text=True)
    if done.returncode not in (0, 1):
        sys.exit(f"{words} ended with status {done.returncode}")
    return {**json.loads(done.stdout), "processor_seconds": _processor_seconds() - start}


def oomless(name, *words):
    return _json_from([OOMLESS, name, "--json", "-", *words])


def plan_bench(*words):
    return _json_from([Path(OOMLESS).with_name("oomless_plan_bench"), *words])


def script(path, *arguments):
    return ["--", sys.executable, path, *arguments]


def worst(report, key="required"):
    return max(device[key] for device in report["devices"])


def row(*cells):
    print("|", " | ".join(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)
