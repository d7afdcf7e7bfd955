"""A large model takes other ways than a small one, to the same bits and with few copies."""

import gc
import logging
import re
import tracemalloc
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
from torch import nn

from fedloom.core import large_arrays
from fedloom.core.errors import InputError
from fedloom.core.executor import Capacity, InProcess
from fedloom.engine.checkpoints import Checkpoints
from fedloom.engine.simulate import finish
from fedloom.storage.store import Store
from fedloom.training.packing import FrozenFile
from tests import tiny

# More than 16 cohorts make a tree of sums with three levels.
SIZES = [3, 4, 5] * 6
FEDBUFF = {"type": "FedBuff", "concurrency": 8, "buffer_size": 3}
CASES = {
    "FedAvg": {"server.optimizer": "fedadam", "train.optimizer.momentum": 0.5, "train.keep_state": True},
    "median": {"aggregation": "median"},
    "FedBuff": {"strategy": FEDBUFF, "devices.delays": "lognormal"},
    "SCAFFOLD": {"strategy": {"type": "SCAFFOLD", "fraction_of_clients_per_round": 0.7}},
    "Ditto": {"client": "Ditto", "strategy.fraction_of_clients_per_round": 0.3},
}


class Net(nn.Module):
    def __init__(self, spec, width=7, frozen=False):
        super().__init__()
        self.first, self.body = nn.Linear(spec.input_shape[0], width), nn.Linear(width, width)
        self.head = nn.Linear(width, spec.outputs)
        self.body.requires_grad_(not frozen)

    def forward(self, x):
        return self.head(self.body(self.first(x).relu()).relu())


def experiment(overrides=None, sizes=SIZES, **model):
    factory = {"type": "python", "factory": f"{__name__}:Net", "args": model}
    return tiny.experiment(
        {"model": factory, "train.cohort_size": 1, "stop.rounds": 2} | (overrides or {}), sizes=sizes
    )


