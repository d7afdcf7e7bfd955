"""What must not grow with the rounds, the clients in a round, or the population. Counted, never timed."""

import gc
import tracemalloc

import pytest

from fedloom.engine.checkpoints import Checkpoints
from fedloom.storage.store import Store
from tests import tiny
from tests.running import wait_for

pytestmark = pytest.mark.system

MEGABYTE_MODEL = {"model": {"type": "mlp", "hidden": [500, 500]}, "stop.rounds": 50}
TEN_A_ROUND = {
    "FedAvg": {"type": "FedAvg", "fraction_of_clients_per_round": 0.01},
    "FedBuff": {"type": "FedBuff", "concurrency": 10, "buffer_size": 10},
}


def peak_of_a_round(run):
    tiny.run_rounds(run)
    run.take_new_rows()
    tracemalloc.start()
    try:
        run.train()
        run.aggregate()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def held_by_round(strategy, tmp_path):
    options = tiny.experiment(MEGABYTE_MODEL | {"strategy": TEN_A_ROUND[strategy]}, sizes=[2] * 1000)
    run, checkpoints, held = tiny.start(options), Checkpoints(Store(str(tmp_path))), {}
    tiny.run_rounds(run)
    checkpoints.save(run)
    tracemalloc.start()
    try:
        while not run.ending:
            tiny.run_rounds(run)
            if run.state.round in (5, 50):
                checkpoints.save(run)
                gc.collect()
                held[run.state.round] = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert not run.new_rows.uploads
    return held


@pytest.mark.parametrize("strategy", TEN_A_ROUND)
def test_round_50_holds_no_more_than_round_5(strategy, tmp_path, alone):
    held = alone(held_by_round, strategy, tmp_path)
    assert 10**6 < held[50] < 1.1 * held[5]


@pytest.mark.parametrize("strategy", TEN_A_ROUND)
def test_dask_holds_no_leftover_results(strategy, two_workers):
    def keys():
        gc.collect()
        return set(two_workers.client.run_on_scheduler(lambda dask_scheduler: list(dask_scheduler.tasks)))

    before = keys()
    overrides = {"strategy": TEN_A_ROUND[strategy], "train.cohort_size": 2, "stop.rounds": 10}
    options = tiny.experiment(overrides, sizes=[2] * 1000)
    run = tiny.start(options, two_workers)
    for _ in range(10):
        tiny.run_rounds(run)
    in_flight = len(set(run.state.cohorts.values()))
    wait_for(lambda: sum(not key.startswith("share") for key in keys() - before) <= in_flight, 30)
    assert keys() - before
    del run
    wait_for(lambda: keys() <= before, 30)


def test_the_scheduler_keeps_no_record_of_past_tasks(two_workers):
    def records():
        def count():
            gc.collect()
            return sum(type(each).__name__ in ("TaskGroup", "Span") for each in gc.get_objects())

        return two_workers.client.run_on_scheduler(count)

    before = records()
    for number in range(50):
        two_workers.submit(round, number=number).result()
        # Tasks that overlap share a record, which would hide a leak.
        wait_for(lambda: not any(key.startswith("round") for key in two_workers.client.who_has()))
    wait_for(lambda: records() < before + 25, 10)


def test_a_means_memory_does_not_follow_the_clients_in_a_round():
    def peak(fraction):
        overrides = MEGABYTE_MODEL | {"strategy.fraction_of_clients_per_round": fraction, "train.cohort_size": 2}
        return peak_of_a_round(tiny.start(tiny.experiment(overrides, sizes=[2] * 1000)))

    # Summing in a tree holds a partial sum for each doubling: here 3 more, for 112 more clients of 1 MB each.
    assert peak(0.128) - peak(0.016) < 10 * 2**20


def peak_among(clients, strategy):
    chosen = TEN_A_ROUND[strategy] | ({"fraction_of_clients_per_round": 10 / clients} if strategy == "FedAvg" else {})
    overrides = {"strategy": chosen, "devices": {"delays": "lognormal", "dropout_rate": 0.1}}
    overrides |= {"train.keep_state": True, "train.optimizer.momentum": 0.5}
    return peak_of_a_round(tiny.start(tiny.experiment(overrides, sizes=[1] * clients)))


@pytest.mark.parametrize("strategy", TEN_A_ROUND)
def test_a_round_allocates_nothing_the_size_of_the_population(strategy, alone):
    assert alone(peak_among, 100_000, strategy) - alone(peak_among, 1000, strategy) < 50_000
