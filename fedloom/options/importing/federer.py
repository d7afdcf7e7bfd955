"""The conversion of the coordinator options of federer (M. Kjær, EPFL)."""

from typing import Any

from fedloom.options.importing.fields import FILL_IN, Fields

_DIFFERENCES = {
    "FedAvg": "FedAvg averages over all clients, as federer appears to. McMahan's is average_over: replied.",
    "LiFedAvg": "LiFedAvg is Li et al.'s scheme II, inferred from its name.",
    "FedAsync": "epochDelay is taken as the time between two tasks, in simulated milliseconds; that is inferred.",
    "BatchedFedAsync": "That only a round's own uploads count towards roundEndFraction is inferred.",
    "FedSemiSync": "That only a round's own uploads count towards roundEndFraction is inferred.",
    "FedCRDT": "FedCRDT has federer's structure, but its coefficients are fedloom's own.",
}


def convert(fields: Fields, notes: list[str]) -> dict[str, Any]:
    options: dict[str, Any] = {
        "data": {"source": {"type": FILL_IN}, "partition": {"type": "iid", "clients": FILL_IN}},
        "model": {"type": "mlp", "hidden": [200, 200]},
        "train": _train(fields, notes),
        "strategy": _strategy(fields.section("serverOptions")),
    }
    notes.append(f"federer's options name no data set and no number of clients: replace each {FILL_IN}.")
    notes.append("They name no model and no end either: this is the 2NN of federer's experiments, for 100 rounds.")
    notes.append(_DIFFERENCES[options["strategy"]["type"]])

    if "clientDelays" in fields:
        kind, delays = fields.tagged("clientDelays", "none", "delay-groups")
        if kind == "delay-groups":
            groups = [
                {"fraction": group.require("fraction", float), "delay_ms": group.require("delay", float)}
                for group in delays.sections("groups")
            ]
            options["devices"] = {"delays": {"type": "groups", "groups": groups}}
            notes.append("Delays are simulated, not slept, and add to devices.ms_per_example of training time.")
    if fields.skip("logging"):
        notes.append("logging is left out: use --log-level, --log-file, --worker-log-level and --worker-log-file.")
    always_on = [key for key in ("tensorflowVerbosity", "instrument", "debug") if fields.skip(key)]
    if always_on:
        notes.append(
            f"Left out, since timings and the data's distribution are always recorded: {', '.join(always_on)}."
        )
    return options


def _strategy(server: Fields) -> dict[str, Any]:
    kind = server.one_of("server", *_DIFFERENCES)
    if kind in ("FedAvg", "LiFedAvg"):
        fraction = {"fraction_of_clients_per_round": server.require("fractionOfClientsPerRound", float)}
        rule = {"average_over": "all"} if kind == "FedAvg" else {"scheme": "II"}
        return {"type": kind, **fraction, **rule}
    strategy: dict[str, Any] = {"type": kind, "alpha": server.require("alpha", float)}
    if kind == "FedAsync":
        shape, staleness = server.tagged("staleness", "constant", "polynomial", "hinge")
        constants = {"constant": "", "polynomial": "a", "hinge": "ab"}[shape]
        strategy["epoch_delay_ms"] = server.require("epochDelay", float)
        return strategy | {"staleness": {"type": shape, **{key: staleness.require(key, float) for key in constants}}}
    strategy["number_clients_per_round"] = server.require("numberClientsPerRound", int)
    strategy["round_end_fraction"] = server.require("roundEndFraction", float)
    return strategy if kind == "BatchedFedAsync" else strategy | {"a": server.require("a", float)}


def _train(fields: Fields, notes: list[str]) -> dict[str, Any]:
    kind, given = fields.section("model").tagged("optimizer", "sgd", "adam")
    optimizer = {"type": kind, **given.optional(learning_rate=("learningRate", float))}
    if kind == "adam":
        optimizer |= given.optional(beta1=("beta1", float), beta2=("beta2", float), epsilon=("epsilon", float))
    options = fields.section("trainOptions")
    train = {
        "epochs": options.require("epochs", int),
        "batch_size": options.require("batchSize", int),
        "optimizer": optimizer,
    }
    if "learningRateSchedule" not in options:
        return train
    kind, schedule = options.tagged("learningRateSchedule", "none", "exponential")
    if kind == "none":
        return train
    rate = schedule.require("initialLearningRate", float)
    if optimizer.get("learning_rate", rate) != rate:
        notes.append(f"The schedule's initialLearningRate, {rate}, replaces the optimizer's learningRate.")
    optimizer["learning_rate"] = rate
    decay = schedule.optional(
        decay_rounds=("decayRounds", int), decay_rate=("decayRate", float), staircase=("stairCase", bool)
    )
    return train | {"schedule": {"type": kind, **decay}}
