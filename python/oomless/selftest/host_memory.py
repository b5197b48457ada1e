"""Checks that a CUDA tensor whose storage is mapped host memory acts as one on the card does, bit for bit."""

from __future__ import annotations

import copy
import ctypes
import functools
import io
from typing import Callable

import torch
from torch import Tensor
from torch.nn import functional

from oomless.residency.transfers import Transfers
from oomless.runtime.runtime import Runtime
from oomless.selftest import Case, Figures
from oomless.selftest.rates import half_type
from oomless.selftest.training import repeatably, require_same

# Gives a tensor with the same values, in the memory under test.
Place = Callable[[Tensor], Tensor]
_USERS = ("offload_module", "offload_tensors", "offload_optimizer", "shard_optimizer", "load_to_host")
_DEVICE_POINTER = 3  # CU_POINTER_ATTRIBUTE_DEVICE_POINTER


def _random(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype)


def _kernels(place: Place, side: int) -> list[Tensor]:
    x, index = place(_random(side, side)), torch.randint(side, (side,), device="cuda")
    read = [x.sin(), x.sum(0), x.t().contiguous(), x[index], x.sort().values, x.to(half_type())]
    x.mul_(3).add_(_random(side)).index_fill_(0, index, 1)
    # Whole numbers, as atomic additions come in any order.
    counts = place(torch.zeros(8, device="cuda", dtype=torch.int32))
    torch.use_deterministic_algorithms(False)
    return [*read, x, counts.scatter_add_(0, index % 8, index.int())]


def _libraries(place: Place, side: int) -> list[Tensor]:
    """cuBLAS, cuDNN and fused attention."""
    results = []
    for dtype in (torch.float32, half_type()):
        make = functools.partial(_random, dtype=dtype)
        inputs = [
            place(make(*shape)).requires_grad_() for shape in ((side, side), (side,), (8, 8, 3, 3), (2, 8, 32, 16))
        ]
        weight, bias, kernel, x = inputs
        outputs = [
            functional.linear(make(side, side), weight, bias),
            functional.conv2d(x, kernel),
            functional.scaled_dot_product_attention(x, x, x),
        ]
        results += [*outputs, *torch.autograd.grad(outputs, inputs, list(map(torch.ones_like, outputs)))]
    return results


def _optimizers(place: Place, side: int) -> list[Tensor]:
    results = []
    for options in ({"foreach": False}, {"foreach": True}, {"fused": True}):
        parameter = place(_random(side, side)).requires_grad_()
        optimizer = torch.optim.AdamW([parameter], **options)
        for _ in range(2):
            parameter.grad = place(_random(side, side))
            optimizer.step()
            state = optimizer.state[parameter]
            state.update({name: place(state[name]) for name in ("exp_avg", "exp_avg_sq")})
        results += [parameter, state["exp_avg_sq"]]
    return results


def _copies(place: Place, side: int) -> list[Tensor]:
    """PyTorch names the direction of each copy by the tensors' devices, which here is not where the bytes are."""
    x, pageable = place(_random(side, side)), torch.randn(side, side)
    targets = [place(_random(side, side)) for _ in range(5)]
    for target, source in zip(targets, (x, _random(side, side), pageable, pageable.pin_memory())):
        target.copy_(source, non_blocking=True)
    file = io.BytesIO()
    torch.save(x, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    targets[-1].zero_()
    return [*targets, x.clone(), x.cpu(), torch.tensor(x[1, 2].item()), copy.deepcopy(x), loaded]


def _streams(place: Place, side: int) -> list[Tensor]:
    """A late kernel's writes must reach a copy that waits for it on another stream."""
    x, other = place(_random(side, side)), torch.cuda.Stream()
    torch.cuda._sleep(20_000_000)
    x.add_(1)
    other.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(other):
        x.record_stream(other)
        on_host = x.to("cpu", non_blocking=True)
    other.synchronize()
    return [on_host]


def _address(place: Place, side: int) -> list[Tensor]:
    """Triton asks the driver for each tensor's address on the card, and refuses one that has none."""
    x, address = place(_random(side)), ctypes.c_void_p()
    ask = ctypes.CDLL("libcuda.so.1").cuPointerGetAttribute
    status = ask(ctypes.byref(address), _DEVICE_POINTER, ctypes.c_void_p(x.data_ptr()))
    return [torch.tensor([status, address.value == x.data_ptr()])]


def _compare(use: Callable[[Place, int], list[Tensor]], is_small: bool) -> Figures:
    side = 16 if is_small else 1024
    with Runtime([]) as runtime:
        transfers = runtime.service(Transfers)

        def offloaded(tensor: Tensor) -> Tensor:
            tensor = tensor.detach().clone()
            transfers.move_to_host(tensor)
            if not transfers.host.holds(tensor):
                raise AssertionError("the tensor did not move to host memory")
            return tensor

        runs = []
        for place in (torch.clone, offloaded):
            with repeatably():
                runs.append({f"result {n}": one.detach().cpu().clone() for n, one in enumerate(use(place, side))})
    require_same(runs[1], runs[0], "in host memory")
    return {"tensors": len(runs[0])}


CASES = [
    Case(f"host_memory/{use.__name__[1:]}", functools.partial(_compare, use), _USERS)
    for use in (_kernels, _libraries, _optimizers, _copies, _streams, _address)
]
