"""Converting tables to arrays, in two passes: one to learn what each column holds, and one to convert it."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fedloom.core.errors import InputError
from fedloom.core.numeric import Array
from fedloom.data.io import limits
from fedloom.data.tabular.cells import NUMBERS, CellType, cell_types, mistaken_number, numbers_of
from fedloom.data.tabular.tables import Block, Table


class Cell(NamedTuple):
    """One cell of a table, for messages."""

    location: str
    column: str
    value: str

    def __str__(self) -> str:
        return f"{self.location}: '{self.column}' is {self.value!r}"


@dataclass
class ColumnStats:
    """Statistics of one column, over all the tables."""

    name: str
    counts: Array
    """The number of cells, by table and cell type."""
    distinct: set[str] = field(default_factory=set)
    """The column's values, until there are more than the limit on categories."""
    examples: dict[tuple[int, CellType], Cell] = field(default_factory=dict)
    """The first cell of each table and cell type."""

    def count(self, *kinds: CellType) -> int:
        return int(self.counts[:, kinds].sum())

    def example(self, *kinds: CellType) -> Cell:
        return next(cell for (_, kind), cell in self.examples.items() if kind in kinds)

    def distinct_of(self, *kinds: CellType) -> list[str]:
        values = sorted(self.distinct)
        found = cell_types(pa.array(values, pa.string()))
        return [value for value, kind in zip(values, found, strict=True) if kind in kinds]

    def holds_numbers(self, fix: str) -> bool:
        """Whether the column is numeric. Numbers with units, or with a few words among them, are refused."""
        numbers = self.count(*NUMBERS)
        almost = self.count(CellType.ALMOST_NUMBER)
        words = self.count(CellType.WORD)
        if not almost and not words:
            return bool(numbers) or not self.count(CellType.PLACEHOLDER)
        # A few values that recur, such as 1st and 2nd, are names. Many are measurements.
        are_measurements = numbers > 0 or len(self.distinct_of(CellType.ALMOST_NUMBER)) > min(10, almost / 2)
        measured = almost if are_measurements else 0
        has_many_numbers = len(self.distinct_of(*NUMBERS)) > max(10, len(self.distinct_of(CellType.WORD)))
        if numbers + measured < max(words, 1) and not has_many_numbers:
            return False
        cell = self.example(CellType.ALMOST_NUMBER, CellType.WORD)
        what = f"which is {mistaken_number(cell.value) or 'not a plain number'}"
        if numbers:
            what = "in a column of numbers. Write a plain number, or leave the cell empty"
        raise InputError(f"{cell}, {what}. If the column is as you meant it, {fix}.")


@dataclass(frozen=True)
class ParsedRows:
    """The converted rows of all the tables, one table after another."""

    numbers: Array
    """The values, by row and column. A column of text holds each cell's index in `texts`."""
    texts: dict[str, list[str]]
    """A text column's distinct values, in order of appearance."""
    lines: Array
    ends: Array
    tables: Sequence[Table]

    def locate(self, row: int) -> str:
        return self.tables[int(np.searchsorted(self.ends, row, side="right"))].locate(self.lines[row])


