"""Without --quick, a check looks at the whole run, and passes over the steps that repeat."""

import re
import signal
import subprocess

import pytest
from harness import GIB, MIB, OLDER_PYTHONS, OOMLESS, PROGRAMS, PYTHON, check, line_of, reporting, write_script
from plans import fix, write_plan


@pytest.mark.parametrize("seed", range(3))
def test_late_events_need_what_they_do_in_a_full_run(tmp_path, seed):
    command = ("--show-output", "--", PYTHON, PROGRAMS / "random_events.py", seed)
    fast = reporting(tmp_path, "check", *command, whole=True)
    full = reporting(tmp_path, "check", "--steps", 1000, *command)
    coverage = fast.report["coverage"]
    assert coverage["complete"] and coverage["steps"] == full.report["coverage"]["steps"] == 130, fast
    assert coverage["steps_passed_over"] > 50 and full.report["coverage"]["steps_passed_over"] == 0
    assert coverage["seen"] == full.report["coverage"]["seen"]
    assert fast.device["required"] == pytest.approx(full.device["required"], rel=0.01)
    # The need shows only the largest event.
    for step in map(int, re.search(r"EVENTS ([\d ]+)", full.stderr)[1].split()):
        peaks = [max(run.device["step_peaks"][step - 1 : step + 1]) for run in (fast, full)]
        assert peaks[0] == pytest.approx(peaks[1], rel=0.01), (step, full.stderr)


LAYERS = """
import collections, itertools, subprocess, sys, time, torch
model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(4))).cuda()
optimizer = torch.optim.Adam(model.parameters())
def train(rows=1024):
    outputs = model(torch.randn(rows, 2048, device="cuda"))
    outputs.square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    return outputs.detach()
"""


def test_a_plain_loop_is_followed_for_ten_thousand_steps(tmp_path):
    source = f"""{LAYERS}
pool = collections.deque(maxlen=50)
for step in range(10_000):
    pool.append(train())
    time.sleep(0.05)
torch.save(model.state_dict(), "weights.pt")
torch.empty(3 << 30, dtype=torch.uint8, device="cuda")  # after the loop
"""
    outcome = check(tmp_path, source, "--memory", "3GiB", whole=True)
    coverage, oom = outcome.report["coverage"], outcome.report["oom"]
    assert (coverage["steps"], coverage["complete"], coverage["seen"]) == (10_000, True, ["train", "save"]), outcome
    assert (oom["line"], oom["step"]) == (line_of(source, "# after the loop"), 10_000) and oom[
        "phase"
    ] == "after_training"
    assert outcome.device["growth"] is None and "out of memory in step 10,001" in outcome.stderr


def test_a_run_that_is_stopped_says_how_far_it_looked(tmp_path):
    source = f"""{LAYERS}
pool = collections.deque(maxlen=50)
for step in itertools.count():
    pool.append(train())
    if step % 100 == 99:
        print(step)
    if step == 10**9: train(1 << 20)  # never
    if step < 0:
        raise ValueError
"""
    outcome = check(tmp_path, source, "--memory", "2GiB", "--work", 50_000, "--until", "save", whole=True)
    coverage = outcome.report["coverage"]
    assert outcome.status == 0 and not coverage["complete"] and coverage["steps"] > 300, outcome
    assert f"as far as step {coverage['steps']:,}." in outcome.stdout.splitlines()[0]
    assert [place["line"] for place in coverage["lines_not_run"]] == [line_of(source, "# never")]


def test_a_periodic_leak_is_found(tmp_path):
    source = f"""{LAYERS}
previews = []
for step in itertools.count():
    outputs = train()
    if step % 20 == 0:
        previews.append(outputs)
"""
    outcome = check(tmp_path, source, "--memory", "8GiB", "--work", 50_000, whole=True)
    assert outcome.status == 1 and outcome.report["oom"]["extrapolated"], outcome
    assert outcome.device["growth"]["per_step"] == pytest.approx(8 * MIB / 20, rel=0.15)


