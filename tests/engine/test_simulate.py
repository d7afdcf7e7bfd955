import numpy as np
import pytest
import safetensors.torch
import torch

import fedloom
from fedloom import InputError
from fedloom.cli.init import EXAMPLES
from fedloom.engine.simulate import finish
from fedloom.options.loading import load_experiment
from fedloom.training.layout import weights_sha256
from tests.tiny import SIZES, blobs, experiment, flat, resumed, start

NORMALIZED = {"model": {"type": "python", "factory": "tests.tiny:normalized"}, "train.batch_size": "full"}
HALF = {"strategy.fraction_of_clients_per_round": 0.5}


def simulate(overrides=None, **data):
    return fedloom.simulate(experiment(overrides, **data))


def test_one_full_batch_round_is_one_step_on_the_pooled_data():
    result = simulate({"model.init": "zeros", "train.batch_size": "full", "stop.rounds": 1})
    x, y = blobs().train
    error = 1 / 3 - np.eye(3)[y]
    np.testing.assert_allclose(result.weights["weight"], -0.1 * error.T @ x / len(x), atol=1e-7)
    np.testing.assert_allclose(result.weights["bias"], -0.1 * error.mean(0), atol=1e-7)
    assert result.history["train_loss"].item() == pytest.approx(np.log(3))


def test_the_tables():
    result = simulate({"train.epochs": 2, "devices.ms_per_example": 1.5})
    history, model_bytes = result.history, 4 * (4 * 3 + 3)
    assert list(history["round"]) == [1, 2, 3]
    assert list(history["sim_time_s"]) == [0.09, 0.18, 0.27]
    assert list(history["bytes_up"]) == list(history["bytes_down"]) == [6 * model_bytes * n for n in (1, 2, 3)]
    assert list(history["client_epochs"]) == [12, 24, 36]
    assert history["epsilon"].isna().all()
    assert list(result.uploads["client"][:6]) == list(np.argsort(SIZES))
    assert list(result.uploads.iloc[6]) == [2, 2, 0.09, 2, 0.111, 0, "applied"]
    assert tuple(result.clients["examples"]) == SIZES


def test_the_scores_are_the_final_weights():
    result = simulate({"train.optimizer.learning_rate": 0.002})
    x, y = map(torch.tensor, blobs().test)
    logits = x @ result.weights["weight"].T + result.weights["bias"]
    last = result.history.iloc[-1]
    assert last["test_accuracy"] == pytest.approx((logits.argmax(1) == y).float().mean())
    assert last["test_loss"] == pytest.approx(torch.nn.functional.cross_entropy(logits, y))


@pytest.mark.parametrize(
    ("stop", "rounds"),
    [
        ({"rounds": 4}, 4),
        ({"sim_time_s": 0.06}, 2),
        ({"sim_time_s": 0.061}, 3),
        ({"client_epochs": 13}, 3),
        ({"rounds": 2, "client_epochs": 100}, 2),
        ({"sim_time_s": 3.3}, 110),
        ({"target": {"value": 2}}, 100),
        ({"target": {"metric": "bytes_up", "value": 700}}, 2),
    ],
)
def test_the_first_limit_ends_the_run(stop, rounds):
    assert simulate({"stop": {"rounds": None, **stop}}).history["round"].iloc[-1] == rounds


def test_a_loss_is_a_target_from_above():
    losses = simulate({"stop.rounds": 5}).history["test_loss"]
    assert len(simulate({"stop": {"rounds": 5, "target": {"metric": "test_loss", "value": losses[2]}}}).history) == 3


@pytest.mark.parametrize(("evaluation", "rounds"), [({"every": 3}, [3, 6, 7]), ({"every_s": 0.07}, [3, 5, 7])])
def test_evaluation_leaves_the_weights_alone(evaluation, rounds):
    options = NORMALIZED | {"stop.rounds": 7}
    sparse = simulate(options | {"evaluation": evaluation})
    assert list(sparse.history["round"]) == rounds
    assert sparse.weights_sha256 == simulate(options).weights_sha256


def test_only_the_seed_decides_the_bits():
    first = simulate(NORMALIZED | HALF).weights_sha256
    torch.manual_seed(5)
    generator_state = torch.get_rng_state()
    assert simulate(NORMALIZED | HALF).weights_sha256 == first
    assert torch.equal(torch.get_rng_state(), generator_state)
    assert simulate(NORMALIZED | HALF | {"seed": 1}).weights_sha256 != first


@pytest.mark.parametrize(
    "overrides", [NORMALIZED, {"model": "mlp", "train.optimizer": "adam", "train.keep_state": True}]
)
def test_workers_and_a_resume_give_the_same_bits(overrides, one_worker, two_workers, tmp_path):
    options = experiment(overrides | {"train.cohort_size": 1, "stop.rounds": 4})
    alone = fedloom.simulate(options)
    for executor in (one_worker, two_workers):
        result = finish(start(options, executor))
        assert result.weights_sha256 == alone.weights_sha256
        assert result.history.equals(alone.history)
    assert resumed(options, 2, tmp_path).weights_sha256 == alone.weights_sha256


