"""Where two strategies must coincide, and values that can be worked out on paper."""

import numpy as np
import pytest
import torch

import fedloom
from fedloom.algorithms.server.options import Staleness
from fedloom.options.loading import load_experiment
from tests import tiny
from tests.algorithms.support import simulate

EQUAL = {"sizes": [12] * 6}
HALF = {"fraction_of_clients_per_round": 0.5}
EVERYONE = {"fraction_of_clients_per_round": 1.0}
WAITING = {"number_clients_per_round": 3, "round_end_fraction": 1.0}
BATCH_NORM = {"model": {"type": "python", "factory": "tests.tiny:normalized", "init": "default"}}
SHUFFLED = {"model.init": "default", "train.batch_size": 5}


@pytest.mark.parametrize("overrides", [SHUFFLED, BATCH_NORM], ids=["shuffled", "with buffers"])
@pytest.mark.parametrize(
    ("strategy", "fedavg", "data"),
    [
        (WAITING | {"type": "FedSemiSync", "alpha": 1 / 6}, HALF | {"average_over": "all"}, {}),
        (WAITING | {"type": "BatchedFedAsync", "alpha": 1 / 3}, HALF, EQUAL),
        (HALF | {"type": "LiFedAvg"}, HALF, EQUAL),
        (WAITING | {"type": "FedCRDT", "alpha": 1.0}, HALF, {}),
    ],
    ids=["FedSemiSync", "BatchedFedAsync", "LiFedAvg", "FedCRDT"],
)
def test_it_reduces_to_fedavg(strategy, fedavg, data, overrides):
    ours, theirs = (simulate(each, 4, overrides, **data) for each in (strategy, fedavg))
    # Over all clients, FedAvg moves the statistics only part of the way to the replies' mean.
    names = [name for name in ours.weights if not ("average_over" in fedavg and "running_" in name)]
    for name in names:
        torch.testing.assert_close(ours.weights[name], theirs.weights[name], atol=1e-5, rtol=0)
    assert ours.uploads.equals(theirs.uploads)


@pytest.mark.parametrize("overrides", [SHUFFLED, BATCH_NORM], ids=["shuffled", "with buffers"])
def test_decentralized_on_the_complete_graph_is_uniform_fedavg(overrides):
    peers = simulate({"type": "Decentralized"}, 4, overrides)
    fedavg = simulate(EVERYONE, 4, overrides | {"aggregation.weighting": "uniform"})
    torch.testing.assert_close(peers.weights, fedavg.weights, atol=1e-5, rtol=0)
    assert peers.history["consensus_distance"].iloc[-1] == 0


def test_one_full_batch_step_everywhere_is_one_centralized_step():
    once = {"model.init": "default", "train.epochs": 1}
    federated, pooled = (simulate(each, 4, once) for each in (EVERYONE, {"type": "Centralized"}))
    torch.testing.assert_close(federated.weights, pooled.weights, atol=1e-6, rtol=0)


def test_fedprox_without_mu_is_fedavg():
    assert simulate(HALF, 3, {"train.proximal_mu": 0.0}).weights_sha256 == simulate(HALF).weights_sha256
    assert simulate(HALF, 3, {"train.proximal_mu": 0.1}).weights_sha256 != simulate(HALF).weights_sha256


def test_hinge():
    hinge = load_experiment({"strategy": {"type": "FedAsync", "staleness": "hinge"}}).strategy.staleness
    assert hinge == Staleness(type="hinge", a=10, b=4)
    assert [hinge.discount(staleness) for staleness in (0, 4, 5)] == [1, 1, 1 / 11]


class ByHand:
    """A real server whose model starts at zero, and uploads that are the same number throughout."""

    def __init__(self, strategy, clients=6, **sections):
        options = tiny.experiment({"strategy": strategy, "model.init": "zeros", **sections}, sizes=[6] * clients)
        self.run = tiny.start(options)
        self.server, self.strategy = self.run.server, self.run.strategy

    def upload(self, delta, client=0, staleness=0):
        server = self.server
        self.run.clock.round.usable_uploads += 1
        weight, delta = self.strategy.weight(server, client), np.full_like(server.weights, delta)
        zero, sent_round = np.zeros_like(delta), server.round - staleness
        upload = fedloom.Upload(client, delta, zero, server.buffers, weight, sent_round, staleness, 1, 1.0)
        self.strategy.on_upload(server, upload)

    def close(self):
        self.run.aggregate()
        self.run.state.open_round()
        self.run.model_store.open_round()
        return self.server.weights


@pytest.mark.parametrize(
    ("strategy", "staleness", "coefficient"),
    [
        (WAITING | {"type": "BatchedFedAsync", "alpha": 0.25}, 2, 0.140625),
        (WAITING | {"type": "FedSemiSync", "alpha": 0.25, "a": 0.5, "round_end_fraction": 0.5}, 3, 0.125),
        ({"type": "FedAsync", "alpha": 0.5, "staleness": "hinge"}, 5, 0.5 / 11),
    ],
)
def test_coefficients(strategy, staleness, coefficient):
    server = ByHand(strategy)
    server.upload(1.0, staleness=staleness)
    assert server.close() == pytest.approx(coefficient)


def test_fedbuff_adds_updates_whatever_version_they_began_from():
    server = ByHand({"type": "FedBuff", "concurrency": 4, "buffer_size": 4, "staleness": "constant"})
    for client, (delta, staleness) in enumerate([(1, 0), (1, 0), (1, 0), (5, 3)]):
        server.upload(delta, client, staleness)
    assert server.close() == pytest.approx(2)


def test_scaffold_divides_by_all_clients_and_not_by_those_who_replied():
    server = ByHand({"type": "SCAFFOLD"}, clients=4)
    for client in range(4):
        server.upload(-1.0, client)
    server.close()
    assert server.strategy.variate == pytest.approx(1)
    for client in range(2):
        server.upload(-3.0, client)
    server.close()
    assert [server.server.recall(client)["variate"][0] for client in range(4)] == [3, 3, 1, 1]
    assert server.strategy.variate == pytest.approx(2)


def test_fedadam_has_no_bias_correction():
    server = ByHand({}, server={"optimizer": {"type": "fedadam", "learning_rate": 0.1}})
    server.upload(1.0)
    assert server.close() == pytest.approx(0.09901, abs=5e-6)


def test_fedcrdt_ignores_the_order_of_arrival():
    results = []
    for deltas in ([1.0, 2.0, 6.0], [6.0, 1.0, 2.0]):
        server = ByHand(WAITING | {"type": "FedCRDT"})
        for client, delta in enumerate(deltas):
            server.upload(delta, client)
        results.append(server.close())
    assert results == [pytest.approx(0.25 * 3)] * 2
