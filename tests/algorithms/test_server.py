"""What the server offers a user's strategy."""

from types import MappingProxyType

import numpy as np
import pytest
import torch
from torch import nn

import fedloom
from fedloom import InputError
from tests import tiny

SIZES = np.array(tiny.SIZES)
MODEL = {"model": {"type": "python", "factory": "tests.tiny:normalized"}}


def with_server_rows():
    data = tiny.blobs()
    server = (data.test[0][:20] + 0.01, data.test[1][:20])
    return fedloom.Data(data.train, data.test, clients=data.clients, server=server)


def options(overrides=None, **members):
    kind = type("Mine", (fedloom.Strategy,), members)
    usual = {
        "data.source.factory": f"{__name__}:with_server_rows",
        "strategy": {"type": "python", "factory": tiny.reference(kind)},
    }
    return tiny.experiment(usual | (overrides or {}))


def simulate(overrides=None, **members):
    return fedloom.simulate(options(overrides, **members))


FORMS = {
    "flat": lambda server, vector: vector,
    "tensor": lambda server, vector: torch.tensor(vector),
    "named": lambda server, vector: server.named(vector),
    "dict": lambda server, vector: dict(server.named(vector)),
    "module": lambda server, vector: server.model(vector),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("local", [[], ["3.bias", "1"]], ids=["all shared", "some local"])
def test_weights_are_taken_in_any_form(form, local):
    convert = FORMS[form]
    overrides = MODEL | {"model.local": local}
    result = simulate(
        overrides,
        assign=lambda _, server, client: convert(server, server.weights),
        on_round_end=lambda _, server: server.step(convert(server, server.aggregate())),
    )
    assert result.weights_sha256 == simulate(overrides).weights_sha256


class Echo(fedloom.Client):
    def train(self, task):
        return task.fit(task.received["start"])


def test_a_module_is_sent_as_a_vector_that_the_client_can_train_from():
    def assign(_, server, client):
        server.send(client, start=server.model(server.weights))
        return server.weights

    result = simulate(assign=assign, make_client=lambda _: Echo())
    assert result.weights_sha256 == simulate().weights_sha256
    assert result.history["bytes_down"].iloc[-1] == 2 * result.history["bytes_up"].iloc[-1]


class Counting(fedloom.Client):
    def train(self, task):
        task.state["visits"] = task.state.get("visits", 0) + 1
        task.report(visits=task.state["visits"])
        return task.fit(task.weights)


def test_a_round_without_a_step_counts_and_its_clients_keep_their_state():
    history = simulate({"client": Counting}, on_round_end=lambda _, server: None).history
    assert history["client_visits"].tolist() == [1, 2, 3]
    assert history.iloc[-1][["uploads_applied", "rounds_skipped", "wasted_epochs"]].tolist() == [18, 0, 0]


def test_a_round_may_be_skipped_on_purpose():
    def on_round_end(_, server):
        if server.round == 2:
            server.skip()

    history = simulate({"client": Counting}, on_round_end=on_round_end).history
    np.testing.assert_array_equal(history["client_visits"], [1, np.nan, 2])
    assert history.iloc[-1][["uploads_discarded", "rounds_skipped"]].tolist() == [6, 1]


def test_an_upload_may_be_left_out_on_purpose():
    def on_upload(_, server, upload):
        if upload.client == 1:
            server.discard(upload)

    uploads = simulate(on_upload=on_upload, on_round_end=lambda _, server: None).uploads
    assert ((uploads["outcome"] == "discarded") == (uploads["client"] == 1)).all()


def test_a_weight_for_each_element_gives_each_its_own_mean():
    uploads = []

    def weight_of(upload):
        return 2.0 if upload.client == 0 else np.where(np.arange(15) < 2 * upload.client, upload.client, 0)

    def on_upload(_, server, upload):
        uploads.append(upload)
        server.add(upload, weight=weight_of(upload))

    result = simulate({"model.init": "zeros", "stop.rounds": 1}, on_upload=on_upload)
    weights = [np.broadcast_to(weight_of(each), 15) for each in uploads]
    wanted = np.average([each.delta for each in uploads], 0, weights)
    np.testing.assert_allclose(tiny.flat(result.weights), wanted, atol=1e-6)


def test_an_element_that_nobody_holds_stays():
    mask = {"weight": torch.zeros(3, 4), "bias": torch.ones(3)}
    result = simulate({"model.init": "zeros"}, on_upload=lambda _, server, upload: server.add(upload, weight=mask))
    assert not result.weights["weight"].any()
    assert result.weights["bias"].all()


def test_a_question_is_on_the_clock_and_counted():
    answers = {}

    def question(task):
        return {"loss": np.float32(task.mean_loss(task.weights)), "sum": task.received["offset"] + task.examples}

    def on_round_start(_, server):
        answers.update(server.ask(question, offset=np.float32([1, 2])))

    overrides = {"model.init": "zeros", "stop.rounds": 1, "devices.bandwidth": {"down_mbps": 0.008, "up_mbps": 0.008}}
    asking, silent = simulate(overrides, on_round_start=on_round_start), simulate(overrides)
    assert [answers[client]["sum"].tolist() for client in range(6)] == [[n + 1, n + 2] for n in SIZES]
    assert [float(each["loss"]) for each in answers.values()] == pytest.approx([np.log(3)] * 6)
    cost = asking.history.iloc[-1] - silent.history.iloc[-1]
    down, up = 15 * 4 + 8, 12  # A byte takes a millisecond.
    assert cost[["bytes_down", "bytes_up", "client_epochs"]].tolist() == pytest.approx([6 * down, 6 * up, 2])
    assert cost["sim_time_s"] == pytest.approx((down + up + SIZES.max() / 3) / 1000)
    assert asking.weights_sha256 == silent.weights_sha256


def test_time_never_runs_back_for_uploads_that_wait_for_a_question(tmp_path):
    def on_round_end(_, server):
        server.ask(lambda task: task.mean_loss(task.weights), clients=[1])
        server.step(server.aggregate())

    experiment = options(
        {"strategy.fraction_of_clients_per_round": 0.1, "stop.rounds": 8},
        schedule=fedloom.Always(4, 2),
        on_round_end=on_round_end,
    )
    result = fedloom.simulate(experiment)
    assert result.uploads["time_s"].is_monotonic_increasing
    assert tiny.resumed(experiment, 3, tmp_path).history.iloc[-1].equals(result.history.iloc[-1])


class Keeping(fedloom.Strategy):
    """It keeps a module of its own with its optimizer and scheduler, a tensor that is trained, a model, and weights."""

    def on_start(self, server):
        self.nets = {"scale": nn.Sequential(nn.Linear(1, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))}
        self.shift = torch.zeros((), requires_grad=True)
        self.optimizer = torch.optim.Adam([*self.nets["scale"].parameters(), self.shift], 0.1)
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [1, 3])
        self.earlier = []

    def on_round_end(self, server):
        scale = self.nets["scale"](torch.randn(5, 1)).mean() + self.shift
        self.optimizer.zero_grad()
        (scale - 1).square().backward()
        self.optimizer.step()
        self.scheduler.step()
        change = server.named(server.aggregate()) * scale.item()
        for model, weights in self.earlier:
            assert not model.training
            change = change + 0.01 * (server.named(model) - weights)
        self.earlier.append((server.model(server.fit(server.weights)).eval(), server.named(server.weights)))
        server.step(change)


