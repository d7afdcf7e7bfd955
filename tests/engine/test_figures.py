"""Every figure of the history is that of a model which somebody uses, scored in plain PyTorch."""

import copy
import math
import re

import numpy as np
import pytest
import torch
from sklearn import metrics
from torch import nn
from torch.nn import functional

import fedloom

CLIENTS = 4
SIZES = [14, 9, 20, 11]
SPLIT_COLUMN = re.compile(r"(personal_|peers_)?(test|validation)_(.+)")


class Net(nn.Module):
    def __init__(self, outputs=3, last=None):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh())
        self.head = nn.Linear(6, outputs)
        self.last = last or nn.Identity()

    def forward(self, x):
        return self.last(self.head(self.body(x)))


class Tokens(nn.Module):
    def __init__(self, last=None):
        super().__init__()
        self.body = nn.Embedding(5, 6)
        self.head = nn.Linear(6, 5)
        self.last = last or nn.Identity()

    def forward(self, x):
        return self.last(self.head(self.body(x)))


def rows(task, seed):
    """Inputs, targets and their clients, who each see the inputs shifted."""
    random = np.random.default_rng(seed)
    owners = np.repeat(np.arange(CLIENTS), SIZES)
    if task == "tokens":
        x = random.integers(5, size=(len(owners), 3))
        return x, np.where(random.random(x.shape) < 0.2, -100, (x + owners[:, None]) % 5), owners
    x = (random.normal(size=(len(owners), 4)) + owners[:, None] / 2).astype("f4")
    if task == "regression":
        return x, x[:, :2] * np.float32([1, -2]), owners
    return x, (x[:, 0] > 0.5).astype(int) + (x[:, 1] > 0.5) * (task == "three classes"), owners


def data_of(task):
    (x, y, owners), (test_x, test_y, _) = rows(task, 0), rows(task, 1)
    vocabulary = {"vocabulary": 5} if task == "tokens" else {}
    return fedloom.Data(train=(x, y), test=(test_x, test_y), clients=owners, test_clients=owners, **vocabulary)


def smoothed(outputs, targets):
    return functional.cross_entropy(outputs.flatten(0, -2), targets.flatten(), label_smoothing=0.1)


def weighted(outputs, targets):
    return functional.cross_entropy(outputs, targets, weight=torch.arange(1.0, outputs.shape[1] + 1))


def of_probabilities(outputs, targets):
    return functional.nll_loss(outputs.log().flatten(0, -2), targets.flatten())


def huber(outputs, targets):
    return functional.huber_loss(outputs, targets)


def largest_output(outputs, targets):
    return outputs.max()


def plain_figures(task, outputs, y, loss, gives_probabilities):
    """Every metric by its definition."""
    figures = {"largest_output": float(outputs.max())}
    if task == "regression":
        figures["loss"] = float((loss or functional.mse_loss)(outputs, y))
        return figures | {"rmse": math.sqrt(metrics.mean_squared_error(y, outputs))}
    flat, labels = outputs.flatten(0, -2), y.flatten()
    figures["loss"] = float(loss(outputs, y) if loss else functional.cross_entropy(flat, labels))
    p = (flat if gives_probabilities else flat.softmax(1)).double()[labels >= 0]
    labels = labels[labels >= 0]
    figures["accuracy"] = metrics.accuracy_score(labels, p.argmax(1))
    figures["perplexity"] = math.exp(-p[range(len(p)), labels].log().mean())
    figures["macro_f1"] = metrics.f1_score(labels, p.argmax(1), average="macro")
    if task != "tokens" and len(labels.unique()) == p.shape[1]:
        classes = [1] if p.shape[1] == 2 else range(p.shape[1])
        figures["auc"] = np.mean([metrics.roc_auc_score(labels == each, p[:, each]) for each in classes])
    return figures


