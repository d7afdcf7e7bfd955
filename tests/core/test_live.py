"""Classes, functions and instances in the options themselves."""

import functools
import gc
import os
import pickle
import subprocess
import sys
import threading
import weakref

import pytest
import torch

import fedloom
from fedloom.core import live, user_code
from fedloom.flows.allowlist import check_allowed
from fedloom.options.loading import load_experiment
from fedloom.sweeps.options import Sweep
from fedloom.sweeps.plan import plan_of
from tests import tiny

CELL = """
import dataclasses, functools, torch
WIDTH, NAMES, MASK = 8, {"a", "b", "c"}, torch.ones(2)

@functools.cache
def width():
    return WIDTH

@dataclasses.dataclass
class Sizes:
    depth: int = 1

class Base(torch.nn.Module):
    @staticmethod
    def scale(x):
        return 2 * x

class Net(Base):
    def __init__(self, spec=None, dropout=0.0):
        super().__init__()
        self.layer, self.sizes = torch.nn.Linear(4, WIDTH), Sizes()

    @torch.no_grad()
    def peek(self, name):
        return [width() for _ in MASK if name in NAMES or name in {"x", "y", "z"}]
"""


def notebook(text=CELL):
    exec(text, names := {"__name__": "__main__"})
    return names


def pull(outputs, targets):
    return torch.nn.functional.cross_entropy(outputs, targets, label_smoothing=0.1)


def largest(outputs, targets):
    return float(outputs.max())


def noisy(scale=0.1):
    return lambda x: x + scale * torch.randn_like(x)


class Halving(fedloom.Client):
    def __init__(self, share=0.5):
        self.share = share

    def train(self, task):
        return task.weights + self.share * (task.fit(task.weights) - task.weights)


class Counting(fedloom.Strategy):
    def __init__(self):
        self.rounds = []

    def on_round_end(self, server):
        self.rounds.append(len(self.rounds))
        server.step(server.aggregate() / len(self.rounds))


def named(name):
    return {"type": "python", "factory": f"tests.core.test_live:{name}"}


def test_objects_give_the_run_that_their_names_give():
    by_name = {
        "model": {"type": "python", "factory": "tests.tiny:normalized"},
        "client": named("Halving") | {"args": {"share": 0.25}},
        "strategy": named("Counting"),
        "train": {"loss": "tests.core.test_live:pull", "augment": [named("noisy")] * 2},
        "evaluation": {"metrics": ["auc", "tests.core.test_live:largest"]},
    }
    strategy = Counting()
    options = {
        "data": {"source": tiny.blobs()},
        "model": lambda spec: tiny.normalized(spec),
        "client": Halving(0.25),
        "strategy": {"type": "python", "factory": strategy, "fraction_of_clients_per_round": 1.0},
        "train": {"loss": torch.nn.CrossEntropyLoss(label_smoothing=0.1), "augment": [noisy, noisy()]},
        "evaluation": {"metrics": ["auc", largest]},
        "stop": {"rounds": 3},
    }
    expected = fedloom.simulate(tiny.experiment(by_name))
    for given in options, fedloom.Experiment(**options):
        result = fedloom.simulate(given)
        assert result.weights_sha256 == expected.weights_sha256
        assert result.history["test_largest"].equals(expected.history["test_largest"])
    assert strategy.rounds == []


def test_a_module_starts_from_its_own_weights_and_keeps_them():
    module = torch.nn.Linear(4, 3)
    before = module.weight.detach().clone()
    still = fedloom.simulate(tiny.experiment({"model": module, "train.optimizer.learning_rate": 0}))
    moved = fedloom.simulate(tiny.experiment({"model": module, "model.frozen": ["bias"]}))
    assert torch.equal(still.weights["weight"], before)
    assert not torch.equal(moved.weights["weight"], before)
    assert torch.equal(module.weight, before)
    assert module.bias.requires_grad


@pytest.mark.parametrize(
    ("old", "new"),
    [("= 8", "= 9"), ("2 * x", "3 * x"), ("=0.0", "=0.5"), ("= 1\n", "= 2\n"), ("ones", "zeros"), ('"z"', '"w"')],
)
def test_any_edit_gives_another_reference(old, new):
    assert live.with_references(notebook()["Net"]) != live.with_references(notebook(CELL.replace(old, new))["Net"])


@pytest.mark.system
def test_the_same_code_has_the_same_reference_after_use_and_in_another_process():
    net = notebook()["Net"]
    torch.manual_seed(0)
    expected = live.with_references([net, net()])
    assert live.with_references(net) == expected[0]
    script = f"# moved down\n{CELL}\nfrom fedloom.core import live\ntorch.manual_seed(0)\n"
    script += "print(*live.with_references([Net, Net()]))"
    env = os.environ | {"PYTHONHASHSEED": "7"}
    printed = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True, check=True)
    assert printed.stdout.split() == expected


def test_a_run_leaves_a_class_tied_to_its_globals():
    names = notebook("import torch\nW = 3\nclass Net(torch.nn.Linear):\n  def __init__(s, _): super().__init__(4, W)")
    fedloom.simulate(tiny.experiment({"model": names["Net"]}))
    names["W"] = 5
    assert names["Net"](None).out_features == 5


def test_a_class_from_the_users_module_travels_as_code(tmp_path, monkeypatch):
    (tmp_path / "my_numbers.py").write_text("def answer():\n    return 42")
    monkeypatch.syspath_prepend(tmp_path)
    function = notebook("from my_numbers import answer\ndef ask(): return answer()")["ask"]
    packed = user_code.pack(function, [live.with_references(function)])
    monkeypatch.undo()
    del sys.modules["my_numbers"]
    assert pickle.loads(packed)() == 42


def test_a_grid_names_its_objects():
    grid = {"client": [Halving(0.1), functools.partial(Halving, share=0.2), Halving]}
    settings = plan_of(Sweep(base={"model": tiny.normalized}, grid=grid | {"model.local": [["0"]]})).settings
    assert [each.name for each in settings] == [f"client=Halving{s}" for s in ("(share=0.1)", "(share=0.2)", "")]
    assert [each.experiment.client.build().share for each in settings] == [0.1, 0.2, 0.5]


def test_data_is_freed_with_its_options():
    data = tiny.blobs(features=5)
    fedloom.simulate({"data": {"source": data}, "stop": {"rounds": 1}})
    watched = weakref.ref(data)
    del data
    gc.collect()
    assert watched() is None


def locked():
    client = Halving()
    client.lock = threading.Lock()
    return client


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"client": Halving(), "client.args.share": 1}, r"Halving\(share=0.5\) is already made"),
        ({"client": Halving, "client.args.share": pull}, "pull is none: give it to the factory with functools.partial"),
        ({"client": Counting()}, "must return a fedloom.Client, not Counting"),
        ({"client": locked()}, "Halving in the options, but it cannot be copied"),
        ({"model": Counting}, "lambda spec: Net"),
        ({"model": "live-0123456789abcdef:Net"}, r"Net was given as a Python object.*resume=run_id"),
    ],
)
def test_mistakes(overrides, message):
    with pytest.raises(fedloom.InputError, match=message):
        fedloom.simulate(tiny.experiment(overrides))


def test_no_deployment_loads_an_object(monkeypatch):
    options = load_experiment({"client": Halving})
    monkeypatch.setenv("FEDLOOM_ALLOW", options.client.factory)
    with pytest.raises(fedloom.InputError, match="a deployment cannot load"):
        check_allowed(options.references())
