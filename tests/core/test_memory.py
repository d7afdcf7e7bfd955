import subprocess
import sys

import psutil
import pytest

from fedloom.core import memory


@pytest.mark.parametrize(
    ("own", "files", "limit"),
    [
        ("0::/", {"memory.max": "1500"}, 1500),
        ("0::/slurm/job/task", {"slurm/job/memory.max": "1500", "slurm/job/task/memory.max": "max"}, 1500),
        ("2:cpu:/other\n1:memory:/slurm/job", {"memory/slurm/job/memory.limit_in_bytes": "1500"}, 1500),
        ("1:memory:/docker/a", {"memory/memory.limit_in_bytes": "1500"}, 1500),
        ("0::/mine", {"another/memory.max": "1500"}, psutil.virtual_memory().total),
    ],
    ids=["container", "job", "job under cgroup v1", "container under cgroup v1", "none"],
)
def test_the_limit_of_the_own_cgroup_counts(tmp_path, monkeypatch, own, files, limit):
    for name, text in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(memory, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    assert memory.memory_limit() == limit


def test_data_beyond_a_limit_on_the_address_space_is_refused():
    script = """
import resource
from fedloom.data.io import limits
resource.setrlimit(resource.RLIMIT_AS, (3 * 2**29, resource.getrlimit(resource.RLIMIT_AS)[1]))
limits.check_memory("The Dataset", int(2.4 * 2**30), "Give a Subset")
"""
    errors = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False).stderr
    assert "would take 2.4 GiB" in errors
    assert "may use 1.5 GiB" in errors
