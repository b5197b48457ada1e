"""`oomless check` on one card: verdicts, figures and what the report says."""

import json
import os
import pty
import subprocess

import pytest
from harness import GIB, MIB, OOMLESS, PYTHON, ROOT, check, line_of, oomless, reporting, write_script

TRAINING = """
    import torch
    from torch import nn

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.wide = nn.Linear(1024, 4096, bias=False)
            self.narrow = nn.Linear(4096, 1024, bias=False)

        def forward(self, x):
            x = self.wide(x)  # widening
            return self.narrow(x.sin())  # sine

    model = Model().cuda()
    optimizer = torch.optim.Adam(model.parameters())
    scaler = torch.amp.GradScaler()
    timesteps = torch.arange(999, -1, -1, device="cuda")
    while True:
        index = (timesteps == torch.tensor(990)).nonzero().item()
        keep = torch.arange(160_000, device="cuda") % (index + 1) == 0
        x = torch.randn(160_000, 1024, device="cuda")[keep].repeat(8, 1)
        loss = model(x).mean()  # the model
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        print("rows", len(x), "scale", scaler.get_scale())
        print(loss.item())  # logging
"""
WIDE = 128_000 * 4096 * 4


@pytest.fixture(scope="module")
def fitting(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fitting")
    return check(folder, TRAINING, "--gpu", "RTX 3090", "--trace", folder / "run.trace"), folder


def test_a_run_that_fits(fitting):
    outcome, _ = fitting
    device = outcome.device
    assert outcome.status == 0 and outcome.report["fits"] and outcome.report["oom"] is None
    assert outcome.stdout.startswith("Fits on NVIDIA GeForce RTX 3090 (23.56 GiB).") and "\033" not in outcome.stdout
    assert device["peak_allocated"] < device["required"] < device["capacity"]
    assert sum(device["breakdown"].values()) == device["peak_allocated"]
    assert outcome.report["coverage"]["steps"] == 12
    assert outcome.report["coverage"]["seen"] == ["train"]


def test_the_loop_takes_its_real_path(fitting):
    outcome, _ = fitting
    assert "rows 128000 scale 65536.0" in outcome.stderr
    breakdown = outcome.device["breakdown"]
    assert (breakdown["weights"], breakdown["optimizer"]) == (32 * MIB, 64 * MIB)
    assert [guess["line"] for guess in outcome.report["guesses"]] == [line_of(TRAINING, "# logging")]


def test_backward_is_charged_to_the_forward_line(fitting):
    outcome, _ = fitting
    assert outcome.device["phase_peaks"]["backward"] == outcome.device["peak_allocated"]
    largest = outcome.device["by_line"][0]
    assert largest["line"] == line_of(TRAINING, "# sine") and largest["bytes"] >= 3 * WIDE


def test_the_trace_gives_the_same_report(fitting):
    outcome, folder = fitting
    assert reporting(folder, "explain", "run.trace").report["devices"] == outcome.report["devices"]


def test_required_is_where_it_stops_failing(fitting, tmp_path):
    required = fitting[0].device["required"]
    enough = check(tmp_path, TRAINING, "--gpu", "3090", "--memory", required, "--raise-oom")
    assert enough.status == 0 and enough.device["required"] == required
    assert "too close to call" in enough.stdout
    short = check(tmp_path, TRAINING, "--gpu", "3090", "--memory", int(0.97 * required), "--raise-oom")
    assert short.status == 1 and "OutOfMemoryError" in short.stderr and not short.report["fits"]


def test_it_runs_past_the_failure(fitting, tmp_path):
    outcome = check(tmp_path, TRAINING, "--gpu", "3090", "--memory", "4GiB")
    oom = outcome.report["oom"]
    assert outcome.status == 1
    assert (oom["requested"], oom["step"], oom["phase"]) == (WIDE, 1, "forward")
    assert (os.path.basename(oom["file"]), oom["line"]) == ("train.py", line_of(TRAINING, "# sine"))
    assert "128,000 x 4,096 float32, in Model (Model)" in outcome.stdout
    assert outcome.device["required"] == pytest.approx(fitting[0].device["required"], rel=0.01)


def test_gpt2_reserves_what_it_did_on_a_real_a100(tmp_path):
    outcome = reporting(tmp_path, "check", "--gpu", "a100-80", "--steps", 3, "--", PYTHON, ROOT / "examples/gpt2.py")
    # rasbt/LLMs-from-scratch, ch05/10_llm-training-speed
    assert outcome.device["peak_reserved"] / GIB == pytest.approx(26.2617, rel=0.005)
    assert outcome.report["coverage"]["seen"] == ["train", "validation"]


VARYING = """
    import random, torch
    weight = torch.zeros(1024, device="cuda", requires_grad=True)
    for step in range(1, 10_000):
        rows = 100_000 if step == 15 else random.randint(1000, 2000)  # no seed
        (torch.randn(rows, 1024, device="cuda") * weight).sum().backward()
"""


def test_shapes_that_vary_repeatably(tmp_path):
    first, second = (check(tmp_path, VARYING, "--memory", "1GiB") for _ in range(2))
    assert first.report["devices"] == second.report["devices"]
    assert first.report["oom"]["step"] == 15 and first.report["coverage"]["steps"] == 35
    assert "step 15 is the worst" in " ".join(first.stdout.split())


def test_steady_growth_does_not_fit(tmp_path):
    source = """
        import torch
        weight, kept = torch.zeros(8, device="cuda", requires_grad=True), []
        while True:
            kept.append(torch.empty(20 << 20, dtype=torch.uint8, device="cuda"))
            weight.sum().backward()
    """
    outcome = check(tmp_path, source, "--gpu", "t4", "--memory", "2101MiB")  # 99 MiB of context, 2 for small blocks
    assert outcome.status == 1
    assert outcome.device["growth"] == {"per_step": 20 * MIB, "full_at_step": 101}


def test_inference_and_a_caught_error(tmp_path):
    source = """
        import torch
        model, batch = torch.nn.Linear(1024, 1024).cuda().eval(), 1 << 22
        while True:
            try:
                with torch.no_grad():
                    model(torch.empty(batch, 1024, device="cuda"))
                break
            except torch.cuda.OutOfMemoryError:
                batch //= 2
        print("batch", batch)
    """
    outcome = check(tmp_path, source, "--gpu", "t4", "--raise-oom")
    assert outcome.status == 0 and f"batch {1 << 20}" in outcome.stderr
    assert outcome.report["coverage"]["steps"] == 0 and "train" in outcome.report["coverage"]["not_seen"]


def test_host_memory_counts_weights_that_were_never_written(tmp_path):
    source = """
        import resource, torch
        model = torch.nn.Sequential(*(torch.nn.Linear(8192, 8192) for _ in range(16)))  # 4 GiB
        model.half().cuda()
        pinned = torch.empty(1 << 28, dtype=torch.uint8, pin_memory=True)
        for batch in torch.utils.data.DataLoader([torch.ones(1 << 22)] * 2, num_workers=1):
            batch.cuda()
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 2 << 20
    """
    outcome = check(tmp_path, source, "--host-memory", "3GiB")
    host = outcome.report["host"]
    assert outcome.status == 1 and outcome.report["oom"] is None and "host memory" in outcome.stdout
    assert 4 * GIB < host["peak"] < 6 * GIB and host["pinned"] == 256 * MIB and host["loader_workers"] > 32 * MIB


def test_workers_may_be_forked_in_the_middle_of_a_call(tmp_path):
    source = """
        import importlib, os, torch

        class Bank(torch.nn.Module):
            def forward(self, x):
                if not os.fork():
                    torch.nn.ReLU()(torch.ones(4))
                    importlib.import_module("torch._inductor.runtime.triton_heuristics")  # as compilers' workers do
                    os._exit(0)
                assert os.wait()[1] == 0
                return x + torch.ones(1 << 28, device="cuda")

        torch.nn.Sequential(Bank())(torch.ones(1, device="cuda"))
    """
    outcome = check(tmp_path, source)
    assert outcome.status == 0 and outcome.device["peak_allocated"] == 2 * GIB + 512


def test_a_script_may_end_while_autograds_thread_waits_for_the_gil(tmp_path):
    source = """
        import os, sys, torch

        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        sys.setswitchinterval(10)
        tokens = torch.randn(64, 2048, 16, device="cuda", requires_grad=True)
        (tokens @ tokens.transpose(1, 2)).softmax(-1).sum().backward()
    """
    outcome = check(tmp_path, source)
    assert outcome.status == 0, outcome


def test_a_killed_script_leaves_a_readable_trace(tmp_path):
    source = "import os, torch\nx = torch.empty(1 << 28, device='cuda')\nos.kill(os.getpid(), 9)"
    outcome = check(tmp_path, source, "--trace", "killed.trace")
    assert outcome.status == 3 and "fits" not in outcome.stdout.lower()
    explained = reporting(tmp_path, "explain", "killed.trace")
    assert explained.device["peak_allocated"] == GIB and explained.stdout.startswith("No verdict")


def test_a_terminal_gets_colour_and_progress(tmp_path):
    script = write_script(tmp_path, "import torch\ntorch.ones(1, device='cuda')")
    ours, theirs = pty.openpty()
    environment = {key: value for key, value in os.environ.items() if key != "NO_COLOR"} | {"TERM": "xterm"}
    with subprocess.Popen([OOMLESS, "check", "--", PYTHON, script], stdout=theirs, stderr=theirs, env=environment):
        os.close(theirs)
        shown = b""
        while b"Seen" not in shown:
            shown += os.read(ours, 4096)
    os.close(ours)
    assert b"Checking: setup" in shown and b"\033[1;32mFits on" in shown


def test_gpus_lists_the_cards():
    assert "rtx8000" in oomless("gpus").stdout
    cards = {card["id"]: card for card in json.loads(oomless("gpus", "--json", "-").stdout)["gpus"]}
    assert len(cards) == 63 and round(cards["t4"]["capacity"] / GIB, 2) == 14.56
