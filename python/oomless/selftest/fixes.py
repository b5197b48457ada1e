"""Trains with each fix and without it, and compares every number. The streams are also delayed, in turn, so that a
missing wait gives other numbers every time instead of once in a million steps."""

from __future__ import annotations

import contextlib
import functools
import gc
import itertools
import tempfile
from typing import Callable, Iterator, NamedTuple

import torch
import torch.distributed as dist

from oomless import hooks
from oomless.residency import transfers
from oomless.runtime.plan import Fix, Option
from oomless.runtime.runtime import Runtime
from oomless.selftest import Case, Figures
from oomless.selftest.training import Numbers, require_same, train

_DELAY_CYCLES = 2_000_000  # about a millisecond, far longer than any kernel or copy here
_ROUNDING = 1e-4
_numbers = itertools.count()


class _Entry(NamedTuple):
    id: str
    target: str = "*"
    options: dict[str, Option] | None = None
    is_rounding: bool = False


_EVERY_SIZE: dict[str, Option] = {"min_bytes": 1}
_RECOMPUTE = _Entry("recompute", "Root.{stem,fused}")
_ACTIVATIONS = _Entry("offload_activations", "Root.{mix,written}", {**_EVERY_SIZE, "window": 4096})
_MODULE = _Entry("offload_module", "Root.frozen", {**_EVERY_SIZE, "block_bytes": 4096})
_OPTIMIZER = _Entry("offload_optimizer", options={"group_bytes": 1})
_LOAD = _Entry("load_to_host", options=_EVERY_SIZE)
_STREAMED = _Entry(
    "offload_module", "Root", {**_EVERY_SIZE, "block_bytes": 4096, "all_parameters": True, "gradients": True}
)
_AUTOCAST = _Entry("autocast_cache_off")
_SLICES: dict[str, Option] = {"ranks": {"0": 3}, "inputs": {"0": 0}, "outputs": {"0": 0}, "elements": 1 << 30}
_SLICED = _Entry("slice_call", "Root.written.mlp", {**_SLICES, "min_slices": 3}, is_rounding=True)
_OFFLOADED_SLICES = _SLICED._replace(options={**_SLICES, "min_slices": 3, "offload": True})


@contextlib.contextmanager
def _delaying(which: str) -> Iterator[list[None]]:
    """Holds up the "copies" or the "compute" stream whenever work turns to it. Yields an item for each delay."""
    delays: list[None] = []

    def set_stream(call: Callable[..., object], /, *args: object) -> None:
        call(*args)
        if which == ("compute" if torch.cuda.current_stream().cuda_stream == 0 else "copies"):
            torch.cuda._sleep(_DELAY_CYCLES)
            delays.append(None)

    with contextlib.ExitStack() as stack:
        for owner, name in ((torch.cuda, "set_stream"), (transfers, "_set_stream")):
            stack.callback(hooks.around(owner, name, hooks.Order.PLAN, set_stream).remove)
        yield delays


@functools.lru_cache(maxsize=None)
def _unplanned(is_small: bool, for_rounding: bool) -> Numbers:
    first, second = (train(f"Plain{next(_numbers)}", is_small, for_rounding) for _ in range(2))
    require_same(second, first, "between two runs without a plan, so nothing can be said of the fix")
    return first


def _planned(entries: tuple[_Entry, ...], is_small: bool, for_rounding: bool) -> Numbers:
    name = f"Planned{next(_numbers)}"
    gc.collect()
    gc.freeze()  # a plan that is applied late looks through every other object
    with Runtime([Fix.of(one.id, one.target.replace("Root", name), one.options) for one in entries]) as runtime:
        numbers = train(name, is_small, for_rounding)
    for event in runtime.events.log:
        if event.event != "acted":
            raise AssertionError(f"{event.fix} gave way: {event.reason}")
    for idle in {one.id for one in entries} - {event.fix for event in runtime.events.log}:
        raise AssertionError(f"{idle} did not act")
    return numbers


