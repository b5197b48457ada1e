"""Lets one rank read another's optimizer state while that one goes on with its script, or has reached its end.

A collective cannot do this: most scripts call state_dict on rank 0 alone.
"""

from __future__ import annotations

import contextlib
import io
import json
import os
import socket
import sys
import threading
from multiprocessing import AuthenticationError, connection
from typing import Dict, Iterator, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from oomless import nested

State = Dict[str, object]  # of one parameter
Value = TypeVar("Value")

# How long a rank whose script has ended waits for another, which may still have a checkpoint to write.
_PATIENCE_SECONDS = 1800


class PeerLostError(Exception):
    pass


class Shard:
    """This rank's part of one optimizer's state, as its latest step left it."""

    def __init__(self, device: torch.device) -> None:
        self.steps = 0
        self._state: dict[int, State] = {}  # by the parameter's number
        self._keys_on_card: dict[int, list[str]] = {}
        self._changed = threading.Condition()
        self._device, self._stream = device, torch.cuda.Stream(device)

    def publish(self, state: dict[int, State]) -> None:
        # The script's own stream may soon be stuck in a collective, waiting for the rank that asks.
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with self._changed:
            self.steps += 1
            self._state = state
            self._keys_on_card = {
                number: [key for key, value in part.items() if isinstance(value, Tensor) and value.is_cuda]
                for number, part in state.items()
            }
            self._changed.notify_all()

    def freeze(self) -> None:
        """The script may be about to change this rank's state, which a slower rank has yet to see unchanged."""
        with self._changed:
            self._state = {number: self._on_host(part) for number, part in self._state.items()}

    def _on_host(self, part: State | None) -> State:
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            copied = nested.replaced(part, torch.is_tensor, lambda tensor: tensor.to("cpu", copy=True))
        return cast(State, copied)

    def parts(self, steps: int, numbers: list[int]) -> Iterator[bytes]:
        for number in numbers:
            with self._changed:
                self._changed.wait_for(lambda: self.steps >= steps)
                message = self.pack(self._state.get(number), self._keys_on_card.get(number, []))
            yield message

    def pack(self, part: State | None, on_card: list[str]) -> bytes:
        buffer = io.BytesIO()
        torch.save((self._on_host(part), on_card), buffer)
        return buffer.getvalue()


def unpack(message: bytes) -> tuple[State | None, list[str]]:
    part, on_card = torch.load(io.BytesIO(message), weights_only=True)
    return part, on_card


class Peers:
    def __init__(self) -> None:
        """A collective."""
        self._shards: list[Shard] = []
        self._hang_ups = threading.Semaphore(0)
        self._key = os.urandom(32)
        hosts = from_all_ranks(socket.gethostname())
        host = "127.0.0.1" if len(set(hosts)) == 1 else _address_facing_master()
        self._listener = connection.Listener((host, 0), backlog=len(hosts), authkey=self._key)
        self._directory = from_all_ranks((self._listener.address, self._key))
        threading.Thread(target=self._accept, daemon=True).start()
        # Each rank holds a line to every other, and hangs up when its script ends.
        # In a check, one process stands for several ranks, which then share its entry.
        others = {entry for entry in self._directory if entry[1] != self._key}
        self._lines = {entry: connection.Client(entry[0], authkey=entry[1]) for entry in others}
        threading.Thread(target=self._outlast_peers).start()

    def offer(self, shard: Shard) -> int:
        self._shards.append(shard)
        return len(self._shards) - 1

    def ask(self, rank: int, shard: int, steps: int, numbers: list[int]) -> Iterator[tuple[int, State, list[str]]]:
        """Each parameter's state on the host, and the keys of what belongs on the card."""
        line = self._lines.get(self._directory[rank])
        if line is None:
            return
        try:
            line.send_bytes(json.dumps([shard, steps, numbers]).encode())
            for number in numbers:
                part, on_card = unpack(line.recv_bytes())
                if part is not None:
                    yield number, part, on_card
        except (EOFError, OSError) as error:
            raise PeerLostError from error

    def _accept(self) -> None:
        while True:
            with contextlib.suppress(AuthenticationError, EOFError, ConnectionError):
                threading.Thread(target=self._serve, args=(self._listener.accept(),), daemon=True).start()

    def _serve(self, line: connection.Connection) -> None:
        try:
            with line, contextlib.suppress(EOFError, OSError):
                for request in iter(line.recv_bytes, b""):
                    shard, steps, numbers = json.loads(request)
                    for part in self._shards[shard].parts(steps, numbers):
                        line.send_bytes(part)
        finally:
            self._hang_ups.release()

    def _outlast_peers(self) -> None:
        threading.main_thread().join()
        for line in self._lines.values():
            with contextlib.suppress(OSError):
                line.send_bytes(b"")  # closing is not enough, as forked loader workers share the socket
        if not hasattr(sys, "last_value"):  # a rank that crashed must exit, so that the launcher ends the others
            all(self._hang_ups.acquire(timeout=_PATIENCE_SECONDS) for _ in self._lines)


def from_all_ranks(value: Value) -> list[Value]:
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _address_facing_master() -> str:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((os.environ.get("MASTER_ADDR", socket.gethostname()), 1))  # picks a route and sends nothing
        return str(probe.getsockname()[0])
