"""Compiling, and what a plan says of itself."""

import ctypes
import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from . import _abi
from ._abi import Role
from ._library import Handle, PathLike, Resource, call, call_for_text, decode, encode, library
from .errors import OptionError
from .options import CompileOptions, check_compile_keywords, settings_of
from .tensor import Tensor, TensorLike, TensorSet, weight_set


@dataclasses.dataclass(frozen=True)
class TensorInfo:
    name: str
    role: Role
    dtype: str
    shape: tuple[int, ...]  # at the dims' bounds
    varies: tuple[bool, ...]  # whether each axis depends on a dim
    frozen: bool  # a param with no gradient
    optional: bool  # the gradient of a result that has a default
    split_axis: int | None  # if the shape is that of one rank's shard
    index_limit: int | None  # what ids or labels must be below
    last_read: int  # of an input or a param: 2 if backward reads it, 1 if only forward does, and otherwise 0
    holder: int | None  # if only the replicas with this index along ep hold it


@dataclasses.dataclass(frozen=True)
class PlanInfo:
    """The figures are one rank's, at the dims' bounds."""

    spec: str = dataclasses.field(repr=False)
    mode: str
    target: str
    recipe: str
    optimizer: str
    kernel_count: int
    flops: float
    workspace_bytes: int
    saved_bytes: int
    prepared_bytes: int
    weight_bytes: int  # as a checkpoint would hold them, with codes and scales for those that run in FP8
    tp: int
    dp: int
    precision: str  # one line that says what is quantized, and how
    context_limit: int  # the most tokens that the folder's model was made to see; 0 if that is not known
    scales_span_tokens: bool  # whether a token's results can depend on the others of its step, through a scale
    unused_options: str = dataclasses.field(compare=False)  # those that had no effect; it is not saved


class Plan(Resource):
    """A compiled model, from `compile`, `compile_text`, `Plan.load` or `Plan.from_bytes`. Threads can share it."""

    def __init__(self, handle: Handle) -> None:
        if not isinstance(handle, Handle):
            raise TypeError("a Plan comes from fuse8.compile, fuse8.compile_text, Plan.load or Plan.from_bytes")
        self._owned = handle
        info = _abi.f8_plan_info()
        call("f8_plan_describe", handle, info)
        values = {field.name: getattr(info, field.name) for field in dataclasses.fields(PlanInfo)}
        values |= {name: decode(value) for name, value in values.items() if isinstance(value, bytes)}
        self.info = PlanInfo(**values)
        described = map(self._describe_tensor, range(info.tensor_count))
        self.tensors: Mapping[str, TensorInfo] = MappingProxyType({tensor.name: tensor for tensor in described})
        self.dims: Mapping[str, int] = MappingProxyType(dict(map(self._describe_dim, range(info.dim_count))))

    @staticmethod
    def load(path: PathLike) -> "Plan":
        return Plan(Handle("plan", "f8_plan_load", encode(path)))

    @staticmethod
    def from_bytes(data: bytes | bytearray | memoryview) -> "Plan":
        image = data if isinstance(data, bytes) else memoryview(data).tobytes()
        return Plan(Handle("plan", "f8_plan_load_bytes", image, len(image)))

    def save(self, path: PathLike) -> None:
        """Writes a plan file, atomically."""
        call("f8_plan_save", self._handle, encode(path))

    def __bytes__(self) -> bytes:
        handle, size = self._handle, ctypes.c_size_t()
        return ctypes.string_at(library().f8_plan_bytes(handle, size), size.value)

    def __reduce__(self) -> tuple[object, ...]:
        return Plan.from_bytes, (bytes(self),)

    def __repr__(self) -> str:
        return f"<fuse8.Plan: {self.info.mode} on {self.info.target}, recipe {self.info.recipe}>"

    def explain(self, **cluster: float) -> str:
        """The kernels, what was fused and what was not, and the memory. Keywords are the fields of `f8_cluster`."""
        return self._explain(_abi.EXPLAIN_TEXT, cluster)

    def explain_json(self, **cluster: float) -> dict[str, Any]:
        return dict(json.loads(self._explain(_abi.EXPLAIN_JSON, cluster)))

    def _explain(self, kind: int, cluster: Mapping[str, float]) -> str:
        known = [name for name, _ in _abi.f8_cluster._fields_]
        if unknown := sorted(cluster.keys() - known):
            raise TypeError(f"a cluster has no '{unknown[0]}'; it has {', '.join(known)}")
        return call_for_text("f8_plan_explain_on", self._handle, ctypes.byref(_abi.f8_cluster(**cluster)), kind)

    def with_role(self, role: Role) -> list[TensorInfo]:
        return [tensor for tensor in self.tensors.values() if tensor.role == role]

    def initial_params(self, seed: int = 0, given: Mapping[str, TensorLike] | None = None) -> dict[str, Tensor]:
        """The tensors that are given, and the spec's first values for the params that they lack."""
        return self._fill(TensorSet(given), seed, Role.PARAM)

    def random_inputs(self, seed: int = 0) -> dict[str, Tensor]:
        """Valid data at the dims' bounds, for the inputs and the gradients of results."""
        return self._fill(TensorSet(), seed, Role.INPUT, Role.RESULT_GRAD)

    def _fill(self, tensors: TensorSet, seed: int, *roles: Role) -> dict[str, Tensor]:
        for role in roles:
            call("f8_tensors_fill", tensors.handle, self._handle, role, seed)
        return tensors.views()

    def _describe_tensor(self, index: int) -> TensorInfo:
        info = _abi.f8_tensor_info()
        call("f8_plan_tensor", self._handle, index, info)
        return TensorInfo(
            name=decode(info.name),
            role=Role(info.role),
            dtype=_abi.DType(info.dtype).name.lower(),
            shape=tuple(info.shape[: info.rank]),
            varies=tuple(info.varies[: info.rank]),
            frozen=info.frozen,
            optional=info.optional,
            split_axis=info.split_axis if info.is_share else None,
            index_limit=info.index_limit or None,
            last_read=info.last_read,
            holder=info.holder if info.has_holder else None,
        )

    def _describe_dim(self, index: int) -> tuple[str, int]:
        name, bound = ctypes.c_char_p(), ctypes.c_int64()
        call("f8_plan_dim", self._handle, index, name, bound)
        return decode(name.value or b""), bound.value


