"""A rule, an attack or a mask does what it is named for, or the run is refused before it trains."""

import contextlib

import numpy as np
import pytest
import torch

import fedloom
from fedloom.aggregation.robust import TrimmedMean
from fedloom.core.errors import InputError
from fedloom.engine.checkpoints import Checkpoints
from fedloom.engine.simulate import finish
from fedloom.storage.store import Store
from tests import tiny
from tests.aggregation.harness import combined, run

SECURE = {"aggregation": "secure"}
BATCH_NORM = {"model": {"type": "python", "factory": "tests.tiny:normalized"}, "train.batch_size": "full"}
HALF = {"strategy.fraction_of_clients_per_round": 0.5}
PAIRS = {"strategy.fraction_of_clients_per_round": 0.34}
ALONE = {"strategy.fraction_of_clients_per_round": 0.2}
IN_PIECES = {"strategy": {"type": "Decentralized", "topology": {"type": "edge_list", "edges": [[0, 1], [2, 3]]}}}
INNER_PRODUCT = {"attack": {"type": "inner_product", "fraction": 0.5}}


class Pairs(fedloom.Strategy):
    def on_start(self, server):
        self.schedule = fedloom.InRounds(2 / server.clients + 0.01)


def strokes(background, ink):
    """Images with one dot each, on a plain background."""
    x = np.full((24, 1, 8, 8), background, np.float32)
    y = np.arange(24) % 2
    x[np.arange(24), 0, y, 1] = ink
    return fedloom.Data(train=(x, y), test=(x, y), clients=np.arange(24) // 4)


BACKDOOR = {"data.source.factory": f"{__name__}:strokes", "attack": "backdoor"}
ON_WHITE = BACKDOOR | {"data.source.args": {"background": 1, "ink": 0}}
UNSCALED = BACKDOOR | {"data.source.args": {"background": 0, "ink": 255}}
REFUSED = [
    (SECURE | BATCH_NORM, "running_mean learns from the data, and would be sent without masks"),
    (SECURE | BATCH_NORM | {"strategy": "Decentralized"}, "without masks"),
    (BATCH_NORM | {"privacy": {"type": "local", "noise_scale": 0.1}}, "without noise"),
    ({"aggregation": {"type": "trimmed_mean", "trim_fraction": 0.1}}, "fewer than 10 updates, and a round has 6"),
    ({"aggregation": {"type": "trimmed_mean", "bucket_size": 2}}, "fewer than 5 buckets, and a round has 3"),
    (PAIRS | {"aggregation": "median"}, "median leaves nothing out"),
    (PAIRS | {"aggregation": "geometric_median"}, "median leaves nothing out"),
    ({"strategy": Pairs, "aggregation": "trimmed_mean"}, "a round has 2"),
    ({"strategy": Pairs, "aggregation": "krum"}, "a round has 2"),
    (ALONE | {"strategy": fedloom.Strategy} | SECURE, "needs 2 uploads"),
    (ALONE | INNER_PRODUCT, "one client trains at a time"),
    ({"strategy": "FedAsync", "attack": "mimic"}, "one client trains at a time"),
    ({"attack": "a_little_is_enough"}, "needs 2 attackers that train together"),
    (ON_WHITE, "100% of the inputs already hold"),
    (UNSCALED, "100% of the inputs already hold"),
    (
        INNER_PRODUCT | {"strategy": {"type": "FedBuff", "concurrency": 4}, "client": "FedSAM"},
        "one client trains at a time",
    ),
    (IN_PIECES, "no path from client 0 to client 2"),
]


@pytest.mark.parametrize(("overrides", "message"), REFUSED)
def test_it_is_refused_before_training(overrides, message):
    with pytest.raises(InputError, match=message):
        tiny.start(tiny.experiment(overrides))


@pytest.mark.parametrize(
    "overrides",
    [
        INNER_PRODUCT | {"strategy": "FedAsync", "devices.ms_per_example": 30, "stop.rounds": 10},
        INNER_PRODUCT | {"strategy": {"type": "FedBuff", "concurrency": 4, "buffer_size": 1}, "stop.rounds": 10},
        ON_WHITE | {"attack.trigger_value": 0},
    ],
)
def test_an_attack_that_can_take_place_does(overrides):
    assert run(overrides).history["updates_forged"].iloc[-1] > 0


@pytest.mark.parametrize(
    ("began", "now"),
    [
        (BATCH_NORM, SECURE),
        ({"aggregation": "median"}, {"aggregation": {"type": "trimmed_mean", "trim_fraction": 0.1}}),
        ({"strategy": {"type": "Decentralized", "topology": "ring"}}, IN_PIECES),
    ],
)
def test_a_run_that_has_begun_is_not_held_to_these_checks(began, now, tmp_path):
    store = Store(str(tmp_path))
    first = tiny.start(tiny.experiment(began), folder=store)
    with contextlib.closing(first):
        tiny.run_rounds(first)
        Checkpoints(store).save(first)
    saved = Checkpoints(store).latest()
    saved.state.pipeline["values_clamped"] = 0
    assert finish(tiny.start(tiny.experiment(began | now), folder=store, saved=saved)).status == "finished"


def test_a_trimmed_mean_still_trims_in_a_round_that_dropouts_have_cut_short():
    assert combined(TrimmedMean(), [[1], [2], [1000]]) == 2


class Counting(torch.nn.Linear):
    """Its buffer changes only on negative inputs, which the check before the run does not make up."""

    def __init__(self, spec):
        super().__init__(4, spec.outputs)
        self.register_buffer("least", torch.zeros(1))

    def forward(self, x):
        self.least.copy_(torch.minimum(self.least, x.min()))
        return super().forward(x)


class Telling(fedloom.Client):
    def train(self, task):
        task.send(labels=task.targets.bincount())
        return task.fit(task.weights)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [({"model": Counting}, "buffer least learns from the data"), ({"client": Telling}, "sends 'labels'")],
)
def test_nothing_passes_beside_the_masks(overrides, message):
    with pytest.raises(InputError, match=message):
        run(SECURE | overrides | {"stop.rounds": 1})


def test_statistics_that_stay_with_the_client_go_with_masks():
    options = BATCH_NORM | {"client": "FedBN", "data.test_set": "matched"}
    np.testing.assert_allclose(tiny.flat(run(options | SECURE).weights), tiny.flat(run(options).weights), atol=1e-5)


@pytest.mark.parametrize("selection", ["by_size", "power_of_choice"])
def test_a_selection_by_size_does_not_favour_the_large_clients_twice(selection):
    def weights(weighting):
        return run(HALF | {"strategy.selection": selection, "aggregation.weighting": weighting}).weights_sha256

    assert weights(None) == weights("uniform") != weights("examples")


def test_by_default_lifedavg_never_rescales_the_model():
    still = HALF | {"strategy": "LiFedAvg", "train.optimizer.learning_rate": 0}
    initial = run(still | {"strategy": "FedAvg"}).weights_sha256
    assert run(still).weights_sha256 == initial
    assert run(still | {"strategy.scheme": "II"}).weights_sha256 != initial


def test_by_default_lifedavg_steps_by_the_unbiased_estimate_of_the_whole_update():
    once = HALF | {"model.init": "zeros", "stop.rounds": 1}
    over_all = tiny.flat(run(once | {"strategy.average_over": "all"}).weights)
    np.testing.assert_allclose(tiny.flat(run(once | {"strategy": "LiFedAvg"}).weights), 2 * over_all, atol=1e-6)
