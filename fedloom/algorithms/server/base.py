"""The public interface of strategies: their base class, and the server and uploads that its hooks are given."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from fedloom.algorithms.server.schedules import InRounds, Schedule
from fedloom.core.large_arrays import snapshot
from fedloom.core.messages import FlatModel
from fedloom.core.numeric import Array, read_only
from fedloom.core.randomness import stream

if TYPE_CHECKING:  # They bring torch, which loading the options must not wait for.
    from fedloom.model_stores.base import ModelStore
    from fedloom.storage.client_states import ClientStates


@dataclass(frozen=True)
class Upload:
    """A client's result, with what a strategy needs to know of the task that it answers."""

    client: int
    delta: Array
    """Δ: the trained weights less those sent, after clipping, noise and compression."""
    sent_weights: Array
    buffers: Array
    weight: float
    """What the strategy's `weight` gave for it: by default the client's number of examples."""
    sent_round: int
    staleness: int
    steps: int
    learning_rate: float
    arrays: Mapping[str, Array] = field(default_factory=dict)
    """What the client gave `task.send`."""

    @property
    def weights(self) -> Array:
        return np.asarray(self.sent_weights + self.delta)


class Server:
    """A strategy's view of the run. The model is one flat, read-only float32 vector of its shared parameters."""

    def __init__(self, model_store: "ModelStore", client_states: "ClientStates", averages_over_all: bool) -> None:
        self._averages_over_all = averages_over_all
        self._model_store, self._state, self._client_states = model_store, model_store.state, client_states
        context = model_store.context
        self._seed = context.options.seed
        self._outbox: dict[int, dict[str, Array]] = {}
        self._forgets = False
        self.train_options = context.options.train
        self.clients = context.shards.clients
        self.client_weights = read_only(context.pipeline.client_weights)
        self.total_weight = float(self.client_weights.sum())
        self.is_counter = context.setup.layout.shared.is_counter
        """For each element of the buffers, whether it is an integer."""

    @property
    def weights(self) -> Array:
        return read_only(self._state.weights)

    @property
    def buffers(self) -> Array:
        return read_only(self._state.buffers)

    @property
    def round(self) -> int:
        return self._state.current_round.number

    @property
    def time_s(self) -> float:
        return self._state.time_us / 1e6

    @property
    def added_weight(self) -> float:
        """The total weight of the updates that this round has added."""
        return self._state.current_round.added_weight

    @property
    def added_uploads(self) -> int:
        """How many usable uploads this round has had."""
        return self._state.current_round.usable_uploads

    @property
    def sums(self) -> defaultdict[Any, Any]:
        """Numbers or arrays for `on_upload` to add to, under any keys. Each round starts with all at zero."""
        return self._state.current_round.sums

    @property
    def _replied_weight(self) -> float:
        """The part of `total_weight` whose uploads count in this round."""
        replied = [row.client for row in self._state.current_round.uploads if row.outcome == "applied"]
        return float(self.client_weights[replied].sum())

    def draw_model(self, draw: int) -> FlatModel:
        """The model as it would start under another seed. Each `draw` gives another."""
        return self._model_store.context.draw_model(int(stream(self._seed, "other models", draw).integers(2**31)))

    def open_rounds(self) -> set[int]:
        """The rounds that still have a client at work."""
        return {task.sent_round for task in self._state.in_flight.values()}

    def add(self, upload: Upload, scale: float = 1.0, weight: float | None = None) -> None:
        """Add scale × Δ to this round's aggregate, by default at the upload's own weight."""
        update = upload.delta if scale == 1 else upload.delta * float(scale)
        weight = upload.weight if weight is None else weight
        self._model_store.add(upload.client, update, weight)
        self._state.current_round.added[upload.client] += bool(weight)

    def aggregate(self, total_weight: float | None = None) -> Array:
        """Combine the added updates by the `aggregation` option. With none, it raises, and the round is skipped.

        `total_weight` is what the weighted sum is divided by, in place of the weight that was added.
        """
        if total_weight is None and self._averages_over_all and self._replied_weight:
            # The strategy's own weights may be on another scale than the clients' default ones.
            total_weight = self.total_weight * (self.added_weight / self._replied_weight)
        return self._model_store.aggregate(total_weight)  # type: ignore[no-any-return]

    def step(self, change: Array) -> None:
        """Move the model by `change`, as one step of the server optimizer."""
        self._model_store.step(change)
        self._state.current_round.server_steps += 1

    def replace(self, weights: Array, buffers: Array) -> None:
        """Set the model outright, where there is no server to step it."""
        self._state.weights, self._state.buffers = np.array(weights, np.float32), np.array(buffers, np.float64)
        self._state.current_round.server_steps += 1
        self._state.current_round.replaced = True

    def recall(self, client: int) -> Mapping[str, Array]:
        """What `remember` last kept for a client; at first, nothing."""
        return {name: read_only(array) for name, array in self._client_states.get("strategy", client).items()}

    def remember(self, client: int, **arrays: Array) -> None:
        """Keep arrays for a client, in place of any before. Unlike attributes, they can outgrow memory."""
        if not self._forgets:
            self._client_states.put("strategy", client, {name: snapshot(each) for name, each in arrays.items()})

    def send(self, client: int, **arrays: Array) -> None:
        """Within `assign`: send arrays beside the model. They arrive in `task.received`, and count as traffic."""
        self._outbox.setdefault(client, {}).update({name: snapshot(each) for name, each in arrays.items()})

    def random(self, purpose: str, client: int = 0) -> np.random.Generator:
        """A generator keyed by the seed, the purpose, this round and the client."""
        return stream(self._seed, f"strategy: {purpose}", self.round, client)

    def _forgetful(self) -> "Server":
        """A view on which `remember` keeps nothing, for a call whose effects must not reach the run."""
        view = copy.copy(self)
        view._outbox = {}
        view._forgets = True
        return view


