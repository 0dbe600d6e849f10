"""LoRA adapters, in the form that peft saves and loads."""

from collections.abc import Mapping

from ._hub import locate_model
from ._library import PathLike, call, encode, resolve
from ._overlay import GivenWeights, Overlay
from .plan import compile
from .tensor import Tensor, TensorLike, TensorSet, as_tensors, training_plans


def load_adapter(adapter: PathLike, model: PathLike | None, weights: "GivenWeights | None" = None) -> dict[str, Tensor]:
    """A model's weights with an adapter among them. A plan that is compiled for these applies it, or trains it.

    The adapter and the model are folders or hub ids. `weights` replace the model's own, and for a spec are all of them.
    """
    return Overlay(
        None if model is None else locate_model(model, None), weights, needs_own=True, adapter=adapter
    ).params


def export_adapter(
    folder: PathLike, weights: Mapping[str, TensorLike], output: PathLike, *, family: PathLike | None = None
) -> None:
    """Writes the adapter among the weights to a new or empty folder, for peft to load onto the model in `folder`."""
    folder, viewed = resolve(folder), as_tensors(weights)
    plans = training_plans(viewed) or [compile(folder, family=family, target="cpu")._handle]
    given = TensorSet(viewed)
    call("f8_plan_export_adapter", plans[0], encode(folder), given.handle, encode(output))
