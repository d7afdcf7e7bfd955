"""Refusing rows that were given for the server, if they are copies of rows that models are scored on."""

import hashlib
import json

import numpy as np

from fedloom.core.errors import InputError
from fedloom.core.numeric import Array
from fedloom.data.dataset import Rows
from fedloom.data.ragged import is_ragged
from fedloom.data.splits import ClientRows, Splits

_TOO_UNLIKELY = 1e-4
"""Matches that chance would give less often than this are taken for copies."""


def refuse_overlap(source: Rows, rows: Array, seen: Splits, unseen: Splits) -> None:
    """Raise InputError if these rows of the server's have more of the held-out inputs than chance explains.

    Inputs with few possible values repeat honestly. The training rows show how often: an honest server row is
    as likely as one of them to have a held-out input that no other training row has.
    """
    dtype = np.result_type(source.x, seen.train.source.x, seen.test.source.x)

    def keys_of(*splits: ClientRows) -> Array:
        return np.concatenate([_keys(split.source.x, split.rows, dtype) for split in splits])

    servers = _keys(source.x, rows, dtype)
    trained = keys_of(seen.train)
    held_out = {
        "test rows": keys_of(seen.test),
        "validation rows": keys_of(seen.validation),
        "rows of the unseen clients": keys_of(*unseen),
    }
    scored = np.concatenate(list(held_out.values()))
    is_suspect = np.isin(servers, scored) & ~np.isin(servers, trained)
    suspects = np.unique(servers[is_suspect])
    if not len(suspects) or _could_be_chance(len(suspects), servers, trained, scored):
        return
    places = " and ".join(name for name, keys in held_out.items() if np.isin(suspects, keys).any())
    raise InputError(
        f"The server would learn from rows that models are scored on: {is_suspect.sum():,} of its {len(rows):,} rows "
        f"are among the {places}, such as its row {rows[is_suspect][0]:,}. "
        "Give it other rows, or only data.server.examples, which draws them from the training rows."
    )


def _could_be_chance(matches: int, servers: Array, trained: Array, scored: Array) -> bool:
    """Whether the server's matches with the scored inputs are in proportion to those of the training rows."""
    from scipy.special import bdtrc

    everything = np.concatenate([trained, scored])
    if len(np.unique(everything)) == len(everything):
        return False
    chance_that_all_match = np.isin(trained, scored).mean() ** len(servers)
    if np.isin(servers, scored).all() and chance_that_all_match < _TOO_UNLIKELY:
        return False
    inputs, counts = np.unique(trained, return_counts=True)
    honest_matches = np.isin(inputs[counts == 1], scored).sum()
    servers_share = len(servers) / (len(servers) + len(trained))
    return bool(bdtrc(matches - 1, matches + honest_matches, servers_share) >= _TOO_UNLIKELY)


def _keys(x: Array, rows: Array, dtype: np.dtype) -> Array:
    """A hash of each of these rows' inputs."""
    if is_ragged(x):
        contents = (json.dumps(x[row]).encode() for row in rows)
    else:
        contents = (np.asarray(x[row], dtype).tobytes() for row in rows)
    hashes = (hashlib.blake2b(content, digest_size=8).digest() for content in contents)
    return np.frombuffer(b"".join(hashes), np.uint64)
