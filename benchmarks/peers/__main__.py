"""Time fedloom against its peers, interleaved, and print Markdown tables. It needs Linux."""

import argparse
import dataclasses
import sys
import tempfile
from pathlib import Path

from benchmarks.peers import tables
from benchmarks.peers.running import Bench, Timing
from benchmarks.peers.workloads import PEERS, PLAIN, STRATEGIES, WORKLOADS

FRAMEWORKS = ["fedloom", *PEERS, PLAIN]
PARTS = [*WORKLOADS, "async", "start-up"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.peers", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder that holds mnist/ and shakespeare/")
    parser.add_argument("--environments", type=Path, default=Path(".peers"), help="where the peers are, or go")
    parser.add_argument("--workloads", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--frameworks", nargs="+", choices=FRAMEWORKS, default=FRAMEWORKS)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    wanted = {"mnist/train-images-idx3-ubyte.gz"} | ({"shakespeare/*.txt"} if "lstm" in arguments.workloads else set())
    missing = sorted(pattern for pattern in wanted if not any(arguments.data.glob(pattern)))
    if missing:
        parser.error(f"--data: {arguments.data} has no {' and no '.join(missing)}")
    return arguments


def noted(label: str, timing: Timing) -> Timing:
    print(f"{label}: {timing.round_s:.4f} s a round, the first after {timing.first_round_s:.1f} s", file=sys.stderr)
    return timing


def compare(bench: Bench, name: str, frameworks: list[str], repeats: int) -> tables.Repeats:
    workload = WORKLOADS[name]
    frameworks = [each for each in FRAMEWORKS if each in frameworks and each in ("fedloom", *workload.rivals)]
    plays_longer = "fedloom" in frameworks and workload.own_rounds != workload.rounds
    accuracy = {"accuracy": bench.simulated_accuracy(workload)} if plays_longer else {}

    def timed(framework: str) -> Timing:
        if framework != "fedloom":
            return bench.rival(framework, workload)
        return dataclasses.replace(bench.fedloom(workload, workload.own_rounds), **accuracy)

    return [{each: noted(f"{name}, {each}", timed(each)) for each in frameworks} for _ in range(repeats)]


def first_round_s(bench: Bench) -> float:
    return bench.fedloom(WORKLOADS["mlp"], rounds=2).first_round_s


def main() -> None:
    arguments = parse_arguments()
    chosen = arguments.workloads
    frameworks = arguments.frameworks
    repeats = arguments.repeats
    with tempfile.TemporaryDirectory(prefix="fedloom-benchmark-") as scratch:
        bench = Bench(arguments.data.resolve(), arguments.environments.resolve(), Path(scratch))
        for peer in PEERS:
            if peer in frameworks and any(peer in WORKLOADS[name].rivals for name in chosen if name in WORKLOADS):
                bench.set_up(peer)
        # This also leaves a used home for all the other runs.
        new_home = [first_round_s(bench)] if "fedloom" in frameworks else []

        results = {name: compare(bench, name, frameworks, repeats) for name in WORKLOADS if name in chosen}
        if results:
            print(tables.frameworks(results), end="\n\n", flush=True)
        if "async" in chosen:
            timings = [
                {name: noted(name, bench.fedloom(each, each.rounds)) for name, each in STRATEGIES.items()}
                for _ in range(repeats)
            ]
            print(tables.strategies(timings), end="\n\n", flush=True)
        if "start-up" in chosen:
            mlp = {
                name: [each[name].first_round_s for each in results.get("mlp", []) if name in each]
                for name in FRAMEWORKS
            }
            seconds = {
                "`fedloom --help`": [bench.help_s() for _ in range(5)],
                "First round, new home": new_home,
                "First round, used home": mlp["fedloom"] or [first_round_s(bench)],
                "Flower's first round": mlp["flower"],
            }
            with bench.servers_up():
                seconds["First round, `fedloom up` running"] = [first_round_s(bench) for _ in range(repeats)]
            print(tables.start_up(seconds))


if __name__ == "__main__":
    main()
