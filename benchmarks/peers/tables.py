"""The results as Markdown. A ratio is taken within each repeat, and then the median over repeats."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import median

from benchmarks.peers.running import Timing
from benchmarks.peers.workloads import PEERS, STRATEGIES

Repeats = Sequence[Mapping[str, Timing]]
"""For each repeat, every framework's timing."""


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def ratio(repeats: Repeats, rivals: Sequence[str]) -> str:
    """The fastest of the rivals' times per round over fedloom's, with its range."""
    if not rivals or "fedloom" not in repeats[0]:
        return ""
    found = [min(repeat[rival].round_s for rival in rivals) / repeat["fedloom"].round_s for repeat in repeats]
    return f"{median(found):.2f}" + (f" ({min(found):.2f}–{max(found):.2f})" if len(found) > 1 else "")


def frameworks(results: Mapping[str, Repeats]) -> str:
    rows = []
    for workload, repeats in results.items():
        for name in repeats[0]:
            timings = [repeat[name] for repeat in repeats]
            rows.append(
                [
                    workload,
                    name,
                    f"{median(each.round_s for each in timings):.3f}",
                    "1" if name == "fedloom" else ratio(repeats, [name]),
                    f"{median(each.accuracy for each in timings):.3f}",
                    f"{median(each.first_round_s for each in timings):.1f}",
                    f"{max(each.peak_mib for each in timings):.0f}",
                ]
            )
        best = ratio(repeats, [peer for peer in PEERS if peer in repeats[0]])
        if best:
            rows.append([workload, "**fastest peer**", "", f"**{best}**", "", "", ""])
    return table(
        ["Workload", "Framework", "s per round", "Over fedloom's", "Accuracy", "Start-up, s", "Peak MiB"], rows
    )


def strategies(repeats: Repeats) -> str:
    rates = [{name: STRATEGIES[name].per_round / timing.round_s for name, timing in each.items()} for each in repeats]
    rows = (
        [
            name,
            f"{median(each[name] for each in rates):.0f}",
            f"{median(each[name] / each['FedAvg'] for each in rates):.2f}",
        ]
        for name in rates[0]
    )
    return table(["Strategy, about 20 clients busy", "Clients per second", "Over FedAvg's"], rows)


def start_up(seconds: Mapping[str, Sequence[float]]) -> str:
    return table(["Start-up", "Seconds"], ([name, f"{median(each):.2f}"] for name, each in seconds.items() if each))
