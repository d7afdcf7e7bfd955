import json

import pytest

from fedloom import InputError
from fedloom.options.importing.conversion import convert_file
from fedloom.options.loading import load_experiment

QUORUM = {"numberClientsPerRound": 7, "roundEndFraction": 0.4, "alpha": 0.2}
OUR_QUORUM = {"number_clients_per_round": 7, "round_end_fraction": 0.4, "alpha": 0.2}
FEDERER = {
    "serverOptions": {"server": "FedAvg", "fractionOfClientsPerRound": 0.2},
    "model": {"optimizer": {"name": "sgd", "learningRate": 0.05}},
    "trainOptions": {"batchSize": 20, "epochs": 3, "learningRateSchedule": {"type": "none"}},
}
TITANIC = {
    "epochs": 10,
    "roundDuration": 2,
    "batchSize": 30,
    "validationSplit": 0.2,
    "minNbOfParticipants": 2,
    "scheme": "federated",
    "tensorBackend": "tfjs",
    "dataType": "tabular",
    "inputColumns": ["Age", "Fare"],
    "outputColumn": "Survived",
}


@pytest.fixture
def converted(tmp_path):
    """The experiment that the converted file holds once its blanks are filled in, and the notes."""

    def convert(given):
        (tmp_path / "theirs.json").write_text(json.dumps(given))
        conversion = convert_file(tmp_path / "theirs.json")
        (ours := tmp_path / "ours.yaml").write_text(conversion.as_yaml(), encoding="utf-8")
        with pytest.raises(InputError, match="FILL_IN"):
            load_experiment(ours)
        source = {"data.source.type": "mnist"} if conversion.tool == "federer" else {}
        return load_experiment(ours, {"data.partition.clients": 10, **source}), " ".join(conversion.notes)

    return convert


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (FEDERER["serverOptions"], {"fraction_of_clients_per_round": 0.2, "average_over": "all"}),
        (
            {"server": "LiFedAvg", "fractionOfClientsPerRound": 0.3},
            {"fraction_of_clients_per_round": 0.3, "scheme": "II"},
        ),
        (
            {"server": "FedAsync", "alpha": 0.8, "epochDelay": 50, "staleness": {"type": "Hinge", "a": 3, "b": 2}},
            {"alpha": 0.8, "epoch_delay_ms": 50, "staleness": {"type": "hinge", "a": 3, "b": 2}},
        ),
        ({"server": "BatchedFedAsync", **QUORUM}, OUR_QUORUM),
        ({"server": "FedSemiSync", "a": 0.7, **QUORUM}, {"a": 0.7, **OUR_QUORUM}),
        ({"server": "FedCRDT", "a": 0.9, **QUORUM}, {"a": 0.9, **OUR_QUORUM}),
    ],
)
def test_each_of_federers_servers(converted, theirs, ours):
    options, notes = converted(FEDERER | {"serverOptions": theirs})
    assert options.strategy.model_dump(include={"type", *ours}) == {"type": theirs["server"], **ours}
    assert (options.train.epochs, options.train.batch_size, options.train.optimizer.learning_rate) == (3, 20, 0.05)
    assert "Not carried over" not in notes


def test_federers_schedule_delays_and_leftovers(converted):
    schedule = {"name": "exponential", "initialLearningRate": 0.02, "decayRounds": 5, "stairCase": False}
    groups = [{"fraction": 0.8, "delay": 0}, {"fraction": 0.2, "delay": 500}]
    options, notes = converted(
        FEDERER
        | {
            "model": {"optimizer": {"type": "adam", "learningRate": 0.5, "beta2": 0.9}, "colour": "red"},
            "trainOptions": {"batchSize": 20, "epochs": 3, "learningRateSchedule": schedule},
            "clientDelays": {"type": "delay-groups", "groups": groups},
            "logging": {"configuration": "common"},
            "instrument": {},
        }
    )
    assert (options.train.optimizer.learning_rate, options.train.optimizer.beta2) == (0.02, 0.9)
    assert options.train.learning_rate(2) == pytest.approx(0.02 * 0.96**0.2)
    assert [group.delay_ms for group in options.devices.delays.groups] == [0, 500]
    assert all(said in notes for said in ("initialLearningRate", "--log-level", "instrument", "model.colour"))


def test_discos_titanic_task(converted):
    options, _ = converted({"id": "titanic", "trainingInformation": TITANIC})
    assert (options.stop.rounds, options.train.epochs, options.train.batch_size) == (5, 2, 30)
    assert (options.strategy.fraction_of_clients_per_round, options.strategy.min_participants) == (1, 2)
    assert (options.aggregation.weighting, options.train.keep_state) == ("uniform", True)
    assert (options.data.validation_split, options.data.source.input_columns) == (0.2, ["Age", "Fare"])


def test_discos_noise_scale_is_squared_as_in_its_code(converted):
    options, notes = converted(TITANIC | {"privacy": {"clippingRadius": 2, "noiseScale": 0.1}})
    assert (options.privacy.clipping_radius, options.privacy.noise_scale) == (2, 0.01)
    assert "square" in notes


@pytest.mark.parametrize(
    ("scheme", "strategy", "aggregation", "share"),
    [
        ("federated", "FedAvg", "secure", None),
        ("decentralized", "Decentralized", "secure", 100),
        ("local", "Local", "mean", None),
    ],
)
def test_discos_secure_aggregation_under_each_scheme(converted, scheme, strategy, aggregation, share):
    options, _ = converted(TITANIC | {"scheme": scheme, "aggregationStrategy": "secure", "minNbOfParticipants": 3})
    assert (options.strategy.type, options.aggregation.type) == (strategy, aggregation)
    assert getattr(options.aggregation, "max_share_value", None) == share


def test_discos_images_and_text(converted):
    images, _ = converted(TITANIC | {"dataType": "image", "LABEL_LIST": ["b", "a"], "IMAGE_H": 20, "IMAGE_W": 30})
    assert (images.data.source.labels, images.data.source.height, images.data.source.width) == (["b", "a"], 20, 30)
    text, notes = converted(TITANIC | {"dataType": "text", "tokenizer": "Xenova/gpt2", "contextLength": 16})
    assert (text.data.source.tokenizer, text.data.source.context_length) == ("openai-community/gpt2", 16)
    assert "outputColumn" in notes


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"rounds": 3}, "neither federer's"),
        (TITANIC | {"epochs": 5}, "no whole number of rounds"),
        (TITANIC | {"batchSize": "30"}, "batchSize should be a whole number"),
        (TITANIC | {"scheme": "federal"}, "Did you mean 'federated'"),
        (FEDERER | {"serverOptions": {"server": "FedAsync"}}, "serverOptions.alpha is missing"),
        (FEDERER | {"serverOptions": {"server": "FedAvg", "fractionOfClientsPerRound": 2}}, "less than or equal to 1"),
    ],
)
def test_bad_input_is_named(converted, given, message):
    with pytest.raises(InputError, match=rf"theirs\.json: .*{message}"):
        converted(given)
