"""Running a selection: its pool, the check of its answer, and the cost of asking clients for a loss."""

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from fedloom.algorithms.server.selection import Pool, Selection
from fedloom.core.errors import InputError, first_few
from fedloom.core.messages import ClientTask
from fedloom.devices.clock import Clock
from fedloom.engine.hooks import is_users, seeded
from fedloom.model_stores.base import ModelStore
from fedloom.storage.client_states import ClientStates
from fedloom.training.work import PASSES_PER_ROW

_BYTES_OF_A_LOSS = 4


@dataclass
class Selector:
    """A selection as the function that a schedule calls: from a count to the clients, in order."""

    selection: Selection
    clock: Clock
    model_store: ModelStore
    client_states: ClientStates
    duration_us: Callable[[int], int]
    _losses: dict[int, float] = field(default_factory=dict)
    """Those of the clients that the choice in progress has asked."""
    _seeding: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    def __call__(self, count: int) -> list[int]:
        pool = Pool(self.clock, self.duration_us, self._ask_for_losses)
        self._losses = {}
        count = min(count, len(pool))
        if count <= 0:
            return []
        with self._seeding:
            self._seed_globals()
            answer = self.selection.choose(pool, count)
            chosen = pool._checked(answer) if isinstance(answer, Iterable) else []
        if not 1 <= len(set(chosen)) == len(chosen) <= count:
            raise InputError(
                f"strategy.selection must return from 1 to {count} different clients. "
                f"In round {pool.round} it returned {first_few(chosen) or repr(answer)}."
            )
        self._count_questions(set(chosen))
        return sorted(chosen)

    def _seed_globals(self) -> None:
        if is_users(self.selection.choose):
            round = self.clock.round
            seed = self.model_store.context.options.seed
            self._seeding.enter_context(seeded(seed, "choose", round.number, len(self._losses), round.sent.total()))

    def _count_questions(self, chosen: set[int]) -> None:
        """Count the traffic, the work and the time of the clients that were asked for their loss."""
        clock = self.clock
        totals = clock.state.totals
        clock.selecting_us = 0
        for client in self._losses:
            # A chosen client trains the model that it has downloaded, and its task counts that.
            bytes_down = 0 if client in chosen else self.model_store.traffic(client, 1)[0]
            work = int(clock.examples[client]) / PASSES_PER_ROW
            totals.bytes_down += bytes_down
            totals.bytes_up += _BYTES_OF_A_LOSS
            answer_us = clock.fleet.duration_us(client, work, bytes_down, _BYTES_OF_A_LOSS)
            clock.selecting_us = max(clock.selecting_us, answer_us)
        if self._losses:
            totals.client_epochs += len(self._losses) / PASSES_PER_ROW

    def _ask_for_losses(self, clients: list[int]) -> list[float]:
        if self.model_store.context.pipeline.hides_updates:
            raise InputError(
                "strategy.selection asks clients for their loss, which neither noise nor masks would protect. "
                "Choose without it, or remove privacy and secure aggregation."
            )
        if new := [client for client in dict.fromkeys(clients) if client not in self._losses]:
            self._seeding.close()  # A worker in this process needs the global generators meanwhile.
            self._losses.update(zip(new, self.model_store.training_losses(list(map(self._task, new))), strict=True))
            self._seed_globals()
        return [self._losses[client] for client in clients]

    def _task(self, client: int) -> ClientTask:
        state, own = self.clock.state, self.client_states.get("client", client)
        return ClientTask(client, state.weights, state.buffers, state=own, sent_round=self.clock.round.number)
