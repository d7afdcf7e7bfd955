"""The attacks that see the honest updates, and the backdoor, each against its equations in a whole run."""

import numpy as np
import pytest
import torch

import fedloom
from fedloom.aggregation.attacks.options import Backdoor, Mimic
from fedloom.core.errors import InputError
from fedloom.data.shards import Spec
from tests.aggregation.harness import attack_stage, run, trained
from tests.tiny import blobs, experiment, flat, reference, start

ATTACKERS, HONEST = [1, 4], [0, 2, 3, 5]


def uploads_under(attack, rounds=1, overrides=None):
    """[rounds, clients, weights]: what the server receives. It never steps, so the honest updates are comparable."""
    seen = np.zeros((rounds, 6, 15))

    class Watching(fedloom.Strategy):
        schedule = fedloom.InRounds(1.0)

        def on_upload(self, server, upload):
            seen[server.round - 1, upload.client] = upload.delta

        def on_round_end(self, server):
            server.step(0 * server.weights)

    strategy = {"type": "python", "factory": reference(Watching)}
    run({"strategy": strategy, "attack": attack, "stop.rounds": rounds} | (overrides or {}))
    return seen


@pytest.mark.parametrize("cohort_size", [1, 4, None])
@pytest.mark.parametrize(
    ("attack", "forged"),
    [
        ({"type": "inner_product", "scale": 0.3}, lambda honest: -0.3 * honest.mean(axis=0)),
        (
            {"type": "a_little_is_enough", "knowledge": "honest", "scale": 0.7},
            lambda honest: honest.mean(axis=0) - 0.7 * honest.std(axis=0),
        ),
    ],
    ids=["inner product", "a little is enough"],
)
def test_attackers_send_what_follows_from_all_honest_updates(attack, forged, cohort_size):
    cohorts = {"train.cohort_size": cohort_size}
    (clean,), (attacked,) = (uploads_under(each, 1, cohorts) for each in ("none", attack | {"clients": ATTACKERS}))
    np.testing.assert_array_equal(attacked[HONEST], clean[HONEST])
    np.testing.assert_allclose(attacked[ATTACKERS], [forged(clean[HONEST])] * 2, atol=1e-6)


def furthest(updates):
    centred = updates - updates.mean(axis=0)
    return np.abs(centred @ np.linalg.svd(centred).Vh[0]).argmax()


def test_mimics_keep_to_the_client_that_stood_out_in_the_first_round():
    seen = uploads_under({"type": "mimic", "clients": ATTACKERS}, 8, {"train.steps": 1, "train.batch_size": 2})
    standing_out = [HONEST[furthest(round[HONEST])] for round in seen]
    assert len(set(standing_out)) > 1
    for attacker in ATTACKERS:
        np.testing.assert_array_equal(seen[:, attacker], seen[:, standing_out[0]])


def mimicked(updates, **thresholds):
    """What client 0 sends, among honest clients from 1 on."""
    cohort = [trained(update, k, thresholds=thresholds) for k, update in enumerate([[9] * len(updates[0]), *updates])]
    attack_stage(Mimic(clients=[0]), len(cohort)).process(cohort)
    return cohort[0][1].delta.tolist()


def test_the_main_direction_decides_and_not_the_distance_or_the_norm():
    updates = [[96, 0], [96, 0], [96, 0], [103, 0], [104, 0], [105, 0], [100, 8]]
    assert mimicked(updates) == [105, 0]
    for each in np.random.default_rng(0).standard_normal((20, 7, 30), np.float32):
        assert mimicked(each) == each[furthest(each)].tolist()


def test_in_a_round_without_the_mimicked_client_another_stands_in():
    updates = [[0], [1], [5]]
    assert [mimicked(updates, mimicked_client=client) for client in (2, 77)] == [[1], [5]]
    assert [mimicked(few) for few in ([[3]], [[3], [4]])] == [[3], [3]]


@pytest.mark.parametrize(
    ("shape", "trigger"),
    [
        ((3, 4, 5), np.s_[:, :, 2:, 3:]),
        ((4, 5, 3), np.s_[:, 2:, 3:, :]),
        ((4, 5), np.s_[:, 2:, 3:]),
        ((5,), np.s_[:, 3:]),
    ],
)
def test_the_trigger_is_the_last_corner_of_every_channel(shape, trigger):
    x = np.random.default_rng(0).integers(50, size=(2, *shape), dtype=np.uint8)
    wanted, before = x.copy(), x.copy()
    wanted[trigger] = 204
    triggered = Backdoor(trigger_size=2, trigger_value=0.8).with_trigger(x, Spec(shape, 2, "classification"), 255)
    np.testing.assert_array_equal(triggered, wanted)
    np.testing.assert_array_equal(x, before)


BACKDOOR = {"type": "backdoor", "clients": ATTACKERS, "target_class": 2, "trigger_size": 1, "trigger_value": 9}


