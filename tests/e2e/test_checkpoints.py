"""A virtual checkpoint costs neither disk nor memory, and its small values are true."""

import json

import pytest
from harness import GIB, MIB, check

SOURCE = """
import io, json, os, resource
import accelerate, lightning, numpy, safetensors, safetensors.torch, torch

def state():
    return {"weight": torch.randn(2**28, device="cuda"), "step": torch.tensor(7, device="cuda"),
            "layer": torch.randn(2**21, device="cuda"),
            "table": torch.arange(2**19), "measured": torch.from_numpy(numpy.full(2**19, 0.25))}

def through_memory(saved, path):
    buffer = io.BytesIO()
    torch.save(saved, buffer)
    with open(path, "wb") as file:
        file.write(buffer.getvalue())

def by_slices(path):
    with safetensors.safe_open(path, "pt", device=0) as file:
        assert file.metadata() == {"epoch": "2"}
        return {**safetensors.torch.load_file(path), "weight": file.get_slice("weight")[:]}

cases = {
    "torch": (torch.save, torch.load),
    "to host": (torch.save, lambda path: torch.load(path, map_location="cpu")),
    "mmap": (torch.save, lambda path: torch.load(path, mmap=True)),
    "buffer": (through_memory, torch.load),
    "old format": (lambda *both: torch.save(*both, _use_new_zipfile_serialization=False), torch.load),
    "safetensors": (safetensors.torch.save_file, safetensors.torch.load_file),
    "slices": (lambda *both: safetensors.torch.save_file(*both, {"epoch": "2"}), by_slices),
}
results = {}
for name, (save, load) in cases.items():
    save(state(), "state.ckpt")
    loaded = load("state.ckpt")
    results[name] = {
        "disk": os.stat("state.ckpt").st_size,
        "gpu": torch.cuda.memory_allocated(),
        "shape": list(loaded["weight"].shape),
        "values": [loaded[key].flatten()[-1].item() for key in ("step", "table", "measured")],
    }
    del loaded

accelerator = accelerate.Accelerator()
model = torch.nn.Linear(8192, 8192)
model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
def step():
    accelerator.backward(model(torch.ones(1, 8192, device="cuda")).sum())
    optimizer.step()
step(), accelerator.save_state("state"), step(), accelerator.load_state("state")
results["accelerate"] = {
    "disk": sum(entry.stat().st_size for entry in os.scandir("state")),
    "step": optimizer.state[model.weight]["step"].item(),
}

class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8192, 8192)
    def training_step(self, batch):
        return self.layer(batch).sum()
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

def fit(steps, **options):
    trainer = lightning.Trainer(max_steps=steps, logger=False, enable_progress_bar=False, enable_checkpointing=False)
    trainer.fit(Module(), torch.utils.data.DataLoader(torch.ones(2, 8192)), **options)
    return trainer
fit(2).save_checkpoint("last.ckpt")
(moments, _) = fit(3, ckpt_path="last.ckpt").optimizers[0].state.values()
results["lightning"] = {"disk": os.stat("last.ckpt").st_size, "step": moments["step"].item()}

shared = torch.ones(4)
for bad in ({"a": shared, "b": shared}, {"a": torch.ones(2, 2).t()}):
    try:
        safetensors.torch.save_file(bad, "bad")
    except (RuntimeError, ValueError) as error:
        results.setdefault("errors", []).append(str(error))
results["resident"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
print("RESULTS", json.dumps(results))
"""


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    outcome = check(tmp_path_factory.mktemp("work"), SOURCE, "--gpu", "a100-40")
    assert outcome.status == 0, outcome
    return json.loads(outcome.stderr.split("RESULTS ")[1].splitlines()[0])


@pytest.mark.parametrize("case", ["torch", "to host", "mmap", "buffer", "old format", "safetensors", "slices"])
def test_only_known_values_are_stored(results, case):
    result = results[case]
    assert result["disk"] < 9 * MIB
    assert result["shape"] == [2**28]
    assert result["values"] == [7, 2**19 - 1, 0.25]
    assert result["gpu"] // GIB == (0 if case in ("to host", "safetensors") else 1)


@pytest.mark.parametrize(("library", "step"), [("accelerate", 1), ("lightning", 3)])
def test_a_trainer_resumes_at_its_true_step(results, library, step):
    assert results[library]["disk"] < MIB
    assert results[library]["step"] == step


def test_the_librarys_own_errors_stay(results):
    sharing, layout = results["errors"]
    assert "share memory" in sharing
    assert "non contiguous" in layout


def test_no_checkpoint_becomes_resident(results):
    assert results["resident"] < 1.75 * GIB  # the libraries take about half of it; one checkpoint would add 1 GiB


def test_weights_are_converted_on_their_way_to_the_card_without_being_touched(tmp_path):
    source = """
    import resource, torch
    torch.ones(1).cuda()
    model = torch.nn.Linear(2**14, 2**15)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    model.to("cuda", torch.bfloat16)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 2**18  # KiB; the weights have 1 GiB

    model.cpu(), model.cuda()
    moments = [torch.randn(2**21, device="cuda") for _ in range(128)]
    torch.save(moments, "moments.pt")
    torch.load("moments.pt")
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 2**18
    """
    outcome = check(tmp_path, source)
    assert outcome.status == 0, outcome
