"""Fits each workload to its targets, and judges each plan by a separate check. python targets.py [NAME...]"""

import os
import sys
import tempfile
from pathlib import Path

from tools import GIB, HERE, SHARED, oomless, row, script, worst

WORKLOADS = SHARED / "workloads"
IMAGEN_PYTHON = os.environ.get("IMAGEN_PYTHON", sys.executable)  # imagen-pytorch 1.18 needs an older PyTorch
LAUNCH = ["--", sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", 8]
# name: options, command, capacities beside the card's own (None: a third of the need instead)
TARGETS = {
    "upscaler": (["--gpu", "rtx8000"], ["--", IMAGEN_PYTHON, WORKLOADS / "imagen_upscaler.py", "stock"], ["24GiB"]),
    "inpaint": (["--gpu", "rtx3090", "--gpus", 7], script(WORKLOADS / "sd_inpaint.py"), ["16GiB"]),
    "resume": (["--gpu", "rtx3090", "--resume"], script(WORKLOADS / "resume.py"), ["12GiB"]),
    "sdxl": (["--gpu", "a100-40", "--gpus", 8], [*LAUNCH, WORKLOADS / "sdxl_edit.py"], ["32GiB"]),
    **{
        name: (["--gpu", "a100-80"], script(HERE / "models.py", name), None)
        for name in ("dit", "convnext", "controlnet", "gpt")
    },
}


def measure(name, plan):
    options, command, capacities = TARGETS[name]
    check = oomless("check", *options, *command)
    sizes = [["--memory", worst(check) // 3]] if capacities is None else [[], *(["--memory", c] for c in capacities)]
    for size in sizes:
        fit = oomless("fit", "--exact", "-o", plan, *options, *size, *command)
        judged = oomless("check", "--plan", plan, *options, *size, *command) if fit["plan"] else fit
        found = fit["plan"] or fit["smallest"]
        row(
            *(name, worst(check) / GIB, worst(fit, "capacity") / GIB, worst(judged) / GIB, judged["fits"]),
            *(found["predicted_slowdown"], found["host_bytes"] / GIB, fit["search_seconds"]),
            fit["processor_seconds"] / check["processor_seconds"],
            ", ".join(sorted({fix["id"] for fix in found["fixes"]})),
        )


row("workload", "needs", "card", "with plan", "fits", "slowdown", "host", "search s", "fit / check", "fixes")
with tempfile.TemporaryDirectory() as folder:
    for chosen in sys.argv[1:] or TARGETS:
        measure(chosen, Path(folder) / "plan.json")
