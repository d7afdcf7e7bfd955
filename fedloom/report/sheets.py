"""The report's figures at full precision, as CSV."""

import math
from typing import Any

import pandas as pd

from fedloom.report.comparison import FINAL, VALIDATION, Report, Row
from fedloom.report.statistics import Estimate


def settings_sheet(report: Report) -> pd.DataFrame:
    """A line per setting."""
    return pd.DataFrame([_setting(report, row) for row in report.rows])


def runs_sheet(report: Report) -> pd.DataFrame:
    """A line per run: what the means are taken over."""
    return pd.DataFrame(
        {"setting": row.name, "seed": run.seed, "status": run.status, "run_id": run.id}
        | {name: report.values(row, each).get(run.seed, math.nan) for each, name in _names(report).items()}
        for row in report.rows
        for run in row.runs
    )


def to_csv(sheet: pd.DataFrame) -> bytes:
    """With a byte-order mark, without which Excel misreads names that are not ASCII."""
    return str(sheet.map(_not_a_formula).to_csv(index=False, lineterminator="\n")).encode("utf-8-sig")


def _not_a_formula(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(tuple("=+-@")) else cell


def _names(report: Report) -> dict[str, str]:
    names = {FINAL: report.metric}
    if report.chosen_on != report.metric:
        names[VALIDATION] = report.chosen_on
    return names | {cost: f"{cost}_to_target" for cost in report.costs}


def _setting(report: Report, row: Row) -> dict[str, Any]:
    line: dict[str, Any] = {"setting": row.name, "variant": row.variant, "best": row is report.best}
    line |= {"seeds": len(row.runs), "finished": row.statuses["finished"], "diverged": row.statuses["diverged"]}
    line["unfinished"] = len(row.runs) - row.ended
    if report.target:
        line["reached_target"] = report.reached(row)
    for quantity, name in _names(report).items():
        line |= _interval(name, report.estimate(row, quantity))
    if baseline := report.baseline_of(row):
        line["baseline"] = baseline.name
        for quantity, name in _names(report).items():
            difference = report.difference(row, quantity)
            line |= _interval(f"{name}_difference", difference)
            line |= {f"{name}_difference_pairs": difference.seeds, f"{name}_difference_p": difference.p_value}
    return line


def _interval(name: str, estimate: Estimate) -> dict[str, float]:
    mean, margin = estimate.mean, estimate.margin
    return {name: mean, f"{name}_low": mean - margin, f"{name}_high": mean + margin}
