"""The page on writing a strategy, run as a reader would copy it."""

import re
from pathlib import Path

import numpy as np
import pytest

import fedloom
from fedloom.engine.simulate import finish
from fedloom.options.loading import load_experiment
from tests import tiny

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/own-strategy.md").read_text(encoding="utf-8")
FILES = dict(re.findall(r"^`([\w-]+\.(?:py|yaml))`[^\n]*:\n\n```\w+\n(.*?)```", PAGE, re.MULTILINE | re.DOTALL))
SHORT = {"stop.rounds": 20}


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    for name, text in FILES.items():
        (folder / name).write_text(text, encoding="utf-8")
    return folder / "own-strategy.yaml"


@pytest.fixture(scope="module")
def result(file):
    return fedloom.simulate(load_experiment(file, SHORT))


def test_the_page_shows_the_example():
    assert FILES.keys() == {"doubting.py", "own-strategy.yaml"}
    for name, text in FILES.items():
        assert text == (ROOT / "examples" / name).read_text(encoding="utf-8")
    assert len(FILES["doubting.py"].splitlines()) <= 30


def test_it_has_options_and_metrics_of_its_own(file, result):
    assert 0 < result.history["uploads_doubted"].iloc[-1] < len(result.uploads)
    trusting = fedloom.simulate(load_experiment(file, SHORT | {"strategy.args.doubt": 1.0}))
    fedbuff = {"type": "FedBuff", "concurrency": 20, "buffer_size": 5, "staleness": "constant"}
    assert (
        trusting.weights_sha256 == fedloom.simulate(load_experiment(file, SHORT | {"strategy": fedbuff})).weights_sha256
    )
    assert trusting.weights_sha256 != result.weights_sha256


def test_it_resumes_on_dask(file, result, two_workers, tmp_path):
    resumed = tiny.resumed(load_experiment(file, SHORT), 7, tmp_path, two_workers)
    assert resumed.weights_sha256 == result.weights_sha256
    assert resumed.history.equals(result.history)


@pytest.mark.system
def test_the_command_on_the_page(file, cli, mlflow):
    (command,) = re.findall(r"```sh\nfedloom (.*)\n```", PAGE)
    summary = cli.json(*command.split(), cwd=file.parent)
    expected = fedloom.simulate(load_experiment(file, {"strategy.args.doubt": 0.5}))
    assert summary["weights_sha256"] == expected.weights_sha256
    tracked = mlflow.get_run(summary["run_id"]).data
    assert tracked.params["strategy.args.doubt"] == "0.5"
    assert tracked.metrics["uploads_doubted"] == expected.history["uploads_doubted"].iloc[-1]


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def make(): return 3", "must return a fedloom.Strategy, not int"),
        ("def make(size): pass", "The args do not fit"),
        (
            "class make(fedloom.Strategy):\n def __init__(self): self.rng = random.Random(0)",
            "attribute 'rng' cannot be checkpointed",
        ),
        (
            "class make(fedloom.Strategy):\n def on_round_end(self, server): server.step(server.weights[:2])",
            "stepped by shape",
        ),
        ("class make(fedloom.Strategy):\n schedule = fedloom.Always", "schedule must be one of"),
    ],
)
def test_mistakes_are_named(code, message, tmp_path):
    (tmp_path / "mine.py").write_text(f"import fedloom, random\n{code}\n")
    with pytest.raises(fedloom.InputError, match=message):
        finish(tiny.start(tiny.experiment({"strategy": {"type": "python", "factory": f"{tmp_path}/mine.py:make"}})))


def test_a_task_that_trained_and_was_then_discarded_does_not_stand_in_for_the_clients_next():
    seen = []

    class Switching(fedloom.Strategy):
        schedule = fedloom.Always(concurrency=6, uploads_per_round=1)

        def on_upload(self, server, upload):
            seen.append((server.round, upload.client, upload.delta.tobytes()))

        def on_round_end(self, server):
            server.step(np.full(len(server.weights), 0.1, np.float32))
            self.schedule = fedloom.InRounds(1.0)

    def first_deltas(strategy):
        seen.clear()
        fedloom.simulate(tiny.experiment({"strategy": {"type": "python", "factory": tiny.reference(strategy)}}))
        return {client: delta for _, client, delta in reversed(seen)}

    class Synchronous(Switching):
        schedule = fedloom.InRounds(1.0)

    switched, from_first_weights = first_deltas(Switching), first_deltas(Synchronous)
    assert len(switched) > 1
    assert sum(delta == from_first_weights[client] for client, delta in switched.items()) == 1
