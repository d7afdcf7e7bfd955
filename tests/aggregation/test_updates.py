"""Zeroing, clipping, compression and attacks."""

import math

import numpy as np
import pytest

import fedloom
from fedloom.aggregation.attacks import options as attack
from fedloom.aggregation.bounds import AdaptiveClipping, AdaptiveZeroing, Clipping, Quantile, Zeroing
from fedloom.aggregation.compression import Quantization, TopK
from fedloom.core.errors import InputError
from fedloom.core.numeric import l2_norm
from tests.aggregation.harness import PLAN, after, attack_stage, noise_of, run, trained
from tests.tiny import experiment, flat, start


@pytest.mark.parametrize(
    ("given", "clipped"), [([0, 0], [0, 0]), ([3, 4], [0.6, 0.8]), ([0.3, 0.4], [0.3, 0.4]), ([3e38, 0], [1, 0])]
)
def test_clipping(given, clipped):
    assert after(Clipping(1.0), given).delta == pytest.approx(clipped)


def test_clipping_takes_one_norm_over_all_parameters_from_the_first_round():
    options = {"model": {"type": "mlp", "hidden": [5]}, "stop.rounds": 1}
    initial = flat(run(options | {"train.optimizer.learning_rate": 0}, sizes=[30]).weights)
    clipped = run(options | {"update.clipping": {"type": "fixed", "radius": 0.01}}, sizes=[30])
    assert l2_norm(flat(clipped.weights) - initial) == pytest.approx(0.01, rel=1e-4)
    assert clipped.history["updates_clipped"].tolist() == [1]


def after_round(kind, quantile, state, round_of_updates):
    results = [after(kind(quantile), each, thresholds=quantile.thresholds(state)) for each in round_of_updates]
    for each in results:
        quantile.observe(state, 0, "applied", each.measurements)
    quantile.close_round(state, 1, None)
    return [each.delta.tolist() for each in results]


def tracking(options):
    quantile, state = Quantile("Q", options.initial, options), {}
    quantile.start(state, PLAN)
    return quantile, state


def test_the_radius_moves_by_the_share_within_it():
    quantile, state = tracking(AdaptiveClipping())
    assert after_round(Clipping, quantile, state, [[0.5], [1], [2], [4]]) == [[0.5], [1], [1], [1]]
    assert state["Q"] == pytest.approx(math.exp(-0.2 * (0.5 - 0.8)))
    after_round(Clipping, quantile, state, [])
    assert state["Q"] == pytest.approx(math.exp(0.06))


def test_the_radius_finds_the_quantile():
    quantile, state = tracking(AdaptiveClipping(learning_rate=1))
    for _ in range(60):
        after_round(Clipping, quantile, state, [[norm] for norm in range(1, 21)])
    assert 15.5 < state["Q"] < 17


def test_zeroing_is_on_the_largest_value_at_twice_the_estimate_plus_one():
    quantile, state = tracking(AdaptiveZeroing())
    assert after_round(Zeroing, quantile, state, [[9, 9], [21, 21], [1, -21.5]]) == [[9, 9], [21, 21], [0, 0]]
    assert state["Q"] == pytest.approx(10 * 10 ** -(1 / 3 - 0.98))


def test_the_stages_run_in_their_order():
    stages = {
        "update.zeroing": {"type": "fixed", "threshold": 10},
        "privacy": {"type": "local", "clipping_radius": 1, "noise_scale": 0.01},
        "update.compression": {"type": "top_k", "fraction": 0.75},
    }
    updates = [trained([np.nan, 0, 0, 0]), trained([11, 0, 0, 0]), trained([3, 4, 0, 0])]
    start(experiment(stages, features=1, classes=2)).pipeline.process(updates)
    rejected, zeroed, clipped = (result for _, result in updates)
    assert not rejected.usable
    assert 0 < np.abs(zeroed.delta).max() < 0.05
    assert clipped.delta == pytest.approx([0.6, 0.8, 0, 0], abs=0.05)
    assert np.count_nonzero(clipped.delta) == 3


def test_quantization_is_unbiased_and_keeps_to_its_levels():
    values = np.array([-1, 2, 0.25, -0.9, 1.5])
    draws = after(Quantization(bits=2), np.tile(values, 10_000)).delta.reshape(-1, 5)
    assert set(np.unique(draws)) == {-1, 0, 1, 2}
    assert np.abs(draws - values).max() < 1
    assert draws.mean(axis=0) == pytest.approx(values, abs=0.02)


