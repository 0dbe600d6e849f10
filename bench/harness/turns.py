"""Compares programs on a machine whose speed drifts, by having them take turns."""

import sys
from collections.abc import Callable, Mapping, Sequence
from statistics import median

from .process import Failure
from .table import print_table

Programs = Mapping[str, Callable[[], float]]  # each returns a time in ms
Times = dict[str, list[float]]


def take_turns(programs: Programs, rounds: int, baselines: Sequence[str]) -> bool:
    """Prints a table of the programs. Returns whether all of them ran."""
    times, failures = run_turns(programs, rounds)
    print_turns(times, failures, baselines)
    return not failures


def run_turns(programs: Programs, rounds: int) -> tuple[Times, dict[str, Failure]]:
    times: Times = {name: [] for name in programs}
    failures: dict[str, Failure] = {}
    for number in range(rounds):
        print(f"Round {number + 1} of {rounds}", file=sys.stderr)
        # Every other round runs backwards, so that a steady drift favours no program.
        for name in list(programs)[:: -1 if number % 2 else 1]:
            if name not in failures:
                try:
                    times[name].append(programs[name]())
                except Failure as failure:
                    failures[name] = failure
    return {name: own for name, own in times.items() if name not in failures}, failures


def print_turns(ran: Times, failures: Mapping[str, Failure], baselines: Sequence[str]) -> None:
    rounds = max(map(len, ran.values()), default=0)

    rows = [[name, _summary(own, 1), *(_ratios(own, ran.get(b)) for b in baselines)] for name, own in ran.items()]
    print(f"Medians of {rounds} rounds, with their ranges. Ratios are taken round by round.")
    print_table(["Program", "Step, ms", *(f"Ratio to {baseline}" for baseline in baselines)], rows)
    for name, reason in failures.items():
        print(f"Failed: {name}: {reason}")


def _ratios(own: Sequence[float], baseline: Sequence[float] | None) -> str:
    if baseline is None or own is baseline:
        return ""
    return _summary([a / b for a, b in zip(own, baseline, strict=True)], 3)


def _summary(values: Sequence[float], digits: int) -> str:
    return f"{median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"
