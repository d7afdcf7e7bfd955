"""Reading and writing options files, YAML or JSON, as plain mappings."""

import io
import re
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import YAMLError

from fedloom.core.errors import InputError
from fedloom.core.text import decode

MAX_BYTES = 2**18
MAX_DEPTH = 32
MAX_VALUES = 100_000
"""The limit on values in one file, with every alias expanded."""

_FIXES = {
    r"^ *\t": "Indent with spaces, not tabs.",
    r'"[^"]*\\': "Put a Windows path in single quotes, or write it with /.",
    r"^\s*[\w.]+(:[^\s/]|\s*=)": "Write it as `option: value`, with a space after the colon.",
}
"""Advice for common mistakes, by a pattern of the line that YAML cannot parse."""


class _DatesAsText(SafeConstructor):
    """A constructor that leaves dates as text. No option is a date, but a run may be named after one."""


_DatesAsText.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)


def _yaml() -> YAML:
    # YAML 1.2, in which 1e-3 is a number, `no` is a word, and JSON is valid.
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _DatesAsText
    return yaml


def parse(text: str, name: str) -> Any:
    text = text.replace("\u00a0", " ")  # what indentation becomes when it is copied from a web page
    if text.lstrip().startswith("{"):
        text = re.sub(r"(?m)^[ \t]+", " ", text)  # JSON may be indented with tabs
    try:
        content = _yaml().load(text)
    except RecursionError:
        raise _too_deep(name) from None
    except (YAMLError, ValueError, TypeError) as error:
        raise _explained(error, text, name) from None
    _check_values(content, name)
    return content


def read_mapping(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. `fedloom init` writes an example.") from None
    if len(raw) > MAX_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_BYTES // 1024} KiB. Is it an options file?")
    content = parse(decode(raw, str(path)), str(path))
    if not isinstance(content, dict | None):
        raise InputError(f"{path} must hold `option: value` lines. `fedloom init` writes an example.")
    return content or {}


def to_yaml(mapping: dict[str, Any]) -> str:
    yaml = _yaml()
    yaml.default_flow_style = None
    yaml.representer.sort_base_mapping_type_on_output = False
    text = io.StringIO()
    yaml.dump(mapping, text)
    return text.getvalue()


def _explained(error: Exception, text: str, name: str) -> InputError:
    problem = str(getattr(error, "problem", None) or error).partition("\n")[0]
    mark = getattr(error, "problem_mark", None)
    if not mark:
        return InputError(f"{name}: {problem}. Fix the YAML.")
    # A missing space or quote is often noticed only on the next line.
    lines = "\n".join(text.split("\n")[max(0, mark.line - 1) : mark.line + 1])
    fixes = (fix for pattern, fix in _FIXES.items() if re.search(pattern, lines, re.MULTILINE))
    fix = "Keep one of the two." if "duplicate key" in problem else next(fixes, "Fix the YAML there.")
    return InputError(f"{name}, line {mark.line + 1}: {problem}. {fix}")


def _too_deep(name: str) -> InputError:
    return InputError(f"{name} nests deeper than the limit of {MAX_DEPTH}. Flatten it.")


def _check_values(content: Any, name: str) -> None:
    pending = [(content, 0)]
    for _ in range(MAX_VALUES):
        if not pending:
            return
        value, depth = pending.pop()
        if depth > MAX_DEPTH:
            raise _too_deep(name)
        if isinstance(value, dict):
            digits = [key for key, inner in value.items() if isinstance(key, int) and inner is None]
            if digits:
                raise InputError(f"{name}: ',{digits[0]}' looks like a decimal comma. Write numbers like 0.5.")
            pending += [(inner, depth + 1) for inner in [*value, *value.values()]]
        elif isinstance(value, list | tuple):
            pending += [(inner, depth + 1) for inner in value]
        elif isinstance(value, str) and re.fullmatch(r"[“„‘].*[”“’]|[“„‘][^”“’]*", value):
            raise InputError(f"{name}: {value} has a word processor's curly quotes. Use straight ones: \".")
    raise InputError(f"{name} expands to more than the limit of {MAX_VALUES:,} values. Use fewer aliases.")
