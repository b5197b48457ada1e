"""Trains GPT-2 124M on random tokens, with every layer written out. It needs only torch."""

from __future__ import annotations

import argparse
import math
from dataclasses import dataclass

import torch
from torch import nn


@dataclass
class Config:
    vocabulary: int = 50257
    length: int = 1024
    width: int = 768
    layers: int = 12
    heads: int = 12
    batch: int = 8
    stored_mask: bool = True
    native_layers: bool = False  # nn.LayerNorm and nn.GELU
    fused_attention: bool = False


class WrittenNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.scale, self.shift = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        mean, variance = x.mean(-1, keepdim=True), x.var(-1, keepdim=True, unbiased=False)
        normal = (x - mean) / torch.sqrt(variance + 1e-5)
        return self.scale * normal + self.shift


class WrittenGelu(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * torch.pow(x, 3))))


class WrittenAttention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.heads = config.heads
        self.query, self.key, self.value = (nn.Linear(config.width, config.width, bias=False) for _ in range(3))
        self.out, self.dropout = nn.Linear(config.width, config.width), nn.Dropout(0.1)
        self.register_buffer("mask", torch.ones(config.length, config.length).triu(1) if config.stored_mask else None)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        batch, length, width = x.shape
        layers = (self.key, self.query, self.value)
        keys, queries, values = (layer(x).view(batch, length, self.heads, -1).transpose(1, 2) for layer in layers)
        scores = queries @ keys.transpose(2, 3)
        if self.mask is None:
            future = torch.ones(length, length, dtype=torch.bool, device=x.device).triu(1)
        else:
            future = self.mask.bool()[:length, :length]
        scores.masked_fill_(future, -torch.inf)
        weights = torch.softmax(scores / keys.shape[-1] ** 0.5, dim=-1)
        weights = self.dropout(weights)
        mixed = (weights @ values).transpose(1, 2)
        mixed = mixed.reshape(batch, length, width)
        return self.out(mixed)


class FusedAttention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.heads = config.heads
        self.qkv, self.out = (
            nn.Linear(config.width, 3 * config.width, bias=False),
            nn.Linear(config.width, config.width),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        queries, keys, values = self.qkv(x).view(*x.shape[:2], 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        dropout = 0.1 if self.training else 0.0
        mixed = nn.functional.scaled_dot_product_attention(queries, keys, values, dropout_p=dropout, is_causal=True)
        return self.out(mixed.transpose(1, 2).reshape(x.shape))


class Block(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        norm, width = nn.LayerNorm if config.native_layers else WrittenNorm, config.width
        gelu = nn.GELU("tanh") if config.native_layers else WrittenGelu()
        self.attention = FusedAttention(config) if config.fused_attention else WrittenAttention(config)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), gelu, nn.Linear(4 * width, width))
        self.first_norm, self.second_norm, self.dropout = norm(width), norm(width), nn.Dropout(0.1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for norm, branch in ((self.first_norm, self.attention), (self.second_norm, self.mlp)):
            shortcut = x
            x = norm(x)
            x = branch(x)
            x = self.dropout(x)
            x = x + shortcut
        return x


class Gpt(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.tokens, self.positions = (
            nn.Embedding(config.vocabulary, config.width),
            nn.Embedding(config.length, config.width),
        )
        self.dropout = nn.Dropout(0.1)
        self.blocks = nn.Sequential(*(Block(config) for _ in range(config.layers)))
        self.norm = (nn.LayerNorm if config.native_layers else WrittenNorm)(config.width)
        self.head = nn.Linear(config.width, config.vocabulary, bias=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        meanings, places = self.tokens(tokens), self.positions(torch.arange(tokens.shape[1], device=tokens.device))
        x = meanings + places
        x = self.dropout(x)
        x = self.blocks(x)
        x = self.norm(x)
        return self.head(x)


def train(config: Config, steps: int, dtype: torch.dtype = torch.float32, fused_optimizer: bool = False) -> None:
    torch.manual_seed(0)
    model = Gpt(config).to("cuda", dtype)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-4, fused=fused_optimizer or None)

    def loss_of_a_batch() -> torch.Tensor:
        tokens, targets = (torch.randint(config.vocabulary, (config.batch, config.length)).cuda() for _ in range(2))
        return nn.functional.cross_entropy(model(tokens).flatten(0, 1), targets.flatten())

    for step in range(steps):
        optimizer.zero_grad()
        loss = loss_of_a_batch()
        loss.backward()
        optimizer.step()
        if step % 10 == 0:
            model.eval()
            with torch.no_grad():
                print(step, [loss_of_a_batch().item() for _ in range(2)])
            model.train()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("vocabulary", "length", "width", "layers", "batch"):
        parser.add_argument(f"--{name}", type=int, default=getattr(Config, name))
    parser.add_argument("--steps", type=int, default=100_000)
    options = vars(parser.parse_args())
    steps = options.pop("steps")
    train(Config(**options), steps)
