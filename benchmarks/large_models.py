"""Fits models that are larger than an RTX 4060 onto one, and sets each simulated step beside its lower bound.

python benchmarks/large_models.py [--imagen-python PYTHON] [--plans FOLDER] [NAME...]
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from cases import cases, large_models
from measuring import GIB, plan_bench, verdict_of
from results_page import Table, save_workload

CARD = "rtx4060"


@dataclass
class Recipe:
    about: str
    host_gib: int
    batches_a_step: int = 1
    checkpoints: bool = True  # if not, the bound recomputes everything
    averages: bool = False
    has_disk: bool = False


FLUX, SDXL = "FLUX.1-dev in bfloat16 at 1024 px", "All of SDXL's UNet at 1024 px"
RECIPES = {
    "flux_lora": Recipe(f"A LoRA on {FLUX}, with its encoders, checkpointing and clipping, on an RTX 4060", 40),
    "flux_nf4": Recipe("The same on a 4-bit base", 60),
    "flux_full": Recipe("The same, training all 12 B weights with AdamW", 112),
    "sdxl_full": Recipe(f"{SDXL}: float32, autocast, AdamW, 4 batches a step, clipping; on an RTX 4060", 48, 4, False),
    "sdxl_full_ema": Recipe("The same with diffusers' `EMAModel`", 60, 4, False, True),
    "sdxl_full_disk": Recipe("sdxl_full with `--disk` and 28 GiB of host memory", 28, 4, False, has_disk=True),
}


def lower_bound(recipe: Recipe, trace: Path) -> float:
    """Each pass takes as long as its arithmetic or its transfers, and the step hides in the next forward pass."""
    run = plan_bench("price", trace, CARD)
    trained, count = run["trained_bytes"], recipe.batches_a_step
    forward = (run["step_seconds"] - run["backward_seconds"] - run["optimizer_seconds"]) / count
    backward = run["backward_seconds"] / count + (0 if recipe.checkpoints else run["forward_with_gradients"] / count)
    step_bytes = (4 if recipe.averages else 3) * trained  # gradients, two moments and the average

    def at_least(computing: float, uploaded: int) -> float:  # downloads are never the larger
        return max(computing, uploaded / run["link_bytes_per_second"])

    first = at_least(forward, run["weight_bytes"] + step_bytes) + at_least(backward, run["backward_weight_bytes"])
    later = at_least(forward, run["weight_bytes"]) + at_least(backward, run["backward_weight_bytes"] + trained)
    return first + (count - 1) * later


def fit(name: str, options: list[object], command: list[object], folder: Path) -> None:
    recipe, plan, trace = RECIPES.get(name), folder / f"{name}.json", folder / f"{name}.trace"
    words = [*options, *(["--host-memory", recipe.host_gib * GIB] if recipe else []), "--", *command]
    check = verdict_of("check", *words)
    if recipe:
        verdict_of("check", "--quick", "--trace", trace, *words)  # for the bound, which is of a step without samples
        save_workload(name, check.worst(), recipe.about)
    disk = ["--disk", Path.home()] if recipe and recipe.has_disk else []
    fitted = verdict_of("fit", "-o", plan, *disk, *words)
    print(fitted.output, file=sys.stderr, flush=True)
    found = fitted.report["plan"]
    judged = verdict_of("check", "--plan", plan, *words) if found else fitted
    step, races = judged.report["timeline"]["step_seconds"], judged.report["timeline"]["races"]
    columns = ("With the plan, GiB", "Host, GiB", "Step, s", "Step / unplanned", "Step / bound", "Entries")
    busy, delay = (judged.report["timeline"][key] for key in ("scheduler_seconds", "scheduler_delay_seconds"))
    Table("large_models", "Workload", *columns, "Scheduler: busy, delay", "`fit` time / `check` time").add(
        name,
        f"{judged.worst() / GIB:.2f}{'' if judged.report['fits'] else ', DOES NOT FIT'}{', RACES' if races else ''}",
        *(f"{judged.report['host']['peak'] / GIB:.1f}", f"{step:.1f}", step / check.report["timeline"]["step_seconds"]),
        f"{step / lower_bound(recipe, trace):.3f}" if recipe else "",
        len((found or fitted.report["smallest"])["fixes"]),
        *(f"{busy / step:.1%}, {delay / step:.1%}", f"{fitted.seconds / check.seconds:.1f}"),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--imagen-python", default=sys.executable)
    parser.add_argument("--plans", type=Path, help="keep the plans and traces here")
    parser.add_argument("names", nargs="*")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        large = large_models()
        runs = {**large, "sdxl_full_disk": large["sdxl_full"], **cases(args.imagen_python)}
        for name, (options, command) in runs.items():
            if name in args.names or not args.names:
                fit(name, ["--gpu", CARD, *options[2:]], command, args.plans or Path(folder))


if __name__ == "__main__":
    main()
