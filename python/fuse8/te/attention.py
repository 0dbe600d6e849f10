"""DotProductAttention."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import TensorError
from ..torch._ops import autocast_type
from . import _masks
from ._arguments import check_others, divide, one_of, require
from ._masks import Band, Mask, Tokens, Window
from ._module import Group, Trackers, TransformerEngineBaseModule
from .distributed import checkpoint

BIAS_TYPES = ("no_bias", "pre_scale_bias", "post_scale_bias", "alibi")


@contextlib.contextmanager
def _seeded_by(tracker: Any) -> Iterator[None]:
    """Dropout's masks follow the CPU's generator, which ranks share, and a tracker may fork only the GPU's."""
    with tracker.fork():
        own = torch.cuda.initial_seed() if torch.cuda.is_available() else 0
        seed = int(torch.randint(2**62, (), device="cpu")) ^ own
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def _same(first: Tensor | None, second: Tensor | None) -> bool:
    if first is second or first is None or second is None:
        return first is second
    return not torch.compiler.is_compiling() and bool(torch.equal(first, second))


def _operand(name: str, tensor: Tensor | None, q: Tensor, heads: int, keys: int) -> tuple[str, Tensor]:
    """A mask or a bias as specs/masked-attention.f8 takes it, with the defines for its shape."""
    if tensor is None:
        return "", q.new_zeros(1, 1, 1, 1)
    whole = (q.shape[0], heads, q.shape[1], keys)
    shape = (1,) * (4 - tensor.dim()) + tuple(tensor.shape)
    if len(shape) != 4 or any(size != 1 and size != wanted for size, wanted in zip(shape, whole, strict=True)):
        raise TensorError(f"the attention {name} is {list(tensor.shape)}, which does not broadcast to {list(whole)}")
    axes = ("batch", "heads", "queries")
    flags = " ".join([f"{name}_{axis}=True" for axis, size in zip(axes, shape, strict=False) if size != 1])
    return f"{name}ed=True {flags}", tensor.expand(*shape[:3], keys)