class Interpolating(fedloom.Client):
    def train(self, task):
        task.state["own"] = task.fit(task.weights)
        return task.state["own"]

    def personal_weights(self, task):
        return (task.state.get("own", task.weights) + task.weights) / 2


# Each method, and whether anybody uses its global model.
METHODS = [
    ({}, True),
    ({"client": "FedPer"}, False),
    ({"client": "FedRep"}, False),
    ({"client": "FedBN"}, False),
    ({"client": "LGFedAvg"}, False),
    ({"client": "Ditto"}, True),
    ({"client": "APFL"}, True),
    ({"client": "PerFedAvg"}, True),
    ({"client": "MOON"}, True),
    ({"client": Interpolating}, True),
    ({"evaluation.finetune": {"steps": 2}}, True),
    ({"strategy": {"type": "pFedMe", "fraction_of_clients_per_round": 1}}, True),
    ({"strategy": {"type": "FedProto", "fraction_of_clients_per_round": 1}}, False),
    ({"strategy": {"type": "FedBuff", "concurrency": 3, "buffer_size": 2}, "client": "FedPer"}, False),
    ({"strategy": {"type": "Decentralized", "topology": "ring"}}, True),
    ({"strategy": "Local"}, False),
]


def random_mix(case):
    random = np.random.default_rng(case)
    method, uses_global = METHODS[case % len(METHODS)]
    needs_classes = method.get("client") == "FedBN" or "FedProto" in str(method) or "MOON" in str(method)
    task = random.choice(["three classes", "two classes", *(() if needs_classes else ("regression", "tokens"))])
    losses = {"regression": [None, huber], "tokens": [None, smoothed, of_probabilities]}
    choices = losses.get(task, [None, smoothed, weighted, of_probabilities])
    loss = choices[random.integers(len(choices))]
    last = nn.Softmax(-1) if loss is of_probabilities else None
    torch.manual_seed(case)
    model = Tokens(last) if task == "tokens" else Net(3 if task == "three classes" else 2, last)
    offered = [largest_output, *(("auc", "macro_f1") if "classes" in task else ())]
    asked = [each for each in offered if random.random() < 0.7]
    return method, uses_global, task, loss, model, asked


def simulate(task, model, changes):
    options = {
        "data": {"source": data_of(task)},
        "model": model,
        "strategy": {"fraction_of_clients_per_round": 1},
        "train": {},
        "evaluation": {},
        "stop": {"rounds": 2},
    }
    for name, value in changes.items():
        section, _, field = name.partition(".")
        options[section] = options[section] | {field: value} if field else value
    return fedloom.simulate(options)


@torch.no_grad()
def outputs_of(model, weights, x):
    model = copy.deepcopy(model).eval()
    model.load_state_dict(weights)
    return model(torch.tensor(x))


@pytest.mark.parametrize("case", range(3 * len(METHODS)))
def test_every_figure_is_that_of_the_returned_model_in_plain_pytorch(case):
    method, uses_global, task, loss, model, asked = random_mix(case)
    result = simulate(task, model, {"train.loss": loss, "evaluation.metrics": asked} | method)
    last = result.history.iloc[-1].dropna()
    x, y, owners = rows(task, 1)
    y = torch.tensor(y)

    def figures(outputs, own=slice(None)):
        return plain_figures(task, outputs[own], y[own], loss, loss is of_probabilities)

    expected = {"": figures(outputs_of(model, result.weights, x))} if uses_global else {}
    has_peers = any(name in str(method) for name in ("Local", "Decentralized"))
    if method and method.get("client") != "MOON":
        each = [outputs_of(model, result.personal_weights(client), x) for client in range(CLIENTS)]
        expected["personal_"] = figures(torch.cat([each[client][owners == client] for client in range(CLIENTS)]))
        usual = {"regression": "rmse", "tokens": "perplexity"}.get(task, "accuracy")
        by_client = [figures(each[client], owners == client)[usual] for client in range(CLIENTS)]
        assert list(result.clients[f"personal_{usual}"]) == pytest.approx(by_client, rel=1e-4)
        assert last[f"personal_{usual}_mean"] == pytest.approx(np.mean(by_client), rel=1e-4)
        assert last[f"personal_{usual}_worst_decile"] == pytest.approx(
            min(by_client) if usual == "accuracy" else max(by_client), rel=1e-4
        )
        if has_peers:
            peers = list(map(figures, each))
            means = {name: np.mean([peer[name] for peer in peers]) for name in peers[0]}
            expected["peers_" if uses_global else ""] = means

    found = {(match[1] or "", match[3]): last[match[0]] for match in map(SPLIT_COLUMN.fullmatch, last.index) if match}
    names = {name for _, name in found}
    assert names >= {"loss", *(getattr(each, "__name__", each) for each in asked)}
    assert found == pytest.approx({(whose, name): expected[whose][name] for whose in expected for name in names}, 1e-4)
    assert not last.filter(like="averaged").size