def test_the_schedule_follows_the_round():
    common = {"model.init": "zeros", "train.batch_size": "full", "train.optimizer.learning_rate": 1e-4}
    decay = {"type": "exponential", "decay_rate": 0.5, "decay_rounds": 2}
    step = flat(simulate(common | {"stop.rounds": 1}).weights)
    for staircase, total in ((True, 1 + 1 + 0.5), (False, 1 + 0.5**0.5 + 0.5)):
        weights = flat(simulate(common | {"train.schedule": decay | {"staircase": staircase}}).weights)
        np.testing.assert_allclose(weights, total * step, rtol=5e-3, atol=1e-8)


class Counting(torch.nn.Linear):
    """Its buffers become what a client of 1 row, and one of 3, are meant to send."""

    def __init__(self, spec):
        super().__init__(spec.input_shape[0], spec.outputs)
        self.register_buffer("mean", torch.tensor(0.05))
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("mask", torch.tensor(-torch.inf))

    def forward(self, x):
        if self.training:
            self.mean.fill_(2 * (len(x) - 1))
            self.count.fill_(2 * len(x))
        return super().forward(x)


@pytest.mark.parametrize("server", ["sgd", "fedadam"])
def test_buffers_are_averaged_counters_take_the_maximum_and_no_optimizer_touches_them(server):
    model = {"type": "python", "factory": f"{__name__}:Counting"}
    weights = simulate({"model": model, "server.optimizer": server, "stop.rounds": 1}, sizes=[1, 3]).weights
    assert (weights["mean"], weights["count"], weights["mask"]) == (3, 6, -torch.inf)
    assert weights["count"].dtype == torch.int64


class TiedAndFrozen(torch.nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.frozen = torch.nn.Linear(4, 4).requires_grad_(False)
        self.first, self.second, self.last = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4), torch.nn.Linear(4, 3)
        self.second.weight = self.first.weight

    def forward(self, x):
        return self.last(self.second(self.first(self.frozen(x)).tanh()))


def test_frozen_weights_stay_and_tied_ones_travel_once(two_workers):
    model = {"model": {"type": "python", "factory": f"{__name__}:TiedAndFrozen"}, "train.optimizer.weight_decay": 0.1}
    before = simulate(model | {"train.optimizer.learning_rate": 0}).weights
    after = finish(start(experiment(model), two_workers))
    assert torch.equal(after.weights["frozen.weight"], before["frozen.weight"])
    assert torch.equal(after.weights["first.weight"], after.weights["second.weight"])
    assert not torch.equal(after.weights["first.weight"], before["first.weight"])
    assert after.history["bytes_up"][0] == 6 * 4 * (16 + 4 + 4 + 15)


def test_a_client_that_sends_nan_is_left_out_and_named(caplog):
    options = {"train.batch_size": "full", "train.epochs": 2, "model.init": "zeros", "stop.rounds": 1}
    result = simulate(options, sizes=[9, 12, 6], broken=[2])
    assert list(result.uploads["outcome"]) == ["rejected", "applied", "applied"]
    assert "client 2's upload in round 1" in caplog.text
    without = simulate(options, sizes=[9, 12])
    np.testing.assert_allclose(flat(result.weights), flat(without.weights), atol=1e-7)


class Weightless(fedloom.Strategy):
    def weight(self, server, client):
        return 0.0


def test_a_round_of_no_weight_is_skipped(caplog):
    result = simulate({"strategy": {"type": "python", "factory": f"{__name__}:Weightless"}, "model.init": "zeros"})
    assert not flat(result.weights).any()
    assert list(result.history["rounds_skipped"]) == [1, 2, 3]
    assert result.history["train_loss"].isna().all()
    assert "Round 1 is skipped: the updates have no weight" in caplog.text


@pytest.mark.parametrize(
    ("overrides", "data"),
    [
        ({"server.optimizer.learning_rate": 1e38, "train.optimizer.learning_rate": 100}, {}),
        ({}, {"broken": list(range(6))}),
    ],
)
def test_divergence_ends_a_run(overrides, data):
    result = simulate(overrides | {"stop.rounds": 1000, "train.batch_size": 2}, **data)
    assert result.status == "diverged"
    assert len(result.history) < 30


def absolute_error(outputs, targets):
    return (outputs.softmax(1) - torch.nn.functional.one_hot(targets, 3)).abs().mean()


def rows_seen(outputs, targets):
    return len(outputs) + len(targets)


