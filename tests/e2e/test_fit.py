"""`fit`, `run` and `oomless.apply`, as a user meets them."""

import json
import os
import shutil
import signal
import subprocess
import venv
from pathlib import Path

import pytest
from harness import GIB, OOMLESS, PROGRAMS, PYTHON, ROOT, line_of, oomless, reporting, write_script
from plans import fix, write_plan

# Needs about 6 GiB, for activations, Adam's state and a frozen encoder.
TRAINER = """
    import torch
    from torch import nn

    def blocks(count):
        for _ in range(count):
            yield nn.Sequential(nn.LayerNorm(1024), nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 1024))

    class Encoder(nn.Sequential): pass
    class Model(nn.Sequential): pass

    encoder, model = Encoder(*blocks(16)).cuda().requires_grad_(False), Model(*blocks(12)).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    while True:
        model(encoder(torch.randn(8192, 1024, device="cuda"))).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
"""

SMALL = """
    import torch
    from torch import nn

    class Model(nn.Sequential): pass
    calls = []
    class Counted(nn.Tanh):
        def forward(self, x):
            calls.append(1)
            return super().forward(x)

    model = Model(nn.Linear(4, 4), Counted(), nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    # before training
    loss = model(torch.ones(4)).sum()
    with torch.profiler.profile() as profile:
        loss.backward()
    replays = sum(event.name == "aten::tanh" for event in profile.events())
    optimizer.step()
    print("calls", len(calls), "replays", replays)
"""


def fit(folder, memory, *flags, source=TRAINER):
    command = ["--", PYTHON, write_script(folder, source)]
    return reporting(folder, "fit", "--gpu", "3090", "--memory", memory, "--steps", 3, *flags, *command)


def test_a_plan_fits_by_a_separate_check(tmp_path):
    outcome = fit(tmp_path, "3GiB", "--exact", "--html", "report.html")
    assert outcome.status == 0, outcome
    assert outcome.report["unplanned_required"] > 5 * GIB
    plan = outcome.report["plan"]
    assert plan["fixes"] == json.loads((tmp_path / "plan.json").read_text())["fixes"]
    assert {one["class"] for one in plan["fixes"]} == {"exact"}
    assert 1 < plan["predicted_slowdown"] < 1.5
    assert plan["predicted_required"] == pytest.approx(outcome.device["required"], rel=0.1)
    assert "With the plan" in (tmp_path / "report.html").read_text()
    judged = reporting(
        tmp_path, "check", "--gpu", "3090", "--memory", "3GiB", "--plan", "plan.json", "--", PYTHON, "train.py"
    )
    assert judged.status == 0, judged


FROZEN_LAYERS = """
    import torch
    from torch import nn

    class Model(nn.Sequential): pass

    model = Model(*(nn.Sequential(nn.Linear(4096, 4096, device="cuda"), nn.Tanh()) for _ in range(64)))
    model.requires_grad_(False)
    while True:
        model(torch.randn(ROWS, 4096, device="cuda", requires_grad=True)).mean().backward()
"""


def test_a_plan_leaves_a_margin_on_the_host_where_recomputing_can_pay_for_it(tmp_path):
    outcome = fit(tmp_path, "6GiB", "--host-memory", "3GiB", source=FROZEN_LAYERS.replace("ROWS", "8192"))
    assert outcome.status == 0 and 0.8 * 3 * GIB < outcome.report["host"]["peak"] < 0.96 * 3 * GIB, outcome