def test_a_model_with_local_tensors_has_no_figure_by_client_either():
    result = simulate("three classes", Net(), {"client": "FedPer"})
    assert "accuracy" not in result.clients
    assert not result.history.filter(like="client_accuracy").size


def test_a_newcomer_is_scored_only_once_its_local_tensors_are_trained():
    given = {"client": "FedPer", "data.unseen_clients": 0.25}
    assert "unseen_test_accuracy" not in simulate("three classes", Net(), given).history
    tuned = {"evaluation.finetune": {"steps": 1}, "evaluation.metrics": ["macro_f1"]}
    assert simulate("three classes", Net(), given | tuned).history["unseen_test_macro_f1"].notna().all()


def test_a_backdoor_is_measured_on_the_personal_models():
    model = Net()
    attack = {"type": "backdoor", "clients": [0, 2], "trigger_size": 1, "trigger_value": 5}
    result = simulate("three classes", model, {"client": "FedPer", "attack": attack})
    x, y, owners = rows("three classes", 1)
    x[:, -1] = 5
    said = [outputs_of(model, result.personal_weights(k), x[(owners == k) & (y != 0)]) for k in range(CLIENTS)]
    assert "backdoor_accuracy" not in result.history
    share = (torch.cat(said).argmax(1) == 0).double().mean()
    assert result.history["personal_backdoor_accuracy"].iloc[-1] == pytest.approx(share)


def test_an_estimate_from_a_common_test_set_is_named_as_one():
    model, own = Net(), data_of("three classes")
    result = simulate("three classes", model, {"data.source": fedloom.Data(own.train, own.test, clients=own.clients)})
    assert not {"client_accuracy_mean", "client_accuracy_worst_decile"} & set(result.history)
    assert "accuracy" not in result.clients
    x, y = own.test
    is_right = outputs_of(model, result.weights, x).argmax(1).numpy() == y
    by_class = np.array([is_right[y == each].mean() for each in range(3)])
    estimates = [by_class[own.train[1][own.clients == client]].mean() for client in range(CLIENTS)]
    assert list(result.clients["estimated_accuracy"]) == pytest.approx(estimates)
    assert result.history["estimated_client_accuracy_mean"].iloc[-1] == pytest.approx(np.mean(estimates))


@pytest.mark.parametrize(
    "changes",
    [
        {"client": {"type": "Ditto", "regularization": 1e6}, "stop.rounds": 8},
        {"evaluation.finetune": {"steps": 40, "learning_rate": 1e30}},
    ],
    ids=["Ditto", "fine-tuning"],
)
def test_a_run_whose_personal_models_are_not_finite_has_diverged(changes):
    result = simulate("regression", Net(2), changes)
    assert result.status == "diverged"
    assert result.history["personal_test_rmse"].isna().iloc[-1]
    assert result.history["test_rmse"].notna().all()


