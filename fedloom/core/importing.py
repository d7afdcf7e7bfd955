"""Importing the user's modules from given sources, so that the code which runs is the code which was hashed.

Python keeps a module for as long as the process lasts, whatever becomes of its file. One that fedloom imported is
imported anew after an edit. One that the user imported is theirs to reload, and is refused until they have.
"""

import ast
import contextlib
import functools
import importlib
import re
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType, MappingProxyType, ModuleType
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakSet

from fedloom.core import reads
from fedloom.core.errors import InputError
from fedloom.core.object_hash import ObjectHash
from fedloom.core.process_age import process_age_s
from fedloom.core.sources import Source

lock = threading.RLock()
"""Whoever changes `sys.modules` or `sys.path` holds this."""

_READS = re.compile(rb"\b(open|read\w*|\w*load\w*|genfromtxt)\(")
_STARTED = time.time() - process_age_s()


class _Origin(NamedTuple):
    """What a module in memory was run from."""

    source: Source
    spec: ModuleSpec | None
    """The module's spec when it was run. A reload gives the module another."""
    is_ours: bool
    """Whether fedloom imported it."""


_origins: WeakKeyDictionary[ModuleType, _Origin] = WeakKeyDictionary()
_doubted: WeakSet[ModuleType] = WeakSet()
_served: ContextVar[MappingProxyType[str, Source]] = ContextVar("served", default=MappingProxyType({}))
_served_for_good: dict[str, Source] = {}


@contextlib.contextmanager
def serving(sources: Iterable[Source]) -> Iterator[None]:
    """Have these modules imported from these texts, whatever their files hold."""
    by_name = {source.name: source for source in reversed(list(sources))}
    _start_serving(by_name.values())
    token = _served.set(MappingProxyType(_served.get() | by_name))
    try:
        yield
    finally:
        _served.reset(token)


def install(sources: Sequence[Source]) -> None:
    """On a worker: have these modules be the driver's versions from now on."""
    with lock:
        _start_serving(sources)
        _served_for_good.update({source.name: source for source in sources})
        others = set()
        for source in sources:
            module = sys.modules.get(source.name)
            if not module:
                continue
            if not _origin(module) and is_on_disk(source) and not _was_touched(source.path):
                _origins[module] = _Origin(source, module.__spec__, is_ours=True)
            origin = _origin(module)
            if not origin or origin.source.text != source.text:
                others.add(source.name)
        _take_out(_with_dependents(others))


def forget_outdated(working_folder: str) -> None:
    """On a worker: drop the modules that have read a file which has changed since. They may have kept its content.

    `working_folder` is the driver's, from which relative paths start.
    """
    with lock:
        files = reads.forget_changed(lambda function: True, working_folder)
        readers = {each.source.name for each in list(_origins.values()) if each.source.path in files}
        _take_out(_with_dependents(readers))


def refresh(sources: Sequence[Source]) -> bool:
    """Leave no other version of these modules in `sys.modules`. Returns whether a file that they read has changed."""
    paths = {source.path for source in sources}
    readers = reads.forget_changed(lambda function: function.file in paths)
    outdated = set()
    for source in filter(_is_loaded, sources):
        origin = _origin(sys.modules[source.name])
        if source.path in readers or (origin and origin.source.text != source.text):
            outdated.add(source.name)
    if any(source.name in outdated for source in sources if not source.is_declared):
        outdated.update(source.name for source in filter(_is_loaded, sources))  # Any of them may hold it.
    for name in _with_dependents(outdated):
        origin = _origins.pop(sys.modules[name], None)
        if origin and origin.is_ours and origin.spec is sys.modules[name].__spec__:
            _take_out([name])
        else:
            _doubted.add(sys.modules[name])
    unknown = [source for source in filter(_is_loaded, sources) if not _origin(sys.modules[source.name])]
    if unknown:
        _adopt(unknown, sources)
    return bool(readers)


def claim(sources: Iterable[Source]) -> None:
    """Take as ours these modules, which the code that we called has just imported by itself."""
    for source in filter(_is_loaded, sources):
        module = sys.modules[source.name]
        _origins[module] = _Origin(source, module.__spec__, is_ours=True)


@contextlib.contextmanager
def set_aside(names: Iterable[str]) -> Iterator[None]:
    """Hide these modules, so that they are imported anew, and put them back afterwards."""
    names = sorted(set(names))
    with lock:
        hidden = _take_out(names)
    try:
        yield
    finally:
        with lock:
            _take_out(names)
            sys.modules.update(hidden)
            for name, module in hidden.items():
                package, _, child = name.rpartition(".")
                if package in sys.modules and not hasattr(sys.modules[package], child):
                    setattr(sys.modules[package], child, module)


def is_on_disk(source: Source) -> bool:
    """Whether a module's file still holds this text."""
    try:
        return Path(source.path).read_bytes() == source.text
    except OSError:
        return False


def _adopt(unknown: list[Source], sources: Sequence[Source]) -> None:
    """Accept modules that the user imported, if they are what their files would give now."""
    modules = [sys.modules[source.name] for source in unknown]
    is_in_doubt = any(module in _doubted for module in modules) or any(_was_touched(each.path) for each in sources)
    if is_in_doubt or any(map(_may_read_at_import, unknown)):
        edited = _unlike_their_files(unknown, sources, is_in_doubt)
        if edited:
            raise InputError(
                f"Your program imported {', '.join(edited)} before a change to its code, or to a file that it reads, "
                "so the old code would run. Restart Python, or call importlib.reload on each in that order."
            )
    for source, module in zip(unknown, modules, strict=True):
        _origins[module] = _Origin(source, module.__spec__, is_ours=False)
        _doubted.discard(module)


