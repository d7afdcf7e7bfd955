"""What a strategy does on the server reaches the model and the figures whole, and once."""

import numpy as np
import pytest
import torch

import fedloom
from fedloom import InputError
from tests import tiny
from tests.algorithms.test_server import MODEL, options, simulate

CLIENTS = len(tiny.SIZES)


def test_feddf_keeps_the_statistics_that_its_student_learnt():
    train = {"steps": 200, "batch_size": "full", "optimizer": {"learning_rate": 1e-9}}
    experiment = options(MODEL | {"stop.rounds": 1, "strategy": {"type": "FedDF", "train": train}})
    run = tiny.start(experiment)
    tiny.run_rounds(run, 1)
    weights = run.model_store.state_dict()
    hidden = torch.tensor(run.shards.server.x) @ weights["0.weight"].T + weights["0.bias"]
    torch.testing.assert_close(weights["1.running_mean"], hidden.mean(0), atol=1e-4, rtol=0)


def test_feddf_starts_its_student_from_the_uploads_statistics():
    train = {"steps": 1, "batch_size": "full", "optimizer": {"learning_rate": 1e-9}}
    experiment = options(MODEL | {"stop.rounds": 1, "strategy": {"type": "FedDF", "train": train}})
    averaged = simulate(MODEL | {"stop.rounds": 1}).weights
    hidden = torch.tensor(tiny.start(experiment).shards.server.x) @ averaged["0.weight"].T + averaged["0.bias"]
    expected = 0.9 * averaged["1.running_mean"] + 0.1 * hidden.mean(0)
    torch.testing.assert_close(fedloom.simulate(experiment).weights["1.running_mean"], expected)


REPLACEMENTS = {
    "flat": lambda server: server.weights + server.aggregate(),
    "sum": lambda server: server.named(server.sums["upload"]) * 0 + server.named(server.weights + server.aggregate()),
    "named": lambda server: server.named(server.weights + server.aggregate()),
}


def keep_upload(_, server, upload):
    server.add(upload)
    server.sums["upload"] = upload


@pytest.mark.parametrize("form", REPLACEMENTS)
def test_replacing_only_the_weights_leaves_the_buffers_to_be_averaged(form):
    replacing = simulate(
        MODEL,
        on_round_start=lambda _, server: server.replace(server.weights, server.buffers),
        on_upload=keep_upload,
        on_round_end=lambda _, server: server.replace(REPLACEMENTS[form](server)),
    )
    torch.testing.assert_close(replacing.weights, simulate(MODEL).weights)


def test_replacing_by_an_upload_takes_its_buffers():
    seen = []

    def on_round_start(_, server):
        seen.append(server.buffers)

    def on_round_end(_, server):
        server.replace(server.sums["upload"])
        seen.append(server.sums["upload"].buffers)

    simulate(MODEL, on_round_start=on_round_start, on_upload=keep_upload, on_round_end=on_round_end)
    assert np.array_equal(seen[1], seen[2])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [({"aggregation": "median"}, "aggregation is median"), ({"server.optimizer": "adam"}, "server.optimizer is set")],
)
def test_replacing_may_not_go_around_an_option(overrides, message):
    with pytest.raises(InputError, match=message):
        simulate(overrides, on_upload=keep_upload, on_round_end=lambda _, server: server.replace(server.sums["upload"]))


def test_a_step_by_some_tensors_leaves_the_others_alone():
    def on_round_end(_, server):
        server.step({"3.bias": server.named(server.aggregate())["3.bias"]})

    stepped = simulate(MODEL | {"stop.rounds": 1}, on_round_end=on_round_end).weights
    assert torch.equal(stepped["0.weight"], tiny.start(options(MODEL)).model_store.state_dict()["0.weight"])
    assert torch.equal(stepped["3.bias"], simulate(MODEL | {"stop.rounds": 1}).weights["3.bias"])


def test_a_gradient_flows_through_a_dict_of_weights():
    gradients = []

    def on_start(_, server):
        inputs, targets = next(server.rows())
        start = server.named(server.weights)
        for scaled in (lambda a: {name: a * each for name, each in start.items()}, lambda a: start * a):
            a = torch.ones((), requires_grad=True)
            server.loss(server.forward(scaled(a), inputs), targets).backward()
            gradients.append(a.grad)

    tiny.start(options({"model": {"type": "mlp", "hidden": [3]}}, on_start=on_start))
    torch.testing.assert_close(*gradients)
    assert gradients[0] != 0


def assert_resumes(experiment, tmp_path):
    whole = fedloom.simulate(experiment)
    resumed = tiny.resumed(experiment, 1, tmp_path)
    assert resumed.weights_sha256 == whole.weights_sha256
    assert resumed.history.iloc[-1].equals(whole.history.iloc[-1])


