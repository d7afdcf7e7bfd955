"""Live objects: classes, functions and instances that are given in the options themselves, from Python.

Each is replaced by a reference, `live-<hash>:<name>`, which stands wherever a `module:function` does. So options stay
plain text, to be stored, hashed and sent. Only a process that was given the object can load its reference.
"""

import ast
import contextlib
import copy
import dataclasses
import datetime
import functools
import inspect
import linecache
import os
import re
import textwrap
import weakref
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from numbers import Number
from types import CodeType
from typing import Any, Self

from pydantic import BaseModel

from fedloom.core import reads
from fedloom.core.caching import cached_property
from fedloom.core.errors import InputError
from fedloom.core.object_hash import ObjectHash

REFERENCE = re.compile(r"live-([0-9a-f]{16}):(\w+)")
_PLAIN = (str, bytes, Number, Enum, set, frozenset, range, os.PathLike, datetime.date, BaseModel)


class Live(str):
    """The reference of a live object. The object can be loaded for as long as some options hold this."""

    value: Any
    label: str
    """A name for people, such as Ditto(strength=0.1)."""
    modules: set[str]
    """The user's importable modules that its code comes from."""
    imported: set[str]
    """The user's modules that its functions import as they run."""
    code: list[CodeType]
    originals: list[weakref.ref[Any]]
    """The trainable tensors that the object reached as it was given, before any copy."""
    original: Callable[[], Any]
    """The instance that was given, for as long as the user keeps it."""

    @property
    def functions(self) -> set[reads.Function]:
        return set(map(reads.Function.of, self.code))

    @cached_property
    def outline(self) -> str:
        """A hash of the object without its tensors' values, which is the same for a module with other weights."""
        return ObjectHash(self.value, with_tensors=False).hexdigest

    @property
    def is_factory(self) -> bool:
        """Whether it is called to make what the option needs. Any other object is that thing itself."""
        return _is_code(self.value)

    def get(self) -> Any:
        """The object, or a copy of it if a run could change it."""
        if reads.forget_changed(self.functions.__contains__):
            ObjectHash(self.value, with_tensors=False).clear_caches()
        value = _copy(self.value)
        if self.originals and value is not self.value and hasattr(value, "__weakref__"):
            _copied_from[id(value)] = self
            weakref.finalize(value, _copied_from.pop, id(value), None)
        return value

    def files(self) -> dict[str, bytes]:
        """The text of each file or notebook cell that holds some of its code. It is empty if Python lacks it."""
        return {code.co_filename: "".join(linecache.getlines(code.co_filename)).encode() for code in self.code}

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)

    def __deepcopy__(self, memo: object) -> Self:
        return self


_known: weakref.WeakValueDictionary[str, Live] = weakref.WeakValueDictionary()
_kept: set[Live] = set()
_copied_from: dict[int, Live] = {}


def is_live(value: object) -> bool:
    """Whether this is the reference of a live object, of this process or of another."""
    return isinstance(value, str) and REFERENCE.fullmatch(value) is not None


def with_references(options: Any) -> Any:
    """The options with a reference in place of each live object."""
    if isinstance(options, Mapping):
        return {key: with_references(value) for key, value in options.items()}
    if type(options) in (list, tuple):
        return type(options)(map(with_references, options))
    if isinstance(options, str):
        return _known.get(options, options)
    is_plain = options is None or isinstance(options, _PLAIN) or type(options).__module__ in ("numpy", "builtins")
    return options if is_plain and not callable(options) else _register(options)


def find(reference: str) -> Live:
    """The live object of a reference. Raises InputError if this process was not given it."""
    live = _known.get(reference)
    if live is None:
        raise InputError(
            f"{label(reference)} was given as a Python object, so only a call from Python can supply it. "
            "Pass it again, as in fedloom.run(options, resume=run_id) or fedloom.load_model(run_id, objects=options)."
        )
    return live


def references_in(objects: Any) -> list[Live]:
    """The references of the live objects in any options, list or single value."""
    objects = with_references(dict(objects) if isinstance(objects, BaseModel) else objects)
    if isinstance(objects, Mapping | list | tuple):
        inner = objects.values() if isinstance(objects, Mapping) else objects
        return [live for each in inner for live in references_in(each)]
    return [objects] if isinstance(objects, Live) else []


def supplied(stored: Any, given: list[Live], outlines: Mapping[str, str], accepts_edits: bool) -> Any:
    """Stored options in which an object that this process lacks is replaced by the given one of the same name.

    That must have the run's own outline, unless the caller `accepts_edits`.
    """
    if isinstance(stored, dict):
        return {key: supplied(value, given, outlines, accepts_edits) for key, value in stored.items()}
    if isinstance(stored, list):
        return [supplied(value, given, outlines, accepts_edits) for value in stored]
    if not is_live(stored) or (stored in _known and not accepts_edits):
        return stored
    candidates = namesakes(stored, given)
    alike = [each for each in candidates if each == stored or each.outline == outlines.get(stored)]
    if alike:
        return alike[0]
    return candidates[0] if len(candidates) == 1 and accepts_edits else stored


