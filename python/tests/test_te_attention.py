"""The attention modules of fuse8.te, against plain PyTorch."""

import itertools
from collections.abc import Callable
from typing import Any

import pytest
import te_reference as plain
import torch
from te_reference import assert_agree, band, distance, randomized
from torch import Tensor
from torch.nn import functional

import fuse8
from fuse8 import te
from fuse8.te.rope import apply_rotary_pos_emb

ALL = torch.tensor(True)


@pytest.fixture(autouse=True)
def _seeded() -> None:
    torch.manual_seed(0)


def heads(queries: int = 7, keys: int = 7, value_size: int = 8) -> list[Tensor]:
    """As bshd, with four heads in two groups."""
    shapes = (2, queries, 4, 8), (2, keys, 2, 8), (2, keys, 2, value_size)
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def core(**arguments: Any) -> te.DotProductAttention:
    return te.DotProductAttention(4, arguments.pop("kv_channels", 8), 2, **{"qkv_format": "bshd"} | arguments)


def offsets(lengths: list[int]) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


def padding(lengths: list[int], count: int) -> Tensor:
    return (torch.arange(count) >= torch.tensor(lengths)[:, None])[:, None, None]


@pytest.mark.parametrize(
    ("arguments", "keys", "seen"),
    [
        ({}, 7, band(7, 7)),
        ({"attn_mask_type": "no_mask"}, 7, ALL),
        ({"attn_mask_type": "no_mask"}, 9, ALL),
        ({"window_size": (2, 0)}, 7, band(7, 7, 2)),
        ({"attn_mask_type": "no_mask", "window_size": (2, 2)}, 7, band(7, 7, 2, 2)),
        ({"attn_mask_type": "no_mask", "window_size": (1, 3)}, 7, band(7, 7, 1, 3)),
        ({"attn_mask_type": "no_mask", "window_size": (1, 1)}, 9, band(7, 9, 1, 1, shift=2)),
        ({"attn_mask_type": "no_mask", "window_size": (1, 1), "bottom_right_diagonal": False}, 9, band(7, 9, 1, 1)),
        ({}, 9, band(7, 9)),
        ({"attn_mask_type": "causal_bottom_right"}, 9, band(7, 9, shift=2)),
        ({"attn_mask_type": "causal_bottom_right"}, 5, band(7, 5, shift=-2)),
    ],
)
def test_bands(arguments: dict[str, Any], keys: int, seen: Tensor) -> None:
    qkv = heads(keys=keys)
    assert_agree(core(**arguments)(*qkv), plain.attention(*qkv, seen), qkv)


def test_sequence_first_with_a_scale_a_cap_and_narrow_values() -> None:
    qkv = heads(value_size=4)
    module = te.DotProductAttention(4, (8, 4), 2, softmax_scale=0.7, softcap=2)
    y = module(*(each.transpose(0, 1) for each in qkv), checkpoint_core_attention=True)
    assert y.is_contiguous()
    assert_agree(y.transpose(0, 1), plain.attention(*qkv, band(7, 7), scale=0.7, softcap=2), qkv)


@pytest.mark.parametrize("shape", [(2, 4, 7, 9), (1, 1, 7, 9), (2, 1, 1, 9), (7, 9)])
def test_arbitrary_masks(shape: tuple[int, ...]) -> None:
    qkv, hidden = heads(keys=9), torch.rand(shape) < 0.4
    assert_agree(core()(*qkv, hidden, attn_mask_type="arbitrary"), plain.attention(*qkv, ~hidden), qkv)


def each_sequence(qkv: list[Tensor], lengths: list[int], key_lengths: list[int], mask_type: str) -> list[Tensor]:
    results = []
    for at, (queries, keys) in enumerate(zip(lengths, key_lengths, strict=True)):
        shift = keys - queries if "bottom_right" in mask_type else 0
        seen = band(queries, keys, shift=shift) if "causal" in mask_type else ALL
        q, k, v = (each[at : at + 1] for each in qkv)
        results.append(plain.attention(q[:, :queries], k[:, :keys], v[:, :keys], seen)[0])
    return results


PADDED = ["padding", "padding_causal", "padding_causal_bottom_right"]


