"""`oomless run` with no plan, on a stand-in card."""

import json
import signal
import subprocess
from pathlib import Path

import pytest
from harness import GIB, OOMLESS, PYTHON, line_of, oomless, reporting, write_script
from stand_in import machine_with_card

TRAIN = """
    import os, sys
    is_real = "OOMLESS_TRACE" not in os.environ
    if is_real and os.path.exists("wait"):
        print("plan", os.environ.get("OOMLESS_PLAN"), flush=True)
        sys.exit(int(input()))

    import torch
    model = torch.nn.Sequential(*(
        torch.nn.Sequential(torch.nn.Linear(1024, 1024), torch.nn.GELU(), torch.nn.Linear(1024, 1024))
        for _ in range(8)
    )).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    if os.path.exists("out/last.pt"):
        saved = torch.load("out/last.pt")
    os.makedirs("out", exist_ok=True)
    unforeseen = torch.empty(is_real * 120 << 20, dtype=torch.uint8, device="cuda")
    for step in range(3):
        model(torch.randn(7400, 1024, device="cuda")).sum().backward()  # the step
        optimizer.step()
        optimizer.zero_grad()
    open("train.log", "a").write("trained")
"""


@pytest.fixture(scope="module")
def story(tmp_path_factory):
    """A run that is found to fit and does not, and the same command again."""
    folder = tmp_path_factory.mktemp("run")
    words = ("run", "--", PYTHON, write_script(folder, TRAIN))
    machine = machine_with_card(folder, GIB)
    return folder, machine, [oomless(*words, cwd=folder, env=machine) for _ in range(2)]


def said(outcome):
    return " ".join(outcome.stderr.split())


def test_a_run_that_fits_starts_unchanged_on_any_card(story):
    first = story[2][0]
    assert "Fits on NVIDIA Unlisted 9000 (1.00 GiB free)" in said(first) and "starts unchanged" in said(first), first


def test_a_miss_is_explained_and_nothing_restarts(story):
    first = story[2][0]
    own, _, explanation = first.stderr.partition("oomless: The run ran out of memory")
    assert first.status == 1 and own.count("Traceback") == 1, first
    assert f"train.py:{line_of(TRAIN, 'the step')}" in explanation and "Nothing was restarted" in explanation


def test_the_next_start_leaves_room_and_trains(story):
    folder, _, (_, second) = story
    assert second.status == 0 and "An earlier run did not fit" in said(second) and "with a plan" in said(second), second
    assert (folder / "train.log").read_text() == "trained"


@pytest.mark.parametrize("ending", [7, -signal.SIGTERM])
def test_a_cached_start_has_the_input_signals_and_status_of_its_command(story, monkeypatch, ending):
    folder, machine, _ = story
    (folder / "wait").touch()
    (folder / "train.py").touch()
    for name, value in machine.items():
        monkeypatch.setenv(name, value)
    words, pipes = [OOMLESS, "run", "--", PYTHON, folder / "train.py"], dict.fromkeys(("stdin", "stdout", "stderr"), -1)
    with subprocess.Popen(words, cwd=folder, text=True, **pipes) as process:
        assert json.loads(Path(process.stdout.readline().split()[1]).read_text())["fixes"]
        if ending < 0:
            process.send_signal(-ending)
            process.wait(timeout=60)
        _, errors = process.communicate(f"{ending}\n", timeout=60)
    assert process.returncode == ending and "the cached plan" in errors and "Planning" not in errors, errors


def test_a_start_that_will_resume_is_planned_anew(story):
    folder, machine, _ = story
    saving = "import torch; torch.save([torch.empty(75 << 20, device='cuda')], 'out/last.pt')"
    subprocess.run([PYTHON, "-c", saving], cwd=folder, env=machine, check=True)
    outcome = reporting(folder, "run", "--dry-run", "--", PYTHON, folder / "train.py", env=machine)
    assert outcome.status == 0 and "out/last.pt has changed" in said(outcome), outcome
    assert outcome.report["fits"] and outcome.report["unplanned_required"] > GIB and not outcome.report["cached"]
    assert (folder / "train.log").read_text() == "trained" and not (folder / "plan.json").exists()


