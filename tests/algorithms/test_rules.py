"""Each rule against its independent computation: the same uploads at the same times, and the same weights."""

import itertools
from functools import partial

import numpy as np
import pytest

from tests.algorithms import reference as ref
from tests.algorithms.support import matrix, simulate

ROUNDS = 14
HALF = {"fraction_of_clients_per_round": 0.5}
QUORUM = {"number_clients_per_round": 3, "round_end_fraction": 0.5}
RING = [(i, (i + 1) % 6) for i in range(6)]
TORUS = [(0, 1), (1, 2), (2, 0), (3, 4), (4, 5), (5, 3), (0, 3), (1, 4), (2, 5)]
KITE = [[0, 1], [0, 2], [0, 3], [1, 2], [3, 4], [4, 5]]


def polynomial(staleness):
    return (1 + staleness) ** -0.5


def hinge(staleness):
    return 1 if staleness <= 1 else 1 / (1 + 10 * (staleness - 1))


def fedasync(staleness, s):
    options = {"type": "FedAsync", "epoch_delay_ms": 6, "staleness": staleness}
    return options, partial(ref.fedasync, period=6, alpha=0.6, s=s)


def decentralized(topology, edges):
    return {"type": "Decentralized", "topology": topology}, partial(ref.peers, edges=edges)


RULES = {
    "FedAvg": (HALF, partial(ref.fedavg, m=3)),
    "FedAvg over all": (HALF | {"average_over": "all"}, partial(ref.fedavg, m=3, over_all=True)),
    "FedAvg, over-selected": (HALF | {"over_selection": 1.4}, partial(ref.fedavg, m=3, ask=5)),
    "FedAvg, deadline": (HALF | {"deadline_ms": 60}, partial(ref.fedavg, m=3, deadline=60)),
    "FedAvg, both": (HALF | {"over_selection": 1.4, "deadline_ms": 72}, partial(ref.fedavg, m=3, ask=5, deadline=72)),
    "LiFedAvg I": (HALF | {"type": "LiFedAvg", "scheme": "I"}, partial(ref.li_scheme_1, m=3)),
    "LiFedAvg II": (HALF | {"type": "LiFedAvg", "scheme": "II"}, partial(ref.li_scheme_2, m=3)),
    "SCAFFOLD": (HALF | {"type": "SCAFFOLD"}, partial(ref.scaffold, m=3)),
    "FedAsync": fedasync({}, polynomial),
    "FedAsync, constant": fedasync("constant", lambda staleness: 1),
    "FedAsync, hinge": fedasync({"type": "hinge", "b": 1}, hinge),
    "BatchedFedAsync": (
        QUORUM | {"type": "BatchedFedAsync"},
        partial(ref.batched_fedasync, m=3, fraction=0.5, alpha=0.25),
    ),
    "FedSemiSync": (QUORUM | {"type": "FedSemiSync"}, partial(ref.fedsemisync, m=3, fraction=0.5, alpha=0.25, a=0.3)),
    "FedCRDT": (QUORUM | {"type": "FedCRDT"}, partial(ref.fedcrdt, m=3, fraction=0.5, alpha=0.25, a=0.3)),
    "FedBuff": (
        {"type": "FedBuff", "concurrency": 4, "buffer_size": 3},
        partial(ref.fedbuff, concurrency=4, size=3, s=polynomial),
    ),
    "complete": decentralized("complete", list(itertools.combinations(range(6), 2))),
    "ring": decentralized("ring", RING),
    "torus": decentralized("torus", TORUS),
    "edge list": decentralized({"type": "edge_list", "edges": KITE}, KITE),
    "Local": ({"type": "Local"}, partial(ref.peers, edges=[])),
}


def assert_same_run(result, world, expected):
    np.testing.assert_allclose(matrix(result), expected, atol=2e-6)
    table = result.uploads
    in_ms = table.assign(**{name: (table[name] * 1000).round() for name in ("sent_time_s", "time_s")})
    assert list(in_ms.itertuples(index=False, name=None)) == world.log
    assert result.history["sim_time_s"].iloc[-1] == pytest.approx(world.now / 1000)


@pytest.mark.parametrize("name", RULES)
def test_rule_with_delays(name):
    strategy, compute = RULES[name]
    world = ref.World()
    assert_same_run(simulate(strategy, ROUNDS), world, compute(world, ROUNDS))


