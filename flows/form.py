"""The options as Prefect's run form shows them."""

import re
from typing import Any

from pydantic import GetJsonSchemaHandler
from pydantic_core import CoreSchema

Schema = dict[str, Any]

_TAB_TITLES = {"null": "not set", "integer": "number", "number": "number", "string": "text", "array": "list"}
_MOST_CHANGED = ("name", "strategy", "stop")
_UNITS = {"ms": "ms", "s": "s", "mbps": "Mbit/s"}


class Form:
    """An annotation that labels a flow's parameter for users, and not with Python's class and type names.

    It changes labels and order only, so what the schema accepts stays the same.
    """

    def __get_pydantic_json_schema__(self, core: CoreSchema, handler: GetJsonSchemaHandler) -> Schema:
        schema = handler(core)
        _label(schema, handler)
        return schema


def _label(schema: Schema, handler: GetJsonSchemaHandler) -> None:
    """Give a schema's fields and tabs their titles and their order, in place and at every depth."""
    schema = handler.resolve_ref_schema(schema)
    fields = schema.get("properties", {})
    in_order = sorted(fields.items(), key=lambda item: item[0] not in _MOST_CHANGED)
    for position, (name, field) in enumerate(in_order):
        field |= {"title": _title(name), "position": position}
        _label(field, handler)
    tag = fields.get("type", {})
    if "const" in tag:
        # The tab has chosen it, so it goes last, and as a menu of one rather than as text to edit.
        tag |= {"enum": [tag["const"]], "position": len(fields)}
    items = schema.get("items")
    if isinstance(items, dict):
        _label(items, handler)
    for tab in schema.get("anyOf", []):
        _label(tab, handler)
        tab.setdefault("title", _tab_title(handler.resolve_ref_schema(tab)))


def _title(name: str) -> str:
    words = re.sub(rf"_({'|'.join(_UNITS)})$", lambda unit: f" ({_UNITS[unit[1]]})", name).replace("_", " ")
    return words if len(words) == 1 else words[0].upper() + words[1:]


def _tab_title(tab: Schema) -> str:
    chosen = tab.get("properties", {}).get("type", tab)
    words = [chosen["const"]] if "const" in chosen else tab.get("enum")
    if words:
        return " / ".join(map(str, words))
    return _TAB_TITLES.get(tab.get("type", ""), "set")
