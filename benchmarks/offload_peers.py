"""Runs offloading libraries through the timeline, and sets `fit` beside each at the same need.

python benchmarks/offload_peers.py [WAY...]      with torchao and ramtorch installed
"""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path

from measuring import GIB, Measured, model_script, report_of, verdict_of
from results_page import Table

OPTIONS = ("--gpu", "rtx4070tisuper", "--steps", 3)
# Each way's name, and its step in seconds where pytorch/ao, torchao/optim/README.md, has one.
WAYS = {
    "plain": ("No offloading", 1.27),
    "torchao": ("torchao's `CPUOffloadOptimizer`", 1.52),
    "torchao-gradients": ("The same, with `offload_gradients`", 1.53),
    "fsdp2": ("FSDP2's `CPUOffloadPolicy`", None),
    "ramtorch": ("RamTorch's `Linear`", None),
}


def fit_within(need: int, plan: Path) -> Measured:
    """`fit` leaves a margin, so it gets that much more, unless its plan then needs more than the library does."""

    def fit(memory: int) -> Measured:
        words = (*OPTIONS, "--memory", memory, "--exact", "-o", plan)
        return verdict_of("fit", *words, "--", *model_script("offloaded_vit.py", "plain"))

    first = fit(need)
    second = fit(need + first.report["margin"])
    return second if second.worst() <= need else first


def compare(way: str, plan: Path) -> None:
    name, published = WAYS[way]
    columns = ("Need, GiB", "Published step, s", "Simulated step, s", "`fit` at that need: GiB", "Its step, s")
    table = Table("offload_peers", "Way", *columns)
    theirs = report_of("check", *OPTIONS, "--", *model_script("offloaded_vit.py", way))
    if not theirs.report:
        print(f"{name} gave no verdict:\n{theirs.output[-2000:]}", file=sys.stderr)
        return
    ours: tuple[object, ...] = ("", "")
    if way != "plain":
        fitted = fit_within(theirs.worst(), plan)
        ours = fitted.worst() / GIB, fitted.report["timeline"]["step_seconds"]
    table.add(name, theirs.worst() / GIB, published or "", theirs.report["timeline"]["step_seconds"], *ours)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for chosen in sys.argv[1:] or WAYS:
            compare(chosen, Path(folder) / "plan.json")
