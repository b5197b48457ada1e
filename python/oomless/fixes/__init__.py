"""Applies a plan. The fix with the id `x` is the module `x` of this package, which has `install(fix)`."""

from __future__ import annotations

import importlib
import importlib.util
import json
import os
import re
import sys
from typing import Any

from oomless import imports

# Set by `verify`: every fix must act at any size, so that small runs test it.
EXERCISE = bool(os.environ.get("OOMLESS_PLAN_EXERCISE"))

_FORMAT = 1
_BEFORE_TORCH = {"allocator_settings"}
_BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{}]+))\}")  # as in a shell: {0..11} or {norm,act,conv}
_applied: list[Fix] | None = None


class PlanError(RuntimeError):
    """The plan cannot be read, or does not suit this run."""


class Fix:
    def __init__(self, entry: dict[str, Any]) -> None:
        self.id: str = entry["id"]
        self.target: str = entry.get("target", "*")
        self.options: dict[str, Any] = entry.get("options", {})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fix) and vars(self) == vars(other)

    def names(self) -> list[str]:
        """The modules that the target stands for."""
        return _expand(self.target)

    def error(self, reason: str, name: str | None = None) -> PlanError:
        """`fit` reads this sentence, and plans again without the fix."""
        return PlanError(f"oomless cannot apply `{self.id}` to `{name or self.target}`: {reason}")


def _expand(target: str) -> list[str]:
    found = _BRACES.search(target)
    if found is None:
        return [target]
    parts = found[3].split(",") if found[3] else range(int(found[1]), int(found[2]) + 1)
    ends = _expand(target[found.end() :])
    return [f"{target[: found.start()]}{part}{end}" for part in parts for end in ends]


def _read(path: str) -> list[Fix]:
    try:
        with open(path, encoding="utf-8") as file:
            plan = json.load(file)
        if plan["format"] != _FORMAT:
            raise ValueError(f"its format is {plan['format']!r}, and this oomless reads {_FORMAT}")
        fixes = [Fix(entry) for entry in plan["fixes"]]
        for fix in fixes:
            if not re.fullmatch("[a-z][a-z_]*", fix.id) or importlib.util.find_spec(f"{__name__}.{fix.id}") is None:
                raise ValueError(f"this oomless has no fix called {fix.id!r}")
    except KeyError as error:
        raise PlanError(f"Cannot use {path} as a plan: {error} is missing.") from None
    except (OSError, TypeError, ValueError) as error:
        raise PlanError(f"Cannot use {path} as a plan: {error}.") from None
    return fixes


def _install(fixes: list[Fix]) -> None:
    for fix in fixes:
        importlib.import_module(f"{__name__}.{fix.id}").install(fix)


def apply(path: str) -> None:
    global _applied
    fixes = _read(path)
    if _applied is not None:
        if fixes != _applied:
            raise PlanError(f"Cannot apply {path}: this process already has another plan. Restart it first.")
        return
    _applied = fixes
    _install([fix for fix in fixes if fix.id in _BEFORE_TORCH])
    later = [fix for fix in fixes if fix.id not in _BEFORE_TORCH]
    if later:
        imports.when_imported("torch", lambda _: _install(later))


def start() -> None:
    try:
        apply(os.environ["OOMLESS_PLAN"])
    except PlanError as error:
        # Python would print an exception from start-up and then run the script without its plan.
        print(f"oomless: {error}", file=sys.stderr, flush=True)
        os._exit(2)
