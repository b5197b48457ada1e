"""Several cards, on PyTorch's own distributed stack."""

import pytest
from harness import MIB, PROGRAMS, PYTHON, check, reporting, write_script
from plans import fix, write_plan

TORCHRUN = (PYTHON, "-m", "torch.distributed.run", "--standalone")

DDP = """
    import os, torch, torch.distributed as dist
    dist.init_process_group("nccl")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4096, 4096, bias=False).cuda())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    total, message = torch.ones((), device="cuda"), [f"from {dist.get_rank()}"]
    dist.all_reduce(total)
    dist.broadcast_object_list(message)
    print(f"sum {total.item()} {message[0]}\\n", end="")
    checkpoint = torch.empty(20 << 20, dtype=torch.uint8, device="cuda:0")
    while True:
        model(torch.randn(64, 4096, device="cuda")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
"""


@pytest.fixture(scope="module")
def sixteen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ddp")
    return reporting(
        folder, "check", "--show-output", "--", *TORCHRUN, "--nproc-per-node=16", write_script(folder, DDP)
    )


def test_two_processes_stand_for_sixteen(sixteen):
    assert sixteen.status == 0 and [device["index"] for device in sixteen.report["devices"]] == list(range(16))
    assert sixteen.stderr.count("sum 16.0 from 0") == 2
    assert "Rank 1 stood for ranks 1 to 15" in sixteen.stdout
    assert {device["breakdown"]["communication"] for device in sixteen.report["devices"]} == {64 * MIB}


def test_ddp_has_no_race_and_its_collectives_are_not_priced(sixteen):
    assert sixteen.report["timeline"]["races"] == [] and "1 collective" in " ".join(sixteen.stdout.split())


def test_what_ranks_leave_on_card_0(sixteen):
    first, second = sixteen.report["devices"][:2]
    (guest,) = first["guests"]
    assert (guest["copies"], guest["reserved"]) == (15, 20 * MIB) and not second["guests"]
    assert first["required"] - second["required"] >= 15 * (guest["context"] + 20 * MIB)


def test_spawned_ranks_shard_with_fsdp(tmp_path):
    source = """
        import torch, torch.distributed as dist
        from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
        from torch.distributed.fsdp.wrap import ModuleWrapPolicy

        def layers():
            return torch.nn.Sequential(*(torch.nn.Linear(4096, 4096, bias=False) for _ in range(4)))

        def work(rank, meeting):
            dist.init_process_group("nccl", init_method=meeting, rank=rank, world_size=8)
            torch.cuda.set_device(rank)
            policy = ModuleWrapPolicy({torch.nn.Linear})
            first = FullyShardedDataParallel(layers(), auto_wrap_policy=policy, device_id=rank)
            second = layers()
            for module in (*second, second):
                fully_shard(module)
            optimizers = [torch.optim.Adam(model.parameters()) for model in (first, second)]
            while True:
                second(first(torch.randn(64, 4096, device="cuda"))).sum().backward()
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()

        if __name__ == "__main__":
            import os
            torch.multiprocessing.spawn(work, ("file://" + os.path.abspath("meeting"),), nprocs=8)
    """
    outcome = check(tmp_path, source, "--gpus", 8, "--steps", 6)
    assert outcome.status == 0 and len(outcome.report["devices"]) == 8, outcome
    breakdown = outcome.report["devices"][7]["breakdown"]
    assert breakdown["optimizer"] == 2 * 512 * MIB // 8 and breakdown["communication"] >= 64 * MIB


