"""A model's own weights, with those that are given in their place. The library merges them, as for the command."""

import bisect
import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

from ._abi import DType
from ._hub import locate
from ._library import Handle, PathLike, call, call_for_path, encode, library, wrong_type
from .errors import TensorError, UnsupportedError
from .tensor import (
    Tensor,
    TensorLike,
    TensorSet,
    as_tensor,
    check_sources,
    is_torch,
    mapped_views,
    weight_set,
    whole_sources,
    with_scales,
)

GivenWeights: TypeAlias = "Mapping[str, TensorLike] | Sequence[PathLike]"


def byte_count(tensor: Tensor) -> int:
    return int(math.prod(tensor.shape) * library().f8_dtype_size(DType[tensor.dtype.upper()]))


def _part_of(whole: Tensor, offset: int, shape: tuple[int, ...]) -> Tensor:
    """Such as one expert of several. The offset is in bytes."""
    if (offset, shape) == (0, whole.shape):
        return whole
    if not is_torch(whole):
        whole._expose()  # after which it stays where it is
        return dataclasses.replace(whole, shape=shape, address=whole.address + offset, owner=whole, _scales=())
    flat = whole.torch().view(-1)  # so that it is known if PyTorch moves the memory
    return as_tensor(flat[offset // flat.element_size() :][: math.prod(shape)].view(shape))


class Overlay:
    """`model` is a local path, which has weights if it is a folder. Of several paths of weights, the last wins.

    A plan is compiled for `merged`, which knows the configs as the command's set does, and runs with what `fit` gives.
    """

    def __init__(
        self,
        model: str | None,
        weights: "GivenWeights | None",
        *,
        needs_own: bool = False,
        adapter: PathLike | None = None,
    ) -> None:
        if isinstance(weights, str | os.PathLike):
            raise wrong_type("the weights", "a dict of tensors, or a list of paths", weights)
        self.model, self.merged, self._above = model, TensorSet(), TensorSet()
        self._paths = [locate(path, "weights") for path in weights] if isinstance(weights, Sequence) else []
        self._given = {} if weights is None or isinstance(weights, Sequence) else with_scales(weights)
        self.is_folder = model is not None and not Path(model).is_file()
        self.has_given = bool(self._paths or self._given)
        try:
            if model is not None and self.is_folder:
                call("f8_tensors_load", self.merged.handle, encode(model))
        except (TensorError, UnsupportedError):  # a folder may have only its config.json, or weights in another form
            if needs_own and not self.has_given:
                raise
        self.has_own = bool(library().f8_tensors_count(self.merged.handle))
        for path in self._paths:
            call("f8_tensors_load_weights", self.merged.handle, encode(path))
        if self._given:
            self._above = weight_set(self._given)
            call("f8_tensors_overlay", self.merged.handle, self._above.handle)
        if adapter is not None:
            call("f8_tensors_load_adapter", self.merged.handle, encode(locate(adapter, "adapter")))
            self.has_given = True
        self.params = self._views()

    def _views(self) -> dict[str, Tensor]:
        """Those that were given stay the caller's, so that `Weights` can follow writes to them."""
        views = mapped_views(self.merged, Path(self.model or ""), describes_model=not self.has_given)
        spans = sorted((each.address, byte_count(each), name) for name, each in self._above.borrowed.items())
        for name, view in views.items():
            if at := bisect.bisect(spans, (view.address, math.inf)):
                start, size, source = spans[at - 1]
                if name in self._given and self._above.borrowed[name].address == view.address:
                    start, source = view.address, name
                if view.address < start + size and self._given[source].dtype == view.dtype:
                    views[name] = _part_of(self._given[source], view.address - start, view.shape)
        return views

    @property
    def is_quantized(self) -> bool:
        return bool(library().f8_tensors_are_quantized(self.merged.handle))

    def fit(self, plan: Handle) -> dict[str, Tensor]:
        """The params, by the plan's names. It refuses weights that are of another model, or that mix two."""
        merged = self.merged.handle
        call("f8_tensors_name_for", merged, plan)
        if self.merged.names() != list(self.params):
            self.params = self._views()
        check_sources(plan, self._given)
        for path in self._paths:
            call("f8_plan_check_folder", plan, encode(path), merged)
        call("f8_plan_check_overlay", plan, merged, None)
        return self.params

    def settings_folders(self) -> list[Path]:
        """Where to look for the generation config and the tokenizer, in order."""
        model = None if self.model is None else encode(self.model)
        sources: list[PathLike] = [*self._paths, *whole_sources(self._given)]
        folders = [Path(call_for_path("f8_folder_of_weights", encode(each), model)) for each in reversed(sources)]
        return [*(each for each in folders if each.is_dir()), *([Path(self.model)] if self.model else [])]
