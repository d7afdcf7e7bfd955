"""Arrays kept for each client between its tasks: optimizer state, residuals, control variates, own models."""

from collections.abc import Mapping
from typing import Any

from fedloom.numeric import Array
from fedloom.store import Store

Arrays = Mapping[str, Array]


class ClientStates:
    def __init__(self, store: Store | None, snapshot: Any = None) -> None:
        """`store` is the run's own folder, where it has one."""
        self._store = store
        self._arrays: dict[tuple[str, int], Arrays] = snapshot or {}

    def keep_in(self, store: Store) -> None:
        """A new run learns its folder only once MLflow has given it an id, before its first round."""
        self._store = store

    def get(self, owner: str, client: int) -> Arrays:
        return self._arrays.get((owner, client), {})

    def put(self, owner: str, client: int, arrays: Arrays) -> None:
        """Replaces what was kept. The arrays must not change afterwards."""
        if arrays:
            self._arrays[owner, client] = dict(arrays)
        else:
            self._arrays.pop((owner, client), None)

    def snapshot(self) -> Any:
        """What a checkpoint holds of these."""
        return self._arrays
