"""Kill a cluster's processes and fail its proxies at random, and check every run against the same run unbroken.

python -m benchmarks.faults [--faults 100] [--seed 0]        needs `minio` on the PATH, and PostgreSQL
"""

import argparse
import collections
import itertools
import os
import tempfile
import time

from fedloom.cli.terminal import unwind_on_sigterm
from fedloom.core.environment import switch_telemetry_off

# Of every 25 faults. Cheap restarts come more often.
MIX = {"worker": 6, "s3": 6, "proxy": 3, "driver": 3, "mlflow": 3, "prefect": 3, "scheduler": 1}
ROUNDS = 400


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, default=100, help="half under each strategy")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--minutes", type=float, default=60, help="fail if it takes longer")
    arguments = parser.parse_args()

    switch_telemetry_off()
    unwind_on_sigterm()
    from tests.infra.faults import STRATEGIES, survive
    from tests.infra.topology import Topology, missing_programs

    if missing := missing_programs():
        parser.error(f"install {' and '.join(missing)} first")
    in_turn = [victim for turn in range(max(MIX.values())) for victim, count in MIX.items() if turn < count]
    victims = list(itertools.islice(itertools.cycle(in_turn), -(-arguments.faults // len(STRATEGIES))))
    started, total, runs = time.monotonic(), collections.Counter[str](), 0
    with tempfile.TemporaryDirectory() as home, Topology() as topology:
        os.environ.update(FEDLOOM_HOME=home, FEDLOOM_STORE=home)
        for strategy, dealt in survive(topology, victims, arguments.seed, ROUNDS, 60 * arguments.minutes):
            total, runs = total + dealt, runs + 1
            print(f"{strategy}: same hash, metrics and uploads after {dict(dealt)}", flush=True)
    print(f"{total.total()} faults in {runs} runs, {(time.monotonic() - started) / 60:.0f} minutes: {dict(total)}")


if __name__ == "__main__":
    main()
