"""Views of arrays that fuse8, NumPy, PyTorch or another DLPack library owns."""

import ctypes
import dataclasses
import math
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from . import _abi, _dlpack
from ._abi import DType
from ._library import Handle, PathLike, call, decode, encode, items, library, resolve, wrong_type
from .errors import TensorError

if TYPE_CHECKING:
    import torch

# The names in PyTorch, and in NumPy with ml_dtypes.
LONG_NAMES = {
    "f32": "float32",
    "bf16": "bfloat16",
    "f16": "float16",
    "i32": "int32",
    "e4m3": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
    "e8m0": "float8_e8m0fnu",
    "f64": "float64",
    "i64": "int64",
    "i16": "int16",
    "i8": "int8",
    "u64": "uint64",
    "u32": "uint32",
    "u16": "uint16",
    "u8": "uint8",
    "bool": "bool",
}
_SHORT_NAMES = {long: short for short, long in LONG_NAMES.items()}
_DLPACK_NAMES = {code: dtype.name.lower() for dtype, code in _dlpack.TYPES.items()}
# The types that NumPy lacks, and integers of their size.
_STAND_INS = {"bf16": "uint16", "e4m3": "uint8", "e5m2": "uint8", "e8m0": "uint8"}
HEAD = "lm_head.weight"
_CODES = ("e4m3", "e5m2", "u8")
_Value = TypeVar("_Value")
_sharing = threading.RLock()  # of every tensor's `_is_exposed` and `_twin`


class SupportsDLPack(Protocol):
    def __dlpack_device__(self) -> tuple[Any, int]: ...


TensorLike: TypeAlias = "Tensor | NDArray[Any] | np.generic | SupportsDLPack"


@dataclasses.dataclass(frozen=True, eq=False)
class _Loaded:
    """What one call of `load_tensors` found."""

    path: Path
    names: frozenset[str]
    handle: Handle  # of the set, which knows its quantization_config
    describes_model: bool = True  # whether the config at the path still does


@dataclasses.dataclass(frozen=True, eq=False)
class Tensor:
    """A dense, row-major array. It keeps its memory alive, and so does every view that is made from it."""

    dtype: str
    shape: tuple[int, ...]
    address: int = dataclasses.field(repr=False)
    gpu: int | None = None
    writable: bool = dataclasses.field(default=True, repr=False)
    owner: object = dataclasses.field(default=None, repr=False)
    # The files that it was loaded from, or the plan that trained it. It is kept here, and so through any dict.
    _origin: _Loaded | Handle | None = dataclasses.field(default=None, repr=False)
    # Of FP8 codes that were gathered, by the ending of the scale's name.
    _scales: tuple[tuple[str, "Tensor"], ...] = dataclasses.field(default=(), repr=False)
    # Of a loaded tensor: whether the caller may hold a view to write through, and else what `Weights` read in place.
    _is_exposed: bool = dataclasses.field(default=False, init=False, repr=False)
    _twin: "weakref.ref[Tensor] | None" = dataclasses.field(default=None, init=False, repr=False)

    def numpy(self) -> NDArray[Any]:
        """A view. NumPy has no bf16 or FP8, so those give a read-only copy in float32."""
        if self.dtype not in _STAND_INS:
            return self._expose()._bits()
        widened = self.astype("f32").numpy()
        widened.flags.writeable = False
        return widened

    def torch(self) -> "torch.Tensor":
        """A view, in any type. PyTorch has no read-only tensors, so those give a copy."""
        import torch

        if isinstance(self.owner, torch.Tensor):
            return self.owner
        dtype = getattr(torch, LONG_NAMES[self.dtype])
        return torch.from_numpy(self._expose()._bits() if self.writable else self._bits().copy()).view(dtype)

    def item(self) -> float:
        """The value of a tensor of one element; an `int` for an integer type."""
        value: float = self.numpy().item()
        return value

    def copy(self) -> "Tensor":
        bits = self._bits().copy()
        return dataclasses.replace(self, address=bits.ctypes.data, writable=True, owner=bits)

    def astype(self, dtype: str) -> "Tensor":
        """Any float as "f32", "bf16" or "f16", and any integer that fits as "i32". Only a new type makes a copy."""
        if dtype not in LONG_NAMES:
            raise TensorError(f"{dtype!r} is not a type; the types are {', '.join(LONG_NAMES)}")
        if dtype == self.dtype:
            return self
        converted = TensorSet({"tensor": self})
        call("f8_tensors_convert", converted.handle, b"tensor", DType[dtype.upper()])
        return dataclasses.replace(converted.get("tensor", converted.handle), _origin=self._origin)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False and self.dtype in _STAND_INS:
            raise TensorError(f"NumPy has no {self.dtype}, so it needs a copy")
        return np.array(self.numpy(), dtype, copy=True) if copy else np.asarray(self.numpy(), dtype)

    def __dlpack__(self, **options: Any) -> object:
        capsule = self._expose()._bits().__dlpack__(**options)
        _dlpack.look_into(capsule)[0].code = _dlpack.TYPES[DType[self.dtype.upper()]][0]
        return capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return (_dlpack.CPU, 0) if self.gpu is None else (_dlpack.CUDA, self.gpu)

    def __copy__(self) -> "Tensor":
        return self  # so that there is one record of its views

    def __deepcopy__(self, memo: object) -> "Tensor":
        return self.copy()

    def __reduce__(self) -> tuple[object, ...]:
        return _from_bits, (self._bits(), self.dtype)

    def _is_mapped(self) -> bool:
        return isinstance(self._origin, _Loaded) and self.owner is self._origin.handle

    def _share(self) -> "Tensor | None":
        """The same memory, where no view will ever write; None unless it is a loaded tensor that has had no view."""
        with _sharing:
            if self._is_exposed or not self._is_mapped():
                return None
            twin = (self._twin and self._twin()) or dataclasses.replace(self)
            vars(self)["_twin"] = weakref.ref(twin)
            return twin

    def _expose(self) -> "Tensor":
        """Comes before any view that can write. A tensor that is shared moves to a copy."""
        with _sharing:
            if self._twin and self._twin():
                copy = self.copy()
                vars(self).update(address=copy.address, owner=copy.owner)
            vars(self).update(_is_exposed=True, _twin=None)
        return self

    def _bits(self) -> NDArray[Any]:
        if self.gpu is not None:
            raise TensorError("this tensor is on a GPU; read it through the library that allocated it")
        dtype = np.dtype(_STAND_INS.get(self.dtype) or LONG_NAMES[self.dtype])
        if not math.prod(self.shape):
            return np.empty(self.shape, dtype)
        interface = {"version": 3, "shape": self.shape, "typestr": dtype.str, "data": (self.address, not self.writable)}
        return np.asarray(SimpleNamespace(__array_interface__=interface, tensor=self))


