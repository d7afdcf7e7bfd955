"""A typed reader of another tool's options, which can list the fields that were never read."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from fedloom.core.errors import InputError, suggestion

T = TypeVar("T")
FILL_IN = "FILL_IN"
"""The placeholder for what the other tool's options do not say."""

_TYPE_NAMES = {
    int: "a whole number",
    float: "a number",
    str: "text",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}


class Fields:
    """One JSON object of the options. `prefix` is its dotted path, for messages."""

    def __init__(self, values: Any, prefix: str = "") -> None:
        if not isinstance(values, Mapping):
            raise InputError(f"{prefix.rstrip('.')} should be an object, not {values!r}.")
        self._values = {key: value for key, value in values.items() if value is not None}
        self._prefix = prefix
        self._read: dict[str, list[Fields]] = {}

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def require(self, key: str, kind: type[T]) -> T:
        if key not in self:
            raise InputError(f"{self._prefix}{key} is missing.")
        value = self._values[key]
        if kind is int and isinstance(value, float) and value.is_integer():
            value = int(value)
        if type(value) is not kind and not (kind is float and type(value) is int):
            raise InputError(f"{self._prefix}{key} should be {_TYPE_NAMES[kind]}, not {value!r}.")
        self._read[key] = []
        return value  # type: ignore[return-value]

    def optional(self, **ours: tuple[str, type]) -> dict[str, Any]:
        """The fields that are present, under our names. Each argument is our_name=(their name, its type)."""
        return {name: self.require(key, kind) for name, (key, kind) in ours.items() if key in self}

    def one_of(self, key: str, *choices: str) -> str:
        value = self.require(key, str)
        match = next((choice for choice in choices if choice.lower() == value.lower()), None)
        if not match:
            raise InputError(f"{self._prefix}{key}: there is no '{value}'. {suggestion(value, choices)}")
        return match

    def section(self, key: str) -> "Fields":
        self._read[key] = [Fields(self.require(key, dict), f"{self._prefix}{key}.")]
        return self._read[key][0]

    def sections(self, key: str) -> list["Fields"]:
        items = enumerate(self.require(key, list))
        self._read[key] = [Fields(item, f"{self._prefix}{key}[{number}].") for number, item in items]
        return self._read[key]

    def tagged(self, key: str, *choices: str) -> tuple[str, "Fields"]:
        """Read a choice and its fields. It is written as a bare word, or as an object with a `type` or a `name`."""
        if isinstance(self._values.get(key), str):
            return self.one_of(key, *choices), Fields({}, f"{self._prefix}{key}.")
        section = self.section(key)
        tag_key = "name" if "name" in section and "type" not in section else "type"
        return section.one_of(tag_key, *choices), section

    def skip(self, key: str) -> bool:
        """Mark a field as dealt with, and say whether it was given."""
        self._read[key] = []
        return key in self

    def unread(self) -> Iterator[str]:
        for key in self._values:
            if key not in self._read:
                yield f"{self._prefix}{key}"
            for section in self._read.get(key, []):
                yield from section.unread()
