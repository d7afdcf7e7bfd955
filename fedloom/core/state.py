"""All of a run's state, as one value. A checkpoint is this value between two rounds."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fedloom.core.messages import ClientTask
from fedloom.core.numeric import Array


class UploadRow(NamedTuple):
    """A row of the uploads table.

    The outcome is applied, dropped, discarded (late or unused) or rejected (not finite).
    """

    client: int
    sent_round: int
    sent_time_s: float
    round: int
    time_s: float
    staleness: int
    outcome: str


@dataclass
class Round:
    """What has happened so far in one round."""

    number: int
    opened_us: int
    started_us: int | None = None
    """When its clients were sent their tasks. It may have had to wait for enough of them."""
    draws: int = 0
    """How many random selections of clients it has made."""
    sent: Counter[int] = field(default_factory=Counter)
    """How many tasks it has sent each client."""
    client_weights: dict[int, float] = field(default_factory=dict)
    """What each of those clients counts for."""
    expected_uploads: int = 0
    """How many tasks it has sent, less those that dropped out or were rejected."""
    fresh_uploads: int = 0
    """How many of its own tasks have brought a usable upload."""
    usable_uploads: int = 0
    """How many usable uploads it has had, those of earlier rounds' tasks included."""
    uploads: list[UploadRow] = field(default_factory=list)
    epochs: list[float] = field(default_factory=list)
    """The local epochs of each of `uploads`."""
    metrics: dict[str, float] = field(default_factory=dict)
    """The training loss and the clients' own metrics, over the applied uploads, once the round has closed."""
    added: Counter[int] = field(default_factory=Counter)
    """How many of each client's updates the strategy has added to the aggregate."""
    added_weight: float = 0.0
    """The total weight of the updates that were added to its aggregate."""
    sums: defaultdict[Any, Any] = field(default_factory=lambda: defaultdict(float))
    """What the strategy adds up over its uploads."""
    aggregate: Array | None = None
    server_steps: int = 0
    """How many times the model has changed. A round without a step is skipped."""
    replaced: bool = False
    """Whether the strategy set the weights and buffers outright."""


@dataclass(frozen=True, eq=False)
class Cohort:
    """Tasks that one worker trains together. Their results are only a cache: a resumed run trains them again."""

    tasks: tuple[ClientTask, ...]


@dataclass
class Totals:
    """Counts since the run began."""

    bytes_up: int = 0
    bytes_down: int = 0
    client_epochs: float = 0
    wasted_epochs: float = 0
    uploads_applied: int = 0
    uploads_dropped: int = 0
    uploads_rejected: int = 0
    uploads_discarded: int = 0
    rounds_skipped: int = 0
    participants: int = 0
    staleness_sum: int = 0
    staleness_max: int = 0


@dataclass
class RunState:
    """All that a run needs in order to go on, beside its options and its clients' states."""

    weights: Array
    """The global model's. Empty where the workers hold the model in shards."""
    buffers: Array
    applied: Array
    """How many of each client's uploads were applied."""
    pipeline: dict[str, Any]
    """What the stages keep between rounds."""
    round: int = 0
    """How many rounds have closed."""
    time_us: int = 0
    last_sent_us: int = -1
    in_flight: dict[int, ClientTask] = field(default_factory=dict)
    """The tasks that were sent and are not yet due, by client."""
    cohorts: dict[int, Cohort] = field(default_factory=dict)
    """The cohort of each task in flight that has begun to train, by client."""
    optimizer: dict[str, Any] = field(default_factory=dict)
    """The server optimizer's state."""
    totals: Totals = field(default_factory=Totals)
    rejected_in_a_row: int = 0
    suspect_since_us: int | None = None
    """When so many uploads in a row had been rejected that the run may have diverged."""
    divergence: str | None = None
    """Why the run has diverged, if it has."""
    last_row: dict[str, float] = field(default_factory=dict)
    """The latest row of the history."""
    client_accuracy: Array | None = None
    personal_scores: dict[str, Array] = field(default_factory=dict)
    """The latest score of each client's personal model, by its column in the clients table."""
    head: list[str] | None = None
    """The names of the head's tensors. None in formats 1 and 2."""
    strategy: dict[str, Any] = field(default_factory=dict)
    """The strategy's attributes. Like `clients`, it is filled in only for a checkpoint."""
    clients: Any = None
    """Where each client's state lies in the store."""
    current_round: Round = field(init=False)
    """The round that is open, or was last. A checkpoint does not need it."""

    def __post_init__(self) -> None:
        self.open_round()

    def open_round(self) -> None:
        self.current_round = Round(self.round + 1, self.time_us)
