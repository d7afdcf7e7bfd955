"""A table as plain text, which each format then escapes and lays out in its own way."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from rich.cells import cell_len

from fedloom.core.errors import first_few

Place = tuple[int, int]
"""A cell's row and column."""

_GAP = 3
_MOST_NAMED = 10
_UNWRAPPED = 10
"""A heading up to this long stays on one line."""


@dataclass(frozen=True)
class TextTable:
    """A table whose cells are formatted already."""

    title: str
    header: list[str]
    rows: list[list[str]]
    """The rows' cells. The first cell of a row is its name."""
    notes: list[str] = field(default_factory=list)
    """The caption's sentences: what a reader must know to read the table correctly."""
    groups: dict[int, str] = field(default_factory=dict)
    """The heading of each column's group, which stands above its own. Neighbours that have the same one share it."""
    bold: set[Place] = field(default_factory=set)
    warnings: set[Place] = field(default_factory=set)
    """The cells that tell of a missed target, or of a run that did not finish."""
    links: dict[Place, str] = field(default_factory=dict)

    def parts(self, width: float, wrap_names: bool = True) -> list[list[int]]:
        """The columns, cut into tables of about `width` characters and of one group. Each starts with the names."""
        widths = [self.width(column, wrap=wrap_names and not column) + _GAP for column in range(len(self.header))]
        parts = [[0, 1]]
        for column in range(2, len(self.header)):
            is_full = sum(widths[each] for each in parts[-1]) + widths[column] > width
            if is_full or self.groups.get(column) != self.groups.get(column - 1):
                parts.append([0])
            parts[-1].append(column)
        return parts

    def width(self, column: int, wrap: bool = False) -> int:
        """The number of characters that a column needs. Its heading wraps between words, and with `wrap` its cells."""
        heading = self.header[column]
        cells = [row[column] for row in self.rows]
        if wrap:
            cells = " ".join(cells).split()
        widths = [cell_len(piece) for piece in [*heading.split(), *cells]]
        unwrapped = min(cell_len(heading), _UNWRAPPED)
        return max([unwrapped, *widths])


def listed(names: Iterable[str]) -> str:
    """The names of some rows, for a caption. One that has a comma is put in brackets, to tell it from two."""
    return first_few((f"({name})" if "," in name else name for name in names), _MOST_NAMED)