@pytest.mark.parametrize(
    ("words", "variables", "message"),
    [
        ((), {"CUDA_VISIBLE_DEVICES": ""}, "CUDA_VISIBLE_DEVICES hides every card"),
        ((), {"OOMLESS_CARDS": ""}, "finds no card"),
        (("--json", "-"), {}, "need --dry-run"),
    ],
)
def test_what_cannot_be_planned_is_not_started(tmp_path, words, variables, message):
    outcome = oomless(
        "run", *words, "--", "touch", "x", cwd=tmp_path, env={**machine_with_card(tmp_path, GIB), **variables}
    )
    assert (outcome.status, message in outcome.stderr, (tmp_path / "x").exists()) == (2, True, False), outcome


COSTLY = """
    import os, sys, torch
    from torch import nn
    if os.path.exists("tight") and "OOMLESS_PLAN" in os.environ:  # every plan fits, and none with a margin
        torch.empty(torch.cuda.mem_get_info()[0] - (6 << 20), dtype=torch.uint8, device="cuda")
        torch.cuda.empty_cache()
    class Model(nn.Sequential):
        def forward(self, x):
            for _ in range(2000):  # as many operators as a large model has
                x.detach()[0].sum()
            return super().forward(x)
    model = Model(*(nn.Sequential(nn.Linear(1024, 1024), nn.GELU(), nn.Linear(1024, 1024)) for _ in range(8))).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(1, 51):
        model(torch.randn(int(sys.argv[1]) if step == 40 else 12000, 1024, device="cuda")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    print("ENDED", "with" if "OOMLESS_PLAN" in os.environ else "without", open("late.txt").read())
"""


SAVES = """
    torch.save(model.state_dict(), "weights.pt")
"""


def dry_run_of_costly(folder, late_rows):
    words = ("--dry-run", "--gpu", "rtx4060", "--memory", "1200MiB", "--exact", "--show-output")
    command = (PYTHON, write_script(folder, COSTLY), late_rows)
    return reporting(folder, "run", *words, "--", *command, env={"XDG_CACHE_HOME": str(folder / "cache")})


def test_only_the_run_that_fits_is_followed_to_the_end(tmp_path):
    (tmp_path / "late.txt").write_text("one")
    outcome = dry_run_of_costly(tmp_path, 12000)
    assert outcome.status == 0 and outcome.report["coverage"]["complete"], outcome
    assert "ENDED with one" in outcome.stderr and "ENDED without" not in outcome.stderr
    assert "down from at least" in said(outcome) and outcome.report["unplanned_is_lower_bound"]
    (tmp_path / "late.txt").write_text("another")
    assert "late.txt has changed" in said(dry_run_of_costly(tmp_path, 12000))


def test_a_later_step_that_needs_more_is_planned_for(tmp_path):
    (tmp_path / "late.txt").touch()
    outcome = dry_run_of_costly(tmp_path, 24000)
    assert outcome.status == 0 and outcome.report["coverage"]["complete"], outcome
    assert "The first steps were not enough" in said(outcome) and "at least" not in said(outcome)
    assert outcome.report["unplanned_required"] > 2 * GIB and "unplanned_is_lower_bound" not in outcome.report


def test_fit_follows_only_the_plan_that_it_keeps(tmp_path):
    for name in ("late.txt", "tight"):
        (tmp_path / name).touch()
    words = ("--gpu", "rtx4060", "--memory", "1200MiB", "--exact", "--show-output")
    outcome = reporting(
        tmp_path, "fit", *words, "--", PYTHON, write_script(tmp_path, COSTLY + SAVES), 12000, whole=True
    )
    assert outcome.status == 0 and outcome.report["coverage"]["complete"] and outcome.report["trials"] > 1, outcome
    assert outcome.stderr.count("ENDED with ") == outcome.stderr.count("ENDED without") == 1


def test_of_several_plans_that_fit_only_the_one_that_is_kept_is_followed(tmp_path):
    for name in ("late.txt", "tight"):
        (tmp_path / name).touch()
    outcome = dry_run_of_costly(tmp_path, 12000)
    assert outcome.status == 0 and outcome.report["coverage"]["complete"] and outcome.report["trials"] > 1, outcome
    assert outcome.stderr.count("ENDED") == 1
