"""Prints a digest of every request that the allocator gets in some training steps."""

import hashlib
import itertools

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU(True), nn.MaxPool2d(2))
        self.layer = nn.TransformerEncoderLayer(64, 4, 512, batch_first=True)
        self.classes = nn.Embedding(10, 64)

    def forward(self, x, labels):
        x = self.stem(x).flatten(2).mT + self.classes(labels)[:, None]
        x = x + 2 * checkpoint(self.layer, x, use_reentrant=False) + self.layer(x)
        return torch.einsum("bnc,bmc->bnm", x, x[:, ::4]).softmax(-1)[..., :3].square().mean()


model = Model().cuda()
optimizer = torch.optim.AdamW(model.parameters())
torch.cuda.memory._record_memory_history(context=None, max_entries=10**6)
for step in range(4):
    with torch.autocast("cuda", enabled=step > 1):
        model(torch.randn(8, 3, 64, 64, device="cuda"), torch.randint(10, (8,)).cuda()).backward()
    if step % 2:
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
events = [
    (event["action"], event["addr"], event["size"]) for event in torch.cuda.memory._snapshot()["device_traces"][0]
]
# Autocast frees its cache in the order of host addresses, and frees with nothing between them commute.
runs = itertools.groupby(events, lambda event: event[0].startswith("free"))
events = [event for freeing, run in runs for event in (sorted(run) if freeing else run)]
print("SEQUENCE", len(events), hashlib.sha1(repr(events).encode()).hexdigest())
