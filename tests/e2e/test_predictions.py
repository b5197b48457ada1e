"""Each fix saves memory, and the planner foresees how much. A fix that did nothing would leave its run too large."""

import pytest
from harness import OLDER_PYTHONS, PROGRAMS, PYTHON, oomless, reporting, write_script
from plans import CONTRACT, fix, write_plan

TWO_RANKS = ("-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2)
# The script, the card's size, and the fixes that its plan must have.
CASES = [
    ("cheap_activations", "4GiB", {"recompute"}),
    ("saved_products", "8GiB", {"offload_activations"}),
    ("frozen_weights_that_move_late", "6GiB", {"offload_module"}),
    ("trained_weights", "6GiB", {"offload_module", "offload_optimizer"}),
    ("weights_of_a_stateless_optimizer", "2GiB", {"offload_module"}),
    ("gradients_of_casts", "6GiB", {"offload_module", "offload_optimizer"}),
    ("optimizer_temporaries", "7.25GiB", {"group_optimizer"}),
    ("an_average", "5GiB", {"offload_tensors"}),
    ("grown_state", "3.5GiB", {"offload_tensors", "offload_optimizer"}),
    ("a_checkpoint", "5GiB", {"load_to_host"}),
    ("cached_casts", "5GiB", {"autocast_cache_off"}),
    ("replicas", "11GiB", {"gradients_in_buckets", "shard_optimizer"}),
    ("replicas_that_clear_gradients_late", "12GiB", {"gradients_in_buckets"}),
    ("one_huge_tensor", "6GiB", {"slice_call"}),
    ("huge_tensors_beside_large_weights", "8GiB", {"slice_call"}),
    ("attention", "6GiB", {"attention_rows"}),
    ("compiled", "8GiB", {"recompute_compiled"}),
    ("compiled_weights", "6GiB", {"offload_module", "offload_optimizer"}),
    ("gaps", "3.25GiB", {"allocator_settings"}),
]
# Before 2.9, casts and fake tensors take another way through the recorder. Attention has other kernels too.
ON_OLDER_PYTORCH = ("gradients_of_casts", "compiled", "attention")


def test_every_fix_has_a_case():
    assert set().union(*(fixes for _, _, fixes in CASES)) == set(CONTRACT)


@pytest.mark.parametrize(("name", "memory", "fixes"), CASES, ids=[case[0] for case in CASES])
def test_the_predicted_peak_is_the_virtual_runs(tmp_path, name, memory, fixes):
    assert_foreseen(tmp_path, PYTHON, name, memory, fixes)


def test_slices_wait_on_the_host_where_a_call_has_no_room_beside_its_argument_and_result(tmp_path):
    fixes = assert_foreseen(tmp_path, PYTHON, "huge_arguments", "5.5GiB", {"slice_call"})
    assert any(one["options"].get("offload") for one in fixes if one["id"] == "slice_call")


def test_the_smallest_weights_of_a_large_model_stay_on_the_card(tmp_path):
    fixes = assert_foreseen(tmp_path, PYTHON, "many_small_weights", "2GiB", {"offload_module"}, error=0.1)
    assert [one["options"].get("min_bytes") for one in fixes if one["id"] == "offload_module"] == [2**20]


def test_what_compiled_graphs_save_is_foreseen_to_within_one_tensor(tmp_path):
    assert_foreseen(tmp_path, PYTHON, "compiled_products", "8GiB", {"offload_activations"}, error=0.1)


def test_no_trial_is_spent_on_a_budget_that_the_compiler_ignores_beside_large_weights(tmp_path):
    command = (PYTHON, PROGRAMS / "one_need_each.py", "compiled_casts")
    outcome = reporting(tmp_path, "fit", "--gpu", "3090", "--memory", "7.5GiB", "--steps", 3, "--", *command)
    assert outcome.status == 0 and outcome.report["trials"] == 1, outcome


@pytest.mark.parametrize("python", OLDER_PYTHONS[:1])
@pytest.mark.parametrize("case", [case for case in CASES if case[0] in ON_OLDER_PYTORCH], ids=lambda case: case[0])
def test_an_older_pytorch_gets_the_same_plan(tmp_path, python, case):
    assert_foreseen(tmp_path, python, *case)


@pytest.mark.parametrize("python", [PYTHON, *OLDER_PYTHONS[:1]])
def test_the_compiler_keeps_the_same_tensors_every_time(tmp_path, python):
    source = """
        import torch
        from torch import nn
        from torch._dynamo.backends.common import aot_autograd
        from torch._functorch.partitioners import min_cut_rematerialization_partition

        graphs = set()

        def keep(graph, _):
            graphs.add(graph.code)
            return graph

        backend = aot_autograd(fw_compiler=keep, partition_fn=min_cut_rematerialization_partition)
        model = nn.Sequential(*(layer for _ in range(6) for layer in (nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 8))))
        for _ in range(6):
            torch._dynamo.reset()
            torch.compile(model, backend=backend)(torch.ones(512, 8))
        print("graphs", len(graphs))
    """
    plan = write_plan(tmp_path, [fix("recompute_compiled", budget=0.5) | {"class": "rounding"}])
    outcome = oomless("run", "--plan", plan, "--", python, write_script(tmp_path, source), cwd=tmp_path)
    assert outcome.status == 0 and outcome.stdout == "graphs 1\n", outcome


def assert_foreseen(tmp_path, python, name, memory, fixes, error=0.03):
    launcher = TWO_RANKS if name.startswith("replicas") else ()
    command = (python, *launcher, PROGRAMS / "one_need_each.py", name)
    outcome = reporting(tmp_path, "fit", "--gpu", "3090", "--memory", memory, "--steps", 3, "--", *command)
    assert outcome.status == 0 and outcome.report["unplanned_required"] > outcome.device["capacity"], outcome
    plan = outcome.report["plan"]
    assert fixes <= {one["id"] for one in plan["fixes"]} and len(plan["fixes"]) <= 15, outcome
    assert plan["predicted_peak_allocated"] == pytest.approx(outcome.device["peak_allocated"], rel=error), outcome
    assert outcome.report["timeline"]["races"] == []
    return plan["fixes"]