def _from_bits(bits: NDArray[Any], dtype: str) -> Tensor:
    return dataclasses.replace(as_tensor(bits), dtype=dtype)


def _check_layout(name: str, dtype: str | None, spelling: object, is_dense: bool) -> str:
    if dtype is None:
        raise TensorError(f"{name} has the type {spelling}, which fuse8 does not know")
    if not is_dense:
        raise TensorError(f"{name} is not dense and row-major; pass a contiguous copy")
    return dtype


def _from_numpy(array: NDArray[Any], name: str) -> Tensor:
    known = _SHORT_NAMES.get(array.dtype.name) if array.dtype.isnative else None
    dtype = _check_layout(name, known, array.dtype, array.flags.c_contiguous)
    return Tensor(dtype, array.shape, array.ctypes.data, None, array.flags.writeable, array)


def _from_torch(tensor: "torch.Tensor", name: str) -> Tensor:
    """Not by DLPack, which refuses params and would order the streams."""
    if tensor.device.type not in ("cpu", "cuda"):
        raise TensorError(f"{name} is on the device '{tensor.device}', and fuse8 runs on the CPU and on CUDA")
    is_dense = str(tensor.layout) == "torch.strided" and tensor.is_contiguous() and not tensor.is_neg()
    dtype = _check_layout(name, _SHORT_NAMES.get(str(tensor.dtype).removeprefix("torch.")), tensor.dtype, is_dense)
    gpu = tensor.device.index if tensor.is_cuda else None
    # The detached twin holds the storage even if the tensor is later given another.
    return Tensor(dtype, tuple(tensor.shape), tensor.data_ptr(), gpu, True, tensor.detach())


def _is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    return 0 in shape or all(
        size == 1 or strides[axis] == math.prod(shape[axis + 1 :]) for axis, size in enumerate(shape)
    )


def _from_dlpack(source: Any, name: str) -> Tensor:
    try:
        capsule = source.__dlpack__(max_version=(1, 1))
    except TypeError:  # a library from before DLPack 1.0
        capsule = source.__dlpack__()
    found, writable = _dlpack.look_into(capsule)
    on_gpu = found.device_type in (_dlpack.CUDA, _dlpack.CUDA_MANAGED)
    if not on_gpu and found.device_type not in (_dlpack.CPU, _dlpack.CUDA_PINNED):
        raise TensorError(f"{name} is on DLPack device type {found.device_type}, and fuse8 runs on the CPU and on CUDA")
    shape = tuple(found.shape[: found.ndim])
    dtype = _check_layout(
        name,
        _DLPACK_NAMES.get((found.code, found.bits)) if found.lanes == 1 else None,
        f"of DLPack code {found.code} and {found.lanes} x {found.bits} bits",
        not found.strides or _is_dense(shape, found.strides[: found.ndim]),
    )
    address = (found.data or 0) + found.byte_offset
    return Tensor(dtype, shape, address, found.device_id if on_gpu else None, writable, capsule)


