import itertools

import numpy as np
import pytest
import scipy.stats

import fedloom
from fedloom.aggregation.aggregators import NothingToReport
from fedloom.aggregation.options import SecureAggregation
from fedloom.aggregation.secure import shamir
from fedloom.aggregation.secure.masking import Masking
from fedloom.aggregation.secure.primitives import FixedPoint, KeyPair, add_mask
from fedloom.aggregation.secure.protocol import Participant, message_bytes, protocol_for
from fedloom.aggregation.secure.shares import AdditiveShares, split
from fedloom.core.errors import InputError
from tests.aggregation.harness import PLAN, after, combined, run, total_of
from tests.tiny import flat

CHECK = [[1, 2, 3, -1], [2, 3, 7, 1], [3, 1, 5, 3]]


def masking(size, **options):
    return Masking(SecureAggregation(**options), size, seed=0)


def everyone(clients, weight=1.0):
    return dict.fromkeys(range(clients), weight)


def among_peers(values, **options):
    rule, state = AdditiveShares(SecureAggregation(**options), len(values[0]), seed=0), {"values_clamped": 0}
    return combined(rule.aggregator(state, 1, {}), values), state


def looks_uniform(vector):
    """Each of the eight bytes on its own, since an unmasked value shows only in the top ones."""
    places = vector.view(np.uint8).reshape(-1, 8).T
    return min(scipy.stats.chisquare(np.bincount(place, minlength=256)).pvalue for place in places) > 1e-4


def test_the_check_value():
    assert combined(masking(4).aggregator({}, 1, everyone(3)), CHECK).tolist() == [2, 2, 5, 1]
    assert among_peers(CHECK)[0].tolist() == [2, 2, 5, 1]
    assert among_peers(CHECK, max_share_value=100)[0] == pytest.approx([2, 2, 5, 1], abs=2e-5)


def test_five_clients_with_threshold_three_survive_two_dropouts_and_not_three():
    masked, values = masking(2, threshold=3).sum(1, everyone(5)), np.arange(10).reshape(5, 2)
    for survivors in itertools.combinations(range(5), 3):
        assert (combined(masked, {k: values[k] for k in survivors}) == values[list(survivors)].sum(axis=0)).all()
    for survivors in itertools.combinations(range(5), 2):
        with pytest.raises(NothingToReport):
            combined(masked, {k: values[k] for k in survivors})


@pytest.mark.parametrize("sparse", [False, True])
def test_the_secure_sum_is_the_fixed_point_sum_under_any_dropouts_that_the_threshold_allows(sparse):
    random = np.random.default_rng(0)
    for round in range(25):
        count = int(random.integers(7 if sparse else 2, 13))
        weights = {int(k): float(random.integers(1, 1000)) for k in random.choice(10**6, count, replace=False)}
        holders = 2 * int(random.integers(1, 3)) + 1 if sparse else count
        threshold = int(random.integers(holders // 2 + 1, holders + 1))
        masked = masking(9, threshold=threshold, neighbours=holders - 1 if sparse else None).sum(round, weights)
        survivors = random.permutation(list(weights))[random.integers(holders - threshold + 1) :].tolist()
        values = {k: random.uniform(-1000, 1000, 9).astype(np.float32) for k in survivors}
        plain = sum(masked.encoding.encode(value, weights[k]) for k, value in values.items())
        np.testing.assert_array_equal(masked.unmasked(total_of(masked, values, weights)), plain)


def test_survivors_that_fall_into_two_groups_are_not_opened():
    masked = masking(1, neighbours=4, threshold=2).sum(1, everyone(12))
    ring = masked.setup.ring
    assert combined(masked, {k: [1] for k in ring[2:]}) == [10]
    with pytest.raises(NothingToReport, match="tie them together"):
        combined(masked, {k: [1] for k in ring[2:6] + ring[8:]})


def test_what_the_server_receives_from_one_client_looks_uniform():
    value = np.full(20_000, 0.5, np.float32)
    first, second = (masking(len(value)).sum(round, everyone(3)) for round in (1, 2))
    upload = first.upload(0, value, 1.0)
    assert not looks_uniform(first.encoding.encode(value))
    assert looks_uniform(upload)
    assert len(np.unique(upload)) == len(upload), "the mask's stream restarted"
    assert looks_uniform(upload - second.upload(0, value, 1.0))
    # Its own mask hides it even where the pairwise ones cancel, or are rebuilt because it came late.
    assert looks_uniform(total_of(first, [value] * 3).vector)
    # And the pairwise ones hide it once the server has taken its own mask off.
    add_mask(upload, protocol_for(first.setup).participant(0)._seed, -1)
    assert looks_uniform(upload)


def test_the_server_is_never_shown_both_of_a_clients_secrets(monkeypatch):
    shown, reveal = set(), Participant.reveal

    def watched(holder, owner, survived):
        shown.add((owner.client, survived))
        assert holder.client != 3
        return reveal(holder, owner, survived)

    monkeypatch.setattr(Participant, "reveal", watched)
    combined(masking(1).sum(1, everyone(4)), [[1], [2], [3]])
    assert shown == {(0, True), (1, True), (2, True), (3, False)}


def test_two_clients_agree_on_a_key_that_a_third_does_not_get():
    a, b, c = (KeyPair(bytes([n]) * 32) for n in (8, 16, 24))
    assert a.agree(b.public) == b.agree(a.public) != c.agree(a.public)


@pytest.mark.parametrize("secret", [bytes(32), b"\xff" * 32])
def test_a_threshold_of_shares_reconstructs_the_secret_and_fewer_do_not(secret):
    shared = shamir.SharedSecret(secret, 3, np.random.default_rng(0))
    for count in (1, 2, 3, 4):
        for holders in itertools.combinations([0, 1, 7, 99], count):
            assert (shamir.reconstruct({k: shared.share(k) for k in holders}) == secret) == (count >= 3)


@pytest.mark.parametrize("edge", [1000.0, 1024.0, 1e6, 0.1])
def test_heavy_clients_at_the_edge_of_the_range_do_not_overflow(edge):
    weights = everyone(16, 60_000.0)
    mean = masking(3, max_value=edge).aggregator({}, 1, weights)
    values = np.float32([edge, -edge, edge * 1e-9])
    assert combined(mean, [values] * 16, weights) == pytest.approx(values, abs=1 / mean.sum.encoding.scale, rel=1e-15)


def test_values_beyond_the_range_are_clamped_and_counted():
    stage, state = masking(3, max_value=2), {}
    stage.start(state, PLAN)
    clamped = after(stage, [5, -9, 2])
    stage.observe(state, 0, "applied", clamped.measurements)
    assert (clamped.delta.tolist(), stage.metrics(state)) == ([2, -2, 2], {"values_clamped": 2})
    mean, state = among_peers([[9], [1], [0]], max_value=2)
    assert (mean, state) == ([1], {"values_clamped": 1})


def test_encoding_never_lengthens_an_update():
    encoding = FixedPoint(scale=4.0)
    assert encoding.decode(encoding.encode(np.array([0.49, -0.49]))).tolist() == [0.25, -0.25]


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"devices.dropout_rate": 0.3, "stop.rounds": 6},
        {"strategy": {"fraction_of_clients_per_round": 0.5, "over_selection": 2}},
        {"strategy.deadline_ms": 13},
        {"strategy": {"type": "LiFedAvg", "scheme": "I"}},
    ],
    ids=str,
)
def test_a_secure_run_is_the_plain_run(overrides):
    plain, secure = run(overrides), run(overrides | {"aggregation": {"type": "secure", "threshold": 2}})
    assert secure.uploads.equals(plain.uploads)
    assert flat(secure.weights) == pytest.approx(flat(plain.weights), abs=1e-6)