def count_rows(task):
    return task.examples


def test_what_on_start_does_to_the_run_is_done_once(tmp_path):
    def on_start(_, server):
        server.step(server.fit(server.weights, epochs=5) - server.named(server.weights))
        server.ask(lambda task: task.mean_loss(task.weights))

    assert_resumes(options({"server.optimizer": "momentum"}, on_start=on_start), tmp_path)


@pytest.mark.parametrize("as_weights", [False, True])
def test_an_optimizer_goes_on_with_the_tensor_that_it_steps(as_weights, tmp_path):
    def tensor(self):
        return self.own.vector if as_weights else self.own

    def on_start(self, server):
        self.own = server.named(server.weights) if as_weights else torch.tensor(server.weights)
        self.optimizer = torch.optim.Adam([tensor(self)], 0.1)

    def on_round_end(self, server):
        tensor(self).grad = -torch.tensor(server.aggregate())
        self.optimizer.step()
        server.replace(self.own)

    assert_resumes(options(on_start=on_start, on_round_end=on_round_end), tmp_path)


def test_an_optimizer_whose_tensors_no_checkpoint_would_hold_is_refused():
    def on_start(self, server):
        self.optimizer = torch.optim.Adam([torch.zeros(2)])

    with pytest.raises(InputError, match="what it steps must be kept in an attribute"):
        simulate(on_start=on_start)


@pytest.mark.parametrize(
    ("own", "changes", "rate", "batches"),
    [
        (None, {"strategy.train.batch_size": 15}, 0.3, [15, 5]),
        ({"optimizer": {"type": "adam"}, "steps": 3}, {"strategy.train.optimizer.learning_rate": 0.02}, 0.02, [10] * 3),
        ({"optimizer": {"learning_rate": 0.5}, "steps": 3}, {"strategy.train.epochs": 1}, 0.5, [10, 10]),
        (None, {"strategy.train.optimizer": "adam"}, 0.001, [10, 10]),
    ],
)
def test_strategy_train_changes_only_what_it_names(own, changes, rate, batches):
    seen = []

    def on_start(_, server):
        kind = type(server.optimizer(server.model(server.weights))).__name__
        seen.append((kind, server.learning_rate, [len(targets) for _, targets in server.batches()]))

    given = options({"train.optimizer.learning_rate": 0.3} | changes, on_start=on_start, server_train=own)
    tiny.start(given)
    tiny.start(type(given).model_validate(given.model_dump(mode="json")))
    assert seen == [("Adam" if rate < 0.1 else "SGD", rate, batches)] * 2


def answering(overrides):
    answers = []
    simulate(overrides, on_round_start=lambda _, server: answers.append(server.ask(count_rows)))
    return answers


def test_only_available_clients_answer(tmp_path):
    trace = tmp_path / "trace.csv"
    trace.write_text("device,start_s,end_s\na,0,\nb,900,\n")
    first, *_ = answering({"devices.delays": {"type": "trace", "path": str(trace)}})
    assert list(first) == list(range(0, CLIENTS, 2))


def test_a_client_that_drops_out_does_not_answer():
    counts = [len(each) for each in answering({"devices.dropout_rate": 0.5})]
    assert 0 < sum(counts) < CLIENTS * len(counts)


def test_questions_may_not_go_around_an_attack():
    with pytest.raises(InputError, match="the attack cannot forge"):
        answering({"attack": {"type": "sign_flip", "clients": [0]}})


def test_a_question_for_a_metric_costs_nothing():
    asking = simulate(metrics=lambda _, server: {"rows": float(sum(server.ask(count_rows).values()))}).history
    assert asking.pop("rows").iloc[-1] == sum(tiny.SIZES)
    assert asking.equals(simulate().history)


def add_discarded(_, server, upload):
    server.discard(upload)
    server.add(upload)


def set_schedule(self, server):
    self.schedule = fedloom.InRounds(0.5)


CENTRAL = {"privacy": {"type": "central", "noise_multiplier": 1}}
REGULAR = ("regular rounds", "steps by the mean")


@pytest.mark.parametrize(
    ("overrides", "members", "message"),
    [
        ({}, {"on_upload": add_discarded}, "server.discard has left out"),
        ({}, {"on_round_start": lambda _, server: server.skip()}, "belongs in on_round_end"),
        ({}, {"on_start": lambda self, _: setattr(self, "server_train", {"steps": 2})}, "too late"),
        (MODEL | {"client": "FedPer", "strategy": {"type": "FLTrust"}}, {}, "the server's are untrained"),
        (CENTRAL, {"on_round_start": set_schedule, "traits": REGULAR}, "a hook replaced that"),
    ],
)
def test_what_would_give_a_wrong_figure_is_refused(overrides, members, message):
    with pytest.raises(InputError, match=message):
        simulate(overrides, **members)
