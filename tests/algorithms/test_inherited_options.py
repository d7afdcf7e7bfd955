"""A user's strategy that sets no schedule takes FedAvg's options."""

import dataclasses

import numpy as np
import pytest

import fedloom
from fedloom.core.errors import InputError
from fedloom.engine.simulate import finish
from fedloom.options.experiment import Experiment
from fedloom.options.loading import inherit, load_experiment, preflight
from fedloom.options.overrides import override
from tests import tiny

HALF = {"strategy.fraction_of_clients_per_round": 0.5}
BUFFERS = {"model": {"type": "python", "factory": "tests.tiny:normalized"}, "train.batch_size": "full"}
UNRELIABLE = {"devices": {"delays": "lognormal", "dropout_rate": 0.2}}


class Empty(fedloom.Strategy):
    pass


class Watching(fedloom.Strategy):
    def on_upload(self, server, upload):
        server.add(upload)


class Scheduled(fedloom.Strategy):
    def __init__(self):
        self.schedule = fedloom.Always(3, 2)


class ScheduledLate(fedloom.Strategy):
    def on_start(self, server):
        self.schedule = fedloom.Always(server.clients // 2, 2)


class Hurried(fedloom.Strategy):
    def on_start(self, server):
        self.schedule = dataclasses.replace(self.schedule, deadline_ms=100)


class Alike(fedloom.Strategy):
    def weight(self, server, client):
        return 1.0


def variant(base, strategy):
    """The run of a sweep's variant that changes only the strategy."""
    base = tiny.experiment(base).model_dump(mode="json")
    own = {"strategy": strategy}
    experiment, _ = inherit(base, override(Experiment, base, own), own)
    preflight(experiment, own)
    return finish(tiny.start(experiment))


def python(strategy):
    return {"type": "python", "factory": f"{__name__}:{strategy.__name__}"}


@pytest.mark.parametrize(
    "base",
    [
        {},
        HALF | UNRELIABLE | {"strategy.over_selection": 1.5},
        HALF | UNRELIABLE | {"strategy.deadline_ms": 20},
        HALF | UNRELIABLE | {"strategy.min_participants": 3},
        HALF | BUFFERS | {"strategy.average_over": "all"},
        HALF | {"strategy.selection": "by_size"},
        HALF | {"aggregation": "secure"},
    ],
)
def test_an_empty_strategy_has_fedavgs_bits(base):
    own = variant(base, python(Empty))
    fedavg = variant(base, "FedAvg")
    assert own.weights_sha256 == fedavg.weights_sha256
    assert own.uploads.equals(fedavg.uploads)


@pytest.mark.parametrize("strategy", [Empty, Empty(), Watching, Hurried])
def test_so_it_is_for_a_class_or_an_object_that_is_given_from_python(strategy):
    result = fedloom.simulate(tiny.experiment({"strategy": strategy}))
    assert len(result.uploads) == 3 * len(tiny.SIZES)


def test_it_resumes_with_those_options(tmp_path):
    options = tiny.experiment(HALF | {"strategy": python(Empty), "strategy.average_over": "all"})
    assert tiny.resumed(options, 1, tmp_path).weights_sha256 == fedloom.simulate(options).weights_sha256


@pytest.mark.parametrize(
    "option",
    [{"fraction_of_clients_per_round": 0.5}, {"deadline_ms": 50}, {"min_participants": 2}, {"average_over": "all"}],
)
@pytest.mark.parametrize("strategy", [Scheduled, ScheduledLate])
def test_one_with_its_own_schedule_refuses_them_unless_they_are_inherited(strategy, option):
    with pytest.raises(InputError, match="your strategy sets its own schedule"):
        load_experiment({"strategy": python(strategy) | option})
    with pytest.raises(InputError, match="your strategy sets its own schedule"):
        variant({}, python(strategy) | option)
    inherited = variant({"strategy": option}, python(strategy))
    assert inherited.weights_sha256 == fedloom.simulate(tiny.experiment({"strategy": python(strategy)})).weights_sha256
    assert len(inherited.uploads) == 3 * 2


@pytest.mark.parametrize("strategy", ["FedAvg", python(Alike)])
def test_over_all_the_weights_and_the_buffers_move_by_the_share_that_replied(strategy):
    def moves(average_over):
        run = tiny.start(
            tiny.experiment(HALF | BUFFERS | {"strategy": strategy, "strategy.average_over": average_over})
        )
        averaged = ~run.server.is_counter
        before = np.r_[run.state.weights, run.state.buffers[averaged]]
        tiny.run_rounds(run)
        replied = sum(tiny.SIZES[row.client] for row in run.take_new_rows().uploads)
        return np.r_[run.state.weights, run.state.buffers[averaged]] - before, replied / sum(tiny.SIZES)

    whole, share = moves("replied")
    np.testing.assert_allclose(moves("all")[0], share * whole, atol=1e-6)
