import dataclasses
from pathlib import Path

import pytest

from fedloom.core.errors import InputError
from fedloom.report.captions import notes
from fedloom.report.tables import results
from fedloom.sweeps.record import SweepRecord
from tests.report.fake_results import run

SAMPLES = Path(__file__).with_name("records")


def test_each_flow_run_adds_its_seeds_once_and_they_are_kept():
    record = SweepRecord(name="nightly")
    for flow_run_id in ("monday", "monday", "tuesday"):
        record.add_seeds([7, 0], flow_run_id, 2)
        record = SweepRecord.parse(record.model_dump_json().encode())
    assert record.seeds([7, 0]) == [7, 0, 8, 9, 10, 11]
    assert record.seeds([9, 0]) == [9, 0, 8, 10, 11]


def test_a_released_record_is_read_and_keeps_its_view():
    row = '{"name": "base", "variant": null, "baselines": [], "cells": {"0": "4f"}}'
    released = f'{{"format": 1, "name": "old", "target": null, "stops_at_target": false, "rows": [{row}]}}'
    record = SweepRecord.parse(released.encode())
    assert (record.rows[0].cells, record.view) == ({0: "4f"}, "fedloom")


def test_a_newer_format_is_refused():
    with pytest.raises(InputError, match="Upgrade"):
        SweepRecord.parse(b'{"format": 4, "name": "nightly"}')


def stored(format, options=None):
    """The report of a sample record, in which FedAvg is the more accurate and FedBuff spills less."""

    def run_of(seed, cell):
        score = 0.9 if cell.startswith("FedAvg") else 0.8
        columns = {name: [score] for name in ("validation_accuracy", "test_spill", "validation_spill")}
        return dataclasses.replace(run(seed, [score], **columns), options=options or {})

    return SweepRecord.parse((SAMPLES / f"{format}.json").read_bytes()).comparison(run_of)


def test_format_3_keeps_the_main_metric_and_the_unused_options():
    report = stored(3)
    assert (report.metric, [each.name for each in report.best]) == ("test_spill", ["FedBuff"])
    assert "strategy.fraction_of_clients_per_round does not apply to FedBuff." in notes(report)


@pytest.mark.parametrize(
    ("options", "best"),
    [
        ({"data.seed": "0"}, ["FedAvg"]),
        ({"data.seed": "null", "data.source.type": "mnist"}, ["FedAvg"]),
        ({"data.seed": "null", "data.source.type": "leaf_synthetic"}, []),
        ({"data.seed": "0", "stop.target.metric": "test_accuracy"}, []),
    ],
)
def test_format_2_has_a_best_only_if_its_runs_options_show_that_no_test_row_decides(options, best):
    report = stored(2, options)
    assert [row[:3] for row in results(report).rows] == [
        ["FedAvg", "2", "90.00 ± 0.00"],
        ["FedBuff", "2", "80.00 ± 0.00"],
    ]
    assert [each.name for each in report.best] == best


def test_format_2_leads_with_the_users_metric_under_their_loss():
    options = {"train.loss": "/lab/mine.py:loss", "evaluation.metrics": '["auc", "/lab/mine.py:spill"]'}
    assert stored(2, options).metric == "test_spill"