def as_tensor(source: TensorLike, name: str = "the tensor") -> Tensor:
    """Views a NumPy array, a PyTorch tensor or anything with `__dlpack__`. It never copies.

    No view can hold PyTorch's memory against `resize_` or `share_memory_`, so make a new one after those.
    """
    if isinstance(source, Tensor):
        return source
    if isinstance(source, np.ndarray | np.generic):
        return _from_numpy(np.asarray(source), name)
    pytorch = sys.modules.get("torch")
    if pytorch and isinstance(source, pytorch.Tensor):
        return _from_torch(source, name)
    if hasattr(source, "__dlpack__"):
        return _from_dlpack(source, name)
    raise wrong_type(name, "a NumPy array, a PyTorch tensor or an object with __dlpack__", source)


def as_tensors(sources: Mapping[str, TensorLike]) -> dict[str, Tensor]:
    return {name: as_tensor(source, f"'{name}'") for name, source in items("the tensors", sources)}


def with_scales(sources: Mapping[str, TensorLike]) -> dict[str, Tensor]:
    """FP8 codes from `gather` bring their scale along, without which they would be taken for plain values."""
    tensors = as_tensors(sources)
    scales = {name + ending: scale for name, each in tensors.items() for ending, scale in each._scales}
    return tensors | {name: scale for name, scale in scales.items() if name not in tensors}


def is_torch(tensor: Tensor) -> bool:
    pytorch = sys.modules.get("torch")
    return pytorch is not None and isinstance(tensor.owner, pytorch.Tensor)


def check_unmoved(tensors: Mapping[str, Tensor]) -> None:
    """PyTorch can give a storage new memory, and free the old, whoever holds it."""
    if pytorch := sys.modules.get("torch"):
        for name, tensor in tensors.items():
            if isinstance(tensor.owner, pytorch.Tensor) and tensor.owner.data_ptr() != tensor.address:
                raise TensorError(f"PyTorch has moved '{name}', as resize_ and share_memory_ do; pass it again")


def to_struct(tensor: Tensor, name: str) -> _abi.f8_tensor:
    if len(tensor.shape) > _abi.MAX_RANK:
        raise TensorError(f"'{name}' has {len(tensor.shape)} axes, and the limit is {_abi.MAX_RANK}")
    shape = (ctypes.c_int64 * _abi.MAX_RANK)(*tensor.shape)
    device = _abi.HOST if tensor.gpu is None else _abi.CUDA
    return _abi.f8_tensor(tensor.address, DType[tensor.dtype.upper()], len(tensor.shape), shape, device)


def from_struct(struct: _abi.f8_tensor, owner: object) -> Tensor:
    """For host memory."""
    return Tensor(DType(struct.dtype).name.lower(), tuple(struct.shape[: struct.rank]), struct.data or 0, owner=owner)


class TensorSet:
    """An f8_tensors. Nothing that it owns is replaced once it has been viewed, so no view can dangle."""

    def __init__(self, tensors: Mapping[str, TensorLike] | None = None) -> None:
        self.handle = Handle("tensors", "f8_tensors_create")
        self.borrowed: dict[str, Tensor] = {}
        for name, tensor in as_tensors({} if tensors is None else tensors).items():
            self.put(name, tensor)

    def put(self, name: str, tensor: Tensor) -> None:
        if tensor.gpu is None and tensor.address % 8 and not tensor._bits().flags.aligned:
            tensor = tensor.copy()  # transformers maps a file's tensors wherever they lie
        call("f8_tensors_put", self.handle, encode(name), to_struct(tensor, name))
        self.borrowed[name] = tensor

    def copy_quantization(self, tensors: Mapping[str, Tensor]) -> None:
        """Takes the quantization_config that the last quantized ones were loaded with."""
        for origin in _origins(each for each in tensors.values() if each.dtype in _CODES):
            if isinstance(origin, _Loaded):
                call("f8_tensors_copy_quantization", self.handle, origin.handle)

    def get(self, name: str, owner: object) -> Tensor:
        struct = _abi.f8_tensor()
        call("f8_tensors_get", self.handle, encode(name), struct)
        return from_struct(struct, owner)

    def names(self) -> list[str]:
        count = library().f8_tensors_count(self.handle)
        return [decode(library().f8_tensors_name(self.handle, index)) for index in range(count)]

    def views(self) -> dict[str, Tensor]:
        return {name: self.borrowed.get(name) or self.get(name, self.handle) for name in self.names()}


def with_origin(tensors: Mapping[str, Tensor], origin: _Loaded | Handle) -> dict[str, Tensor]:
    return {name: dataclasses.replace(tensor, _origin=origin) for name, tensor in tensors.items()}


