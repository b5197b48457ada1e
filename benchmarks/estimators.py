"""oomless beside PyTorch's MemTracker on fake tensors, and `accelerate estimate-memory`.

python benchmarks/estimators.py [--imagen-python PYTHON] [NAME...]

MemTracker gets its best chance: it runs on the virtual GPU, since fake CUDA tensors cannot go through backward without
a device, and the script is wrapped in it from outside (TRACKED, which a user would have to add).
"""

from __future__ import annotations

import argparse
import json
import re
import sys
from pathlib import Path
from typing import Any

from cases import cases
from measuring import GIB, Measured, measure, report_of

ACCURACY = Path(__file__).parent / "accuracy"
HUB_NAMES = {
    "gpt2-124m": "openai-community/gpt2",
    "bert-large-trainer": "google-bert/bert-large-uncased",
    "res2net101-train-amp": "timm/res2net101_26w_4s.in1k",
    "vit-giant-offload": "timm/vit_giant_patch14_dinov2.lvd142m",
}

TRACKED = """
import os, runpy, sys, torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker
from torch.optim.optimizer import register_optimizer_step_post_hook
tracker, steps = MemTracker(), []
def peak():
    by_device = tracker.get_tracker_snapshot("peak")
    return max(sizes["Total"] for device, sizes in by_device.items() if device.type == "cuda")
def stepped(*_):
    steps.append(1)
    if len(steps) == 2 and "rows.py" not in sys.argv[0]:
        print("\\nROW", peak(), flush=True)
        os._exit(0)
register_optimizer_step_post_hook(stepped)
# It refuses a second call of a model unless its statistics by module are cleared.
torch.nn.modules.module.register_module_forward_pre_hook(
    lambda *_: tracker.reset_mod_stats() if tracker._mod_tracker.parents <= {"Global"} else None
)
torch.cuda.max_memory_allocated = torch.cuda.max_memory_reserved = peak
sys.argv = sys.argv[1:]
sys.path.insert(0, os.path.dirname(sys.argv[0]))
import accelerate, torch._dynamo, torchvision, transformers.modeling_utils
with FakeTensorMode(allow_non_fake_inputs=True), tracker:
    runpy.run_path(sys.argv[0], run_name="__main__")
"""


def on_virtual_gpu(options: list[Any], command: list[Any]) -> tuple[int | None, Measured]:
    run = report_of("check", *options, "--steps", 10**6, "--show-output", "--", *command)
    found = re.search(r"^ROW (\d+)", run.output, re.MULTILINE)
    return int(found[1]) if found else None, run


def cell(figure: int | None, run: Measured, truth: int | None) -> str:
    if figure is None:
        errors = re.findall(r"^[\w.]*?(\w+(?:Error|Exception))\b", run.output, re.MULTILINE)
        return f"no number ({errors[-1] if errors else 'failed'})"
    value = f"{figure / truth - 1:+.1%}" if truth else f"{figure / GIB:.1f} GiB"
    return f"{value}, {run.seconds:.0f} s, {run.host_bytes / GIB:.1f} GiB"


def accelerate_cell(name: str, truth: int) -> str:
    if name not in HUB_NAMES:
        return "no number (not one Hub model)"
    run = measure(
        sys.executable,
        "-m",
        "accelerate.commands.accelerate_cli",
        "estimate-memory",
        HUB_NAMES[name],
        "--dtypes",
        "float32",
    )
    sizes = re.findall(r"([\d.]+) ([MG])B", run.output.rpartition("float32")[2])
    return cell(round(float(sizes[-1][0]) * (GIB if sizes[-1][1] == "G" else 2**20)) if sizes else None, run, truth)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--imagen-python", default=sys.executable)
    parser.add_argument("names", nargs="*")
    args = parser.parse_args()
    print("| Workload | oomless | MemTracker | accelerate |\n| --- | --- | --- | --- |")
    for workload in json.loads((ACCURACY / "published.json").read_text()):
        name, row = workload["id"], workload["rows"][0]
        if workload["metric"].startswith("max_memory") and (name in args.names or not args.names):
            script, card = [ACCURACY / "rows.py", json.dumps([[name, row["setting"]]])], ["--gpu", row["gpu"]]
            ours, theirs = (
                on_virtual_gpu(card, [sys.executable, *wrapper, *script]) for wrapper in ([], ["-c", TRACKED])
            )
            cells = cell(*ours, row["bytes"]), cell(*theirs, row["bytes"]), accelerate_cell(name, row["bytes"])
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
    for name, (options, command) in cases(args.imagen_python).items():
        if name in args.names or not args.names:
            # On one card: MemTracker wraps one process. benchmarks/cases.py has oomless's side.
            script = command[next(at for at, word in enumerate(command) if isinstance(word, Path)) :]
            script += ["--devices", 1] if name == "sd_inpaint" else []
            theirs = on_virtual_gpu(options[:2], [command[0], "-c", TRACKED, *script])
            print(f"| {name} | see the cases | {cell(*theirs, None)} | no number (not one Hub model) |", flush=True)


if __name__ == "__main__":
    main()