@pytest.mark.parametrize("values", [[0, 0], [7, 7], [-3e38, 3e38]])
def test_quantization_keeps_the_ends(values):
    assert after(Quantization(bits=1), values).delta == pytest.approx(values)


def test_top_k_sends_later_what_it_left_out():
    first = after(TopK(fraction=0.5, error_feedback=True), [1, -4, 3, 2])
    second = after(TopK(fraction=0.5, error_feedback=True), [1, 1, 1, 1], state=first.state)
    assert first.delta.tolist() == [0, -4, 3, 0]
    assert second.delta.tolist() == [2, 0, 0, 3]
    assert first.state["residual"].tolist() == [1, 0, 0, 2]
    assert second.state["residual"].tolist() == [0, 1, 1, 0]


def test_top_k_breaks_ties_by_position_and_may_forget():
    sent = after(TopK(fraction=0.5, error_feedback=False), [1, 1, 5, 1])
    assert (sent.delta.tolist(), sent.state) == ([1, 0, 5, 0], {})


@pytest.mark.parametrize(
    ("compression", "size"),
    [("none", 60), ({"type": "quantization", "bits": 3}, 6 + 8), ({"type": "top_k", "fraction": 0.2}, 3 * 8)],
)
def test_bytes_follow_the_encoding(compression, size):
    row = run({"update.compression": compression, "stop.rounds": 1}).history.iloc[-1]
    assert (row["bytes_up"], row["bytes_down"]) == (6 * size, 6 * 60)


def test_a_larger_fraction_adds_attackers():
    few, more = (attack_stage(attack.SignFlip(fraction=each), 100).is_attacker for each in (0.1, 0.29))
    assert (few.sum(), more.sum(), (few & more).sum()) == (10, 29, 10)
    assert not np.array_equal(few, attack_stage(attack.SignFlip(fraction=0.1), 100, 1).is_attacker)


def test_only_attackers_flip_signs_and_labels():
    signs = attack_stage(attack.SignFlip(fraction=0.5, scale=10), 2)
    labels = attack_stage(attack.LabelFlip(fraction=0.5), 2)
    honest, attacker = np.argsort(signs.is_attacker).tolist()
    assert [after(signs, [1, -2], client=k).delta.tolist() for k in (honest, attacker)] == [[1, -2], [-10, 20]]
    assert [labels.training_rows(k, np.zeros(2), np.array([0, 3]))[1].tolist() for k in (honest, attacker)] == [
        [0, 3],
        [9, 6],
    ]


def test_flipped_labels_are_trained_on():
    assert run({"attack": {"type": "label_flip", "fraction": 1}}).history["test_accuracy"].iloc[-1] < 0.4


def test_the_gaussian_attacks_scale_is_a_deviation():
    attacked = noise_of({"attack": {"type": "gaussian", "fraction": 1, "scale": 3}}, sizes=[5])
    assert attacked.std() == pytest.approx(3, rel=0.04)


def test_a_little_is_enough_hides_within_the_spread():
    updates = [trained([1, 5], 0), trained([3, 5], 1)]
    attack_stage(attack.ALittleIsEnough(fraction=1, scale=1.5), 2).process(updates)
    assert [each.delta.tolist() for _, each in updates] == [[0.5, 5], [0.5, 5]]


def test_attackers_collude_whatever_the_cohort_size():
    little, hard = ({"type": "a_little_is_enough", "fraction": 0.5, "scale": scale} for scale in (1e-9, 1.5))
    apart, together = (flat(run({"attack": hard, "train.cohort_size": size}).weights) for size in (1, 6))
    assert apart == pytest.approx(together, abs=1e-5)
    assert apart != pytest.approx(flat(run({"attack": little, "train.cohort_size": 1}).weights), abs=1e-2)


@pytest.mark.parametrize(("kind", "fraction", "forged"), [("label_flip", 0.2, 3), ("a_little_is_enough", 0.5, 9)])
def test_forged_updates_are_counted(kind, fraction, forged):
    assert run({"attack": {"type": kind, "fraction": fraction}}).history["updates_forged"].iloc[-1] == forged


def test_an_attack_that_would_do_nothing_is_refused():
    with pytest.raises(InputError, match="of 6 clients is nobody"):
        run({"attack": {"type": "sign_flip", "fraction": 0.1}})
    rows = np.linspace(0, 1, 2000).reshape(-1, 2)
    with pytest.raises(InputError, match="needs classes"):
        fedloom.simulate(
            {"data": {"source": fedloom.Data(train=(rows, rows[:, 0]), task="regression")}, "attack": "label_flip"}
        )
