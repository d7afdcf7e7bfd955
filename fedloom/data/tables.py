"""CSV, TSV and Parquet files as people save them: found headers, and cells streamed as text."""

import _csv
import csv
import io
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fedloom.data import limits
from fedloom.data.files import File, is_about_the_data, with_suffix
from fedloom.data.wording import count, some
from fedloom.errors import InputError, suggestion
from fedloom.numeric import Array

EXPECTED = "files that end in .csv, .tsv, .data, .dat or .parquet"

_SEPARATORS = (",", ";", "\t", "::", "|", " ")
_SAMPLE_LINES = 200
_BLOCK_CELLS = 100_000
_TOTALS = {word + end for word in ("total", "totals", "grand total", "sum", "mean", "average") for end in ("", ":")}

_Record = tuple[int, list[str]]
"""A line's number, and its cells."""


def choose(names: list[str]) -> list[str]:
    names = [name for name in names if not is_about_the_data(name)]
    tables = with_suffix(names, ".csv", ".tsv", ".tab", ".data", ".dat", ".parquet", ".pq")
    return tables or with_suffix(names, ".txt")


def key_of(name: str) -> str:
    """Column names match whatever their case and spacing."""
    return " ".join(name.casefold().split())


def index_of(name: str, header: list[str], table: str) -> int:
    found = [index for index, ours in enumerate(header) if key_of(ours) == key_of(name)]
    found = [index for index in found if header[index] == name] or found
    if not found:
        raise InputError(f"{table} has no column '{name}'. {suggestion(name, header)}")
    if len(found) > 1:
        raise InputError(f"{table} has {len(found)} columns named '{name}'. Rename all but one.")
    return found[0]


@dataclass(frozen=True)
class Block:
    """Some rows. Each distinct cell is held once, so that it is examined once."""

    values: pa.Array
    codes: Array
    """Which value each cell has, by row and column."""
    lines: Array

    @classmethod
    def of(cls, cells_by_column: pa.Array, lines: Array) -> "Block":
        encoded = pc.utf8_trim_whitespace(cells_by_column).dictionary_encode()
        return cls(encoded.dictionary, encoded.indices.to_numpy().reshape(-1, len(lines)).T, lines)


