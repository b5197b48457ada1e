"""Trains many small modules side by side. Some may be sliced and some may not; the rest are drawn at random."""

import random
import sys

import torch
import torch.nn.functional as F
from torch import nn

B, T, C = 4, 6, 8


class Case(nn.Module):
    def __init__(self, function, *shapes):
        super().__init__()
        self.function, self.shapes = function, shapes or [(B, T, C)]
        self.linear, self.norm = nn.Linear(C, C), nn.LayerNorm(C)
        self.table = nn.Parameter(torch.randn(T, C))
        self.kernel = nn.Parameter(torch.randn(C, C, 3) / 4)
        self.register_buffer("running", torch.ones(2, C))

    def forward(self, *inputs):
        return self.function(self, *inputs)


def with_class_token(self, x):
    token = self.linear(self.table[:1].expand(len(x), 1, C))
    return F.scaled_dot_product_attention(*[torch.cat([token, x], 1)[:, None]] * 3)


def pooled_like_clip(self, x):
    return self.linear(x)[torch.arange(len(x), device=x.device), x[..., 0].argmax(-1)]


def filled_in_parts(self, x):
    result = torch.zeros(x.shape, device=x.device)
    result[..., :3] = self.linear(x)[..., 3:6]
    return result


def contrastive(self, x):
    features = self.linear(x)
    return F.cross_entropy(features @ features.T, torch.arange(len(x), device=x.device), reduction="none")


def leaves_a_tensor_behind(self, x):
    self.kept = x.detach() * 2
    return self.linear(x)


def counts_its_calls(self, x):
    self.running.add_(1)
    return self.linear(x)


def radiance_field(self, image, points):
    x = F.grid_sample(image * self.table[0, 0], points, align_corners=False).permute(0, 2, 3, 1)
    x = self.linear(x).mean(0)
    return (x.softmax(1) * x).sum(1)


def frames_in_the_batch(self, x, context):
    return self.linear(x).unflatten(0, (len(context), -1)).cumsum(1) + context[:, None, None]


ROWS = [(T, C)]
CASES = {
    "tokens": Case(lambda self, x: self.linear(F.gelu(self.norm(x))), (1, T, C)),
    "merged_and_split": Case(lambda self, x: self.linear(x.reshape(-1, C)).view(len(x), T, C).cumsum(1).mT),
    "einsum": Case(lambda self, x: torch.einsum("tbc,sbc->sbt", x, self.linear(x)).softmax(-1), (T, B, C)),
    "convolution": Case(lambda self, x: F.group_norm(F.conv1d(x, self.kernel, padding=1), 2), (B, C, T)),
    "frozen_batch_norm": Case(lambda self, x: F.batch_norm(self.linear(x), *self.running), *ROWS),
    "class_token": Case(with_class_token),
    "pooled": Case(pooled_like_clip),
    "filled": Case(filled_in_parts, *ROWS),
    "two_results": Case(lambda self, x: {"x": self.linear(x), "rest": (None, self.table[0, :5] * 2)}, *ROWS),
    "cross_attention": Case(lambda self, q, k: (self.linear(q) @ k.mT).softmax(-1) @ k, (1, T, C), (1, 5, C)),
    "radiance_field": Case(radiance_field, (2, C, 5, 5), (2, 7, 3, 2)),
    "frames": Case(frames_in_the_batch, (B * 3, 1, C), (B, C)),
    "batch_norm": Case(lambda self, x: F.batch_norm(self.linear(x), *self.running, training=True), *ROWS),
    "softmax": Case(lambda self, x: self.linear(x).softmax(0), *ROWS),
    "mean": Case(lambda self, x: self.linear(x - x.mean(0)), *ROWS),
    "contrastive": Case(contrastive, *ROWS),
    "dropout": Case(lambda self, x: F.dropout(self.linear(x)), *ROWS),
    "unknown_operator": Case(lambda self, x: self.linear(x).renorm(2, 1, 0.5), *ROWS),
    "positions": Case(lambda self, x: self.linear(x) + self.table[: len(x)], *ROWS),
    "counted_positions": Case(lambda self, x: self.linear(x) * torch.arange(len(x), device=x.device)[:, None], *ROWS),
    "shifted": Case(lambda self, x: self.linear(x[1:] - x[:-1]), *ROWS),
    "first_row": Case(lambda self, x: self.linear(x) + x[0], *ROWS),
    "truncated": Case(lambda self, x: self.linear(x)[:100], *ROWS),
    "pairs": Case(lambda self, x: self.linear(x).view(2, -1, C).flip(0).flatten(0, 1), *ROWS),
    "causal": Case(
        lambda self, x: F.scaled_dot_product_attention(self.linear(x), *[self.table[None, None]] * 2, is_causal=True),
        (1, 1, T, C),
    ),
    "leaves_a_tensor": Case(leaves_a_tensor_behind, *ROWS),
    "counts_its_calls": Case(counts_its_calls, *ROWS),
}

