"""Models load without their weights, and uploads and trackers send nothing."""

import json
import os
import subprocess
import urllib.request
from pathlib import Path
from types import SimpleNamespace

import pytest
from harness import MIB, PYTHON, check
from local_hub import LocalHub

LOADS = """
import json, os, sys
import diffusers, huggingface_hub, timm, torch, transformers, wandb
from torch.utils.tensorboard import SummaryWriter

folder, files = os.environ["MODELS"] + "/team", os.environ["FILES"]

def bytes_read():
    return int(open("/proc/self/io").readline().split()[1])

def on_gpu():
    return torch.cuda.memory_stats().get("requested_bytes.all.current", 0)

def from_url(url):
    model = transformers.BertModel(transformers.BertConfig.from_pretrained(f"{folder}/bert"))
    model.load_state_dict(torch.hub.load_state_dict_from_url(url))
    return model

auto = transformers.AutoModel.from_pretrained
cases = {
    "bert": lambda: auto("team/bert"),
    "sharded": lambda: auto("team/sharded"),
    "pickled": lambda: auto("team/pickled"),
    "legacy": lambda: from_url(files + "/team/legacy.pth"),
    "bert folder": lambda: auto(f"{folder}/bert"),
    "pickled folder": lambda: auto(f"{folder}/pickled"),
    "weightless folder": lambda: auto(f"{folder}/weightless"),
    "half": lambda: auto(f"{folder}/weightless", dtype=torch.float16),
    "pipeline": lambda: diffusers.DiffusionPipeline.from_pretrained("team/pipeline").unet,
    "bare pipeline": lambda: diffusers.DiffusionPipeline.from_pretrained(f"{folder}/bare-pipeline").unet,
    "resnet": lambda: timm.create_model("hf-hub:team/resnet", pretrained=True),
}
results = {}
for name, load in cases.items():
    read, before = bytes_read(), on_gpu()
    model = load().cuda()
    results[name] = {"read": bytes_read() - read, "gpu": on_gpu() - before}
    del model
print("RESULTS", json.dumps(results))

model = auto("team/bert").cuda()
model.push_to_hub("mine")
repo = huggingface_hub.create_repo("team/other", exist_ok=True).repo_id
huggingface_hub.upload_folder(repo_id=repo, folder_path=f"{folder}/bert")
huggingface_hub.ModelCard("---\\nlicense: mit\\n---\\ntext").push_to_hub(repo)
wandb.login(key="0" * 40)
wandb.init(project="dry", mode="online")
loss = model(torch.ones(1, 8, dtype=torch.long).cuda()).pooler_output.sum()
wandb.log({"loss": loss, "image": wandb.Image(torch.rand(3, 8, 8).cuda())})
wandb.finish()
with SummaryWriter("runs") as writer:
    writer.add_scalar("loss", loss, 0)
    writer.add_histogram("weights", model.embeddings.word_embeddings.weight, 0)
assert huggingface_hub.get_session().post(os.environ["HF_ENDPOINT"] + "/api/repos/create").status_code == 403
"""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    subprocess.run([PYTHON, Path(__file__).parent / "programs/make_models.py", root], check=True)
    return root


@pytest.fixture(scope="module", params=["", "seccomp"], ids=["default", "redirected"])
def run(request, models, tmp_path_factory):
    work = tmp_path_factory.mktemp("work")
    with LocalHub(models) as hub:
        environment = {
            "OOMLESS_SANDBOX": request.param,
            "HF_ENDPOINT": hub.url,
            "WANDB_BASE_URL": hub.url,
            "HF_HOME": str(work / "cache"),
            "TORCH_HOME": str(work / "torch"),
            "MODELS": str(models),
            "FILES": f"{hub.url}/files",
        }
        outcome = check(work, LOADS, "--gpu", "a100-40", env=environment)
    assert outcome.status == 0, outcome
    results = json.loads(outcome.stderr.split("RESULTS ")[1].splitlines()[0])
    return SimpleNamespace(outcome=outcome, results=results, hub=hub, work=work)


@pytest.mark.parametrize(
    "case", ["bert", "sharded", "pickled", "legacy", "bert folder", "pickled folder", "weightless folder"]
)
def test_every_form_of_a_model_takes_its_real_size(run, models, case):
    size = (models / "team/bert/model.safetensors").stat().st_size
    assert run.results[case]["gpu"] == pytest.approx(size, rel=0.001)


def test_other_libraries_and_dtypes(run, models):
    assert run.results["half"]["gpu"] == pytest.approx(run.results["bert"]["gpu"] / 2, rel=0.001)
    size = (models / "team/pipeline/unet/diffusion_pytorch_model.safetensors").stat().st_size
    assert run.results["pipeline"]["gpu"] == run.results["bare pipeline"]["gpu"] == pytest.approx(size, rel=0.001)
    size = (models / "team/resnet/model.safetensors").stat().st_size
    assert run.results["resnet"]["gpu"] == pytest.approx(size, rel=0.001)


def test_weights_are_neither_downloaded_nor_read(run):
    fetched = {name.split("/")[1] for name in run.hub.bytes_sent}
    assert fetched == {"bert", "sharded", "pickled", "legacy.pth", "pipeline", "resnet"}
    assert max(run.hub.bytes_sent.values()) < MIB / 8
    assert max(run.results[case]["read"] for case in ("bert folder", "pickled folder")) < 4 * MIB
    assert "Only the headers of" in run.outcome.stdout


def test_nothing_is_sent_and_no_cache_is_left(run):
    assert {method for method, _ in run.hub.requests} == {"GET", "HEAD"}
    assert sorted(path.name for path in run.work.iterdir()) == ["report.json", "train.py"]


def test_verify_gets_real_weights(models, tmp_path):
    source = """
    import os, torch
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    path = hf_hub_download("team/bert", "model.safetensors")
    assert open(path, "rb").read() == open(os.environ["MODELS"] + "/team/bert/model.safetensors", "rb").read()
    torch.save(load_file(path, device="cuda"), "copy.pt")
    assert 0.01 < torch.load("copy.pt")["embeddings.word_embeddings.weight"].std() < 0.03
    """
    with LocalHub(models) as hub:
        environment = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "cache"), "MODELS": str(models)}
        outcome = check(tmp_path, source, "--compute-all", env=environment)
    assert outcome.status == 0, outcome


def test_a_published_model(tmp_path):
    name = "distilbert/distilgpt2"
    hub = os.environ.get("HF_ENDPOINT", "https://huggingface.co")
    try:
        urllib.request.urlopen(f"{hub}/{name}/resolve/main/config.json", timeout=20).close()
    except OSError as error:
        pytest.skip(f"the Hub cannot be reached: {error}")
    source = f"""
    import transformers
    words = transformers.AutoTokenizer.from_pretrained("{name}")("Hello there", return_tensors="pt").to("cuda")
    transformers.AutoModelForCausalLM.from_pretrained("{name}").cuda()(**words)
    """
    outcome = check(tmp_path, source, "--gpu", "t4", env={"HF_HOME": str(tmp_path / "cache")})
    if outcome.status and "could not be reached" in outcome.stdout + outcome.stderr:
        pytest.skip("the Hub went away")
    assert outcome.status == 0, outcome
    assert outcome.device["breakdown"]["weights"] == pytest.approx(81_912_576 * 4, rel=0.03)
    assert not (tmp_path / "cache").exists()
