"""Compares programs on a machine whose speed drifts, by having them take turns."""

import sys
from collections.abc import Callable, Mapping, Sequence
from statistics import median

from .process import Failure
from .table import print_table


def take_turns(programs: Mapping[str, Callable[[], float]], rounds: int, baselines: Sequence[str]) -> bool:
    """Prints a table of the programs, each of which returns a time in ms. Returns whether all of them ran."""
    times: dict[str, list[float]] = {name: [] for name in programs}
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

    ran = {name: own for name, own in times.items() if name not in failures}
    rows = [[name, _summary(own, 1), *(_ratios(own, ran.get(b)) for b in baselines)] for name, own in ran.items()]
    print(f"Medians of {rounds} rounds, with their ranges. Ratios are taken round by round.")
    print_table(["Program", "Step, ms", *(f"Ratio to {baseline}" for baseline in baselines)], rows)
    for name, reason in failures.items():
        print(f"Failed: {name}: {reason}")
    return not failures


def _ratios(own: Sequence[float], baseline: Sequence[float] | None) -> str:
    if baseline is None or own is baseline:
        return ""
    return _summary([a / b for a, b in zip(own, baseline, strict=True)], 3)


def _summary(values: Sequence[float], digits: int) -> str:
    return f"{median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"