def test_a_model_that_changes_by_itself_is_not_passed_over(tmp_path):
    source = """
        import torch
        from torch import nn

        class Growing(nn.Module):
            def __init__(self):
                super().__init__()
                self.body, self.calls = nn.Sequential(nn.Linear(1024, 1024), nn.GELU()), 0

            def forward(self, x):
                self.calls += 1
                return self.body(x.repeat(64, 1) if self.calls == 150 else x).sum()

        model = Growing().cuda()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 100, 0.5)
        for step in range(200):
            model(torch.randn(8192, 1024, device="cuda")).backward()
            optimizer.step()
            schedule.step()
        print("CALLS", model.calls, schedule.get_last_lr())
    """
    outcome = check(tmp_path, source, "--memory", "2GiB", whole=True)
    assert outcome.report["oom"]["step"] == 150 and "CALLS 200 [0.025]" in outcome.stderr, outcome
    assert outcome.report["coverage"]["steps_passed_over"] > 150


@pytest.mark.parametrize(
    "hold", ["layer.forward = adapter.forward", "layer.forward = lambda x, a=adapter: a.forward(x)"]
)
def test_weights_outside_the_model_get_their_gradients(tmp_path, hold):
    source = f"""
        import torch
        from torch import nn

        class Adapter(nn.Module):
            def __init__(self, layer):
                super().__init__()
                self.original, self.low_rank = layer.forward, nn.Sequential(nn.Linear(512, 4), nn.Linear(4, 512))

            def forward(self, x):
                return self.original(x) + self.low_rank(x)

        model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(3))).cuda().requires_grad_(False)
        adapters = nn.ModuleList(map(Adapter, model)).cuda()
        for layer, adapter in zip(model, adapters):
            {hold}
        optimizer = torch.optim.Adam(adapters.parameters())
        for step in range(100):
            model(torch.randn(1024, 512, device="cuda")).sum().backward()
            assert all(weight.grad is not None for weight in adapters.parameters())
            optimizer.step()
            optimizer.zero_grad()
    """
    coverage = (outcome := check(tmp_path, source, whole=True)).report["coverage"]
    assert coverage["complete"] and coverage["steps_passed_over"] > 50, outcome


HABITS = """
    import sys, torch
    from torch import nn

    class Holding(torch.autograd.Function):
        @staticmethod
        def forward(node, x):
            node.x = x  # until the script drops the graph, after the next call
            return x * 2

        @staticmethod
        def backward(node, gradient):
            return gradient * 2

    class Model(nn.Sequential):
        def forward(self, x):
            print("FORWARD")
            x = super().forward(x)
            if habit == "keeps_its_features":
                self.norms = x.detach().norm(dim=1)
            return Holding.apply(x) if habit == "holds_in_graph" else x

    habit, model = sys.argv[1], Model(*(nn.Linear(1024, 1024) for _ in range(3))).cuda()
    optimizer, kept = torch.optim.Adam(model.parameters()), []
    for step in range(100):
        loss = model(torch.randn(1024, 1024, device="cuda")).mean()
        loss.backward()
        if habit == "replaces_an_attribute":
            kept = [*kept[-40:], torch.empty(16, device="cuda")]  # so that no id comes back soon
            model[0].norms = kept[-1]
        for weight in model.parameters() if habit == "replaces_gradients" else ():
            weight.grad = weight.grad.clone()
        optimizer.step()
        optimizer.zero_grad()
        logged = loss.detach() * 2
"""


@pytest.mark.parametrize(
    "habit", ["holds_in_graph", "replaces_an_attribute", "replaces_gradients", "keeps_its_features"]
)
def test_a_habit_that_changes_nothing_costs_no_steps_in_full(tmp_path, habit):
    words = ("--show-output", "--", PYTHON, write_script(tmp_path, HABITS), habit)
    outcome = reporting(tmp_path, "check", *words, whole=True)
    coverage, calls = outcome.report["coverage"], outcome.stderr.count("FORWARD")
    assert coverage["complete"] and coverage["steps_passed_over"] >= 86, outcome
    assert calls % 100 == 0 if habit == "keeps_its_features" else calls < 25, outcome