def test_ranks_that_differ_are_all_run(tmp_path):
    source = """
        import torch, torch.distributed as dist
        dist.init_process_group("nccl")
        rank = dist.get_rank()
        torch.cuda.set_device(rank)
        size = torch.tensor(1 << 20, device="cuda")
        if rank > 0:
            dist.recv(size, rank - 1)
        if rank < 2:
            dist.send(size * 4, rank + 1)
        held = torch.empty(size.item(), device="cuda")
        dist.destroy_process_group()
    """
    outcome = reporting(tmp_path, "check", "--", *TORCHRUN, "--nproc_per_node", 3, write_script(tmp_path, source))
    assert [device["peak_allocated"] // MIB for device in outcome.report["devices"]] == [4, 16, 64], outcome
    assert "Every rank was run" in outcome.stdout


@pytest.mark.parametrize(("seed", "backend"), [(0, "nccl"), (5, "gloo")])
def test_ranks_that_pass_over_other_steps_keep_their_plan(tmp_path, seed, backend):
    plan = write_plan(tmp_path, [fix("shard_optimizer"), fix("gradients_in_buckets")])
    command = (*TORCHRUN, "--nproc-per-node=2", PROGRAMS / "rank_events.py", seed, backend)
    fast, full = (
        reporting(tmp_path, "check", "--show-output", "--plan", plan, *flags, "--", *command, whole=True, timeout=300)
        for flags in ((), ("--steps", 1000))
    )
    for outcome in (fast, full):
        assert outcome.status == 0 and outcome.report["timeline"]["races"] == [], outcome
        assert "SAVED 16787457" in outcome.stderr and "gave way" not in outcome.stderr, outcome
    assert fast.report["coverage"]["steps_passed_over"] > 50
    for quick, slow in zip(fast.report["devices"], full.report["devices"]):
        assert quick["required"] == pytest.approx(slow["required"], rel=0.01)
    assert fast.report["host"]["pinned"] == full.report["host"]["pinned"]


@pytest.mark.parametrize("from_start", [True, False])
def test_weights_are_offloaded_without_a_race_where_ddp_is_built_on_another_stream(tmp_path, from_start):
    source = """
        import torch, torch.distributed as dist
        dist.init_process_group("nccl")
        torch.cuda.set_device(dist.get_rank())
        layers = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024, bias=False) for _ in range(4))).cuda()
        with torch.cuda.stream(torch.cuda.Stream()):  # as Lightning does
            model = torch.nn.parallel.DistributedDataParallel(layers)
        for _ in range(2):
            model(torch.ones(8, 1024, device="cuda")).sum().backward()
    """
    plan = write_plan(tmp_path, [fix("offload_module", "Sequential", all_parameters=True, from_start=from_start)])
    command = (*TORCHRUN, "--nproc-per-node=2", write_script(tmp_path, source))
    outcome = reporting(tmp_path, "check", "--plan", plan, "--", *command)
    assert outcome.report["timeline"]["races"] == [] and outcome.report["host"]["pinned"] >= 32 * MIB, outcome


def test_a_step_that_meets_other_ranks_is_run_on_all(tmp_path):
    source = """
        import torch, torch.distributed as dist
        dist.init_process_group("nccl")
        torch.cuda.set_device(dist.get_rank())

        class Agreeing(torch.optim.Optimizer):
            def step(self):
                for weight in self.param_groups[0]["params"]:
                    dist.all_reduce(torch.ones(1, device="cuda"))
                    for _ in range(10):
                        weight.data.add_(weight.grad)

        model = torch.nn.Sequential(*(torch.nn.Linear(512, 512, bias=False) for _ in range(64))).cuda()
        optimizer = Agreeing(model.parameters(), {})
        for step in range(40):
            model(torch.randn(4096 if (step, dist.get_rank()) == (20, 1) else 512, 512, device="cuda")).sum().backward()
            optimizer.step()
            total = torch.tensor([step], device="cuda")
            dist.all_reduce(total)
            assert total.item() == 2 * step
    """
    command = (*TORCHRUN, "--nproc-per-node=2", write_script(tmp_path, source))
    outcome = reporting(tmp_path, "check", "--", *command, whole=True, timeout=300)
    assert outcome.status == 0 and outcome.report["coverage"]["steps_passed_over"] > 10, outcome


def test_two_ranks_on_one_card_are_refused(tmp_path):
    source = """
        import os, torch, torch.distributed as dist
        rank = int(os.fork() > 0)
        dist.init_process_group("nccl", init_method="file://" + os.path.abspath("meeting"), rank=rank, world_size=2)
        dist.all_reduce(torch.ones(1, device="cuda"))
    """
    outcome = check(tmp_path, source, "--gpus", 1)
    assert outcome.status == 3 and "Duplicate GPU detected" in outcome.stderr, outcome


def test_lightning_validates_saves_and_resumes(tmp_path):
    source = """
        import os, lightning, torch

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer, self.decoder = torch.nn.Linear(1024, 1024), torch.nn.Upsample(scale_factor=64)

            def training_step(self, batch):
                return self.layer(batch).mean()

            def validation_step(self, batch):
                self.decoder(batch[None, None].repeat(1, 1, 4, 1))  # 256 MiB

            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters())

        saving = lightning.pytorch.callbacks.ModelCheckpoint("saved", save_last=True)
        trainer = lightning.Trainer(devices=4, strategy="ddp", max_epochs=99, callbacks=saving)
        loaders = (torch.utils.data.DataLoader(torch.randn(size, 1024), batch_size=4) for size in (16 * 14, 16))
        trainer.fit(Model(), *loaders, ckpt_path="saved/last.ckpt" if os.path.exists("saved") else None)
    """
    outcome = check(tmp_path, source, "--gpus", 4, "--resume")
    assert outcome.status == 0 and len(outcome.report["devices"]) == 4, outcome
    assert outcome.report["coverage"]["seen"] == ["train", "validation", "save", "resume"]
    assert outcome.device["phase_peaks"]["validation"] == outcome.device["peak_allocated"] > 256 * MIB
    assert not (tmp_path / "saved").exists()


def test_accelerate_runs_until_validation(tmp_path):
    source = """
        import accelerate, torch
        accelerator = accelerate.Accelerator(gradient_accumulation_steps=4)
        model = torch.nn.Linear(1024, 1024)
        model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
        for batch in range(1, 10_000):
            with accelerator.accumulate(model):
                accelerator.backward(model(torch.randn(8, 1024, device="cuda")).mean())
                optimizer.step()
                optimizer.zero_grad()
            if batch % 40 == 0 and accelerator.is_main_process:
                with torch.no_grad():
                    model.module.eval()(torch.randn(65536, 1024, device="cuda"))
                model.train()
            accelerator.wait_for_everyone()
    """
    launcher = (
        PYTHON,
        "-m",
        "accelerate.commands.launch",
        "--multi_gpu",
        "--num_processes",
        4,
        "--main_process_port",
        29731,
    )
    outcome = reporting(tmp_path, "check", "--until", "validation", "--", *launcher, write_script(tmp_path, source))
    assert outcome.status == 0 and "validation" in outcome.report["coverage"]["seen"], outcome
    first, *others = (device["peak_allocated"] // MIB for device in outcome.report["devices"])
    assert first > 512 > max(others) and len(others) == 3
