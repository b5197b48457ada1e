"""`oomless verify`, on patches made by hand and on plans."""

import json
import shlex
import subprocess

import pytest
from harness import OOMLESS, PYTHON, oomless, reporting, write_script

TRAIN = """
    import os, sys, time, torch
    from torch import nn
    from torch.utils.checkpoint import checkpoint

    mode = sys.argv[1]
    if mode == "clock":
        torch.manual_seed(time.time_ns())
    open(f"checkpoint{os.environ.get('RANK', '')}.pt", "x").close()  # fails if an earlier run's file is visible

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.1))
            self.head = nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 1))

        def forward(self, x):
            return self.head(checkpoint(self.body, x, use_reentrant=True) if mode == "reentrant" else self.body(x))

    net = Net().cuda()
    if "RANK" in os.environ:
        torch.distributed.init_process_group("nccl")
        torch.cuda.set_device(int(os.environ["RANK"]))
        net = nn.parallel.DistributedDataParallel(net.cuda())
    optimizer = torch.optim.Adam(net.parameters(), lr=0.01)

    def closure():
        optimizer.zero_grad()
        loss = net(torch.randn(2**32 if mode == "huge" else 12, 8, device="cuda")).square().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(net.parameters(), 0.1)
        return loss

    while True:
        optimizer.step(closure)
"""

SLICED_HEAD = {
    "id": "slice_call",
    "class": "rounding",
    "target": "Net.head",
    "options": {"ranks": {"0": 2}, "inputs": {"0": 0}, "outputs": {"0": 0}, "elements": 2**30},
}
RECOMPUTED_BODY = {"id": "recompute", "class": "exact", "target": "Net.body"}


@pytest.fixture
def folder(tmp_path):
    write_script(tmp_path, TRAIN)
    return tmp_path


def with_plan(folder, fixes, *flags, mode="plain", launcher=(PYTHON,)):
    (folder / "plan.json").write_text(json.dumps({"format": 1, "fixes": fixes}))
    return reporting(folder, "verify", "--steps", 3, *flags, "--", *launcher, "train.py", mode)


def differences(outcome):
    return {difference["name"]: difference["what"] for difference in outcome.report["differences"]}


def test_an_exact_plan_is_equal_bit_for_bit(folder):
    outcome = with_plan(folder, [RECOMPUTED_BODY], "--html", "verify.html")
    assert outcome.status == 0, outcome
    report = outcome.report
    assert (report["equal"], report["bitwise"], report["max_relative_error"]) == (True, True, 0)
    assert (len(report["steps"]), report["gradients"], report["buffers"]) == (3, 8, 3)
    assert report["fixes"][0]["tested"] and not report["scaled_down"]
    assert "Equal, bit for bit" in (folder / "verify.html").read_text()
    assert not (folder / "checkpoint.pt").exists()


def test_rounding_is_measured_from_the_same_state_on_every_rank(folder):
    # The bias before BatchNorm has a gradient of pure noise, which Adam turns into whole steps.
    launcher = PYTHON, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2
    outcome = with_plan(folder, [SLICED_HEAD], "--gpus", 2, launcher=launcher)
    assert outcome.status == 0, outcome
    assert not outcome.report["bitwise"]
    assert 0 < outcome.report["max_relative_error"] < 1e-6
    assert outcome.report["ranks"] == 2
    assert "slice_call of Net.head: 3 slices" in outcome.stdout
    assert outcome.report["fixes"][0]["scaled_down"]


def test_reentrant_checkpointing_drops_gradients_while_the_loss_is_equal(folder):
    patched = shlex.join([PYTHON, "train.py", "reentrant"])
    outcome = reporting(folder, "verify", "--steps", 2, "--against", patched, "--", PYTHON, "train.py", "plain")
    assert outcome.status == 1, outcome
    assert outcome.report["steps"][0]["loss"] == outcome.report["steps"][0]["other_loss"]
    missing = {name for name, what in differences(outcome).items() if what.startswith("gradient is missing")}
    assert missing == {f"Net.body.{layer}.{name}" for layer in (0, 1) for name in ("weight", "bias")}
    assert "the first loss is the same" in " ".join(outcome.stdout.split())


