"""Reading a table of any format as people save it, in blocks of cells as text."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fedloom.core.errors import InputError, plural, suggestion
from fedloom.core.numeric import Array
from fedloom.data.io import limits
from fedloom.data.io.files import File, damaged, is_readme, with_suffix
from fedloom.data.tabular import json_records, workbooks
from fedloom.data.tabular.delimited import Header, Record, find_header, lines_of, normalize_name, records_of

EXPECTED = "files that end in .csv, .tsv, .data, .dat, .parquet, .jsonl, .json or .xlsx"
LIST_SEPARATOR = "\x1f"
"""What lies between the items of a list, once it is a cell's text."""

_BLOCK_CELLS = 100_000
_TOTALS = {
    word + end for word in ("total", "totals", "grand total", "sum", "mean", "average", "median") for end in ("", ":")
}


def choose(names: list[str]) -> list[str]:
    names = [name for name in names if not is_readme(name)]
    tables = with_suffix(names, ".csv", ".tsv", ".tab", ".data", ".dat", ".parquet", ".pq")
    others = with_suffix(names, *json_records.SUFFIXES, *workbooks.SUFFIXES)
    return tables or with_suffix(names, ".txt") or others or with_suffix(names, ".json")


def index_of(name: str, header: list[str], table: str) -> int:
    found = [index for index, ours in enumerate(header) if normalize_name(ours) == normalize_name(name)]
    found = [index for index in found if header[index] == name] or found
    if not found:
        raise InputError(f"{table} has no column '{name}'. {suggestion(name, header)}")
    if len(found) > 1:
        raise InputError(f"{table} has {len(found)} columns named '{name}'. Rename all but one.")
    return found[0]


@dataclass(frozen=True)
class Block:
    """Some rows of a table. Each distinct cell is held once, so that it is parsed once."""

    values: pa.Array
    codes: Array
    """Which value each cell has, by row and column."""
    lines: Array

    @classmethod
    def of(cls, cells_by_column: pa.Array, lines: Array) -> "Block":
        encoded = pc.utf8_trim_whitespace(cells_by_column).dictionary_encode()
        return cls(encoded.dictionary, encoded.indices.to_numpy().reshape(-1, len(lines)).T, lines)


