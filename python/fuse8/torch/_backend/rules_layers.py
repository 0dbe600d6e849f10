"""The rules of attention, norms and losses."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from .rules_products import linear
from .rules_shapes import along_rows, narrow
from .sizes import product
from .spec import require
from .table import Call, rule, spellings
from .value import Value

IGNORED_LABEL = -100
BY_TOKEN = (0, 2, 1, 3)  # from PyTorch's [batch, heads, tokens, size], and back


def _without_repeated_heads(key: Value, value: Value) -> tuple[Value, Value]:
    """Heads that are each repeated side by side are grouped ones."""
    while key.axes[1] and key.axes[1][-1:] == value.axes[1][-1:] and not key.axes[1][-1].place:
        key, value = (each.with_axes([each.axes[0], each.axes[1][:-1], *each.axes[2:]]) for each in (key, value))
    return key, value


@rule(functional.scaled_dot_product_attention, is_worth_a_part=True)
def _attention(
    call: Call,
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    require(query.rank == key.rank == value.rank and query.rank <= 4, "it has more than four axes, or they differ")
    spec, rank = call.spec, query.rank
    query, key, value = (spec.cast(each, call.dtype).with_rank(4) for each in (query, key, value))
    batch, heads, tokens, size = query.shape
    require(isinstance(heads, int) and isinstance(size, int), "its heads are not of a fixed number and size")
    require(key.shape == value.shape and key.shape[0] == batch, "its values are not shaped as its keys are")
    operands = [
        spec.text(each.permute(BY_TOKEN), [batch, each.shape[2], product([each.shape[1], size])])
        for each in (query, *_without_repeated_heads(key, value))
    ]
    settings = {"heads": heads, "causal": str(bool(is_causal)).lower()}
    settings |= {
        name: spec.number(each) for name, each in (("scale", scale), ("dropout", dropout_p or None)) if each is not None
    }
    if attn_mask:
        scores = attn_mask.with_rank(4).unexpanded()
        settings["mask" if scores.dtype == "i32" else "bias"] = spec.text(
            scores.expand([*scores.shape[:3], key.shape[2]])
        )
    spec.has_dropout |= bool(dropout_p)
    expression = f"attention({', '.join([*operands, *(f'{name} = {each}' for name, each in settings.items())])})"
    result = spec.let(expression, [batch, tokens, heads * size], call.dtype)
    by_head = spec.reshape(result, [batch, tokens, heads, size]).permute(BY_TOKEN)
    return by_head.with_axes(by_head.axes[4 - rank :])


@rule(functional.multi_head_attention_forward, is_product=True, is_worth_a_part=True)
def _multi_head_attention(
    call: Call,
    query: Value,
    key: Value,
    value: Value,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Value | None,
    in_proj_bias: Value | None,
    bias_k: Value | None,
    bias_v: Value | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Value,
    out_proj_bias: Value | None,
    training: bool = True,
    key_padding_mask: Value | None = None,
    need_weights: bool = True,
    attn_mask: Value | None = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Value | None = None,
    k_proj_weight: Value | None = None,
    v_proj_weight: Value | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> list[Value | None]:
    """Dynamo keeps this function whole. Its tensors are [tokens, batch, size], and its masks are to be added."""
    require(not need_weights or 1 not in call.used_items, "its weights of attention are used")
    require(query.rank == 3 and not (bias_k or bias_v or add_zero_attn), "it has no batch, or it adds keys")
    call, spec, width = call.for_item(0), call.spec, embed_dim_to_check

    def third(whole: Value, at: int, axis: int = 0) -> Value:
        return narrow(call, whole, axis, at * width, width)

    if in_proj_weight and query == key == value:
        packed = linear(call, query, in_proj_weight, in_proj_bias)
        projected = [third(packed, at, 2) for at in range(3)]
    else:
        weights = (
            [third(in_proj_weight, at) for at in range(3)]
            if in_proj_weight
            else [q_proj_weight, k_proj_weight, v_proj_weight]
        )
        projected = [
            linear(call, x, weight, in_proj_bias and third(in_proj_bias, at))
            for at, (x, weight) in enumerate(zip((query, key, value), weights, strict=True))
            if weight
        ]
    q, k, v = (spec.reshape(x, [*x.shape[:2], num_heads, width // num_heads]).permute([1, 2, 0, 3]) for x in projected)
    batch, _, tokens, _ = q.shape
    is_causal = is_causal and not key_padding_mask and not need_weights  # only then does PyTorch trust the hint
    terms = [spec.reshape(key_padding_mask, [batch, 1, 1, k.shape[2]])] if key_padding_mask else []
    if attn_mask and not is_causal:
        terms.append(
            spec.reshape(attn_mask, [*([batch, num_heads] if attn_mask.rank == 3 else [1, 1]), tokens, k.shape[2]])
        )
    require(all(each.dtype != "i32" for each in terms), "its masks are truth values")
    if len(terms) == 2:
        shape = [batch, *terms[1].shape[1:]]
        terms = [spec.let(" + ".join(spec.text(spec.cast(each, "f32")) for each in terms), shape, "f32")]
    heads = _attention(call, q, k, v, next(iter(terms), None), dropout_p * training, is_causal)
    return [
        linear(call, spec.reshape(heads.permute([2, 0, 1, 3]), [tokens, batch, width]), out_proj_weight, out_proj_bias),
        None,
    ]


def _vector(call: Call, given: Value | None, size: int, default: float) -> str:
    return call.spec.text(given, [size]) if given else f"broadcast({call.spec.number(default)}, [{size}])"


@rule(functional.layer_norm, torch.layer_norm)
def _layer_norm(
    call: Call,
    input: Value,
    normalized_shape: Sequence[int],
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
) -> Value:
    size = product(normalized_shape)
    settings = f"{_vector(call, weight, size, 1)}, {_vector(call, bias, size, 0)}, eps = {call.spec.number(eps)}"
    return along_rows(call, input, range(-len(normalized_shape), 0), f"layernorm({{}}, {settings})")


@rule(functional.rms_norm, torch.rms_norm)
def _rms_norm(
    call: Call, input: Value, normalized_shape: Sequence[int], weight: Value | None = None, eps: float | None = None
) -> Value:
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    settings = f"{_vector(call, weight, product(normalized_shape), 1)}, eps = {call.spec.number(eps)}"
    return along_rows(call, input, range(-len(normalized_shape), 0), f"rmsnorm({{}}, {settings})")


def _softmax(
    op: str, call: Call, input: Value, dim: int, *_rest: Any, dtype: Any = None, _stacklevel: int = 0
) -> Value:
    require(dim is not None, "it names no axis")
    return along_rows(call, input, [dim], f"{op}({{}})")


for _name in ("softmax", "log_softmax"):
    rule(*spellings(_name), getattr(functional, _name))(functools.partial(_softmax, _name))


@rule(functional.embedding, checks_indices=True)
def _embedding(
    call: Call,
    input: Value,
    weight: Value,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Value:
    require(max_norm is None and not scale_grad_by_freq and not sparse, "it renormalizes, or has a gradient of its own")
    padding = "" if padding_idx is None else f", padding = {padding_idx % weight.shape[0]}"
    return call.spec.let(
        f"embedding({call.spec.text(input)}, {call.spec.text(weight)}{padding})", call.shape, call.dtype
    )


@rule(functional.cross_entropy, checks_indices=True)
def _cross_entropy(
    call: Call,
    input: Value,
    target: Value,
    weight: Value | None = None,
    size_average: bool | None = None,
    ignore_index: int = IGNORED_LABEL,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Value:
    require(not weight and not label_smoothing and target.dtype == "i32", "it weights or smooths its labels")
    require(size_average is reduce is None and reduction in ("mean", "sum"), "it is no mean or sum")
    require(ignore_index == IGNORED_LABEL and input.rank > 1, "it ignores another label, or has no batch")
    logits, spec = input.permute([0, *range(2, input.rank), 1]), call.spec
    loss = spec.let(f'cross_entropy({spec.text(logits)}, {spec.text(target)}, reduction = "{reduction}")', [], "f32")
    return spec.cast(loss, call.dtype)
