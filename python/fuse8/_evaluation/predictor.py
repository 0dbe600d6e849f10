"""The logits at every position of a window, from a plan with a paged cache or from one that takes whole sequences."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._abi import Events, Role
from ..errors import UnsupportedError
from ..instance import Instance
from ..plan import Plan

_SERVING_INPUTS = {"input_ids", "positions", "offsets", "pages", "logit_rows"}
_PAGE_UNUSED, _PAGE_TO_COME = -1, -2  # they tell LongRoPE the length of the whole sequence


def check_is_language_model(plan: Plan) -> None:
    inputs, ids = {each.name for each in plan.with_role(Role.INPUT)}, plan.tensors.get("input_ids")
    results = [each.name for each in plan.with_role(Role.RESULT)]
    if "logits" not in results or inputs not in ({"input_ids"}, _SERVING_INPUTS) or not ids or not ids.shape:
        raise UnsupportedError(
            "to be evaluated, a model takes input_ids alone or the inputs of serving.f8, and gives logits; "
            f"this one takes {', '.join(sorted(inputs)) or 'nothing'} and gives {', '.join(results)}"
        )


def is_paged(plan: Plan) -> bool:
    return "pages" in plan.tensors


def vocabulary_size(plan: Plan) -> int:
    return plan.tensors["logits"].shape[-1]


def longest_window(plan: Plan) -> int:
    if not is_paged(plan):
        return plan.tensors["input_ids"].shape[-1]
    page_count, page_size, _ = plan.with_role(Role.LAYER_STATE)[0].shape
    return min(plan.tensors["pages"].shape[1], page_count) * page_size


def longest_step(plan: Plan) -> int:
    if not is_paged(plan):
        return longest_window(plan)
    return min(plan.tensors[name].shape[0] for name in ("input_ids", "logit_rows"))


class Predictor:
    def __init__(self, instance: Instance) -> None:
        self.instance = instance
        self._inputs = self._paged_inputs if is_paged(instance.plan) else self._whole_inputs

    def logits(self, ids: NDArray[np.int32], start: int, length: int) -> NDArray[Any] | None:
        """A row for each of the ids, which follow `start` others of `length`, until the next call. None on overflow."""
        self.instance.forward(self._inputs(ids, start, length))
        if self.instance.wait() & Events.NONFINITE_CAST:
            return None
        logits = self.instance["logits"].numpy()
        return logits.reshape(-1, logits.shape[-1])[: len(ids)]

    def _paged_inputs(self, ids: NDArray[np.int32], start: int, length: int) -> dict[str, NDArray[np.int32]]:
        plan, rows = self.instance.plan, np.arange(len(ids), dtype=np.int32)
        pages = np.arange(plan.tensors["pages"].shape[1], dtype=np.int32)
        page_size = plan.with_role(Role.LAYER_STATE)[0].shape[1]
        pages[math.ceil((start + len(ids)) / page_size) :] = _PAGE_TO_COME
        pages[math.ceil(length / page_size) :] = _PAGE_UNUSED
        return {
            "input_ids": ids,
            "positions": rows + np.int32(start),
            "offsets": np.array([0, len(ids)], np.int32),
            "pages": pages[None],
            "logit_rows": rows,
        }

    def _whole_inputs(self, ids: NDArray[np.int32], _start: int, _length: int) -> dict[str, NDArray[np.int32]]:
        """An axis of a fixed size is filled with repeats, which a causal model's first rows do not see."""
        wanted = self.instance.plan.tensors["input_ids"]
        least = [1] * (len(wanted.shape) - 1) + [len(ids)]
        shape = [low if varies else size for low, size, varies in zip(least, wanted.shape, wanted.varies, strict=True)]
        return {"input_ids": np.tile(np.resize(ids, shape[-1]), math.prod(shape[:-1])).reshape(shape)}