def test_fine_tuning_has_a_rate_of_its_own_which_no_schedule_reaches():
    model = Net()
    given = {"train.schedule": {"type": "cosine", "rounds": 1}, "train.batch_size": "full"}
    x, y, owners = rows("three classes", 0)
    for rate, finetune in (0.1, {}), (0.5, {"learning_rate": 0.5}):
        result = simulate("three classes", model, given | {"evaluation.finetune": {"steps": 1, **finetune}})
        tuned = copy.deepcopy(model)
        tuned.load_state_dict(result.weights)
        functional.cross_entropy(tuned(torch.tensor(x[owners == 0])), torch.tensor(y[owners == 0])).backward()
        torch.optim.SGD(tuned.parameters(), rate).step()
        torch.testing.assert_close(result.personal_weights(0), tuned.state_dict())


def dice_loss(outputs, targets):
    p = outputs.sigmoid()
    return 1 - 2 * (p * targets).sum() / (p.sum() + targets.sum())


def dice(outputs, targets):
    return 2 * ((outputs > 0) * targets).sum() / ((outputs > 0).sum() + targets.sum())


def masks():
    x, _, owners = rows("regression", 0)
    y = (x[:, :3] > 0.7).astype("f4")
    return fedloom.Data((x, y), (x, y), clients=owners, test_clients=owners, task="multi_label")


def test_logits_under_a_dice_loss_say_yes_above_zero_and_the_users_metric_leads():
    model = Net()
    given = {"data.source": masks(), "train.loss": dice_loss, "evaluation.metrics": [dice], "client": "Ditto"}
    result = simulate("regression", model, given)
    x, y = masks().test
    last = result.history.iloc[-1]
    assert last["test_accuracy"] == pytest.approx(((outputs_of(model, result.weights, x) > 0).numpy() == y).mean())
    assert last["personal_dice_worst_decile"] == result.clients["personal_dice"].min()


def test_a_target_is_met_by_the_models_that_are_used():
    result = simulate("three classes", Net(), {"client": "FedPer", "stop": {"rounds": 9, "target": {"value": 0.01}}})
    assert len(result.history) == 1


def test_a_target_on_the_main_metric_follows_its_direction():
    given = {"evaluation": {"metrics": [largest_output], "main": "largest_output", "direction": "below"}}
    stop = {"rounds": 3, "target": {"metric": "test_largest_output", "value": 1000}}
    assert len(simulate("three classes", Net(), given | {"stop": stop}).history) == 1


def two_groups(has_own_test_rows):
    """Clients 0 and 1 have class 0 alone, and the others class 1. The inputs say nothing."""
    clients = np.arange(80) % CLIENTS
    x = np.ones((80, 1), "f4")
    y = clients // 2
    test_clients = clients if has_own_test_rows else None
    return fedloom.Data(train=(x, y), test=(x, y), clients=clients, test_clients=test_clients)


def test_peers_are_scored_on_a_common_test_set_as_other_personal_models_are():
    options = {"data": {"source": two_groups(False)}, "strategy": "Local", "stop": {"rounds": 3}}
    last = fedloom.simulate(options | {"train": {"optimizer": {"learning_rate": 1}}}).history.iloc[-1]
    assert last["personal_test_accuracy"] == 1
    assert last["test_accuracy"] == 0.5


class ModelByGroup(fedloom.Strategy):
    def assign(self, server, client):
        bias = torch.eye(2)[client // 2]
        return {name: 10 * bias.view(each.shape) for name, each in server.named(server.weights).items()}


def test_a_client_fine_tunes_the_model_that_it_is_sent():
    evaluation = {"finetune": {"steps": 1, "learning_rate": 1e-6}}
    options = {"data": {"source": two_groups(True)}, "strategy": ModelByGroup, "evaluation": evaluation}
    history = fedloom.simulate(options | {"stop": {"rounds": 1}}).history
    assert history["personal_test_accuracy"].item() == 1