@pytest.mark.parametrize("mask_type", PADDED)
@pytest.mark.parametrize("key_lengths", [[7, 3], [5, 6]])
def test_padding(mask_type: str, key_lengths: list[int]) -> None:
    qkv, lengths, module = heads(), [7, 3], core(attn_mask_type=mask_type)
    results = each_sequence(qkv, lengths, key_lengths, mask_type)
    wanted = torch.nn.utils.rnn.pad_sequence(results, batch_first=True)
    mask = padding(lengths, 7) if key_lengths == lengths else (padding(lengths, 7), padding(key_lengths, 7))
    assert_agree(module(*qkv, mask), wanted, qkv)
    assert_agree(module(*qkv, cu_seqlens_q=offsets(lengths), cu_seqlens_kv=offsets(key_lengths)), wanted, qkv)


@pytest.mark.parametrize("mask_type", PADDED)
@pytest.mark.parametrize("key_lengths", [[6, 3], [4, 5]])
def test_packed_sequences(mask_type: str, key_lengths: list[int]) -> None:
    qkv, lengths, module = heads(), [6, 3], core(qkv_format="thd", attn_mask_type=mask_type)
    results = each_sequence(qkv, lengths, key_lengths, mask_type)
    given = {"cu_seqlens_q": offsets(lengths), "cu_seqlens_kv": offsets(key_lengths)}
    counts = lengths, key_lengths, key_lengths
    tight = [torch.cat([x[0, : used[0]], x[1, : used[1]]]) for x, used in zip(qkv, counts, strict=True)]
    assert_agree(module(*tight, **given), torch.cat(results), qkv)

    given |= dict.fromkeys(["cu_seqlens_q_padded", "cu_seqlens_kv_padded"], offsets([7, 5]))
    wanted = torch.cat([functional.pad(each, (0, 0, 0, 7 - len(each))) for each in results])
    assert_agree(module(*(each.flatten(0, 1) for each in qkv), **given), wanted, qkv)


@pytest.mark.parametrize("kind", ["post_scale_bias", "pre_scale_bias"])
def test_biases(kind: str) -> None:
    qkv, bias = heads(), torch.randn(1, 4, 7, 7, requires_grad=True)
    y = core()(*qkv, core_attention_bias_type=kind, core_attention_bias=bias)
    wanted = plain.attention(*qkv, band(7, 7), bias * (8**-0.5 if kind == "pre_scale_bias" else 1))
    assert_agree(y, wanted, [*qkv, bias])


def test_alibi() -> None:
    qkv, slopes = heads(), torch.rand(2, 4)
    apart = (torch.arange(7)[:, None] - torch.arange(7)).abs()
    y = core(attn_mask_type="no_mask")(*qkv, core_attention_bias_type="alibi", alibi_slopes=slopes)
    assert_agree(y, plain.attention(*qkv, ALL, -slopes[..., None, None] * apart), qkv)
    q, usual = torch.randn(1, 7, 3, 8), torch.tensor([1 / 16, 1 / 256, 1 / 4])
    y = te.DotProductAttention(3, 8, qkv_format="bshd")(q, q, q, core_attention_bias_type="alibi")
    assert distance(y, plain.attention(q, q, q, band(7, 7), -usual[:, None, None] * apart)) < 1e-4


def test_dropout_is_for_training() -> None:
    qkv, module = heads(), core(attention_dropout=0.5)
    wanted = plain.attention(*qkv, band(7, 7))
    assert distance(module(*qkv), wanted) > 0.3
    assert distance(module.eval()(*qkv), wanted) < 1e-4


@pytest.mark.parametrize(("percent", "interleaved"), [(1, False), (0.5, False), (0.5, True)])
def test_rope(percent: float, interleaved: bool) -> None:
    x, pairs = heads()[0], int(4 * percent)
    freqs = te.RotaryPositionEmbedding(8, percent, interleaved=interleaved)(12)
    angles = torch.arange(12.0)[:, None, None] / 10000 ** (torch.arange(pairs) / pairs)
    wanted, starts = plain.rotate(x, angles[:7], interleaved), torch.tensor([5, 0])
    assert_agree(apply_rotary_pos_emb(x, freqs, "bshd", interleaved=interleaved), wanted, [x])
    assert_agree(apply_rotary_pos_emb(x.transpose(0, 1), freqs, interleaved=interleaved).transpose(0, 1), wanted, [x])
    wanted = plain.rotate(x, torch.stack([angles[5:], angles[:7]]), interleaved)
    assert_agree(apply_rotary_pos_emb(x, freqs, "bshd", starts, interleaved), wanted, [x])
    y = apply_rotary_pos_emb(x.flatten(0, 1), freqs, "thd", starts, interleaved, cu_seqlens=offsets([7, 7]))
    assert_agree(y, wanted.flatten(0, 1), [x])


