import functools

import numpy as np
import pytest

from fedloom.aggregation.aggregators import Mean, NothingToReport, Sum
from fedloom.aggregation.options import SecureAggregation
from fedloom.aggregation.privacy.noise import NoisyMean
from fedloom.aggregation.robust import Bucketing, CenteredClipping, GeometricMedian, Krum, Median, TrimmedMean
from fedloom.aggregation.secure.masking import Masking
from fedloom.core.courier import FAN_IN, reduce_in_tree
from fedloom.core.executor import InProcess
from fedloom.engine.simulate import finish
from fedloom.model_stores.dense.work import CohortResults
from tests.aggregation.harness import combined, run, total_of
from tests.tiny import experiment, flat, start

WEIGHTS = {client: float(client % 4 + 1) for client in range(13)}
AGGREGATORS = {
    "sum": Sum(5),
    "mean": Mean(Sum(5)),
    "noisy": NoisyMean(Sum(5), 0.3, 10.0, seed=0, round=1),
    "masked": Masking(SecureAggregation(), 5, seed=0).aggregator({}, 1, WEIGHTS),
    "median": Median(),
    "trimmed": TrimmedMean(trim_fraction=0.2),
    "krum": Krum(attackers=None, keep=3),
    "geometric": GeometricMedian(),
    "buckets": Bucketing(Median(bucket_size=2), seed=0).aggregator({}, 1, WEIGHTS),
    "centered": CenteredClipping(radius=2.0, iterations=2).aggregator({}, 1, WEIGHTS),
}


def test_an_empty_sum_is_zero():
    assert combined(Sum(2), []).tolist() == [0, 0]


@pytest.mark.parametrize("aggregator", [Mean(Sum(2)), Median()])
@pytest.mark.parametrize("values", [[], [[1, 2], [3, 4]]])
def test_a_mean_of_no_weight_is_an_error(aggregator, values):
    with pytest.raises(NothingToReport):
        combined(aggregator, values, [0, 0])


def test_it_is_never_a_mean_of_means():
    mean = Mean(Sum(1))
    assert mean.report(mean.merge(total_of(mean, [[0], [0], [0]]), total_of(mean, [[4]]))) == [1]


@pytest.mark.parametrize("name", AGGREGATORS)
def test_any_tree_equals_the_flat_fold(name):
    aggregator, random = AGGREGATORS[name], np.random.default_rng(0)
    for _ in range(10):
        # In 64ths, float32 adds without rounding, so the order cannot excuse a difference.
        values = random.integers(-999, 999, (len(WEIGHTS), 5)) / 64
        cohorts = np.split(random.permutation(len(WEIGHTS)), np.sort(random.integers(len(WEIGHTS), size=6)))
        totals = [total_of(aggregator, {k: values[k] for k in each.tolist()}, WEIGHTS) for each in cohorts]
        while len(totals) > 1:
            first, second = (totals.pop(random.integers(len(totals))) for _ in range(2))
            # As a worker that dies and is replaced would.
            aggregator.merge(aggregator.merge(aggregator.zero(), first), second)
            totals.append(aggregator.merge(first, second))
        np.testing.assert_array_equal(aggregator.report(totals[0]), combined(aggregator, values, WEIGHTS))


@pytest.mark.parametrize("count", [0, 1, 4, 5, 17, 100])
def test_the_tree_keeps_every_leaf_in_order(count):
    top = reduce_in_tree([[leaf] for leaf in range(count)], lambda parts: functools.reduce(list.__add__, parts))
    assert len(top) <= FAN_IN
    assert [leaf for part in top for leaf in part] == list(range(count))


class Watched(InProcess):
    """Lists the results that the driver itself asks for."""

    def __init__(self):
        self.fetched = []

    def submit(self, function, *inputs, **arguments):
        return Fetched(super().submit(function, *(getattr(each, "inner", each) for each in inputs), **arguments), self)


class Fetched:
    def __init__(self, inner, executor):
        self.inner, self.executor = inner, executor

    def result(self):
        self.executor.fetched.append(self.inner.result())
        return self.inner.result()


@pytest.mark.parametrize("stage", [{}, {"aggregation": {"type": "secure", "neighbours": 4}}])
def test_the_driver_gets_a_few_totals_and_no_update(stage):
    options = experiment(stage | {"train.cohort_size": 1, "stop.rounds": 1}, sizes=[3] * 40)
    finish(start(options, executor := Watched()))
    results = [each for each in executor.fetched if isinstance(each, CohortResults)]
    by_client = [result for each in results for result in each.by_client.values()]
    assert 1 <= len(results) <= FAN_IN
    assert len(by_client) == 40
    assert not any(result.delta.size for result in by_client)


@pytest.mark.parametrize("rule", ["mean", "secure", "median"])
def test_an_update_that_is_not_finite_is_left_out(rule):
    result = run({"aggregation": rule, "train.batch_size": 2}, broken=[2])
    assert result.uploads.query("outcome == 'rejected'")["client"].tolist() == [2, 2, 2]
    assert np.isfinite(flat(result.weights)).all()
    assert result.history["rounds_skipped"].iloc[-1] == 0