# Each keeps the shape. The extents are equal on purpose: a rule that confuses two dimensions must show.
STEPS = [
    lambda self, x, d, e: self.linear(x),
    lambda self, x, d, e: self.norm(x),
    lambda self, x, d, e: x.transpose(d, e),
    lambda self, x, d, e: x.movedim(d, e).contiguous().tanh(),
    lambda self, x, d, e: x.softmax(d),
    lambda self, x, d, e: x - x.mean(d, keepdim=True),
    lambda self, x, d, e: x * x.sum(d).unsqueeze(e).sigmoid(),
    lambda self, x, d, e: x + x.amax(d, keepdim=True),
    lambda self, x, d, e: x.cumsum(d) / 4,
    lambda self, x, d, e: x.flip(d),
    lambda self, x, d, e: x.roll(1, d),
    lambda self, x, d, e: x.sort(d).values,
    lambda self, x, d, e: x.tril(),
    lambda self, x, d, e: x @ x.mT @ x / 64,
    lambda self, x, d, e: x + x.select(d, 1).unsqueeze(d),
    lambda self, x, d, e: torch.cat(x.chunk(2, d)[::-1], d),
    lambda self, x, d, e: torch.stack([x, x.sin()], d).prod(d),
    lambda self, x, d, e: x.flatten(0, 1).cos().view(x.shape),
    lambda self, x, d, e: x.flatten(1).softmax(1).view(x.shape) * 8,
    lambda self, x, d, e: x.unflatten(d, (2, -1)).softmax(d).flatten(d, d + 1),
    lambda self, x, d, e: x + self.table[0].view([-1 if dim == d else 1 for dim in range(3)]),
    lambda self, x, d, e: x.gather(d, x.argsort(e)),
    lambda self, x, d, e: x.index_select(d, self.table[1].argsort()),
    lambda self, x, d, e: x.clone().masked_fill_(x.transpose(d, e) > 0, 0.5),
    lambda self, x, d, e: F.conv1d(x, self.kernel, padding=1),
    lambda self, x, d, e: F.conv1d(x, self.kernel[..., :1]),
    lambda self, x, d, e: F.group_norm(x, 2),
    lambda self, x, d, e: F.avg_pool1d(F.pad(x, (1, 1)), 3, 1),
    lambda self, x, d, e: F.batch_norm(x, None, None, training=True),
    lambda self, x, d, e: torch.einsum("abc,dbc->abd", x, x.cos()) / 8,
]


def drawn(seed):
    chance = random.Random(seed)
    steps = [(chance.choice(STEPS), *chance.sample(range(3), 2)) for _ in range(chance.randint(2, 4))]

    def function(self, x):
        for step, *dims in steps:
            x = step(self, x, *dims)
        return x * self.table[0, 0]

    return Case(function, (C, C, C))


CASES.update({f"drawn_{seed}": drawn(seed) for seed in range(int(sys.argv[1]))})
cases = nn.ModuleDict(CASES).cuda()
inputs = nn.ParameterList(torch.randn(shape) for case in cases.values() for shape in case.shapes).cuda()
optimizer = torch.optim.SGD([*cases.parameters(), *inputs], lr=1e-3)
while True:
    remaining, loss = iter(inputs), 0
    for case in cases.values():
        result = case(*(next(remaining) * 1 for _ in case.shapes))
        result = result["x"] * result["rest"][1].sum() if isinstance(result, dict) else result
        loss = loss + (result * torch.randn(result.shape, device="cuda")).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
