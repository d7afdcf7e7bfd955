"""Partitions, which assign each example to a client and leave no client empty."""

import numpy as np

from fedloom.core.errors import InputError
from fedloom.core.numeric import Array
from fedloom.data import partition_options as options

BY_SIZE = (options.Iid, options.Zipf, options.Quantity)
"""The partitions that need no classes."""


def partition(how: options.Partition, labels: Array, rng: np.random.Generator) -> Array:
    """Each example's client. The partitions in BY_SIZE use only the length of `labels`."""
    assert not isinstance(how, options.Natural | options.Listed)
    examples = len(labels)
    clients = how.clients or len(np.unique(labels))
    if clients > examples:
        raise InputError(
            f"data.partition.clients: {clients:,} clients cannot share {examples:,} examples. Use at most {examples:,}."
        )
    if isinstance(how, options.Dirichlet | options.Quantity) and clients * how.min_examples > examples:
        raise InputError(
            f"data.partition.min_examples: {clients:,} clients with {how.min_examples:,} each need more than the "
            f"{examples:,} examples. Use at most {examples // clients:,}, or fewer clients."
        )

    order = rng.permutation(examples)
    if not isinstance(how, BY_SIZE):
        order = order[np.argsort(labels[order], kind="stable")]
    match how:
        case options.Iid():
            assigned = _repeat_indices(_apportion(examples, np.ones(clients)))
        case options.Zipf():
            assigned = _repeat_indices(_apportion(examples, np.arange(1.0, clients + 1) ** -how.skew))
        case options.Quantity():
            shares = rng.dirichlet(np.full(clients, how.alpha))
            reserved = how.min_examples - 1
            assigned = _repeat_indices(_apportion(examples - clients * reserved, shares) + reserved)
        case options.Classes():
            assigned = _classes(_class_sizes(labels), how, rng)
        case options.ByLabel():
            assigned = _by_label(_class_sizes(labels), clients)
        case options.Dirichlet():
            assigned = _dirichlet(_class_sizes(labels), how, rng)
        case options.LabelShards():
            _check_shards(examples, clients, how.shards_per_client)
            assigned = _shards(examples, np.full(clients, how.shards_per_client), rng)
        case options.UnbalancedShards():
            shards = rng.integers(1, min(how.max_shards_per_client, examples), size=clients, endpoint=True)
            if shards.sum() > examples:
                shards = _apportion(examples, shards)
            assigned = _shards(examples, shards, rng)

    owners = np.empty(examples, np.int64)
    owners[order] = assigned
    return owners


def ranks(sizes: Array) -> Array:
    """Each row's index within its group, for groups of these sizes laid end to end."""
    return np.asarray(np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes))


def _repeat_indices(sizes: Array) -> Array:
    return np.repeat(np.arange(len(sizes)), sizes)


def _class_sizes(labels: Array) -> Array:
    return np.unique(labels, return_counts=True)[1]


def _apportion(total: int, weights: Array) -> Array:
    """Whole numbers that sum to `total`: one each, and the rest by largest remainder."""
    shares = (total - len(weights)) * (weights / weights.sum())
    sizes: Array = np.floor(shares).astype(np.int64)
    left = total - len(weights) - sizes.sum()
    by_remainder = np.argsort(sizes - shares, kind="stable")
    sizes[by_remainder[:left]] += 1
    return sizes + 1


def _check_shards(examples: int, clients: int, each: int) -> None:
    if clients * each > examples:
        raise InputError(
            f"data.partition: {clients:,} clients with {each:,} shards each need more than the {examples:,} "
            "examples. Lower clients or shards_per_client."
        )


def _shards(examples: int, shards_per_client: Array, rng: np.random.Generator) -> Array:
    owners = rng.permutation(_repeat_indices(shards_per_client))
    return np.repeat(owners, _apportion(examples, np.ones(len(owners))))


def _by_label(class_sizes: Array, clients: int) -> Array:
    if clients <= len(class_sizes):
        return np.repeat(_repeat_indices(_apportion(len(class_sizes), np.ones(clients))), class_sizes)
    # Weighing a class by the examples beyond its first never gives it more clients than examples.
    holders = _apportion(clients, class_sizes - 1)
    sizes = [_apportion(size, np.ones(count)) for size, count in zip(class_sizes, holders, strict=True)]
    return _repeat_indices(np.concatenate(sizes))


def _classes(class_sizes: Array, how: options.Classes, rng: np.random.Generator) -> Array:
    classes = len(class_sizes)
    clients = how.clients
    each = how.classes_per_client
    room = np.minimum(class_sizes, clients)  # how many holders a class can have
    if clients * each < classes:
        raise InputError(
            f"data.partition: {clients:,} clients with {each:,} each cannot hold all {classes:,} classes. "
            "Raise clients or classes_per_client."
        )
    if clients * each > room.sum():
        raise InputError(
            f"data.partition: {class_sizes.sum():,} examples in {classes:,} classes cannot give {clients:,} clients "
            f"{each:,} different classes each. Lower clients or classes_per_client."
        )
    # Every class gets a first holder, then a second, and so on while it has room.
    places = np.lexsort((rng.random(room.sum()), ranks(room)))[: clients * each]
    holders = np.bincount(_repeat_indices(room)[places])
    # Taking the classes that lack most holders never leaves a later client without enough different ones.
    lacking = holders.copy()
    chosen = np.empty((clients, each), np.int64)
    for client in rng.permutation(clients):
        chosen[client] = np.argsort(rng.random(classes) - lacking)[:each]
        lacking[chosen[client]] -= 1
    sizes = [_apportion(size, np.ones(count)) for size, count in zip(class_sizes, holders, strict=True)]
    return np.repeat(np.argsort(chosen.ravel(), kind="stable") // each, np.concatenate(sizes))


def _dirichlet(class_sizes: Array, how: options.Dirichlet, rng: np.random.Generator) -> Array:
    sizes = np.zeros(how.clients, np.int64)
    dealt = []
    full_size = class_sizes.sum() / how.clients if how.balanced else np.inf
    for size in class_sizes:
        takers = np.flatnonzero(sizes < full_size)
        counts = rng.multinomial(size, rng.dirichlet(np.full(len(takers), how.alpha)))
        sizes[takers] += counts
        dealt.append(np.repeat(takers, counts))
    owners = np.concatenate(dealt)
    # Redrawing until no client is too small may never end, so the largest clients each give up examples.
    short = _repeat_indices(np.maximum(how.min_examples - sizes, 0))
    by_client = np.lexsort((rng.random(len(owners)), owners))
    given_up = np.argsort(-ranks(sizes), kind="stable")[: len(short)]
    owners[by_client[given_up]] = short
    return owners
