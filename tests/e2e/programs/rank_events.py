"""A DDP run in which each rank meets things of its own late, drawn from a seed. Nothing keeps the ranks together."""

import random
import sys

import torch
import torch.distributed as dist
from torch import nn

STEPS, WIDTH = 100, 2048
seed, backend = int(sys.argv[1]), sys.argv[2]
dist.init_process_group(backend)
torch.cuda.set_device(dist.get_rank())
shared, own = random.Random(seed), random.Random(f"{seed} {dist.get_rank()}")
accumulation, clears_first, has_closure = shared.choice([1, 2]), shared.random() < 0.5, shared.random() < 0.5
saver = shared.randrange(2)
at = {kind: own.randrange(20, STEPS - 10) for kind in ("long_batch", "look_at_loss", "validation", "save")}

layers = nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU()) for _ in range(4)), nn.Linear(WIDTH, 1))
model = nn.parallel.DistributedDataParallel(layers.cuda())
optimizer = torch.optim.AdamW(model.parameters())


def passes():
    if clears_first:
        optimizer.zero_grad()
    for number in range(accumulation):
        model.require_backward_grad_sync = number == accumulation - 1
        outputs = model(torch.randn(16384 if step == at["long_batch"] else 2048, WIDTH, device="cuda"))
        if step == at["look_at_loss"]:
            outputs.detach().expand(-1, WIDTH).cumsum(0)
        outputs.square().mean().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)


for step in range(STEPS):
    optimizer.step(passes if has_closure else passes())
    if not clears_first:
        optimizer.zero_grad()
    if step == at["validation"]:
        with torch.no_grad():
            layers.eval()(torch.randn(8192, WIDTH, device="cuda"))
        layers.train()
    if step == at["save"] and dist.get_rank() == saver:
        saved = optimizer.state_dict()
        print("SAVED", sum(state["exp_avg"].numel() for state in saved["state"].values()))
        torch.save(saved, "optimizer.pt")
        del saved
