"""Imports point one way, and the heavy ones come late."""

import subprocess
import sys

import pytest

SERVERS = {"prefect", "mlflow", "dask", "distributed"}


@pytest.mark.parametrize(
    ("code", "unwanted"),
    [
        ("import fedloom.cli", SERVERS | {"torch", "pandas", "numpy", "pydantic"}),
        ("import fedloom.options.loading", SERVERS | {"torch", "pandas"}),
        ("import fedloom; fedloom.simulate({'stop': {'rounds': 1}})", SERVERS | {"matplotlib", "networkx"}),
    ],
)
@pytest.mark.system
def test_what_is_not_imported(code, unwanted):
    script = f"{code}\nimport sys; print(*sys.modules)"
    imported = subprocess.run(
        [sys.executable, "-P", "-c", script], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "fedloom" in imported
    assert not unwanted & set(imported)
