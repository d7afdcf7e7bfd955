"""A source's examples, before they are partitioned among clients."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedloom.core.errors import first_few
from fedloom.core.numeric import Array
from fedloom.data.kinds import KINDS, Kind, TaskType
from fedloom.data.target_form import TargetForm


@dataclass(frozen=True)
class Data:
    """A data set of your own, as the factory of a `python` source returns it. Arrays may be NumPy's, tensors or lists.

    Unless `task` is given, y tells it. Integers, strings or one-hot rows mean classification, other rows of 0 and 1
    mean several labels, other floats mean regression, and a row of ids in the shape of x means next-token prediction.

    Attributes:
        train: (x, y) with a row per example, a torch Dataset of such pairs, or a list or dict of a Dataset per client.
        test: The test rows, likewise. Without them, `data.test_split` of each client's rows is held out.
        clients: Each training row's client, as a number or a name.
        test_clients: Each test row's client.
        labels: The name of each class.
        vocabulary: How many ids there are, where x holds ids for an embedding.
        task: What y is, where it could be read in two ways: classification, multi_label, regression or next_token.
        scale_pixels: Whether x holds integers from 0 to 255 that a model is to get divided by 255. By default, no.
        server: The server's own rows: (x, y), a torch Dataset of such pairs, or x alone for rows without labels.
    """

    train: Any
    test: Any = None
    clients: Any = None
    test_clients: Any = None
    labels: Sequence[str] | None = None
    vocabulary: int | None = None
    task: TaskType | None = None
    scale_pixels: bool | None = None
    server: Any = None


@dataclass(frozen=True)
class Rows:
    """A source's training or test examples: their inputs, their targets and their users."""

    x: Array
    y: Array
    users: Array | None = None
    """Each row's user, counted from 0. In test rows, -1 is a user who does not train."""
    groups: Array | None = None
    """What a partition by label takes as each row's label, where y holds no classes."""

    def __len__(self) -> int:
        return len(self.y)

    def incomplete(self) -> Array:
        """A mask of the rows that hold NaN or infinity."""
        mask = np.zeros(len(self), bool)
        for array in self.x, self.y:
            if array.dtype.kind == "f" and array.size:
                axes = tuple(range(1, array.ndim))
                mask |= ~np.isfinite(array.min(axes)) | ~np.isfinite(array.max(axes))
        return mask


@dataclass(frozen=True)
class ServerRows:
    """Rows that were given for the server, apart from the training rows. Without labels, their y means nothing."""

    rows: Rows
    is_labelled: bool


@dataclass(frozen=True)
class Encoding:
    """The function that turns a source's x or y into the stored one, with its description for the saved model."""

    preprocessing: dict[str, Any]
    apply: Callable[[Array], Array] = lambda x: x
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class Dataset:
    """The examples that a reader returns. Each user has at least one training row."""

    train: Rows
    test: Rows | None = None
    task: TaskType = "classification"
    labels: Sequence[str] = ()
    user_names: Sequence[str] = ()
    vocabulary: int | None = None
    divisor: float = 1.0
    encoding: Encoding | Callable[[Array], Encoding] = Encoding({"type": "array"})
    """An encoding, or a function that fits one to the indices of the training rows."""
    overlap: int = 0
    """How many of a user's following rows share text with a row."""
    notes: Sequence[str] = ()
    target_form: TargetForm = field(default_factory=TargetForm)
    server: ServerRows | None = None

    @property
    def kind(self) -> Kind:
        return KINDS[self.task]


def numbered(count: int) -> list[str]:
    """Names for classes that have only numbers."""
    return [str(label) for label in range(count)]


class ArrayBuilder:
    """An array that is built block by block. It grows in place, where joining a list would need twice the memory."""

    def __init__(self) -> None:
        self._bytes = bytearray()
        self.empty: Array = np.empty(0)
        """An array of no rows, with their dtype and shape."""
        self.rows = 0

    def append(self, block: Array) -> None:
        if not self.rows:
            self.empty = np.empty_like(block[:0])
        assert (block.dtype, block.shape[1:]) == (self.empty.dtype, self.empty.shape[1:])
        self._bytes += np.ascontiguousarray(block).reshape(-1).view(np.uint8).data
        self.rows += len(block)

    def array(self) -> Array:
        return np.frombuffer(self._bytes, self.empty.dtype).reshape(self.rows, *self.empty.shape[1:])


def lookalikes(values: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Pairs that differ only in case, spacing, leading zeros or a full stop: probably one value, typed twice."""
    seen: dict[str, str] = {}
    for value in filter(None, values):
        key = "".join(value.casefold().split()).rstrip(".").lstrip("0")
        first = seen.setdefault(key, value)
        if first != value:
            yield first, value


def lookalike_notes(names: Sequence[str], role: str) -> list[str]:
    """A note on names that are probably one, such as Anna and ANNA, but are taken as two."""
    pairs = first_few(f"{first!r} and {second!r}" for first, second in lookalikes(names))
    if not pairs:
        return []
    return [f"These look alike, but are kept apart as {role}: {pairs}. To join them, spell them alike."]