def project(module: torch.nn.Module, x: Tensor, name: str) -> Tensor:
    return functional.linear(x, getattr(module, f"{name}_weight"), getattr(module, f"{name}_bias")).unflatten(
        -1, (-1, 8)
    )


def self_attention(module: Any, x: Tensor, place: Callable[[Tensor, Any], Tensor] = lambda x, _: x) -> Tensor:
    """Of a MultiheadAttention with split weights, on a batch-first input that is already normed."""
    first = module.layernorm_qkv if module.input_layernorm else module.qkv
    q, k, v = (project(first, x, name) for name in ("query", "key", "value"))
    context = plain.attention(place(q, module.q_norm), place(k, module.k_norm), v, band(x.shape[1], x.shape[1]))
    return functional.linear(context, module.proj.weight, module.proj.bias)


@pytest.mark.parametrize(("kind", "before"), [("RMSNorm", True), ("LayerNorm", False), ("L2Normalization", False)])
def test_multihead_attention_with_rope_and_head_norms(kind: str, before: bool) -> None:
    module = te.MultiheadAttention(24, 4, 8, 0, num_gqa_groups=2, qk_norm_type=kind, qk_norm_before_rope=before)
    x, freqs = torch.randn(2, 7, 24, requires_grad=True), te.RotaryPositionEmbedding(8)(7)

    def place(x: Tensor, norm: Any) -> Tensor:
        def normed(x: Tensor) -> Tensor:
            return plain.norm(x, getattr(norm, "weight", torch.ones(8)), getattr(norm, "bias", None), 1e-6)

        return plain.rotate(normed(x), freqs[:, 0, :, :4]) if before else normed(plain.rotate(x, freqs[:, 0, :, :4]))

    y = randomized(module)(x.transpose(0, 1), rotary_pos_emb=freqs).transpose(0, 1)
    assert_agree(y, self_attention(module, x, place), [x, *module.parameters()])


@pytest.mark.parametrize("interleaved", [False, True])
def test_fused_qkv_rows(interleaved: bool) -> None:
    arguments: dict[str, Any] = {"num_gqa_groups": 2, "bias": False}
    split = randomized(te.MultiheadAttention(24, 4, 8, 0, **arguments))
    fused = te.MultiheadAttention(24, 4, 8, 0, fuse_qkv_params=True, qkv_weight_interleaved=interleaved, **arguments)
    parts = [split.qkv.query_weight, split.qkv.key_weight, split.qkv.value_weight]
    rows = [part.chunk(2)[group] for group in range(2) for part in parts] if interleaved else parts
    fused.load_state_dict({"qkv.weight": torch.cat(rows), "proj.weight": split.proj.weight})
    x = torch.randn(7, 2, 24, requires_grad=True)
    assert_agree(fused(x), split(x), [x])


def layer(**arguments: Any) -> Any:
    arguments = {"attn_input_format": "bshd", "hidden_dropout": 0, "attention_dropout": 0} | arguments
    return randomized(te.TransformerLayer(24, 40, 4, 2, kv_channels=8, **arguments))


@pytest.mark.parametrize(
    "variant", ["name", "apply_residual_connection_post_layernorm", "output_layernorm", "parallel_attention_mlp"]
)
def test_encoder_layers(variant: str) -> None:
    module, x = layer(**{variant: True}), torch.randn(2, 7, 24, requires_grad=True)
    attention, mlp = module.self_attention, module.layernorm_mlp
    normed = x if module.output_layernorm else plain.first_norm(attention.layernorm_qkv, x)
    attended = self_attention(attention, normed)
    if module.parallel_attention_mlp:
        wanted = x + attended + plain.mlp(mlp, x)
    elif module.apply_residual_connection_post_layernorm:
        wanted = plain.first_norm(mlp, normed + attended) + plain.mlp(mlp, normed + attended)
    else:
        wanted = x + attended + plain.mlp(mlp, x + attended)
    if module.output_layernorm:
        wanted = plain.norm(wanted, module.layernorm.weight, module.layernorm.bias)
    assert_agree(module(x), wanted, [x, *module.parameters()])