def test_a_plan_gives_up_the_hosts_margin_where_it_must_and_run_says_so(tmp_path):
    source = FROZEN_LAYERS.replace("ROWS", "8")
    limit = fit(tmp_path, "2GiB", source=source).report["host"]["peak"] * 102 // 100
    (tmp_path / "plan.json").unlink()
    words = ("--dry-run", "--gpu", "3090", "--memory", "2GiB", "--steps", 3, "--host-memory", limit)
    cache = {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    outcome = reporting(tmp_path, "run", *words, "--", PYTHON, write_script(tmp_path, source), env=cache)
    assert outcome.status == 0 and "The plan leaves only" in outcome.stderr, outcome


def test_a_plan_keeps_to_the_host_limit(tmp_path):
    """Without a limit, this script's activations are offloaded: test_predictions.py."""
    words = ("--gpu", "3090", "--memory", "8GiB", "--steps", 3, "--host-memory", "2GiB", "--exact")
    outcome = reporting(tmp_path, "fit", *words, "--", PYTHON, PROGRAMS / "one_need_each.py", "saved_products")
    assert outcome.status == 0 and outcome.report["host"]["peak"] <= 2 * GIB, outcome
    assert "recompute" in [one["id"] for one in outcome.report["plan"]["fixes"]]


def test_ranks_that_name_their_model_differently_are_all_planned_for(tmp_path):
    source = """
        import os, torch
        from torch import nn
        torch.distributed.init_process_group("nccl")
        torch.cuda.set_device(int(os.environ["RANK"]))
        model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 4096), nn.GELU(), nn.Linear(4096, 64)) for _ in range(8)))
        if os.environ["RANK"] == "0":
            averager = nn.ModuleDict({"online": model, "average": nn.Linear(4096, 4096)}).cuda()
        wrapped = nn.parallel.DistributedDataParallel(model.cuda())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        while True:
            wrapped(torch.randn(2**15, 64, device="cuda")).sum().backward()
            optimizer.step()
    """
    command = [PYTHON, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2]
    outcome = reporting(
        tmp_path, "fit", "--memory", "5GiB", "--steps", 3, "--", *command, write_script(tmp_path, source)
    )
    assert outcome.status == 0 and outcome.report["unplanned_required"] > 8 * GIB, outcome


def test_ranks_that_load_onto_card_0_need_only_load_to_the_host(tmp_path):
    source = """
        import os, torch
        torch.distributed.init_process_group("nccl")
        rank = torch.distributed.get_rank()
        torch.cuda.set_device(rank)
        model = torch.nn.Sequential(*(torch.nn.Linear(8192, 8192, device="cuda") for _ in range(4)))
        if rank == 0:
            torch.save(model.state_dict(), "weights.pt")
        torch.distributed.barrier()
        saved = torch.load("weights.pt")
        model.load_state_dict({name: value.cuda() for name, value in saved.items()}, assign=rank > 0)
        while True:
            model(torch.ones(8192, device="cuda")).sum().backward()
    """
    command = [PYTHON, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 4]
    outcome = reporting(
        tmp_path,
        "fit",
        "--gpu",
        "3090",
        "--memory",
        "5GiB",
        "--steps",
        3,
        "--",
        *command,
        write_script(tmp_path, source),
    )
    assert {one["id"] for one in outcome.report["plan"]["fixes"]} - {"allocator_settings"} == {"load_to_host"}, outcome


def test_a_run_that_fits_gets_an_empty_plan(tmp_path):
    outcome = fit(tmp_path, "24GiB", "-o", "mine.json")
    assert (outcome.status, outcome.report["plan"]["fixes"], outcome.report["trials"]) == (0, [], 0)
    assert json.loads((tmp_path / "mine.json").read_text())["fixes"] == []


def test_without_a_plan_it_says_how_far_it_came_and_keeps_the_old_file(tmp_path):
    old = write_plan(tmp_path, [fix("group_optimizer")]).read_text()
    outcome = fit(tmp_path, "0.8GiB", "--exact")
    assert (outcome.status, outcome.report["plan"], outcome.report["fits"]) == (1, None, False)
    assert 0.8 * GIB < outcome.report["smallest"]["required"] < 1.5 * GIB
    assert outcome.report["obstacle"].startswith("Activations") and "still holds" in outcome.report["obstacle"]
    assert "larger_card" in [advice["id"] for advice in outcome.report["advice"]]
    assert (tmp_path / "plan.json").read_text() == old


def test_a_script_that_dies_under_a_plan_without_an_exception_is_reported_by_its_status(tmp_path):
    source = """
        import os, torch
        print("an unrelated warning", flush=True)
        model = torch.nn.Sequential(*(torch.nn.Tanh() for _ in range(8)))
        weight = torch.ones(1 << 26, device="cuda", requires_grad=True)
        if os.environ.get("OOMLESS_PLAN"):
            os._exit(139)
        for _ in range(3):
            model(weight).sum().backward()
    """
    outcome = fit(tmp_path, "3GiB", "--exact", source=source)
    text = " ".join(outcome.stdout.split())
    assert outcome.status == 1 and "failed with status 139" in text and "unrelated" not in text, outcome


def test_an_optimizer_that_mixes_parameters_steps_whole_on_offloaded_state(tmp_path):
    source = """
        import torch

        class Normalised(torch.optim.Optimizer):
            @torch.no_grad()
            def step(self):
                parameters = self.param_groups[0]["params"]
                norm = sum(p.grad.norm() for p in parameters)
                for p in parameters:
                    p.sub_(self.state[p].setdefault("sum", torch.zeros_like(p)).add_(p.grad / norm))

        model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096, device="cuda") for _ in range(16)))
        optimizer = Normalised(model.parameters(), {})
        while True:
            model(torch.ones(4096, device="cuda")).sum().backward()
            optimizer.step()
    """
    outcome = fit(tmp_path, "3.2GiB", "--exact", source=source)
    assert outcome.status == 0, outcome
    assert "offload_optimizer" in [one["id"] for one in outcome.report["plan"]["fixes"]]


def test_state_waits_on_disk_where_the_host_has_no_room(tmp_path):
    source = """
        import torch

        model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096, device="cuda") for _ in range(64)))
        optimizer = torch.optim.AdamW(model.parameters())
        for step in range(6):
            model(torch.ones(4096, device="cuda")).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            if step == 3:
                torch.save(optimizer.state_dict(), "last.pt")
    """
    without = fit(tmp_path, "6GiB", "--host-memory", "8GiB", source=source)
    assert without.status == 1 and "disk" in [one["id"] for one in without.report["advice"]], without
    outcome = fit(tmp_path, "6GiB", "--host-memory", "8GiB", "--disk", ".", source=source)
    assert outcome.status == 0 and "TB a day" in " ".join(outcome.stdout.split()), outcome
    (options,) = (one["options"] for one in outcome.report["plan"]["fixes"] if one["id"] == "offload_optimizer")
    timeline, state = outcome.report["timeline"], 2 * 64 * 4096 * 4096 * 4
    assert timeline["disk_written_bytes"] == pytest.approx(options["disk_share"] * state, rel=0.03)
    assert timeline["step_seconds"] > timeline["disk_written_bytes"] / 1.5e9
    assert (options["disk"], timeline["races"], outcome.report["plan_remarks"]) == (str(tmp_path), [], [])


def test_a_save_gets_the_host_memory_that_gradients_had(tmp_path):
    source = """
        import torch

        model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096, device="cuda") for _ in range(64)))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(62):
            model(torch.ones(4096, device="cuda")).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            if step % 20 == 1:
                torch.save({name: value.cpu() for name, value in model.state_dict().items()}, "last.pt")
    """
    # The weights, their gradients and the copy take 4 GiB each, and the card has room for 1 GiB of them.
    outcome = fit(tmp_path, "2GiB", "--host-memory", "9.5GiB", source=source)
    assert outcome.status == 0, outcome
    assert outcome.report["host"]["pinned"] + 4 * GIB > 9.5 * GIB > outcome.report["host"]["peak"]
    words = ("--gpu", "3090", "--plan", "plan.json", "--", PYTHON, write_script(tmp_path, source))
    passed_over = reporting(tmp_path, "check", *words, whole=True).report
    assert passed_over["coverage"]["steps_passed_over"] > 30 and passed_over["host"]["peak"] < 9.5 * GIB


@pytest.mark.parametrize(("folder", "cause"), [("missing", "missing is none"), ("/dev/shm", "is in host memory")])
def test_a_disk_that_will_not_do(tmp_path, folder, cause):
    outcome = fit(tmp_path, "3GiB", "--disk", folder)
    assert outcome.status == 2 and cause in outcome.stderr, outcome


def test_a_file_that_is_no_plan_is_not_overwritten(tmp_path):
    outcome = fit(tmp_path, "3GiB", "-o", "train.py")
    assert (outcome.status, "is not a plan" in outcome.stderr) == (2, True)
    assert "import torch" in (tmp_path / "train.py").read_text()


def test_run_applies_the_plan_and_nothing_else(tmp_path):
    write_plan(tmp_path, [fix("recompute", "Model.1", type="Counted or GELU"), fix("allocator_settings")])
    ending = """
    import os, sys
    print(os.environ["PYTORCH_CUDA_ALLOC_CONF"], "oomless.agent" in sys.modules, "LD_PRELOAD" in os.environ)
    open("written", "w").close()
    sys.exit(7)
    """
    settings = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:False,max_split_size_mb:64"}
    outcome = oomless("run", "--", PYTHON, write_script(tmp_path, SMALL + ending), cwd=tmp_path, env=settings)
    assert outcome.status == 7, outcome
    assert outcome.stdout == "calls 1 replays 1\nmax_split_size_mb:64,expandable_segments:True False False\n"
    assert (tmp_path / "written").exists()


def test_run_passes_input_and_signals_through(tmp_path):
    words = [OOMLESS, "run", "--plan", write_plan(tmp_path, [fix("group_optimizer")]), "--", "cat"]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        process.stdin.write(b"hello\n")
        assert process.stdout.readline() == b"hello\n"
        process.send_signal(signal.SIGUSR1)
        assert process.wait(timeout=60) == -signal.SIGUSR1


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (fix("recompute", "Model.{1..3}"), "`Model.3` at LINE: this run has no such module"),
        (fix("recompute", "Modell.1"), "`Modell.1` at LINE: this run has no such module. The nearest is `Model.1`"),
        (fix("recompute", "Model.1", type="GELU"), "`Model.1` at LINE: the plan was made for a GELU, not a Counted"),
    ],
)
def test_a_plan_for_another_model_stops_the_run_before_its_first_pass(tmp_path, wrong, message):
    write_plan(tmp_path, [wrong])
    outcome = oomless("run", "--", PYTHON, write_script(tmp_path, SMALL), cwd=tmp_path)
    assert (outcome.status, outcome.stdout) == (1, "")
    assert message.replace("LINE", f"{tmp_path}/train.py:{line_of(SMALL, 'model(torch.ones')}") in outcome.stderr


