"""Running and training a plan."""

import ctypes
import dataclasses
import operator
import os
import threading
import warnings
import weakref
from collections.abc import Mapping
from typing import TypeAlias

from . import _abi
from ._abi import Events, Outcome, Role, Verdict
from ._library import Handle, Resource, call, call_for_text, decode, encode, handle_of, integer, items, library
from .devices import Communicator
from .errors import ArgumentError, OrderError, TensorError
from .plan import Plan
from .tensor import (
    Tensor,
    TensorLike,
    TensorSet,
    as_tensor,
    check_sources,
    check_unmoved,
    from_struct,
    named_for,
    to_struct,
    with_origin,
)
from .weights import Weights

Bindings: TypeAlias = Mapping[str, "TensorLike | None"]
_READ = (Role.INPUT, Role.RESULT_GRAD)


@dataclasses.dataclass(frozen=True, kw_only=True)
class AdamW:
    """The settings of an update. Weight decay is for params with two axes or more, and a norm of 0 does not clip."""

    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8
    weight_decay: float = 0.0
    max_gradient_norm: float = 0.0

    def _struct(self) -> _abi.f8_optimizer_options:
        return _abi.f8_optimizer_options(
            beta1=self.beta1 or _abi.TRUE_ZERO,
            beta2=self.beta2 or _abi.TRUE_ZERO,
            epsilon=self.epsilon or _abi.TRUE_ZERO,
            weight_decay=self.weight_decay,
            max_gradient_norm=self.max_gradient_norm,
        )


@dataclasses.dataclass(frozen=True)
class Progress:
    applied: int  # updates so far
    skipped: int
    loss_scale: float  # of the next step
    loss: float  # this and the rest are of the last update, over all its micro-batches and replicas
    labels: float
    gradient_norm: float  # before clipping
    verdict: Verdict


@dataclasses.dataclass(frozen=True)
class Health:
    """The counters of one tensor that a linear casts to FP8."""

    linear: str
    tensor: str  # "input", "weight" or "grad_output"
    group: int
    amax: float  # in the last step
    scale: float  # of that amax
    peak_amax: float  # the largest finite one
    steps: int
    saturated_steps: int
    nonfinite_steps: int


def _read_health(struct: _abi.f8_health) -> Health:
    linear, _, tensor = decode(struct.name).removesuffix(".health").rpartition(".fp8.")
    amaxes = (struct.amax, struct.scale, struct.peak_amax)
    return Health(linear, tensor, struct.group, *amaxes, struct.steps, struct.saturated_steps, struct.nonfinite_steps)


@dataclasses.dataclass(frozen=True)
class Choice:
    """What runs a kernel that names an optional library, for one problem, and why."""

    stage: str
    kernel: int  # its number within the stage, as in `Plan.explain`
    layer: str
    ops: str
    library: str  # "cudnn" or "cublaslt_grouped"
    running: str  # the same, or the name of the generated kernel
    sizes: str  # the dims of the trial
    reason: str
    outcome: Outcome


def _read_choice(struct: _abi.f8_choice) -> Choice:
    texts = (struct.layer, struct.ops, struct.library, struct.running, struct.sizes, struct.reason)
    layer, ops, named, running, sizes, reason = map(decode, texts)
    outcome = Outcome(struct.outcome)
    return Choice(decode(struct.stage), struct.kernel, layer, ops, named, running, sizes, reason, outcome)


class Tape:
    """What a forward saves for its backward, from `Instance.new_tape`. It holds the inputs until then."""

    def __init__(self, spares: list[Handle], handle: Handle | None) -> None:
        self._spares = spares  # also tells whose tape this is
        self._handle = handle
        self._inputs: dict[str, Tensor] | None = None
        if handle:
            # Handed back, since the collector's thread must not destroy it while another runs the instance.
            weakref.finalize(self, spares.append, handle).atexit = False


def _flags(accumulate: bool, defer_reduction: bool) -> int:
    return (_abi.ACCUMULATE if accumulate else 0) | (_abi.DEFER_REDUCTION if defer_reduction else 0)


