"""Lets one rank read another's optimizer state while that one goes on with its script, or has reached its end.

A collective cannot do this: most scripts call state_dict on rank 0 alone.
"""

from __future__ import annotations

import contextlib
import functools
import io
import json
import os
import socket
import sys
import threading
from multiprocessing import AuthenticationError, connection
from typing import Any, Iterator

import torch
import torch.distributed as dist

from oomless.fixes import PlanError, _stepping, _structure

# How long a rank whose script has ended waits for another, which may still have a checkpoint to write.
_PATIENCE_SECONDS = 1800


class Shard:
    """This rank's part of one optimizer."""

    def __init__(self, optimizer: Any) -> None:
        self.steps = 0
        self._optimizer = optimizer  # for good: a peer may ask after the script has dropped it
        self._changed = threading.Condition()
        self._stream = torch.cuda.Stream()

    def stepped(self) -> None:
        # The script's own stream may soon be stuck in a collective, waiting for the rank that asks.
        self._stream.wait_stream(torch.cuda.current_stream())
        with self._changed:
            self.steps += 1
            self._changed.notify_all()

    def parts(self, steps: int, indices: list[int]) -> Iterator[bytes]:
        with self._changed:
            self._changed.wait_for(lambda: self.steps >= steps)
        parameters = _stepping.all_parameters(self._optimizer)
        for index in indices:
            with torch.cuda.stream(self._stream):
                part = _structure.rebuilt(self._optimizer.state.get(parameters[index]), torch.Tensor, torch.Tensor.cpu)
            buffer = io.BytesIO()
            torch.save(part, buffer)
            yield buffer.getvalue()


class Peers:
    @staticmethod
    @functools.lru_cache(maxsize=None)
    def connect() -> Peers:
        """A collective, the first time."""
        return Peers()

    def __init__(self) -> None:
        self._shards: list[Shard] = []
        self._hang_ups = threading.Semaphore(0)
        self._key = os.urandom(32)
        hosts = _from_all_ranks(socket.gethostname())
        host = "127.0.0.1" if len(set(hosts)) == 1 else _address_facing_master()
        self._listener = connection.Listener((host, 0), backlog=len(hosts), authkey=self._key)
        self._directory = _from_all_ranks((self._listener.address, self._key))
        threading.Thread(target=self._accept, daemon=True).start()
        # Each rank holds a line to every other, and hangs up when its script ends.
        # In a check, one process stands for several ranks, which then share its entry.
        others = {entry for entry in self._directory if entry[1] != self._key}
        self._lines = {entry: connection.Client(entry[0], authkey=entry[1]) for entry in others}
        threading.Thread(target=self._outlast_peers).start()

    def offer(self, shard: Shard) -> int:
        self._shards.append(shard)
        return len(self._shards) - 1

    def ask(self, rank: int, shard: int, steps: int, indices: list[int]) -> Iterator[tuple[int, Any]]:
        line = self._lines.get(self._directory[rank])
        if line is None:
            return
        try:
            line.send_bytes(json.dumps([shard, steps, indices]).encode())
            for index in indices:
                part = torch.load(io.BytesIO(line.recv_bytes()), weights_only=True)
                if part is not None:
                    yield index, part
        except (EOFError, OSError) as error:
            raise PlanError(f"oomless could not get rank {rank}'s part of the optimizer's state.") from error

    def _accept(self) -> None:
        while True:
            with contextlib.suppress(AuthenticationError, EOFError, ConnectionError):
                threading.Thread(target=self._serve, args=(self._listener.accept(),), daemon=True).start()

    def _serve(self, line: Any) -> None:
        try:
            with line, contextlib.suppress(EOFError, OSError):
                for request in iter(line.recv_bytes, b""):
                    shard, steps, indices = json.loads(request)
                    for part in self._shards[shard].parts(steps, indices):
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


def _from_all_ranks(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _address_facing_master() -> str:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((os.environ.get("MASTER_ADDR", socket.gethostname()), 1))  # picks a route and sends nothing
        return str(probe.getsockname()[0])
