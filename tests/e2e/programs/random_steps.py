"""Steps PyTorch's optimizers in the many ways that scripts do, with and without a random plan.

python random_steps.py FIRST-SEED COUNT [SEED...], under `check --compute-all`. It prints the seeds whose runs differ.
Under torchrun the model is wrapped in DDP.
"""

import collections
import copy
import json
import os
import random
import sys
import traceback
import warnings

import torch
import torch.distributed as dist
from comparing import fix, same
from torch import nn, optim

WIDTH, STEPS = 4, 4
RANK, HAS_RANKS = int(os.environ.get("RANK", 0)), "RANK" in os.environ
OPTIONS = {
    "Adadelta": [{}, {"foreach": False}],
    "Adafactor": [{}, {"foreach": True}],
    "Adagrad": [{}, {"initial_accumulator_value": 0.5}],
    "Adam": [{}, {"amsgrad": True}, {"fused": True}, {"capturable": True}, {"maximize": True, "weight_decay": 0.1}],
    "AdamW": [{}, {"foreach": False}, {"fused": True}],
    "Adamax": [{}],
    "ASGD": [{}],
    "NAdam": [{}],
    "RAdam": [{}],
    "RMSprop": [{"momentum": 0.5, "centered": True}],
    "Rprop": [{}],
    "SGD": [{}, {"momentum": 0.9, "nesterov": True}, {"momentum": 0.9, "fused": True}],
}
CALLS = ("plain", "closure", "closure by name", "no closure by name", "scaler", "in a gradient hook", "wrapped")
HABITS = (
    *("two groups", "late group", "two optimizers", "scheduler", "step hooks", "zero in place", "clip", "accumulate"),
    *("unused layer", "own subclass", "copy the optimizer", "resume", "step twice", "state to the host and back"),
    *("model to the host and back", "new optimizer", "clear the state"),
)


class Lookahead(optim.Optimizer):
    """It shares the groups and the state of another, and has no `__init__` of PyTorch's."""

    def __init__(self, inner):
        self.inner, self.slow = inner, {}
        self.param_groups, self.defaults = inner.param_groups, inner.defaults

    def step(self):
        self.inner.step()
        for weight in (weight for group in self.inner.param_groups for weight in group["params"]):
            weight.data.copy_(self.slow.setdefault(weight, weight.data.clone()).lerp_(weight.data, 0.5))


class Head(nn.Linear):
    is_used = True

    def forward(self, x):
        return super().forward(x) if self.is_used else x


def draw_fixes(draw):
    streamed = {"all_parameters": True, "min_bytes": 1, "read_only": draw.random() < 0.7}
    fixes = [
        fix("offload_module", "Root", gradients=draw.random() < 0.7 and not HAS_RANKS, block_bytes=100, **streamed)
    ]
    fixes *= draw.random() < 0.6
    fixes += [fix("recompute", "Root.body.{0..1}")] * (draw.random() < 0.3)
    if HAS_RANKS:
        fixes += [fix("shard_optimizer")] * (draw.random() < 0.7)
        fixes += [fix("gradients_in_buckets", on_host=draw.random() < 0.5)] * (draw.random() < 0.7)
    on_disk = {"disk": ".", "disk_share": 0.7, "min_bytes": 1}
    return fixes + draw.choice(
        [[], [fix("group_optimizer", group_bytes=1)]]
        + [[fix("offload_optimizer", group_bytes=100, **more)] for more in ({}, {"share": 0.5}, on_disk)]
    )


