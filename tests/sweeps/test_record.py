import pytest

from fedloom.core.errors import InputError
from fedloom.sweeps.record import SweepRecord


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