def test_modules_optimizers_and_weights_survive_a_resume(tmp_path):
    experiment = options(MODEL | {"strategy.factory": f"{__name__}:Keeping", "stop.rounds": 5})
    assert tiny.resumed(experiment, 2, tmp_path).weights_sha256 == fedloom.simulate(experiment).weights_sha256


def test_a_module_that_a_resume_could_not_make_again_is_refused(tmp_path):
    def on_round_end(self, server):
        self.critic = nn.Linear(1, 1)

    with pytest.raises(InputError, match="'critic' cannot be checkpointed: its Linear must be made in __init__"):
        tiny.resumed(options(on_round_end=on_round_end), 1, tmp_path)


def test_the_server_fits_on_a_worker_where_the_driver_lacks_the_device(two_workers, monkeypatch):
    def on_round_end(_, server):
        teacher = server.model(server.weights).eval()
        scale = torch.tensor(0.5)

        def loss(model, inputs, targets):
            return server.loss(model(inputs), targets) + scale * (model(inputs) - teacher(inputs)).square().mean()

        start = server.weights + server.aggregate()
        server.step(server.fit(start, loss=loss, toward=start, steps=4) - server.named(server.weights))

    experiment = options({"model": {"type": "mlp", "hidden": [4]}}, on_round_end=on_round_end)
    here = fedloom.simulate(experiment)
    monkeypatch.setattr("fedloom.model_stores.architecture.is_available", lambda device: False)
    monkeypatch.setattr("fedloom.model_stores.server_bench._ServersWorker.fit", None)
    run = tiny.start(experiment, two_workers)
    monkeypatch.undo()
    assert run.context.setup.stands_in
    monkeypatch.setattr(run.server, "_fit_in_a_loop", None)
    run.run_rounds()
    torch.testing.assert_close(run.model_store.state_dict(), here.weights)


def test_the_servers_own_train_section_comes_from_the_class_or_the_options():
    seen = []

    def on_round_end(_, server):
        seen.append([server.learning_rate, *(len(targets) for _, targets in server.batches())])

    given = {"on_round_end": on_round_end, "server_train": {"batch_size": 8, "optimizer": {"learning_rate": 0.5}}}
    simulate({"stop.rounds": 1}, on_round_end=on_round_end)
    simulate({"stop.rounds": 1}, **given)
    simulate({"stop.rounds": 1, "strategy.train": {"steps": 1, "batch_size": "full"}}, **given)
    assert seen == [[0.1, 10, 10], [0.5, 8, 8, 4], [0.5, 20]]


@pytest.mark.parametrize(
    ("overrides", "members", "message"),
    [
        (
            {"update.compression": "top_k"},
            {"does_not_go_with": MappingProxyType({"update.compression": "it needs whole updates"})},
            "`update.compression: top_k` does not go with Mine: it needs whole updates",
        ),
        ({"client": "FedSAM"}, {"make_client": lambda _: Counting()}, "a client side of its own"),
        ({"privacy": {"type": "central", "noise_multiplier": 1}}, {}, "does not go with `privacy: central`"),
        ({"server.shards": 2}, {}, "does not go with `server.shards"),
        (
            {"aggregation": "median"},
            {"on_upload": lambda _, server, upload: server.add(upload, weight=np.ones(15))},
            "needs the plain mean",
        ),
        ({}, {"on_upload": lambda _, server, upload: server.add(upload, weight=np.ones(3))}, "each of the 15"),
        ({}, {"on_round_end": lambda _, server: server.model(np.ones(3))}, "15 shared weights"),
        ({}, {"on_round_end": lambda _, server: server.ask(len, [6])}, "no client 6"),
        ({"aggregation": "secure"}, {"on_round_start": lambda _, server: server.ask(len)}, "neither noise nor masks"),
    ],
)
def test_what_cannot_work_is_named(overrides, members, message):
    with pytest.raises(InputError, match=message):
        simulate(overrides, **members)
