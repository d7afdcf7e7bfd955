"""What happens to an update between a client's training and the server's step."""

from typing import Literal

from pydantic import Field

from fedloom.options.base import Options


class NoAttack(Options):
    """Every client is honest."""

    type: Literal["none"] = "none"


AnyAttack = NoAttack


class UpdateOptions(Options):
    """What a client does to its update before sending it."""


class MeanAggregation(Options):
    """The weighted mean of the updates."""

    type: Literal["mean"] = "mean"
    weighting: Literal["examples", "uniform"] = Field("examples", description="What each client counts for.")


AnyAggregation = MeanAggregation


class NoPrivacy(Options):
    """No differential privacy."""

    type: Literal["none"] = "none"


AnyPrivacy = NoPrivacy
