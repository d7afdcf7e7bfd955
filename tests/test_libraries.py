"""What pyproject.toml says of our libraries, against how the source uses them."""

import ast
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = [line for name, lines in PROJECT["optional-dependencies"].items() if name != "dev" for line in lines]
REQUIRED = {canonicalize_name(each.name): each for each in map(Requirement, [*EXTRAS, *PROJECT["dependencies"]])}
TESTED = dict(line.split("==") for line in (ROOT / "constraints.txt").read_text().splitlines() if "==" in line)
# The modules that a library brings, where the two differ by more than spelling.
BROUGHT_BY = {"distributed": "dask", "PIL": "pillow", "ruamel": "ruamel-yaml", "pydantic_core": "pydantic"}
# We import no private name of these, but write their tables, wrap their methods or read their attributes.
REACHED_INTO = {"dask", "dask-jobqueue", "mlflow", "prefect"}


def imported_names():
    """The full name of everything that the source imports from a library."""
    for folder in ("fedloom", "flows", "tasks", "models"):
        for file in (ROOT / folder).rglob("*.py"):
            for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
                if isinstance(node, ast.Import | ast.ImportFrom):
                    prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                    names = (f"{prefix}{alias.name}".split(".") for alias in node.names)
                    yield from (name for name in names if name[0] not in (*sys.stdlib_module_names, "fedloom"))


def library_of(name):
    return BROUGHT_BY.get(name[0], canonicalize_name(name[0]))


@pytest.fixture(scope="module")
def imports():
    return list(imported_names())


def test_every_library_that_we_import_is_asked_for(imports):
    # IPython is imported only where it is already running.
    assert {library_of(name) for name in imports} - set(REQUIRED) <= {"ipython"}


def test_a_library_whose_private_corners_we_use_is_held_to_minor_versions(imports):
    private = {library_of(name) for name in imports if any(part.startswith("_") for part in name)}
    for library in private | REACHED_INTO:
        tested = Version(TESTED[library])
        assert f"{tested.major}.999" not in REQUIRED[library].specifier, library


def test_the_versions_that_the_tests_run_on_are_pinned_and_allowed():
    for library, requirement in REQUIRED.items():
        assert TESTED[library] in requirement.specifier, library
