"""Each client method against its equations, worked out here on their own in float64, and the identities among them."""

import functools
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import fedloom
from fedloom.core.messages import ClientTask
from fedloom.engine.simulate import finish
from tests import tiny

RATE, BATCH, ROUNDS, SIZES = 0.3, 4, 3, (9, 14, 2)
BODY, HEAD = slice(0, 25), slice(25, None)
MY_CLIENTS = Path(__file__).parents[2] / "examples/my_clients.py"


class Net(nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.body, self.head = nn.Linear(4, 5), nn.Linear(5, 3)

    def forward(self, x):
        return self.head(self.body(x).tanh())


def features(w, x):
    return (x @ w[:20].view(5, 4).T + w[20:25]).tanh()


def logits(w, x):
    return features(w, x) @ w[25:40].view(3, 5).T + w[40:]


def loss(w, x, y):
    return functional.cross_entropy(logits(w, x), y)


def gradient(w, batch, of=loss):
    return torch.func.grad(of)(w, *batch)


def sgd(w, batches, term=lambda w: 0, of=loss, only=slice(None)):
    for batch in batches:
        step = torch.zeros_like(w)
        step[only] = (gradient(w, batch, of) + term(w))[only]
        w = w - RATE * step
    return w


def with_own(part, w, state, first):
    w = w.clone()
    w[part] = state.get("own", first)[part]
    return w


# Each takes the sent weights, the client's state and a function from epochs to batches. It returns the trained ones.


def keeping(part):
    def train(w, state, batches):
        state["own"] = sgd(with_own(part, w, state, state["first"]), batches(1))
        return state["own"]

    return train


def fedrep(w, state, batches):
    x = sgd(with_own(HEAD, w, state, state["first"]), batches(2), only=HEAD)
    state["own"] = sgd(x, batches(1), only=BODY)
    return state["own"]


def ditto(w, state, batches):
    state["v"] = sgd(state.get("v", w), batches(2), lambda v: 0.7 * (v - w))
    return sgd(w, batches(1))


def apfl(w, state, batches):
    x, v, alpha = w, state.get("v", w), state.get("alpha", 0.4)
    for batch in batches(1):
        mixed = gradient(alpha * v + (1 - alpha) * x, batch)
        x, v, alpha = x - RATE * gradient(x, batch), v - RATE * alpha * mixed, alpha - RATE * (v - x) @ mixed
        alpha = min(max(alpha, 0), 1)
    state.update(v=v, alpha=alpha)
    return x


def per_fedavg(x, state, batches):
    every = batches(1)
    for first, second in zip(every[::2], [*every[1::2], every[-1]], strict=False):
        x = x - RATE * gradient(x - 0.2 * gradient(x, first), second)
    return x


def moon(w, state, batches):
    def contrastive(x, inputs, y):
        near, far = (functional.cosine_similarity(features(x, inputs), features(other, inputs)) for other in (w, last))
        return loss(x, inputs, y) + 5 * torch.log(1 + torch.exp((far - near) / 0.2)).mean()

    last = state.get("last", w)
    state["last"] = sgd(w, batches(1), of=contrastive)
    return state["last"]


def fedsam(x, state, batches):
    for batch in batches(1):
        uphill = gradient(x, batch)
        x = x - RATE * gradient(x + 0.3 * uphill / uphill.norm(), batch)
    return x


def fedlc(w, state, batches):
    counts = torch.cat([y for _, y in batches(1)]).bincount(minlength=3).double()
    margins = 0.8 * counts.where(counts > 0, 1e-8) ** -0.25
    return sgd(w, batches(1), of=lambda x, inputs, y: functional.cross_entropy(logits(x, inputs) - margins, y))


def own_part(part):
    return lambda w, state, batches: with_own(part, w, state, None)


METHODS = {
    "FedPer": ({}, keeping(HEAD), HEAD, own_part(HEAD)),
    "LGFedAvg": ({}, keeping(BODY), BODY, own_part(BODY)),
    "FedRep": ({"head_epochs": 2}, fedrep, HEAD, own_part(HEAD)),
    "Ditto": ({"regularization": 0.7, "personal_epochs": 2}, ditto, None, lambda w, state, _: state["v"]),
    "APFL": ({"alpha": 0.4}, apfl, None, lambda w, state, _: state["alpha"] * state["v"] + (1 - state["alpha"]) * w),
    "PerFedAvg": ({"inner_learning_rate": 0.2}, per_fedavg, None, lambda w, _, all: w - 0.2 * gradient(w, all(1)[0])),
    "MOON": ({"mu": 5, "temperature": 0.2}, moon, None, None),
    "FedSAM": ({"rho": 0.3}, fedsam, None, None),
    "FedLC": ({"tau": 0.8}, fedlc, None, None),
}


def options(client, overrides=None):
    usual = {
        "model": {"type": "python", "factory": f"{__name__}:Net"},
        "data.test_set": "matched",
        "train": {"batch_size": BATCH, "optimizer.learning_rate": RATE},
        "stop.rounds": ROUNDS,
    }
    return tiny.experiment(usual | {"client": client} | (overrides or {}), sizes=SIZES)


def simulate(client, overrides=None):
    return fedloom.simulate(options(client, overrides))


def rows_of(split, client):
    rows = slice(*split.offsets[client : client + 2])
    return torch.tensor(split.x[rows]).double(), torch.tensor(split.y[rows]).long()


def batches_of(shards, client, round, repeat, epochs):
    x, y = rows_of(shards.train, client)
    orders = ClientTask(client, None, None, sent_round=round, repeat=repeat, y=y).orders(epochs)
    return [(x[rows], y[rows]) for order in orders for rows in torch.tensor(order).split(BATCH)]


@pytest.mark.parametrize("name", METHODS)
def test_a_method_follows_its_equations(name):
    fields, train, local, personal = METHODS[name]
    run = tiny.start(options({"type": name, **fields}))
    w = first = torch.tensor(tiny.flat(run.model_store.state_dict())).double()
    states = [{"first": first} for _ in SIZES]
    for round in range(1, ROUNDS + 1):
        trained = [train(w, states[k], functools.partial(batches_of, run.shards, k, round, 0)) for k in range(3)]
        w = sum(size * each for size, each in zip(SIZES, trained, strict=True)) / sum(SIZES)
        if local:
            w[local] = first[local]
    result = finish(run)
    assert tiny.flat(result.weights) == pytest.approx(w.numpy(), abs=1e-5)
    assert ("personal_test_accuracy" in result.history) == bool(personal)
    if not personal:
        return

    right, losses = [], []
    for k, state in enumerate(states):
        own = personal(w, state, functools.partial(batches_of, run.shards, k, ROUNDS, 2**31))
        assert tiny.flat(result.personal_weights(k)) == pytest.approx(own.numpy(), abs=1e-5)
        x, y = rows_of(run.shards.test, k)
        right.append((logits(own, x).argmax(1) == y).double())
        losses.append(functional.cross_entropy(logits(own, x), y, reduction="none"))
    last, by_client = result.history.iloc[-1], [each.mean().item() for each in right]
    assert last["personal_test_accuracy"] == pytest.approx(torch.cat(right).mean().item())
    assert last["personal_test_loss"] == pytest.approx(torch.cat(losses).mean().item(), rel=1e-5)
    spread = last[["personal_accuracy_mean", "personal_accuracy_std", "personal_accuracy_worst_decile"]]
    assert spread.tolist() == pytest.approx([np.mean(by_client), np.std(by_client), min(by_client)])
    assert result.clients["personal_accuracy"].tolist() == pytest.approx(by_client)


NORMALIZED = {"model": {"type": "python", "factory": "tests.tiny:normalized"}}


def test_fedbn_keeps_the_statistics_of_each_clients_own_batches():
    result = simulate("FedBN", NORMALIZED | {"train": {"batch_size": "full", "optimizer.learning_rate": 0}})
    weights, shards = result.weights, tiny.start(options("FedBN", NORMALIZED)).shards
    for client in range(3):
        mean = (rows_of(shards.train, client)[0].float() @ weights["0.weight"].T + weights["0.bias"]).mean(0)
        assert result.personal_weights(client)["1.running_mean"] == pytest.approx((1 - 0.9**ROUNDS) * mean, abs=1e-5)
    assert not weights["1.running_mean"].any()


def test_fedsam_moves_the_statistics_once_a_step():
    assert simulate("FedSAM", NORMALIZED | {"stop.rounds": 1}).weights["1.num_batches_tracked"] == 4


@pytest.mark.parametrize(
    "client", [{"type": "MOON", "mu": 0}, {"type": "FedSAM", "rho": 0}, {"type": "FedLC", "tau": 0}]
)
@pytest.mark.parametrize(
    "overrides",
    [
        {},
        NORMALIZED | {"train": {"optimizer.momentum": 0.5, "keep_state": True, "proximal_mu": 0.2}},
        {"strategy.type": "SCAFFOLD"},
    ],
)
def test_without_its_term_a_method_is_standard_training(client, overrides):
    found, wanted = simulate(client, overrides), simulate("standard", overrides)
    assert tiny.flat(found.weights) == pytest.approx(tiny.flat(wanted.weights), abs=1e-5)
    assert found.history["train_loss"].tolist() == pytest.approx(wanted.history["train_loss"].tolist(), rel=1e-4)


@pytest.mark.parametrize("client", ["Ditto", "APFL"])
@pytest.mark.parametrize(
    "overrides", [{"model": "mlp"}, NORMALIZED | {"train": {"optimizer": "adam", "keep_state": True}}]
)
def test_the_global_model_beside_a_personal_one_is_fedavgs_to_the_bit(client, overrides):
    if client == "APFL":  # Its loop is a plain one, whose sums have another order than a cohort's.
        overrides = overrides | {"train.trainer": "plain"}
    assert simulate(client, overrides).weights_sha256 == simulate("standard", overrides).weights_sha256


def test_ditto_without_its_pull_is_local_training():
    ditto, local = simulate({"type": "Ditto", "regularization": 0}), simulate("standard", {"strategy": "Local"})
    for client in range(3):
        assert tiny.flat(ditto.personal_weights(client)) == pytest.approx(
            tiny.flat(local.personal_weights(client)), abs=1e-5
        )


@pytest.mark.parametrize(("ours", "theirs"), [("Ditto", "Ditto"), ("MOON", "Moon")])
def test_a_users_file_gives_the_built_in_methods_results(ours, theirs):
    built_in, own = (
        simulate(ours, NORMALIZED),
        simulate({"type": "python", "factory": f"{MY_CLIENTS}:{theirs}"}, NORMALIZED),
    )
    assert own.weights_sha256 == built_in.weights_sha256
    assert own.history.equals(built_in.history)
