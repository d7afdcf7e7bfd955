"""Saving and restoring the state of a strategy or a selection: all its attributes, so that none can be forgotten."""

import functools
import inspect
from collections import deque
from typing import Any

from fedloom.algorithms.server.base import Strategy
from fedloom.algorithms.server.schedules import Schedule
from fedloom.algorithms.server.selection import Selection
from fedloom.core.errors import InputError
from fedloom.core.options import Options
from fedloom.engine.codec import SCHEDULES, encode


def attributes_of(owner: Strategy | Selection) -> dict[str, Any]:
    """The attributes to checkpoint: all but functions and options, which the factory makes again."""
    attributes = {}
    for name, value in vars(owner).items():
        if inspect.isroutine(value) or isinstance(value, functools.partial | type | Options):
            continue
        if isinstance(value, Schedule) and type(value) not in SCHEDULES:
            continue
        value = dict(value) if isinstance(value, dict) else list(value) if isinstance(value, deque) else value
        try:
            encode(value)
        except TypeError as error:
            kind, source = ("strategy", "server") if isinstance(owner, Strategy) else ("selection", "pool")
            raise InputError(
                f"The {kind}'s attribute '{name}' cannot be checkpointed: {error}. Keep numbers, text and arrays, "
                f"in lists, tuples, sets and dicts; draw random numbers from {source}.random."
            ) from None
        attributes[name] = value
    return attributes


def restore_attributes(owner: Strategy | Selection, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        # Refilled in place, a defaultdict keeps its factory and a deque its length.
        fresh = vars(owner).get(name)
        if isinstance(fresh, dict) and isinstance(value, dict):
            fresh.clear()
            fresh.update(value)
        elif isinstance(fresh, deque) and isinstance(value, list):
            fresh.clear()
            fresh.extend(value)
        else:
            setattr(owner, name, value)
