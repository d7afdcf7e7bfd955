"""What one more tiny cell adds to `fedloom sweep`, and one more tiny round to `fedloom run`, beside another checkout.

    python -m benchmarks.small_runs OTHER_CHECKOUT [MEASUREMENT ...]

Each figure is the difference between a long command and a short one, on two workers. CPU time is that of the whole
process tree: the driver, Prefect's server, and Dask's scheduler and workers. It needs Linux.
"""

import argparse
import contextlib
import ctypes
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

HERE = Path(__file__).absolute().parent.parent
TINY = {
    "data": {"source": {"type": "leaf_synthetic", "users": 10}},
    "model": {"type": "linear"},
    "stop": {"rounds": 5},
}
_RATES = [0.01, 0.03, 0.1, 0.3]
_PR_SET_CHILD_SUBREAPER = 36


class Measurement(NamedTuple):
    command: str
    few: int
    many: int
    options: Callable[[int, int], dict[str, Any]]
    """The file's content, from the number of cells or rounds and the first seed."""


def _grid(cells: int, seed: int) -> dict[str, Any]:
    return _seeds(cells // len(_RATES), seed) | {"grid": {"train.optimizer.learning_rate": _RATES}}


def _seeds(cells: int, seed: int) -> dict[str, Any]:
    return {"base": TINY, "seeds": list(range(seed, seed + cells))}


MEASUREMENTS = {
    "cell": Measurement("sweep", 8, 40, _grid),
    # Every cell has data of its own, which is sharded and drawn for it alone.
    "seed": Measurement("sweep", 8, 40, _seeds),
    "round": Measurement("run", 100, 2100, lambda rounds, _: TINY | {"stop": {"rounds": rounds}}),
}


class Cost(NamedTuple):
    cpu_s: float
    wall_s: float


class Checkout:
    """A version of fedloom, with a home of its own."""

    def __init__(self, path: Path, home: Path) -> None:
        ours = ("PREFECT_", "MLFLOW_", "DASK_", "FEDLOOM_")
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
        self.env |= {"FEDLOOM_HOME": str(home), "PYTHONPATH": str(path.absolute())}
        self._file = home.with_suffix(".json")
        self._first_seeds = itertools.count(0, 1000)  # so that no command finds the shards of an earlier one
        self.cost("run", TINY)  # A new home creates its databases.

    def cost_of_one_more(self, measurement: Measurement) -> Cost:
        command, few, many, options = measurement
        short, long = (self.cost(command, options(count, next(self._first_seeds))) for count in (few, many))
        return Cost(*((more - less) / (many - few) for less, more in zip(short, long, strict=True)))

    def cost(self, command: str, options: dict[str, Any]) -> Cost:
        self._file.write_text(json.dumps(options | {"name": f"tiny-{time.time_ns()}"}))
        arguments = [sys.executable, "-P", "-m", "fedloom", command, str(self._file), "--workers", "2"]
        before, start = os.times(), time.monotonic()
        done = subprocess.run(arguments, env=self.env, cwd=self._file.parent, capture_output=True, text=True)
        wall_s = time.monotonic() - start
        if done.returncode:
            sys.exit(done.stderr)
        with contextlib.suppress(ChildProcessError):
            while True:
                os.wait()
        after = os.times()
        return Cost(after.children_user + after.children_system - before.children_user - before.children_system, wall_s)


def parse_arguments(description: str | None, measurements: Collection[str]) -> argparse.Namespace:
    """The `other` checkout, the `names` of the measurements to take, and how many `repeats` of each."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other", type=Path)
    parser.add_argument("names", nargs="*", metavar="MEASUREMENT", help=f"default: {' '.join(measurements)}")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    arguments.names = arguments.names or list(measurements)
    unknown = set(arguments.names) - set(measurements)
    if unknown:
        parser.error(f"there is no {unknown.pop()}. Choose from: {', '.join(measurements)}")
    if not (arguments.other / "fedloom").is_dir():
        parser.error(f"{arguments.other} is not a checkout of fedloom.")
    return arguments


def main() -> None:
    arguments = parse_arguments(__doc__, MEASUREMENTS)
    # The workers outlive their parents. As our children, their CPU time is counted too.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)

    with tempfile.TemporaryDirectory() as folder:
        this, other = Checkout(HERE, Path(folder, "this")), Checkout(arguments.other, Path(folder, "other"))
        for name in arguments.names:
            ratios = []
            for repeat in range(1, arguments.repeats + 1):
                ours, theirs = (each.cost_of_one_more(MEASUREMENTS[name]) for each in (this, other))
                ratios.append(Cost(ours.cpu_s / theirs.cpu_s, ours.wall_s / theirs.wall_s))
                print(f"{name} {repeat}: this {_shown(ours)}; other {_shown(theirs)}", flush=True)
            cpu, wall = map(statistics.median, zip(*ratios, strict=True))
            print(f"{name}: this over other, median: CPU {cpu:.2f}, wall {wall:.2f}", flush=True)


def _shown(cost: Cost) -> str:
    return f"CPU {cost.cpu_s:.3g} s, wall {cost.wall_s:.3g} s"


if __name__ == "__main__":
    main()
