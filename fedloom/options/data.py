"""Which data, and how it is dealt to the clients."""

from typing import Annotated, Literal

from pydantic import Field

from fedloom.options.base import Choice, Location, Options


class Mnist(Options):
    """Handwritten digits: 60,000 to train on and 10,000 to test."""

    type: Literal["mnist"] = "mnist"
    path: Location | None = Field(None, description="A folder or address to read instead of downloading.")


class LeafSynthetic(Options):
    """LEAF's synthetic classification task. It is generated, so it needs no network."""

    type: Literal["leaf_synthetic"] = "leaf_synthetic"
    users: int = Field(1000, ge=1, description="How many users to generate.")


Source = Annotated[Mnist | LeafSynthetic, Choice("leaf_synthetic")]


class Natural(Options):
    """A client per user of the source."""

    type: Literal["natural"] = "natural"


class Iid(Options):
    """Shuffle, then deal evenly."""

    type: Literal["iid"] = "iid"
    clients: int = Field(100, ge=1, description="How many clients.")


Partition = Annotated[Natural | Iid, Choice("iid")]


class DataOptions(Options):
    """The data set, and how it is dealt to the clients."""

    source: Source = LeafSynthetic()
    partition: Partition | None = Field(
        None, description="By default natural if the source has users, else iid."
    )
    test_split: float = Field(
        0.2, ge=0, lt=1, description="Held out per client, if the source has no test set."
    )
    validation_split: float = Field(0.0, ge=0, lt=1, description="Held out per client, of what is left.")
    seed: int | None = Field(
        None, ge=0, description="Fixes the splits and the partition. Default: the run's."
    )