def test_a_round_below_the_threshold_is_skipped():
    result = run({"aggregation": {"type": "secure", "threshold": 5}, "devices.dropout_rate": 0.25, "stop.rounds": 8})
    replies = (result.uploads["outcome"] != "dropped").groupby(result.uploads["round"]).sum()
    assert 0 < (replies < 5).sum() < 8
    assert result.history["rounds_skipped"].tolist() == (replies < 5).cumsum().tolist()


@pytest.mark.parametrize(("neighbours", "degree"), [(None, 5), (2, 2)])
def test_the_protocols_bytes_are_counted(neighbours, degree):
    row = run({"aggregation": {"type": "secure", "neighbours": neighbours}, "stop.rounds": 1}).history.iloc[-1]
    down, up = message_bytes(degree)
    assert (row["bytes_down"], row["bytes_up"]) == (6 * (4 * 15 + down), 6 * (8 * 15 + up))


def test_the_counted_bytes_are_those_of_the_real_messages():
    protocol = protocol_for(masking(1).sum(1, everyone(2)).setup)
    own, other = protocol.participant(0), protocol.participant(1)
    keys, shares, revealed = (
        len(own.mask_public + own.channel_public),
        len(own.shares_for(other)),
        len(own.reveal(own, True)),
    )
    assert message_bytes(1) == (keys + shares + 3 * 4, keys + shares + 2 * revealed + 3 * 4)


def test_a_peers_shares_look_uniform_and_add_up():
    secret = np.full(20_000, 5, np.uint64)
    shares = list(split(secret, 3, np.random.default_rng(0), None))
    assert all(map(looks_uniform, shares))
    assert (sum(shares) == secret).all()


@pytest.mark.parametrize("bound", [100, 1e4])
def test_float_shares_fill_their_range_and_cost_precision(bound):
    share, *_ = split(np.zeros(5000, np.float32), 3, np.random.default_rng(0), bound)
    assert scipy.stats.kstest(share, "uniform", (-bound, 2 * bound)).pvalue > 1e-3
    values = np.random.default_rng(0).standard_normal((3, 5000), np.float32)
    error = among_peers(values, max_share_value=bound)[0] - values.mean(axis=0)
    assert 1e-8 * bound < error.std() < 6e-8 * bound


@pytest.mark.parametrize(("bound", "bytes_per_value"), [(None, 8), (100, 4)])
def test_peers_with_shares_end_where_plain_peers_do(bound, bytes_per_value):
    peers = {"strategy": "Decentralized", "devices.dropout_rate": 0.1}
    secure = run(peers | {"aggregation": {"type": "secure", "max_share_value": bound}})
    assert flat(secure.weights) == pytest.approx(flat(run(peers).weights), abs=3e-5)
    assert secure.history["bytes_down"].iloc[0] == 6 * 5 * 2 * 15 * bytes_per_value


def test_two_peers_are_too_few():
    with pytest.raises(NothingToReport):
        among_peers(CHECK[:2])
    with pytest.raises(InputError, match="needs 3 peers"):
        run({"strategy": "Decentralized", "aggregation": "secure"}, sizes=[5, 5])


class Curious(fedloom.Strategy):
    def on_upload(self, server, upload):
        server.add(upload)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"aggregation.threshold": 7}, "needs 7 uploads"),
        ({"strategy.fraction_of_clients_per_round": 0.2}, "takes only 1"),
        ({"strategy": {"fraction_of_clients_per_round": 0.5, "over_selection": 2}}, "needs 4 uploads"),
        ({"strategy": {"type": "python", "factory": "tests.aggregation.test_secure:Curious"}}, "no on_upload"),
    ],
)
def test_a_sum_that_could_never_be_opened_is_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        run({"aggregation.type": "secure"} | overrides)
