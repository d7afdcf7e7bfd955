"""The source of a user's module, and of the user's other modules that it imports."""

import ast
import functools
import hashlib
import importlib.util
import sys
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from fedloom.core.user_errors import is_users_file


class Source(NamedTuple):
    """The text of one module."""

    name: str
    path: str
    text: bytes
    imports: tuple[str, ...] = ()
    """The user's modules that it imports, with the packages that hold them and it."""
    is_importable: bool = True
    """Whether Python finds it by its name. A file that only lies beside the options file is not."""
    is_declared: bool = True
    """Whether import statements lead to it. Any other was imported by a name that the code computed."""


def sources_of(module: str, others: Iterable[str] = ()) -> list[Source]:
    """A module or a .py file, followed by each module of the user's that it imports, directly or not.

    An import inside a function counts. `others` are more modules to start from. A library has no sources.
    """
    if module.endswith(".py"):
        file = Path(module)
        search = _Search(import_folders(file))
        found = [Source(f"user_{file.stem}", module, file.read_bytes(), is_importable=False)]
    else:
        search = _Search([], module.partition(".")[0])
        found = list(search.modules(module.split(".")))[::-1]
    declared = _with_imports(found, module, search)
    paths = {source.path for source in declared}
    more = _with_imports([source for name in others for source in search.modules(name.split("."))], module, search)
    return declared + [source._replace(is_declared=False) for source in more if source.path not in paths]


def digest_of(module: str, sources: list[Source]) -> str:
    """A hash of a module's sources. Stored cells and shards are found by it, so its form must not change."""
    sources = [source for source in sources if source.is_declared]
    if module.endswith(".py"):
        texts = [source.text for source in sources]
    else:
        texts = [source.text for source in sources if source.text]
        if not texts:
            texts = [_library_text(module)]
        if len(texts) == 1:
            return hashlib.sha256(texts[0]).hexdigest()
    return hashlib.sha256(b"".join(hashlib.sha256(text).digest() for text in texts)).hexdigest()


def import_folders(file: Path) -> list[Path]:
    """The folders from which a file imports its neighbours: the one that holds its outermost package, and its own."""
    return list(dict.fromkeys([_package_root(file), file.parent]))


def package_of(file: Path) -> str:
    return ".".join(file.parent.relative_to(_package_root(file)).parts)


class _Search:
    """Finds the files of the user's modules by their names, and runs none of them."""

    def __init__(self, folders: list[Path], named_package: str | None = None) -> None:
        self._folders = folders
        self._named_package = named_package
        self._places: dict[str, list[Path]] = {}
        self._found: dict[tuple[str, ...], list[Source]] = {}

    def modules(self, parts: list[str]) -> Iterator[Source]:
        """The modules along a dotted name, from the outermost package inwards."""
        for depth in range(1, len(parts) + 1):
            name = tuple(parts[:depth])
            if name not in self._found:
                self._found[name] = list(self._read(*name))
            yield from self._found[name]

    def _read(self, top: str, *inner: str) -> Iterator[Source]:
        if top in ("fedloom", "__main__"):
            return
        if top not in self._places:
            self._places[top] = _places_of(top, is_named=top == self._named_package)
        beside = [folder / top for folder in self._folders]
        if not any(map(_is_module, beside)):
            beside += self._places[top]
        for place in dict.fromkeys(beside):
            stem = place.joinpath(*inner)
            for file in filter(Path.is_file, [stem.with_suffix(".py"), stem / "__init__.py"]):
                name = ".".join([top, *inner])
                yield Source(name, str(file), file.read_bytes(), is_importable=place in self._places[top])


def _with_imports(first: list[Source], module: str, search: _Search) -> list[Source]:
    """These sources, followed by those that they import, breadth first."""
    found = list({source.path: source for source in first}.values())
    paths = {source.path for source in found}
    for index, source in enumerate(found):
        package = package_of(Path(module)) if source.path == module else _package(source)
        imported = [each for parts in _imports(source.text, package) for each in search.modules(parts)]
        names = {each.name for each in imported} | {package}
        found[index] = source._replace(imports=tuple(sorted(names - {"", source.name})))
        for each in imported:
            if each.path not in paths:
                paths.add(each.path)
                found.append(each)
    return found


def _is_module(stem: Path) -> bool:
    return stem.with_suffix(".py").is_file() or (stem / "__init__.py").is_file()


def _places_of(top: str, is_named: bool) -> list[Path]:
    """The places where Python finds a top-level module of the user's: a package's folders, or a path without .py."""
    try:
        spec = None if top in sys.stdlib_module_names else importlib.util.find_spec(top)
    except (ImportError, ValueError):
        return []
    if not spec:
        return []
    places = [Path(each) for each in spec.submodule_search_locations or []]
    if not places and spec.origin and spec.origin.endswith(".py"):
        places = [Path(spec.origin).with_suffix("")]
    return [each for each in places if is_users_file(f"{each}.py") or (is_named and _was_installed_from_folder(top))]


@functools.cache
def _was_installed_from_folder(top: str) -> bool:
    """Whether a package came from `pip install .`, and so is the user's although it lies among the libraries."""
    for each in metadata.distributions():
        is_from_folder = "dir_info" in (each.read_text("direct_url.json") or "")
        # conda builds its packages from folders too.
        if is_from_folder and "conda" not in (each.read_text("INSTALLER") or ""):
            tops = {file.parts[0].removesuffix(".py") for file in each.files or []}
            if top in tops:
                return True
    return False


def _library_text(module: str) -> bytes:
    file = Path(getattr(importlib.import_module(module), "__file__", None) or "")
    return file.read_bytes() if file.is_file() else module.encode()


def _package_root(file: Path) -> Path:
    return next((folder for folder in file.parents if not (folder / "__init__.py").is_file()), file.parent)


def _package(source: Source) -> str:
    return source.name if source.path.endswith("__init__.py") else source.name.rpartition(".")[0]


@functools.lru_cache(1024)
def _imports(text: bytes, package: str) -> list[list[str]]:
    """The parts of each dotted name in a module's import statements that may be a module."""
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError):  # Importing it says so, if it is ever imported.
        return []
    names = []
    outer = package.split(".") if package else []
    for node in ast.walk(_WithoutTypeChecking().visit(tree)):
        if isinstance(node, ast.Import):
            names += [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            start = outer[: len(outer) + 1 - node.level] if node.level else []
            if node.module:
                start += node.module.split(".")
            names += [[*start, alias.name] for alias in node.names]
    return names


class _WithoutTypeChecking(ast.NodeTransformer):
    """Leaves out what only a type checker imports."""

    def visit_If(self, node: ast.If) -> ast.AST:
        if ast.unparse(node.test) in ("TYPE_CHECKING", "typing.TYPE_CHECKING"):
            node.body = []
        return self.generic_visit(node)
