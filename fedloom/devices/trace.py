"""Reading a trace: a table of measured devices, with their speed, bandwidth and windows of availability."""

import logging
from dataclasses import dataclass

import numpy as np

from fedloom.core.errors import InputError, first_few, suggestion
from fedloom.core.numeric import Array
from fedloom.data.fetching import fetch_file
from fedloom.data.io.files import natural_order
from fedloom.data.tabular.columns import ColumnScan, ParsedRows
from fedloom.data.tabular.delimited import normalize_name
from fedloom.data.tabular.tables import open_table
from fedloom.devices.availability import FOREVER_US, Windows
from fedloom.devices.options import TraceDelays

log = logging.getLogger(__name__)

_FIGURES = ("ms_per_example", "delay_ms", "down_mbps", "up_mbps")
_NUMBERS = (*_FIGURES, "start_s", "end_s")


@dataclass(frozen=True)
class Trace:
    """A trace's devices, numbered in the order of their names, in which phone2 comes before phone10."""

    figures: dict[str, Array]
    """Speeds and bandwidths, by column and then by device. NaN where the table gives none."""
    windows: Windows | None


def read_trace(options: TraceDelays) -> Trace:
    table = open_table(fetch_file(options.path, "devices.delays.path"), ["device", *_NUMBERS])
    names = _known_columns(table.names, str(table.file))
    cells = ColumnScan([table], ["device", *names]).convert(["device", *names], set(names), None)
    columns = dict(zip(names, cells.numbers[:, 1:].T, strict=True))
    for name, values in columns.items():
        _refuse(cells, values < 0, f"{name} is negative")
        _refuse(cells, (values == 0) & name.endswith("mbps"), f"{name} is 0. Leave the cell empty for no figure")

    seen = cells.texts["device"]
    which = cells.numbers[:, 0].astype(int)
    _refuse(cells, np.array([not name for name in seen])[which], "the device has no name")
    device = np.argsort(sorted(range(len(seen)), key=lambda index: natural_order(seen[index])))[which]
    figures = {name: _by_device(cells, name, columns[name], device) for name in _FIGURES if name in columns}
    return Trace(figures, _windows(cells, columns, device, options.repeat_s))


def _known_columns(header: list[str], file: str) -> list[str]:
    keys = {normalize_name(name): name for name in header if name}
    unknown = [name for key, name in keys.items() if key not in ("device", *_NUMBERS)]
    known = [name for name in _NUMBERS if name in keys]
    for name in unknown:
        hint = suggestion(name, set(_NUMBERS) - set(known))
        if hint.endswith("?"):
            raise InputError(f"{file}: a trace has no column '{name}'. {hint} If not, remove the column.")
    if not known:
        raise InputError(f"{file} says nothing of its devices. Give it some of the columns {', '.join(_NUMBERS)}.")
    if unknown:
        log.warning("%s: a trace has no use for %s.", file, first_few(unknown))
    return known


def _by_device(cells: ParsedRows, name: str, values: Array, device: Array) -> Array:
    figure = np.full(device.max() + 1, np.nan)
    given = ~np.isnan(values)
    devices, first = np.unique(device[given], return_index=True)
    figure[devices] = values[given][first]
    differs = given & (values != figure[device])
    _refuse(cells, differs, f"{name} differs from this device's earlier row. Give each device one figure")
    return figure


def _windows(cells: ParsedRows, columns: dict[str, Array], device: Array, repeat_s: float | None) -> Windows | None:
    blank = np.full(len(device), np.nan)
    start_s = columns.get("start_s", blank)
    end_s = columns.get("end_s", blank)
    is_window = ~(np.isnan(start_s) & np.isnan(end_s))
    if not is_window.any():
        return None
    _refuse(cells, end_s < start_s, "end_s is before start_s. For a window over midnight, count on past repeat_s")
    if repeat_s:
        late = f"start_s is not within devices.delays.repeat_s, {repeat_s:g}. Raise that, or delete the row"
        _refuse(cells, start_s >= repeat_s, late)

    # A row with neither end gives only figures, and a device with no window at all is always available.
    rows = is_window | ~np.isin(device, device[is_window])
    start_us = _microseconds(start_s[rows], 0)
    end_us = _microseconds(end_s[rows], FOREVER_US)
    period_us = round(repeat_s * 1e6) if repeat_s else None
    if period_us:
        end_us[end_us == FOREVER_US] = period_us
    return Windows(int(device.max()) + 1, device[rows], start_us, end_us, period_us)


def _microseconds(seconds: Array, default_us: int) -> Array:
    return np.nan_to_num(np.round(seconds * 1e6), nan=default_us).clip(max=FOREVER_US).astype(np.int64)


def _refuse(cells: ParsedRows, is_wrong: Array, problem: str) -> None:
    if is_wrong.any():
        raise InputError(f"{cells.locate(int(is_wrong.argmax()))}: {problem}.")