def call_large(monkeypatch, size):
    monkeypatch.setattr(large_arrays, "_LARGE_BYTES", size)
    monkeypatch.setattr(large_arrays, "_NUMBERS_PER_BLOCK", size // 8)
    monkeypatch.setattr("fedloom.storage.client_states._SEGMENT_BYTES", size)
    monkeypatch.setenv("FEDLOOM_CLIENT_STATE_MB", str(8 * size / 2**20))


@pytest.mark.parametrize("case", CASES)
def test_the_ways_of_a_large_model_give_the_same_bits(case, two_workers, monkeypatch, tmp_path, caplog):
    options = experiment(CASES[case])
    wanted = finish(tiny.start(options)).weights_sha256
    call_large(monkeypatch, 256)
    assert finish(tiny.start(options)).weights_sha256 == wanted
    assert tiny.resumed(options, 1, tmp_path, two_workers).weights_sha256 == wanted
    assert "direct call" not in caplog.text


@pytest.mark.parametrize("case", ["FedAvg", "FedBuff"])
def test_so_do_those_to_workers_on_other_machines(case, two_workers, monkeypatch):
    options = experiment(CASES[case], sizes=SIZES[:9])
    wanted = finish(tiny.start(options))
    call_large(monkeypatch, 256)
    monkeypatch.setattr("fedloom.runtime.dask.executor.is_local", lambda worker: False)
    monkeypatch.setattr("fedloom.core.courier._WORTH_SHARING", 0)
    monkeypatch.setattr("fedloom.model_stores.dense.store._ROWS_PER_PART", 30)
    found = finish(tiny.start(options, two_workers))
    assert found.weights_sha256 == wanted.weights_sha256
    assert list(found.history.test_accuracy) == list(wanted.history.test_accuracy)


@pytest.mark.parametrize(("case", "most_copies"), [("plain", 5), ("FedBuff", 5), ("SCAFFOLD", 7)])
@pytest.mark.system
def test_numpy_holds_few_copies_of_the_weights_through_rounds_and_a_checkpoint(
    case, most_copies, monkeypatch, tmp_path
):
    call_large(monkeypatch, 2**19)
    run = tiny.start(experiment(CASES.get(case), width=500), folder=Store(str(tmp_path)))
    tiny.run_rounds(run)
    Checkpoints(Store(str(tmp_path))).save(run)
    gc.collect()
    tracemalloc.start()
    try:
        tiny.run_rounds(run)
        Checkpoints(Store(str(tmp_path))).save(run)
        assert 1 < tracemalloc.get_traced_memory()[1] / run.state.weights.nbytes < most_copies
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("case", ["median", "FedBuff"])
def test_only_a_few_cohorts_of_a_large_model_start_ahead(case, monkeypatch):
    class Counting(InProcess):
        ahead = most = 0

        def submit_direct(self, function, shared, **arguments):
            self.ahead += 1
            self.most = max(self.most, self.ahead)

            def counted(*inputs, **arguments):
                self.ahead -= 1
                return function(*inputs, **arguments)

            return self.submit(counted, shared, **arguments)

    call_large(monkeypatch, 256)
    run = tiny.start(experiment(CASES[case]), executor := Counting())
    run.train()
    assert executor.most == 2


def test_frozen_tensors_come_back_aligned_and_a_write_to_them_stays_in_its_process(tmp_path):
    tensors = {"odd": torch.rand(3), "half": torch.rand(5, 3).bfloat16().T, "one": torch.tensor(2.0)}
    file = FrozenFile.save(tensors, store := Store(str(tmp_path)))
    file.load(store)["odd"].zero_()
    loaded = file.load(store)
    torch.testing.assert_close(loaded, tensors, rtol=0, atol=0)
    assert [each.data_ptr() % 64 for each in loaded.values()] == [0, 0, 0]


def test_a_mostly_frozen_model_gives_the_same_bits_on_workers_and_in_its_export(two_workers, tmp_path):
    options = experiment(sizes=SIZES[:3], width=99, frozen=True)
    wanted, run = finish(tiny.start(options)), tiny.start(options, two_workers)
    run.run_rounds()
    assert run.export(tmp_path / "weights") == wanted.weights_sha256
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "weights"), wanted.weights, rtol=0, atol=0)


def start_on(monkeypatch, overrides, workers=1, memory=10**12):
    """Start a run of a model of 4 MB, on a machine without swap where only the model's copies take memory."""
    monkeypatch.setattr(InProcess, "capacity", lambda _: Capacity(workers, True, memory))
    monkeypatch.setattr("psutil.swap_memory", lambda: SimpleNamespace(total=0))
    monkeypatch.setattr("fedloom.model_stores.memory._WITHOUT_A_MODEL", 0)
    tiny.start(experiment(overrides, width=1000))


@pytest.mark.parametrize(
    ("overrides", "workers", "advice"),
    [
        ({}, 1, None),
        ({}, 8, "lower --workers"),
        ({"aggregation": "median"}, 1, "take fewer clients a round"),
        ({"train.optimizer": "adam"}, 1, "set train.optimizer to sgd"),
    ],
)
def test_a_run_that_may_not_fit_is_warned_with_the_option_that_helps_most(
    overrides, workers, advice, monkeypatch, caplog
):
    with caplog.at_level(logging.WARNING):
        start_on(monkeypatch, overrides, workers, memory=25 * 10**6)
    assert re.search(f"1 million weights.*To need less, {advice}", caplog.text) if advice else not caplog.text


def test_only_a_run_that_surely_cannot_fit_is_refused(monkeypatch):
    start_on(monkeypatch, {}, memory=12 * 10**6)
    with pytest.raises(InputError, match=r"needs at least.*model\.frozen.*server\.optimizer"):
        start_on(monkeypatch, {"server.optimizer": "fedadam"}, memory=12 * 10**6)