def test_own_loss_and_metrics():
    result = simulate({"train.loss": f"{__name__}:absolute_error", "evaluation.metrics": [f"{__name__}:rows_seen"]})
    x, y = map(torch.tensor, blobs().test)
    last = result.history.iloc[-1]
    assert last["test_loss"] == pytest.approx(
        absolute_error(x @ result.weights["weight"].T + result.weights["bias"], y)
    )
    assert last["test_rows_seen"] == 120
    assert result.weights_sha256 != simulate().weights_sha256


def test_initial_weights_from_a_file(tmp_path):
    trained, file = simulate(), tmp_path / "start.safetensors"
    safetensors.torch.save_file(trained.weights, file)
    assert simulate({"model.init": file, "train.optimizer.learning_rate": 0}).weights_sha256 == trained.weights_sha256
    with pytest.raises(InputError, match=r"model\.init: .* does not fit"):
        simulate({"model": {"type": "mlp", "init": file}})


def too_narrow(spec):
    return torch.nn.Linear(5, 3)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"stop.target": {"metric": "test_acuracy", "value": 1}}, "Did you mean 'test_accuracy'"),
        ({"model": "cnn"}, "cnn takes images"),
        ({"model": {"type": "python", "factory": f"{__name__}:too_narrow"}}, r"do not fit a batch of inputs \(2, 4\)"),
        ({"model": {"type": "python", "factory": "builtins:repr"}}, "must return a torch.nn.Module"),
        ({"data.partition": {"type": "iid", "clients": 96}}, "clients"),
    ],
)
def test_what_does_not_fit_the_data_is_refused_before_training(overrides, message):
    with pytest.raises(InputError, match=message):
        start(experiment(overrides))


def test_the_hash_covers_names_types_shapes_and_bytes_in_any_order():
    a, b = torch.zeros(2, 3), torch.ones(())
    variants = [{"a": a, "b": b}, {"a": a, "c": b}, {"a": a.int(), "b": b}, {"a": a.T, "b": b}, {"a": a, "b": b + 1}]
    assert len(set(map(weights_sha256, variants))) == len(variants)
    assert weights_sha256({"b": b, "a": a}) == weights_sha256(variants[0])


@pytest.mark.system
def test_the_2nn_reaches_97_percent_within_mcmahans_87_rounds(real_data):
    options = load_experiment(EXAMPLES / "mnist.yaml", {"data.source.path": real_data / "mnist", "evaluation.every": 3})
    last = fedloom.simulate(options).history.iloc[-1]
    assert last["test_accuracy"] >= 0.97
    assert last["round"] <= 87


def test_batchnorm_trains_on_a_last_batch_and_a_client_of_one_row():
    result = simulate(NORMALIZED | {"train.batch_size": 10, "stop.rounds": 1}, sizes=[21, 1])
    assert list(result.uploads["outcome"]) == ["applied", "applied"]
    assert result.weights["1.num_batches_tracked"] == 2


class Restless(torch.nn.Linear):
    """It draws noise even when scored, and counts its calls in a buffer that is not saved."""

    def __init__(self, spec):
        super().__init__(spec.input_shape[0], spec.outputs)
        self.register_buffer("calls", torch.zeros(()), persistent=False)

    def forward(self, x):
        self.calls += 1
        return super().forward(x / self.calls + torch.randn_like(x))


def test_nothing_carries_over_from_one_task_or_evaluation_to_the_next(tmp_path):
    options = experiment({"model": {"type": "python", "factory": f"{__name__}:Restless"}})
    whole, continued = fedloom.simulate(options), resumed(options, 2, tmp_path)
    assert continued.weights_sha256 == whole.weights_sha256
    assert continued.history["test_loss"].item() == whole.history["test_loss"].iloc[-1]


def one_logit(spec):
    return torch.nn.Linear(4, 1)


def binary_loss(outputs, targets):
    return torch.nn.functional.binary_cross_entropy_with_logits(outputs[:, 0], targets.clamp(max=1).float())


def test_a_single_logit_is_scored_for_two_classes_and_refused_for_more():
    options = {"model": {"type": "python", "factory": f"{__name__}:one_logit"}, "train.loss": f"{__name__}:binary_loss"}
    result, (x, y) = simulate(options, classes=2), blobs(classes=2).test
    logits = x @ result.weights["weight"].numpy()[0] + result.weights["bias"].item()
    assert result.history["test_accuracy"].iloc[-1] == pytest.approx(((logits > 0) == y).mean())
    assert result.history["test_auc"].iloc[-1] == pytest.approx((logits[y == 1, None] > logits[y == 0]).mean())
    with pytest.raises(InputError, match="needs 3 outputs"):
        simulate(options)


def accuracy(outputs, targets):
    return 0


def each_row(outputs, targets):
    return targets


@pytest.mark.parametrize(("metric", "message"), [("accuracy", "a name of its own"), ("each_row", "one number")])
def test_a_metric_that_cannot_be_a_column_is_named(metric, message):
    with pytest.raises(InputError, match=message):
        simulate({"evaluation.metrics": [f"{__name__}:{metric}"]})
