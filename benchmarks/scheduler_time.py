"""Host time that a plan's Python takes for each copy that it starts. The timeline charges these figures.

python benchmarks/scheduler_time.py
"""

from __future__ import annotations

import collections
import contextlib
import gc
import itertools
import sys
import time
from typing import Callable, Iterator, Mapping, Sequence
from unittest import mock

import torch
from diffusers.models.attention import BasicTransformerBlock
from diffusers.training_utils import EMAModel
from measuring import ROOT, restart_on_the_virtual_gpu
from results_page import Table
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

sys.path.insert(0, str(ROOT / "python"))
from oomless.residency.transfers import Transfers  # noqa: E402
from oomless.runtime.plan import Fix, Option  # noqa: E402
from oomless.runtime.runtime import Runtime  # noqa: E402

Part = Callable[[], object]

BLOCKS, BATCHES, STEPS, ROUNDS = 24, 2, 12, 10
OPERATOR_SECONDS, VIEW_SECONDS = 10e-6, 2e-6  # as in src/timeline
NUMBERS = itertools.count()
# Narrow blocks, as the virtual GPU spends time on each byte that it copies. Biases stay on the card, as at full size.
STREAMED = {"read_only": True, "min_bytes": 1024, "block_bytes": 2**17}


def seconds_of(part: Part) -> float:
    start = time.process_time()
    part()
    return time.process_time() - start


def batches_of(part: Part) -> list[int]:
    """The copies in each. A mock would keep the tensors on the card, and so spare later copies."""
    counts, start = [], Transfers._start

    def counting(transfers: Transfers, on_card: list[torch.Tensor], *args: object, **kwargs: object) -> object:
        counts.append(len(on_card))
        return start(transfers, on_card, *args, **kwargs)

    with mock.patch.object(Transfers, "_start", counting):
        part()
    return counts


class TimelineHost(TorchDispatchMode):  # type: ignore[misc]
    """What the timeline's host would take for the operators that run inside it."""

    seconds = 0.0

    def __torch_dispatch__(
        self,
        operator: torch._ops.OpOverload,
        _: object,
        args: Sequence[object],
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        self.seconds += VIEW_SECONDS if operator.is_view else OPERATOR_SECONDS
        return operator(*args, **(kwargs or {}))


@contextlib.contextmanager
def training(is_trained: bool, fixes: Mapping[str, Mapping[str, Option]]) -> Iterator[tuple[Part, Part, Part]]:
    """Gives the passes of a step, the optimizer's part, and the update of an average."""
    name = f"Model{next(NUMBERS)}"
    targets = {"offload_module": name, "recompute": f"{name}.{{0..{BLOCKS - 1}}}", "offload_optimizer": "*"}
    targets["offload_tensors"] = "training_utils.py"
    plan = [Fix.of(fix, targets[fix], dict(options)) for fix, options in fixes.items()]
    with Runtime(plan) if plan else contextlib.nullcontext():
        model = type(name, (nn.Sequential,), {})(*(BasicTransformerBlock(32, 2, 16) for _ in range(BLOCKS)))
        optimizer = torch.optim.AdamW(model.cuda().requires_grad_(is_trained).parameters())
        average = EMAModel(model.parameters())

        def passes() -> None:
            optimizer.zero_grad()
            for _ in range(BATCHES):
                model(torch.ones(1, 64, 32, device="cuda", requires_grad=True)).sum().backward()

        yield passes, optimizer.step, lambda: average.step(model.parameters())
    gc.collect()
    gc.freeze()  # a plan that is applied late looks through every object


def main() -> None:
    torch.set_num_threads(1)
    trained = {
        "offload_module": {**STREAMED, "all_parameters": True, "gradients": True},
        "offload_optimizer": {"group_bytes": 2**15},
        "offload_tensors": {"code": "self.shadow_params = ", "min_bytes": STREAMED["min_bytes"]},
    }
    runs: dict[str, tuple[bool, Mapping[str, Mapping[str, Option]]]] = {
        "frozen": (False, {}),
        "frozen, streamed": (False, {"offload_module": STREAMED}),
        "trained": (True, {}),
        "trained, streamed": (True, trained),
        "recomputed": (True, {"recompute": {}}),
        "recomputed, streamed": (True, {"recompute": {}, **trained}),
    }
    seconds: dict[tuple[str, int], list[float]] = collections.defaultdict(list)
    batches = {}
    for _, (name, run) in itertools.product(range(ROUNDS), runs.items()):
        with training(*run) as parts:
            for _, (number, part) in itertools.product(range(STEPS), enumerate(parts)):
                seconds[name, number].append(seconds_of(part))
            batches[name] = list(map(batches_of, parts))
    with training(True, {}) as (passes, *_), TimelineHost() as host:
        passes()
    speed = host.seconds / min(seconds["trained", 0])
    columns = ("Without, ms", "With, ms", "Copies", "Batches", "Added for each, µs", "On the timeline's host, µs")
    table = Table("scheduler_time", "Streamed", *columns)
    for label, name, part in (
        ("Frozen weights, in two batches", "frozen", 0),
        ("Weights and gradients, in two batches", "trained", 0),
        ("The same under `recompute`", "recomputed", 0),
        ("The optimizer's step", "trained", 1),
        ("The update of an average", "trained", 2),
    ):
        before, after = min(seconds[name, part]), min(seconds[f"{name}, streamed", part])
        counts = batches[f"{name}, streamed"][part]
        each = 1e6 * (after - before) / sum(counts)
        times = round(1e3 * before), round(1e3 * after)
        table.add(label, *times, sum(counts), len(counts), round(each), round(each * speed))


if __name__ == "__main__":
    restart_on_the_virtual_gpu()
    main()
