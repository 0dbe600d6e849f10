"""How long a context and how large a cache a model gets, within the memory at hand."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from .._abi import DType, Role
from .._library import library
from .._text import require
from ..devices import free_gpu_memory
from ..plan import Plan, TensorInfo

# Of the memory that the model leaves free. The host's is shared with other programs, and a GPU's with its libraries.
HOST_SHARE, GPU_SHARE = 0.5, 0.8
MOST_SHARE = 0.9  # a cache that was sized before compiling stays if it takes no more
LEAST_TOKENS = 2048  # it is tried whatever seems free, since an allocation that fails says more than a useless context


def _bytes(tensors: Iterable[TensorInfo]) -> int:
    return sum(math.prod(each.shape) * library().f8_dtype_size(DType[each.dtype.upper()]) for each in tensors)


def _free_host_memory() -> int:
    """Within the limit of the process's cgroup, as in a container."""
    free = require("psutil", "choosing a context", "serve").virtual_memory().available
    budget = require("proclimits", "choosing a context", "serve").get_memory_budget()
    return int(min(free, budget.available) if budget else free)


@dataclasses.dataclass(frozen=True)
class Room:
    """The memory that a model leaves free for its cache."""

    bytes: int
    share: float

    @staticmethod
    def beside(target: str, params: int, prepared: int = 0, workspace: int = 0) -> "Room":
        if target == "cpu":  # where params are mapped from their files, and need not stay once they are prepared
            return Room(_free_host_memory() - max(params, prepared) - workspace, HOST_SHARE)
        return Room(free_gpu_memory() - params - prepared - workspace, GPU_SHARE)

    @staticmethod
    def of(plan: Plan) -> "Room":
        info = plan.info
        return Room.beside(info.target, _bytes(plan.with_role(Role.PARAM)), info.prepared_bytes, info.workspace_bytes)


@dataclasses.dataclass(frozen=True)
class Cache:
    """The sizes of a serving plan's cache."""

    page_size: int
    max_length: int
    tokens: int
    bytes: int

    @staticmethod
    def _from_shapes(states: Sequence[Sequence[int]], table: Sequence[int] | None, size: int) -> "Cache | None":
        """None if it has none, which the engine reports."""
        if not states or len(states[0]) != 3 or not table or not size:
            return None
        pages, page_size, _ = states[0]
        return Cache(page_size, table[-1] * page_size, pages * page_size, size)

    @staticmethod
    def of(plan: Plan) -> "Cache | None":
        states, table = plan.with_role(Role.LAYER_STATE), plan.tensors.get("pages")
        return Cache._from_shapes([each.shape for each in states], table.shape if table else None, _bytes(states))

    @staticmethod
    def of_outline(outline: Mapping[str, Any]) -> "Cache | None":
        states, table = list(outline["states"].values()), outline["inputs"].get("pages")
        return Cache._from_shapes(states, table, int(outline["state_bytes"]))


def choose_sizes(
    cache: Cache, room: Room, given: Mapping[str, object], context_limit: int | None, sequences: int
) -> dict[str, int]:
    """The defines max_length and cache_tokens. `cache` is as it would be with only those that were `given`."""
    fitting = int(room.share * room.bytes * cache.tokens / cache.bytes) // cache.page_size * cache.page_size
    most = cache.tokens if "cache_tokens" in given else max(fitting, LEAST_TOKENS)
    length = cache.max_length if "max_length" in given else min(context_limit or cache.max_length, most)
    return {"max_length": length, "cache_tokens": max(length, min(length * sequences, most))}
