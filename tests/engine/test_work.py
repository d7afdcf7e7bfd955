"""The clock and `client_epochs` count the work that was done, and the bytes that were sent."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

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


def looping(take_gradient):
    def train(task):
        model = task.model(task.weights)
        optimizer = task.optimizer(model)
        for inputs, targets in task.batches():
            optimizer.zero_grad()
            take_gradient(model, inputs, targets)
            optimizer.step()
        return model

    return train


def by_example(model, inputs, targets):
    def loss(parameters, x, y):
        return functional.cross_entropy(torch.func.functional_call(model, parameters, (x[None],)), y[None])

    parameters = {name: each.detach() for name, each in model.named_parameters()}
    gradients = torch.vmap(torch.func.grad(loss), in_dims=(None, 0, 0))(parameters, inputs, targets)
    for name, each in model.named_parameters():
        each.grad = gradients[name].mean(0)


def partly_by_functions(model, inputs, targets):
    functional.cross_entropy(model[2](functional.linear(inputs, model[0].weight, model[0].bias)), targets).backward()


def two_backward_passes(model, inputs, targets):
    outputs = model(inputs)
    outputs.square().mean().backward(retain_graph=True)
    functional.cross_entropy(outputs, targets).backward()


def checkpointed(model, inputs, targets):
    functional.cross_entropy(checkpoint(model, inputs, use_reentrant=False), targets).backward()


@torch.no_grad()
def without_gradients(task):
    model = task.model(task.weights)
    for inputs, _ in task.batches():
        model(inputs)
        model(inputs)
    return model


class Recurrent(nn.Module):
    def __init__(self, spec=None):
        super().__init__()
        self.cell = nn.GRUCell(1, 3)

    def forward(self, x):
        state = None
        for column in x.T:
            state = self.cell(column[:, None], state)
        return state


def step_by_step(model, inputs, targets):
    functional.cross_entropy(model.forward(inputs), targets).backward()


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
        ({}, looping(by_example), 1),
        ({}, looping(partly_by_functions), 1),
        ({}, looping(two_backward_passes), 1 + 2 / 3),
        ({}, looping(checkpointed), 1),
        ({"model": Recurrent}, looping(step_by_step), 1),
        ({}, without_gradients, 2 / 3),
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
