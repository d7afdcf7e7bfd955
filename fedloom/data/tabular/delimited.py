"""CSV and TSV files: splitting their lines into cells, and finding the separator and the header."""

import _csv
import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from fedloom.core.errors import InputError, first_few, suggestion
from fedloom.data.io import limits
from fedloom.data.io.files import File
from fedloom.data.tabular.cells import is_missing

# The default is less than a long document in one cell. csv has no such setting per reader.
csv.field_size_limit(max(csv.field_size_limit(), limits.LINE_CHARACTERS))

Record = tuple[int, list[str]]
"""A line's number, and its cells."""


def normalize_name(name: str) -> str:
    """A column's name in the form by which it is matched, whatever its case and spacing."""
    return " ".join(name.casefold().split())


def lines_of(text: io.TextIOWrapper, file: File) -> Iterator[str]:
    while line := text.readline(limits.LINE_CHARACTERS):
        if len(line) == limits.LINE_CHARACTERS:
            raise InputError(f"{file} has a line beyond the limit of {len(line):,} characters. Is it a table?")
        yield line


def _reader(lines: Iterable[str], separator: str) -> "_csv.Reader":
    if separator == "::":  # csv takes only one character
        return csv.reader((line.replace("::", "\x1f") for line in lines), delimiter="\x1f", strict=True)
    if separator == " ":
        lines = (line.strip() + "\n" for line in lines)
    else:
        padding = re.compile(f'" +(?=[{separator}\n])')  # csv refuses spaces after a closing quote
        lines = (padding.sub('"', line) if '" ' in line else line for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)


def _split_sample(lines: list[str], separator: str) -> list[Record]:
    """Split a file's first lines. One with bad quotes is split by itself, so a title cannot swallow the header."""
    records = []
    at = 0
    while at < len(lines):
        reader = _reader(lines[at:], separator)
        try:
            cells = next(reader)
            used = reader.line_num
        except csv.Error:
            cells = lines[at].split(separator)
            used = 1
        if "".join(cells).strip():
            records.append((at + 1, cells))
        at += used
    return records


def records_of(lines: Iterable[str], separator: str, first_line: int, file: File) -> Iterator[Record]:
    reader = _reader(lines, separator)
    line = first_line
    try:
        for cells in reader:
            if cells and (cells[0].strip() or "".join(cells).strip()):
                yield line, cells
            line = first_line + reader.line_num
    except csv.Error as error:
        raise InputError(f"{file}, line {line}: a quote is misplaced or never closed ({error}). Fix it.") from None


_SEPARATORS = (",", ";", "\t", "::", "|", " ")
SAMPLE_LINES = 200
_JSON = re.compile(r'\s*(\[\s*)?\{\s*"[^"]*"\s*:')
_LIBSVM = re.compile(r"[-+\d.,eE]+(\s+(qid|\d+):[-+\d.eE]+)*")
_NUMBER = re.compile(r"\s*[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?\s*")


class Header(NamedTuple):
    """A table's column names, and the layout of the lines that follow them."""

    names: list[str]
    separator: str
    first_line: int
    widths: frozenset[int]
    titles: int
    """How many lines of text lie above the table."""


def find_header(file: File, needed: Sequence[str], names: list[str] | None) -> Header:
    """Find the header: the row that has most of the `needed` names, unless `names` stand in for it."""
    with file.open_text() as text:
        lines = list(itertools.islice(lines_of(text, file), SAMPLE_LINES))
    if _JSON.match("".join(lines)):
        raise not_a_table(file)
    if _is_libsvm(lines):
        raise InputError(
            f"{file} is in libsvm's format, not a table. Read it in a python source, as "
            "fedloom.Data(sklearn.datasets.load_svmlight_file(path)) does."
        )
    return header_among(file, {separator: _split_sample(lines, separator) for separator in _SEPARATORS}, needed, names)


def _is_libsvm(lines: list[str]) -> bool:
    rows = [line.partition("#")[0].strip() for line in lines]
    rows = [row for row in rows if row]
    # One pair in each line may be a time of day.
    return all(map(_LIBSVM.fullmatch, rows)) and any(len(row.split()) > 2 for row in rows)


def not_a_table(file: File) -> InputError:
    return InputError(
        f"{file} is JSON, but not JSON Lines or a list of records. Save an object for each row or, if it is in "
        "LEAF's format, use a leaf source."
    )


def header_among(
    file: File, samples: dict[str, list[Record]], needed: Sequence[str], names: list[str] | None
) -> Header:
    """The header among a file's first rows, as each of some separators cuts them."""
    if not any(samples.values()):
        raise InputError(f"{file} is empty. Copy it again.")
    return _with_names(file, samples, names) if names else _with_header(file, samples, needed)


