"""Observes a PyTorch process on the virtual GPU. The recording itself is native; this attaches it to torch."""

from __future__ import annotations

from typing import Any

from oomless.agent import checkpoints, ranks
from oomless.imports import when_imported


def start() -> None:
    ranks.leave_if_stood_for()
    # A script that sets no seed would otherwise give another peak each time.
    when_imported("random", lambda random: random.seed(0))
    when_imported("numpy.random", lambda random: random.seed(0))
    when_imported("torch", _attach)
    checkpoints.start()


def _attach(torch: Any) -> None:
    from oomless.agent import requirements

    requirements.check_torch(torch)

    from oomless.agent import attachment

    attachment.attach()
