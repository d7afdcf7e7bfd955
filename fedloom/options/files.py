"""Options files, YAML or JSON, as plain mappings."""

import io
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError

from fedloom.decoding import decode
from fedloom.errors import InputError


def _yaml() -> YAML:
    # YAML 1.2, in which 1e-3 is a number, `no` is a word, and JSON is valid.
    return YAML(typ="safe", pure=True)


def parse(text: str, name: str) -> Any:
    try:
        return _yaml().load(text)
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{name}, line {mark.line + 1}" if mark else name
        raise InputError(f"{where}: {getattr(error, 'problem', error)}. Mend the YAML there.") from None


def read_mapping(path: Path) -> dict[str, Any]:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. `fedloom init` writes an example.") from None
    content = parse(decode(raw, str(path)), str(path))
    if not isinstance(content, dict | None):
        raise InputError(f"{path} must hold `option: value` lines. `fedloom init` writes an example.")
    return content or {}


def to_yaml(mapping: dict[str, Any]) -> str:
    yaml, text = _yaml(), io.StringIO()
    yaml.default_flow_style = None
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump(mapping, text)
    return text.getvalue()