class DotProductAttention(TransformerEngineBaseModule):
    """It runs in the type of its inputs, also inside `autocast`."""

    def __init__(
        self,
        num_attention_heads: int,
        kv_channels: int | Sequence[int],
        num_gqa_groups: int | None = None,
        attention_dropout: float = 0.0,
        qkv_format: str = "sbhd",
        attn_mask_type: str = "causal",
        window_size: Window = None,
        *,
        bottom_right_diagonal: bool | None = None,
        sequence_parallel: bool = False,
        tp_size: int = 1,
        get_rng_state_tracker: Trackers | None = None,
        tp_group: Group | None = None,
        layer_number: int | None = None,
        attention_type: str = "self",
        softmax_scale: float | None = None,
        softcap: float = 0.0,
        name: str | None = None,
        **others: Any,
    ) -> None:
        super().__init__(name=name)
        check_others(others)
        one_of("qkv_format", qkv_format, _masks.FORMATS)
        one_of("attention_type", attention_type, ("self", "cross"))
        self.qkv_format, self.attention_type, self.layer_number = qkv_format, attention_type, layer_number
        self.attn_mask_type = _masks.mask_type_of(attn_mask_type)
        self.window_size, self.bottom_right_diagonal, self.softcap = window_size, bottom_right_diagonal, softcap
        self.tp_group, self.tp_size = tp_group, tp_size if tp_group is None else tp_group.size()
        self.cp_group = self.cp_global_ranks = self.cp_stream = None
        self.cp_comm_type = others.get("cp_comm_type", "p2p")
        self.attention_dropout = attention_dropout
        # Under sequence parallelism the default generator already differs between the ranks.
        self._trackers = get_rng_state_tracker if attention_dropout and not sequence_parallel else None

        self.num_attention_heads, self.num_gqa_groups = num_attention_heads, num_gqa_groups or num_attention_heads
        divide("num_attention_heads", num_attention_heads, self.num_gqa_groups)
        self._heads = divide("num_attention_heads", num_attention_heads, self.tp_size)
        self._groups = divide("num_gqa_groups", self.num_gqa_groups, self.tp_size)
        self._key_size, self._value_size = (kv_channels,) * 2 if isinstance(kv_channels, int) else kv_channels
        self._size = max(self._key_size, self._value_size)
        self.softmax_scale = 1 / math.sqrt(self._key_size) if softmax_scale is None else softmax_scale
        numbers = f"scale={float(self.softmax_scale)!r} rate={float(attention_dropout)!r}"
        self._defines = f"heads={self._heads} groups={self._groups} size={self._size} {numbers}"

    def set_tensor_parallel_group(self, tp_group: Group | None) -> None:
        self.tp_group = tp_group

    def set_context_parallel_group(self, cp_group: object, *_arguments: object, **_keywords: object) -> None:
        require("cp_group", cp_group, None)

    def forward(
        self,
        query_layer: Tensor,
        key_layer: Tensor,
        value_layer: Tensor,
        attention_mask: Mask = None,
        qkv_format: str | None = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        cu_seqlens_q_padded: Tensor | None = None,
        cu_seqlens_kv_padded: Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        attn_mask_type: str | None = None,
        window_size: Window = None,
        *,
        bottom_right_diagonal: bool | None = None,
        checkpoint_core_attention: bool = False,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        pad_between_seqs: bool | None = None,
        softcap: float | None = None,
        **others: Any,
    ) -> Tensor:
        """The offsets say all that `max_seqlen_q`, `max_seqlen_kv` and `pad_between_seqs` do."""
        check_others(others)
        layout = qkv_format or self.qkv_format
        one_of("qkv_format", layout, _masks.FORMATS)
        _check_bias(core_attention_bias_type, core_attention_bias, alibi_slopes)
        mask_type = _masks.mask_type_of(attn_mask_type) if attn_mask_type else self.attn_mask_type
        bottom_right = self.bottom_right_diagonal if bottom_right_diagonal is None else bottom_right_diagonal
        band = _masks.band_of(mask_type, window_size or self.window_size, bottom_right)
        softcap = self.softcap if softcap is None else softcap
        defines = f"{self._defines} softcap={float(softcap)}" if softcap else self._defines
        settings = defines, checkpoint_core_attention

        q = self._merge_heads("query_layer", query_layer, layout, self._heads, self._key_size)
        k = self._merge_heads("key_layer", key_layer, layout, self._groups, self._key_size)
        v = self._merge_heads("value_layer", value_layer, layout, self._groups, self._value_size)
        if layout == "thd":
            require("core_attention_bias_type, in the format thd,", core_attention_bias_type, "no_bias")
            if cu_seqlens_q is None or cu_seqlens_kv is None or mask_type == "arbitrary":
                raise TensorError("the format thd needs cu_seqlens_q and cu_seqlens_kv, and takes no arbitrary mask")
            offsets = (cu_seqlens_q, cu_seqlens_q_padded), (cu_seqlens_kv, cu_seqlens_kv_padded)
            return self._trim_heads(self._packed(q, k, v, band, *offsets, settings))

        if cu_seqlens_q_padded is not None or cu_seqlens_kv_padded is not None:
            raise TensorError(f"cu_seqlens_q_padded and cu_seqlens_kv_padded are for the format thd, not {layout}")
        padded, unbiased = "padding" in mask_type, core_attention_bias_type == "no_bias"
        square = q.shape[1] == k.shape[1]
        if square and unbiased and not padded and mask_type != "arbitrary" and band.fits_the_kernel():
            y = self._attend("attention.f8", band.defines(), [q, k, v], settings)
        else:
            offsets_q, offsets_k = (cu_seqlens_q, cu_seqlens_kv) if padded else (None, None)
            queries, keys, hidden = _batched(q, k, mask_type, attention_mask, offsets_q, offsets_k)
            bias = core_attention_bias
            if core_attention_bias_type == "alibi":
                bias = _masks.alibi(queries, keys, band.bottom_right, alibi_slopes, self._heads)
            elif core_attention_bias_type == "pre_scale_bias" and bias is not None:
                bias = bias.float() * self.softmax_scale
            # Where the queries are padded as the keys are, the kernel keeps to the band, and skips what lies outside.
            alike = not padded or (isinstance(attention_mask, Tensor) if offsets_q is None else offsets_q is offsets_k)
            aligned = square and alike and band.fits_the_kernel()
            seen = _masks.seen(queries, keys, _masks.EVERYTHING if aligned else band, hidden)
            y = self._masked(q, k, v, band if aligned else _masks.EVERYTHING, queries, seen, bias, settings)
        y = self._trim_heads(y)
        return y.transpose(0, 1).contiguous() if layout == "sbhd" else y

    def _merge_heads(self, name: str, x: Tensor, layout: str, heads: int, size: int) -> Tensor:
        """As the specs take it: the batch first, and heads of one size, which zeros do not change."""
        if x.dim() != len(layout) or x.shape[-2:] != (heads, size):
            raise TensorError(f"{name} is {list(x.shape)}, and must be {layout} with {heads} heads of {size}")
        if size < self._size:
            x = torch.nn.functional.pad(x, (0, self._size - size))
        return (x.transpose(0, 1) if layout == "sbhd" else x).flatten(-2)

    def _trim_heads(self, y: Tensor) -> Tensor:
        if self._value_size == self._size:
            return y
        return y.unflatten(-1, (self._heads, self._size))[..., : self._value_size].flatten(-2)

    def _attend(self, spec: str, defines: str, tensors: Sequence[Tensor], settings: tuple[str, bool]) -> Tensor:
        common, recomputes = settings
        arguments = spec, autocast_type(tensors[0].device) or tensors[0].dtype, f"{common} {defines}"
        if recomputes:
            return checkpoint(
                self._run, *arguments, *tensors, use_reentrant=False, get_rng_state_tracker=self._trackers
            )
        return self._run(*arguments, *tensors)

    def _run(self, spec: str, dtype: torch.dtype, defines: str, *tensors: Tensor) -> Tensor:
        if self._trackers and self.training:
            with _seeded_by(self._trackers()):
                return self._run_wide(spec, dtype, defines, tensors)
        return self._run_wide(spec, dtype, defines, tensors)

    def _masked(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        band: Band,
        queries: Tokens,
        seen: Tensor | None,
        bias: Tensor | None,
        settings: tuple[str, bool],
    ) -> Tensor:
        mask_defines, mask = _operand("mask", None if seen is None else seen.to(q.dtype), q, self._heads, k.shape[1])
        bias_defines, bias = _operand("bias", bias, q, self._heads, k.shape[1])
        kinds = f"square={band != _masks.EVERYTHING} bias_trains={bias.requires_grad}"
        defines = f"{band.defines()} {kinds} {mask_defines} {bias_defines}"
        y = self._attend("masked-attention.f8", defines, [q, k, v, mask, bias], settings)
        return y if queries.real is None else y.where(queries.real[..., None], 0)

    def _packed(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        band: Band,
        of_queries: tuple[Tensor, Tensor | None],
        of_keys: tuple[Tensor, Tensor | None],
        settings: tuple[str, bool],
    ) -> Tensor:
        queries = _masks.packed(len(q), *of_queries)
        aligned = len(q) == len(k) and _same(of_queries[0], of_keys[0]) and _same(of_queries[1], of_keys[1])
        if not (aligned and band.fits_the_kernel()):
            seen = _masks.seen(queries, _masks.packed(len(k), *of_keys), band, None)
            return self._masked(q[None], k[None], v[None], _masks.EVERYTHING, queries, seen, None, settings)[0]
        # The padding after a sequence is a sequence of its own.
        offsets, padded = of_queries
        if padded is not None:
            offsets = torch.stack([padded, padded + _masks.lengths_of(offsets)], -1).flatten()
        offsets = torch.nn.functional.pad(offsets, (0, 1), value=len(q))
        y = self._attend("packed-attention.f8", band.defines(), [q, k, v, offsets], settings)
        return y if queries.real is None else y.where(queries.real[0, :, None], 0)

    def extra_repr(self) -> str:
        return f"{self.num_attention_heads}, {self._key_size}, {self.qkv_format}, {self.attn_mask_type}"


