"""The strategies of later papers, each against an independent computation of its equations, and their identities."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import fedloom
from fedloom.engine.simulate import finish
from fedloom.options.loading import load_experiment
from tests import tiny
from tests.algorithms import reference as ref
from tests.algorithms.support import experiment, matrix, simulate
from tests.algorithms.test_rules import assert_same_run

ROUNDS = 8
HALF = {"fraction_of_clients_per_round": 0.5}
EVERYONE = {"fraction_of_clients_per_round": 1.0}


def rounds(world, fewest, model, correction_for=lambda client: 0.0):
    """The replies of each round that has enough. `model` is changed in place, or is a function of the client."""
    for _ in world.rounds(ROUNDS):
        for client in world.draw(3):
            world.send(client, model(client) if callable(model) else model.copy(), correction_for(client))
        if len(replies := world.replies()) >= fewest:
            yield replies
        else:
            world.log = [
                (*row[:-1], "discarded") if row[3::3] == (world.round, "applied") else row for row in world.log
            ]


def mean(world, replies, values):
    return np.average(values, 0, [world.n[task.client] for task in replies])


def feddyn(world, fewest, alpha):
    w, h, world.mu = world.start.copy(), np.zeros((ref.K, 3, 5)), alpha
    for replies in rounds(world, fewest, w, lambda client: alpha * h[client]):
        for task in replies:
            h[task.client] += task.delta
        w[:] = np.mean([task.model for task in replies], 0) + h.mean(0)
    return w


def fedexp(world, fewest, epsilon):
    w, factors = world.start.copy(), []
    for replies in rounds(world, fewest, w):
        common = mean(world, replies, [task.delta for task in replies])
        squares = mean(world, replies, [np.sum(task.delta**2) for task in replies])
        factors.append(max(1, squares / (2 * (np.sum(common**2) + len(replies) * epsilon))))
        w += factors[-1] * common
    return w, factors


def qfedavg(world, fewest, q):
    world.passes += 1 / 3
    w = world.start.copy()
    for replies in rounds(world, fewest, w):
        each = [(world.loss(w, task.client) + 1e-10, -task.delta / ref.RATE) for task in replies]
        w -= sum(f**q * d for f, d in each) / sum(q * f ** (q - 1) * np.sum(d**2) + f**q / ref.RATE for f, d in each)
    return w


def pfedme(world, fewest, strength, inner_steps, inner_rate, beta, personal=None):
    world.passes *= inner_steps
    w, personal = world.start.copy(), {} if personal is None else personal
    for replies in rounds(world, fewest, w):
        trained = []
        for task in replies:
            x = theta = w
            for _ in range(ref.STEPS):
                for _ in range(inner_steps):
                    theta = theta - inner_rate * (world.gradient(theta, task.client) + strength * (theta - x))
                x = x - ref.RATE * strength * (x - theta)
            trained.append(x)
            personal[task.client] = theta
        w += beta * (mean(world, replies, trained) - w)
    return w


PFEDME = {"type": "pFedMe", "regularization": 4.0, "inner_steps": 3, "inner_learning_rate": 0.05, "beta": 1.5}
RULES = {
    "FedDyn": ({"type": "FedDyn", "alpha": 0.7}, partial(feddyn, alpha=0.7)),
    "FedExP": ({"type": "FedExP"}, lambda *given: fedexp(*given, 0.001)[0]),
    "qFedAvg": ({"type": "qFedAvg", "q": 2.5}, partial(qfedavg, q=2.5)),
    "pFedMe": (PFEDME, partial(pfedme, strength=4.0, inner_steps=3, inner_rate=0.05, beta=1.5)),
}


@pytest.mark.parametrize("name", RULES)
def test_rule_with_dropouts_a_broken_client_and_skipped_rounds(name):
    strategy, compute = RULES[name]
    world = ref.World(dropout_rate=0.2, broken=[2])
    result = simulate(HALF | strategy | {"min_participants": 2}, ROUNDS, {"devices.dropout_rate": 0.2}, broken=[2])
    assert_same_run(result, world, compute(world, 2))
    assert {"applied", "dropped", "rejected", "discarded"} == set(result.uploads["outcome"])


def as_matrix(weights):
    return np.c_[weights["weight"].numpy(), weights["bias"].numpy()]


def test_pfedme_keeps_theta_as_the_personal_model():
    personal = {}
    RULES["pFedMe"][1](ref.World(), 1, personal=personal)
    result = simulate(HALF | PFEDME, ROUNDS)
    assert len(personal) > 3
    for client, theta in personal.items():
        np.testing.assert_allclose(as_matrix(result.personal_weights(client)), theta, atol=2e-6)


def opposed():
    """`tiny`'s clients, of which the odd ones have their labels moved on by one."""
    data = tiny.blobs()
    return fedloom.Data(
        train=(data.train[0], (data.train[1] + data.clients % 2) % 3), clients=data.clients, test=data.test
    )


