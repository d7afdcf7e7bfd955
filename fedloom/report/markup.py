"""The tables for a terminal, LaTeX and Markdown. In each, a user's name stays text."""

import re
import textwrap
import unicodedata

import rich.table
from rich import box
from rich.console import Console
from rich.text import Text

from fedloom.report.comparison import Report
from fedloom.report.tables import Table, advice, notes, results

_LATEX = {
    **{character: "\\" + character for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*`'!?"},  # which `\\` or a ligature would swallow
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "–": r"\textendash{}",
    "±": r"$\pm$",
    "×": r"$\times$",
    "≥": r"$\geq$",
    "≤": r"$\leq$",
    "µ": r"$\mu$",
}
_LATEX |= {
    letter: f"$\\{name.lower() if letter.islower() else name.title()}$".replace("amda", "ambda")
    for letter in "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"
    for name in unicodedata.name(letter).split()[-1:]
}


def print_report(report: Report, console: Console) -> None:
    """Where the terminal is too narrow, the columns continue in a further table: no figure is cut."""
    table = results(report)
    unbounded = console.options.update_width(10_000)
    shown = [0]
    for column in range(1, len(table.header)):
        width = console.measure(_for_terminal(table, [*shown, column]), options=unbounded).maximum
        if len(shown) > 1 and width > console.width:
            console.print(_for_terminal(table, shown), "")
            shown = [0]
        shown.append(column)
    console.print(_for_terminal(table, shown), "")
    console.print(Text(" ".join([*notes(report), *advice(report)]), style="dim"))


def _for_terminal(table: Table, columns: list[int]) -> rich.table.Table:
    drawn = rich.table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for column in columns:
        widest = max(len(line[column]) for line in table.lines)
        heading = textwrap.fill(table.header[column], max(widest, 10), break_long_words=False)
        drawn.add_column(Text(heading), justify="right" if column else "left", overflow="fold")
    for line in table.lines:
        drawn.add_row(*(Text(line[column]) for column in columns), style="bold" if line[0] in table.bold else "")
    return drawn


def latex(report: Report) -> str:
    """A table to \\input. It needs the booktabs and graphicx packages."""
    table = results(report)

    def line(cells: list[str], bold: bool = False) -> str:
        name, *figures = map(_latex_text, cells)
        figures = [re.sub(r"^-(?=\d)", "$-$", figure) for figure in figures]
        return " & ".join(rf"\textbf{{{cell}}}" if bold else cell for cell in [name, *figures]) + r" \\"

    caption = _latex_text(" ".join([f"{report.name}.", *notes(report)]))
    return "\n".join(
        [
            r"% Needs \usepackage{booktabs,graphicx}.",
            r"\begin{table*}",
            r"\centering",
            rf"\caption{{{caption}}}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{l{'r' * (len(table.header) - 1)}}}",
            r"\toprule",
            line(table.header),
            r"\midrule",
            *(line(cells, cells[0] in table.bold) for cells in table.lines),
            r"\bottomrule",
            r"\end{tabular}}",
            r"\end{table*}",
            "",
        ]
    )


def _latex_text(text: str) -> str:
    return re.sub("-(?=-)", "-{}", text.translate(str.maketrans(_LATEX)))


def markdown(report: Report) -> str:
    table = results(report)

    def line(cells: list[str], bold: bool = False) -> str:
        texts = (markdown_text(cell.strip()) for cell in cells)
        return f"| {' | '.join(f'**{text}**' if bold else text for text in texts)} |"

    lines = [line(table.header), "|:--" + "|--:" * (len(table.header) - 1) + "|"]
    lines += [line(cells, cells[0] in table.bold) for cells in table.lines]
    return "\n".join([*lines, "", markdown_text(" ".join([*notes(report), *advice(report)]))])


def markdown_text(text: str) -> str:
    """As character references, which no dialect of Markdown reads as markup."""
    return re.sub(r"[\\`*_{}\[\]<>#|~&!$:@]|(?<=www)\.", lambda found: f"&#{ord(found[0])};", text)
