"""The peak memory of all the processes of a `fedloom run` that trains a large model on two workers (Linux).

python -m benchmarks.large_models [CASE ...] [--code OTHER_CHECKOUT] [--set OPTION=VALUE]
"""

import argparse
import contextlib
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from torch import Tensor, nn

import fedloom

FEATURES = 16
CLASSES = 10
CLIENTS = 20
ROWS = 8
HERE = Path(__file__).absolute()
_RESOLUTION = 30e6
_MAPPING = re.compile(r"^(\w+)-(\w+) \S+ \S+ \S+ (\d+)")

HALF = {"fraction_of_clients_per_round": 0.5}
FEDAVG = {"type": "FedAvg", **HALF}
SCAFFOLD = {"type": "SCAFFOLD", **HALF}
FEDBUFF = {"type": "FedBuff", "concurrency": 10, "buffer_size": 5}
CASES = {
    "tiny": (FEDAVG, {"width": 100}),
    "fedavg-25": (FEDAVG, {"width": 5000}),
    "fedbuff-25": (FEDBUFF, {"width": 5000}),
    "scaffold-25": (SCAFFOLD, {"width": 5000}),
    "fedavg-100": (FEDAVG, {"width": 10_000}),
    "deep-100": (FEDAVG, {"width": 2000, "depth": 25}),
    "frozen-100": (FEDAVG, {"width": 10_000, "frozen": True}),
}
"""The strategy and the model of each. Its name has the millions of weights."""


class Net(nn.Module):
    def __init__(self, spec: Any, width: int, depth: int = 1, frozen: bool = False) -> None:
        super().__init__()
        self.first = nn.Linear(spec.input_shape[0], width)
        self.body = nn.ModuleList(nn.Linear(width, width) for _ in range(depth)).requires_grad_(not frozen)
        self.head = nn.Linear(width, spec.outputs)

    def forward(self, x: Tensor) -> Tensor:
        x = self.first(x)
        for layer in self.body:
            x = layer(x.relu())
        return self.head(x.relu())


def rows() -> fedloom.Data:
    random = np.random.default_rng(0)
    x = random.standard_normal((CLIENTS * ROWS, FEATURES), np.float32)
    y = np.arange(len(x)) % CLASSES
    return fedloom.Data(train=(x, y), test=(x[:20], y[:20]), clients=np.repeat(np.arange(CLIENTS), ROWS))


def measure(case: str, code: Path, assignments: list[str], home: Path) -> dict[str, Any]:
    strategy, model = CASES[case]
    options = {
        "data": {"source": {"type": "python", "factory": f"{HERE}:rows"}},
        "model": {"type": "python", "factory": f"{HERE}:Net", "args": model},
        "strategy": strategy,
        "train": {"batch_size": ROWS // 2},
        "stop": {"rounds": 3},
    }
    file = home / "options.json"
    file.write_text(json.dumps(options))
    temporary = home / "tmp"
    temporary.mkdir(exist_ok=True)
    servers = ("PREFECT_API_URL", "MLFLOW_TRACKING_URI", "DASK_SCHEDULER_ADDRESS", "FEDLOOM_STORE")
    env = {name: value for name, value in os.environ.items() if name not in servers}
    env |= {"FEDLOOM_HOME": str(home), "TMPDIR": str(temporary), "PYTHONPATH": str(code)}
    command = [sys.executable, "-P", "-m", "fedloom", "run", str(file), "--workers", "2", "--json"]
    command += [f"--set={each}" for each in assignments]

    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE) as driver:
        samples = list(_samples(driver, str(temporary)))
        assert driver.stdout
        summary = json.load(driver.stdout) if driver.returncode == 0 else sys.exit(driver.returncode)
    pss, files = np.max(samples, axis=0) / 1e9
    return {
        "case": case,
        "peak_gb": round(pss, 2),
        "temporary_files_gb": round(files, 2),
        "weights_sha256": summary["weights_sha256"][:12],
    }


def _samples(driver: subprocess.Popen[bytes], temporary: str) -> Iterator[tuple[int, int]]:
    """A sample whenever a process's resident memory has moved. Watching that is cheap, and reading PSS is not."""
    tree: list[psutil.Process] = []
    sampled: dict[int, int] = {}
    for tick in itertools.takewhile(lambda _: driver.poll() is None, itertools.count()):
        time.sleep(0.05)
        with contextlib.suppress(psutil.NoSuchProcess):
            if tick % 20 == 0:
                root = psutil.Process(driver.pid)
                tree = [root, *root.children(recursive=True)]
            resident = {process.pid: process.memory_info().rss for process in tree if process.is_running()}
            if sum(abs(size - sampled.get(pid, 0)) for pid, size in resident.items()) > _RESOLUTION:
                sampled = resident
                yield _sample(list(resident), temporary)


def _sample(pids: list[int], temporary: str) -> tuple[int, int]:
    """The bytes of their PSS, which counts a shared page once, and of the temporary files that they have mapped."""
    pss = 0
    files = {}
    for pid in pids:
        with contextlib.suppress(OSError):
            rollup, maps = (Path(f"/proc/{pid}/{name}").read_text() for name in ("smaps_rollup", "maps"))
            pss += 1024 * sum(map(int, re.findall(r"^Pss: +(\d+)", rollup, re.M)))
            for first, last, inode in (_MAPPING.findall(line)[0] for line in maps.split("\n") if temporary in line):
                files[inode] = int(last, 16) - int(first, 16)
    return pss, sum(files.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}. Default: all")
    parser.add_argument("--code", type=Path, default=HERE.parent.parent, help="the checkout of fedloom to run")
    parser.add_argument("--set", action="append", default=[], metavar="OPTION=VALUE")
    arguments = parser.parse_args()
    unknown = set(arguments.cases) - set(CASES)
    if unknown:
        parser.error(f"there is no case {unknown.pop()}. Choose from: {', '.join(CASES)}")
    with tempfile.TemporaryDirectory() as home:
        for case in arguments.cases or CASES:
            print(json.dumps(measure(case, arguments.code.absolute(), arguments.set, Path(home))), flush=True)


if __name__ == "__main__":
    main()
