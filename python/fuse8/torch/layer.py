"""The module: its parameters, its state_dict, and the tensors that it takes."""

import copy
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from .._abi import Events, Role
from .._library import PathLike, resolve, wrong_type
from .._overlay import Overlay
from ..errors import TensorError, UnsupportedError
from ..instance import Health
from ..options import check_layer_keywords
from ..plan import Plan, TensorInfo, compile, compile_text
from ..tensor import TensorLike, as_tensor, load_tensors
from ._caller import Caller
from ._fp8_state import Fp8State
from ._ops import autocast_type, run
from ._program import find_program, hold_precision, register, torch_dtype

STATE_PREFIX = "fp8_state."
_AS_COMPILED: dict[str, Any] = {"mode": "train", "target": "cpu", "functional": True}
_DERIVED = (
    *("_key", "_caller", "_autocast_keys", "_param_names", "_param_paths", "_input_names", "_folded_ranks"),
    *("_result_sources", "fp8_state"),
)
AUTOCAST_TYPES = {torch.bfloat16: "bf16", torch.float16: "f16"}


def _is_text(spec: str) -> bool:
    """Every spec has a layer's brace or an import's quote. Path.exists would raise for one longer than a name."""
    return ("{" in spec or '"' in spec) and not os.path.exists(spec)  # noqa: PTH110


def _as_torch(tensor: TensorLike) -> torch.Tensor:
    return tensor if isinstance(tensor, torch.Tensor) else as_tensor(tensor).torch()