class ColumnScan:
    """The first pass over some tables, which collects statistics of the named columns."""

    def __init__(self, tables: Sequence[Table], names: Sequence[str], trained: int | None = None) -> None:
        """The first `trained` tables hold the training rows. By default all do."""
        self.tables = tables
        self.columns = {name: ColumnStats(name, np.zeros((len(tables), len(CellType)), np.int64)) for name in names}
        self.rows = np.zeros(len(tables), np.int64)
        for number, table in enumerate(tables):
            for block in table.blocks(list(self.columns)):
                self._add(number, block)
            if not self.rows[number]:
                raise InputError(f"{table.file} has a header but no rows. Copy it again, or remove it.")
            if number + 1 == (trained or len(tables)):
                self.in_training = copy.deepcopy(self.columns)
                """The statistics of the training tables alone, which decide how a column is read."""

    def _add(self, table: int, block: Block) -> None:
        self.rows[table] += len(block.lines)
        kinds = cell_types(block.values)
        values = block.values.to_numpy(zero_copy_only=False)
        for column, codes in zip(self.columns.values(), block.codes.T, strict=True):
            counts = np.bincount(kinds[codes], minlength=len(CellType))
            for kind in np.flatnonzero((counts > 0) & (column.counts[table] == 0)).tolist():
                row = np.argmax(kinds[codes] == kind)
                where = self.tables[table].locate(block.lines[row])
                column.examples[table, CellType(kind)] = Cell(where, column.name, values[codes[row]])
            column.counts[table] += counts
            if len(column.distinct) <= limits.CATEGORIES:
                column.distinct.update(values[codes])

    def convert(self, names: Sequence[str], numeric: set[str], decimal: str | None) -> ParsedRows:
        """Make the second pass, and return the named columns in this order."""
        ends = np.cumsum(self.rows)
        numbers = np.empty((ends[-1], len(names)))
        lines = np.empty(ends[-1], np.uint32)
        texts: dict[str, dict[str, int]] = {name: {} for name in names if name not in numeric}
        is_numeric = np.array([name in numeric for name in names])
        start = 0
        for table, mark, block in self._blocks(names, numeric, decimal):
            rows = numbers[start : start + len(block.lines)]
            rows[:] = numbers_of(block.values, mark)[block.codes]
            invalid = np.argwhere((np.abs(rows) > 1e38) & is_numeric)
            if len(invalid):
                row, at = invalid[0]
                cell = Cell(table.locate(block.lines[row]), names[at], block.values[block.codes[row, at]].as_py())
                otherwise = f"too large, or is no number with the file's decimal mark '{mark}'. Write all numbers alike"
                raise InputError(f"{cell}, which is {mistaken_number(cell.value) or otherwise}.")
            for at in np.flatnonzero(~is_numeric).tolist():
                rows[:, at] = _text_codes(block, at, texts[names[at]])
            lines[start : start + len(rows)] = block.lines
            start += len(rows)
        return ParsedRows(numbers, {name: list(seen) for name, seen in texts.items()}, lines, ends, self.tables)

    def _blocks(
        self, names: Sequence[str], numeric: set[str], decimal: str | None
    ) -> Iterator[tuple[Table, str, Block]]:
        columns = [self.columns[name] for name in names if name in numeric]
        for number, table in enumerate(self.tables):
            if table.separator is None and self._stores_numbers(number, columns, decimal):
                mark = "."
            else:
                mark = decimal or self._decimal_mark(number, columns)
            yield from ((table, mark, block) for block in table.blocks(names))

    def _stores_numbers(self, number: int, columns: list[ColumnStats], decimal: str | None) -> bool:
        """Whether the decimals of a file that is not CSV are numbers. In a workbook or in JSON, all may be text."""
        if self.tables[number].file.is_parquet():
            return True
        if not any(column.counts[number, [CellType.POINT, CellType.POINT_OR_THOUSANDS]].any() for column in columns):
            return False
        ambiguous = (column.examples.get((number, CellType.COMMA_OR_THOUSANDS)) for column in columns)
        example = next(filter(None, ambiguous), None)
        if example and decimal != ".":
            raise InputError(
                f"{example}, as text. Store it as a number or, if the comma marks thousands, "
                'set data.source.decimal to ".".'
            )
        return True

    def _decimal_mark(self, number: int, columns: list[ColumnStats]) -> str:
        """The decimal mark that the file's numbers show, or else those of the files with its separator.

        1,234 shows neither mark, nor does 1.234 between semicolons.
        """
        separator = self.tables[number].separator
        counts = sum((column.counts for column in columns), np.zeros((len(self.tables), len(CellType))))
        points, commas = counts[number, [CellType.POINT, CellType.COMMA]]
        if points or commas:
            return "," if commas > points else "."
        of_separator = counts[[table.separator == separator for table in self.tables]].sum(0)
        points, commas = of_separator[[CellType.POINT, CellType.COMMA]]
        if bool(points) != bool(commas):
            return "," if commas else "."
        ambiguous = [CellType.COMMA_OR_THOUSANDS]
        if separator == ";" or commas:
            ambiguous.append(CellType.POINT_OR_THOUSANDS)
        for kind in ambiguous:
            for example in filter(None, (column.examples.get((number, kind)) for column in columns)):
                raise InputError(
                    f"{example}, and nothing shows whether that mark is for decimals or for thousands. "
                    'Write it another way or, for a data source, set data.source.decimal to "," or ".".'
                )
        return "."


def _text_codes(block: Block, column: int, seen: dict[str, int]) -> Array:
    """Each cell's index among the column's distinct values, in order of appearance. New values are added to `seen`."""
    encoded = block.values.take(block.codes[:, column]).dictionary_encode()
    codes = [seen.setdefault(value, len(seen)) for value in encoded.dictionary.to_pylist()]
    return np.asarray(np.take(codes, encoded.indices))