HIDDEN = """
    import sys, torch
    wrong = "wrong" in sys.argv
    net = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 8)).cuda()
    torch.nn.init.zeros_(net[2].weight)
    optimizer = torch.optim.SGD(net.parameters(), lr=1e-7, momentum=0.9)
    average = [weight.detach().clone() for weight in net.parameters()]
    if wrong:
        net[0].bias.register_hook(torch.neg)
    for step in range(6):
        optimizer.zero_grad()
        net(torch.randn(4, 8, device="cuda")).sum().backward()
        optimizer.step()
        average[2].lerp_(net[2].weight.detach(), 0 if wrong else 0.5)
    if wrong:
        optimizer.state[net[2].bias]["momentum_buffer"].zero_()
        torch.rand(1, device="cuda")
    torch.save({"bias": net[2].bias.detach() * (2 if wrong else 1)}, "last.pt")
"""


def test_gradients_that_are_too_large_throughout_show_behind_clipping_in_two_halves(tmp_path):
    source = """
        import sys, torch
        net = torch.nn.Linear(8, 8).cuda()
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        for weight in net.parameters() if "wrong" in sys.argv else ():
            weight.register_hook(lambda gradient: 2 * gradient)
        for step in range(3):
            optimizer.zero_grad()
            net(torch.randn(64, 8, device="cuda")).sum().backward()
            norm = torch.nn.utils.get_total_norm([weight.grad for weight in net.parameters()])
            torch.nn.utils.clip_grads_with_norm_(net.parameters(), 0.1, norm)
            optimizer.step()
    """
    write_script(tmp_path, source)
    outcome = reporting(tmp_path, "verify", "--against", f"{PYTHON} train.py wrong", "--", PYTHON, "train.py")
    assert outcome.status == 1, outcome


def test_faults_that_no_loss_or_update_shows(tmp_path):
    write_script(tmp_path, HIDDEN)
    outcome = reporting(tmp_path, "verify", "--against", f"{PYTHON} train.py wrong", "--", PYTHON, "train.py")
    assert outcome.status == 1 and outcome.report["complete"], outcome
    assert outcome.report["max_relative_error"] < outcome.report["tolerance"]
    found = differences(outcome)
    assert found["Sequential.0.bias"] == "gradient differs by 2 of its own norm"
    assert {"average[2]", "Sequential.2.bias [momentum_buffer]", "the generator of cuda:0", "last.pt ['bias']"} < {
        *found
    }


LARGE = """
    import sys, torch
    torch.manual_seed(0)
    net = torch.nn.Linear(1500, 1001, bias=False).cuda()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.2 if "faster" in sys.argv else 0.1)
    while True:
        optimizer.zero_grad()
        net(torch.randn(4, 1500, device="cuda")).square().mean().backward()
        if "element" in sys.argv:
            net.weight.grad[500, 7] += net.weight.grad.norm() / 1000
        if "rounded" in sys.argv:
            net.weight.grad.div_(3).mul_(3)
        optimizer.step()
"""


@pytest.mark.parametrize(
    ("change", "difference"),
    [("rounded", None), ("element", "gradient differs by 0.001 of"), ("faster", "update differs by 1 of its size")],
)
def test_a_large_tensor_is_judged_by_its_short_forms(tmp_path, change, difference):
    write_script(tmp_path, LARGE)
    against = shlex.join([PYTHON, "train.py", change])
    outcome = reporting(tmp_path, "verify", "--steps", 2, "--against", against, "--", PYTHON, "train.py")
    assert (outcome.report["equal"], outcome.report["bitwise"]) == (difference is None, False), outcome
    assert differences(outcome).get("Linear.weight", "").startswith(difference or ""), outcome


