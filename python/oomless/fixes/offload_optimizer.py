"""Keeps `share` of the optimizer's state in pinned host memory, and streams it through the card in groups: one
arrives while one is stepped and one leaves."""

from __future__ import annotations

from typing import Any

from oomless.fixes import Fix, _stepping, _transfer


class _Visit:
    """One group's state, for the time that it is on the card."""

    def __init__(self, optimizer: Any, parameters: list[Any]) -> None:
        self.parameters = parameters
        self._state = optimizer.state
        self._homes: dict[tuple[int, Any], Any] = {}
        self._arriving = []
        for parameter in parameters:
            for key, value in _stepping.movable_state(self._state.get(parameter, {})):
                if value.is_cpu:
                    home = value if value.is_pinned() else _transfer.pinned_like(value).copy_(value)
                    self._state[parameter][key] = self._homes[id(parameter), key] = home
                    self._arriving.append((parameter, key, _transfer.fetch(home, parameter.device)))

    def arrive(self) -> None:
        for parameter, key, copy in self._arriving:
            self._state[parameter][key] = copy.finish()

    def leave(self) -> list[_transfer.Copy]:
        leaving = []
        for parameter in self.parameters:
            for key, value in _stepping.movable_state(self._state.get(parameter, {})):
                if value.is_cuda:
                    home = self._homes.get((id(parameter), key))
                    if home is None or (home.shape, home.dtype) != (value.shape, value.dtype):
                        home = _transfer.pinned_like(value)
                    leaving.append(_transfer.send(value, home))
                    self._state[parameter][key] = home
        return leaving


def _stream(optimizer: Any, groups: list[list[Any]], step: _stepping.Step) -> None:
    leaving: list[_transfer.Copy] = []
    last_sent = []
    upcoming = _Visit(optimizer, groups[0])
    for following in [*groups[1:], []]:
        visit, upcoming = upcoming, _Visit(optimizer, following)
        visit.arrive()
        step(visit.parameters)
        for copy in leaving:
            copy.finish()
        leaving = visit.leave()
        last_sent += [copy.done for copy in leaving]
    for copy in leaving:
        copy.finish()
    # The script may read or save the state as soon as the step returns.
    for event in reversed(last_sent):
        event.synchronize()


def install(fix: Fix) -> None:
    def step_from_host(optimizer: Any, parameters: list[Any], step: _stepping.Step) -> None:
        room = fix.options.get("share", 1) * sum(map(_transfer.size_of, parameters))
        hosted, resident = [], []
        for parameter in parameters:
            if room > 0 and parameter.is_cuda:
                hosted.append(parameter)
                room -= _transfer.size_of(parameter)
            else:
                resident.append(parameter)
        if hosted:
            _stream(optimizer, _stepping.in_groups(hosted, fix), step)
        _stepping.bring_back(optimizer, resident)
        for group in _stepping.in_groups(resident, fix):
            step(group)

    _stepping.load_state_to_host()
    _stepping.add_layer(fix, step_from_host, _stepping.GROUP)
