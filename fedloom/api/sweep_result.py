"""A sweep's result in Python: its tables as DataFrames, and its report for a notebook."""

import base64
import os
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd
from rich.console import Console

from fedloom.report import files
from fedloom.report.markup import markdown, print_report
from fedloom.report.paper import PaperTable

if TYPE_CHECKING:
    from fedloom.flows.sweep import Outcome


class SweepResult:
    """The tables and the report of a sweep, as `run_sweep` returns them. A notebook shows its tables and its curves.

    Attributes:
        table: A row for each setting, with its means and intervals over the seeds.
        paper_table: The numbers of the table that the option `report` lays out.
        runs: A row for each setting and seed.
        trials: A row for each trial of the tuning.
        latex: The paper's table, in LaTeX.
    """

    def __init__(self, outcome: "Outcome") -> None:
        report = outcome.report
        self._report = report
        self._files = outcome.files
        hashes = {run.run_id: run.weights_sha256 for run in outcome.runs}
        runs = files.runs_frame(report)
        self.table: pd.DataFrame = files.settings_frame(report)
        self.paper_table: pd.DataFrame = PaperTable(report).frame()
        self.runs: pd.DataFrame = runs.assign(weights_sha256=runs["run_id"].map(hashes))
        self.trials: pd.DataFrame = outcome.trials
        self.latex: str = self._files["paper_table.tex"].decode()

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the report's files: an HTML page, LaTeX, CSV, Markdown and figures.

        Args:
            folder: The folder to write to. It is made if it is missing, and files of the same names are replaced.
        """
        files.write(self._files, Path(folder))

    def __repr__(self) -> str:
        console = Console(color_system=None, force_jupyter=False)
        with console.capture() as printed:
            print_report(self._report, console)
        return printed.get().rstrip()

    def _repr_markdown_(self) -> str:
        picture = self._files[files.leading_picture(self._report)]
        png = base64.b64encode(picture).decode()
        return f"{markdown(self._report)}\n\n![Curves](data:image/png;base64,{png})"
