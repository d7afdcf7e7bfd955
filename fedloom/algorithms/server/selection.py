"""Client selection: which of the free clients get the tasks that a schedule sends."""

import math
from collections.abc import Callable, Iterable
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from fedloom.core import user_code
from fedloom.core.errors import InputError
from fedloom.core.numeric import Array, read_only
from fedloom.core.options import Choice, Conflict, Options, Python
from fedloom.devices.clock import Clock


class Pool:
    """The clients that could be sent a task now: those that are available and not busy.

    `client in pool` and `len(pool)` work. Only `clients` takes time in proportion to the population.

    Attributes:
        round: The current round's number.
        time_s: The simulated time.
        examples: Every client's number of training rows, be it in the pool or not.
        uploads_applied: How many of every client's uploads the earlier rounds have applied.
    """

    def __init__(
        self, clock: Clock, duration_us: Callable[[int], int], losses: Callable[[list[int]], list[float]]
    ) -> None:
        self._clock = clock
        self._duration_us = duration_us
        self._losses = losses
        self.round = clock.round.number
        self.time_s = clock.now_us / 1e6
        self.examples = read_only(clock.examples.view())
        self.uploads_applied = read_only(clock.state.applied.view())

    def __len__(self) -> int:
        return self._clock.free()

    def __contains__(self, client: object) -> bool:
        return isinstance(client, int | np.integer) and self._clock.is_free(int(client))

    def clients(self) -> Array:
        """The numbers of all the pool's clients, in order."""
        return self._clock.free_clients()

    def uniform(self, count: int) -> list[int]:
        """Draw up to `count` clients of the pool, each as likely as any other."""
        return self._clock.draw(count)

    def by_size(self, count: int) -> list[int]:
        """Draw up to `count` clients of the pool, one after another in proportion to their examples."""
        return self._clock.draw_by_size(count)

    def losses(self, clients: Iterable[int]) -> list[float]:
        """Ask these `clients` for the global model's mean loss on their training rows. Each downloads the model."""
        return self._losses(self._checked(clients))

    def duration_s(self, client: int) -> float:
        """How long a task of the `client` would take, with the work that `train` gives."""
        return self._duration_us(client) / 1e6

    def random(self) -> np.random.Generator:
        """A new generator, keyed by the seed, the round and the number of draws that it has made."""
        return self._clock.random()

    def _checked(self, clients: Iterable[int]) -> list[int]:
        """The clients as a list of ints. One that is not in the pool is an error."""
        listed = list(clients)
        for client in listed:
            if client not in self:
                raise InputError(f"strategy.selection: {client!r} is not a client that is free in round {self.round}.")
        return list(map(int, listed))


class Selection:
    """A way to choose clients. Override `choose`. Its attributes are checkpointed, as a strategy's are."""

    def choose(self, pool: Pool, count: int) -> Iterable[int]:
        """Return from one to `count` different clients of the `pool`, which holds at least that many."""
        return pool.uniform(count)


class Uniform(Options):
    """Every free client is as likely as any other."""

    type: Literal["uniform"] = "uniform"

    def build(self) -> None:
        return None


class BySize(Options, Selection):
    """Clients are drawn in proportion to their examples, without replacement."""

    type: Literal["by_size"] = "by_size"

    def build(self) -> Selection:
        return self

    def choose(self, pool: Pool, count: int) -> list[int]:
        return pool.by_size(count)


class PowerOfChoice(Options, Selection):
    """Candidates are drawn by size, and those with the highest loss are taken (Cho et al. 2022)."""

    type: Literal["power_of_choice"] = "power_of_choice"
    candidates: int | None = Field(
        None, ge=1, description="d: how many are asked for their loss. Default: twice those needed; never fewer."
    )

    conflicts = (
        Conflict("type", ("privacy", "secure aggregation"), "each candidate sends its exact loss"),
        Conflict("type", ("server.shards",), "each candidate downloads the whole model"),
    )

    def build(self) -> Selection:
        return self

    def choose(self, pool: Pool, count: int) -> list[int]:
        candidates = pool.by_size(max(self.candidates or 2 * count, count))
        # A client whose loss is not finite comes last, since its upload would only be rejected.
        losses = [loss if math.isfinite(loss) else -math.inf for loss in pool.losses(candidates)]
        loss_of = dict(zip(candidates, losses, strict=True))
        return sorted(candidates, key=loss_of.__getitem__, reverse=True)[:count]


class PythonSelection(Python):
    """Your own fedloom.Selection, from `factory(**args)`."""

    type: Literal["python"] = "python"

    def build(self) -> Selection:
        return user_code.make(Selection, self.factory, self.args)


AnySelection = Annotated[Uniform | BySize | PowerOfChoice | PythonSelection, Choice("uniform")]
