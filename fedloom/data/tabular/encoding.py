"""Encoding a table's inputs by scaling, one-hot or embedding ids. Each encoding is JSON, saved with the model."""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from fedloom.core.numeric import Array
from fedloom.data.tabular.cells import category_order, normalize_category

Feature = dict[str, Any]


def fit_number(name: str, values: Array) -> Feature:
    known = values[~np.isnan(values)]
    varies = len(known) > 0 and known.min() < known.max()
    return {
        "name": name,
        "mean": float(known.mean()) if len(known) else 0.0,
        "scale": float(1 / known.std()) if varies else 0.0,
        "flag_missing": len(known) < len(values),
    }


def fit_category(name: str, codes: Array, texts: Sequence[str]) -> Feature:
    """The one-hot encoding of a column. A missing value is the category ""."""
    seen = {normalize_category(texts[code]) for code in np.unique(codes).astype(int)}
    return {"name": name, "categories": sorted(seen, key=category_order)}


class Encoder:
    """The encoding of rows in which a number is itself, and a category is its index in `texts`.

    A missing number becomes the mean, and a category that was not fitted becomes all zeros.
    """

    def __init__(self, features: list[Feature], texts: Mapping[str, Sequence[str]]) -> None:
        self._features = features
        self._slots = {
            feature["name"]: _slots(feature["categories"], texts[feature["name"]])
            for feature in features
            if "categories" in feature
        }

    def __call__(self, rows: Array) -> Array:
        parts = []
        for feature, values in zip(self._features, rows.T, strict=False):
            if "categories" in feature:
                slots = self._slots[feature["name"]][values.astype(np.int64)]
                parts.append(slots[:, None] == np.arange(len(feature["categories"])))
                continue
            parts.append(np.nan_to_num((values - feature["mean"]) * feature["scale"]))
            if feature["flag_missing"]:
                parts.append(np.isnan(values))
        return np.column_stack(parts).astype(np.float32)


def _slots(categories: list[str], texts: Sequence[str]) -> Array:
    slots = {category: slot for slot, category in enumerate(categories)}
    return np.array([slots.get(normalize_category(text), -1) for text in texts])


def assign_ids(values: Mapping[str, Sequence[str]], table_rows: int | None, rng: np.random.Generator) -> dict[str, Any]:
    """Give each column's values ids in one embedding, shuffled or hashed so that frequent ones are spread out."""
    if table_rows:
        return {"type": "interactions", "rows": table_rows, "columns": [{"name": name} for name in values]}
    distinct = {name: dict.fromkeys(column) for name, column in values.items()}
    rows = sum(len(column) + 1 for column in distinct.values())
    ids = iter(rng.permutation(rows).tolist())
    columns = [
        {"name": name, "unknown": next(ids), "ids": dict(zip(column, ids, strict=False))}
        for name, column in distinct.items()
    ]
    return {"type": "interactions", "rows": rows, "columns": columns}


def id_finder(assigned: dict[str, Any], field: int) -> Callable[[Iterable[str]], Array]:
    """A function from one column's values to their ids."""
    column = assigned["columns"][field]
    exact = column.get("ids", {})
    normalized = cache(lambda: {_normalize_id(value): number for value, number in exact.items()})

    def find(value: str) -> int:
        if "ids" in column:
            return int(exact[value] if value in exact else normalized().get(_normalize_id(value), column["unknown"]))
        digest = hashlib.blake2b(f"{field} {_normalize_id(value)}".encode(), digest_size=8).digest()
        return int(int.from_bytes(digest) % assigned["rows"])

    return lambda values: np.fromiter(map(find, values), np.int64)


def _normalize_id(value: str) -> str:
    """One spelling of an id. Programs read 0104257 as 104257, and that as 104257.0 beside an empty cell."""
    value = normalize_category(value)
    return (value.lstrip("0") or "0") if value.isdigit() else value
