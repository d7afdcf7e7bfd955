"""Options and their values, written briefly for the names of runs and for tables."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from fedloom.core import live


def short_names(options: Collection[str]) -> dict[str, str]:
    """The shortest ending of each dotted name that no other has. A `type` goes by its section's name."""
    paths = {option: option.removesuffix(".type").split(".") for option in options}

    def shortest(path: list[str]) -> str:
        others = [other for other in paths.values() if other != path]
        for length in range(1, len(path)):
            if all(other[-length:] != path[-length:] for other in others):
                return ".".join(path[-length:])
        return ".".join(path)

    return {option: shortest(path) for option, path in paths.items()}


def show_value(value: Any) -> str:
    """A value of an option on one line, such as FedAsync(alpha=0.6)."""
    if isinstance(value, Mapping):
        fields = ", ".join(f"{key}={show_value(inner)}" for key, inner in value.items() if key != "type")
        tag = show_value(value["type"]) if "type" in value else ""
        return f"{tag}({fields})" if fields or not tag else tag
    if isinstance(value, list):
        return f"[{', '.join(map(show_value, value))}]"
    if isinstance(value, str) and value.isprintable():
        return str(live.label(value))
    return json.dumps(value, default=str)