OWN_OPTIMIZER = """
    import sys, torch
    from torch import nn
    habit, updates = sys.argv[1], 0

    def update(self, closure=None):
        global updates
        passing = []
        for index, weight in enumerate(self.param_groups[0]["params"]):
            updates += 1
            state = self.state[weight]
            if not state:
                count = torch.zeros(()) if habit == "is_bound" else 0
                state.update(count=count, average=torch.zeros_like(weight), past=[])
            state["count"] += 1
            average = by_index[index] if habit == "counts_its_weights" else state["average"]
            for _ in range(2):
                average.mul_(0.9).add_(weight.grad + average)
            weight.data.sub_(average.sign())
            if state["count"] == 45:  # needs memory for one step
                passing.append(torch.stack([average] * 8))
            if habit == "keeps_a_history" and state["count"] % 25 == 1:
                state["past"].append(average.clone())

    class Own(torch.optim.Optimizer):
        step = update

    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(60)), nn.Linear(512, 256), nn.Linear(256, 128)).cuda()
    by_index = [torch.zeros_like(weight) for weight in model.parameters()]
    optimizer = torch.optim.SGD(model.parameters()) if habit == "is_bound" else Own(model.parameters(), {"lr": 1})
    if habit == "is_bound":
        optimizer.step = update.__get__(optimizer)
    scheduler = torch.optim.lr_scheduler.ConstantLR(optimizer)
    for step in range(60):
        model(torch.randn(8, 512, device="cuda")).sum().backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    print("UPDATES", updates)
"""


@pytest.mark.parametrize(
    ("habit", "is_sampled"),
    [("none", True), ("is_bound", True), ("keeps_a_history", False), ("counts_its_weights", False)],
)
def test_a_scripts_own_optimizer_steps_a_sample_and_its_events_need_what_they_would(tmp_path, habit, is_sampled):
    command = ("--show-output", "--", PYTHON, write_script(tmp_path, OWN_OPTIMIZER), habit)
    fast = reporting(tmp_path, "check", *command, whole=True)
    full = reporting(tmp_path, "check", "--steps", 100, *command)
    assert fast.report["coverage"]["complete"] and fast.report["coverage"]["steps_passed_over"] > 30, fast
    peaks, true_peaks = fast.device["step_peaks"], full.device["step_peaks"]
    assert true_peaks[44] > 2 * true_peaks[43]
    assert [peaks[44], peaks[-1]] == pytest.approx([true_peaks[44], true_peaks[-1]], rel=0.01), fast
    updates = [int(re.search(r"UPDATES (\d+)", run.stderr)[1]) for run in (fast, full)]
    assert (updates[0] < updates[1] / 2) == is_sampled, updates


def test_idle_collections_are_put_off_until_something_is_recorded(tmp_path):
    source = f"""{LAYERS}
import gc
gc.disable()
gc.callbacks.append(lambda phase, _: phase == "start" and print("COLLECTING"))
teacher = [torch.empty(1 << 30, dtype=torch.uint8, device="cuda")]
teacher.append(teacher)
for step in range(100):
    train()
    if step == 50:
        del teacher
    gc.collect()
    if step == 55:
        student = torch.empty(1 << 30, dtype=torch.uint8, device="cuda")
"""
    outcome = check(tmp_path, source, "--memory", "2GiB", whole=True)
    assert outcome.status == 0 and outcome.report["coverage"]["complete"], outcome
    assert outcome.stderr.count("COLLECTING") < 40


TINY = """
    import torch
    model = torch.nn.Linear(2, 1).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(100):
        loss = (model(torch.eye(2, device="cuda")) - 1).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert loss.item() < 1e-6
"""


@pytest.mark.parametrize("flags", [["--compute-all"], []])
def test_a_script_that_needs_its_numbers_gets_every_step(tmp_path, flags):
    outcome = check(tmp_path, TINY, *flags, whole=True)
    coverage = outcome.report["coverage"]
    assert (outcome.status, coverage["steps"], coverage["steps_passed_over"]) == (0, 100, 0), outcome
    assert ("so every step was run" in " ".join(coverage["remarks"])) == (not flags)


def test_it_gets_every_step_after_the_card_has_filled_too(tmp_path):
    source = TINY.replace("import torch", "import torch; torch.empty(3 << 30, dtype=torch.uint8, device='cuda')")
    coverage = (outcome := check(tmp_path, source, "--memory", "2GiB", whole=True)).report["coverage"]
    assert (outcome.status, coverage["complete"], coverage["steps_passed_over"]) == (1, True, 0), outcome


