from collections import defaultdict, deque

import numpy as np
import pytest
import torch

import fedloom
from fedloom import InputError
from tests.tiny import experiment, resumed, run_rounds, start


def own(name, overrides=None):
    return experiment({"strategy": {"type": "python", "factory": f"{__name__}:{name}"}, **(overrides or {})})


class Hoarding(fedloom.Strategy):
    """Its steps depend on every kind of attribute that a researcher is likely to keep."""

    schedule = fedloom.Always(concurrency=3)
    in_class_body = []  # noqa: RUF012

    def __init__(self):
        self.visits, self.recent = defaultdict(int), deque(maxlen=2)

    def on_upload(self, server, upload):
        self.in_class_body.append(upload.client)
        self.visits[upload.client] += 1
        self.recent.append(upload)
        scale = len(self.in_class_body) + self.visits[upload.client]
        server.step(sum(each.delta for each in self.recent) / scale)


def test_all_of_a_strategys_state_survives_a_resume(tmp_path):
    options = own("Hoarding", {"stop.rounds": 12})
    assert resumed(options, 2, tmp_path).weights_sha256 == fedloom.simulate(options).weights_sha256
    assert Hoarding.in_class_body == []


class WithCritic(fedloom.Strategy):
    def __init__(self):
        self.critic = torch.Generator()


def test_what_cannot_be_checkpointed_is_refused_at_once():
    with pytest.raises(InputError, match="'critic' cannot be checkpointed: it holds a Generator"):
        start(own("WithCritic"))


def test_a_robust_rule_that_the_strategy_would_ignore_is_refused():
    with pytest.raises(InputError, match="aggregation is median"):
        fedloom.simulate(own("Hoarding", {"aggregation": "median"}))


def test_clients_keep_nothing_of_a_skipped_round():
    keeping = {"train.optimizer.momentum": 0.9, "train.keep_state": True, "train.batch_size": 2}
    for fewest, kept in ((5, True), (6, False)):
        run = start(experiment(keeping | {"strategy.min_participants": fewest}, broken=[2]))
        run_rounds(run)
        assert np.any(run.client_states.get("client", 0).get("optimizer/momentum_buffer", 0)) == kept


class Widening(fedloom.Strategy):
    """It changes its schedule, and goes on changing arrays that it has handed over."""

    def on_start(self, server):
        self.drift = np.zeros_like(server.weights)

    def assign(self, server, client):
        server.remember(client, drift=self.drift)
        return server.weights, server.buffers, self.drift

    def on_round_end(self, server):
        super().on_round_end(server)
        self.drift += 0.01
        self.schedule = fedloom.InRounds(min(0.3 * server.round, 1))


def test_a_changed_schedule_survives_a_resume(tmp_path):
    options = own("Widening", {"stop.rounds": 4})
    assert resumed(options, 2, tmp_path).weights_sha256 == fedloom.simulate(options).weights_sha256


def test_what_a_strategy_hands_over_is_kept_as_it_was_then():
    run = start(own("Widening"))
    run_rounds(run)
    assert not run.server.recall(run.new_rows.uploads[0].client)["drift"].any()