def _options_struct(options: CompileOptions) -> tuple[_abi.f8_compile_options, TensorSet]:
    """The set must outlive the struct."""
    check_compile_keywords(options)
    settings, given = settings_of(options), options.get("weights")
    weights = given if isinstance(given, TensorSet) else weight_set(given)
    struct = _abi.f8_compile_options(settings=(_abi.f8_setting * len(settings))(*settings), setting_count=len(settings))
    if given is not None:
        struct.weights = weights.handle._as_parameter_
    return struct, weights


def outline(path: PathLike, **options: Any) -> dict[str, Any]:
    """What f8_outline tells of a spec or a folder."""
    struct, _weights = _options_struct(options)
    return dict(json.loads(call_for_text("f8_outline", encode(path), struct)))


def _compile(function: str, texts: Sequence[PathLike], options: CompileOptions) -> Plan:
    struct, _weights = _options_struct(options)
    if options.get("dump_after") is not None:
        struct.dump_after = encode(options["dump_after"], "dump_after")
    # An exception cannot cross C, so the callbacks wait until it has returned.
    deferred: list[tuple[Callable[[str, str], object], bytes, bytes]] = []
    for name in ("dump", "emit"):
        if (given := options.get(name)) is not None:
            setattr(struct, name, _abi.TextCallback(lambda _, key, text, to=given: deferred.append((to, key, text))))
    if (options.get("dump") is None) != (options.get("dump_after") is None):
        raise OptionError("dump and dump_after need each other")
    try:
        return Plan(Handle("plan", function, *map(encode, texts), struct))
    finally:
        for callback, key, text in deferred:
            callback(decode(key), decode(text))


def compile(path: PathLike, **options: Any) -> Plan:
    """Compiles a spec or a Hugging Face model folder. `fuse8.compile_options` lists the options.

    Besides those, `weights` is the checkpoint to compile for, `dump(pass, ir)` gets the IR after the passes that
    `dump_after` names, and `emit(kernel, source)` gets each CUDA kernel.
    """
    return _compile("f8_compile", [path], options)


def compile_text(spec: str, name: PathLike = "<spec>", **options: Any) -> Plan:
    """`name` stands for the file: in messages, and as the path that relative imports start from."""
    if not isinstance(spec, str):
        raise TypeError(f"the spec must be its text, not {type(spec).__name__}; fuse8.compile takes a path")
    return _compile("f8_compile_text", [spec, name], options)