@pytest.mark.parametrize("name", RULES)
def test_rule_with_dropouts_and_a_broken_client(name):
    strategy, compute = RULES[name]
    world = ref.World(dropout_rate=0.3, broken=[2])
    result = simulate(strategy, ROUNDS, {"devices.dropout_rate": 0.3}, broken=[2])
    assert_same_run(result, world, compute(world, ROUNDS))
    assert {"dropped", "rejected"} <= set(result.uploads["outcome"])


@pytest.mark.parametrize("name", ["FedAvg over all", "LiFedAvg I", "LiFedAvg II", "SCAFFOLD", "FedSemiSync", "FedCRDT"])
def test_uniform_weighting_sets_every_size_to_one(name):
    strategy, compute = RULES[name]
    world = ref.World(uniform=True)
    assert_same_run(simulate(strategy, ROUNDS, {"aggregation.weighting": "uniform"}), world, compute(world, ROUNDS))


@pytest.mark.parametrize("name", ["FedAvg", "FedBuff"])
def test_fedprox(name):
    strategy, compute = RULES[name]
    world = ref.World(mu=2.0)
    assert_same_run(simulate(strategy, ROUNDS, {"train.proximal_mu": 2.0}), world, compute(world, ROUNDS))


ADAPTIVE = {"learning_rate": 0.05, "beta1": 0.8, "tau": 0.01}
OPTIMIZERS = {
    "sgd": ({"learning_rate": 0.5}, lambda: ref.momentum(0.5, 0)),
    "momentum": ({"type": "momentum", "learning_rate": 0.5}, lambda: ref.momentum(0.5, 0.9)),
    "nesterov": ({"type": "momentum", "nesterov": True, "momentum": 0.7}, lambda: ref.momentum(1, 0.7, nesterov=True)),
    **{
        kind: (ADAPTIVE | {"type": kind}, partial(ref.adaptive, kind, 0.05, 0.8, 0.99, 0.01))
        for kind in ("fedadam", "fedyogi", "fedadagrad")
    },
}


@pytest.mark.parametrize(
    ("name", "optimizer"),
    [
        *(("FedAvg", each) for each in OPTIMIZERS),
        *((name, "fedyogi") for name in ("FedAsync", "FedSemiSync", "FedBuff")),
    ],
)
def test_each_change_is_one_step_of_the_server_optimizer(name, optimizer):
    (strategy, compute), (options, make_step) = RULES[name], OPTIMIZERS[optimizer]
    world = ref.World()
    result = simulate(strategy, ROUNDS, {"server.optimizer": options})
    assert_same_run(result, world, compute(world, ROUNDS, step=make_step()))


def test_fedcrdt_across_rounds_that_have_no_upload_of_their_own():
    strategy = {"type": "FedCRDT", "number_clients_per_round": 2, "alpha": 0.4}
    world = ref.World(dropout_rate=0.5)
    result = simulate(strategy, 60, {"devices.dropout_rate": 0.5})
    assert_same_run(result, world, ref.fedcrdt(world, 60, m=2, fraction=0.5, alpha=0.4, a=0.3))

    applied = result.uploads.query("outcome == 'applied'")
    empty = set(range(1, 61)) - set(applied["sent_round"])
    assert empty & set(applied["round"]), "one that takes only a late upload"
    assert empty - set(applied["round"]), "one that takes nothing"
    assert any(row.sent_round < round < row.round for row in applied.itertuples() for round in empty)


@pytest.mark.parametrize(("name", "fewest"), [("SCAFFOLD", 3), ("ring", 5), ("complete", 5), ("Local", 5)])
def test_a_skipped_round_leaves_no_trace_in_the_clients(name, fewest):
    strategy, compute = RULES[name]
    result = simulate(strategy | {"min_participants": fewest}, ROUNDS, {"devices.dropout_rate": 0.25})
    np.testing.assert_allclose(matrix(result), compute(ref.World(dropout_rate=0.25), ROUNDS, fewest=fewest), atol=2e-6)
    assert 2 < result.history["rounds_skipped"].iloc[-1] < ROUNDS - 2


def test_centralized_is_gradient_descent_on_the_pooled_data():
    result = simulate({"type": "Centralized"}, ROUNDS)
    np.testing.assert_allclose(matrix(result), ref.centralized(ref.World(), 2 * ROUNDS), atol=2e-6)
    last = result.history.iloc[-1]
    assert (last["bytes_up"], last["bytes_down"]) == (0, 0)
    assert last["sim_time_s"] == pytest.approx(ROUNDS * 2 * 95 / 1000)