@dataclass(frozen=True, kw_only=True)
class Table(ABC):
    """One file's table, with its header."""

    file: File
    names: list[str]
    place: str = "row"
    """What comes before a row's number, in messages."""
    separator: str | None = None
    """What lies between cells, in a file of text. Other formats store numbers, whose decimal mark is the point."""
    list_column: str | None = None
    """The column whose cells may be lists."""

    def notes(self) -> list[str]:
        return []

    def locate(self, line: int) -> str:
        return f"{self.file}, {self.place} {line}"

    def index(self, name: str) -> int:
        return index_of(name, self.names, self.file.origin)

    def blocks(self, names: Sequence[str]) -> Iterator[Block]:
        return self._blocks([self.index(name) for name in names], max(1, _BLOCK_CELLS // len(self.names)))

    @abstractmethod
    def _blocks(self, indices: list[int], rows: int) -> Iterator[Block]: ...

    def _may_hold_lists(self, index: int) -> bool:
        return self.list_column is not None and self.index(self.list_column) == index

    def _nested(self, where: object, index: int) -> InputError:
        return InputError(
            f"{where}: '{self.names[index]}' holds lists or records. Leave it out of input_columns or, if it is a "
            "list of labels to predict, set task to multi_label."
        )


@dataclass(frozen=True, kw_only=True)
class DelimitedTable(Table):
    """A CSV or TSV file, which may have titles, repeated headers and totals among its rows."""

    header: Header

    def notes(self) -> list[str]:
        titles = self.header.titles
        return [f"Skipped {plural(titles, 'line')} above the table in {self.file.name}."] if titles else []

    def _blocks(self, indices: list[int], rows: int) -> Iterator[Block]:
        return _in_blocks(self._data_records(), indices, rows)

    def _records(self) -> Iterator[Record]:
        width = len(self.names)
        _, separator, first_line, widths, _ = self.header
        with self.file.open_text() as text:
            lines = itertools.islice(lines_of(text, self.file), first_line - 1, None)
            for line, cells in records_of(lines, separator, first_line, self.file):
                if len(cells) not in widths or (len(cells) > width and "".join(cells[width:]).strip()):
                    if len(cells) > width:
                        fix = f"Put quotes around any cell that holds a {separator!r}."
                    else:
                        fix = "Complete or delete that line."
                    raise self._wrong_width(line, cells, fix)
                yield line, cells

    def _data_records(self) -> Iterator[Record]:
        header = [normalize_name(name) for name in self.names]
        width = len(self.names)
        totals_from = 0
        is_category = False
        left = self._first_column()
        for line, cells in self._records():
            first = normalize_name(cells[left])
            # Files that were joined repeat their header.
            if first != header[left] or list(map(normalize_name, cells[:width])) != header:
                yield line, cells
            if first in _TOTALS:
                totals_from = totals_from or line
            elif totals_from:  # with data below it, such a word is a category
                totals_from = 0
                is_category = True
        if totals_from and not is_category:
            raise InputError(f"{self.locate(totals_from)} looks like a total. Delete it or, if it is data, move it up.")

    def _first_column(self) -> int:
        return 0

    def _wrong_width(self, line: int, cells: list[str], fix: str) -> InputError:
        return InputError(
            f"{self.locate(line)} has {plural(len(cells), 'cell')}, but there are {len(self.names)} columns. {fix}"
        )


@dataclass(frozen=True, kw_only=True)
class Sheet(DelimitedTable):
    """One sheet of a workbook."""

    title: str

    def _records(self) -> Iterator[Record]:
        for row, cells in workbooks.rows_of(self.file, self.title):
            if row >= self.header.first_line:
                if len(cells) > len(self.names):
                    raise self._wrong_width(row, cells, "Name that column, or clear the cell.")
                yield row, cells + [""] * (len(self.names) - len(cells))

    def _first_column(self) -> int:
        """The first column that has a name or a value, since a table may begin anywhere on its sheet."""
        _, cells = next(itertools.islice(self._records(), 1, None), (0, self.names))
        return next(at for at, pair in enumerate(zip(self.names, cells, strict=True)) if any(pair))


@dataclass(frozen=True, kw_only=True)
class JsonTable(Table):
    """A file of JSON objects, whose keys are its columns."""

    def _blocks(self, indices: list[int], rows: int) -> Iterator[Block]:
        records = (
            (line, [self._text(row.get(self.names[index]), line, index) for index in indices])
            for line, row in json_records.objects_of(self.file)
        )
        return _in_blocks(records, range(len(indices)), rows)

    def _text(self, value: Any, line: int, index: int) -> str:
        if isinstance(value, str):
            return value
        if value is None:
            return ""
        if isinstance(value, bool):
            return str(value).lower()
        if isinstance(value, list) and self._may_hold_lists(index) and all(isinstance(item, str) for item in value):
            return LIST_SEPARATOR.join(value)
        raise self._nested(self.locate(line), index)


@dataclass(frozen=True, kw_only=True)
class ArrowTable(Table):
    """A Parquet file, or anything else that gives Arrow's batches."""

    batches: Callable[[list[str], int], Iterable[pa.RecordBatch]]
    """The function that gives the batches, from the columns' names and the most rows that a batch may have."""
    first_row: int = 1
    """The number of the first row, in messages."""

    def _blocks(self, indices: list[int], rows: int) -> Iterator[Block]:
        done = 0
        try:
            for batch in self.batches([self.names[index] for index in indices], rows):
                cells = pa.concat_arrays([self._texts(batch[self.names[index]], index) for index in indices])
                yield Block.of(cells, np.arange(done, done + len(batch)) + self.first_row)
                done += len(batch)
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"{self.file} cannot be read as a table ({error}). Write it again.") from None

    def _texts(self, column: pa.Array, index: int) -> pa.Array:
        if hasattr(column.type, "value_field") and self._may_hold_lists(index):
            column = pc.binary_join(column.cast(pa.list_(pa.string())), LIST_SEPARATOR)
        if pa.types.is_nested(column.type):
            raise self._nested(self.file, index)
        return column.cast(pa.string()).fill_null("")


def open_table(file: File, needed: Sequence[str], names: list[str] | None = None, sheet: str | None = None) -> Table:
    """Open a file as a table. `needed` are names that its header should have, and `names` stand in for a header."""
    if file.is_parquet():
        return ArrowTable(file=file, names=open_parquet(file).schema_arrow.names, batches=partial(_batches, file))
    if json_records.is_json(file):
        return JsonTable(file=file, names=json_records.keys_of(file), place=json_records.place_in(file))
    if workbooks.is_workbook(file):
        title, header = workbooks.find_sheet(file, needed, names, sheet)
        return Sheet(file=file, names=header.names, place=f"sheet '{title}', row", header=header, title=title)
    header = find_header(file, needed, names)
    return DelimitedTable(file=file, names=header.names, place="line", separator=header.separator, header=header)


def _in_blocks(records: Iterator[Record], indices: Sequence[int], rows: int) -> Iterator[Block]:
    while batch := list(itertools.islice(records, rows)):
        cells = pa.array([cells[index] for index in indices for _, cells in batch], pa.string())
        yield Block.of(cells, np.array([line for line, _ in batch]))


def open_parquet(file: File) -> pq.ParquetFile:
    try:
        parquet = pq.ParquetFile(file.path)
    except (pa.ArrowException, OSError):
        raise damaged(file) from None
    groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
    # A column of one value packs into next to nothing, so its cells are counted too.
    unpacked = sum(max(group.total_byte_size, group.num_rows * group.num_columns) for group in groups)
    limits.check_expansion(file.origin, file.path.stat().st_size, unpacked)
    return parquet


def _batches(file: File, names: list[str], rows: int) -> Iterator[pa.RecordBatch]:
    yield from open_parquet(file).iter_batches(rows, columns=names, use_threads=False)
