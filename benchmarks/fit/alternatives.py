"""Sets `fit --exact` beside checkpointing every block and torch.compile's activation_memory_budget.

python alternatives.py [NAME...]. Operations are counted in each run's own trace. Plans get no host memory where the
peak is given, so that they too can only recompute.
"""

import sys
import tempfile
from pathlib import Path

from tools import GIB, HERE, oomless, plan_bench, row, script, worst

CARD = "a100-80"


def compare(name, trace, plan):
    def measure(*arguments, flags=()):
        report = oomless(
            "check", "--gpu", CARD, "--trace", trace, *flags, *script(HERE / "models.py", name, *arguments)
        )
        return report, plan_bench("price", trace, CARD)["step_flops"]

    def show(label, report, flops):
        row(name, label, worst(report) / GIB, worst(report, "peak_allocated") / GIB, 100 * (flops / plain_flops - 1))

    def fit(label, capacity, *flags):
        words = ["--exact", "--gpu", CARD, "-o", plan, *flags, *script(HERE / "models.py", name)]
        report = oomless("fit", "--memory", capacity, *words)
        if report["plan"]:
            show(label, *measure(flags=("--plan", plan)))
        else:
            row(
                name,
                f"{label} (smallest)",
                worst(report) / GIB,
                worst(report, "peak_allocated") / GIB,
                100 * report["smallest"]["recomputed_flops_ratio"],
            )

    plain, plain_flops = measure()
    show("as written", plain, plain_flops)
    no_host = ("--host-memory", plain["host"]["peak"] + GIB // 4)
    every, every_flops = measure("--checkpoint")
    show("checkpoint every block", every, every_flops)
    fit("fit, at that size", worst(every), *no_host)
    fit("fit, at half that saving", (worst(plain) + worst(every)) // 2, *no_host)
    for budget in (0.5, 0.1):
        compiled, compiled_flops = measure("--budget", budget)
        show(f"compile, budget {budget}", compiled, compiled_flops)
        fit("fit, at that size", worst(compiled), *no_host)
    fit("fit, with the host", GIB)


row("model", "method", "required GiB", "allocated GiB", "more operations, %")
with tempfile.TemporaryDirectory() as folder:
    for chosen in sys.argv[1:] or ("plain-gpt", "convnext"):
        compare(chosen, Path(folder) / "run.trace", Path(folder) / "plan.json")