def test_a_step_is_a_batch_however_it_updates(tmp_path):
    source = """
        import torch

        def train(weights_of):
            model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(3))).cuda()
            after_backward = weights_of(list(model.parameters()))
            for _ in range(5):
                model(torch.ones(2, 8, device="cuda")).sum().backward()
                after_backward()

        def in_a_hook_without_step(weights):
            optimizer = torch.optim.SGD(weights, 0.1)

            def update(weight):
                weight.data.sub_(weight.grad, alpha=optimizer.param_groups[0]["lr"])
                weight.grad = None

            for weight in weights:
                weight.register_post_accumulate_grad_hook(update)
            return lambda: None

        def in_a_hook(weights):
            optimizers = {weight: torch.optim.Adam([weight]) for weight in weights}
            for weight in weights:
                weight.register_post_accumulate_grad_hook(lambda weight: optimizers[weight].step())
            return lambda: None

        def one_optimizer_each(weights):
            optimizers = [torch.optim.Adam([weight]) for weight in weights]
            return lambda: [optimizer.step() for optimizer in optimizers]

        for way in (in_a_hook_without_step, in_a_hook, one_optimizer_each):
            train(way)
    """
    outcome = check(tmp_path, source, whole=True)
    assert outcome.report["coverage"]["steps"] == 15, outcome


def test_a_plan_adds_no_error_to_the_output_of_a_script_that_ends(tmp_path):
    plan = write_plan(tmp_path, [fix("offload_optimizer"), fix("offload_module", "Sequential")])
    command = (PYTHON, PROGRAMS / "random_events.py", 8)
    outcome = reporting(tmp_path, "check", "--show-output", "--plan", plan, "--", *command, whole=True)
    assert outcome.report["coverage"]["complete"] and "Exception ignored" not in outcome.stderr, outcome


def test_until_ends_when_one_rank_gets_there(tmp_path):
    source = """
        import itertools, torch, torch.distributed as dist
        dist.init_process_group("nccl")
        torch.cuda.set_device(dist.get_rank())
        layers = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.BatchNorm1d(512))
        model = torch.nn.parallel.DistributedDataParallel(layers.cuda())
        optimizer = torch.optim.Adam(model.parameters())
        for step in itertools.count(1):
            rows = 1 << 16 if (step, dist.get_rank()) == (40, 1) else 512
            optimizer.zero_grad()
            model(torch.randn(rows, 512, device="cuda")).sum().backward()
            optimizer.step()
            dist.barrier()
            if step == 80 and dist.get_rank() == 0:
                torch.save(model.state_dict(), "weights.pt")
    """
    launcher = (PYTHON, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2)
    outcome = reporting(tmp_path, "check", "--until", "save", "--", *launcher, write_script(tmp_path, source))
    assert "save" in outcome.report["coverage"]["seen"] and outcome.report["coverage"]["steps"] < 85, outcome
    first, second = (device["peak_allocated"] for device in outcome.report["devices"])
    assert second > first + 256 * MIB


def test_fit_plans_for_a_late_step(tmp_path):
    source = """
        import torch
        from torch import nn
        blocks = (nn.Sequential(nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 1024)) for _ in range(4))
        model = nn.Sequential(*blocks).cuda()
        optimizer = torch.optim.Adam(model.parameters())
        for step in range(1, 1001):
            model(torch.randn(16384 if step == 200 else 1024, 1024, device="cuda")).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            print("STEP", step)
    """
    words = ("--memory", "2.75GiB", "--show-output", "--", PYTHON, write_script(tmp_path, source))
    fitted = reporting(tmp_path, "fit", *words, whole=True)
    assert fitted.status == 0 and fitted.report["coverage"]["steps"] == 1000, fitted
    assert fitted.stderr.count("STEP 200\n") > 1 and fitted.stderr.count("STEP 300\n") == 1
    planned = reporting(tmp_path, "check", "--plan", "plan.json", *words, whole=True)
    assert planned.status == 0 and planned.report["coverage"]["steps_passed_over"] > 900, planned
    assert planned.device["peak_allocated"] == pytest.approx(fitted.device["peak_allocated"], rel=0.01)
    assert planned.device["peak_allocated"] > GIB // 2


