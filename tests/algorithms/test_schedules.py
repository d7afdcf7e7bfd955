"""The clock's rules, as they show in the table of uploads."""

import tracemalloc

import numpy as np
import pytest

import fedloom
from fedloom.core.errors import InputError, RunError
from fedloom.core.messages import ClientTask
from tests import tiny
from tests.algorithms.support import experiment, simulate, trace

EVERYONE = {"fraction_of_clients_per_round": 1.0}
ONE_AT_A_TIME = {"type": "FedBuff", "concurrency": 3, "buffer_size": 1}


def timed(strategy, rounds, seconds, overrides=None, **data):
    """A run in which each client's task takes this many seconds."""
    devices = {"devices": {"ms_per_example": 125, "delays": "none"}}
    return simulate(strategy, rounds, devices | (overrides or {}), sizes=[4 * each for each in seconds], **data)


def windows(folder, *spans, **options):
    rows = "".join(f"{device},{start},{end}\n" for device, (start, end) in enumerate(spans))
    return trace(folder, "device,start_s,end_s\n" + rows, **options)


def rows(result, *columns):
    return list(result.uploads[list(columns)].itertuples(index=False, name=None))


def test_arrivals_and_staleness_under_fedbuff():
    arrivals = rows(timed(ONE_AT_A_TIME, 6, [2, 3, 7]), "client", "time_s", "staleness")
    assert arrivals == [(0, 2, 0), (1, 3, 1), (0, 4, 1), (0, 6, 0), (1, 6, 2), (2, 7, 5)]


def test_uploads_in_flight_at_the_end_are_not_listed():
    result = timed(ONE_AT_A_TIME, 4, [2, 3, 7])
    assert rows(result, "client", "time_s") == [(0, 2), (1, 3), (0, 4), (0, 6)]


def test_an_upload_comes_before_the_tick_of_its_instant():
    result = timed({"type": "FedAsync", "epoch_delay_ms": 1000}, 3, [2])
    assert rows(result, "sent_time_s", "time_s", "staleness") == [(0, 2, 0), (2, 4, 0), (4, 6, 0)]


def test_a_tick_that_finds_nobody_free_is_lost():
    result = timed({"type": "FedAsync", "epoch_delay_ms": 2000}, 3, [3])
    assert rows(result, "sent_time_s", "time_s") == [(0, 3), (4, 7), (8, 11)]


def test_a_late_upload_is_applied_but_makes_no_quorum():
    result = timed({"type": "FedSemiSync", "number_clients_per_round": 2}, 2, [2, 3])
    assert rows(result, "client", "round", "time_s", "outcome") == [
        (0, 1, 2, "applied"),
        (1, 2, 3, "applied"),
        (0, 2, 4, "applied"),
    ]


def test_an_upload_at_the_deadline_counts_and_a_later_one_is_waste():
    result = timed(EVERYONE | {"deadline_ms": 3000}, 2, [2, 3, 4])
    assert rows(result, "client", "time_s", "outcome")[:3] == [
        (0, 2, "applied"),
        (1, 3, "applied"),
        (2, 4, "discarded"),
    ]
    last = result.history.iloc[-1]
    assert (last["client_epochs"], last["wasted_epochs"], last["participation"]) == (10, 2, 2 / 3)


def test_a_round_that_loses_everyone_leaves_the_model_alone():
    result = timed(EVERYONE, 2, [2, 3], {"devices.dropout_rate": 0.999})
    assert rows(result, "time_s", "outcome") == [(time, "dropped") for time in (2, 3, 5, 6)]
    last = result.history.iloc[-1]
    assert (last["rounds_skipped"], last["bytes_up"], last["bytes_down"]) == (2, 0, 4 * 60)
    assert np.isnan(last["train_loss"])
    assert not tiny.flat(result.weights).any()


@pytest.mark.parametrize(
    ("strategy", "replies"),
    [
        ({"fraction_of_clients_per_round": 0.29}, 29),
        ({"fraction_of_clients_per_round": 0.001}, 1),
        ({"type": "FedSemiSync", "number_clients_per_round": 100, "round_end_fraction": 0.07}, 7),
    ],
)
def test_fractions_are_taken_as_written(strategy, replies):
    assert len(timed(strategy, 1, [1] * 100).uploads) == replies


def test_free_clients_are_drawn_uniformly():
    clock = tiny.start(experiment({}, sizes=[3] * 8)).clock
    for client in 1, 2, 6:
        clock.dispatch(ClientTask(client, np.empty(0), np.empty(0)))
    drawn = np.array([clock.draw(2) for _ in range(1000)])
    assert (drawn[:, 0] != drawn[:, 1]).all()
    assert np.bincount(drawn.ravel()) == pytest.approx([400, 0, 0, 400, 400, 400, 0, 400], rel=0.12)


