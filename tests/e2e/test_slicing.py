"""What the planner finds sliceable, and that slicing it changes no gradient."""

import json
import re

import pytest
from harness import GIB, PYTHON, ROOT, oomless, reporting, write_script

SCRIPTS = ROOT / "tests" / "e2e" / "programs"
DRAWN = 120


def fixes_in(path):
    return json.loads(path.read_text())["fixes"]


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    """A folder with a plan that slices each case of sliceable.py that may be, and the cuts by the case's name."""
    folder = tmp_path_factory.mktemp("sliceable")
    checked = reporting(
        folder, "check", "--steps", 1, "--trace", "run.trace", "--", PYTHON, SCRIPTS / "sliceable.py", DRAWN
    )
    assert checked.status == 0, checked
    listed = oomless("slices", "run.trace", "--memory", "1KiB", "-o", "plan.json", cwd=folder)
    assert listed.status == 0, listed
    assert "ModuleDict.radiance_field: dimension 1 of argument 1\n" in listed.stdout
    plan = json.loads((folder / "plan.json").read_text())
    plan["fixes"] = [fix for fix in plan["fixes"] if fix["id"] == "slice_call" and fix["options"]["type"] == "Case"]
    for number, fix in enumerate(plan["fixes"]):
        fix["options"] |= {"elements": 2**40, "offload": number % 2 == 1}
    (folder / "plan.json").write_text(json.dumps(plan))
    return folder, {fix["target"].partition(".")[2]: fix["options"]["inputs"] for fix in plan["fixes"]}


def test_independent_dimensions_are_found_and_no_others(found):
    assert {name: cuts for name, cuts in found[1].items() if not name.startswith("drawn")} == {
        "tokens": {"0": 1},
        "merged_and_split": {"0": 0},
        "einsum": {"0": 1},
        "convolution": {"0": 0},
        "frozen_batch_norm": {"0": 0},
        "class_token": {"0": 0},
        "pooled": {"0": 0},
        "filled": {"0": 0},
        "two_results": {"0": 0},
        "cross_attention": {"0": 1},
        "radiance_field": {"1": 1},
        "frames": {"0": 0, "1": 0},
    }


def test_no_slicing_that_was_found_changes_a_gradient(found):
    folder, cuts = found
    assert DRAWN / 4 < sum(name.startswith("drawn") for name in cuts) < DRAWN * 0.9
    outcome = reporting(folder, "verify", "--steps", 1, "--", PYTHON, SCRIPTS / "sliceable.py", DRAWN)
    assert outcome.status == 0, outcome
    assert outcome.report["max_relative_error"] < 1e-6
    assert all(entry["slices"] >= 2 for entry in outcome.report["slices"])


def test_the_attention_of_real_libraries_is_rescued(tmp_path):
    # One layer's scores take 4 GiB each.
    fitted = reporting(tmp_path, "fit", "--memory", "5GiB", "--steps", 1, "--", PYTHON, SCRIPTS / "attentions.py", 128)
    assert fitted.status == 0, fitted
    targets = [fix["target"] for fix in fixes_in(tmp_path / "plan.json") if fix["id"] == "attention_rows"]
    rescued = set(re.findall(r"\w+", " ".join(targets)))
    # Cross-attention's queries are an argument of their own, so slicing its call does as well.
    assert rescued >= {"diffusers", "diffusers_temporal", "bert", "gpt2", "llama", "vivit", "torch"}
    outcome = reporting(tmp_path, "verify", "--steps", 1, "--", PYTHON, SCRIPTS / "attentions.py", 6)
    assert outcome.status == 0, outcome
    assert all(entry["tested"] for entry in outcome.report["slices"]), outcome


POINTS = """
    import sys, torch
    from torch import nn

    class Field(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Parameter(torch.randn(3, 512)), nn.Parameter(torch.randn(512, 1))

        def forward(self, points):
            return (points @ self.first).sin() @ self.second SCALE

    field = Field().cuda()
    optimizer = torch.optim.Adam(field.parameters())
    for step in range(4):
        optimizer.zero_grad()
        field(torch.rand(int(sys.argv[1]) * (1 + step % 3), 3, device="cuda")).square().mean().backward()
        optimizer.step()
"""


def test_a_plan_holds_for_larger_shapes_than_it_has_seen(tmp_path):
    script = write_script(tmp_path, POINTS.replace("SCALE", ""))
    fitted = reporting(tmp_path, "fit", "--memory", "4GiB", "--", PYTHON, script, 2**20)
    assert fitted.status == 0, fitted
    assert "rounding" in fitted.stdout
    larger = reporting(tmp_path, "check", "--memory", "4GiB", "--plan", "plan.json", "--", PYTHON, script, 2**22)
    assert larger.status == 0, larger
    assert larger.device["required"] < 4 * GIB


@pytest.mark.parametrize(("scale", "flags"), [("/ len(points)", []), ("", ["--exact"])])
def test_no_slicing_where_the_length_enters_the_arithmetic_or_it_is_not_wanted(tmp_path, scale, flags):
    script = write_script(tmp_path, POINTS.replace("SCALE", scale))
    fitted = reporting(tmp_path, "fit", "--memory", "4GiB", *flags, "--", PYTHON, script, 2**20)
    assert fitted.status == 1, fitted
    assert not (tmp_path / "plan.json").exists()
