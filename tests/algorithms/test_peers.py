"""Topologies, and what the strategies without a server report."""

import networkx as nx
import numpy as np
import pytest

from fedloom.algorithms.server.topologies import RandomRegular, Ring, Torus, neighbours_in
from fedloom.core.errors import InputError
from tests import tiny
from tests.algorithms import reference as ref
from tests.algorithms.support import matrix, simulate

MODEL_BYTES = 4 * 15
RING = {"type": "Decentralized", "topology": "ring"}


def neighbours(topology, peers, seed=0):
    return neighbours_in(topology, peers, np.random.default_rng(seed))


def test_small_rings():
    assert [neighbours(Ring(), peers) for peers in (1, 2, 3)] == [[[]], [[1], [0]], [[1, 2], [0, 2], [0, 1]]]


def test_a_torus_is_the_squarest_grid():
    assert neighbours(Torus(), 12)[0] == [1, 3, 4, 8]
    assert neighbours(Torus(), 16)[5] == [1, 4, 6, 9]
    assert neighbours(Torus(), 7) == neighbours(Ring(), 7)


@pytest.mark.parametrize("degree", [2, 3, 19])
def test_random_graphs_are_regular_and_connected(degree):
    graphs = [neighbours(RandomRegular(degree=degree), 20, seed) for seed in range(5)]
    for graph in graphs:
        assert set(map(len, graph)) == {degree}
        assert nx.is_connected(nx.Graph(dict(enumerate(graph))))
    assert (graphs[0] == graphs[1]) == (degree == 19)


@pytest.mark.parametrize(
    ("topology", "message"),
    [
        ({"type": "random_regular", "degree": 5}, "must be below 5, and even"),
        ({"type": "random_regular", "degree": 3}, "must be below 5, and even"),
        ({"type": "edge_list", "edges": [[0, 5]]}, "names client 5, but the clients are 0 to 4"),
        ({"type": "edge_list", "edges": [[1, 1]]}, "two different clients"),
        ({"type": "edge_list", "edges": [[0, 1, 2]]}, "two different clients"),
    ],
)
def test_impossible_graphs(topology, message):
    with pytest.raises(InputError, match=message):
        simulate({"type": "Decentralized", "topology": topology}, sizes=[6] * 5)


def loss(model):
    x, y = tiny.blobs().test
    logits = np.c_[x, np.ones(len(x))] @ model.T
    return np.mean(np.log(np.exp(logits).sum(1)) - logits[np.arange(len(y)), y])


@pytest.mark.parametrize(
    ("strategy", "edges", "own", "averaged"),
    [
        (RING, [(i, (i + 1) % 6) for i in range(6)], "peers_test_loss", "test_loss"),
        ({"type": "Local"}, [], "test_loss", None),
    ],
)
def test_metrics_of_the_peers_and_of_their_average(strategy, edges, own, averaged):
    world = ref.World()
    mean = ref.peers(world, 3, edges)
    last = simulate(strategy, 3).history.iloc[-1]
    assert last[own] == pytest.approx(np.mean([loss(model) for model in world.models]), rel=1e-5)
    assert averaged is None or last[averaged] == pytest.approx(loss(mean), rel=1e-5)
    assert "averaged_test_loss" not in last
    assert last["consensus_distance"] == pytest.approx(np.sqrt(np.sum((world.models - mean) ** 2) / 6), rel=1e-4)


@pytest.mark.parametrize(
    ("strategy", "models"),
    [
        ({"fraction_of_clients_per_round": 1.0}, 1),
        ({"type": "SCAFFOLD", "fraction_of_clients_per_round": 1.0}, 2),
        (RING, 2),
        ({"type": "Decentralized"}, 5),
        ({"type": "Local"}, 0),
    ],
)
def test_bytes_each_way(strategy, models):
    last = simulate(strategy, 2).history.iloc[-1]
    assert last["bytes_up"] == last["bytes_down"] == 2 * 6 * models * MODEL_BYTES


def test_all_to_all_takes_a_robust_rule():
    robust = {"aggregation": "median"}
    peers = simulate({"type": "Decentralized"}, 3, robust)
    np.testing.assert_allclose(
        matrix(peers), matrix(simulate({"fraction_of_clients_per_round": 1.0}, 3, robust)), atol=1e-6
    )
    assert not np.allclose(matrix(peers), matrix(simulate({"type": "Decentralized"}, 3)), atol=1e-3)


def test_buffers_are_mixed_and_counters_stay_whole():
    model = {"model": {"type": "python", "factory": "tests.tiny:normalized", "init": "default"}}
    ring, alone = (simulate(strategy, 1, model).weights for strategy in (RING, {"type": "Local"}))
    # One mixing step leaves the peers' mean where it was.
    np.testing.assert_allclose(ring["1.running_mean"], alone["1.running_mean"], atol=1e-6)
    assert ring["1.running_mean"].abs().max() > 0.01
    assert ring["1.num_batches_tracked"].item() == 2
