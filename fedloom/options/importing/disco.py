"""The conversion of the training information of DISCO (EPFL)."""

from typing import Any

from fedloom.core.errors import InputError
from fedloom.core.numeric import as_written
from fedloom.options.importing.fields import FILL_IN, Fields

_MODELS: dict[str, dict[str, Any]] = {
    "image": {"type": "cnn"},
    "tabular": {"type": "mlp", "hidden": [64]},
    "text": {"type": "gpt", "preset": "nano"},
}
_MAX_SHARE_VALUE = 100


def convert(fields: Fields, notes: list[str]) -> dict[str, Any]:
    epochs = fields.require("epochs", int)
    per_round = fields.require("roundDuration", int)
    if per_round < 1 or epochs % per_round:
        raise InputError(f"epochs is {epochs}, which is no whole number of rounds of roundDuration {per_round}.")
    source = _source(fields, notes)
    scheme = fields.one_of("scheme", "federated", "decentralized", "local")
    model = _MODELS[source["type"]]
    if "tensorBackend" in fields:
        fields.one_of("tensorBackend", "tfjs", "gpt")
    notes.append(f"DISCO's clients bring their own data: replace each {FILL_IN}.")
    notes.append(
        f"The model and its optimizer are no part of the training information: this is {model['type']}, with Adam."
    )
    notes.append("DISCO holds out validation rows only. Set data.test_split for test metrics too.")
    return {
        "data": {
            "source": source,
            "partition": {"type": "iid", "clients": FILL_IN},
            "test_split": 0,
            "validation_split": fields.require("validationSplit", float),
        },
        "model": model,
        "train": {
            "epochs": per_round,
            "batch_size": fields.require("batchSize", int),
            "optimizer": {"type": "adam"},
            "keep_state": True,
        },
        "strategy": _strategy(fields, scheme, notes),
        "aggregation": _aggregation(fields, scheme, notes),
        **_privacy(fields, notes),
        "stop": {"rounds": epochs // per_round},
    }


def _source(fields: Fields, notes: list[str]) -> dict[str, Any]:
    kind = fields.one_of("dataType", *_MODELS)
    source = {"type": kind, "path": FILL_IN}
    if kind == "image":
        size = {"height": fields.require("IMAGE_H", int), "width": fields.require("IMAGE_W", int)}
        return source | {"labels": fields.require("LABEL_LIST", list), **size}
    if kind == "tabular":
        notes.append("DISCO reads an empty cell as 0. Here a missing input is imputed, and a missing label is named.")
        columns = {
            "input_columns": fields.require("inputColumns", list),
            "output_column": fields.require("outputColumn", str),
        }
        return source | columns
    tokenizer = fields.require("tokenizer", str)
    if tokenizer == "Xenova/gpt2":
        tokenizer = "openai-community/gpt2"
        notes.append(f"The tokenizer Xenova/gpt2 becomes {tokenizer}, which has the same vocabulary.")
    return source | {"tokenizer": tokenizer, "context_length": fields.require("contextLength", int)}


def _strategy(fields: Fields, scheme: str, notes: list[str]) -> dict[str, Any]:
    fewest = fields.optional(min_participants=("minNbOfParticipants", int))
    if scheme == "federated":
        return {"type": "FedAvg", "fraction_of_clients_per_round": 1.0, **fewest}
    if scheme == "decentralized":
        return {"type": "Decentralized", "topology": {"type": "complete"}, **fewest}
    if fewest:
        notes.append("minNbOfParticipants is left out: in the local scheme nobody waits for anybody.")
    return {"type": "Local"}


def _aggregation(fields: Fields, scheme: str, notes: list[str]) -> dict[str, Any]:
    kind = fields.one_of("aggregationStrategy", "mean", "secure") if "aggregationStrategy" in fields else "mean"
    largest_share = fields.require("maxShareValue", float) if "maxShareValue" in fields else None
    if kind == "secure" and scheme == "decentralized":
        return {"type": kind, "weighting": "uniform", "max_share_value": largest_share or _MAX_SHARE_VALUE}
    if largest_share:
        notes.append("maxShareValue is left out: only secure aggregation among peers has shares.")
    if kind == "secure" and scheme == "local":
        notes.append("Secure aggregation is left out: in the local scheme nothing is exchanged.")
        kind = "mean"
    elif kind == "secure":
        notes.append("With a server, secure aggregation is by pairwise masks, not by additive shares.")
    return {"type": kind, "weighting": "uniform"}


def _privacy(fields: Fields, notes: list[str]) -> dict[str, Any]:
    if "privacy" not in fields:
        return {}
    privacy = fields.section("privacy").optional(
        clipping_radius=("clippingRadius", float), noise_scale=("noiseScale", float)
    )
    scale = privacy.get("noise_scale")
    if scale is not None:
        if scale < 0:
            raise InputError(f"privacy.noiseScale should be at least 0, not {scale}.")
        privacy["noise_scale"] = float(as_written(scale) ** 2)
        notes.append(
            f"noiseScale {scale:g} becomes noise_scale {privacy['noise_scale']:g}, a standard deviation: DISCO's "
            "comment calls noiseScale a variance, but its code draws noise whose deviation is the square of it."
        )
    return {"privacy": {"type": "local", **privacy}} if privacy else {}
