"""Plans written by hand, and runs under them with real numbers."""

import json
from pathlib import Path

from harness import PYTHON, ROOT, oomless

SCRIPTS = Path(__file__).parent / "programs"
CONTRACT = json.loads((ROOT / "python/oomless/fixes/contract.json").read_text())["fixes"]


def fix(fix_id, target="*", **options):
    return {"id": fix_id, "class": "exact", "target": target, "options": options}


def scaled_down(one):
    """With the options at which the fix acts on a run of any size."""
    options = CONTRACT[one["id"]].get("options", {})
    small = {name: option["scaled_down"] for name, option in options.items() if "scaled_down" in option}
    return {**one, "options": {**small, **one["options"]}}


def write_plan(folder, fixes, name="plan.json"):
    path = Path(folder) / name
    path.write_text(json.dumps({"format": 1, "fixes": fixes}))
    return path


def computed(folder, words, fixes=None, flags=(), env=None, python=PYTHON):
    """What each process of `python WORDS` prints after RESULTS, with real arithmetic on the virtual GPU."""
    plan = () if fixes is None else ("--plan", write_plan(folder, list(map(scaled_down, fixes))))
    outcome = oomless(
        *("check", "--gpu", "a100-40", "--compute-all", "--show-output", "--steps", 100_000, *flags, *plan),
        *("--", python, *words),
        cwd=folder,
        env=env,
    )
    lines = [line.partition("RESULTS ")[2] for line in outcome.stderr.splitlines() if "RESULTS " in line]
    assert lines and outcome.status in (0, 1) and "Exception ignored" not in outcome.stderr, outcome
    return [json.loads(line) for line in lines]
