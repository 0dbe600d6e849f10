"""Runs a functional plan on PyTorch's tensors and streams. Equal layers share one instance."""

import ctypes
import functools
import math
import os
import threading
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _abi
from .._library import error_of, library
from ..errors import TensorError
from ..instance import Instance
from ..plan import Plan
from ._caller import Caller, Use
from ._changes import HistoryProbe, Snapshot, version_of
from ._host_memory import CPU, HostBlocks
from ._program import Form, Program, find_program, torch_dtype

RECEIPT = Form((2,), torch.int32)
GPU_ALIGNMENT = 16
INT32 = torch.iinfo(torch.int32)

_shared: "weakref.WeakValueDictionary[Hashable, Executable]" = weakref.WeakValueDictionary()
_thread = threading.local()


def _as_plan_reads(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if tensor.dtype is not dtype:
        if tensor.dtype is torch.int64:
            tensor = tensor.clamp(INT32.min, INT32.max)  # so that an id out of range stays so
        tensor = tensor.to(dtype, memory_format=torch.contiguous_format)
    if tensor.is_contiguous() and not tensor.is_neg() and not (tensor.is_cuda and tensor.data_ptr() % GPU_ALIGNMENT):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _stream_of(device: torch.device) -> int:
    return int(torch.cuda.current_stream(device).cuda_stream) if device.type == "cuda" else 0


def _workspace(size: int, device: torch.device) -> Tensor:
    """A GPU's allocator has a cache. On the CPU each thread keeps one block, since fresh pages are slow."""
    if device != CPU:
        return torch.empty(size, dtype=torch.uint8, device=device)
    if getattr(_thread, "size", -1) < size:
        _thread.workspace, _thread.size = HostBlocks().take(size), size
    workspace: Tensor = _thread.workspace
    return workspace


class Executable:
    def __init__(self, program: Program, plan: Plan, device: torch.device, threads: int, deterministic: bool) -> None:
        self.program, self.plan, self.device = program, plan, device
        # cuDNN's backward adds up the gradient of the queries in any order.
        disable = f"cudnn,{os.environ.get('FUSE8_DISABLE', '')}" if deterministic else None
        self.instance = Instance(
            plan, {}, threads=threads, cuda_device=device.index or 0, cuda_stream=_stream_of(device), disable=disable
        )
        slots = {name: index for index, name in enumerate(plan.tensors)}

        def place(name: str) -> tuple[int, torch.dtype]:
            return slots[name], torch_dtype(plan.tensors[name].dtype)

        self._operands = [(*place(each.name), plan.tensors[each.name].last_read) for each in program.operands]
        self._results = [place(each.name) for each in program.results]
        self._result_grads = [place(name) for each in program.results if (name := f"{each.name}.grad") in slots]
        self._grad_slots = [slots[name] for each in program.operands if (name := f"{each.name}.grad") in slots]
        histories = {slots[name]: place for name, place in program.histories.items() if name in slots}
        self._histories = [(slot, at * torch.float32.itemsize) for slot, (at, _) in histories.items()]
        newest = [at + row for at, shape in histories.values() for row in range(0, math.prod(shape), shape[-1])]
        self._newest_entries = torch.tensor(newest, device=device)
        self._result_forms = functools.lru_cache(256)(program.result_forms)
        self._state_start = 0
        self._is_for_gpu = plan.info.target != "cpu"
        self._tapes = HostBlocks()
        self._cast_from: Snapshot | None = None
        self._unwaited: weakref.WeakSet[Caller] = weakref.WeakSet()

        self._addresses, self._dims = (ctypes.c_void_p * len(slots))(), (ctypes.c_int64 * len(plan.dims))()
        self._call = _abi.f8_call(dims=ctypes.addressof(self._dims), tensors=ctypes.addressof(self._addresses))
        self._events, self._error = ctypes.c_uint32(), _abi.f8_error()
        self._arguments = (
            self.instance._handle._as_parameter_,
            *map(ctypes.byref, (self._call, self._events, self._error)),
        )

    def forget_weights(self) -> None:
        self._cast_from = None

    def wait(self) -> None:
        """A GPU does not say whose call an event came from, so all that have run since the last wait hear of it."""
        with self.instance._lock:
            callers, self._unwaited = self._unwaited, weakref.WeakSet()
            events = self.instance.wait()
        for caller in callers:
            caller.events |= events

    def _histories_filled(self, caller: Caller, state: Tensor) -> bool:
        subject = (version_of(state), *self._histories)
        if not caller.probe or caller.probe.subject != subject:
            caller.probe = HistoryProbe(subject)
        return caller.probe.is_filled(state, self._newest_entries)

    def _run(
        self,
        function: Any,
        stage: int,
        caller: Caller,
        dims: Sequence[int],
        operands: Sequence[Tensor | None],
        state: Tensor | None,
        tape: Tensor,
        receipt: Tensor,
    ) -> None:
        """Under the lock, and with the addresses of what is written in place."""
        call, addresses, alive = self._call, self._addresses, []
        weights = Snapshot([*operands[len(self.program.inputs) :], state]) if self.program.casts_once else None
        call.weights_changed = changed = weights != self._cast_from
        for (slot, dtype, last_read), given in zip(self._operands, operands, strict=True):
            if given is not None and (changed or last_read >= stage):
                alive.append(tensor := _as_plan_reads(given, dtype))
                addresses[slot] = tensor.data_ptr()
            else:
                addresses[slot] = None
        if self._histories and (start := _check_state(self.program, state, self.device)) != self._state_start:
            self._state_start = start
            for slot, offset in self._histories:
                addresses[slot] = start + offset
        workspace = _workspace(self.plan.info.workspace_bytes, self.device)
        self._dims[:] = [*dims]
        call.tape, call.workspace, call.receipt = tape.data_ptr(), workspace.data_ptr(), receipt.data_ptr()
        if self._is_for_gpu:
            call.cuda_stream = _stream_of(self.device)
            call.histories_filled = state is not None and state.is_cuda and self._histories_filled(caller, state)
            self._unwaited.add(caller)
        self._cast_from = None
        if status := function(*self._arguments):
            raise error_of(status, self._error)
        self._cast_from = weights
        caller.events |= self._events.value

    def forward(
        self, caller: Caller, dims: tuple[int, ...], operands: Sequence[Tensor], state: Tensor | None, seed: int | None
    ) -> list[Tensor]:
        """The results, and then the tape and the receipt."""
        size = self.plan.info.saved_bytes
        tape = self._tapes.take(size) if self.device == CPU else Form((size,), torch.uint8).empty(self.device)
        made = [*[each.empty(self.device) for each in self._result_forms(dims)], tape, RECEIPT.empty(CPU)]
        with self.instance._lock:
            for (slot, _), result in zip(self._results, made, strict=False):
                self._addresses[slot] = result.data_ptr()
            self._call.dropout, self._call.seed = seed is not None, seed or 0
            self._run(library().f8_call_forward, _abi.READ_IN_FORWARD, caller, dims, operands, state, *made[-2:])
        return made

    def backward(
        self,
        caller: Caller,
        dims: tuple[int, ...],
        operands: Sequence[Tensor | None],
        state: Tensor | None,
        tape: Tensor,
        receipt: Tensor,
        result_grads: Sequence[Tensor | None],
        grads: Sequence[Tensor],
    ) -> None:
        read = [
            None if grad is None else _as_plan_reads(grad, dtype)
            for grad, (_, dtype) in zip(result_grads, self._result_grads, strict=True)
        ]
        with self.instance._lock:
            for (slot, _), grad in zip(self._result_grads, read, strict=True):
                self._addresses[slot] = None if grad is None else grad.data_ptr()
            for slot, grad in zip(self._grad_slots, grads, strict=True):
                self._addresses[slot] = grad.data_ptr()
            self._run(library().f8_call_backward, _abi.READ_IN_BACKWARD, caller, dims, operands, state, tape, receipt)


def _check_state(program: Program, state: Tensor | None, device: torch.device) -> int:
    """Gives its address."""
    is_flat = state is not None and state.dtype is torch.float32 and state.is_contiguous()
    if state is None or not is_flat or state.numel() < program.state_size or state.device != device:
        raise TensorError(f"the FP8 state must be {program.state_size} elements of float32 on {device}")
    return int(state.data_ptr())


def executable_for(
    caller: Caller, key: str, device: torch.device, dims: tuple[int, ...], frozen: tuple[int, ...]
) -> Executable:
    settings = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
    wanted = key, device, dims, frozen, settings
    if (last := caller.last) and last.wanted == wanted:
        return last.executable
    program = find_program(key)
    bounds = program.bounds_for(dims)
    identity = key, device, bounds, frozen, settings
    is_private = program.casts_once or program.options.get("health")
    found = caller.executables.get(identity) or (None if is_private else _shared.get(identity))
    found = caller.executables[identity] = found or Executable(
        program, program.plan_for(device, dims, frozen), device, *settings
    )
    if not is_private:
        _shared[identity] = found
    caller.last = Use(wanted, found)
    return found
