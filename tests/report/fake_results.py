"""Runs and settings with known results."""

import dataclasses

import numpy as np
import pandas as pd

from fedloom.report.comparison import RunResult, SettingResult


def run(seed, accuracies, status="finished", seconds=10.0, **columns):
    """Each round takes `seconds`, 3,000 bytes and 5 client epochs."""
    rounds = np.arange(1, len(accuracies) + 1)
    costs = {"sim_time_s": rounds * seconds, "bytes_up": rounds * 1000, "bytes_down": rounds * 2000}
    history = {"round": rounds, **costs, "client_epochs": rounds * 5, "test_accuracy": accuracies}
    return RunResult(seed, status, pd.DataFrame(history | columns))


def setting(name, finals, **details):
    """A run per seed that climbs from 0.1 to its final value."""
    return SettingResult(name, [run(seed, [0.1, final]) for seed, final in enumerate(finals)], **details)


def validated(*settings):
    """The settings, with the same scores on validation rows as on test rows."""

    def with_validation(each):
        scores = {name.replace("test_", "validation_"): each.history[name] for name in each.logged if "test_" in name}
        return dataclasses.replace(each, history=each.history.assign(**scores))

    return [each.with_runs(with_validation) for each in settings]