OPPOSED = {"data.source.factory": f"{__name__}:opposed"}


def opposed_world():
    world = ref.World()
    world.y = [np.roll(y, client % 2, 1) for client, y in enumerate(world.y)]
    return world


def test_fedexp_extrapolates_where_clients_disagree():
    world = opposed_world()
    result = simulate(HALF | {"type": "FedExP", "epsilon": 1e-4}, ROUNDS, OPPOSED | {"evaluation.every": 1})
    expected, factors = fedexp(world, 1, 1e-4)
    assert_same_run(result, world, expected)
    np.testing.assert_allclose(result.history["extrapolation"], factors, rtol=1e-4)
    assert min(factors) == 1
    assert max(factors) > 1.2


class Recording(fedloom.Strategy):
    def __init__(self):
        self.schedule, self.uploads = fedloom.InRounds(1.0), []

    def on_upload(self, server, upload):
        self.uploads.append(upload)
        server.add(upload)


@pytest.mark.parametrize(
    ("overrides", "effective_steps"),
    [
        ({}, lambda steps: steps),
        ({"train.optimizer.momentum": 0.6}, lambda steps: (steps - 0.6 * (1 - 0.6**steps) / 0.4) / 0.4),
        (
            {"train.optimizer": {"momentum": 0.6, "nesterov": True}},
            lambda steps: (steps - 0.6**2 * (1 - 0.6**steps) / 0.4) / 0.4,
        ),
        ({"train.proximal_mu": 2.0}, lambda steps: (1 - 0.8**steps) / 0.2),
        ({"devices.partial_work.fraction": 0.5, "train": {"epochs": 1, "steps": 7}}, lambda steps: steps),
    ],
    ids=["plain", "momentum", "nesterov", "proximal", "partial work"],
)
def test_fednova_normalizes_the_updates_that_fedavg_would_get(overrides, effective_steps):
    overrides = overrides | {"train.batch_size": 5}
    run = tiny.start(experiment({"type": "python", "factory": f"{__name__}:Recording"}, 1, overrides))
    tiny.run_rounds(run)
    uploads = run.strategy.uploads
    p = np.array([tiny.SIZES[each.client] for each in uploads]) / sum(tiny.SIZES)
    a = np.array([effective_steps(each.steps) for each in uploads])
    expected = (p @ a) * (p / a) @ np.array([each.delta for each in uploads], float)
    assert len(set(a)) > 2
    np.testing.assert_allclose(
        tiny.flat(simulate(EVERYONE | {"type": "FedNova"}, 1, overrides).weights), expected, atol=1e-6
    )


