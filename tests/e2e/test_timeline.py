"""The simulated step and the race check, on what real PyTorch issues. tests/unit has their rules one by one."""

import json
import re
from pathlib import Path

import pytest
from harness import MIB, PROGRAMS, PYTHON, check, oomless, reporting, run_cases, write_script
from plans import fix, write_plan

pytestmark = pytest.mark.quick


def test_faulty_uses_of_streams_race_and_correct_ones_do_not(tmp_path):
    outcome, _ = run_cases(tmp_path, "streams.py", "--gpus", 2)
    source = (PROGRAMS / "streams.py").read_text()
    assert outcome.stderr.count("RAN ") == len(re.findall(r"def \w+\(side\)", source)) > 10, outcome
    marked = {
        (number, line.rpartition("# races: ")[2])
        for number, line in enumerate(source.splitlines(), 1)
        if "  # races: " in line
    }
    assert {(race["second"]["line"], race["kind"]) for race in outcome.report["timeline"]["races"]} == marked
    assert outcome.status == 0 and "may still be writing" in outcome.stdout


def test_no_fix_races_and_every_wait_of_the_transfers_is_needed(tmp_path):
    outcome, _ = run_cases(tmp_path, "waits.py")
    rounds = set(re.findall(r"ROUND (\w+)", outcome.stderr))
    assert outcome.status == 0 and len(rounds) > 5, outcome
    races = outcome.report["timeline"]["races"]
    racing = {Path(race[side]["file"]).stem for race in races for side in ("first", "second") if race[side]["file"]}
    assert racing == rounds - {"whole"}


STREAMED = """
    import torch
    weights = [torch.empty(4096, 4096, dtype=torch.half, pin_memory=True) for _ in range(8)]
    slots = [torch.empty(4096, 4096, dtype=torch.half, device="cuda") for _ in range(2)]
    x = torch.ones(1536, 4096, dtype=torch.half, device="cuda")
    optimizer = torch.optim.SGD([torch.ones(1, device="cuda", requires_grad=True)], lr=1)
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    for step in range(3):
        for layer in range(8):
            main.wait_stream(side)
            side.wait_stream(main)
            with torch.cuda.stream(side):
                slots[1 - layer % 2].copy_(weights[(layer + 1) % 8], non_blocking=True)
            STALL
            x = x @ slots[layer % 2]
        optimizer.step()
"""


def test_state_that_an_8_bit_optimizer_uses_in_host_memory_crosses_the_link(tmp_path):
    source = """
        import torch
        model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096, bias=False, device="cuda") for _ in range(48)))
        import bitsandbytes
        optimizer = bitsandbytes.optim.AdamW8bit(model.parameters())
        while True:
            model(torch.randn(256, 4096, device="cuda")).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    """
    words = ("--gpu", "rtx4060", "--memory", "7GiB", "--steps", 3, "--", PYTHON, write_script(tmp_path, source))
    outcome = reporting(tmp_path, "fit", *words)
    plan, timeline, pinned = outcome.report["plan"], outcome.report["timeline"], outcome.report["host"]["pinned"]
    assert "offload_optimizer" in [one["id"] for one in plan["fixes"]] and timeline["races"] == [], outcome
    assert [timeline["uploaded_bytes"], plan["host_bytes"]] == pytest.approx([pinned, pinned], rel=0.1), outcome
    assert timeline["step_seconds"] > timeline["compute_seconds"] + pinned / 12e9 / 2


def test_a_planted_stall_raises_the_step_and_perfetto_shows_its_lanes(tmp_path):
    flags = ("--gpu", "rtx4060", "--trace", "run.trace", "--perfetto", "step.json")
    stalled = check(tmp_path, STREAMED.replace("STALL", "torch.cuda.synchronize()"), *flags).report["timeline"]
    outcome = check(tmp_path, STREAMED.replace("STALL", ""), *flags)
    timeline = outcome.report["timeline"]
    assert set(timeline) >= {"step_seconds", "compute_seconds", "uploaded_bytes", "downloaded_bytes", "races"}
    assert (timeline["uploaded_bytes"], timeline["downloaded_bytes"], timeline["races"]) == (256 * MIB, 0, [])
    uploading, computing = 256 * MIB / 12e9, timeline["compute_seconds"]  # eight lanes of PCIe 4
    assert timeline["step_seconds"] == pytest.approx(max(uploading, computing), rel=0.02)
    assert stalled["step_seconds"] == pytest.approx(uploading + computing, rel=0.02)
    assert "Simulated step: " in outcome.stdout

    events = json.loads((tmp_path / "step.json").read_text())["traceEvents"]
    lanes = {event["args"]["name"]: event["tid"] for event in events if event["name"] == "thread_name"}
    spans = {name: [one for one in events if one["ph"] == "X" and one["tid"] == lane] for name, lane in lanes.items()}
    assert sum(span["args"]["bytes"] for span in spans["upload"]) == 256 * MIB and not spans["download"]
    assert [span["name"] for span in spans["compute"]] == ["aten::mm"] * 8
    assert sum(span["dur"] for span in spans["compute"]) == pytest.approx(1e6 * computing, rel=1e-3)
    written = (tmp_path / "step.json").read_text()
    assert reporting(tmp_path, "explain", "run.trace", "--perfetto", "step.json").report["timeline"] == timeline
    assert (tmp_path / "step.json").read_text() == written
    assert oomless("explain", "run.trace", "--perfetto", "train.py", cwd=tmp_path).status == 2


