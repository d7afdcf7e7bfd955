"""When clients can be sent work."""

from dataclasses import dataclass

import numpy as np

from fedloom.core.numeric import Array

FOREVER_US = 2**62


@dataclass(frozen=True)
class Windows:
    """The times at which devices are available, each from `start_us` up to but not including `end_us`.

    They may overlap.
    """

    devices: int
    device: Array
    start_us: Array
    end_us: Array
    period_us: int | None
    """Where they repeat. Each starts within the first period, and may end in the next."""


class Availability:
    """Tells which clients are available at a moment. Client k is device k mod the number of devices."""

    def __init__(self, windows: Windows, clients: int) -> None:
        self._clients = clients
        self._devices = windows.devices
        self._period_us = windows.period_us
        self._device, self._start_us, self._end_us = _disjoint(windows, clients)
        self._openings = np.unique(self._start_us)
        self._changes = np.union1d(self._start_us, self._end_us)
        self._span = -1
        self._available = np.empty(0, int)

    def at(self, time_us: int) -> Array:
        time_us = self._on_the_trace(time_us)
        span = int(np.searchsorted(self._changes, time_us, side="right"))
        if span != self._span:
            is_open = np.zeros(self._devices, bool)
            is_open[self._device[(self._start_us <= time_us) & (time_us < self._end_us)]] = True
            self._span = span
            self._available = np.flatnonzero(np.resize(is_open, self._clients))
        return self._available

    def next_opening_us(self, time_us: int) -> int | None:
        now = self._on_the_trace(time_us)
        later = self._openings[np.searchsorted(self._openings, now, side="right") :]
        if len(later):
            return time_us - now + int(later[0])
        if self._period_us and len(self._openings):
            return time_us - now + self._period_us + int(self._openings[0])
        return None

    def most(self) -> int:
        clients = -(-(self._clients - self._device) // self._devices)
        balance = np.zeros(len(self._changes), int)
        np.add.at(balance, np.searchsorted(self._changes, self._start_us), clients)
        np.subtract.at(balance, np.searchsorted(self._changes, self._end_us), clients)
        return int(balance.cumsum().max(initial=0))

    def _on_the_trace(self, time_us: int) -> int:
        return time_us % self._period_us if self._period_us else min(time_us, FOREVER_US - 1)


def _disjoint(windows: Windows, clients: int) -> tuple[Array, Array, Array]:
    """The windows of the devices in use, folded into one period, and joined where they touch."""
    device = windows.device
    start = windows.start_us
    end = windows.end_us
    period = windows.period_us
    if period:
        device = np.concatenate([device, device])
        start = np.concatenate([start, np.zeros_like(start)])
        end = np.concatenate([end, end - period]).clip(max=period)
    used = (device < clients) & (start < end)
    device = np.tile(device[used], 2)
    moments = np.concatenate([start[used], end[used]])
    opens = np.repeat([1, -1], used.sum())
    order = np.lexsort((-opens, moments, device))
    device = device[order]
    moments = moments[order]
    opens = opens[order]
    depth = opens.cumsum()
    first = (depth == 1) & (opens == 1)
    last = depth == 0
    return device[first], moments[first], moments[last]