def test_a_round_waits_for_min_participants(tmp_path):
    available = windows(tmp_path, (0, 100), (10, 100), (50, 100))
    result = timed(EVERYONE | {"min_participants": 2}, 1, [1, 2, 3], available)
    assert rows(result, "client", "sent_time_s", "time_s") == [(0, 10, 11), (1, 10, 12)]


@pytest.mark.parametrize(
    "strategy",
    [
        EVERYONE,
        EVERYONE | {"type": "LiFedAvg", "scheme": "I"},
        ONE_AT_A_TIME,
        {"type": "FedAsync", "epoch_delay_ms": 700},
        {"type": "FedCRDT", "number_clients_per_round": 2},
        {"type": "Decentralized", "topology": "ring"},
    ],
    ids=lambda strategy: strategy.get("type", "FedAvg"),
)
def test_work_goes_only_to_a_client_that_is_free_and_available(strategy, tmp_path):
    spans = np.array([(1, 4), (3, 6), (8, 10)])
    uploads = timed(strategy, 25, [1, 2, 3], windows(tmp_path, *spans, repeat_s=10)).uploads
    start, end = spans[uploads["client"]].T
    assert (uploads["sent_time_s"] % 10).between(start, end, inclusive="left").all()
    assert set(uploads["client"]) == {0, 1, 2}
    assert not (uploads["sent_time_s"] < uploads.groupby("client")["time_s"].shift()).any()


def test_ticks_that_never_meet_a_window_end_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr("fedloom.devices.clock._MOST_IDLE_WAKES", 500)
    with pytest.raises(RunError, match="No client can reply"):
        timed({"type": "FedAsync", "epoch_delay_ms": 10_000}, 1, [1], windows(tmp_path, (2, 3), repeat_s=10))


@pytest.mark.parametrize(
    ("strategy", "message"),
    [
        (EVERYONE | {"min_participants": 7}, "at most 6 of the 6 clients"),
        ({"fraction_of_clients_per_round": 0.5, "min_participants": 4}, "a round takes only 3"),
        (EVERYONE | {"deadline_ms": 10}, "must be at least 14"),
        (EVERYONE | {"deadline_ms": 20, "min_participants": 2}, "must be at least 24"),
        ({"type": "FedCRDT"}, "number_clients_per_round is 10, but there are only 6"),
        ({"type": "FedCRDT", "number_clients_per_round": 2, "min_participants": 3}, "asks only 2"),
        ({"type": "FedBuff"}, "concurrency is 10, but there are only 6"),
        ({"type": "FedAsync", "alpha": 1}, "strategy.alpha should be less than 1"),
        ({"type": "FedAsync", "epoch_delay_ms": float("inf")}, "strategy.epoch_delay_ms should be a finite"),
        ({"type": "FedSemiSync", "round_end_fraction": 0}, "strategy.round_end_fraction should be greater than 0"),
    ],
)
def test_what_could_never_work_is_refused_before_training(strategy, message):
    with pytest.raises(InputError, match=message):
        tiny.start(experiment(strategy))


@pytest.mark.parametrize("optimizer", ["adam", {"momentum": 0.9}])
def test_scaffold_needs_plain_sgd(optimizer):
    with pytest.raises(InputError, match="plain SGD"):
        experiment({"type": "SCAFFOLD"}, 1, {"train.optimizer": optimizer})


def test_a_schedule_of_your_own_is_checked():
    with pytest.raises(InputError, match="fraction in"):
        fedloom.InRounds(10)


def peak_of_the_second_round(strategy, clients):
    data = {"data.source": {"factory": "tests.algorithms.support:crowd", "args": {"clients": clients}}}
    run = tiny.start(experiment(strategy, 10, data | {"devices.delays": "lognormal"}))
    tiny.run_rounds(run)
    tracemalloc.start()
    tiny.run_rounds(run)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


@pytest.mark.parametrize(
    "strategy",
    [
        {"fraction_of_clients_per_round": 5e-5, "deadline_ms": 5000},
        {"type": "LiFedAvg", "scheme": "I", "fraction_of_clients_per_round": 5e-5},
        {"type": "FedAsync"},
        {"type": "FedSemiSync"},
        {"type": "FedBuff"},
    ],
    ids=lambda strategy: strategy.get("type", "FedAvg"),
)
@pytest.mark.system
def test_a_round_allocates_nothing_of_the_populations_size(strategy, alone):
    clients = 200_000
    assert alone(peak_of_the_second_round, strategy, clients) < clients