def _origins(tensors: Iterable[object]) -> list[_Loaded | Handle]:
    return list(dict.fromkeys(each._origin for each in tensors if isinstance(each, Tensor) and each._origin))


def whole_sources(tensors: Mapping[str, TensorLike] | None) -> list[Path]:
    """The paths that these were loaded from. A selection does not count, nor do a few in place of another's."""
    given = tensors or {}
    counts = Counter(each._origin for each in given.values() if isinstance(each, Tensor))
    return [
        origin.path
        for origin, count in counts.items()
        if isinstance(origin, _Loaded)
        and origin.describes_model
        and origin.names <= given.keys()
        and 2 * count > len(origin.names)
    ]


def training_plans(tensors: Mapping[str, Tensor]) -> list[Handle]:
    return [each for each in _origins(tensors.values()) if isinstance(each, Handle)]


def weight_set(weights: Mapping[str, TensorLike] | None) -> TensorSet:
    """A set of the weights and their scales, which knows the quantization_config that they were loaded with."""
    tensors = TensorSet(with_scales({} if weights is None else weights))
    tensors.copy_quantization(tensors.borrowed)
    return tensors


def named_as(own: Mapping[str, TensorLike], given: Mapping[str, _Value]) -> dict[str, _Value]:
    """The given tensors, with or without a prefix such as GPT-2's `transformer.`, as a folder's own are."""
    given, nothing = dict(items("the tensors", given)), np.empty(0, np.float32)
    renamed, like = (TensorSet(dict.fromkeys(each, nothing)) for each in (given, own))
    call("f8_tensors_match_names", renamed.handle, like.handle)
    return dict(zip(renamed.names(), given.values(), strict=True))


def named_for(plan: Handle, tensors: Mapping[str, _Value]) -> dict[str, _Value]:
    """A folder's tensors, with the names that the plan's option `family` gives them."""
    given = dict(items("the tensors", tensors))
    renamed = TensorSet(dict.fromkeys(given, np.empty(0, np.float32)))
    call("f8_tensors_name_for", renamed.handle, plan)
    new = dict(zip(given, renamed.names(), strict=True))
    if all(name == now for name, now in new.items()):
        return given
    origins = {
        origin: dataclasses.replace(origin, names=frozenset(new.get(name, name) for name in origin.names))
        for origin in _origins(given.values())
        if isinstance(origin, _Loaded)
    }
    return {
        new[name]: dataclasses.replace(each, _origin=origins[each._origin])
        if isinstance(each, Tensor) and isinstance(each._origin, _Loaded)
        else each
        for name, each in given.items()
    }


def check_sources(plan: Handle, weights: Mapping[str, TensorLike] | None) -> None:
    """Refuses weights from the folder of another model than the plan's.

    A head beside a tied model's weights unties it, unless it may be what they have left of another folder's.
    """
    given = weights or {}
    loads = [each for each in _origins(given.values()) if isinstance(each, _Loaded) and each.describes_model]
    folders = [each for each in loads if each.path.is_dir()]
    deciding = TensorSet(given) if len(folders) == 1 and given.keys() > folders[0].names else None
    for path in whole_sources(given):
        call("f8_plan_check_folder", plan, encode(path), deciding and deciding.handle)


def check_overlay(plan: Handle, own: Mapping[str, TensorLike], given: Mapping[str, TensorLike] | None) -> None:
    """Refuses weights that look like a whole model, and yet leave some of a folder's own in use."""
    if own and given:
        below, above = TensorSet(own), TensorSet(given)
        call("f8_plan_check_overlay", plan, below.handle, above.handle)


def load_tensors(path: PathLike) -> dict[str, Tensor]:
    """Maps a safetensors file, a .json index or a model folder. Writing to a tensor never changes the files.

    A training checkpoint is refused unless it matches its checksums. A folder's config goes with each tensor and its
    copies, but not with other libraries' arrays, pickles or saved files. It says how a quantized linear's input is
    cast, and a dict with all the names and most of the tensors is refused by a plan of another model.
    """
    loaded, path = TensorSet(), resolve(path)
    call("f8_tensors_load_weights", loaded.handle, encode(path))
    return mapped_views(loaded, Path(path))


def mapped_views(loaded: TensorSet, path: Path, describes_model: bool = True) -> dict[str, Tensor]:
    views = loaded.views()
    return with_origin(views, _Loaded(path, frozenset(views), loaded.handle, describes_model))


def save_tensors(tensors: Mapping[str, TensorLike], path: PathLike) -> None:
    """Writes or replaces a whole safetensors file, atomically. Tensors that were loaded from it keep their values."""
    saved = TensorSet(with_scales(tensors))
    call("f8_tensors_save", saved.handle, encode(path))
