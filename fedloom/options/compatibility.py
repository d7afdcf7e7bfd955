"""Which choices compose, and why the others do not."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fedloom.options.experiment import Experiment


def conflicts(options: "Experiment") -> Iterator[str]:
    """A sentence for each mix of options that cannot work."""
    yield from ()