@dataclass(frozen=True)
class Table:
    file: File
    names: list[str]
    separator: str | None = None
    """None for Parquet."""
    first_line: int = 1
    widths: frozenset[int] = frozenset()

    def place(self, line: int) -> str:
        return f"{self.file}, {'line' if self.separator else 'row'} {line}"

    def index(self, name: str) -> int:
        return index_of(name, self.names, self.file.origin)

    def blocks(self, names: Sequence[str]) -> Iterator[Block]:
        indices = [self.index(name) for name in names]
        rows = max(1, _BLOCK_CELLS // len(self.names))
        if self.separator is None:
            yield from _parquet_blocks(self.file, [self.names[index] for index in indices], rows)
            return
        records = self._data_records(self.separator)
        while batch := list(itertools.islice(records, rows)):
            cells = pa.array([cells[index] for index in indices for _, cells in batch], pa.string())
            yield Block.of(cells, np.array([line for line, _ in batch]))

    def _data_records(self, separator: str) -> Iterator[_Record]:
        header, width = [key_of(name) for name in self.names], len(self.names)
        totals: list[int] = []
        line = 0
        with self.file.open_text() as text:
            lines = itertools.islice(_lines(text, self.file), self.first_line - 1, None)
            for line, cells in _records(lines, separator, self.first_line, self.file):
                if len(cells) not in self.widths or (len(cells) > width and "".join(cells[width:]).strip()):
                    raise self._misfit(line, len(cells))
                first = key_of(cells[0])
                # Files that were joined repeat their header.
                if first != header[0] or list(map(key_of, cells[:width])) != header:
                    yield line, cells
                if first in _TOTALS and len(totals) < 2:
                    totals.append(line)
        # Earlier in the file too, the word is a category.
        if totals == [line]:
            raise InputError(f"{self.place(line)} looks like a total. Delete it or, if it is data, move it up.")

    def _misfit(self, line: int, cells: int) -> InputError:
        quote = f"Put quotes around any cell that holds a {self.separator!r}."
        mend = quote if cells > len(self.names) else "Complete or delete that line."
        return InputError(
            f"{self.place(line)} has {count(cells, 'cell')}, but there are {len(self.names)} columns. {mend}"
        )


def open_table(file: File, needed: Sequence[str], names: list[str] | None = None) -> Table:
    """Find the separator and the header, which is the row that has most of the `needed` names."""
    with file.open() as stream:
        start = stream.read(4)
    if start == b"PAR1":
        return Table(file, _parquet(file).schema_arrow.names)
    if start in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
        raise InputError(f"{file} is a spreadsheet or an archive, not a table in text. Save it as CSV.")
    with file.open_text() as text:
        lines = list(itertools.islice(_lines(text, file), _SAMPLE_LINES))
    samples = {separator: _sample(lines, separator) for separator in _SEPARATORS}
    if not any(samples.values()):
        raise InputError(f"{file} is empty. Copy it again.")
    return _with_names(file, samples, names) if names else _with_header(file, samples, needed)


def _with_header(file: File, samples: dict[str, list[_Record]], needed: Sequence[str]) -> Table:
    keys = {key_of(name) for name in needed}
    candidates = []
    for separator, sample in samples.items():
        for at, (line, cells) in enumerate(sample):
            if len(cells) > 1 and (matches := len(keys & {*map(key_of, cells)})):
                width = _usual_width(sample[at + 1 :] or sample)
                header = _without_empty_end(cells)
                fit = (separator != " ", matches, width == len(cells), len(header), -line)
                widths = frozenset({len(cells), max(width, len(header))})
                candidates.append((fit, Table(file, header, separator, line, widths)))
    best = max(candidates, key=lambda candidate: candidate[0])[1] if candidates else None
    separator = _likeliest(samples)
    if best and (best.separator != " " or separator == " "):
        return best

    width = _usual_width(samples[separator])
    first = _without_empty_end(next(cells for _, cells in samples[separator] if len(cells) == width))
    if separator == "::" and width in (3, 4):
        return _with_names(file, samples, ["user", "item", "rating", "time"][:width])  # as MovieLens has it
    hint = suggestion(needed[0], first)
    if not hint.endswith("?"):
        hint = (
            f"Its first row is: {some(first, 20)}. "
            "If that is no header, add one or, for a data source, give data.source.column_names."
        )
    raise InputError(f"{file} has no column '{needed[0]}'. {hint}")


def _with_names(file: File, samples: dict[str, list[_Record]], names: list[str]) -> Table:
    fitting = {sep: sample for sep, sample in samples.items() if sample and _usual_width(sample) == len(names)}
    separator = _likeliest(fitting or samples)
    sample = samples[separator]
    width = _usual_width(sample)
    filled = max(len(_without_empty_end(cells)) for _, cells in sample if len(cells) == width)
    if not filled <= len(names) <= width:
        raise InputError(f"data.source.column_names has {len(names)} names, but {file} has {width} columns.")
    first_line = next((line for line, cells in sample if not _is_title(cells, width)), 1)
    return Table(file, names, separator, first_line, frozenset({width}))


def _is_title(cells: list[str], width: int) -> bool:
    filled = _without_empty_end(cells)
    if len(cells) != width and filled[0].startswith("#"):
        return True
    return len(filled) <= max(1, width // 2 - 1) and not any(cell.lstrip("-+.")[:1].isdigit() for cell in filled)


def _likeliest(samples: dict[str, list[_Record]]) -> str:
    """The separator that cuts most lines alike. Commas also occur in numbers, and spaces anywhere."""

    def fit(separator: str) -> tuple[bool, bool, int, bool]:
        widths = [len(cells) for _, cells in samples[separator]]
        usual = _usual_width(samples[separator])
        return usual > 1, separator != " ", widths.count(usual), separator != ","

    return max(samples, key=fit)


def _usual_width(records: list[_Record]) -> int:
    counts = Counter(len(cells) for _, cells in records)
    return max(counts, key=lambda width: (counts[width], width), default=0)


def _without_empty_end(cells: list[str]) -> list[str]:
    stripped = [cell.strip() for cell in cells]
    while stripped and not stripped[-1]:
        stripped.pop()
    return stripped


def _lines(text: io.TextIOWrapper, file: File) -> Iterator[str]:
    while line := text.readline(limits.LINE_CHARACTERS):
        if len(line) == limits.LINE_CHARACTERS:
            raise InputError(f"{file} has a line beyond the limit of {len(line):,} characters. Is it a table?")
        yield line


def _reader(lines: Iterable[str], separator: str) -> "_csv.Reader":
    if separator == "::":  # csv takes only one character
        return csv.reader((line.replace("::", "\x1f") for line in lines), delimiter="\x1f", strict=True)
    if separator == " ":
        lines = (line.strip() + "\n" for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)


def _sample(lines: list[str], separator: str) -> list[_Record]:
    """A line whose quotes are amiss is cut by itself, so that a title cannot swallow the header."""
    records, at = [], 0
    while at < len(lines):
        reader = _reader(lines[at:], separator)
        try:
            cells, used = next(reader), reader.line_num
        except csv.Error:
            cells, used = lines[at].split(separator), 1
        if "".join(cells).strip():
            records.append((at + 1, cells))
        at += used
    return records


def _records(lines: Iterable[str], separator: str, first_line: int, file: File) -> Iterator[_Record]:
    reader, line = _reader(lines, separator), first_line
    try:
        for cells in reader:
            if cells and (cells[0].strip() or "".join(cells).strip()):
                yield line, cells
            line = first_line + reader.line_num
    except csv.Error as error:
        raise InputError(f"{file}, line {line}: a quote is misplaced or never closed ({error}). Mend it.") from None


def _parquet(file: File) -> pq.ParquetFile:
    try:
        parquet = pq.ParquetFile(file.path)
    except (pa.ArrowException, OSError):
        raise InputError(f"{file} is truncated or damaged. Copy or download it again.") from None
    groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
    # A column of one value packs into next to nothing, so its cells are counted too.
    unpacked = sum(max(group.total_byte_size, group.num_rows * group.num_columns) for group in groups)
    limits.check_expansion(file.origin, file.path.stat().st_size, unpacked)
    return parquet


def _parquet_blocks(file: File, names: list[str], rows: int) -> Iterator[Block]:
    done = 0
    try:
        for batch in _parquet(file).iter_batches(rows, columns=names, use_threads=False):
            if nested := [name for name in names if pa.types.is_nested(batch[name].type)]:
                raise InputError(f"{file}: '{nested[0]}' holds lists or records. Leave it out of input_columns.")
            cells = pa.concat_arrays([batch[name].cast(pa.string()).fill_null("") for name in names])
            yield Block.of(cells, np.arange(done, done + len(batch)) + 1)
            done += len(batch)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{file} cannot be read as a table ({error}). Write it again.") from None
