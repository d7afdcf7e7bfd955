"""This module writes the reference page from the options' classes.

Run it as: python -m fedloom.options.reference > docs/options.md
"""

import inspect
import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from fedloom.core.options import tag_of
from fedloom.options.experiment import Experiment
from fedloom.options.schema import Section, choice_of, is_labelled, member_for, members

_INTRODUCTION = """\
# Options

This page lists every option of an experiment, as `name=default`, with the values that it allows. It is generated from
the code by `make docs`. [Running](running.md#the-options-file) has the rules of the file and of `--set`.

```yaml
model: {type: mlp, hidden: [50]}    # a section with types: choose one, and give any of its options
stop: {rounds: 20}                  # a plain section
```
"""
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
_NOUNS = {"string": "text", "boolean": "true or false", "object": "mapping"}


def reference() -> str:
    """Return the text of the reference page."""
    page = _Page()
    blocks = [_INTRODUCTION, *page.section("", Experiment), *page.subsections("", [Experiment])]
    return "\n".join(blocks)


class _Page:
    """The page describes each section once, and links to it from every option that holds it."""

    def __init__(self) -> None:
        self._paths: dict[tuple[Section, ...], str] = {}
        self._written: set[str] = set()
        self._described_in: dict[str, str] = {}

    def section(self, path: str, section: Section) -> Iterator[str]:
        """Yield the options of a section that has no types."""
        yield _bullets(_without_repeats(path, self._options(path, section), self._described_in))

    def types(self, path: str, sections: list[Section]) -> Iterator[str]:
        """Yield the options that all types take, and then each type. An option is described only the first time."""
        options = {tag_of(section): self._options(path, section) for section in sections}
        first, *others = options.values()
        common = [line for key, line in first.items() if all(other.get(key) == line for other in others)]
        if common:
            yield "Every type takes:\n"
            yield _bullets(common)

        described_under: dict[str, str] = {}
        for section in sections:
            tag = tag_of(section)
            own = {key: line for key, line in options[tag].items() if line not in common}
            yield f"**`{tag}`**: {_docstring(section)}\n"
            if own:
                yield _bullets(_without_repeats(tag, own, described_under))

    def subsections(self, path: str, sections: list[Section]) -> Iterator[str]:
        """Yield, each under its heading, the sections that are described below these."""
        for section in sections:
            for key, field in section.model_fields.items():
                if members(field):
                    yield from self._subsection(_join(path, key, field), field)

    def _subsection(self, path: str, field: FieldInfo) -> Iterator[str]:
        if self._paths[tuple(members(field))] != path or path in self._written:
            return
        self._written.add(path)

        default = member_for(field, None)
        sections = sorted(members(field), key=lambda section: section is not default)
        level = "###" if "." in path else "##"
        yield f"{level} `{path}`\n"
        if choice_of(field):
            yield from self.types(path, sections)
        else:
            yield f"{_docstring(sections[0])}\n"
            yield from self.section(path, sections[0])
        yield from self.subsections(path, sections)

    def _options(self, path: str, section: Section) -> dict[str, str]:
        """Return the line that describes each of a section's options, by its key."""
        schemas = section.model_json_schema()["properties"]
        lines = {}
        for key, field in section.model_fields.items():
            is_tag = key == "type" and field.description is None
            if not is_tag:
                lines[key] = self._line(path, key, field, schemas[key])
        return lines

    def _line(self, path: str, key: str, field: FieldInfo, schema: dict[str, Any]) -> str:
        default = _default(field)
        line = f"`{key}={default}`" if default else f"`{key}`"
        remarks = []
        if members(field):
            described_at = self._paths.setdefault(tuple(members(field)), _join(path, key, field))
            line = f"[{line}](#{described_at.replace('.', '').lower()})"
            if schema.get("type") == "array":
                remarks.append("list")
        elif default and _is_simple(schema):
            remarks.extend(_bounds(schema))  # The default shows its kind.
        else:
            remarks.append(_kind(schema))
        if field.is_required():
            remarks.append("required")

        if remarks:
            line += f" ({', '.join(remarks)})"
        if field.description:
            line += f": {field.description}"
        return line


def _without_repeats(name: str, options: dict[str, str], described_under: dict[str, str]) -> list[str]:
    """Return a section's lines, with only the keys of those that an earlier one has. The new ones are recorded."""
    new = []
    repeated = defaultdict(list)
    for key, line in options.items():
        first = described_under.setdefault(line, name)
        if first == name:
            new.append(line)
        else:
            repeated[first].append(f"`{key}`")
    return [*(f"As for `{other}`: {', '.join(keys)}." for other, keys in repeated.items()), *new]


def _join(path: str, key: str, field: FieldInfo) -> str:
    joined = f"{path}.{key}" if path else key
    return f"{joined}.NAME" if is_labelled(field) else joined


def _bullets(lines: list[str]) -> str:
    return "".join(f"- {line}\n" for line in lines)


def _docstring(section: Section) -> str:
    """Return the first paragraph of a section's docstring, on one line."""
    paragraph = inspect.cleandoc(section.__doc__ or "").partition("\n\n")[0]
    return paragraph.replace("\n", " ")


def _kind(schema: dict[str, Any]) -> str:
    """Return in words the values that a JSON schema allows."""
    if "anyOf" in schema:
        return ", or ".join(_kind(each) for each in schema["anyOf"] if each.get("type") != "null")
    if "const" in schema:
        return f"`{schema['const']}`"
    if "enum" in schema:
        return ", ".join(f"`{value}`" for value in schema["enum"])

    kind = schema.get("type", "anything")
    if kind == "array":
        return f"list of {_kind(schema.get('items', {}))}"
    return " ".join([_NOUNS.get(kind, kind), *_bounds(schema)])


def _is_simple(schema: dict[str, Any]) -> bool:
    """Whether a JSON schema allows one kind of value, other than a list or a choice of words."""
    return schema.get("type") not in (None, "array") and "enum" not in schema


def _bounds(schema: dict[str, Any]) -> list[str]:
    return [f"{sign}{schema[bound]:g}" for bound, sign in _BOUNDS.items() if bound in schema]


def _default(field: FieldInfo) -> str:
    """Return a field's default as it would be written, or nothing if it has none to show."""
    if field.is_required():
        return ""
    default = to_jsonable_python(field.get_default(call_default_factory=True))
    if members(field) and isinstance(default, dict):
        return str(default.get("type", ""))
    if default is None:
        return ""
    return default if isinstance(default, str) else json.dumps(default)


if __name__ == "__main__":
    print(reference(), end="")
