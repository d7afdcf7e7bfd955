"""The manual's links, and what it says about a strategy's buffers and its clients' own models."""

import re
from pathlib import Path

import numpy as np
import pytest

import fedloom
from tests import tiny

ROOT = Path(__file__).parents[1]
ONE_CLIENT = {"fraction_of_clients_per_round": 0.1}
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text(encoding="utf-8")):
        target = page.parent / name if name else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def personal(leads=False):
    strategy = from_the_page("Personal")
    strategy.leads_with_own_models = leads
    return strategy


def simulate(factory, overrides=None):
    strategy = {"type": "python", "factory": f"tests.test_manual:{factory}"} | ONE_CLIENT
    return fedloom.simulate(tiny.experiment({"strategy": strategy} | (overrides or {})))


def test_the_example_scores_each_clients_own_model():
    beside, leading = (simulate("personal", {"strategy.args.leads": leads}).history for leads in (False, True))
    # One client trains in a round, so after the first round its model is the global one.
    assert (beside["peers_test_loss"] == beside["test_loss"]).tolist() == [True, False, False]
    assert leading["test_loss"].equals(beside["peers_test_loss"])
    assert not leading.filter(regex="averaged|peers").columns.size


class ShowsBuffers(fedloom.Strategy):
    def metrics(self, server):
        assert server.buffers.dtype == np.float64
        assert server.is_counter.tolist() == [False] * 16 + [True]
        return {f"buffer_{index}": value for index, value in enumerate(server.buffers)}


def test_a_strategy_sees_the_buffers_as_one_vector_in_the_modules_order():
    result = simulate("ShowsBuffers", {"model": {"type": "python", "factory": "tests.tiny:normalized"}})
    buffers = [result.weights[f"1.{name}"].ravel() for name in ("running_mean", "running_var", "num_batches_tracked")]
    np.testing.assert_allclose(result.history.filter(like="buffer_").iloc[-1], np.concatenate(buffers), rtol=1e-6)


def from_the_page(name):
    """An instance of the class of this name, as a reader would copy it from the page."""
    page, names = (ROOT / "docs/own-strategy.md").read_text(encoding="utf-8"), {}
    exec(re.search(rf"```python\n([^`]*class {name}\b[^`]*)```", page)[1], names)
    return names[name]()


def choice(name):
    return {"type": "python", "factory": "tests.test_manual:from_the_page", "args": {"name": name}}


def test_the_example_sends_arrays_both_ways():
    options = {"strategy": choice("Ahead") | ONE_CLIENT, "client": choice("AheadClient")}
    history = fedloom.simulate(tiny.experiment(options)).history
    assert history["test_loss"].is_monotonic_decreasing
    # A round has one client, and the model is 15 float32. The loss is a float64.
    assert history[["bytes_down", "bytes_up"]].iloc[0].tolist() == [2 * 60, 60 + 8]


def test_the_example_selects_the_clients_that_uploaded_least():
    strategy = {"fraction_of_clients_per_round": 0.34, "selection": choice("LeastUsed")}
    assert sorted(fedloom.simulate(tiny.experiment({"strategy": strategy})).uploads["client"]) == list(range(6))
