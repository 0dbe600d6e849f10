"""Compares programs on a machine whose speed drifts, by having them take turns."""

import sys
from collections.abc import Callable, Mapping, Sequence
from statistics import median
from typing import TypeVar

from .process import Failure
from .table import print_table

Programs = Mapping[str, Callable[[], float]]  # each returns a time in ms
Times = dict[str, list[float]]
_Item = TypeVar("_Item")


def order_in_round(items: Sequence[_Item], number: int) -> Sequence[_Item]:
    """Every other round runs backwards, so that a steady drift favours no program."""
    return items[::-1] if number % 2 else items


def ratios(above: Sequence[float], below: Sequence[float]) -> list[float]:
    """Round by round."""
    return [a / b for a, b in zip(above, below, strict=True)]


def summary(values: Sequence[float], digits: int) -> str:
    return f"{median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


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
        for name in order_in_round(list(programs), number):
            if name not in failures:
                try:
                    times[name].append(programs[name]())
                except Failure as failure:
                    failures[name] = failure
    return {name: own for name, own in times.items() if name not in failures}, failures


def print_turns(ran: Times, failures: Mapping[str, Failure], baselines: Sequence[str]) -> None:
    rounds = max(map(len, ran.values()), default=0)
    rows = [[name, summary(own, 1), *(_ratio_cell(own, ran.get(b)) for b in baselines)] for name, own in ran.items()]
    print(f"Medians of {rounds} rounds, with their ranges. Ratios are taken round by round.")
    print_table(["Program", "Step, ms", *(f"Ratio to {baseline}" for baseline in baselines)], rows)
    for name, reason in failures.items():
        print(f"Failed: {name}: {reason}")


def _ratio_cell(own: Sequence[float], baseline: Sequence[float] | None) -> str:
    return "" if baseline is None or own is baseline else summary(ratios(own, baseline), 3)