def _unlike_their_files(unknown: list[Source], sources: Sequence[Source], is_in_doubt: bool) -> list[str]:
    """The modules that differ from a trial import of them. That also shows which files they read as they load."""
    in_memory = {source.name: sys.modules[source.name] for source in reversed(unknown)}
    paths = {source.path for source in sources}
    own = [source.name for source in sources if _is_loaded(source) or source.name not in sys.modules]

    def try_import() -> dict[str, dict[str, _Member]]:
        with set_aside(own):
            return {name: _members(importlib.import_module(name)) for name in in_memory}

    try:
        fresh = try_import()
    except Exception:
        if is_in_doubt:
            raise
        return []  # Some modules cannot be run twice, and nothing says that these have changed.
    files = reads.read_by(lambda function: function.file in paths and function.name == "<module>", [reads.log()])
    if not is_in_doubt and not any(map(_was_touched, files)):
        return []
    for module in in_memory.values():
        ObjectHash(module, with_tensors=False).clear_caches()
    members = {name: _members(module) for name, module in in_memory.items()}
    different = [name for name in in_memory if members[name] != fresh[name]]
    again = try_import() if different else fresh
    return [name for name in different if not _agrees(members[name], fresh[name], again[name])]


class _Member(NamedTuple):
    """A class, a function or a value of a module, in a form that can be compared."""

    digest: str
    code: list[CodeType]


def _members(module: ModuleType) -> dict[str, _Member]:
    """A module's own members. A package's modules are left out, since they come as they are imported."""
    members = {}
    for name, value in list(vars(module).items()):
        if not name.startswith("__") and not isinstance(value, ModuleType):
            hashed = ObjectHash(value)
            members[name] = _Member(hashed.hexdigest, hashed.code)
    return members


def _agrees(members: dict[str, _Member], fresh: dict[str, _Member], again: dict[str, _Member]) -> bool:
    """Whether a module has what two trial imports gave. Where those differ, as random draws do, only code counts."""
    for name, expected in fresh.items():
        if name not in members:
            return False
        is_repeatable = expected == again.get(name)
        is_same = members[name] == expected if is_repeatable else members[name].code == expected.code
        if not is_same:
            return False
    return True


def _may_read_at_import(source: Source) -> bool:
    if not _READS.search(source.text):
        return False
    statements = [
        each for each in ast.parse(source.text).body if isinstance(each, ast.Assign | ast.AnnAssign | ast.With)
    ]
    return any(isinstance(node, ast.Call) for statement in statements for node in ast.walk(statement))


def _was_touched(path: str) -> bool:
    """Whether a file may have changed since this process began."""
    try:
        return Path(path).stat().st_ctime > _STARTED
    except OSError:
        return False


def _is_loaded(source: Source) -> bool:
    return getattr(sys.modules.get(source.name), "__file__", None) == source.path


def _origin(module: ModuleType) -> _Origin | None:
    origin = _origins.get(module)
    return origin if origin and origin.spec is module.__spec__ else None


def _with_dependents(names: set[str]) -> set[str]:
    """These modules, and all that import them, directly or not: those hold on to their classes and functions."""
    loaded = [each.source for module, each in list(_origins.items()) if sys.modules.get(each.source.name) is module]
    names = names & sys.modules.keys()
    while True:
        more = {source.name for source in loaded if names.intersection(source.imports)} - names
        if not more:
            return names
        names |= more


def _take_out(names: Iterable[str]) -> dict[str, ModuleType]:
    taken = {name: sys.modules.pop(name) for name in names if name in sys.modules}
    for name, module in taken.items():
        # `from package import module` would still find it there.
        package, _, child = name.rpartition(".")
        if package in sys.modules and vars(sys.modules[package]).get(child) is module:
            delattr(sys.modules[package], child)
    return taken


def _start_serving(sources: Iterable[Source]) -> None:
    reads.watch(source.path for source in sources)
    _add_finder()


@functools.cache
def _add_finder() -> None:
    sys.meta_path = [_Finder(), *sys.meta_path]  # A new list, since another thread may be walking the old one.


class _Finder:
    """Finds the modules that are being served, ahead of Python's own search."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        served = _served_for_good | _served.get()
        if name in served and not target:
            return spec_from_file_location(name, served[name].path, loader=_Loader(served[name]))
        holds_some = any(each.startswith(f"{name}.") for each in served)
        if holds_some and not PathFinder.find_spec(name, path):  # a folder without __init__.py, which is not here
            return ModuleSpec(name, None, is_package=True)
        return None


class _Loader(SourceFileLoader):
    """Runs a module's given text. It uses no bytecode, which is judged stale by whole seconds."""

    def __init__(self, source: Source) -> None:
        super().__init__(source.name, source.path)
        self._source = source

    def get_code(self, fullname: str) -> CodeType:
        return compile(self._source.text, self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        _origins[module] = _Origin(self._source, module.__spec__, is_ours=True)
        super().exec_module(module)
