"""When clients are sent work, and what an upload does to the model."""

from typing import Annotated, Literal

from pydantic import Field

from fedloom.options.base import Choice, Options, Python


class StrategyOptions(Options):
    min_participants: int = Field(
        1, ge=1, description="With fewer clients available a round waits; with fewer uploads it is skipped."
    )


class FedAvg(StrategyOptions):
    """Synchronous rounds; the model becomes the mean of the replies (McMahan et al. 2017)."""

    type: Literal["FedAvg"] = "FedAvg"
    fraction_of_clients_per_round: float = Field(
        0.1, gt=0, le=1, description="C: the share asked each round."
    )
    average_over: Literal["replied", "all"] = Field(
        "replied", description="With all, a client that did not reply counts as an unchanged model."
    )
    over_selection: float = Field(
        1.0,
        ge=1,
        description="Ask this many times the clients needed, such as 1.3, and keep the first to reply.",
    )
    deadline_ms: float | None = Field(
        None, gt=0, description="End a round after this long, whoever is missing."
    )


class Centralized(Options):
    """One client with all the data: the upper baseline."""

    type: Literal["Centralized"] = "Centralized"


class PythonStrategy(Python):
    """Your own fedloom.Strategy, from `factory(**args)`."""

    type: Literal["python"] = "python"


AnyStrategy = Annotated[Centralized | PythonStrategy | FedAvg, Choice("FedAvg")]
