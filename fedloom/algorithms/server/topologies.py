"""The graphs of decentralized training, which say who talks to whom."""

import itertools
import math
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, NonNegativeInt, model_validator

from fedloom.core.errors import InputError
from fedloom.core.options import Choice, Options


class Complete(Options):
    """Every peer talks to every other."""

    type: Literal["complete"] = "complete"


class Ring(Options):
    """Each peer talks to the one before and the one after."""

    type: Literal["ring"] = "ring"


class Torus(Options):
    """The squarest grid that holds the peers, with its edges wrapped around."""

    type: Literal["torus"] = "torus"


class RandomRegular(Options):
    """A connected random graph in which every peer has as many neighbours."""

    type: Literal["random_regular"] = "random_regular"
    degree: int = Field(4, ge=2, description="Neighbours of each peer.")


class EdgeList(Options):
    """Your own undirected graph."""

    type: Literal["edge_list"] = "edge_list"
    edges: list[list[NonNegativeInt]] = Field(min_length=1, description="Pairs of clients, such as [[0, 1], [1, 2]].")

    @model_validator(mode="after")
    def _are_pairs(self) -> Self:
        for edge in self.edges:
            if len(edge) != 2 or edge[0] == edge[1]:
                raise ValueError(f"each of the edges must be two different clients, not {edge}")
        return self

    def check_connected(self, peers: int) -> None:
        """Raise InputError if some peers would never hear of the others, so that no common model could come about."""
        import networkx as nx  # It is slow to import.

        graph = nx.empty_graph(peers)
        graph.add_edges_from(self.edges)
        cut_off = set(graph) - nx.node_connected_component(graph, 0)
        if cut_off:
            raise InputError(
                f"strategy.topology.edges has no path from client 0 to client {min(cut_off)}, so the peers would be "
                f"{nx.number_connected_components(graph)} groups that never hear from each other. Join them."
            )


Topology = Annotated[Complete | Ring | Torus | RandomRegular | EdgeList, Choice("complete")]


def neighbours_in(topology: Topology, peers: int, random: np.random.Generator) -> list[list[int]]:
    """Each peer's neighbours, in order."""
    import networkx as nx  # It is slow to import.

    match topology:
        case Complete():
            graph = nx.complete_graph(peers)
        case Ring():
            graph = nx.cycle_graph(peers)
        case Torus():
            rows = max(rows for rows in range(1, math.isqrt(peers) + 1) if peers % rows == 0)
            grid = nx.grid_2d_graph(rows, peers // rows, periodic=True)
            graph = nx.convert_node_labels_to_integers(grid, ordering="sorted")
        case RandomRegular(degree=degree):
            if degree >= peers or degree * peers % 2:
                raise InputError(
                    f"strategy.topology.degree is {degree}, and {peers} peers cannot each have that many neighbours. "
                    f"It must be below {peers}{', and even' if peers % 2 else ''}."
                )
            graphs = (nx.random_regular_graph(degree, peers, int(random.integers(2**63))) for _ in itertools.count())
            graph = next(filter(nx.is_connected, graphs))
        case EdgeList(edges=edges):
            highest = max(map(max, edges))
            if highest >= peers:
                raise InputError(
                    f"strategy.topology.edges names client {highest}, but the clients are 0 to {peers - 1}."
                )
            graph = nx.empty_graph(peers)
            graph.add_edges_from(edges)
    return [sorted(set(graph[peer]) - {peer}) for peer in range(peers)]
