"""The schedules, which say when clients are sent work and when a round ends. They keep no state of their own."""

import heapq
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from fedloom.core.errors import InputError
from fedloom.core.messages import ClientTask
from fedloom.core.numeric import ceil_of, floor_of
from fedloom.devices.clock import Clock


@dataclass(frozen=True, kw_only=True)
class Schedule(ABC):
    """The base class of the schedules."""

    min_participants: int = 1

    is_synchronous: ClassVar[bool] = False
    """Whether late uploads are discarded, and the clients' states are committed only as the round ends."""

    @abstractmethod
    def clients_to_send(self, clock: Clock) -> list[int]:
        """The clients to send a task now. It is called as a round opens, and after every event that does not end it."""

    @abstractmethod
    def usual_uploads(self, clients: int) -> int:
        """How many uploads a round takes when nobody fails."""

    @abstractmethod
    def is_over(self, clock: Clock) -> bool: ...

    @abstractmethod
    def alarm_us(self, clock: Clock) -> int | None:
        """A later moment at which to be called again, even if no upload arrives."""

    def accepts(self, task: ClientTask, clock: Clock) -> bool:
        """Whether this task's upload, arriving now, is still wanted."""
        return True

    def expected(self, clock: Clock, untrained: list[ClientTask]) -> list[ClientTask]:
        """The tasks whose uploads will be needed, among the `untrained` ones, which come in order of arrival."""
        return untrained

    @property
    def waits_for_all(self) -> bool:
        """Whether a round takes the upload of every task that it sends, however long that is."""
        return False

    @property
    def fewest_uploads(self) -> int:
        """The fewest usable uploads with which a round is not skipped."""
        return 1

    @property
    def round_is_one_upload(self) -> bool:
        return not isinstance(self, AskingOnce) and self.most_from_one_client == 1

    @property
    def most_from_one_client(self) -> int:
        """The most uploads that one client can make in a round."""
        return 1

    def check(self, clock: Clock, duration_us: Callable[[int], int]) -> None:
        """Refuse what could never end a round with these clients."""
        most = clock.fleet.most_available()
        if not most:
            raise InputError(
                "No client is ever available, so none could reply. Mend the windows in devices.delays.path."
            )
        if self.min_participants > most:
            raise InputError(
                f"strategy.min_participants is {self.min_participants}, but at most {most} of the "
                f"{clock.clients} clients are ever available at once. Lower it."
            )


@dataclass(frozen=True, kw_only=True)
class AskingOnce(Schedule):
    """A schedule whose round asks its clients all at once, as soon as enough of them are free."""

    @abstractmethod
    def choose(self, clock: Clock) -> list[int]: ...

    def clients_to_send(self, clock: Clock) -> list[int]:
        if clock.round.started_us is not None or clock.free() < self.min_participants:
            return []
        clock.round.started_us = clock.now_us
        return self.choose(clock)

    def alarm_us(self, clock: Clock) -> int | None:
        return clock.next_opening_us() if clock.round.started_us is None else None


@dataclass(frozen=True)
class InRounds(AskingOnce):
    """The schedule that asks a share of the clients, and waits for them. An earlier round's upload is discarded.

    Attributes:
        fraction: The share of all clients that a round needs.
        over_selection: A round asks this many times the clients that it needs, and keeps the first to reply.
        deadline_ms: A round ends after this long, whoever is missing.
        min_participants: With fewer clients available, a round waits; with fewer uploads, it is skipped.
    """

    fraction: float = 0.1
    over_selection: float = 1.0
    deadline_ms: float | None = None

    is_synchronous = True

    def __post_init__(self) -> None:
        _require(0 < self.fraction <= 1, "fraction in (0, 1]")
        _require(self.over_selection >= 1, "over_selection of at least 1")

    def usual_uploads(self, clients: int) -> int:
        return max(floor_of(self.fraction, clients), 1)

    def needed(self, clock: Clock) -> int:
        return self.usual_uploads(clock.clients)

    def choose(self, clock: Clock) -> list[int]:
        return clock.select(ceil_of(self.over_selection, self.needed(clock)))

    def is_over(self, clock: Clock) -> bool:
        round = clock.round
        if round.started_us is None:
            return False
        if round.fresh_uploads == round.expected_uploads:
            return True
        if self.over_selection > 1 and round.fresh_uploads >= self.needed(clock):
            return True
        deadline = self._deadline_us(clock)
        return deadline is not None and deadline <= clock.now_us and not clock.upload_is_due

    def alarm_us(self, clock: Clock) -> int | None:
        return self._deadline_us(clock) or super().alarm_us(clock)

    def accepts(self, task: ClientTask, clock: Clock) -> bool:
        return task.sent_round == clock.round.number

    def expected(self, clock: Clock, untrained: list[ClientTask]) -> list[ClientTask]:
        deadline = self._deadline_us(clock)
        wanted = [task for task in untrained if self.accepts(task, clock)]
        if deadline:
            wanted = [task for task in wanted if task.due_us <= deadline]
        if self.over_selection > 1:
            return wanted[: self.needed(clock) - clock.round.fresh_uploads]
        return wanted

    @property
    def waits_for_all(self) -> bool:
        return self.deadline_ms is None and self.over_selection == 1

    @property
    def fewest_uploads(self) -> int:
        return self.min_participants

    def check(self, clock: Clock, duration_us: Callable[[int], int]) -> None:
        super().check(clock, duration_us)
        if self.min_participants > self.needed(clock):
            raise InputError(
                f"strategy.min_participants is {self.min_participants}, but a round takes only "
                f"{self.needed(clock)} of the {clock.clients} clients. Lower it, or raise "
                "strategy.fraction_of_clients_per_round."
            )
        if self.deadline_ms is None:
            return
        deadline_us = microseconds(self.deadline_ms)
        everyone = range(clock.clients)
        in_time = (client for client in everyone if duration_us(client) <= deadline_us)
        if len(list(itertools.islice(in_time, self.min_participants))) < self.min_participants:
            needed_us = heapq.nsmallest(self.min_participants, map(duration_us, everyone))[-1]
            raise InputError(
                f"strategy.deadline_ms is {self.deadline_ms:.12g}, and too few clients can reply in that time. "
                f"It must be at least {needed_us / 1000:.12g}."
            )

    def _deadline_us(self, clock: Clock) -> int | None:
        if self.deadline_ms is None or clock.round.started_us is None:
            return None
        return clock.round.started_us + microseconds(self.deadline_ms)