def test_qfedavg_survives_powers_beyond_float32_and_a_rate_of_zero():
    overrides = {"train.loss": tiny.reference(lambda outputs, y: 1e-4 * nn.functional.cross_entropy(outputs, y))}
    overrides |= {"train.optimizer.learning_rate": 1e3, "train.schedule": {"type": "cosine", "rounds": 2}}
    result = simulate(EVERYONE | {"type": "qFedAvg", "q": 15}, 3, overrides)
    assert result.status == "finished"
    assert matrix(result).any()


def test_ifca_averages_each_cluster_over_those_who_chose_it():
    overrides = OPPOSED | {"model.init": "default", "devices.dropout_rate": 0.2}
    run = tiny.start(experiment(HALF | {"type": "IFCA", "clusters": 3, "min_participants": 2}, ROUNDS, overrides))
    models = [np.c_[flat[:12].reshape(3, 4), flat[12:]].astype(float) for flat in run.strategy.weights]
    world = opposed_world()
    world.dropout_rate = 0.2
    world.passes += len(models) / 3

    def best(client):
        return int(np.argmin([world.loss(model, client) for model in models]))

    for replies in rounds(world, 2, lambda client: models[best(client)]):
        members = [[task for task in replies if best(task.client) == cluster] for cluster in range(3)]
        models[:] = [
            mean(world, own, [t.model for t in own]) if own else old for own, old in zip(members, models, strict=True)
        ]
        largest = np.argmax([sum(world.n[task.client] for task in own) for own in members])

    result = finish(run)
    assert_same_run(result, world, models[largest])
    assert best(0) != best(1)
    for client in range(ref.K):
        np.testing.assert_allclose(as_matrix(result.personal_weights(client)), models[best(client)], atol=2e-6)
    last, outcomes = result.history.iloc[-1], result.uploads["outcome"]
    assert last["bytes_down"] == len(outcomes) * 3 * 15 * 4
    assert last["bytes_up"] == (outcomes != "dropped").sum() * (15 * 4 + 4)


