import numpy as np
import pytest
import scipy.optimize
import scipy.stats

from fedloom.aggregation.aggregators import NothingToReport
from fedloom.aggregation.robust import Bucketing, CenteredClipping, GeometricMedian, Krum, Median, TrimmedMean
from fedloom.core.errors import InputError
from tests.aggregation.harness import combined, run

RULES = ["median", "trimmed_mean", "krum", "geometric_median", {"type": "centered_clipping", "radius": 0.3}]


@pytest.mark.parametrize("clients", [1, 2, 7, 10])
def test_median_and_trimmed_mean_match_the_libraries(clients):
    values = np.random.default_rng(0).standard_normal((clients, 30_000), np.float32)
    np.testing.assert_allclose(combined(Median(), values), np.median(values, axis=0), atol=1e-6)
    np.testing.assert_allclose(
        combined(TrimmedMean(trim_fraction=0.2), values), scipy.stats.trim_mean(values, 0.2), atol=1e-6
    )


def test_a_weight_counts_as_so_many_copies_in_the_median():
    random = np.random.default_rng(0)
    for _ in range(20):
        values, weights = random.standard_normal((5, 8), np.float32), random.integers(1, 4, 5)
        wanted = np.median(np.repeat(values, weights, axis=0), axis=0)
        np.testing.assert_allclose(combined(Median(), values, weights), wanted, atol=1e-6)


def test_weight_does_not_save_an_update_from_trimming():
    assert combined(TrimmedMean(trim_fraction=0.25), [[0], [1], [5], [1000]], [1, 3, 1, 99]) == [2]


def test_krum_by_hand():
    # With f = 1 each scores its two nearest: 10, 5, 13, 34 and far more.
    values = [[0], [1], [3], [6], [100]]
    assert combined(Krum(attackers=1, keep=1), values) == [1]
    assert combined(Krum(attackers=1, keep=3), values) == pytest.approx([4 / 3])
    assert combined(Krum(attackers=1, keep=2), values, [3, 1, 1, 1, 1]) == [0.25]
    assert combined(Krum(attackers=0, keep=1), values) == [3]
    with pytest.raises(NothingToReport):
        combined(Krum(attackers=1, keep=1), values[:4])


def test_krum_measures_over_the_whole_model():
    values = np.random.default_rng(1).standard_normal((9, 40_000), np.float32)
    distances = np.square(values[:, None] - values, dtype=np.float64).sum(axis=2)
    best = np.sort(distances, axis=1)[:, 1:5].sum(axis=1).argmin()
    np.testing.assert_array_equal(combined(Krum(attackers=None, keep=1), values), values[best])


@pytest.mark.parametrize(("iterations", "smoothing"), [(1, 1e-6), (8, 1e-6), (3, 300.0)])
def test_the_geometric_median_takes_weiszfelds_steps(iterations, smoothing):
    random = np.random.default_rng(0)
    values = (random.standard_normal((7, 40_000)) * np.arange(1, 8)[:, None]).astype(np.float32)
    weights, point = random.integers(1, 5, 7), np.zeros(40_000)
    for _ in range(iterations):
        distances = np.linalg.norm(values - point, axis=1)
        point = np.average(values, axis=0, weights=weights / np.maximum(distances, smoothing))
    rule = GeometricMedian(iterations=iterations, smoothing=smoothing)
    np.testing.assert_allclose(combined(rule, values, weights), point, atol=1e-6)


def test_the_geometric_median_approaches_the_least_sum_of_distances():
    values, weights = np.random.default_rng(0).normal(3, 1, (9, 4)).astype(np.float32), np.arange(1, 10)
    best = scipy.optimize.minimize(lambda point: weights @ np.linalg.norm(values - point, axis=1), np.zeros(4)).x
    np.testing.assert_allclose(combined(GeometricMedian(iterations=200), values, weights), best, atol=1e-4)


def test_the_geometric_median_takes_huge_equal_and_zero_updates():
    assert combined(GeometricMedian(), [[1, 2]] * 5 + [[3e38, -3e38]]) == pytest.approx([1, 2], abs=1e-3)
    assert combined(GeometricMedian(), [[0, 0]] * 3).tolist() == [0, 0]


