"""Decentralized training, as in DISCO, and in Lian et al. 2017, "Can Decentralized Algorithms Outperform
Centralized Algorithms?". Each peer trains its own model, and then

w_i ← Σ_j W_ij w_j        W_ij = 1 / (1 + max(d_i, d_j)) for neighbours, and W_ii is what is left of 1

These are the Metropolis–Hastings weights. A peer that misses a round keeps its model, and its neighbours keep
the weight that they would have given it. So W stays symmetric, and mixing never moves the peers' mean.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

from pydantic import Field

from fedloom.aggregation.aggregators import BufferMean
from fedloom.algorithms.server.base import PEERS, Strategy
from fedloom.algorithms.server.options import (
    COUNTS_CLIENTS_ALIKE,
    HAS_NO_SERVER,
    NO_SERVER_STEP,
    OTHER_THAN_THE_MEAN,
    ParticipantOptions,
)
from fedloom.algorithms.server.peers import Peers, mix
from fedloom.algorithms.server.topologies import Complete, EdgeList, Topology, neighbours_in
from fedloom.core.messages import FlatModel
from fedloom.core.options import Conflict, Unused

if TYPE_CHECKING:
    from fedloom.algorithms.server.server import Server
    from fedloom.algorithms.server.upload import Upload


class DecentralizedOptions(ParticipantOptions):
    """No server: each peer trains its own model, then averages it with its neighbours'."""

    type: Literal["Decentralized"] = "Decentralized"
    topology: Topology = Field(Complete(), description="Who talks to whom.")

    traits = (PEERS, "own models")
    conflicts = (
        *HAS_NO_SERVER,
        Conflict("topology", OTHER_THAN_THE_MEAN, "a rule is run once for all peers, so all must be neighbours"),
        Conflict("topology", ("update.compression",), "neighbours on a graph need whole models"),
    )

    def unused(self) -> Iterator[Unused]:
        yield from super().unused()
        yield from (NO_SERVER_STEP, COUNTS_CLIENTS_ALIKE)
        yield Unused(
            ("aggregation.threshold", "aggregation.neighbours"),
            "peers use additive shares, not a server's pairwise masks",
        )

    def check(self, clients: int) -> None:
        if isinstance(self.topology, EdgeList):
            self.topology.check_connected(clients)

    def build(self) -> Strategy:
        return AllToAll(self) if self.topology.type == "complete" else OnGraph(self)


class OnGraph(Peers):
    """Decentralized training on any graph: each peer mixes its model with its neighbours'."""

    options: DecentralizedOptions

    def on_start(self, server: Server) -> None:
        super().on_start(server)
        self.neighbours = neighbours_in(self.options.topology, server.clients, server.random("topology"))

    def exchange(self, server: Server, trained: dict[int, FlatModel]) -> Iterator[tuple[int, FlatModel]]:
        degrees = list(map(len, self.neighbours))
        for peer, own in trained.items():
            present = (other for other in self.neighbours[peer] if other in trained)
            others = [(trained[other], 1 / (1 + max(degrees[peer], degrees[other]))) for other in present]
            own_share = 1 - sum(share for _, share in others)
            yield peer, mix(server, [(own, own_share), *others])

    def traffic(self, client: int, down: int, up: int) -> tuple[int, int]:
        # Whole models, never compressed updates: a neighbour does not know the model that an update applies to.
        models = len(self.neighbours[client]) * down
        return models, models


class AllToAll(Peers):
    """Decentralized training on the complete graph.

    Every W_ij is 1/K, so one average serves all. It is the run's `aggregation`, which may be robust or secure.
    """

    def on_start(self, server: Server) -> None:
        super().on_start(server)
        self.others = server.clients - 1

    def on_upload(self, server: Server, upload: Upload) -> None:
        super().on_upload(server, upload)
        from_the_mean = upload.delta + (upload.sent_weights - server.weights)
        server.add(dataclasses.replace(upload, delta=from_the_mean))

    def exchange(self, server: Server, trained: dict[int, FlatModel]) -> Iterator[tuple[int, FlatModel]]:
        buffers = BufferMean(server.is_counter)
        for model in trained.values():
            buffers.add(model.buffers, 1.0)
        average = FlatModel(server.weights + server.aggregate(), buffers.result())
        missing = server.clients - len(trained)
        for peer, own in trained.items():
            if missing:
                yield peer, mix(server, [(own, missing), (average, len(trained))])
            else:
                yield peer, average

    def traffic(self, client: int, down: int, up: int) -> tuple[int, int]:
        return self.others * up, self.others * up
