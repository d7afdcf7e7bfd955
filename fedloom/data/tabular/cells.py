"""Parsing the text of a table's cell: as a number, a missing value or a category."""

import re
import unicodedata
from decimal import Decimal
from enum import IntEnum

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedloom.core.numeric import Array


class CellType(IntEnum):
    """What a cell's text looks like."""

    MISSING = 0
    PLACEHOLDER = 1
    """A cell such as - or none, which is missing among numbers, but a category among words."""
    WHOLE = 2
    POINT = 3
    """A number whose decimal mark must be a point."""
    COMMA = 4
    POINT_OR_THOUSANDS = 5
    COMMA_OR_THOUSANDS = 6
    ALMOST_NUMBER = 7
    """A cell such as $5, <0.1, 12 kg or inf."""
    WORD = 8


NUMBERS = [CellType.WHOLE, CellType.POINT, CellType.COMMA, CellType.POINT_OR_THOUSANDS, CellType.COMMA_OR_THOUSANDS]

_MISSING = r"(?i:|\?|na|n/a|n\.a\.|<na>|#n/a|#nv|nan|nat|null|\\n)"
_SPACES = " \u00a0\u202f'’"


def _number(mark: str) -> str:
    thousands = f"[{'.' if mark == ',' else ','}{_SPACES}]"
    whole = rf"(\d+|[1-9]\d{{0,2}}({thousands}\d{{3}})+)"
    return rf"[-+−]?({whole}([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?"


# The first that matches holds.
_PATTERNS = {
    CellType.MISSING: _MISSING,
    CellType.PLACEHOLDER: r"(?i:none|nil|missing|[-–—.]+)",
    CellType.WHOLE: rf"[-+−]?(\d+([eE][-+]?\d+)?|[1-9]\d{{0,2}}([{_SPACES}]\d{{3}})+)",
    CellType.POINT_OR_THOUSANDS: r"[-+−]?[1-9]\d{0,2}\.\d{3}",
    CellType.COMMA_OR_THOUSANDS: r"[-+−]?[1-9]\d{0,2},\d{3}",
    CellType.POINT: _number("."),
    CellType.COMMA: _number(","),
    CellType.ALMOST_NUMBER: r"[-+(<>=~≤≥$€£¥' ]*(\d[\d.,]*(\s*[%€$£)]|\s*[A-Za-zµ°/²]{1,6})?|(?i:inf|infinity))",
}
_MISTAKEN_NUMBERS = {
    r"\d{1,4}([-./])\d{1,2}\1\d{1,4}|\d{1,2}:\d\d(:\d\d)?": "a date or a time. Write it as a number of days or seconds",
    r"\d+(\.\d+){2,}": "an address or a code, not a number",
    r"[-+]?[\d.,]+\s*[%€$£A-Za-zµ°/²]+|[$€£¥]\s*[\d.,]+": "a number with a unit. Write the number alone",
}


def cell_types(values: pa.Array) -> Array:
    kinds = np.full(len(values), CellType.WORD, np.int8)
    open_ = np.arange(len(values))
    for kind, pattern in _PATTERNS.items():
        matched = _matches(values, pattern)
        kinds[open_[matched]] = kind
        values = values.filter(~matched)
        open_ = open_[~matched]
    return kinds


def numbers_of(values: pa.Array, mark: str) -> Array:
    """Parse numbers. A missing value gives NaN, and text that is no number with this decimal mark gives infinity."""
    valid = _matches(values, _number(mark))
    numbers = np.full(len(values), np.inf)
    plain = pc.replace_substring_regex(values.filter(valid), rf"[^-−\deE{mark}]", "")
    plain = pc.replace_substring(pc.replace_substring(plain, mark, "."), "−", "-")
    numbers[valid] = plain.cast(pa.float64()).to_numpy()
    others = np.flatnonzero(~valid)
    numbers[others[cell_types(values.filter(~valid)) <= CellType.PLACEHOLDER]] = np.nan
    return numbers


def is_missing(value: str) -> bool:
    return re.fullmatch(_MISSING, value) is not None


def normalize_category(value: str) -> str:
    """One spelling for a value that programs write in several: 1 and 1.0, 2.5 and 2,5, True and TRUE, ? and NA."""
    if is_missing(value):
        return ""
    value = unicodedata.normalize("NFKC", value)
    if re.fullmatch(r"-?[0-9]+[.,][0-9]+([eE][-+]?[0-9]{1,2})?", value):
        number = Decimal(value.replace(",", "."))
        return str(int(number)) if number == int(number) else value.replace(",", ".")
    return value.lower() if value.lower() in ("true", "false") else value


def category_order(value: str) -> tuple[float, str, str]:
    """A sort key: numbers by their value, then words whatever their case."""
    number = float(value) if re.fullmatch(r"-?\d+(\.\d+)?", value) else np.inf
    return number, value.casefold(), value


def _matches(values: pa.Array, pattern: str) -> Array:
    return np.asarray(pc.match_substring_regex(values, f"^(?:{pattern})$"))


def mistaken_number(value: str) -> str | None:
    """For a cell that only looks like a number, a phrase that says what it is and what to write, if that is known."""
    return next((phrase for pattern, phrase in _MISTAKEN_NUMBERS.items() if re.fullmatch(pattern, value)), None)
