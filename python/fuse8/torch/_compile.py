"""The public calls of the backend for torch.compile, which is imported only when one needs it."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from ..errors import OptionError, UnsupportedError

if TYPE_CHECKING:
    from ._backend.report import Report

OLDEST_PYTORCH = (2, 13)  # the backend reads what Dynamo records, which changes between releases


class _Backend:
    """What torch.compile finds under the name "fuse8". Its `options` are those of a `Layer`.

    In a checkout that is not installed, give this object as the backend. A linear counts as an output head if its
    result reaches no other layer and no residual sum in its graph, and as a router if it reaches a `topk`, an `argmax`
    or a sort before any other layer. Ops stay in PyTorch under a transform such as `vmap`, if they write to a tensor
    that anything else can see, or if they are in a run without a linear or attention.

    One backward frees the tape of a whole spec, and the zero gradient of an unused result gives NaN at an infinite
    slope. On the CPU, an id or a label out of range raises `fuse8.DataError`.
    """

    __name__ = "fuse8"

    def __call__(
        self, graph: fx.GraphModule, _inputs: object, *, options: Mapping[str, Any] | None = None, mode: str = "default"
    ) -> fx.GraphModule:
        if tuple(map(int, torch.__version__.split(".")[:2])) < OLDEST_PYTORCH:
            raise UnsupportedError(f"the backend fuse8 needs PyTorch 2.13 or later, and this is {torch.__version__}")
        from ._backend import compile_graph

        if mode != "default":
            raise OptionError(f"the backend fuse8 has no mode '{mode}'; give it the compile options as `options`")
        return compile_graph(graph, options or {})

    def reset(self) -> None:
        """For torch.compiler.reset."""
        from ._backend import report

        report.forget()


backend = _Backend()


def explain() -> "Report":
    """What the backend has made of each graph since the last `torch.compiler.reset()`."""
    from ._backend import report

    return report.collect()


def install() -> None:
    """Adds "fuse8" to Accelerate's fixed list of backends, which the Hugging Face Trainer goes through too."""
    from accelerate.utils import DynamoBackend

    member = str.__new__(DynamoBackend, "FUSE8")
    member._name_ = member._value_ = "FUSE8"
    DynamoBackend._value2member_map_.setdefault("FUSE8", member)