def test_cuda_tensors_in_host_memory_cross_the_link(tmp_path):
    source = """
        import torch
        from oomless.residency.host_memory import HostMemory
        from oomless.runtime.runtime import Runtime
        on_card = torch.ones(1 << 22, device="cuda")
        storage = Runtime([]).service(HostMemory).allocate(16 << 20, on_card.device)
        mapped = on_card.new_empty(0).set_(storage)
        optimizer = torch.optim.SGD([torch.ones(1, device="cuda", requires_grad=True)], lr=1)
        for step in range(3):
            mapped.copy_(on_card)  # 16 MiB down, although PyTorch takes it for a copy within the card
            on_card.copy_(mapped)  # 16 up
            on_card.add_(mapped)  # 16 up
            mapped[: 1 << 20].mul_(2)  # 4 up and 4 down
            optimizer.step()
    """
    outcome = reporting(tmp_path, "check", "--gpu", "rtx4060", "--", PYTHON, write_script(tmp_path, source))
    timeline = outcome.report["timeline"]
    assert (timeline["uploaded_bytes"], timeline["downloaded_bytes"]) == (36 * MIB, 20 * MIB)
    assert timeline["step_seconds"] == pytest.approx(52 * MIB / 12e9, rel=0.02)


CLIPPED = """
    import torch
    from accelerate import Accelerator
    accelerator = Accelerator(mixed_precision="PRECISION", gradient_accumulation_steps=2)
    model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048, bias=False) for _ in range(4)))
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
    while True:
        with accelerator.accumulate(model):
            accelerator.backward(model(torch.ones(1, 2048, device="cuda")).sum())
            if accelerator.sync_gradients:
                CLIP(model.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()
"""


@pytest.mark.parametrize(
    ("precision", "clip"), [("no", "torch.nn.utils.clip_grad_norm_"), ("fp16", "accelerator.clip_grad_norm_")]
)
def test_unscaling_and_clipping_upload_no_gradient(tmp_path, precision, clip):
    streamed = fix("offload_module", "Sequential", all_parameters=True, gradients=True, read_only=True, block_bytes=1)
    source = CLIPPED.replace("PRECISION", precision).replace("CLIP", clip)
    timeline = check(tmp_path, source, "--steps", 4, "--plan", write_plan(tmp_path, [streamed])).report["timeline"]
    layer = 16 * MIB
    forward, backward = 4 * layer, 3 * layer if precision == "no" else 0  # autocast saves its own copies
    accumulating, stepping = 4 * layer, 8 * layer
    assert timeline["uploaded_bytes"] == pytest.approx(2 * (forward + backward) + accumulating + stepping, abs=MIB)
    assert timeline["races"] == []


def test_any_optimizer_and_an_average_move_each_tensor_once(tmp_path):
    source = """
        import torch
        from diffusers.training_utils import EMAModel
        from transformers.optimization import Adafactor
        model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048, bias=False) for _ in range(16))).cuda()
        optimizer, average = Adafactor(model.parameters(), beta1=0.9), EMAModel(model.parameters())
        while True:
            model(torch.ones(8192, 2048, device="cuda", requires_grad=True)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            average.step(model.parameters())
    """
    fixes = [
        fix("offload_module", "Sequential", all_parameters=True, gradients=True, read_only=True, block_bytes=1),
        fix("offload_optimizer"),
        fix("offload_tensors", "training_utils.py", code="self.shadow_params = [p.clone()"),
    ]
    timeline = check(tmp_path, source, "--steps", 4, "--plan", write_plan(tmp_path, fixes)).report["timeline"]
    weights, passes, stepping, averaging = 256 * MIB, 2, 3, 2
    assert timeline["uploaded_bytes"] == pytest.approx((passes + stepping + averaging) * weights, rel=0.01)
    assert timeline["races"] == []


def test_activations_of_changing_shapes_pin_little_more_than_the_largest_step_needs(tmp_path):
    report = reporting(
        tmp_path, "check", "--gpu", "rtx4060", "--steps", 8, "--", PYTHON, PROGRAMS / "changing_shapes.py"
    ).report
    saved = 40 * 8300 * 1024 * 4  # the input of each layer
    assert saved <= report["host"]["pinned"] < 1.1 * saved and report["timeline"]["races"] == []