class Recording(Median):
    def combine(self, terms):
        return np.array([[*term.value, term.weight] for term in terms])


def buckets(count, size, round=1, seed=0, weights=None):
    """Row by row, each client's share in a bucket, and then the bucket's weight."""
    rule = Bucketing(Recording(bucket_size=size), seed)
    return combined(rule.aggregator({}, round, {}), np.eye(count), weights)


def test_buckets_are_means_that_use_each_update_once_and_count_alike():
    shares, weights = np.split(buckets(8, 3), [8], axis=1)
    assert (shares > 0).sum(axis=0).tolist() == [1] * 8
    assert shares[shares > 0] == pytest.approx([1 / 3] * 6 + [1 / 2] * 2)
    assert weights.ravel().tolist() == [1, 1, 1]


def test_a_bucket_is_weighted_as_its_updates_are():
    assert buckets(2, 2, weights=[1, 3]).tolist() == [[0.25, 0.75, 2]]


def test_any_two_updates_share_a_bucket_equally_often():
    together = sum((shares := buckets(6, 2, round)[:, :6] > 0).T @ shares.astype(int) for round in range(500))
    assert together[~np.eye(6, dtype=bool)] == pytest.approx(100, abs=30)
    assert not np.array_equal(buckets(12, 2, seed=0), buckets(12, 2, seed=1))


def test_buckets_bring_the_median_of_unlike_clients_nearer_to_their_mean():
    values = [[0]] * 7 + [[12]] * 5
    rule = Bucketing(Median(bucket_size=3), seed=0)
    assert combined(Median(), values) == [0]
    assert np.mean([combined(rule.aggregator({}, round, {}), values) for round in range(50)]) == pytest.approx(5, abs=1)


def test_centered_clipping_keeps_its_centre_in_buckets():
    rule, state = Bucketing(CenteredClipping(bucket_size=2), seed=0), {}
    rule.close_round(state, 1, np.array([3.0]))
    assert combined(rule.aggregator(state, 2, {}), [[10]] * 4) == [4]


@pytest.mark.parametrize(
    ("rule", "message"),
    [({"type": "krum", "bucket_size": 3}, "3 buckets, and a round has 2"), ({"bucket_size": 6}, "one bucket")],
)
def test_too_few_buckets_are_refused(rule, message):
    with pytest.raises(InputError, match=message):
        run({"aggregation": {"type": "median", **rule}})


def test_centered_clipping_by_hand():
    rule, state, values = CenteredClipping(radius=1.0, iterations=1), {}, [[0, 0], [30, 40]]
    first = combined(rule.aggregator(state, 1, {}), values)
    rule.close_round(state, 1, first)
    rule.close_round(state, 2, None)
    second = combined(rule.aggregator(state, 3, {}), values)
    assert first == pytest.approx([0.3, 0.4])
    assert second == pytest.approx([0.45, 0.6])
    assert combined(CenteredClipping(radius=1.0, iterations=2).aggregator({}, 1, {}), values) == pytest.approx(second)


@pytest.mark.parametrize(
    "strategy",
    [
        "FedAvg",
        "Decentralized",
        {"type": "LiFedAvg", "scheme": "II"},
        {"type": "FedBuff", "concurrency": 10, "buffer_size": 10},
    ],
    ids=str,
)
@pytest.mark.system
def test_each_rule_withstands_what_ruins_the_mean(strategy):
    attacked = {"strategy": strategy, "attack": {"type": "sign_flip", "scale": 10}, "stop.rounds": 4}
    mean, *robust = (
        run(attacked | {"aggregation": rule, "model.init": "zeros"}, sizes=[12] * 10).history["test_accuracy"].iloc[-1]
        for rule in ["mean", *RULES]
    )
    assert mean < 0.34
    assert min(robust) > 0.65


@pytest.mark.parametrize(
    ("krum", "message"), [({"attackers": 2}, "7 updates, and a round has 6"), ({"keep": 7}, "aggregation.keep is 7")]
)
def test_a_krum_that_no_round_could_meet_is_refused(krum, message):
    with pytest.raises(InputError, match=message):
        run({"aggregation": {"type": "krum", **krum}})
