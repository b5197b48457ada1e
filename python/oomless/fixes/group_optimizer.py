"""Steps the optimizer on `group_bytes` of parameters at a time, so that its temporaries are that small."""

from __future__ import annotations

from typing import Any

from oomless.fixes import Fix, _stepping


def install(fix: Fix) -> None:
    def step_in_groups(optimizer: Any, parameters: list[Any], step: _stepping.Step) -> None:
        for group in _stepping.in_groups(parameters, fix):
            step(group)

    _stepping.add_layer(fix, step_in_groups, _stepping.GROUP)
