"""Which clients are sent work."""

import itertools

import numpy as np
import pytest

import fedloom
from fedloom.aggregation.privacy.accountant import Exposure, epsilon
from fedloom.core.messages import ClientTask
from fedloom.devices.clock import Clock
from fedloom.engine.simulate import finish
from tests import tiny
from tests.algorithms import reference as ref
from tests.algorithms.support import experiment, matrix, simulate, trace
from tests.algorithms.test_contract import STRATEGIES, assert_continues

HALF = {"fraction_of_clients_per_round": 0.5}


def choosing(choose):
    """The option for a selection with this function as its hook."""
    selection = type("Own", (fedloom.Selection,), {"choose": staticmethod(choose)})
    return {"strategy.selection": {"type": "python", "factory": tiny.reference(selection)}}


@pytest.mark.parametrize("has_trace", [False, True])
def test_by_size_draws_the_free_clients_one_after_another(has_trace, tmp_path):
    overrides = trace(tmp_path, "device,start_s,end_s\na,0,10\n") if has_trace else {}
    clock = tiny.start(experiment(HALF, 1, overrides)).clock
    for busy in 0, 3:
        clock.dispatch(ClientTask(busy, np.empty(0), np.empty(0)))
    p = {client: tiny.SIZES[client] / 62 for client in (1, 2, 4, 5)}
    drawn = [tuple(clock.draw_by_size(2)) for _ in range(2000)]
    assert set(drawn) == set(itertools.permutations(p, 2))
    for first, second in set(drawn):
        expected = p[first] * p[second] / (1 - p[first])
        assert abs(drawn.count((first, second)) / 2000 - expected) < 3.5 * (expected / 2000) ** 0.5
    assert sorted(clock.draw_by_size(9)) == [1, 2, 4, 5]


def test_power_of_choice_takes_the_highest_losses_and_counts_every_download():
    """With everyone as a candidate."""
    overrides = {"strategy.selection": {"type": "power_of_choice", "candidates": 6}, "model.init": "default"}
    run = tiny.start(experiment(HALF, 5, overrides))
    world, w = ref.World(), np.c_[run.state.weights[:12].reshape(3, 4), run.state.weights[12:]].astype(float)
    for _ in world.rounds(5):
        for client in np.argsort([world.loss(w, client) for client in range(ref.K)])[3:]:
            world.send(client, w)
        replies = world.replies()
        w = np.mean([task.model for task in replies], 0)
    result = finish(run)
    np.testing.assert_allclose(matrix(result), w, atol=2e-6)
    assert result.history[["bytes_down", "bytes_up"]].iloc[-1].tolist() == [5 * 6 * 60, 5 * (3 * 60 + 6 * 4)]


def test_power_of_choice_passes_over_a_client_whose_loss_is_not_finite():
    overrides = {"strategy.selection": "power_of_choice", "model.init": "default"}
    assert 1 not in set(simulate(HALF, 4, overrides, broken=[1]).uploads["client"])


@pytest.mark.parametrize("name", ["SCAFFOLD", "FedProto", "FedAsync", "FedCRDT", "FedBuff", "python"])
def test_every_schedule_asks_the_selection(name):
    def lowest(pool, count):
        return [client for client in pool.clients() if client != 0][:count] or [0]

    first = simulate(STRATEGIES[name], 2, choosing(lowest)).uploads.sort_values(["sent_time_s", "client"])
    assert first["client"].min() > 0
    assert not first.equals(simulate(STRATEGIES[name], 2).uploads.sort_values(["sent_time_s", "client"]))


class InTurn(fedloom.Selection):
    def __init__(self):
        self.next = 0

    def choose(self, pool, count):
        chosen = [(self.next + place) % len(pool.examples) for place in range(count)]
        self.next = chosen[-1] + 1
        return chosen


@pytest.mark.parametrize(
    ("strategy", "selection"),
    [(HALF, {"type": "python", "factory": f"{__name__}:InTurn"}), (STRATEGIES["FedBuff"], "power_of_choice")],
    ids=["a user's, with state", "power_of_choice"],
)
def test_it_resumes_to_the_same_bits_on_two_workers(strategy, selection, tmp_path, two_workers):
    options = experiment(
        strategy, 6, {"strategy.selection": selection, "evaluation.every": 3, "client": "FedBN"} | NORMS
    )
    assert_continues(tiny.resumed(options, 3, tmp_path, two_workers), fedloom.simulate(options), 3)


NORMS = {"model": {"type": "python", "factory": "tests.tiny:normalized", "init": "default"}}


@pytest.mark.parametrize("selection", ["by_size", "power_of_choice"])
def test_no_round_lists_the_population(selection, monkeypatch):
    monkeypatch.delattr(Clock, "free_clients")
    assert simulate(STRATEGIES["FedBuff"], 3, {"strategy.selection": selection}).status == "finished"


@pytest.mark.parametrize(("selection", "rate"), [("uniform", 0.5), ("by_size", 1.0)])
def test_only_uniform_draws_amplify_privacy(selection, rate):
    overrides = {"strategy.selection": selection, "privacy": {"type": "central", "noise_multiplier": 2.0}}
    assert simulate(HALF, 3, overrides).history["epsilon"].iloc[-1] == epsilon([Exposure(rate, 3)], 2.0, 1e-5)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (choosing(lambda pool, count: [1, 1]), "from 1 to 3 different clients. In round 1 it returned 1, 1"),
        (choosing(lambda pool, count: None), "returned None"),
        (choosing(lambda pool, count: [6]), "6 is not a client that is free"),
        (choosing(lambda pool, count: pool.losses([0])) | {"aggregation": "secure"}, "neither noise nor masks"),
        ({"strategy.selection": {"type": "python", "factory": "fedloom:Strategy"}}, "must return a fedloom.Selection"),
        ({"strategy.selection": "power_of_choice", "aggregation": "secure"}, "exact loss"),
        ({"strategy": {"type": "LiFedAvg", "selection": "by_size"}}, "its own draws"),
    ],
)
def test_a_selection_that_cannot_work_is_refused(overrides, message):
    with pytest.raises(fedloom.InputError, match=message):
        simulate(HALF, 1, overrides)
