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
    """The first cell of each is its name."""
    notes: list[str] = field(default_factory=list)
    """The caption's sentences: what a reader must know to read the table correctly."""
    groups: dict[int, str] = field(default_factory=dict)
    """By column, a heading above its own. Neighbours that have the same one share it."""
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
        """The characters that a column needs, if its heading wraps between words, and with `wrap` its cells too."""
        cells = [row[column] for row in self.rows]
        pieces = [*self.header[column].split(), *(" ".join(cells).split() if wrap else cells)]
        return max([min(cell_len(self.header[column]), _UNWRAPPED), *map(cell_len, pieces)])


def listed(names: Iterable[str]) -> str:
    """The names of some rows, for a caption. One that has a comma is put in brackets, to tell it from two."""
    return first_few((f"({name})" if "," in name else name for name in names), _MOST_NAMED)
