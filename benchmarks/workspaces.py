"""Records the scratch memory of convolutions and attention, as one JSON object a line.

Run it on a real GPU, and under `oomless check --show-output --steps 1000000`, to compare cuDNN with its model.
"""

from __future__ import annotations

import itertools
import json
from typing import Any, Callable

import torch

# Batch, input channels, output channels, side, kernel, stride, groups, spatial dimensions, transposed.
CONVOLUTIONS = [
    (4, 320, 320, 64, 3, 1, 1, 2, False),
    (4, 1280, 1280, 16, 3, 1, 1, 2, False),
    (1, 128, 128, 512, 3, 1, 1, 2, False),
    (32, 64, 128, 128, 3, 1, 1, 2, False),
    (4, 320, 320, 64, 3, 2, 1, 2, False),
    (1, 256, 128, 512, 1, 1, 1, 2, False),
    (32, 256, 512, 56, 1, 2, 1, 2, False),
    (4, 3, 128, 256, 3, 1, 1, 2, False),
    (4, 128, 3, 256, 3, 1, 1, 2, False),
    (32, 3, 64, 224, 7, 2, 1, 2, False),
    (32, 96, 96, 56, 7, 1, 96, 2, False),
    (32, 256, 256, 56, 3, 1, 32, 2, False),
    (8, 256, 128, 64, 4, 2, 1, 2, True),
    (1, 64, 64, 64, 3, 1, 1, 3, False),
    (1, 128, 64, 32, 2, 2, 1, 3, True),
]


def scratch(call: Callable[[], Any]) -> tuple[int, int]:
    """What the first and the second call hold at their peak, beyond their results."""
    sizes = []
    for _ in range(2):
        torch.cuda.reset_peak_memory_stats()
        result = call()
        stats = torch.cuda.memory_stats()
        sizes.append(stats["requested_bytes.all.peak"] - stats["requested_bytes.all.current"])
        del result
    return sizes[0], sizes[1]


def record_convolution(shape: tuple[Any, ...], dtype: torch.dtype, channels_last: bool) -> dict[str, Any]:
    batch, inputs, outputs, side, kernel, stride, groups, dimensions, transposed = shape
    layout = (
        {2: torch.channels_last, 3: torch.channels_last_3d}[dimensions] if channels_last else torch.contiguous_format
    )
    channels = (inputs, outputs) if transposed else (outputs, inputs // groups)
    x, weight = (
        torch.empty(size, device="cuda", dtype=dtype, memory_format=layout).normal_()
        for size in ((batch, inputs, *[side] * dimensions), (*channels, *[kernel] * dimensions))
    )
    settings = (
        *([value] * dimensions for value in (stride, (kernel - 1) // 2, 1)),
        transposed,
        [0] * dimensions,
        groups,
    )
    record = {"forward": scratch(lambda: torch.convolution(x, weight, None, *settings))}
    gradient = torch.convolution(x, weight, None, *settings)
    for name, mask in (("backward_data", [True, False, False]), ("backward_filter", [False, True, False])):
        record[name] = scratch(lambda: torch.ops.aten.convolution_backward(gradient, x, weight, None, *settings, mask))  # noqa: B023
    return record


def record_attention(shape: tuple[int, ...]) -> dict[str, Any]:
    q, k, v, gradient = (torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True) for _ in range(4))
    output = torch.nn.functional.scaled_dot_product_attention(q, k, v)
    return {
        "kernel": type(output.grad_fn).__name__,
        "forward": scratch(lambda: torch.nn.functional.scaled_dot_product_attention(q, k, v)),
        "backward": scratch(lambda: torch.autograd.grad(output, (q, k, v), gradient, retain_graph=True)),
    }


def main() -> None:
    for shape in ((2, 8, 4096, 64), (1, 24, 4608, 128), (8, 8, 1024, 40)):
        print(json.dumps({"attention": shape, **record_attention(shape)}), flush=True)
    kinds = itertools.product((False, True), (torch.bfloat16, torch.float32), (False, True), CONVOLUTIONS)
    for benchmark, dtype, channels_last, shape in kinds:
        # The choice of engine is cached, so the search gets shapes of its own.
        torch.backends.cudnn.benchmark = benchmark
        shape = (shape[0] + benchmark, *shape[1:])
        kind = {"convolution": shape, "dtype": str(dtype)[6:], "channels_last": channels_last, "benchmark": benchmark}
        if not (benchmark and channels_last):
            print(json.dumps({**kind, **record_convolution(shape, dtype, channels_last)}), flush=True)


if __name__ == "__main__":
    main()
