"""Excel workbooks: choosing the sheet, and reading its cells as the text that a CSV file would hold."""

import contextlib
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath
from typing import Any

from fedloom.core.errors import InputError, first_few, suggestion
from fedloom.data.io import limits
from fedloom.data.io.files import File
from fedloom.data.tabular.delimited import SAMPLE_LINES, Header, Record, header_among, normalize_name

SUFFIXES = (".xlsx", ".xlsm")

_MAX_ROWS = 2**20
"""Excel's own limit."""
_MERGED = re.compile(rb'mergeCell ref="([A-Z]+\d+:[A-Z]+(?P<last_row>\d+))"')
_AS_CSV = "save it as CSV"


def is_workbook(file: File) -> bool:
    return PurePosixPath(file.name).suffix.lower() in SUFFIXES and file.head().startswith(b"PK")


def find_sheet(file: File, needed: Sequence[str], names: list[str] | None, sheet: str | None) -> tuple[str, Header]:
    """The sheet that is named, or else the one visible sheet that has the `needed` columns, and its header."""
    with _opened(file, values=True) as workbook:
        titles = [each.title for each in workbook.worksheets if sheet or each.sheet_state == "visible"]
    if sheet and sheet not in titles:
        raise InputError(f"data.source.sheet: {file} has no sheet '{sheet}'. {suggestion(sheet, titles)}")
    headers = {}
    errors = []
    tried = [sheet] if sheet else titles
    for title in tried:
        try:
            sample = list(itertools.islice(rows_of(file, title), SAMPLE_LINES))
            if sample:
                width = max(len(cells) for _, cells in sample)
                padded = [(row, cells + [""] * (width - len(cells))) for row, cells in sample]
                headers[title] = header_among(file, {"\t": padded}, needed, names)
        except InputError as error:
            errors.append(error)
    wanted = {*map(normalize_name, needed)}
    fitting = [title for title, header in headers.items() if wanted <= {*map(normalize_name, header.names)}]
    if len(fitting) > 1 or (fitting and any(isinstance(error, _BadCell) for error in errors)):
        raise InputError(f"{file} has several sheets: {first_few(titles)}. Name one in data.source.sheet.")
    if not headers:
        raise errors[0] if errors else InputError(f"{file} is empty. Copy it again.")
    title = next(iter(fitting or headers))
    _refuse_merged_cells(file, title, headers[title].first_line)
    return title, headers[title]


def _refuse_merged_cells(file: File, sheet: str, header_row: int) -> None:
    """Refuse merged cells below the header, since all but the first would be read as missing.

    This searches the XML: openpyxl lists them only for a sheet that it loads whole.
    """
    with _opened(file, values=True) as workbook, workbook[sheet]._get_source() as xml:
        text = b""
        while block := xml.read(2**20):
            text = text[-100:] + block
            for merged in _MERGED.finditer(text):
                if int(merged["last_row"]) > header_row:
                    raise InputError(
                        f"{file}, sheet '{sheet}': the cells {merged[1].decode()} are merged. "
                        "Unmerge them, and fill in each."
                    )


class _BadCell(InputError):
    """A sheet cannot be read, so it may or may not be the one that is wanted."""


def rows_of(file: File, sheet: str) -> Iterator[Record]:
    """The sheet's rows that are not empty, each with its number, and without its empty last cells."""
    packed = file.path.stat().st_size
    unpacked = 0
    # openpyxl gives either formulas or their results, and one that was never calculated looks like an empty cell.
    results = _cells(file, sheet, values=True)
    results_at = 0
    for number, row in enumerate(_cells(file, sheet, values=False), 1):
        formulas = [cell for cell in row if cell.data_type == "f"]
        if formulas:
            row = next(itertools.islice(results, number - results_at - 1, None))
            results_at = number
            for cell in formulas:
                result = row[cell.column - 1]
                if result.value is None and result.data_type == "n":
                    raise _BadCell(
                        f"{file}, sheet '{sheet}', cell {cell.coordinate} is a formula without a stored result. "
                        "Open the workbook in a spreadsheet program, and save it."
                    )
        cells = ["" if cell.value is None else str(cell.value) for cell in row]
        # Empty cells and repeated texts take next to no room in the file.
        unpacked += len(cells) + sum(map(len, cells))
        limits.check_expansion(file.origin, packed, unpacked, _AS_CSV)
        if number > _MAX_ROWS:
            raise InputError(f"{file} has more than the {_MAX_ROWS:,} rows that a sheet can hold. Save it as CSV.")
        while cells and not cells[-1].strip():
            cells.pop()
        if cells:
            yield number, cells


def _cells(file: File, sheet: str, values: bool) -> Iterator[Sequence[Any]]:
    with _opened(file, values) as workbook:
        workbook[sheet].reset_dimensions()  # Some programs state too small a size, which would lose rows.
        yield from workbook[sheet].iter_rows()


@contextlib.contextmanager
def _opened(file: File, values: bool) -> Iterator[Any]:
    import openpyxl

    try:
        with file.path.open("rb") as stream:
            unpacked = sum(member.file_size for member in zipfile.ZipFile(stream).infolist())
            limits.check_expansion(file.origin, file.path.stat().st_size, unpacked, _AS_CSV)
            limits.check_size(f"{file}, unpacked,", unpacked, limits.IN_MEMORY_BYTES)
            with warnings.catch_warnings(action="ignore"):  # about styles and other things that it would not keep
                workbook = openpyxl.load_workbook(stream, read_only=True, data_only=values, keep_links=False)
            yield workbook
    except (InputError, MemoryError):
        raise
    except Exception as error:  # openpyxl lets through whatever its parsers raise
        raise InputError(f"{file} is truncated, damaged or not a workbook ({error}). Save it again.") from None
