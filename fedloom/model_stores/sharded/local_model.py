"""A model that holds only some rows of its tables, and still takes the true ids.

Beside each id its inputs carry the place of that id's row. The module therefore has no state but its weights,
and any trainer can run it, for clients whose rows differ.
"""

import contextlib
import copy
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fedloom.core.errors import InputError
from fedloom.core.numeric import Array
from fedloom.model_stores.tables import EmbeddingTable

_NOWHERE = 2**40


class Lookup(nn.Module):
    """Replaces an nn.Embedding, and holds only the rows that one client uses."""

    def __init__(self, table: EmbeddingTable, padding_idx: int | None) -> None:
        super().__init__()
        self.table = table
        self.padding_idx = padding_idx
        self.num_embeddings = table.rows
        self.embedding_dim = table.width
        self.rows = nn.Parameter(torch.zeros(1, table.width))
        self.known: tuple[Tensor, Tensor] | None = None
        """The batch's ids in order, and the place of each."""

    @property
    def weight(self) -> Tensor:
        raise InputError(
            f"the model reads all of {self.table.parameter}, but a client has only its own rows. "
            "Call the embedding on ids, or remove it from server.tables."
        )

    def forward(self, ids: Tensor) -> Tensor:
        assert self.known
        known, places = self.known
        # searchsorted wants it contiguous, which under vmap only a copy ensures.
        wanted = ids.reshape(-1).clone()
        nearest = torch.searchsorted(known, wanted).clamp(max=len(known) - 1)
        found = places.gather(0, nearest).where(known.gather(0, nearest) == wanted, _NOWHERE)
        try:
            rows = functional.embedding(found.view(ids.shape), self.rows)
        except IndexError:
            raise InputError(
                f"server.tables: the model looks up ids in {self.table.module} that its columns do not hold. "
                "List every column that it looks up, and pass their ids to it unchanged."
            ) from None
        return rows if self.padding_idx is None else rows.where((ids != self.padding_idx)[..., None], rows.detach())


class LocalModel(nn.Module):
    """A model whose tables hold only the rows that one client uses."""

    def __init__(self, model: nn.Module, tables: Sequence[EmbeddingTable]) -> None:
        """Takes `model` over, and puts a Lookup in place of each table."""
        super().__init__()
        self.model = model
        self.lookups = tuple(_replace(model, table) for table in tables)

    def with_capacity(self, rows: int) -> "LocalModel":
        """A copy with this many rows in each table. It shares all other tensors, which are scratch space."""
        shared = {id(each): each for each in (*self.parameters(), *self.buffers())}
        for lookup in self.lookups:
            shared[id(lookup.rows)] = nn.Parameter(
                lookup.rows.new_zeros(min(rows, lookup.table.rows), lookup.table.width)
            )
        return copy.deepcopy(self, shared)

    def lookup_weights(self) -> dict[str, Tensor]:
        """What the lookups add to `model`'s state_dict."""
        return {f"{lookup.table.module}.rows": lookup.rows.detach() for lookup in self.lookups}

    def with_places(self, x: Array, ids: Sequence[Array]) -> Array:
        """The inputs `x`, stacked with the place of each id's row in tables that hold the rows `ids`, in order."""
        return np.stack([x, *(np.searchsorted(each, x) for each in ids)], axis=1)

    def forward(self, placed: Tensor) -> Tensor:
        with self.looking_up(placed):
            outputs: Tensor = self.model(placed[:, 0])
        return outputs

    @contextlib.contextmanager
    def looking_up(self, placed: Tensor) -> Iterator[None]:
        """Within this, `model` can be called on these examples' own inputs."""
        for layer, lookup in enumerate(self.lookups, 1):
            cells = placed if lookup.table.columns is None else placed[..., list(lookup.table.columns)]
            ids, order = cells[:, 0].reshape(-1).sort()
            lookup.known = ids, cells[:, layer].reshape(-1).gather(0, order)
        try:
            yield
        finally:
            for lookup in self.lookups:
                lookup.known = None


def _replace(model: nn.Module, table: EmbeddingTable) -> Lookup:
    embedding = model.get_submodule(table.module)
    assert isinstance(embedding, nn.Embedding)
    users = [name for name, each in model.named_parameters(remove_duplicate=False) if each is embedding.weight]
    if users != [table.parameter]:
        raise InputError(
            f"server.tables: {' and '.join(users)} are one tensor, and a client has only some of its rows. "
            f"Untie them, or remove {table.module} from the list."
        )
    if embedding.max_norm is not None or embedding.scale_grad_by_freq:
        raise InputError(
            f"server.tables: {table.module} uses max_norm or scale_grad_by_freq, which shards do not apply. "
            "Drop that, or remove it from the list."
        )
    lookup = Lookup(table, embedding.padding_idx)
    model.set_submodule(table.module, lookup)
    return lookup
