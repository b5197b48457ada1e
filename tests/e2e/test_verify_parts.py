"""`oomless verify` on a run that is too large to compute."""

import json

import pytest
from harness import OLDER_PYTHONS, PYTHON, reporting, write_script

TRAIN = """
    import sys, torch
    from torch import nn

    IMAGE, TEXT = (2**18, 2**14) if "deep" in sys.argv else (2**26, 2**22)

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.up, self.down = nn.LayerNorm(256), nn.Linear(256, 512), nn.Linear(512, 256)
            nn.init.zeros_(self.down.weight)

        def forward(self, image, text, positions):
            both = self.norm(torch.cat([text, image], 1) + positions)
            return image + self.down(nn.functional.dropout(self.up(both).relu()))[:, text.shape[1] :]

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks, self.head = nn.ModuleList(Block() for _ in range(4)), nn.Linear(256, 256)
            self.decoder = nn.Linear(256, 3)

        def forward(self, image, text):
            for block in self.blocks:
                image = block(image, text, positions=torch.randn(IMAGE + TEXT, 256, device="cuda"))
            return self.head(image)

    if "faulty" in sys.argv:
        from oomless.residency.transfers import Transfers
        upload, upload_all = Transfers.upload, Transfers.upload_all
        Transfers.upload_all = lambda self, sources, *rest: upload_all(self, [one.flip(0) for one in sources], *rest)
        Transfers.upload = lambda self, source, *rest: upload(self, source.flip(0), *rest)
    if "clocked" in sys.argv:
        import time
        Block.forward = lambda self, image, text, positions: self.norm(image) * (time.time_ns() % 1009 + 1)

    net = Net()
    if "deep" in sys.argv:
        net.head = nn.Sequential(*(nn.Sequential(nn.Linear(256, 2**14), nn.Linear(2**14, 256)) for _ in range(12)))
    net.cuda()
    optimizer = torch.optim.Adam(net.parameters())
    warm_up = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 100)
    while True:
        net(torch.randn(1, IMAGE, 256, device="cuda"), torch.randn(1, TEXT, 256, device="cuda")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
"""

CUT = {"ranks": {"0": 3}, "inputs": {"0": 1}, "outputs": {"0": 1}, "elements": 2**30}
FIXES = [
    {"id": "recompute", "class": "exact", "target": "Net.blocks.{0..2}"},
    {"id": "offload_activations", "class": "exact", "target": "Net.blocks.3"},
    {"id": "slice_call", "class": "rounding", "target": "Net.head", "options": CUT},
    {"id": "offload_optimizer", "class": "exact", "target": "*"},
]


def verified(folder, fixes, *flags, mode="plain", python=PYTHON):
    (folder / "plan.json").write_text(json.dumps({"format": 1, "fixes": fixes}))
    outcome = reporting(folder, "verify", *flags, "--", python, write_script(folder, TRAIN), mode)
    return outcome, {part["name"]: part for part in outcome.report.get("parts", ())}


def test_each_kind_of_block_is_computed_alone(tmp_path):
    outcome, parts = verified(tmp_path, FIXES)
    assert outcome.status == 0 and "Equal in each part" in outcome.stdout, outcome
    assert {name: part["fixes"] for name, part in parts.items()} == {
        "Net.blocks.0": ["recompute"],
        "Net.blocks.3": ["offload_activations"],
        "Net.head": ["slice_call"],
        "Adam": ["offload_optimizer"],
    }
    assert all(fix["tested"] for fix in outcome.report["fixes"])
    assert parts["Net.blocks.0"]["modules"] == [f"Net.blocks.{index}" for index in range(3)]
    image, text, positions = parts["Net.blocks.0"]["shapes"]
    assert image[2] == 256 and image[1] + text[1] == positions[0] < 2**17


def test_a_deep_stack_is_tested_through_one_of_its_blocks(tmp_path):
    outcome, parts = verified(tmp_path, [{**FIXES[0], "target": "Net.head"}], mode="deep")
    assert outcome.status == 0 and list(parts) == ["Net.head.0"], outcome
    assert parts["Net.head.0"]["modules"] == [f"Net.head.{index}" for index in range(12)]


@pytest.mark.parametrize("python", OLDER_PYTHONS[-1:] or [PYTHON])
def test_a_fault_in_a_fix_is_caught(tmp_path, python):
    outcome, parts = verified(tmp_path, FIXES, "--parts", mode="faulty", python=python)
    assert outcome.status == 1, outcome
    assert {name for name, part in parts.items() if not part["equal"]} == {"Net.blocks.3", "Adam"}


def test_what_could_not_be_tested_is_not_called_equal(tmp_path):
    fixes = [{**FIXES[0], "target": "Net.{blocks.0,decoder}"}]
    outcome, parts = verified(tmp_path, fixes, "--parts", mode="clocked")
    assert outcome.status == 2 and not outcome.report["equal"], outcome
    assert parts["Net.blocks.0"]["problem"] == "it does not repeat by itself"
    assert "recompute of Net.decoder: not tested" in outcome.stdout


OWN_UPDATES = """
    import sys, torch
    from torch import nn

    class Net(nn.Sequential): pass
    net = Net(*(nn.Sequential(nn.Linear(64, 64), nn.GELU()) for _ in range(3))).cuda()
    optimizer = torch.optim.AdamW(net.parameters())

    def update(weight):
        weight.data.sub_(weight.grad, alpha=0.1)
        weight.grad = None

    def step(self):
        for weight in self.param_groups[0]["params"]:
            update(weight)

    if "bound" in sys.argv:
        optimizer.step = step.__get__(optimizer)
    for weight in net.parameters() if "hooked" in sys.argv else ():
        weight.register_post_accumulate_grad_hook(update)
    if "faulty" in sys.argv:
        net[0][0].bias.register_hook(lambda gradient: gradient * 1.5)
    for _ in range(300):
        net(torch.randn(8, 64, device="cuda")).square().mean().backward()
        if "bound" in sys.argv:
            optimizer.step()
    sys.exit("verify has not stopped the run")
"""


def verified_with_own_updates(folder, way, *flags):
    fixes = [{"id": "recompute", "class": "exact", "target": "Net.{0..2}"}]
    (folder / "plan.json").write_text(json.dumps({"format": 1, "fixes": fixes}))
    return reporting(folder, "verify", *flags, "--", PYTHON, write_script(folder, OWN_UPDATES, "own.py"), way)


@pytest.mark.parametrize("way", ["bound", "hooked"])
def test_the_run_ends_although_the_optimizers_own_step_is_never_called(tmp_path, way):
    outcome = verified_with_own_updates(tmp_path, way, "--parts")
    assert outcome.status == 0 and outcome.report["bitwise"], outcome


def test_a_run_with_a_step_of_its_own_is_compared_whole(tmp_path):
    outcome = verified_with_own_updates(tmp_path, "bound", "--steps", 3)
    assert outcome.status == 0 and outcome.report["bitwise"] and outcome.report["parts"] is None, outcome
    outcome = verified_with_own_updates(tmp_path, "bound", "--steps", 3, "--against", f"{PYTHON} own.py bound faulty")
    assert outcome.status == 1 and "Net.0.0.bias" in {one["name"] for one in outcome.report["differences"]}, outcome