def _check_bias(bias_type: str, bias: Tensor | None, alibi_slopes: Tensor | None) -> None:
    one_of("core_attention_bias_type", bias_type, BIAS_TYPES)
    if (bias is not None) != bias_type.endswith("scale_bias"):
        verb = "needs" if bias is None else "takes no"
        raise TensorError(f"core_attention_bias_type='{bias_type}' {verb} core_attention_bias")
    if alibi_slopes is not None and bias_type != "alibi":
        raise TensorError(f"core_attention_bias_type='{bias_type}' takes no alibi_slopes")


def _batched(
    q: Tensor, k: Tensor, mask_type: str, mask: Mask, offsets_q: Tensor | None, offsets_k: Tensor | None
) -> tuple[Tokens, Tokens, Tensor | None]:
    """The queries, the keys and an arbitrary mask. As in Transformer Engine, other mask types do not read `mask`."""
    padding_q = padding_k = hidden = None
    if mask_type == "arbitrary":
        if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
            raise TensorError("attn_mask_type='arbitrary' needs an attention_mask of bools")
        hidden = mask
    elif "padding" in mask_type and (offsets_q is None or offsets_k is None):
        if mask is None:
            raise TensorError(f"attn_mask_type='{mask_type}' needs attention_mask, or cu_seqlens_q and cu_seqlens_kv")
        padding_q, padding_k = (mask, mask) if isinstance(mask, Tensor) else mask
    queries = _masks.batched(q.shape[1], q.device, padding_q, offsets_q)
    return queries, _masks.batched(k.shape[1], k.device, padding_k, offsets_k), hidden