def test_a_decoder_layer() -> None:
    module = layer(layer_type="decoder")
    x, memory = torch.randn(2, 7, 24, requires_grad=True), torch.randn(2, 9, 24, requires_grad=True)
    cross = module.inter_attention
    h = x + self_attention(module.self_attention, plain.first_norm(module.self_attention.layernorm_qkv, x))
    q = project(cross.layernorm_query, plain.first_norm(cross.layernorm_query, h), "query")
    context = plain.attention(
        q, project(cross.key_value, memory, "key"), project(cross.key_value, memory, "value"), ALL
    )
    h = h + functional.linear(context, cross.proj.weight, cross.proj.bias)
    wanted = h + plain.mlp(module.layernorm_mlp, h)
    assert_agree(module(x, encoder_output=memory), wanted, [x, memory, *module.parameters()])


def test_a_packed_layer_equals_a_padded_one_also_when_compiled() -> None:
    padded, packed = (layer(self_attn_mask_type="padding_causal", attn_input_format=each) for each in ("bshd", "thd"))
    packed.load_state_dict(padded.state_dict())
    x, freqs, mask = torch.randn(2, 7, 24), te.RotaryPositionEmbedding(8)(7), padding([4, 7], 7)
    real = ~mask[:, 0, 0]
    wanted = padded(x, mask, rotary_pos_emb=freqs)[real]
    with torch.no_grad():
        padded, packed = (torch.compile(each, backend="eager", fullgraph=True) for each in (padded, packed))
        assert distance(padded(x, mask, rotary_pos_emb=freqs)[real], wanted) < 1e-5
        assert distance(packed(x[real], cu_seqlens_q=offsets([4, 7]), rotary_pos_emb=freqs), wanted) < 1e-5


def test_a_layer_has_transformer_engines_keys() -> None:
    keys = set(te.TransformerLayer(8, 8, 2, normalization="RMSNorm", bias=False).state_dict())
    qkv = ["layer_norm_weight", "query_weight", "key_weight", "value_weight", "_extra_state"]
    attention = [
        *(f"layernorm_qkv.{key}" for key in qkv),
        "core_attention._extra_state",
        "proj.weight",
        "proj._extra_state",
    ]
    mlp = ["layer_norm_weight", "fc1_weight", "fc2_weight", "_extra_state"]
    assert keys == {f"self_attention.{key}" for key in attention} | {f"layernorm_mlp.{key}" for key in mlp}


def test_dropped_branches_leave_the_residual() -> None:
    module, x = layer(drop_path_rate=0.5), torch.randn(64, 3, 24)
    assert 4 < int(module(x).eq(x).flatten(1).all(1).sum()) < 32
    assert torch.equal(layer(hidden_dropout=1)(x), x)
    assert not module.eval()(x).eq(x).any()


@pytest.mark.parametrize(
    ("call", "error", "named"),
    [
        (lambda: core(softmax_type="learnable"), fuse8.UnsupportedError, "softmax_type"),
        (lambda: core(return_max_logit=True), fuse8.UnsupportedError, "return_max_logit"),
        (lambda: core(cp_group=object()), fuse8.UnsupportedError, "cp_group"),
        (lambda: core(attn_mask_type="diagonal"), ValueError, "attn_mask_type"),
        (lambda: core()(*heads(), window_size=(-2, 0)), ValueError, "window_size"),
        (lambda: core()(*heads(), attn_mask_type="padding"), fuse8.TensorError, "attention_mask"),
        (lambda: core()(*heads(), torch.ones(3, 3).bool(), attn_mask_type="arbitrary"), fuse8.TensorError, "broadcast"),
        (lambda: core()(*heads(), core_attention_bias=torch.ones(7, 7)), fuse8.TensorError, "core_attention_bias"),
        (lambda: core()(*heads(), cu_seqlens_q_padded=offsets([7, 7])), fuse8.TensorError, "cu_seqlens_q_padded"),
        (lambda: core()(*heads(value_size=4)), fuse8.TensorError, "value_layer"),
        (lambda: layer()(torch.ones(2, 7, 24), inference_params=object()), fuse8.UnsupportedError, "inference_params"),
        (lambda: layer(layer_type="decoder")(torch.ones(2, 7, 24)), fuse8.TensorError, "encoder_output"),
        (lambda: layer(fuse_wgrad_accumulation=True), fuse8.UnsupportedError, "fuse_wgrad_accumulation"),
    ],
)
def test_refusals_name_the_argument(call: Callable[[], object], error: type[Exception], named: str) -> None:
    with pytest.raises(error, match=named):
        call()