STREAMED = """
    import sys, torch
    from torch import nn

    class Model(nn.Sequential):
        def forward(self, x):
            print("FORWARD")
            with torch.autocast("cuda", torch.bfloat16):
                return super().forward(x).float()

    model = Model(*(nn.Sequential(nn.Linear(4096, 4096), nn.Linear(4096, 4096)) for _ in range(8))).cuda()
    if "watched" in sys.argv:
        model.register_forward_hook(lambda *_: None)  # so only its parts are passed over
        model.append(nn.Linear(4096, 16384, device="cuda"))
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(1, 301):
        loss = model(torch.randn(8, 4096, device="cuda")).mean()
        if step == 100:
            loss = loss + torch.ones(1 << 20, device="cuda").mean()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
"""


@pytest.mark.parametrize(
    ("python", "mode"), [(PYTHON, "plain"), (PYTHON, "watched"), *((one, "plain") for one in OLDER_PYTHONS[-1:])]
)
def test_a_plan_that_streams_gradients_is_passed_over_at_its_own_need(tmp_path, python, mode):
    streaming = fix("offload_module", "Model", all_parameters=True, gradients=True)
    write_plan(tmp_path, [streaming, fix("offload_optimizer"), fix("autocast_cache_off")])
    words = ("--plan", "plan.json", "--show-output", "--", python, write_script(tmp_path, STREAMED), mode)
    first, whole = reporting(tmp_path, "check", "--steps", 3, *words), reporting(tmp_path, "check", *words, whole=True)
    assert whole.status == 0 and whole.report["coverage"]["complete"], whole
    assert whole.device["peak_allocated"] == pytest.approx(first.device["peak_allocated"], abs=8 * MIB)
    assert whole.report["host"]["pinned"] == pytest.approx(first.report["host"]["pinned"], abs=MIB / 16)
    assert whole.report["coverage"]["steps_passed_over"] > 250
    assert mode == "watched" or whole.stderr.count("FORWARD") < 60


@pytest.mark.parametrize(
    ("event", "step", "phase"),
    [
        ("with torch.no_grad(): model.eval()(frozen(torch.ones(1 << 19, 2048, device='cuda')))", 42, "validation"),
        (
            "subprocess.run([sys.executable, '-c', \"import torch; torch.ones(700 << 20, device='cuda')\"])",
            42,
            "forward",
        ),
    ],
    ids=["validation", "subprocess"],
)
def test_a_late_event_fails_at_its_own_step(tmp_path, event, step, phase):
    source = f"""{LAYERS}
frozen, ballast = torch.nn.GELU(), torch.ones(3 << 28, device="cuda")
for step in range(50):
    train()
    if step == 40:
        {event}
"""
    oom = (outcome := check(tmp_path, source, "--memory", "5GiB", whole=True)).report["oom"]
    assert (oom["step"], oom["phase"]) == (step, phase), outcome


def test_steps_that_are_passed_over_make_no_fix_give_way(tmp_path):
    source = """
        import torch, torch.distributed as dist
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096) for _ in range(4))).cuda()
        wrapped, optimizer = torch.nn.parallel.DistributedDataParallel(model), torch.optim.SGD(model.parameters(), 0.1)
        for step in range(70):
            wrapped(torch.ones(4096, device="cuda")).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    """
    outcome = check(tmp_path, source, "--plan", write_plan(tmp_path, [fix("gradients_in_buckets")]), whole=True)
    assert outcome.report["coverage"]["steps_passed_over"] > 50 and "gave way" not in outcome.stderr, outcome
    assert outcome.device["step_peaks"][63] < 2.5 * 256 * MIB


def test_a_failure_is_announced_and_ctrl_c_reports(tmp_path):
    script = write_script(tmp_path, LAYERS + "train(1 << 17)\ntime.sleep(600)\n")
    words = [OOMLESS, "check", "--memory", "2GiB", "--", PYTHON, script]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        announcement = next(line for line in process.stderr if "out of memory" in line)
        process.send_signal(signal.SIGINT)
        report, _ = process.communicate()
    assert "step 1, forward" in announcement and report.startswith("Does not fit")
