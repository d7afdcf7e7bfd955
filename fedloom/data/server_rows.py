"""The server's own rows: drawn from the source's training rows, or given apart from those."""

from dataclasses import replace

import numpy as np

from fedloom.core.errors import InputError
from fedloom.core.numeric import Array
from fedloom.core.randomness import stream
from fedloom.data.dataset import Dataset, Encoding, Rows, ServerRows
from fedloom.data.options import ServerData


def drawn_rows(server: ServerData | None, dataset: Dataset, seed: int) -> Array:
    """The numbers of the training rows that go to the server, and so to no client."""
    if server is None or dataset.server is not None:
        return np.empty(0, np.int64)
    if server.examples is None:
        raise InputError("data.server: give examples to draw, a source of its own, or Data(server=…).")
    if dataset.overlap:
        raise InputError(
            "data.server: this source's rows overlap, so the server's would share text with the held-out rows. "
            "Give it a source of its own."
        )
    order = stream(seed, "server rows").permutation(len(dataset.train))
    users = dataset.train.users
    if users is not None:
        # Every user keeps a row, and rows without a user are for testing.
        _, first_rows = np.unique(users[order], return_index=True)
        order = np.delete(order, first_rows)
        order = order[users[order] >= 0]
    if server.examples >= len(order):
        raise InputError(
            f"data.server.examples is {server.examples:,}, which would leave the clients nothing of the "
            f"{len(dataset.train):,} training rows. Lower it."
        )
    return np.sort(order[: server.examples])


def given_rows(server: ServerData | None, given: ServerRows, seed: int) -> Array:
    """The numbers of the rows that the server takes, of those that were given apart."""
    count = len(given.rows)
    if server is None or server.examples is None:
        return np.arange(count)
    if server.examples > count:
        raise InputError(f"data.server.examples is {server.examples:,}, but the server has only {count:,} rows.")
    return np.sort(stream(seed, "server rows").permutation(count)[: server.examples])


def from_another_source(dataset: Dataset, other: Dataset, is_labelled: bool) -> Dataset:
    """The data set, with the training rows of another as the server's."""
    if dataset.server is not None:
        raise InputError("data.server.source: the Data has server rows already. Remove one of the two.")
    _check_inputs(dataset, other)
    y = _targets(dataset, other) if is_labelled else dataset.train.y[np.zeros(len(other.train), int)]
    return replace(dataset, server=ServerRows(Rows(other.train.x, y), is_labelled))


def _check_inputs(dataset: Dataset, other: Dataset) -> None:
    if not isinstance(dataset.encoding, Encoding) or not isinstance(other.encoding, Encoding):
        raise InputError(
            "data.server.source: a table's columns are encoded by its own rows, so another table's would not match. "
            "Put the server's rows in the same table and draw them with examples, or use Data(server=…)."
        )
    has_ids = dataset.vocabulary is not None or other.vocabulary is not None
    same_ids = (dataset.vocabulary, dataset.encoding.preprocessing) == (other.vocabulary, other.encoding.preprocessing)
    if has_ids and not same_ids:
        raise InputError("data.server.source: its ids are not the clients'. Give both sources the same tokenizer.")
    shape = dataset.train.x.shape[1:]
    other_shape = other.train.x.shape[1:]
    if shape != other_shape:
        raise InputError(f"data.server.source: its inputs have shape {other_shape}, and the clients' {shape}.")
    if dataset.divisor != other.divisor:
        raise InputError(
            f"data.server.source: its inputs are divided by {other.divisor:g}, and the clients' by "
            f"{dataset.divisor:g}. Scale both alike."
        )


def _targets(dataset: Dataset, other: Dataset) -> Array:
    """The other data set's targets, with its classes numbered as this one's."""
    y = other.train.y
    advice = "If the strategy needs no labels, set data.server.labelled to false."
    if other.kind is not dataset.kind or y.shape[1:] != dataset.train.y.shape[1:]:
        raise InputError(f"data.server.source: its targets are not of the clients' kind. {advice}")
    if list(other.labels) == list(dataset.labels):
        return y
    numbers = {label: number for number, label in enumerate(dataset.labels)}
    if y.ndim > 1 or not numbers.keys() >= set(other.labels):
        raise InputError(f"data.server.source: its labels are not the clients'. {advice}")
    return np.array([numbers[label] for label in other.labels])[y]