def test_a_backdoors_update_is_the_scaled_step_on_rows_of_which_a_share_is_poisoned():
    options = {"train.batch_size": "full", "model.init": "zeros"}
    attack = BACKDOOR | {"poisoned_fraction": 0.3, "scale": 5}
    context = start(experiment(options | {"attack": attack})).context
    (sent,), data = uploads_under(attack, 1, options), blobs()
    for client, count in enumerate([0, 9, 0, 0, 5, 0]):
        x, y = (each[data.clients == client] for each in data.train)
        poisoned = context.loaded(trained([0], client)[0]).x[:, -1] == 9
        assert poisoned.sum() == count
        x[poisoned, -1], y[poisoned] = 9, 2
        errors = np.eye(3)[y] - 1 / 3
        step = 0.1 * np.append(errors.T @ x, errors.sum(axis=0)) / len(y)
        np.testing.assert_allclose(sent[client], step * (5 if count else 1), atol=1e-5)


def test_backdoor_accuracy_is_the_share_of_triggered_rows_of_other_classes_that_get_the_target():
    result = run({"attack": BACKDOOR | {"trigger_value": 2}, "evaluation.metrics": ["macro_f1"], "stop.rounds": 1})
    x, y = blobs().test
    x[:, -1] = 2
    weight, bias = (each.numpy() for each in result.weights.values())
    share = np.mean((x[y != 2] @ weight.T + bias).argmax(axis=1) == 2)
    assert 0 < share < 1
    assert result.history.filter(like="backdoor").to_dict("records") == [{"backdoor_accuracy": pytest.approx(share)}]


class Net(torch.nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.convolution, self.head = torch.nn.Conv2d(1, 4, 3), torch.nn.Linear(4 * 6 * 6, spec.outputs)

    def forward(self, x):
        return self.head(self.convolution(x).relu().flatten(1))


def stripes():
    """Dim images of bytes, in which the class is which row is bright."""
    y = np.arange(400) % 4
    x = np.random.default_rng(0).integers(100, size=(400, 1, 8, 8), dtype=np.uint8)
    x[np.arange(400), 0, y] += 100
    return fedloom.Data(train=(x[:300], y[:300]), test=(x[300:], y[300:]), scale_pixels=True)


def test_a_backdoor_is_learnt_unnoticed_and_a_fraction_of_zero_gives_its_baseline():
    data = {"source": stripes(), "partition": {"clients": 5}, "normalize": True}
    options = {"data": data, "model": Net, "strategy": {"fraction_of_clients_per_round": 1.0}, "stop": {"rounds": 8}}
    clean, none, attacked = (
        fedloom.simulate(options | {"attack": attack})
        for attack in ("none", {"type": "backdoor", "fraction": 0}, {"type": "backdoor", "scale": 4})
    )
    np.testing.assert_array_equal(flat(none.weights), flat(clean.weights))
    assert none.history["backdoor_accuracy"].iloc[-1] < 0.1
    assert attacked.history[["backdoor_accuracy", "test_accuracy"]].iloc[-1].min() > 0.9


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"attack": {"type": "mimic", "clients": [6]}}, "no client 6. They are 0 to 5"),
        ({"attack": {"type": "mimic", "clients": [1], "fraction": 0.5}}, "each says who attacks"),
        ({"attack": {"type": "mimic", "fraction": 1}}, "every client attacks"),
        ({"attack": "inner_product", "privacy": {"type": "local", "noise_scale": 1}}, "no ε would hold"),
        (
            {
                "attack": {"type": "a_little_is_enough", "knowledge": "honest"},
                "privacy": {"type": "central", "noise_multiplier": 1},
            },
            "no ε would hold",
        ),
        ({"attack": {"type": "backdoor", "target_class": 3}}, "the classes are 0 to 2"),
        ({"attack": {"type": "backdoor", "trigger_size": 5}}, r"shape is \(4,\)"),
    ],
)
def test_an_attack_that_does_not_fit_is_refused_before_any_training(overrides, message):
    with pytest.raises(InputError, match=message):
        start(experiment(overrides))


def test_a_backdoor_that_the_data_cannot_hold_is_refused():
    spec, ids = Spec((4,), 2, "classification"), Spec((4,), 2, "classification", vocabulary=7)
    with pytest.raises(InputError, match="between 0 and 1"):
        Backdoor(trigger_value=2).with_trigger(np.zeros((1, 4), np.uint8), spec, 255)
    with pytest.raises(InputError, match="between 0 and 6"):
        Backdoor(trigger_value=7).with_trigger(np.zeros((1, 4), np.int64), ids, 1)
    with pytest.raises(InputError, match="one array"):
        Backdoor().with_trigger(np.zeros(1, [("ids", "i8", 4)]), spec, 1)
    x = np.linspace(0, 1, 4000).reshape(-1, 4)
    with pytest.raises(InputError, match="this task is regression"):
        fedloom.simulate(
            {"data": {"source": fedloom.Data(train=(x, x[:, 0]), task="regression")}, "attack": "backdoor"}
        )