@pytest.mark.parametrize(
    ("fixes", "command", "message"),
    [
        ([fix("teleport")], ["true"], 'no fix called "teleport"'),
        ([fix("group_optimizer", group_size=1)], ["true"], 'no option "group_size"'),
        ([fix("group_optimizer")], ["no-such-command"], "Cannot run no-such-command"),
        ([fix("group_optimizer")], [PYTHON, "-I", "-c", "pass"], "ignores the plan under -I"),
    ],
)
def test_run_refuses_what_it_cannot_do(tmp_path, fixes, command, message):
    write_plan(tmp_path, fixes)
    outcome = oomless("run", "--", *command, cwd=tmp_path)
    assert (outcome.status, message in outcome.stderr) == (2, True), outcome


def test_a_plan_finds_its_modules_when_threads_make_their_first_calls_at_once(tmp_path):
    source = """
        import time, torch
        from concurrent.futures import ThreadPoolExecutor
        from oomless import naming
        from torch import nn

        class Model(nn.Sequential): pass
        model = Model(*(nn.Tanh() for _ in range(10)))
        naming.on_named.append(lambda *_: time.sleep(0.02))  # lets the other thread in

        def call(delay):
            time.sleep(delay)
            return model(torch.zeros(1)).item()

        print(*ThreadPoolExecutor(2).map(call, (0, 0.05)))
    """
    write_plan(tmp_path, [fix("recompute", "Model.9")])
    outcome = oomless("run", "--", PYTHON, write_script(tmp_path, source), cwd=tmp_path)
    assert (outcome.status, outcome.stdout) == (0, "0.0 0.0\n"), outcome


