"""Tables in JSON, with an object for each row: one on each line, or all in one list."""

import json
import re
from collections.abc import Iterator
from typing import Any

from fedloom.core.errors import InputError
from fedloom.core.text import decode
from fedloom.data.io.files import File, with_suffix
from fedloom.data.tabular.delimited import lines_of, normalize_name, not_a_table

SUFFIXES = (".jsonl", ".ndjson")

_MAX_KEYS = 100_000


def is_json(file: File) -> bool:
    start = _start(file)
    is_named_so = bool(with_suffix([file.name], *SUFFIXES)) and not start.startswith(b"[")
    return is_named_so or re.match(rb'\{[ \t]*"', start) is not None or _is_list(file)


def place_in(file: File) -> str:
    """What a row is called, in messages."""
    return "record" if _is_list(file) else "line"


def _is_list(file: File) -> bool:
    start = _start(file)
    is_named_so = bool(with_suffix([file.name], ".json")) and start.startswith(b"[")
    return is_named_so or re.match(rb"\[\s*\{", start) is not None


def _start(file: File) -> bytes:
    return file.head().replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xfe\xff \t\r\n")  # in any encoding


def keys_of(file: File) -> list[str]:
    """The keys that any row has, in order of appearance."""
    keys: dict[str, int] = {}
    rows = 0
    for line, row in objects_of(file):
        rows += 1
        if not row.keys() <= keys.keys():
            keys |= {key: line for key in row if key not in keys}
            if len(keys) > _MAX_KEYS:
                raise InputError(f"{file} has more than the limit of {_MAX_KEYS:,} keys. Give every row the same.")
    if not keys:
        raise InputError(f"{file} is empty. Copy it again.")
    if rows == 1 and not _is_list(file) and any(isinstance(value, dict) for value in row.values()):
        raise not_a_table(file)
    spelled: dict[str, str] = {}
    for key, line in keys.items():
        # Taken as two columns, each would seem to be missing where the other is given.
        first = spelled.setdefault(normalize_name(key), key)
        if keys[first] != line:
            place = place_in(file)
            raise InputError(
                f"{file}, {place} {line} has {key!r}, but earlier {place}s have {first!r}. Spell them alike."
            )
    return list(keys)


def objects_of(file: File) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each row's number and object. Numbers stay text, as they are written."""
    return _objects_in_list(file) if _is_list(file) else _objects_on_lines(file)


def _objects_on_lines(file: File) -> Iterator[tuple[int, dict[str, Any]]]:
    with file.open_text() as text:
        for number, line in enumerate(lines_of(text, file), 1):
            if line.isspace():
                continue
            try:
                row = _parse(line)
                if not isinstance(row, dict):
                    raise ValueError("it is a list or a single value")
            except (ValueError, RecursionError) as error:
                cause = str(error).replace("line 1 column", "column")
                raise InputError(
                    f"{file}, line {number} is not one JSON object ({cause}). Complete or delete that line."
                ) from None
            yield number, row


def _objects_in_list(file: File) -> Iterator[tuple[int, dict[str, Any]]]:
    text = decode(file.read(), file.origin)
    try:
        rows = _parse(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not one JSON list of records ({error}). Complete it, or copy it again.") from None
    for number, row in enumerate(rows, 1):
        if not isinstance(row, dict):
            raise InputError(f"{file}, record {number} is no JSON object. Give each row as one, with keys for columns.")
        yield number, row


def _parse(text: str) -> Any:
    value = _DECODER.decode(text)
    if re.search(r"\\u[dD]", text):
        json.dumps(value, ensure_ascii=False).encode()  # which fails on half a character
    return value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row = dict(pairs)
    if len(row) < len(pairs):
        raise ValueError("it has a key twice")
    return row


_DECODER = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str, object_pairs_hook=_without_repeats)
