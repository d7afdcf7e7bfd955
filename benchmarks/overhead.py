"""The start-up of `fedloom run`, and a round of a small and of a large model, beside another checkout.

    python -m benchmarks.overhead OTHER_CHECKOUT [MEASUREMENT ...]

The checkouts take turns, on two workers. `start` is the whole of a command that runs one tiny round on servers of its
own. `mlp` and `large` are a run's median `system/round_s`, with 190,000 and with 25 million weights.
"""

import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.small_runs import HERE, TINY, Checkout, parse_arguments

_LARGE_MODELS = HERE / "benchmarks" / "large_models.py"
RUNS: dict[str, dict[str, Any]] = {
    "mlp": {
        "data": {"source": {"type": "leaf_synthetic", "users": 100}},
        "model": {"type": "mlp", "hidden": [400, 400]},
        "stop": {"rounds": 60},
    },
    "large": {
        "data": {"source": {"type": "python", "factory": f"{_LARGE_MODELS}:rows"}},
        "model": {"type": "python", "factory": f"{_LARGE_MODELS}:Net", "args": {"width": 5000}},
        "strategy": {"type": "FedAvg", "fraction_of_clients_per_round": 0.1},
        "train": {"batch_size": "full"},
        "stop": {"rounds": 6},
    },
}

# One process makes all the runs of a checkout, so that its servers start once.
_SESSION = """
import json, os, statistics, sys
import fedloom

for line in sys.stdin:
    result = fedloom.run(json.loads(line), workers=2, progress=False)
    import mlflow  # Not before the run, which turns its telemetry off.
    tracking = mlflow.MlflowClient(f"sqlite:///{os.environ['FEDLOOM_HOME']}/mlflow.db")
    laps = tracking.get_metric_history(result.run_id, "system/round_s")
    print(statistics.median(lap.value for lap in laps), flush=True)
"""


@contextlib.contextmanager
def session(checkout: Checkout) -> Iterator[Callable[[dict[str, Any]], float]]:
    """A function that makes a run with this checkout, and returns the seconds that a round took."""
    command = [sys.executable, "-P", "-c", _SESSION]
    with subprocess.Popen(command, env=checkout.env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:

        def round_s(options: dict[str, Any]) -> float:
            assert child.stdin
            assert child.stdout
            print(json.dumps(options), file=child.stdin, flush=True)
            return float(child.stdout.readline() or sys.exit("A run has failed."))

        yield round_s


def start_s(checkout: Checkout) -> float:
    return checkout.cost("run", TINY | {"stop": {"rounds": 1}}).wall_s


def compare(name: str, this: Callable[[], float], other: Callable[[], float], repeats: int) -> None:
    """Time the two in turns, each going first every other time, and print the medians."""
    seconds: dict[Callable[[], float], list[float]] = {this: [], other: []}
    for repeat in range(repeats):
        for measure in (other, this) if repeat % 2 else (this, other):
            seconds[measure].append(measure())
        print(f"{name} {repeat + 1}: this {seconds[this][-1]:.4g} s, other {seconds[other][-1]:.4g} s", flush=True)
    ours, theirs = map(statistics.median, seconds.values())
    difference = f"{ours - theirs:+.3g} s, {ours / theirs - 1:+.1%}"
    print(f"{name}, median: this {ours:.4g} s, other {theirs:.4g} s ({difference})", flush=True)


def main() -> None:
    arguments = parse_arguments(__doc__, ["start", *RUNS])
    with tempfile.TemporaryDirectory() as folder:
        this = Checkout(HERE, Path(folder, "this"))
        other = Checkout(arguments.other, Path(folder, "other"))
        if "start" in arguments.names:
            compare("start", partial(start_s, this), partial(start_s, other), arguments.repeats)
        with session(this) as ours, session(other) as theirs:
            for name, options in RUNS.items():
                if name in arguments.names:
                    compare(name, partial(ours, options), partial(theirs, options), arguments.repeats)


if __name__ == "__main__":
    main()