def namesakes(reference: str, given: list[Live]) -> list[Live]:
    """The given objects that have the name of a live one."""
    name = reference.rpartition(":")[2]
    return sorted({each for each in given if is_live(reference) and each.endswith(f":{name}")})


def source_of_copy(value: object) -> Live | None:
    """The live instance of which this is a run's copy, if that holds trainable tensors."""
    return _copied_from.get(id(value))


def among(references: Iterable[str]) -> list[Live]:
    """The live objects that this process has for any of these references."""
    found = (_known.get(reference) for reference in references)
    return [live for live in found if live]


def keep(references: Iterable[str]) -> None:
    """Keep these loadable until the process ends or, for instances, until they are released."""
    _kept.update(among(references))


def release_instances() -> None:
    """Stop keeping instances, which may be large. Classes and functions stay."""
    _kept.difference_update([each for each in _kept if not each.is_factory])


def label(reference: str) -> str:
    """The name by which a message or a table calls a reference."""
    match = REFERENCE.fullmatch(reference)
    if not match:
        return reference
    live = _known.get(reference)
    return live.label if live else match[2]


def source_of(references: Iterable[str]) -> str:
    """The source of the classes and functions behind the live references, where Python has it. It is for people."""
    parts = []
    for live in among(references):
        parts += [f"# {live} is {live.label}", *(_definition(code) for code in live.code)]
    return "\n\n".join(filter(None, dict.fromkeys(parts)))


def _register(given: Any) -> Live:
    value = _copy(given)  # What the user does to an instance afterwards is no part of these options.
    hashed = ObjectHash(value)
    named = value.func if isinstance(value, functools.partial) else value
    name = re.sub(r"\W", "", getattr(named, "__name__", type(named).__name__))
    reference = f"live-{hashed.hexdigest[:16]}:{name}"
    live = _known.setdefault(reference, Live(reference))
    live.value = value
    live.label = _label(value, name, hashed.hexdigest)
    live.modules = hashed.modules
    live.imported = hashed.imported
    live.code = hashed.code
    is_copy = bool(hashed.parameters) and value is not given
    reached = ObjectHash(given, with_tensors=False) if is_copy else hashed
    live.originals = [weakref.ref(each) for each in reached.parameters]
    live.original = weakref.ref(given) if is_copy and hasattr(given, "__weakref__") else lambda: None
    reads.watch(code.co_filename for code in hashed.code)
    return live


def _is_code(value: object) -> bool:
    return isinstance(value, type | functools.partial) or inspect.isroutine(value)


def _copy(value: Any) -> Any:
    if _is_code(value) or (dataclasses.is_dataclass(value) and value.__dataclass_params__.frozen):  # type: ignore[union-attr]
        return value
    try:
        return copy.deepcopy(value)
    except (TypeError, RuntimeError) as error:
        raise InputError(
            f"Each run takes a copy of the {type(value).__name__} in the options, but it cannot be copied: {error}. "
            "Give a function that makes one."
        ) from None


def _label(value: Any, name: str, digest: str) -> str:
    """The name, with what tells the object from its like: its settings if they are few and simple, else its hash."""
    is_named = inspect.isroutine(value) and "<" not in getattr(value, "__qualname__", "<")
    if isinstance(value, type) or is_named:
        return name
    is_partial = isinstance(value, functools.partial)
    settings = value.keywords if is_partial and not value.args else getattr(value, "__dict__", {})
    is_simple = len(settings) <= 4 and all(isinstance(each, Number | str | None) for each in settings.values())
    if is_simple and (settings or not _is_code(value)):
        return f"{name}({', '.join(f'{key}={each}' for key, each in settings.items())})"
    return f"{name}-{digest[:6]}"


def _definition(code: CodeType) -> str:
    """A function's source, or that of its class. `inspect` cannot find a class that was defined in a notebook."""
    lines = linecache.getlines(code.co_filename)
    with contextlib.suppress(SyntaxError):
        for node in ast.walk(ast.parse("".join(lines))):
            if isinstance(node, ast.ClassDef) and node.lineno <= code.co_firstlineno <= (node.end_lineno or 0):
                first = min([node.lineno, *(each.lineno for each in node.decorator_list)])
                return textwrap.dedent("".join(lines[first - 1 : node.end_lineno]))
    try:
        return textwrap.dedent(inspect.getsource(code))
    except OSError:
        return ""
