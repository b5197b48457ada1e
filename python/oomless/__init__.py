"""Makes a PyTorch run fit its GPU. Importing this imports nothing else."""

from __future__ import annotations

import os


def apply(plan: str | os.PathLike[str] = "plan.json") -> None:
    """Applies a plan to this process, as `oomless run` does. The model may exist already."""
    from oomless import fixes

    fixes.apply(os.fspath(plan))
