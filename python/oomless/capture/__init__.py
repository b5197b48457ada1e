"""Records a run's numbers for `oomless verify`: losses, gradients, parameters and buffers."""

from __future__ import annotations

import importlib
import os
import random

from oomless import imports


def start() -> None:
    """Seeds every generator that the script might leave unseeded. Its own seeds come later, and hold."""
    seed = int(os.environ.get("RANK") or os.environ.get("LOCAL_RANK") or 0)
    random.seed(seed)
    imports.when_imported("numpy.random", lambda module: module.seed(seed))
    imports.when_imported("torch", lambda _: importlib.import_module("oomless.capture.hooks").install(seed))