class Instance(Resource):
    """A plan with its memory and FP8 state. Calls release the GIL, and those from several threads take turns.

    A method that takes `tensors` binds them first. On a GPU, a step lasts until `wait`.
    """

    def __init__(
        self,
        plan: Plan,
        weights: Weights | Mapping[str, TensorLike],
        *,
        threads: int = 0,
        cpu_kernels: str | None = None,
        cuda_device: int = 0,
        cuda_stream: int = 0,
        communicator: Communicator | None = None,
        disable: str | None = None,
        context_limit: int | None = None,
    ) -> None:
        compiled = handle_of("plan", plan, Plan)
        ranks = None if communicator is None else handle_of("communicator", communicator, Communicator)
        self._plan, self._compiled = plan, compiled
        if isinstance(weights, Mapping) and any(each.name not in weights for each in plan.with_role(Role.PARAM)):
            weights = named_for(compiled, weights)
        self._weights = weights if isinstance(weights, Weights) else Weights(weights)
        params = self.weights._handle
        self._cuda_device = None if plan.info.target == "cpu" else cuda_device
        options = _abi.f8_instance_options(
            cpu_kernels=encode(cpu_kernels, "cpu_kernels") if cpu_kernels else None,
            threads=integer("threads", threads),
            cuda_stream=cuda_stream,
            cuda_device=integer("cuda_device", cuda_device),
            communicator=ranks._as_parameter_ if ranks else None,
            disable=None if disable is None else encode(disable, "disable"),
            context_limit=integer("context_limit", context_limit or 0, bits=64),
        )
        parents = (compiled, params, ranks) if ranks else (compiled, params)
        self._lock = threading.RLock()
        with self.weights._lock:
            check_sources(compiled, self.weights.tensors)
            for name, tensor in self.weights.tensors.items():
                self._check_device(name, tensor)
            check_unmoved(self.weights.tensors)
            self._owned = Handle("instance", "f8_instance_create", compiled, params, options, parents=parents)
            optimized = plan.with_role(Role.PARAM) if plan.info.optimizer != "none" else []
            self.weights._users[self._lock] = {info.name for info in optimized if not info.frozen}
            self.weights._plans[self._lock] = compiled
        self._bound: dict[str, Tensor] = {}
        self._spare_tapes: list[Handle] = []
        self._tape = Tape(self._spare_tapes, None)

    @property
    def plan(self) -> Plan:
        return self._plan

    @property
    def weights(self) -> Weights:
        """They hold the params' memory for the instance, so they can be updated but not exchanged."""
        return self._weights

    @property
    def precision(self) -> str:
        """That of the plan's info, which here also tells of FP8 weights that the plan was not compiled for."""
        with self.weights._lock:
            return call_for_text("f8_plan_precision", self._compiled, self.weights._set.handle)

    def close(self) -> None:
        with self._lock:
            self.weights._plans.pop(self._lock, None)
            self._spare_tapes.clear()
            self._spare_tapes = []  # a tape that is dropped later must not come back, since it holds the instance
            self._tape = Tape(self._spare_tapes, None)
            super().close()
            self._bound.clear()

    def _call(self, name: str, *arguments: object) -> None:
        with self._lock:
            call(name, self._handle, *arguments)

    def _run(self, name: str, *arguments: object, tensors: Bindings | None = None) -> None:
        """Binds, and makes a call that reads or writes the caller's memory."""
        with self._lock:
            if tensors is not None:
                self.bind(tensors)
            self._check_memory()
            self._call(name, *arguments)

    def _check_memory(self) -> None:
        check_unmoved(self._bound)
        check_unmoved(self.weights.tensors)

    def _follow_weights(self) -> None:
        """Gradients are for an optimizer of the caller's, which writes in place. Call this without the lock."""
        if self.plan.info.mode == "train" and self.plan.info.optimizer == "none":
            self.weights._follow()

    def _check_device(self, name: str, tensor: Tensor) -> None:
        if None not in (tensor.gpu, self._cuda_device) and tensor.gpu != self._cuda_device:
            raise TensorError(f"'{name}' is on GPU {tensor.gpu}, and the instance on GPU {self._cuda_device}")

    # ---- Tensors

    def bind(self, tensors: Bindings) -> None:
        """Binds buffers to inputs, results, gradients or layer states, without copying. None unbinds."""
        with self._lock:
            for name, source in items("the tensors", tensors):
                if source is None:
                    self._call("f8_instance_bind", encode(name), None)
                    self._bound.pop(name, None)
                    continue
                tensor, wanted = as_tensor(source, f"'{name}'"), self.plan.tensors.get(name)
                if wanted and wanted.role not in _READ and not tensor.writable:
                    raise TensorError(f"'{name}' is read-only, and a step writes to it")
                self._check_device(name, tensor)
                self._call("f8_instance_bind", encode(name), to_struct(tensor, name))
                self._bound[name] = tensor

    def __contains__(self, name: object) -> bool:
        """Whether the plan has a tensor of that name."""
        return name in self.plan.tensors

    def __getitem__(self, name: str) -> Tensor:
        """A view of a result, a gradient or a state, which the next step overwrites."""
        struct = _abi.f8_tensor()
        with self._lock:
            self._call("f8_instance_get", encode(name), struct)
            found, bound = from_struct(struct, self._handle), self._bound.get(name)
        if not bound:
            return dataclasses.replace(found, _origin=self._compiled)
        return bound if bound.shape == found.shape else dataclasses.replace(bound, shape=found.shape, owner=bound)

    def shape(self, name: str) -> tuple[int, ...]:
        """The shape that a step on the bound inputs would give a tensor."""
        struct = _abi.f8_tensor()
        self._call("f8_instance_shape", encode(name), struct)
        return tuple(struct.shape[: struct.rank])

    def gather(self, name: str) -> Tensor:
        """A copy of the whole of a tensor, such as a trained param. All ranks call this together."""
        into = TensorSet()
        self._run("f8_instance_gather", encode(name), None, into.handle)
        gathered = with_origin(into.views(), self._compiled)
        scales = tuple((other.removeprefix(name), scale) for other, scale in gathered.items() if other != name)
        return dataclasses.replace(gathered[name], _scales=scales)

    # ---- Steps

    def new_tape(self) -> Tape:
        """Another tape, so that several forwards can precede their backwards. A dropped tape's memory is reused."""
        with self._lock:
            if self._spare_tapes:
                return Tape(self._spare_tapes, self._spare_tapes.pop())
            return Tape(self._spare_tapes, Handle("tape", "f8_tape_create", self._handle, parents=(self._handle,)))

    def _choose(self, tape: Tape | None) -> Tape:
        if tape and self._owned and tape._spares is not self._spare_tapes:
            raise ArgumentError("the tape belongs to another instance")
        return tape or self._tape

    def prepare(self, tensors: Bindings | None = None) -> None:
        """Does now what the next step would do first: casts weights, and on a GPU builds the graph."""
        self._follow_weights()
        self._run("f8_instance_prepare", tensors=tensors)

    def forward(self, tensors: Bindings | None = None, *, tape: Tape | None = None) -> None:
        """The inputs must stay unchanged until the tape's backward, though others may be bound meanwhile."""
        self._follow_weights()
        with self._lock:
            chosen = self._choose(tape)
            if tensors is not None:
                self.bind(tensors)
            inputs = {name: each for name, each in self._bound.items() if self.plan.tensors[name].role == Role.INPUT}
            earlier, chosen._inputs = chosen._inputs, None
            try:
                self._run("f8_forward", chosen._handle)
            except (TensorError, OrderError):  # refused before it touched the tape
                chosen._inputs = earlier
                raise
            chosen._inputs = inputs

    def evaluate(self, tensors: Bindings | None = None, *, tape: Tape | None = None) -> None:
        """Forward without dropout, for a validation loss. No backward can follow on this tape."""
        self._follow_weights()
        with self._lock:
            chosen = self._choose(tape)
            self._run("f8_evaluate", chosen._handle, tensors=tensors)
            chosen._inputs = None

    def backward(
        self,
        tensors: Bindings | None = None,
        *,
        tape: Tape | None = None,
        accumulate: bool = False,
        defer_reduction: bool = False,
    ) -> None:
        """Also records the step's amaxes in the FP8 state. `accumulate` adds to the gradients of params."""
        with self._lock:
            chosen = self._choose(tape)
            if chosen._inputs is None and self.plan.info.mode == "train":
                raise OrderError("each backward needs a forward of its own before it, on the same tape")
            check_unmoved(chosen._inputs or {})
            self._run("f8_backward", chosen._handle, _flags(accumulate, defer_reduction), tensors=tensors)
            chosen._inputs = None

    def step(self, tensors: Bindings | None = None, *, accumulate: bool = False, defer_reduction: bool = False) -> None:
        """Forward, and for a training plan backward too."""
        self._follow_weights()
        self._run("f8_step", _flags(accumulate, defer_reduction), tensors=tensors)

    def wait(self) -> Events:
        """Returns when the steps have finished, with what they met. On a GPU, this is where bad data raise."""
        events = ctypes.c_uint32()
        self._call("f8_wait", events)
        return Events(events.value)

    def set_stream(self, cuda_stream: int) -> None:
        """Later calls run on this CUstream, after the work of earlier ones."""
        self._call("f8_instance_set_stream", cuda_stream)

    def seed(self, seed: int) -> None:
        """Starts the dropout masks again, from this seed."""
        with self._lock:
            library().f8_instance_seed(self._handle, operator.index(seed))

    def set_dropout(self, active: bool) -> None:
        """Turns dropout off, or on again, for later forwards."""
        with self._lock:
            library().f8_instance_set_dropout(self._handle, active)

    def agree(self, value: int) -> int:
        """Waits for all ranks, and gives each the largest of their values."""
        largest = ctypes.c_int32(integer("the value", value))
        self._call("f8_instance_agree", largest)
        return largest.value

    def fp8_state(self) -> dict[str, Tensor]:
        """A copy of the amax histories."""
        into = TensorSet()
        self._call("f8_instance_read_state", into.handle)
        return into.views()

    def load_fp8_state(self, state: Mapping[str, TensorLike]) -> None:
        """A history that `state` lacks becomes empty, with a warning unless it lacks all."""
        given = TensorSet(state)
        self._call("f8_instance_write_state", given.handle)
        missing = [name for name, info in self.plan.tensors.items() if info.role == Role.STATE and name not in state]
        if state and missing:
            warnings.warn(
                f"the FP8 state lacks {len(missing)} of the model's amax histories, such as '{missing[0]}'; "
                "they start empty",
                stacklevel=2,
            )

    # ---- Training, for a plan with an optimizer

    def optimize(self, learning_rate: float, settings: AdamW | None = None) -> None:
        """Updates the params from the micro-batches since the last update. All but the first of those accumulate."""
        self._run("f8_optimize", learning_rate, settings._struct() if settings else None)
        self.weights._has_trained = True

    def train_step(
        self,
        tensors: Bindings | None = None,
        *,
        learning_rate: float,
        settings: AdamW | None = None,
        accumulate: bool = False,
    ) -> None:
        """`step` and `optimize` in one, which on a GPU is one graph."""
        flags = _flags(accumulate, defer_reduction=False)
        self._run("f8_train_step", flags, learning_rate, settings._struct() if settings else None, tensors=tensors)
        self.weights._has_trained = True

    def progress(self) -> Progress:
        """Waits for the steps."""
        now = _abi.f8_progress()
        self._call("f8_instance_progress", now)
        verdict = Verdict(now.verdict)
        return Progress(now.applied, now.skipped, now.loss_scale, now.loss, now.labels, now.gradient_norm, verdict)

    def checkpoint(self) -> dict[str, Tensor]:
        """A copy of all that the run needs to go on, for `save_tensors`. All ranks call this together."""
        into = TensorSet()
        self._run("f8_instance_read_checkpoint", into.handle)
        return with_origin(into.views(), self._compiled)

    def save_checkpoint(self, path: str | os.PathLike[str] | None) -> None:
        """Writes the same to a file, one tensor at a time. All ranks call this together, and one gives the path."""
        self._run("f8_instance_save_checkpoint", None, 0, None if path is None else encode(path))

    def load_checkpoint(self, checkpoint: Mapping[str, TensorLike]) -> None:
        given = TensorSet(checkpoint)
        self._run("f8_instance_write_checkpoint", given.handle)
        self.weights._has_trained = True

    # ---- Health

    def choices(self) -> list[Choice]:
        """What runs each kernel that names an optional library, for the problems that calls have met so far."""
        with self._lock:
            structs = [_abi.f8_choice() for _ in range(library().f8_instance_choice_count(self._handle))]
            for index, struct in enumerate(structs):
                self._call("f8_instance_choice", index, struct)
            return [_read_choice(struct) for struct in structs]

    def health(self) -> list[Health]:
        """The counters of every cast, for a plan compiled with `health=True`. Waits for the steps."""
        count = ctypes.c_size_t()
        self._call("f8_instance_health", None, 0, count)
        structs = (_abi.f8_health * (count.value or 1))(_abi.f8_health())  # the first one's size stands for all
        self._call("f8_instance_health", structs, count.value, count)
        return [_read_health(struct) for struct in structs[: count.value]]

    def clear_health(self) -> None:
        self._call("f8_instance_clear_health")
