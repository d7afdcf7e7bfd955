"""A model's embedding tables: those of which a client needs only the rows whose ids are in its data."""

from dataclasses import dataclass

import numpy as np
from torch import nn

from fedloom.aggregation.server_step import EmbeddingTableOptions
from fedloom.core.errors import InputError, suggestion
from fedloom.core.numeric import Array
from fedloom.data.shards import SPLITS, Shards
from fedloom.model_stores.settings import RunOptions
from fedloom.training.model_options import WideAndDeep


@dataclass(frozen=True)
class EmbeddingTable:
    """One of the model's embedding tables, with the columns of the input that hold its ids."""

    module: str
    """The nn.Embedding's name in the model."""
    rows: int
    width: int
    columns: tuple[int, ...] | None
    """The columns of the input that hold its ids. None stands for all."""

    @property
    def parameter(self) -> str:
        return f"{self.module}.weight"

    def ids_in(self, x: Array) -> Array:
        """The part of the inputs that holds this table's ids."""
        return x if self.columns is None else x[..., self.columns]

    def rows_used(self, x: Array) -> Array:
        return np.unique(self.ids_in(x)).astype(np.int64, copy=False)


def declared_tables(options: RunOptions) -> list[EmbeddingTableOptions]:
    if isinstance(options.model, WideAndDeep) and not options.server.tables:
        return [EmbeddingTableOptions(name="wide"), EmbeddingTableOptions(name="deep")]
    return options.server.tables


def find_tables(declared: list[EmbeddingTableOptions], module: nn.Module, shards: Shards) -> list[EmbeddingTable]:
    """The declared tables, checked against the model and the data."""
    embeddings = {name: part for name, part in module.named_modules() if name and type(part) is nn.Embedding}
    tables: dict[str, EmbeddingTable] = {}
    for each in declared:
        embedding = embeddings.get(each.name)
        if embedding is None:
            mend = suggestion(each.name, embeddings) if embeddings else "It has none: remove server.tables."
            raise InputError(f"server.tables: the model has no plain nn.Embedding called '{each.name}'. {mend}")
        if each.name in tables:
            raise InputError(f"server.tables names {each.name} twice. List it once, with all its columns.")
        if not embedding.weight.requires_grad:
            raise InputError(f"server.tables: {each.name} is frozen, so it never travels. Remove it from the list.")
        columns = tuple(each.columns) if each.columns else None
        tables[each.name] = EmbeddingTable(each.name, embedding.num_embeddings, embedding.embedding_dim, columns)
        _check_ids(tables[each.name], shards)
    return list(tables.values())


def _check_ids(table: EmbeddingTable, shards: Shards) -> None:
    if shards.spec.vocabulary is None:
        raise InputError(
            "server.tables: this data's inputs are numbers, not ids. "
            "Use the interactions source, or give fedloom.Data a vocabulary."
        )
    count = shards.spec.input_shape[-1]
    if table.columns and max(table.columns) >= count:
        raise InputError(
            f"server.tables: {table.module} names column {max(table.columns)}, but the inputs have {count}. "
            "Count them from 0."
        )
    if table.rows >= shards.spec.vocabulary:
        return
    highest = max(int(table.ids_in(getattr(shards, split).x).max(initial=0)) for split in SPLITS)
    if highest >= table.rows:
        raise InputError(
            f"server.tables: {table.module} has {table.rows} rows, but its columns hold ids up to {highest}. "
            "List only the columns that it looks up, or give it spec.vocabulary rows."
        )