class Net(nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.body, self.head = nn.Linear(4, 5), nn.Linear(5, 3)

    def forward(self, x):
        return self.head(self.body(x).tanh())


def two_classes_each():
    data = tiny.blobs()
    x, y = data.train
    kept = y != data.clients % 3
    return fedloom.Data(train=(x[kept], y[kept]), clients=data.clients[kept], test=data.test)


def test_fedproto_shares_only_prototypes():
    overrides = {
        "model": {"type": "python", "factory": f"{__name__}:Net", "init": "default"},
        "data.source.factory": f"{__name__}:two_classes_each",
    }
    result = simulate(
        {"type": "FedProto", "regularization": 3.0, "fraction_of_clients_per_round": 0.2}, ROUNDS, overrides
    )

    data, prototypes, down, up = two_classes_each(), {}, 0, 0
    models = [Net(None).double() for _ in range(ref.K)]
    for model in models:
        model.load_state_dict(result.weights)
    for client in result.uploads["client"]:  # One in each round, so that at first some classes lack a prototype.
        model, (x, y) = models[client], (torch.tensor(each[data.clients == client]) for each in data.train)
        x, optimizer = x.double(), torch.optim.SGD(model.parameters(), ref.RATE)
        for _ in range(ref.STEPS):
            gaps = [f - prototypes[c] for f, c in zip(model.body(x).tanh(), y.tolist(), strict=True) if c in prototypes]
            optimizer.zero_grad()
            (
                nn.functional.cross_entropy(model(x), y) + 3 * sum(gap.square().mean() for gap in gaps) / len(y)
            ).backward()
            optimizer.step()
        down, up = down + len(prototypes) * (4 + 5 * 4), up + 2 * (4 + 4 + 5 * 4)
        prototypes |= {c: model.body(x[y == c]).tanh().mean(0).detach() for c in set(y.tolist())}

    for client, model in enumerate(models):
        torch.testing.assert_close(result.personal_weights(client), model.float().state_dict(), atol=2e-6, rtol=0)
    assert result.history[["bytes_down", "bytes_up"]].iloc[-1].tolist() == [down, up]


def test_fedproto_averages_each_class_by_its_counts():
    """A linear model's features are its inputs, so a prototype is the mean of its class over all clients."""
    run = tiny.start(experiment(EVERYONE | {"type": "FedProto"}, 1))
    tiny.run_rounds(run)
    x, y = tiny.blobs().train
    np.testing.assert_allclose(
        [run.strategy.prototypes[c] for c in range(3)], [x[y == c].mean(0) for c in range(3)], atol=1e-5
    )


@pytest.mark.parametrize(
    ("strategy", "overrides"),
    [
        ({"type": "FedNova"}, {"train": {"epochs": 1, "steps": 3}, "train.optimizer.momentum": 0.5}),
        ({"type": "FedExP", "epsilon": 1e9}, {}),
        ({"type": "qFedAvg", "q": 0}, {"aggregation.weighting": "uniform"}),
        ({"type": "IFCA", "clusters": 1}, {}),
    ],
    ids=["FedNova", "FedExP", "qFedAvg", "IFCA"],
)
def test_it_reduces_to_fedavg(strategy, overrides):
    overrides = overrides | {"model": {"type": "python", "factory": "tests.tiny:normalized", "init": "default"}}
    overrides["devices.ms_per_example"] = 0  # Some take a pass more.
    ours, fedavg = (simulate(HALF | each, 4, overrides) for each in (strategy, {}))
    torch.testing.assert_close(ours.weights, fedavg.weights, atol=1e-5, rtol=0)
    assert ours.uploads.equals(fedavg.uploads)


@pytest.mark.parametrize("name", ["FedDyn", "pFedMe"])
def test_masks_change_nothing_where_the_sum_is_enough(name):
    plain, masked = (simulate(HALF | {"type": name}, 3, {"aggregation": each}) for each in ("mean", "secure"))
    np.testing.assert_allclose(matrix(masked), matrix(plain), atol=1e-4)


@pytest.mark.parametrize("name", ["FedNova", "FedDyn", "FedExP", "qFedAvg", "pFedMe", "FedProto", "IFCA"])
def test_a_straggler_does_what_a_task_of_its_steps_would(name):
    """Of two steps, one that stops early takes one."""
    common = {"model.init": "default", "train": {"epochs": 1, "batch_size": 5}}
    cut, short = (
        simulate(EVERYONE | {"type": name}, 2, common | each)
        for each in ({"train.steps": 2, "devices.partial_work.fraction": 1.0}, {"train.steps": 1})
    )
    assert cut.weights_sha256 == short.weights_sha256
    assert cut.history.equals(short.history)


LOCAL = {"privacy": {"type": "local", "clipping_radius": 1, "noise_scale": 0.1}}


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("FedNova", {"train.optimizer": "adam"}, "known sum"),
        ("FedDyn", {"client": "Ditto"}, "client side of its own"),
        ("FedDyn", {"update.compression": "top_k"}, "totals must agree"),
        ("FedExP", {"aggregation": "median"}, "attacker"),
        ("qFedAvg", LOCAL, "exact loss"),
        ("pFedMe", {"server.shards": 2}, "only FedAvg"),
        ("FedProto", {"aggregation": "secure"}, "exact mean features"),
        ("IFCA", LOCAL, "which cluster"),
        ("IFCA", {"model.init": "zeros"}, "start apart"),
    ],
)
def test_a_mix_that_cannot_work_is_refused_on_loading(name, overrides, message):
    with pytest.raises(fedloom.InputError, match=message):
        load_experiment({"strategy": name}, overrides)


def test_ifca_refuses_a_model_that_ignores_the_seed():
    def seeded(spec):
        torch.manual_seed(0)
        return Net(spec)

    with pytest.raises(fedloom.InputError, match="same weights under every seed"):
        simulate(
            {"type": "IFCA"}, 1, {"model": {"type": "python", "factory": tiny.reference(seeded), "init": "default"}}
        )
