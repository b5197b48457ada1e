"""Scripts on two ranks that break what a fix assumes. Each must train as it does without a plan."""

import contextlib
import os
import warnings

import cases
import torch
import torch.distributed as dist
from comparing import fix, same, steps
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.optim import ZeroRedundancyOptimizer

WIDTH = 8
SHARD = fix("shard_optimizer")


def layers():
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH)) for _ in range(2))
    )


def replicated(root):
    model = nn.parallel.DistributedDataParallel(root(blocks=layers()).cuda(), [dist.get_rank()])
    torch.manual_seed(dist.get_rank())
    return model


def loss_of(model):
    return model(torch.randn(4, WIDTH, device="cuda")).square().mean()


def case_gradients_that_are_kept_past_zero_grad():
    def train(root):
        model = replicated(root)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(4):
            loss_of(model).backward()
            kept = [p.grad if index % 2 else p.grad.detach() for index, p in enumerate(model.parameters())]
            optimizer.zero_grad()
            loss_of(model).backward()
            for parameter, gradient in zip(model.parameters(), kept):
                parameter.grad.mul_(0.1).add_(gradient)
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict()

    assert "keeps gradients" in same(train, fix("gradients_in_buckets")).gave_way["gradients_in_buckets"]


def case_buckets_and_weights_in_host_memory():
    def train(root):
        model = replicated(root)
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        for _ in range(4):
            with model.no_sync():
                loss_of(model).backward()
            loss_of(model).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            gradient = next(model.parameters()).grad.data_ptr()
            optimizer.zero_grad()
        segments = torch.cuda.memory_snapshot()
        on_card.append(any(0 <= gradient - one["address"] < one["total_size"] for one in segments))
        return model.state_dict()

    on_card, weights = [], fix("offload_module", "Root", all_parameters=True, read_only=True, min_bytes=1)
    outcome = same(train, fix("gradients_in_buckets", on_host=True), weights, SHARD)
    assert (on_card, outcome.gave_way) == ([True, False], {})


def case_steps_that_stop_being_synchronised():
    def train(root):
        model = replicated(root)
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        for step in range(5):
            with model.no_sync() if step >= 2 else contextlib.nullcontext():
                optimizer.zero_grad()
                loss_of(model).backward()
            optimizer.step()
        return model.state_dict(), optimizer.state_dict()["state"]

    outcome = same(train, SHARD, fix("gradients_in_buckets"), fix("offload_optimizer", group_bytes=1))
    assert "shard_optimizer" in outcome.acted and "different gradients" in outcome.gave_way["shard_optimizer"]


def case_state_that_changes_the_weights_outside_a_step():
    def train(root):
        model = replicated(root)
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        for _ in range(2):
            steps(model, optimizer, lambda _: loss_of(model), 2)
            for parameter in model.parameters():
                parameter.data.lerp_(optimizer.state[parameter]["exp_avg"], 0.1)
        return model.state_dict()

    outcome = same(train, SHARD)
    assert (outcome.acted, outcome.gave_way) == ({"shard_optimizer"}, {})


def case_an_optimizer_of_unknown_habits_is_not_sharded():
    class Averaging(torch.optim.SGD):
        def step(self):
            super().step()
            for parameter in self.param_groups[0]["params"]:
                self.state[parameter].setdefault("mean", parameter.detach().clone()).lerp_(parameter.detach(), 0.5)

    def train(root):
        model = replicated(root)
        optimizer = Averaging(model.parameters(), 0.1)
        return steps(model, optimizer, lambda _: loss_of(model)), optimizer.state_dict()["state"]

    assert "Averaging" in same(train, SHARD).gave_way["shard_optimizer"]


def case_an_optimizer_that_is_sharded_already():
    def train(root):
        model = replicated(root)
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01)
        return steps(model, optimizer, lambda _: loss_of(model))

    assert "hold different parameters" in same(train, SHARD).gave_way["shard_optimizer"]


def _under_fsdp(wrap, blocks="Root.blocks"):
    def train(root):
        model = wrap(root(blocks=layers()).cuda())
        torch.manual_seed(dist.get_rank())
        losses, _ = steps(nn.Identity(), torch.optim.AdamW(model.parameters(), 0.01), lambda _: loss_of(model))
        return losses, [getattr(parameter, "_local_tensor", parameter) for parameter in model.parameters()]

    assert "recompute" in same(train, fix("recompute", blocks + ".{0..1}"), fix("offload_optimizer")).acted
    assert "FSDP" in same(train, fix("recompute", blocks)).gave_way["recompute"]
    assert same(train, fix("offload_activations", blocks, min_bytes=1)).acted == {"offload_activations"}


def case_weights_that_fsdp_frees():
    def wrap(model):
        for index, block in enumerate(model.blocks):
            model.blocks[index] = FullyShardedDataParallel(block)
        return FullyShardedDataParallel(model)

    _under_fsdp(wrap)


def case_weights_that_fsdp2_frees():
    def wrap(model):
        for part in (*model.blocks, model):
            dist.fsdp.fully_shard(part)
        return model

    _under_fsdp(wrap, "FSDPRoot.blocks")


def main(rank):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", init_method=f"file://{os.path.abspath('rendezvous')}", rank=rank, world_size=2)
    cases.run(globals())
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
