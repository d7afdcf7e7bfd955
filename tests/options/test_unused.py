"""An option that cannot change the run is refused, unless it is only inherited or the run is a stored one."""

import pytest

import fedloom
from fedloom.core.errors import InputError
from fedloom.engine.simulate import finish
from fedloom.options.experiment import Experiment
from fedloom.options.loading import inherit, load_experiment, load_stored, preflight
from fedloom.options.overrides import override
from tests import tiny
from tests.options.composition import sections

UNIFORM = {"aggregation.weighting": "uniform"}
FEDBUFF = {"strategy": {"type": "FedBuff", "concurrency": 4, "buffer_size": 2}}
QUORUM = {"number_clients_per_round": 4}
ONE_STEP = {"train.batch_size": "full"}
# A run, and an option that cannot change it.
CASES = [
    (FEDBUFF, UNIFORM),
    (FEDBUFF, {"aggregation.weighting": "examples"}),
    ({"strategy": "FedAsync"}, UNIFORM),
    ({"strategy": {"type": "BatchedFedAsync", **QUORUM}}, UNIFORM),
    ({"strategy": "FedProto", "model": {"type": "mlp", "hidden": [3]}, "data.test_set": "matched"}, UNIFORM),
    ({"aggregation": "krum"}, {"aggregation.weighting": "examples"}),
    (FEDBUFF, {"strategy.staleness.b": 0}),
    ({}, {"train.keep_state": True}),
    ({"strategy": "Local"}, {"devices.bandwidth": {"up_mbps": 0.001}}),
    (FEDBUFF | {"strategy.staleness": "constant"}, {"strategy.staleness.a": 2}),
    (FEDBUFF, {"strategy.min_participants": 3}),
    ({"strategy": {"type": "FedSemiSync", "round_end_fraction": 1, **QUORUM}}, {"strategy.a": 2}),
    ({"strategy": "Centralized"}, {"devices.dropout_rate": 0.5}),
    ({"strategy": "Decentralized"}, {"aggregation.weighting": "examples"}),
    ({}, {"strategy.over_selection": 1.5}),
    ({}, {"model.head": ["*"]}),
    ({}, {"evaluation.own_models_on_all_rows": False, "data.test_set": "matched"}),
    (ONE_STEP, {"train.proximal_mu": 1}),
    (ONE_STEP, {"train.optimizer.momentum": 0.9}),
    ({"attack": {"type": "sign_flip", "fraction": 0}}, {"attack.scale": 10}),
    ({"privacy": {"type": "local", "clipping_radius": 0.1}}, {"privacy.delta": 0.1}),
    (
        {"server.groups.all": {"parameters": ["*"], "optimizer": {"type": "momentum", "momentum": 0}}},
        {"server.groups.all.optimizer.nesterov": True},
    ),
]


def options_with(*overrides):
    options = tiny.experiment().model_dump(mode="json")
    for each in overrides:
        options = override(Experiment, options, each)
    return options


@pytest.mark.parametrize(("run", "unused"), CASES)
def test_it_is_refused_by_name_and_a_stored_run_shows_that_it_did_nothing(run, unused):
    name = next(iter(unused))
    options = options_with(run, unused)
    with pytest.raises(InputError, match=f"`{name}.*` cannot change this run"):
        fedloom.simulate(options)

    stored = finish(tiny.start(load_stored(options)))
    without = fedloom.simulate(options_with(run))
    assert tiny.flat(stored.weights) == pytest.approx(tiny.flat(without.weights), abs=1e-6)
    assert stored.uploads.equals(without.uploads)


@pytest.mark.parametrize(("run", "unused"), CASES)
def test_a_variant_that_inherits_it_leaves_it_out_and_one_that_sets_it_is_refused(run, unused):
    name = next(iter(unused))
    options = options_with(run, unused)
    experiment, left_out = inherit({}, options, own={})
    assert list(left_out) == [name]
    preflight(experiment)

    experiment, left_out = inherit({}, options, own=unused)
    assert not left_out
    with pytest.raises(InputError, match="cannot change this run"):
        preflight(experiment, unused)


def test_a_form_that_submits_every_default_is_not_refused():
    for run, _ in CASES:
        options = load_experiment(options_with(run))
        assert load_experiment(options.model_dump(mode="json")) == options


def test_a_stored_run_with_an_unused_option_resumes(tmp_path):
    options = load_stored(options_with(FEDBUFF, UNIFORM, {"train.keep_state": True}))
    assert tiny.resumed(options, 2, tmp_path).weights_sha256 == fedloom.simulate(options_with(FEDBUFF)).weights_sha256


def test_set_leaves_out_what_it_makes_needless_and_says_so(caplog):
    written = {"train": {"keep_state": True, "optimizer": "adam"}, "devices": {"bandwidth": {"up_mbps": 1}}}
    options = load_experiment(written, {"strategy": "Local", "train.optimizer": "sgd"})
    assert options == load_experiment({"strategy": "Local"})
    assert "devices.bandwidth is left out" in caplog.text
    assert "train.keep_state is left out" in caplog.text


@pytest.mark.parametrize(
    ("written", "overrides"),
    [({}, {"train.keep_state": True}), ({}, {"train": {"keep_state": True}}), ({"train": {"keep_state": True}}, {})],
)
def test_set_does_not_excuse_an_option_that_never_had_a_use(written, overrides):
    with pytest.raises(InputError, match="SGD without momentum has no state"):
        load_experiment(written, overrides | {"seed": 1})


def test_a_variant_is_told_of_the_bases_budget_that_its_strategy_cannot_take():
    base = options_with({"strategy.deadline_ms": 500})
    for kind, lost in ("FedBuff", ["deadline_ms", "fraction_of_clients_per_round"]), ("LiFedAvg", ["deadline_ms"]):
        own = {"strategy": kind}
        _, left_out = inherit(base, override(Experiment, base, own), own)
        assert sorted(left_out) == [f"strategy.{name}" for name in lost]


def test_every_declaration_names_an_option_or_a_trait_that_exists():
    known = {path + field for section, path, _ in sections() for field in section.model_fields}
    known |= {trait for section, _, _ in sections() for trait in section.traits}
    for run, unused in CASES:
        for prefix, section in load_stored(options_with(run, unused)).sections():
            for names, _, unless in section.unused():
                own = {name.partition(":")[0] for name in (*names, *unless)}
                full = {prefix + name[1:] if name.startswith(".") else name for name in own}
                assert {name.replace(".all.", ".") for name in full} <= known
