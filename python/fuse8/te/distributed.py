"""Recomputation, and the random generators that differ between tensor-parallel ranks."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.utils.checkpoint

from ._arguments import check_others
from ._module import Group, Trackers
from .quantization import inside, state

_MODEL_PARALLEL = "model-parallel-rng"


def _default_generator() -> torch.Generator:
    if torch.cuda.is_available():
        device = torch.cuda.current_device()  # which makes the generators
        return torch.cuda.default_generators[device]
    return torch.default_generator


class CudaRNGStatesTracker:
    """Named states of the GPU's default generator, or without a GPU of the CPU's."""

    def __init__(self) -> None:
        self.states_: dict[str, torch.Tensor] = {}
        self.seeds_: set[int] = set()

    def reset(self) -> None:
        self.states_, self.seeds_ = {}, set()

    def get_states(self) -> dict[str, torch.Tensor]:
        return dict(self.states_)

    def set_states(self, states: Mapping[str, torch.Tensor]) -> None:
        self.states_ = dict(states)

    def add(self, name: str, seed: int) -> None:
        if name in self.states_ or seed in self.seeds_:
            raise ValueError(f"the tracker already has the name '{name}' or the seed {seed}")
        self.seeds_.add(seed)
        self.states_[name] = torch.Generator(_default_generator().device).manual_seed(seed).get_state()

    @contextlib.contextmanager
    def fork(self, name: str = _MODEL_PARALLEL) -> Iterator[None]:
        if name not in self.states_:
            raise ValueError(f"the tracker has no state '{name}'")
        generator = _default_generator()
        outer = generator.get_state()
        generator.set_state(self.states_[name])
        try:
            yield
        finally:
            self.states_[name] = generator.get_state()
            generator.set_state(outer)


@contextlib.contextmanager
def _rewound(tracker: Any, states: object) -> Iterator[None]:
    present = tracker.get_states()
    tracker.set_states(states)
    try:
        yield
    finally:
        tracker.set_states(present)


def checkpoint(
    function: Callable[..., Any],
    *args: Any,
    use_reentrant: bool = True,
    distribute_saved_activations: bool = False,
    get_rng_state_tracker: Trackers | None = None,
    tp_group: Group | None = None,
    context_fn: Callable[[], Any] | None = None,
    determinism_check: str = "default",
    debug: bool = False,
    **kwargs: Any,
) -> Any:
    """PyTorch's checkpoint, whose second run is in the `autocast` of the first, and draws what the tracker drew then.

    `tp_group` is for `distribute_saved_activations` alone.
    """
    check_others({"distribute_saved_activations": distribute_saved_activations})
    if torch.compiler.is_compiling():  # which traces the function once, where it is called
        chosen = {} if context_fn is None else {"context_fn": context_fn}
        return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=False, **chosen, **kwargs)
    region, runs = state.region, itertools.count()
    contexts = (context_fn or torch.utils.checkpoint.noop_context_fn)()
    tracker = get_rng_state_tracker() if get_rng_state_tracker else None
    states = tracker.get_states() if tracker else None

    def run_in_region(*arguments: Any) -> Any:
        again = next(runs) > 0
        draws = _rewound(tracker, states) if again and tracker else contextlib.nullcontext()
        with contexts[again], inside(region), draws:
            return function(*arguments[: len(args)], **dict(zip(kwargs, arguments[len(args) :], strict=True)))

    # By position, since a reentrant checkpoint gives gradients to no other arguments.
    return torch.utils.checkpoint.checkpoint(
        run_in_region,
        *args,
        *kwargs.values(),
        use_reentrant=use_reentrant,
        determinism_check=determinism_check,
        debug=debug,
    )