@dataclass(frozen=True)
class ByPoisson(InRounds):
    """The schedule in which each client joins a round with probability `fraction`. A round of nobody still steps."""

    def choose(self, clock: Clock) -> list[int]:
        return clock.select(int(clock.random().binomial(clock.free(), self.fraction)))

    @property
    def fewest_uploads(self) -> int:
        return 0


@dataclass(frozen=True)
class ByQuorum(AskingOnce):
    """The schedule that asks some clients, and moves on when a share has replied. Late uploads count as they come.

    Attributes:
        clients: How many free clients each round asks.
        fraction: The share of those whose replies end the round.
        min_participants: With fewer clients available, a round waits.
    """

    clients: int = 10
    fraction: float = 0.5

    def __post_init__(self) -> None:
        _require(self.clients >= 1, "at least 1 client")
        _require(0 < self.fraction <= 1, "fraction in (0, 1]")

    def usual_uploads(self, clients: int) -> int:
        return self.clients

    def choose(self, clock: Clock) -> list[int]:
        return clock.select(self.clients)

    def is_over(self, clock: Clock) -> bool:
        round = clock.round
        return round.started_us is not None and round.fresh_uploads >= ceil_of(self.fraction, round.expected_uploads)

    def check(self, clock: Clock, duration_us: Callable[[int], int]) -> None:
        super().check(clock, duration_us)
        _at_most_everyone("number_clients_per_round", self.clients, clock)
        if self.min_participants > self.clients:
            raise InputError(
                f"strategy.min_participants is {self.min_participants}, but a round asks only {self.clients} "
                "clients. Lower it, or raise strategy.number_clients_per_round."
            )


@dataclass(frozen=True)
class OnTick(Schedule):
    """The schedule that sends one free client a task at every tick. Each usable upload is a round.

    Attributes:
        period_ms: The simulated time between two ticks.
        min_participants: With fewer clients available, nobody is sent a task.
    """

    period_ms: float = 100.0

    def __post_init__(self) -> None:
        _require(self.period_ms > 0, "period_ms above 0")

    def usual_uploads(self, clients: int) -> int:
        return 1

    def clients_to_send(self, clock: Clock) -> list[int]:
        # At one instant the uploads come first, and there is one tick however many rounds they close.
        is_tick = clock.now_us % microseconds(self.period_ms) == 0 and clock.state.last_sent_us != clock.now_us
        return clock.select(1) if is_tick and not clock.upload_is_due and self._has_somebody(clock) else []

    def is_over(self, clock: Clock) -> bool:
        return clock.round.usable_uploads > 0

    def alarm_us(self, clock: Clock) -> int | None:
        if not self._has_somebody(clock):
            return clock.next_opening_us()
        period = microseconds(self.period_ms)
        return (clock.now_us // period + 1) * period

    def _has_somebody(self, clock: Clock) -> bool:
        return clock.free() > 0 and clock.available() >= self.min_participants


@dataclass(frozen=True)
class Always(Schedule):
    """The schedule that sends a new task as soon as one ends.

    Attributes:
        concurrency: How many clients are kept busy.
        uploads_per_round: How many usable uploads end a round.
        min_participants: With fewer clients available, nobody is sent a task.
    """

    concurrency: int = 10
    uploads_per_round: int = 1

    def __post_init__(self) -> None:
        _require(min(self.concurrency, self.uploads_per_round) >= 1, "counts of at least 1")

    def usual_uploads(self, clients: int) -> int:
        return self.uploads_per_round

    def clients_to_send(self, clock: Clock) -> list[int]:
        return clock.select(self.concurrency - clock.busy) if clock.available() >= self.min_participants else []

    def is_over(self, clock: Clock) -> bool:
        return clock.round.usable_uploads >= self.uploads_per_round

    def alarm_us(self, clock: Clock) -> int | None:
        return clock.next_opening_us() if clock.busy < self.concurrency else None

    @property
    def most_from_one_client(self) -> int:
        return self.uploads_per_round

    def check(self, clock: Clock, duration_us: Callable[[int], int]) -> None:
        super().check(clock, duration_us)
        _at_most_everyone("concurrency", self.concurrency, clock)


def microseconds(milliseconds: float) -> int:
    return max(round(milliseconds * 1000), 1)


def _require(holds: bool, demand: str) -> None:
    if not holds:
        raise InputError(f"The strategy's schedule needs {demand}.")


def _at_most_everyone(option: str, value: int, clock: Clock) -> None:
    if value > clock.clients:
        raise InputError(f"strategy.{option} is {value}, but there are only {clock.clients} clients. Lower it.")