def _compare(entries: tuple[_Entry, ...], is_small: bool) -> Figures:
    is_rounding = any(one.is_rounding for one in entries)
    expected = _unplanned(is_small, is_rounding)
    undelayed = _planned(entries, is_small, is_rounding)
    require_same(undelayed, expected, "with the plan", _ROUNDING if is_rounding else 0)
    count = 0
    for which in ("copies", "compute"):
        with _delaying(which) as delays:
            require_same(_planned(entries, is_small, is_rounding), undelayed, f"when the {which} stream is late")
        count += len(delays)
        if not delays:
            break  # it uses no other stream
    return {"tensors": len(expected), "bitwise": not is_rounding, "delays": count}


def _as_rank(rank: int, meeting: str, entries: tuple[_Entry, ...], is_small: bool) -> None:
    cards = torch.cuda.device_count()
    torch.cuda.set_device(rank % cards)
    # NCCL refuses two ranks on one card.
    dist.init_process_group("nccl" if cards > 1 else "gloo", f"file://{meeting}", rank=rank, world_size=2)
    _compare(entries, is_small)
    dist.barrier()
    dist.destroy_process_group()


def _compare_on_two_ranks(entries: tuple[_Entry, ...], is_small: bool) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            _as_rank, (f"{folder}/meeting", entries, is_small), 2, start_method="fork"
        )
    return {"ranks": 2, "bitwise": True}


def _delays_expose_a_race(_: bool) -> Figures:
    """A copy that nothing waits for. If the delays do not spoil it, they prove little on this card."""
    source, side = torch.ones(1024).pin_memory(), torch.cuda.Stream()
    target = torch.zeros(1024, device="cuda")
    seen = target.clone()
    torch.cuda._sleep(1)  # loading a kernel waits for the card
    torch.cuda.synchronize()
    with _delaying("copies"), torch.cuda.stream(side):
        target.copy_(source, non_blocking=True)
    seen.copy_(target)
    torch.cuda.synchronize()
    return {"exposed": not bool(seen.all())}


def _case(entry: _Entry, compare: Callable[[tuple[_Entry, ...], bool], Figures] = _compare) -> Case:
    return Case(f"fix/{entry.id}", functools.partial(compare, (entry,)), (entry.id,))


_TOGETHER = (_RECOMPUTE, _ACTIVATIONS, _MODULE, _OPTIMIZER, _LOAD, _AUTOCAST)
_FOR_RANKS = (_Entry("gradients_in_buckets"), _Entry("shard_optimizer"))

_BUCKETS_ON_HOST = _Entry("gradients_in_buckets", options={"on_host": True})

WITH_RANKS = [
    *(_case(entry, _compare_on_two_ranks) for entry in _FOR_RANKS),
    Case("fix/buckets_on_host", functools.partial(_compare_on_two_ranks, (_BUCKETS_ON_HOST,)), (_BUCKETS_ON_HOST.id,)),
]
ON_ONE_CARD = [
    Case("delays", _delays_expose_a_race),
    *map(_case, _TOGETHER),
    _case(_Entry("group_optimizer", options={"group_bytes": 1})),
    _case(_SLICED),
    Case("fix/offloaded_slices", functools.partial(_compare, (_OFFLOADED_SLICES,)), (_OFFLOADED_SLICES.id,)),
    _case(_Entry("attention_rows", "Root.written", {"from_bytes": 0, "min_slices": 3}, is_rounding=True)),
    _case(_Entry("offload_tensors", "training.py", {**_EVERY_SIZE, "code": "average = "})),
    Case("fix/everything_streamed", functools.partial(_compare, (_STREAMED, _OPTIMIZER)), (_STREAMED.id,)),
    Case("fix/together", functools.partial(_compare, _TOGETHER)),
    _case(_Entry("allocator_settings")),
]
