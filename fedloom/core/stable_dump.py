"""Options as JSON for hashing, in a form that stays the same when a later version adds options."""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel

# The options of format 1, in their order, by `section` or `section:type`. Never edit that file: hashes depend on it.
_FORMAT_1: dict[str, list[str]] = json.loads(Path(__file__).with_name("format_1_options.json").read_text())


def stable_dump(options: BaseModel, path: str = "") -> dict[str, Any]:
    """Dump the section at the dotted `path`. An option that format 1 lacked is left out while it has its default."""
    fields = type(options).model_fields
    dumped = options.model_dump(mode="json")
    section = f"{path}:{dumped['type']}" if "type" in dumped else path
    released = _FORMAT_1.get(section, [])
    added = [
        name
        for name in sorted(dumped.keys() - released)
        if name == "type" or getattr(options, name) != fields[name].get_default(call_default_factory=True)
    ]
    prefix = f"{path}." if path else ""
    return {name: _value(getattr(options, name), dumped[name], prefix + name) for name in [*released, *added]}


def _value(value: Any, dumped: Any, path: str) -> Any:
    if isinstance(value, BaseModel):
        return stable_dump(value, path)
    if isinstance(value, dict):
        return {key: _value(inner, dumped[key], path) for key, inner in zip(dumped, value.values(), strict=True)}
    if isinstance(value, list | tuple):
        return [_value(*pair, path) for pair in zip(value, dumped, strict=True)]
    return dumped