def training(kind, options, call, habits):
    def make(parameters):
        base = getattr(optim, kind)
        groups = [{"params": parameters[:2], "lr": 0.02}, {"params": parameters[2:]}]
        made = (type("Own", (base,), {}) if "own subclass" in habits else base)(
            groups if "two groups" in habits and len(parameters) > 2 else parameters, lr=0.01, **options
        )
        if "step hooks" in habits:
            made.register_step_pre_hook(lambda *_: seen.append(parameters[0].detach().clone()))
            made.register_step_post_hook(lambda *_: seen.append(parameters[0].detach().clone()))
        return made

    def step_in_hook(optimizer):
        def hook(_):
            optimizer.step()
            optimizer.zero_grad()

        return hook

    def move_state(optimizer, device):
        for state in optimizer.state.values():
            state.update({key: value.to(device) for key, value in state.items() if key != "step" and value.dim()})

    def train(root):
        seen.clear()
        body = nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(2)))
        model = root(body=body, head=Head(WIDTH, WIDTH)).cuda()
        run = model
        if HAS_RANKS:
            run = nn.parallel.DistributedDataParallel(model, find_unused_parameters="unused layer" in habits)
        parameters, scaler = list(model.parameters()), torch.amp.GradScaler(init_scale=64)
        late = parameters[-1:] if "late group" in habits and call != "in a gradient hook" else []
        early = parameters[: len(parameters) - len(late)]
        if call == "in a gradient hook":
            optimizers = [make([parameter]) for parameter in early]
            for parameter, optimizer in zip(early, optimizers):
                parameter.register_post_accumulate_grad_hook(step_in_hook(optimizer))
        else:
            optimizers = [make(part) for part in ((early[:2], early[2:]) if "two optimizers" in habits else (early,))]
        schedulers = [optim.lr_scheduler.ExponentialLR(one, 0.5) for one in optimizers if "scheduler" in habits]
        wrapper = Lookahead(optimizers[0])

        def passes():
            model.zero_grad(set_to_none="zero in place" not in habits)
            model.head.is_used = "unused layer" not in habits or step % 2 == 1
            for is_last in (False, True) if "accumulate" in habits else (True,):
                run.require_backward_grad_sync = is_last
                loss = run(torch.randn(6, WIDTH, device="cuda") + RANK).square().mean()
                (scaler.scale(loss * (float("inf") if step == 1 else 1)) if call == "scaler" else loss).backward()
            if "clip" in habits:
                for one in optimizers if call == "scaler" else ():
                    scaler.unscale_(one)
                nn.utils.clip_grad_norm_(parameters, 0.1)
            seen.append(loss.detach())
            return loss

        for step in range(STEPS):
            if step == 2 and late:
                optimizers[-1].add_param_group({"params": late})
                schedulers.clear()
            if not call.startswith("closure"):
                passes()
            for optimizer in [] if call == "in a gradient hook" else optimizers:
                if call == "scaler":
                    scaler.step(optimizer)
                elif call == "closure":
                    seen.append(optimizer.step(passes))
                elif call.endswith("by name"):
                    seen.append(optimizer.step(closure=passes if call == "closure by name" else None))
                else:
                    (wrapper if call == "wrapped" and optimizer is wrapper.inner else optimizer).step()
                if "step twice" in habits and call != "scaler":
                    optimizer.step()
            if call == "scaler":
                scaler.update()
            for scheduler in schedulers:
                scheduler.step()
            if step == 2:
                between_steps(model, optimizers)
        return [*seen, model.state_dict(), [optimizer.state_dict()["state"] for optimizer in optimizers]]

    def between_steps(model, optimizers):
        if "state to the host and back" in habits:
            for device in ("cpu", "cuda"):
                move_state(optimizers[0], device)
        if "model to the host and back" in habits and not HAS_RANKS:
            model.cpu().cuda()
        if "copy the optimizer" in habits:
            seen.append(copy.deepcopy(optimizers[0]).state_dict()["state"])
        if "resume" in habits:
            optimizers[0].load_state_dict(copy.deepcopy(optimizers[0].state_dict()))
        if "new optimizer" in habits and call != "in a gradient hook":
            optimizers[0] = make([weight for group in optimizers[0].param_groups for weight in group["params"]])
        if "clear the state" in habits and kind != "Adagrad":  # which makes its state only once
            optimizers[0].state.clear()

    seen = []
    return train


def main():
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    if HAS_RANKS:
        dist.init_process_group("nccl")
        torch.cuda.set_device(RANK)
    counts, differing = collections.Counter(), []
    for seed in [*range(int(sys.argv[1]), int(sys.argv[1]) + int(sys.argv[2])), *map(int, sys.argv[3:])]:
        draw = random.Random(seed)
        kind = draw.choice(sorted(OPTIONS))
        script, fixes = (kind, draw.choice(OPTIONS[kind]), draw.choice(CALLS), draw.sample(HABITS, 3)), draw_fixes(draw)
        if kind == "SGD" and "fused" in script[1] and "unused layer" in script[3]:
            continue  # PyTorch refuses a group in which only some have momentum yet
        try:
            counts.update(same(training(*script), *fixes).acted)
        except Exception:
            differing.append(seed)
            print("SEED", seed, script, fixes, traceback.format_exc(-4), flush=True)
    print(f"RESULTS {json.dumps({'differing': differing, 'counts': counts})}\n", end="")


main()
