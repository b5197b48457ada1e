"""Workloads whose peak is decided by cuDNN. Each function returns the published metric, in bytes."""

from __future__ import annotations

import torch
from meters import growth
from torch import nn
from torch.nn import functional


def conv2d_fp16_width_sweep(width: int) -> int:
    layer, reserved = nn.Conv2d(256, 256, 3, padding=1).cuda().half(), 0
    for each in range(1024, width + 1, 128):
        picture = torch.empty(1, 256, 2048, each, dtype=torch.half, device="cuda")
        layer(picture)
        reserved = torch.cuda.memory_reserved()
        torch.cuda.empty_cache()
    return reserved


def conv3d_96ch(dtype: str) -> int:
    shapes = ((1, 96, 6, 626, 626), (96, 96, 3, 3, 3), (96,))
    operands = [torch.randn(shape, device="cuda").to(getattr(torch, dtype)) for shape in shapes]
    for _ in range(3):
        _output = functional.conv3d(*operands)
    return torch.cuda.max_memory_allocated()


def _one_call(layer: nn.Module, shape: tuple[int, ...], dtype: torch.dtype) -> int:
    layer.to("cuda", dtype)(torch.empty(shape, dtype=dtype, device="cuda"))
    return torch.cuda.max_memory_allocated()


def conv3d_64ch_fp16(depth: int) -> int:
    return _one_call(nn.Conv3d(64, 32, 3, padding=1), (1, 64, depth, 370, 251), torch.half)


def conv3d_256ch_fp32(depth: int) -> int:
    torch.backends.cudnn.deterministic = True
    return _one_call(nn.Conv3d(256, 64, 3), (1, 256, depth, 1090, 1922), torch.float32)


@torch.no_grad()
def conv3d_3ch_bf16() -> int:
    return _one_call(nn.Conv3d(3, 128, 3, padding=1), (1, 3, 24, 740, 1316), torch.bfloat16)


def res2net101_train_amp(batch: int, compile: bool) -> int:  # noqa: A002
    import timm

    _original, model = (timm.create_model("res2net101_26w_4s").cuda() for _ in range(2))
    pictures = torch.randn(batch, 3, 224, 224, device="cuda")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, foreach=True)
    for _ in range(2):
        inputs = pictures.clone()
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            loss = model(inputs).mean()
        loss.backward()
        optimizer.step()
    return torch.cuda.max_memory_allocated()


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList()
        for width in (inputs, outputs):
            self.layers.extend([nn.GroupNorm(32, width), nn.SiLU(), nn.Conv2d(width, outputs, 3, padding=1)])
        self.shortcut = nn.Conv2d(inputs, outputs, 1) if inputs != outputs else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        h = x
        for layer in self.layers:
            h = layer(h)
        return self.shortcut(x) + h


class _Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.projections = nn.GroupNorm(32, 512), nn.ModuleList(nn.Conv2d(512, 512, 1) for _ in range(4))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        h = self.norm(x)
        q, k, v = (layer(h).flatten(2).mT[:, None].contiguous() for layer in self.projections[:3])
        return x + self.projections[3](functional.scaled_dot_product_attention(q, k, v)[:, 0].mT.reshape(x.shape))


def _ending(width: int, outputs: int) -> list[nn.Module]:
    return [nn.GroupNorm(32, width), nn.SiLU(), nn.Conv2d(width, outputs, 3, padding=1)]


@torch.no_grad()
def flux_vae_4090(op: str, dtype: str, pixels: int) -> int:
    middle = [_Residual(512, 512), _Attention(), _Residual(512, 512)]
    kept: list[nn.Module] = []  # the encoder holds on to these layers' outputs
    if op == "encode":
        kept, shape = [nn.Conv2d(3, 128, 3, padding=1)], (1, 3, pixels, pixels)
        for level, (inputs, outputs) in enumerate([(128, 128), (128, 256), (256, 512), (512, 512)]):
            kept += [_Residual(inputs, outputs), _Residual(outputs, outputs)]
            kept += [nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(outputs, outputs, 3, 2))] if level < 3 else []
        rest = [*middle, *_ending(512, 32)]
    else:
        rest, shape = [nn.Conv2d(16, 512, 3, padding=1), *middle], (1, 16, pixels // 8, pixels // 8)
        for level, (inputs, outputs) in enumerate([(512, 512), (512, 512), (512, 256), (256, 128)]):
            rest += [_Residual(inputs, outputs), _Residual(outputs, outputs), _Residual(outputs, outputs)]
            rest += (
                [nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(outputs, outputs, 3, padding=1))]
                if level < 3
                else []
            )
        rest += _ending(128, 3)
    nn.ModuleList(kept + rest).to("cuda", getattr(torch, dtype))
    start = torch.randn(shape, device="cuda", dtype=getattr(torch, dtype))

    def call() -> None:
        outputs = [start]
        for layer in kept:
            outputs.append(layer(outputs[-1]))
        x = outputs[-1]
        for layer in rest:
            x = layer(x)

    return growth(call)
