"""The clock and `client_epochs` count the work that was done, and the bytes that were sent."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import fedloom
from fedloom import InputError
from tests import tiny

SIZES = np.array(tiny.SIZES)


def network(spec=None):
    return nn.Sequential(nn.Linear(4, 5), nn.ReLU(), nn.Linear(5, 3))


def options(overrides, train=None):
    client = {"client": type("Mine", (fedloom.Client,), {"train": lambda self, task: train(task)})} if train else {}
    return tiny.experiment({"model": network, "stop.rounds": 1} | client | overrides)


def durations_ms(result):
    uploads = result.uploads.sort_values("client")
    return list(1000 * (uploads["time_s"] - uploads["sent_time_s"]))


def own_loop(task):
    model = task.model(task.weights)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        for inputs, targets in task.rows(4):
            optimizer.zero_grad()
            task.loss(model(inputs), targets).backward()
            optimizer.step()
    return model


def own_module(task):
    model = network()
    for inputs, targets in task.rows():
        task.loss(model(inputs), targets).backward()
    return model


def by_parts(task):
    model = task.model(task.weights)
    for inputs, targets in task.batches():
        task.loss(model[2](model[:2](inputs)), targets).backward()
    return model


def by_functions(task):
    weight = task.weights["0.weight"].clone().requires_grad_()
    for inputs, targets in task.batches(epochs=2):
        functional.cross_entropy(inputs @ weight.T, targets).backward()
    return task.weights


@pytest.mark.parametrize(
    ("overrides", "train", "epochs"),
    [
        ({}, None, 1),
        ({"client": "FedPer"}, None, 1),
        ({"client": "Ditto"}, None, 2),
        ({"client": "FedRep"}, None, 6),
        ({"client": "FedSAM"}, None, 2),
        ({"client": "MOON"}, None, 1 + 2 / 3),
        ({"client": "APFL"}, None, 2),
        ({"strategy.type": "FedProto"}, None, 1 + 1 / 3),
        ({}, lambda task: task.fit(task.weights, epochs=8), 8),
        ({}, own_loop, 3),
        ({}, own_module, 1),
        ({}, by_parts, 1),
        ({}, by_functions, 2),
        ({}, lambda task: task.mean_loss(task.weights) and task.weights, 1 / 3),
    ],
)
def test_a_task_takes_the_time_of_its_passes(overrides, train, epochs):
    result = fedloom.simulate(options(overrides, train))
    assert durations_ms(result) == pytest.approx(epochs * SIZES, abs=1e-3)
    assert result.history["client_epochs"].item() == pytest.approx(epochs * len(SIZES))


def test_less_work_takes_less_time():
    result = fedloom.simulate(options({"train.batch_size": 2}, lambda task: task.fit(task.weights, steps=1)))
    assert durations_ms(result) == pytest.approx([2] * len(SIZES))


def sending(task):
    task.send(logits=np.zeros(1000, np.float32), weights=task.weights)
    return task.fit(task.weights)


def test_what_a_client_sends_takes_time():
    result = fedloom.simulate(options({"devices.bandwidth.up_mbps": 1}, sending))
    sent = 4000 + 2 * 43 * 4
    assert durations_ms(result) == pytest.approx(SIZES + 8 * sent / 1000)
    assert result.history["bytes_up"].item() == sent * len(SIZES)


def test_a_dropout_wastes_the_work_that_it_did():
    result = fedloom.simulate(options({"client": "Ditto", "devices.dropout_rate": 0.5}))
    last = result.history.iloc[-1]
    assert durations_ms(result) == pytest.approx(2 * SIZES)
    assert last["wasted_epochs"] == 2 * last["uploads_dropped"] > 0


@pytest.mark.parametrize(
    "strategy",
    [
        {"deadline_ms": 50},
        {"fraction_of_clients_per_round": 0.5, "over_selection": 2},
        {"type": "FedBuff", "concurrency": 4, "buffer_size": 2},
    ],
    ids=["deadline", "over-selection", "buffered"],
)
def test_who_is_in_time_follows_from_the_real_work(strategy, tmp_path):
    common = {"strategy": strategy, "stop.rounds": 4, "devices.dropout_rate": 0.1}
    standard = fedloom.simulate(options(common | {"train.epochs": 3}))
    own = options(common, lambda task: task.fit(task.weights, epochs=3))
    result = fedloom.simulate(own)
    assert result.uploads.equals(standard.uploads)
    torch.testing.assert_close(result.weights, standard.weights)
    resumed = tiny.resumed(own, 2, tmp_path)
    assert resumed.weights_sha256 == result.weights_sha256
    assert resumed.history.iloc[-1].equals(result.history.iloc[-1])


def test_a_deadline_that_the_real_work_cannot_meet_is_refused():
    with pytest.raises(InputError, match="must be at least 42"):
        fedloom.simulate(options({"client": "FedRep", "strategy.deadline_ms": 30}))


def test_a_straggler_does_a_share_of_a_length_of_the_clients_own():
    overrides = {"train.epochs": 2, "devices.partial_work.fraction": 1.0}
    result = fedloom.simulate(options(overrides, lambda task: task.fit(task.fit(task.weights, epochs=8))))
    assert durations_ms(result) == pytest.approx((4 + 1) * SIZES)


def test_asking_clients_for_their_loss_is_work_and_takes_time():
    strategy = {"fraction_of_clients_per_round": 0.5, "selection": {"type": "power_of_choice", "candidates": 6}}
    result = fedloom.simulate(options({"strategy": strategy}))
    chosen = SIZES[np.sort(result.uploads["client"])]
    assert durations_ms(result) == pytest.approx(SIZES.max() / 3 + chosen)
    assert result.history["client_epochs"].item() == pytest.approx(3 + 6 / 3)
