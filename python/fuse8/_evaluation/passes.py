"""Passes over the text, in which some rows take each step beside the reference."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from ..errors import DataError, FileError
from ..plan import Plan
from .predictor import Predictor, longest_step
from .scores import Prediction, Tally

BLOCK_LOGITS = 1 << 18  # that NumPy works on at a time, so that they stay in a cache
PASS_BYTES = 4 << 30  # for the rows that run beside the reference together; further ones take another pass


def divide_into_passes(plans: Mapping[str, Plan]) -> list[list[str]]:
    passes: list[list[str]] = [[]]
    held = 0
    for name, plan in plans.items():
        size = plan.explain_json()["memory"]["total"]
        if passes[-1] and held + size > PASS_BYTES:
            passes.append([])
            held = 0
        passes[-1].append(name)
        held += size
    return passes


class Spool:
    """The windows wait in a file, so that a bad text fails at once and a pipe can serve several passes."""

    def __init__(self, file: IO[bytes], windows: Iterable[list[int]], most: int | None, vocabulary: int) -> None:
        self._file, self.count, self.tokens = file, 0, 0
        for window in windows:
            ids = window if most is None else window[: most - self.tokens + 1]
            if max(ids) >= vocabulary:
                raise DataError(f"the tokenizer gives the id {max(ids)}, which is not among the model's {vocabulary}")
            if len(ids) > 1:
                self._write(np.array([len(ids), *ids], np.int32))
                self.count += 1
                self.tokens += len(ids) - 1
            if self.tokens == most:
                break

    def _write(self, record: NDArray[np.int32]) -> None:
        try:
            self._file.write(record.tobytes())
        except OSError as problem:
            raise FileError(f"cannot keep the tokens in {tempfile.gettempdir()}: {problem.strerror}") from None

    def _read(self, count: int) -> NDArray[np.int32]:
        return np.frombuffer(self._file.read(4 * count), np.int32)

    def __iter__(self) -> Iterator[NDArray[np.int32]]:
        self._file.seek(0)
        return (self._read(int(self._read(1)[0])) for _ in range(self.count))


def _score_step(
    logits: Sequence[NDArray[Any] | None], targets: NDArray[np.int32], tallies: Sequence[Tally]
) -> set[int]:
    """The reference comes first. Returns the indices of those that have no figures from here on."""
    lost = {index for index, each in enumerate(logits) if each is None}
    rows = max(BLOCK_LOGITS // max((each.shape[1] for each in logits if each is not None), default=1), 1)
    for at in range(0, len(targets), rows):
        reference = None
        for index, each in enumerate(logits):
            if each is None or index in lost:
                continue
            own = Prediction(each[at : at + rows], targets[at : at + rows])
            if not tallies[index].add(own, reference):
                lost.add(index)
            elif index == 0:
                reference = own
    return lost


def run_pass(predictors: Sequence[Predictor], tallies: Sequence[Tally], windows: Spool) -> Iterator[int]:
    """Yields the count of tokens so far after each step."""
    done = 0
    step = min(longest_step(each.instance.plan) for each in predictors)
    for number, window in enumerate(windows, 1):
        for start in range(0, len(window) - 1, step):
            ids, targets = window[:-1][start : start + step], window[1:][start : start + step]
            pairs = zip(predictors, tallies, strict=True)
            logits = [None if tally.overflow else each.logits(ids, start, len(window) - 1) for each, tally in pairs]
            for index in _score_step(logits, targets, tallies):
                tallies[index].overflow = tallies[index].overflow or number
            yield (done := done + len(ids))