class Strategy:
    """A server-side algorithm. Set `schedule`, and override `on_upload`, `on_round_end` or both. As is, it is FedAvg.

    Every attribute is checkpointed: numbers, text, arrays and tensors, and lists, tuples, sets and dicts of them.
    """

    schedule: Schedule = InRounds()
    buffer_share = 1.0
    """How far a round moves the model's buffers towards the mean of its uploads'."""
    leads_with_own_models = False
    """Whether nobody uses the global model, so that the headline metrics are the mean over `own_models`."""
    _averages_over_all = False
    """Whether a client that did not reply counts as an unchanged model, as `average_over: all` asks."""
    _reads_uploads = False
    """Whether the strategy must see each upload. If not, the workers can add the updates up, and only sums travel."""

    def __init_subclass__(cls, **arguments: Any) -> None:
        super().__init_subclass__(**arguments)
        cls._reads_uploads = any("on_upload" in vars(base) for base in cls.__mro__[: cls.__mro__.index(Strategy)])

    def on_start(self, server: Server) -> None:
        """Called before the first round, and again on resuming, before the attributes are restored."""

    def assign(self, server: Server, client: int) -> FlatModel:
        """The model that a client is sent."""
        return FlatModel(server.weights, server.buffers)

    def weight(self, server: Server, client: int) -> float:
        """What the client's upload counts for."""
        return float(server.client_weights[client])

    def on_upload(self, server: Server, upload: Upload) -> None:
        """Called for each usable upload. Left as it is, under `InRounds`, the workers do the adding."""
        server.add(upload)

    def on_round_end(self, server: Server) -> None:
        """Called as a round ends, unless it had too few usable uploads."""
        server.step(server.aggregate())

    def metrics(self, server: Server) -> dict[str, float]:
        """More columns for the history."""
        return {}

    def traffic(self, client: int, down: int, up: int) -> tuple[int, int]:
        """A task's bytes down and up, given those of one model and one update."""
        return down, up

    def own_models(self, server: Server) -> Iterator[FlatModel] | None:
        """Each client's model in turn, where clients keep their own."""
        return None


def sums_on_workers(strategy: Strategy) -> bool:
    """Whether the workers add up a round's updates, so that the driver receives only their sum."""
    return strategy.schedule.is_synchronous and not strategy._reads_uploads
