"""A `cached_property` that takes no lock, as Python's does from 3.12 on.

Python 3.11's holds one lock for all instances while it computes. A sweep's cells are built in threads. One may wait for
the global generators inside such a property, while another holds them and waits for the same property of its own run.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

__all__ = ["cached_property"]

if TYPE_CHECKING:
    from functools import cached_property
else:

    class cached_property(functools.cached_property):
        def __init__(self, function: Callable[..., Any]) -> None:
            super().__init__(function)
            self.lock = contextlib.nullcontext()
