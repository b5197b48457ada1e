"""Offloads activations whose sizes are no power of two, and differ from step to step."""

import torch
from oomless.runtime.plan import Fix
from oomless.runtime.runtime import Runtime
from torch import nn

with Runtime([Fix.of("offload_activations", "Sequential")]):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(1024, 1024), nn.GELU()) for _ in range(20))).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for rows in (1100, 4200, 2100, 8300, 300, 8300, 4200, 8300):
        model(torch.ones(rows, 1024, device="cuda")).sum().backward()
        optimizer.step()