def test_a_script_that_is_not_repeatable_is_not_judged(folder):
    outcome = with_plan(folder, [RECOMPUTED_BODY], mode="clock")
    assert outcome.status == 2, outcome
    assert "not repeatable by itself" in outcome.stdout
    assert (outcome.report["equal"], outcome.report["repeatable"]) == (False, False)


def test_what_would_not_fit_in_host_memory_is_refused(folder):
    outcome = with_plan(folder, [RECOMPUTED_BODY], "--whole", mode="huge")
    assert outcome.status == 2, outcome
    assert "host memory" in outcome.stderr
    assert "small sizes" in outcome.stderr


def test_a_run_that_the_cpu_would_take_long_over_is_announced_at_once(folder):
    source = """
        import torch
        layer = torch.nn.Linear(8192, 8192, device="cuda")
        optimizer = torch.optim.SGD(layer.parameters(), 0.1)
        while True:
            layer(torch.ones(8192, 8192, device="cuda")).sum().backward()
            optimizer.step()
    """
    words = [OOMLESS, "verify", "--cpu", "--against", "true", "--", PYTHON, write_script(folder, source)]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True, cwd=folder) as process:
        notice = process.stderr.readline()
        process.terminate()
    # Three steps of two products, 2 * 8192 ** 3 operations each.
    assert "7 TFLOP" in notice and "small sizes" in notice


@pytest.mark.parametrize(("flags", "capability"), [((), (7, 5)), (("--gpu", "3090"), (8, 6))])
def test_the_script_sees_the_plans_card_unless_another_is_named(tmp_path, flags, capability):
    write_script(tmp_path, TRAIN.replace("    mode =", "    print(torch.cuda.get_device_capability())\n    mode ="))
    plan = {"format": 1, "card": "Quadro RTX 8000", "fixes": [RECOMPUTED_BODY]}
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    outcome = oomless("verify", "--steps", 2, "--show-output", *flags, "--", PYTHON, "train.py", "plain", cwd=tmp_path)
    assert outcome.status == 0 and str(capability) in outcome.stderr and "(9, 0)" not in outcome.stderr, outcome


def test_a_plan_for_another_model_is_refused(folder):
    outcome = with_plan(folder, [{**RECOMPUTED_BODY, "target": "Net.trunk"}])
    assert outcome.status == 2 and "cannot apply recompute on Net.trunk" in outcome.stderr, outcome


def test_a_killed_command_is_put_down_to_host_memory(folder):
    outcome = oomless("verify", "--against", "true", "--", "sh", "-c", "kill -9 $$", cwd=folder)
    assert outcome.status == 2 and "ran out of memory" in outcome.stderr, outcome


def test_a_failing_script_is_shown(folder):
    outcome = oomless("verify", "--against", "true", "--", "sh", "-c", "echo no such data set; exit 7", cwd=folder)
    assert outcome.status == 3, outcome
    assert "no such data set" in outcome.stderr


def test_a_run_that_only_samples_is_compared_by_its_results(folder):
    write_script(folder, TRAIN[: TRAIN.index('    if "RANK"')] + "    torch.no_grad()(net)(torch.randn(9, 8).cuda())")
    outcome = with_plan(folder, [SLICED_HEAD])
    assert outcome.status == 0, outcome
    assert (outcome.report["outputs"], outcome.report["slices"][0]["slices"]) == (1, 3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "no plan.json"),
        (["--plan", "a.json", "--against", "true"], "not both"),
        (["--parts", "--against", "true"], "neither --whole nor --against"),
        (["--plan", "absent.json"], "absent.json"),
        (["--against", "true", "--resume"], "--resume"),
    ],
)
def test_wrong_usage(tmp_path, flags, message):
    outcome = oomless("verify", *flags, "--", "true", cwd=tmp_path)
    assert outcome.status == 2, outcome
    assert message in outcome.stderr