def _with_header(file: File, samples: dict[str, list[Record]], needed: Sequence[str]) -> Header:
    keys = {normalize_name(name) for name in needed}
    candidates = []
    for separator, sample in samples.items():
        for at, (line, cells) in enumerate(sample):
            matches = keys & {*map(normalize_name, cells)}
            if len(cells) > 1 and matches and not _is_data(sample, at, matches):
                width = _usual_width(sample[at + 1 :] or sample)
                header = _without_empty_end(cells)
                fit = (separator != " ", len(matches), width == len(cells), len(header), -line)
                widths = frozenset({len(cells), max(width, len(header))})
                candidates.append((fit, Header(header, separator, line, widths, at)))
    best = None
    if candidates:
        _, best = max(candidates, key=lambda candidate: candidate[0])
    separator = _likeliest_separator(samples)
    if best and (best.separator != " " or separator == " "):
        return best

    width = _usual_width(samples[separator])
    first = _without_empty_end(next(cells for _, cells in samples[separator] if len(cells) == width))
    if separator == "::" and width in (3, 4):
        return _with_names(file, samples, ["user", "item", "rating", "time"][:width])  # as MovieLens has it
    hint = suggestion(needed[0], first)
    if not hint.endswith("?") or keys & {*map(normalize_name, first)} or any(map(_NUMBER.fullmatch, first)):
        hint = (
            f"Its first row is: {first_few(first, 20)}. "
            "If that is no header, add one or, for a data source, give data.source.column_names."
        )
    raise InputError(f"{file} has no column '{needed[0]}'. {hint}")


def _is_data(sample: list[Record], at: int, matches: set[str]) -> bool:
    """Whether a row that holds some of the wanted names holds them as values."""
    keys = [normalize_name(cell) for cell in sample[at][1]]
    alike = [(line, cells) for line, cells in sample if len(cells) == len(keys)]
    above = [cells for line, cells in alike if line < sample[at][0] and len(_without_empty_end(cells)) > 1]
    full = [cells for cells in above if sum(bool(cell.strip()) for cell in cells) > max(2, len(keys) / 2)]
    if len(full) > 2 or any(_NUMBER.fullmatch(cell) for cells in full for cell in cells):
        return True
    counted = [key for key in keys if key]
    if counted == [str(number) for number in range(len(counted))]:  # as pandas names an array's columns
        return False
    below = [[normalize_name(cell) for cell in cells] for line, cells in alike if line > sample[at][0]]
    for key, column in zip(keys, zip(*below, strict=True), strict=False):
        if key[:1].isalpha() and not is_missing(key) and all(map(_NUMBER.fullmatch, column)):
            return False  # a word above numbers is a name, even if the column y holds y and n
    columns = [index for index, key in enumerate(keys) if key in matches]
    recurs = any(row != keys and all(row[index] == keys[index] for index in columns) for row in below)
    return recurs or all(map(_NUMBER.fullmatch, matches))


def _with_names(file: File, samples: dict[str, list[Record]], names: list[str]) -> Header:
    fitting = {sep: sample for sep, sample in samples.items() if sample and _usual_width(sample) == len(names)}
    separator = _likeliest_separator(fitting or samples)
    sample = samples[separator]
    width = _usual_width(sample)
    filled = max(len(_without_empty_end(cells)) for _, cells in sample if len(cells) == width)
    if not filled <= len(names) <= width:
        raise InputError(f"data.source.column_names has {len(names)} names, but {file} has {width} columns.")
    titles = next((at for at, (_, cells) in enumerate(sample) if not _is_title(cells, width)), 0)
    line, first = sample[titles]
    rows = [
        [normalize_name(cell) for cell in cells[: len(names)]] for _, cells in sample[titles:] if len(cells) == width
    ]
    if rows[0] != [normalize_name(name) for name in names] and _looks_like_header(rows[0], rows[1:]):
        raise InputError(
            f"{file}, line {line} looks like a header: {first_few(first)}. Remove it, or data.source.column_names."
        )
    return Header(names, separator, line, frozenset({width}), titles)


def _looks_like_header(first: list[str], rest: list[list[str]]) -> bool:
    """Whether the first row is all words that no later row has, although the values of some column recur."""
    if not all(first) or any(map(_NUMBER.fullmatch, first)):
        return False
    columns = [{*column} for column in zip(*rest, strict=True)]
    is_new = all(cell not in column for cell, column in zip(first, columns, strict=False))
    return is_new and any(len(column) <= len(rest) / 2 for column in columns)


def _is_title(cells: list[str], width: int) -> bool:
    filled = _without_empty_end(cells)
    if len(cells) == width:
        return len(filled) == 1 and not _NUMBER.fullmatch(filled[0])
    return filled[0].startswith("#") or not any(map(_NUMBER.fullmatch, filled))


def _likeliest_separator(samples: dict[str, list[Record]]) -> str:
    """The separator that cuts most lines alike. Commas also occur in numbers, and spaces anywhere."""

    def fit(separator: str) -> tuple[bool, bool, int, bool]:
        widths = [len(cells) for _, cells in samples[separator]]
        usual = _usual_width(samples[separator])
        return usual > 1, separator != " ", widths.count(usual), separator != ","

    return max(samples, key=fit)


def _usual_width(records: list[Record]) -> int:
    counts = Counter(len(cells) for _, cells in records)
    return max(counts, key=lambda width: (counts[width], width), default=0)


def _without_empty_end(cells: list[str]) -> list[str]:
    stripped = [cell.strip() for cell in cells]
    while stripped and not stripped[-1]:
        stripped.pop()
    return stripped
