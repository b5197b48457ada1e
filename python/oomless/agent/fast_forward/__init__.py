"""Passes over the work that repeats, while the script's own loop really runs. docs/whole-run.md explains it.

The recorder decides when. This package stands in for module calls, optimizer steps and batches that it has seen.
"""

from __future__ import annotations

from oomless.agent import native
from oomless.agent.fast_forward import (
    backward,
    batches,
    branches,
    calls,
    distributed,
    draws,
    garbage,
    gradients,
    optimizers,
    sampled_steps,
    values,
)

read_true_value = values.read_true_value
repeat_draws = draws.repeat_draws
note_lines_not_run = branches.note_lines_not_run


def drop_stand_ins() -> None:
    """Recording is about to go on."""
    gradients.drop()
    garbage.catch_up()


def install() -> None:
    if native.looks_ahead():
        branches.install()
        batches.install()
    if native.may_pass_over():
        for part in (calls, backward, gradients, optimizers, sampled_steps, distributed, garbage):
            part.install()
