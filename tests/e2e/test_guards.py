"""A plan never changes the training silently, whatever the script does and however late it starts doing it."""

import functools
import re

import pytest
from harness import OLDER_PYTHONS, cases_in, run_cases
from plans import SCRIPTS, computed

FLAGS = ("--gpu", "a100-40", "--gpus", 2, "--compute-all")


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return run_cases(tmp_path_factory.mktemp("guards"), "guards.py", *FLAGS)


@pytest.fixture(scope="module")
def on_two_ranks(tmp_path_factory):
    return run_cases(tmp_path_factory.mktemp("rank_guards"), "rank_guards.py", *FLAGS, "--all-ranks")[0]


@pytest.mark.parametrize("name", cases_in("guards.py"))
def test_in_one_process(alone, name):
    outcome, results = alone
    assert results.get(name) == "passed", outcome


@pytest.mark.parametrize("name", cases_in("rank_guards.py"))
def test_on_two_ranks(on_two_ranks, name):
    assert re.findall(rf"CASE {name}: (.*)", on_two_ranks.stderr) == ["passed"] * 2, on_two_ranks


@pytest.fixture(scope="module")
def run_once(tmp_path_factory):
    return functools.cache(lambda program: run_cases(tmp_path_factory.mktemp("streamed"), program, *FLAGS))


@pytest.mark.parametrize(
    ("program", "name"),
    [
        (program, name)
        for program in ("streamed.py", "clipping.py", "staging.py", "model_forms.py", "frameworks.py")
        for name in cases_in(program)
    ],
)
def test_with_everything_streamed(run_once, program, name):
    outcome, results = run_once(program)
    assert results.get(name) == "passed", outcome
    assert outcome.report["timeline"]["races"] == []


@pytest.mark.parametrize("python", OLDER_PYTHONS)
def test_an_older_pytorch_sums_the_uses_of_a_cast_as_its_cache_does(tmp_path, python):
    (results,) = computed(tmp_path, [SCRIPTS / "random_plans.py", "cuda", 21261, 1, 21284, 21293, 9047], python=python)
    assert results["differing"] == [] and results["counts"]["autocast_cache_off acted"] >= 3


def test_random_scripts_under_random_plans(tmp_path):
    # Mixing rows behind a dead ReLU; `.data` assigned between autocast's uses, and undone in inference mode; a
    # cast that is used twice and differentiated twice.
    rare = (2897, 5362, 6160, 9047, 9361, 9758, 10188, 10474, 21284)
    (results,) = computed(tmp_path, [SCRIPTS / "random_plans.py", "cuda", 0, 200, *rare])
    assert results["differing"] == []
    fixes = ["recompute", "offload_activations", "offload_module", "offload_optimizer", "group_optimizer"]
    for name in (*fixes, "slice_call", "autocast_cache_off", "load_to_host", "offload_tensors"):
        assert results["counts"][f"{name} acted"] >= 3
    assert results["counts"]["slice_call gave_way"] >= 3 and results["counts"]["refused by PyTorch"] < 20


def test_random_ways_to_step_under_ddp(tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    first, second = computed(tmp_path, [*torchrun, SCRIPTS / "random_steps.py", 0, 25])
    assert first["differing"] == second["differing"] == []
    assert min(first["counts"][name] for name in ("shard_optimizer", "gradients_in_buckets")) >= 10


def test_random_ways_to_step_under_random_plans(tmp_path):
    (results,) = computed(tmp_path, [SCRIPTS / "random_steps.py", 0, 100])
    assert results["differing"] == []
    assert min(results["counts"][name] for name in ("group_optimizer", "offload_optimizer", "offload_module")) >= 10
