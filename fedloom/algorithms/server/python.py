"""A user's own strategy."""

import dis
import inspect
from collections.abc import Callable, Collection, Iterator
from typing import Literal

from pydantic import Field

from fedloom.algorithms.server.base import Strategy
from fedloom.algorithms.server.options import AveragingOptions
from fedloom.algorithms.server.schedules import Schedule
from fedloom.core import user_code
from fedloom.core.errors import InputError
from fedloom.core.options import Python, Unused
from fedloom.training.options import ServerTrainChanges

_OF_FEDAVG = tuple(f"strategy.{name}" for name in AveragingOptions.model_fields if name != "selection")
_OWN_MODELS = "evaluation.own_models_on_all_rows"


class PythonStrategyOptions(AveragingOptions, Python):
    """Your own fedloom.Strategy, from `factory(**args)`. If it sets no schedule, it takes FedAvg's options."""

    type: Literal["python"] = "python"

    train: ServerTrainChanges | None = Field(
        None,
        title="Train",
        description="Changes to the strategy's `server_train`, or else to the clients' `train`.",
    )

    # What it may turn out to be. The run is checked again once the strategy is built.
    traits = ("own models", "reads the head", "runs on shards", "steps by the mean")

    def unused(self) -> Iterator[Unused]:
        yield from ()  # All depends on whose the schedule is.

    def unused_by_code(self, changed: Collection[str]) -> Iterator[Unused]:
        if not any(name in changed for name in (*_OF_FEDAVG, _OWN_MODELS)):
            return
        strategy = self._make()
        if getattr(strategy.own_models, "__func__", None) is Strategy.own_models:
            yield Unused((_OWN_MODELS,), "your strategy has no own_models")
        if _has_own_schedule(strategy):
            yield Unused(_OF_FEDAVG, "your strategy sets its own schedule")
        else:
            yield from super().unused()

    def build(self) -> Strategy:
        strategy = self._make()
        return strategy if _has_own_schedule(strategy) else self.apply_to(strategy)

    def _make(self) -> Strategy:
        strategy = user_code.make(Strategy, self.factory, self.args)
        if not isinstance(strategy.schedule, Schedule):
            raise InputError(
                f"{self.factory}: its schedule must be one of fedloom.InRounds(), ByQuorum(), OnTick() and Always(), "
                f"not {strategy.schedule!r}."
            )
        return strategy


def _has_own_schedule(strategy: Strategy) -> bool:
    return strategy.schedule is not Strategy.schedule or _replaces_schedule(strategy.on_start)


def _replaces_schedule(hook: Callable[..., None]) -> bool:
    """Whether a hook assigns a schedule without reading the one before. It cannot be run yet: there is no server."""
    uses = {each.opname for each in dis.get_instructions(inspect.unwrap(hook)) if each.argval == "schedule"}
    return uses == {"STORE_ATTR"}