def test_apply_finds_a_model_that_exists_already(tmp_path):
    write_plan(tmp_path, [fix("recompute", "Model.1")])
    script = write_script(
        tmp_path, SMALL.replace("# before training", "import oomless; oomless.apply(); oomless.apply('plan.json')")
    )
    environment = {**os.environ, "PYTHONPATH": str(ROOT / "python")}
    done = subprocess.run([PYTHON, script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.stdout == "calls 1 replays 1\n", done.stderr


def test_the_demo_goes_from_a_failed_check_to_a_verified_plan(tmp_path):
    outcome = oomless("demo", "--python", PYTHON, cwd=tmp_path)
    assert outcome.status == 0, outcome
    _, checked, fitted, verified = outcome.stdout.split("$ oomless ")
    assert "Does not fit" in checked and "Fits on" in fitted and "Equal" in verified
    assert not list(tmp_path.iterdir())


def test_the_demo_installed_apart_from_torch_takes_the_python_on_the_path(tmp_path):
    installed, apart = Path(shutil.which(OOMLESS)).resolve(), tmp_path / "apart"
    venv.create(apart)
    shutil.copy(installed, apart / "bin")
    shutil.copytree(installed.parents[1] / "lib/oomless", apart / "lib/oomless", symlinks=True)
    path = {"PATH": f"{apart / 'bin'}:/usr/bin:/bin"}
    done = subprocess.run([apart / "bin/oomless", "demo"], env=path, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 3 and "-- python3 " in done.stdout and "--python" in done.stderr, done
