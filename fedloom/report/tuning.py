"""The report's part on tuning: the table of winners with its warnings, and the list of all trials."""

import math
from collections import Counter

import pandas as pd

from fedloom.core.errors import first_few, plural
from fedloom.options.names import short_names, show_value
from fedloom.report.comparison import Report
from fedloom.report.searches import SearchResult
from fedloom.report.text_table import TextTable
from fedloom.report.units import NO_VALUE, unit_of

_TRIAL_COLUMNS = ["setting", "trial", "status", "winner", "rounds", "metric", "score", "run_id"]


def searches_of(report: Report) -> dict[str, SearchResult]:
    """The search of each tuned setting, by the setting's name."""
    return {setting.name: setting.search for setting in report.settings if setting.search}


def option_names(report: Report) -> dict[str, str]:
    """The short name of each tuned option, by its dotted name."""
    options = (option for search in searches_of(report).values() for option in search.ranges)
    return short_names(dict.fromkeys(options))


def trials_frame(report: Report) -> pd.DataFrame:
    """The table with a row for each trial and a column for each tuned option. It is empty if nothing was tuned."""
    rows = [
        {"setting": name, "trial": trial.number, "status": trial.status, "winner": trial is search.best}
        | {"rounds": trial.rounds, "metric": search.metric, "score": trial.score, "run_id": trial.run_id}
        | trial.values
        for name, search in searches_of(report).items()
        for trial in search.trials
    ]
    frame = pd.DataFrame(rows, columns=[*_TRIAL_COLUMNS, *option_names(report)])
    return frame.astype({"rounds": "Int64", "score": float})


def winners(report: Report) -> TextTable | None:
    """The table of each tuned setting's winning values, or None if nothing was tuned."""
    searches = searches_of(report)
    if not searches:
        return None
    options = option_names(report)
    scores = [_score(search) for search in searches.values()]
    units = {search.metric: unit_of(search.metric, scores) for search in searches.values()}
    header = ["Setting", *options.values(), *(unit.title for unit in units.values()), "Trials"]
    table = TextTable("Tuned values", header, [], ["Each setting's values are those of its best trial."])
    for row, (name, search) in enumerate(searches.items()):
        values = search.best.values if search.best else {}
        cells = [show_value(values[option]) if option in values else NO_VALUE for option in options]
        cells += [unit.number(_score(search)) if each == search.metric else NO_VALUE for each, unit in units.items()]
        counts = sorted(Counter(trial.status for trial in search.trials).items())
        table.rows.append([name, *cells, ", ".join(f"{count} {status}" for status, count in counts)])
        for column, option in enumerate(options, start=1):
            if option in values and search.edge(option):
                table.warnings.add((row, column))
    table.notes.append("Trials ran on one seed, and were ranked on validation data alone.")
    return table


def warnings(report: Report) -> list[str]:
    """The warnings about searches that are unfinished, had failures or may have missed a better value."""
    at_edges: dict[tuple[str, str, str], list[str]] = {}
    sentences = []
    for name, search in searches_of(report).items():
        for option, range_ in search.ranges.items():
            edge = search.edge(option)
            if edge:
                at_edges.setdefault((option, edge, show_value(range_.values)), []).append(name)
        failed = sum(trial.status == "failed" for trial in search.trials)
        if not search.is_over:
            sentences.append(f"{name} is still being tuned.")
        elif not search.best:
            sentences.append(f"No trial of {name} finished, so it has no runs. Change its ranges.")
        elif failed:
            sentences.append(f"{plural(failed, 'trial')} of {name} failed, so running again may change its winner.")
    leaking = [each.name for each in report.settings if each.search and each.test_rows == "redrawn"]
    if leaking:
        sentences.append(
            f"The trials of {first_few(leaking)} may have run on rows that a seed tests on. Run the sweep again."
        )
    for (option, end, ends), names in at_edges.items():
        sentences.append(
            f"The best {option} lies at the {end} edge of {ends} for {'; '.join(names)}. "
            "A better value may lie beyond it: widen the range, or raise tuning.trials."
        )
    return [f"Warning: {sentence}" for sentence in sentences]


def _score(search: SearchResult) -> float:
    return search.best.score if search.best and search.best.score is not None else math.nan