class Layer(torch.nn.Module):
    """A spec as a module: its inputs are the arguments, and its params are parameters of the same names.

    `spec` is the path of a spec or of a Hugging Face model folder, or a spec's text. The params start as copies of
    `params`, else of a folder's weights, and otherwise as the spec says; a folder's are never drawn in part. They have
    the type `dtype`, by default PyTorch's, whatever type the spec computes in.

    Results that share an input's type, other than scalars, come back in the type that was given, or in autocast's.
    Autocast also sets the spec's const `dtype`, unless `defines` does. Each call casts the params afresh, and computes
    no gradient for one after `requires_grad_(False)`. On the CPU it takes `torch.get_num_threads()` threads.

    Every backward through one forward gives the same gradients, and only the first records amaxes. `state_dict` has
    the histories as `fp8_state.NAME`, and weights that are loaded without any start from empty ones. `.to`, `deepcopy`
    and pickling keep them in FP32, and a pickle needs no file. Dropout follows `torch.manual_seed`.

    Under `torch.compile`, a size that passes a bound costs a new trace. Under `torch.use_deterministic_algorithms`,
    attention runs without cuDNN. On a GPU a layer runs on PyTorch's current stream. Equal layers share an instance, and
    so what `wait` returns; after an id out of range, none of their steps writes the FP8 state until then.
    """

    def __init__(
        self,
        spec: PathLike,
        params: Mapping[str, TensorLike] | None = None,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        check_layer_keywords(options)
        given = params or {}
        self._folder: Path | None = None  # if the params start as a folder's weights
        if isinstance(spec, str) and _is_text(spec):
            plan = compile_text(spec, **_AS_COMPILED, **options)
        elif Path(spec).is_dir():
            overlay = Overlay(resolve(spec), given, needs_own=params is None)
            self._folder = Path(spec).resolve() if overlay.has_own else None
            plan = compile(spec, **_AS_COMPILED, weights=overlay.merged if params else None, **options)
            weights = overlay.fit(plan._handle)
            if weights:
                plan.initial_params(given=weights)  # which refuses those that are missing or left over
            params = {info.name: weights[info.name] for info in plan.with_role(Role.PARAM) if info.name in weights}
        else:
            plan = compile(spec, **_AS_COMPILED, **options)
        self._options = copy.deepcopy(options)
        for info in plan.with_role(Role.PARAM):
            self._add_param(info, device, dtype)
        self._adopt(plan)
        state = {name for name in given if name.startswith(STATE_PREFIX) and name not in self._param_names}
        self._initialize({name: each for name, each in (params or {}).items() if name not in state})
        histories = self.fp8_state.views()
        self.fp8_state.load(
            {name: _as_torch(given[key]) for name in histories if (key := STATE_PREFIX + name) in state}
        )

    def _adopt(self, plan: Plan) -> None:
        """Sets all that follows from the spec and the options."""
        spec, defines = plan.info.spec, self._options.get("defines") or {}
        options = hold_precision(self._options, plan)
        program = register(spec, options, plan)
        self._key, self._caller = program.key, Caller()
        follows_autocast = "dtype" not in defines and re.search(r"^\s*const\s+dtype\b", spec, re.MULTILINE)
        self._autocast_keys: dict[torch.dtype | None, str] = {
            dtype: register(spec, {**options, "defines": {**defines, "dtype": name}}).key
            for dtype, name in AUTOCAST_TYPES.items()
            if follows_autocast
        }
        self._param_names = [info.name for info in program.params]
        self._param_paths = [(name.split(".")[:-1], name.split(".")[-1]) for name in self._param_names]
        self._input_names = [info.name for info in program.inputs]
        self._folded_ranks = {at: len(info.shape) for at, info in enumerate(program.inputs) if _rows_vary(info)}
        self._result_sources = [_sources_of(info, program.inputs) for info in program.results]
        self.fp8_state = Fp8State(program, self._device())

    # ---- Params

    def _add_param(self, info: TensorInfo, device: torch.device | str | None, dtype: torch.dtype | None) -> None:
        is_float = torch_dtype(info.dtype).is_floating_point
        values = torch.empty(info.shape, device=device, dtype=dtype if is_float else torch_dtype(info.dtype))
        *path, leaf = info.name.split(".")
        owner: torch.nn.Module = self
        try:
            for part in path:
                if part not in owner._modules:
                    owner.add_module(part, torch.nn.Module())
                owner = owner.get_submodule(part)
            owner.register_parameter(leaf, torch.nn.Parameter(values, requires_grad=is_float and not info.frozen))
        except KeyError as problem:
            raise UnsupportedError(f"a module cannot have the param '{info.name}': {problem.args[0]}") from None

    def _present_params(self) -> list[torch.Tensor]:
        """By attribute, which also finds what torch.func or a parametrization has put in a parameter's place."""
        params = []
        for path, leaf in self._param_paths:
            owner: Any = self
            for part in path:
                owner = owner._modules[part]
            params.append(getattr(owner, leaf))
        return params

    def _device(self) -> torch.device:
        return next((param.device for param in self.parameters()), torch.device("cpu"))

    def _initialize(self, given: Mapping[str, TensorLike]) -> None:
        params = dict(zip(self._param_names, self._present_params(), strict=True))
        values = {name: _as_torch(each) for name, each in given.items()}
        for name, value in values.items():
            if name not in params:
                raise TensorError(f"the spec has no param '{name}'; it has {', '.join(list(params)[:8])}")
            if value.shape != params[name].shape:
                raise TensorError(f"'{name}' is {list(value.shape)}, but the spec needs {list(params[name].shape)}")
            if value.is_floating_point() and value.element_size() == 1:
                raise UnsupportedError(f"'{name}' holds FP8 codes, and a layer trains wider weights")
        if any(name not in values and not param.is_meta for name, param in params.items()):
            placeholders = {name: torch.empty(0, device="cpu") for name in values}
            drawn = find_program(self._key).plan.initial_params(
                int(torch.randint(2**62, (), device="cpu")), placeholders
            )
            values = {name: tensor.torch() for name, tensor in drawn.items()} | values
        with torch.no_grad():
            for name, value in values.items():
                params[name].copy_(value)

    def reset_parameters(self) -> None:
        """Reads a folder's weights again, or draws the spec's first values, and empties the FP8 state."""
        own = load_tensors(self._folder) if self._folder else {}
        self._initialize({name: own[name] for name in self._param_names if name in own})
        self.fp8_state.load({})

    def weights_changed(self) -> None:
        """Needed only with `zero_redundancy_weights`, after a write behind PyTorch's back, as through `.data`."""
        for executable in self._caller.executables.values():
            executable.forget_weights()

    # ---- Running

    @property
    def plan(self) -> Plan:
        """The plan of the last call, or before any the one for the CPU."""
        return self._caller.last.executable.plan if self._caller.last else find_program(self._key).plan

    def _name_inputs(self, inputs: Sequence[torch.Tensor], named: Mapping[str, torch.Tensor]) -> Sequence[torch.Tensor]:
        names = self._input_names
        if len(inputs) + len(named) != len(names) or (named and set(named) != set(names[len(inputs) :])):
            raise TypeError(
                f"the layer takes ({', '.join(names)}), but got {len(inputs)} by position and {list(named)}"
            )
        given = [*inputs, *(named[name] for name in names[len(inputs) :])] if named else inputs
        for name, tensor in zip(names, given, strict=True):
            if not isinstance(tensor, torch.Tensor):
                raise wrong_type(f"'{name}'", "a tensor", tensor)
        return given

    def forward(self, *inputs: torch.Tensor, **named: torch.Tensor) -> Any:
        """Returns the result, or a tuple of several."""
        given = self._name_inputs(inputs, named)
        operands, is_folded = [*given, *self._present_params()], False
        for at, rank in self._folded_ranks.items():
            if given[at].dim() > rank:
                operands[at], is_folded = given[at].flatten(0, given[at].dim() - rank), True
        state = self.fp8_state
        if operands and state.values.device != operands[-1].device:  # they have moved without `to`, as under FSDP
            state.move(operands[-1].device)
        autocast = autocast_type(state.values.device)
        results = run(self._autocast_keys.get(autocast, self._key), self._caller, operands, state.values, self.training)
        for at, (like_rows, like_type) in enumerate(self._result_sources):
            result = self._unfold(results[at], like_rows, given) if is_folded else results[at]
            results[at] = _retype(result, None if like_type is None else given[like_type], autocast)
        return results[0] if len(results) == 1 else tuple(results)

    def _unfold(self, result: torch.Tensor, sources: Sequence[int], given: Sequence[torch.Tensor]) -> torch.Tensor:
        for source in sources:
            extra = given[source].dim() - self._folded_ranks[source]
            if extra > 0 and result.shape[0] == math.prod(given[source].shape[: extra + 1]):
                return result.unflatten(0, given[source].shape[: extra + 1])
        return result

    def wait(self) -> Events:
        """Waits for the layer's work, and returns what it met. On a GPU, this is where an id out of range raises."""
        return self._caller.wait()

    def health(self) -> list[Health]:
        """The counters of the last call's plan, for a layer made with `health=True`. Empty before the first call."""
        return self._caller.last.executable.instance.health() if self._caller.last else []

    def extra_repr(self) -> str:
        program = find_program(self._key)
        inputs = ", ".join(f"{info.name}: {info.dtype}{list(info.shape)}" for info in program.inputs)
        return f"({inputs}) -> {', '.join(info.name for info in program.results)}, recipe={self.plan.info.recipe}"

    # ---- State dicts, and copies

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + STATE_PREFIX + name: history for name, history in self.fp8_state().items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Weights that come without any FP8 state, as a PyTorch module's do, start with empty histories."""
        keys = {name: prefix + STATE_PREFIX + name for name in self.fp8_state.views()}
        given = {name: state_dict.pop(key) for name, key in keys.items() if key in state_dict}
        if given:
            missing_keys.extend(key for name, key in keys.items() if name not in given)
        if given or any(prefix + name in state_dict for name in self._param_names):
            try:
                self.fp8_state.load(given)
            except TensorError as problem:
                error_msgs.append(str(problem))
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> "Layer":
        """Behind .to() and its kin. A layer that has left a device keeps no memory there."""
        super()._apply(fn, recurse)
        self.fp8_state.move(self._device())
        self._caller.leave(self._device())
        return self

    def __getstate__(self) -> dict[str, Any]:
        """Beside a module's own attributes, a pickle has the plan, the options and the histories."""
        kept = {name: value for name, value in super().__getstate__().items() if name not in _DERIVED}
        return {**kept, "_cpu_plan": find_program(self._key).plan, "_fp8_state": self.fp8_state()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        kept: dict[str, Any] = {"_folder": None, **state}
        plan, histories = kept.pop("_cpu_plan"), kept.pop("_fp8_state")
        super().__setstate__(kept)
        self._adopt(plan)
        self.fp8_state.load(histories)


def _rows_vary(info: TensorInfo) -> bool:
    return bool(info.varies) and info.varies[0]


def _sources_of(result: TensorInfo, inputs: Sequence[TensorInfo]) -> tuple[list[int], int | None]:
    """The inputs whose rows a result may have, and the first that has its type: what was done to them is undone."""
    like_rows = [
        at
        for at, each in enumerate(inputs)
        if _rows_vary(each) and _rows_vary(result) and each.shape[0] == result.shape[0]
    ]
    return like_rows, next((at for at, each in enumerate(inputs) if each.dtype == result.dtype), None)


def _retype(result: torch.Tensor, source: torch.Tensor | None, autocast: torch.dtype | None) -> torch.Tensor:
    dtype = autocast or (result if source is None else source).dtype
    is_kept = dtype is result.dtype or not result.is_floating_point() or not result.dim()  # a loss stays wide
    return result if is_kept else result.to(dtype)
