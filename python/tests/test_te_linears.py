"""The norms and the linears of fuse8.te, against plain PyTorch."""

import copy
import pickle
from collections.abc import Callable
from typing import Any

import pytest
import te_reference as plain
import torch
from te_reference import assert_agree, distance, randomized
from torch import Tensor
from torch.nn import functional

import fuse8
from fuse8 import te


@pytest.fixture(autouse=True)
def _seeded() -> None:
    torch.manual_seed(0)


def tokens(*shape: int) -> Tensor:
    return torch.randn(shape, requires_grad=True)


@pytest.mark.parametrize("kind", [te.LayerNorm, te.RMSNorm])
@pytest.mark.parametrize(("shape", "zero_centered"), [(24, False), (24, True), ((3, 24), False)])
def test_norms(kind: type, shape: Any, zero_centered: bool) -> None:
    module, x = kind(shape, 0.1, zero_centered_gamma=zero_centered), tokens(7, 3, 24)
    assert module.weight.eq(0 if zero_centered else 1).all()
    randomized(module)
    wanted = plain.norm(x, module.weight, getattr(module, "bias", None), 0.1, zero_centered)
    assert_agree(module(x), wanted, [x, *module.parameters()])


@pytest.mark.parametrize("shape", [(24,), (5, 24), (7, 3, 24), (0, 24)])
@pytest.mark.parametrize("bias", [False, True])
def test_linear(shape: tuple[int, ...], bias: bool) -> None:
    module, x = randomized(te.Linear(24, 10, bias=bias)), tokens(*shape)
    y, wanted = module(x), functional.linear(x, module.weight, module.bias if bias else None)
    assert list(module.state_dict()) == ["weight", *["bias"] * bias, "_extra_state"]
    assert module.bias.numel() == 10 * bias
    if x.numel():
        assert_agree(y, wanted, [x, *module.parameters()])
    else:
        assert y.shape == wanted.shape
        assert not torch.autograd.grad(y.sum(), module.weight)[0].any()


@pytest.mark.parametrize("split", [("a", "b"), {"a_": 4, "b": 8}])
def test_split_parameters(split: Any) -> None:
    module, x = randomized(te.Linear(24, 12, parameters_split=split)), tokens(5, 24)
    wanted = torch.cat([x @ module.a_weight.t() + module.a_bias, x @ module.b_weight.t() + module.b_bias], -1)
    assert len(module.a_weight) == (4 if isinstance(split, dict) else 6)
    assert_agree(module(x), wanted, [x, *module.parameters()])


@pytest.mark.parametrize(("normalization", "zero_centered"), [("LayerNorm", True), ("RMSNorm", False)])
def test_layer_norm_linear(normalization: str, zero_centered: bool) -> None:
    module = te.LayerNormLinear(24, 10, 0.1, normalization=normalization, zero_centered_gamma=zero_centered)
    x = tokens(7, 3, 24)
    wanted = functional.linear(plain.first_norm(randomized(module), x), module.weight, module.bias)
    assert ("layer_norm_bias" in module.state_dict()) == (normalization == "LayerNorm")
    assert_agree(module(x), wanted, [x, *module.parameters()])


def test_results_come_as_output_bias_norm() -> None:
    x = tokens(7, 3, 24)
    module = randomized(te.LayerNormMLP(24, 40, return_bias=True, return_layernorm_output=True))
    y, bias, normed = module(x)
    assert torch.equal(bias, module.fc2_bias)
    assert_agree(
        y + bias + 2 * normed, plain.mlp(module, x) + 2 * plain.first_norm(module, x), [x, *module.parameters()]
    )
    assert te.Linear(24, 8, bias=False, return_bias=True)(x)[1].numel() == 0
    assert [each.shape[-1] for each in te.LayerNormLinear(24, 8, return_layernorm_output=True)(x)] == [8, 24]


def quick_gelu(x: Tensor) -> Tensor:
    return x * (1.702 * x).sigmoid()


def clamped(x: Tensor, limit: float = 7, alpha: float = 1.702, offset: float = 1) -> Tensor:
    gate, up = x.chunk(2, -1)
    return gate.clamp(max=limit) * (alpha * gate.clamp(max=limit)).sigmoid() * (up.clamp(-limit, limit) + offset)


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": plain.gelu,
    "geglu": plain.gated(plain.gelu),
    "qgelu": quick_gelu,
    "qgeglu": plain.gated(quick_gelu),
    "relu": torch.relu,
    "reglu": plain.gated(torch.relu),
    "srelu": lambda x: x.relu().square(),
    "sreglu": plain.gated(lambda x: x.relu().square()),
    "silu": functional.silu,
    "swiglu": plain.gated(functional.silu),
    "glu": plain.gated(torch.sigmoid),
    "clamped_swiglu": clamped,
}


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_mlp(activation: str) -> None:
    module, x = randomized(te.LayerNormMLP(24, 40, activation=activation)), tokens(7, 2, 24)
    assert_agree(module(x), plain.mlp(module, x, ACTIVATIONS[activation]), [x, *module.parameters()])


def test_mlp_with_activation_params_and_recomputation() -> None:
    params = {"limit": 0.5, "alpha": 2, "glu_linear_offset": 0}
    module = te.LayerNormMLP(24, 40, bias=False, activation="clamped_swiglu", activation_params=params, checkpoint=True)
    x = tokens(9, 24)
    wanted = plain.mlp(randomized(module), x, lambda h: clamped(h, 0.5, 2, 0))
    assert_agree(module(x), wanted, [x, *module.parameters()])


@pytest.mark.parametrize("as_tensor", [False, True])
def test_grouped_linear(as_tensor: bool) -> None:
    module, x, counts = randomized(te.GroupedLinear(3, 24, 10)), tokens(12, 24), [5, 0, 7]
    parts = [
        functional.linear(rows, getattr(module, f"weight{at}"), getattr(module, f"bias{at}"))
        for at, rows in enumerate(x.split(counts))
    ]
    assert_agree(module(x, torch.tensor(counts) if as_tensor else counts), torch.cat(parts), [x, *module.parameters()])
    with pytest.raises(fuse8.Error):
        module(x, [5, 1, 7])


def test_padding_changes_no_result() -> None:
    module, x, counts = randomized(te.GroupedLinear(3, 24, 10, return_bias=True)), tokens(22, 24), [5, 0, 17]
    padded, padded_counts = te.Fp8Padding(3)(x, counts)
    assert padded_counts == [16, 0, 32]
    assert not padded[5:16].any()
    y, biases = module(padded, padded_counts)
    assert torch.equal(biases[2], module.bias2)
    assert_agree(te.Fp8Unpadding(3)(y, counts), module(x, counts)[0], [x, module.weight0, module.weight2])
    with te.autocast(recipe=te.recipe.MXFP8BlockScaling()):
        assert te.Fp8Padding(3)(x, counts)[1] == [32, 0, 32]
    assert te.Fp8Padding(3, 4)(x, counts)[1] == [8, 0, 20]


@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_go_to_main_grad_unrounded(compiled: bool) -> None:
    module = te.Linear(24, 8, fuse_wgrad_accumulation=True, params_dtype=torch.bfloat16)
    x = torch.randn(9, 24).bfloat16()
    with pytest.raises(fuse8.TensorError, match="main_grad"):
        module(x)
    call = torch.compile(module, backend="aot_eager", fullgraph=True) if compiled else module
    module.weight.main_grad = torch.ones(8, 24)
    once = x.float().sum(0).expand(8, -1)
    for first, wanted in ((None, 1 + once), (True, once), (False, 2 * once)):
        call(x, is_first_microbatch=first).sum().backward()
        assert distance(module.weight.main_grad, wanted) < 1e-6
        assert module.weight.grad is None
    module.weight.grad_added_to_main_grad = False
    module(x).sum().backward()
    assert not module.weight.grad.any()


def test_types() -> None:
    linear, norm, x = te.Linear(24, 8, return_bias=True), te.LayerNorm(24), torch.randn(5, 24)
    with torch.autocast("cpu", torch.bfloat16):
        for given in (x, x.bfloat16()):
            y, bias = linear(norm(given))
            assert y.dtype == bias.dtype == torch.bfloat16
    assert distance(y, linear(norm(x))[0]) < 2e-2
    with pytest.raises(fuse8.TensorError, match=r"must be torch\.float32"):
        linear(x.bfloat16())
    assert linear.half()(x.half())[0].dtype == torch.float16
    with pytest.raises(fuse8.TensorError, match="float64"):
        linear.double()(x.double())


def test_first_values() -> None:
    module = te.LayerNormMLP(64, 64, output_layer_init_method=torch.nn.init.ones_)
    assert module.fc1_weight.std().item() == pytest.approx(0.023, rel=0.05)
    assert module.fc2_weight.eq(1).all()
    assert not module.fc1_bias.any()
    with torch.device("meta"):
        late = te.LayerNormLinear(8, 8, init_method=torch.nn.init.ones_)
    assert late.weight.is_meta
    late.to_empty(device="cpu").reset_parameters()
    assert late.weight.eq(1).all()
    assert late(torch.randn(2, 8)).abs().max() < 1e-5


def test_a_tracker_draws_the_weights() -> None:
    tracker = te.distributed.CudaRNGStatesTracker()
    tracker.add("mine", 5)
    before = torch.get_rng_state()
    module = te.Linear(8, 8, get_rng_state_tracker=lambda: tracker, rng_tracker_name="mine")
    assert torch.equal(before, torch.get_rng_state())
    assert torch.equal(module.weight, torch.empty(8, 8).normal_(std=0.023, generator=torch.Generator().manual_seed(5)))


def test_copies_are_independent() -> None:
    module, x = te.LayerNormMLP(24, 40), torch.randn(5, 24)
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert torch.equal(twin(x), module(x))
        with te.autocast():
            twin(x).sum().backward()
        assert twin.amax_histories().any()
        assert not module.amax_histories().any()


@pytest.mark.parametrize(
    ("call", "error", "named"),
    [
        (lambda: te.Linear(8, 8, delay_wgrad_compute=True), fuse8.UnsupportedError, "delay_wgrad_compute"),
        (lambda: te.Linear(8, 8, colour=1), TypeError, "colour"),
        (lambda: te.Linear(8, 8)(torch.ones(8), fp8_output=True), fuse8.UnsupportedError, "fp8_output"),
        (lambda: te.Linear(8, 8)(torch.ones(2, 4)), fuse8.TensorError, "8"),
        (lambda: te.Linear(8, 8, parallel_mode="both"), ValueError, "parallel_mode"),
        (lambda: te.Linear(8, 9, parallel_mode="column", tp_size=2), ValueError, "out_features"),
        (lambda: te.Linear(8, 8, parallel_mode="column", tp_size=2)(torch.ones(8)), RuntimeError, "tp_group"),
        (lambda: te.Linear(8, 8, parameters_split={"a": 3}), ValueError, "parameters_split"),
        (lambda: te.LayerNorm(8, elementwise_affine=False), fuse8.UnsupportedError, "elementwise_affine"),
        (lambda: te.LayerNorm(8, bias=False), fuse8.UnsupportedError, "bias"),
        (lambda: te.RMSNorm(8)(torch.ones(2, 16)), fuse8.TensorError, "must end in"),
        (lambda: te.LayerNormMLP(8, 8, activation="tanh"), ValueError, "activation"),
        (lambda: te.LayerNormMLP(8, 8, activation_params={"limit": 1}), TypeError, "limit"),
        (lambda: te.GroupedLinear(2, 8, 8, single_grouped_weight=True), fuse8.UnsupportedError, "single_grouped"),
        (lambda: te.GroupedLinear(2, 8, 8)(torch.ones(2, 8), [2]), fuse8.TensorError, "m_splits"),
        (lambda: te.checkpoint(abs, distribute_saved_activations=True), fuse8.UnsupportedError, "distribute_saved"),
    ],
)
def test_refusals_name_the_argument(call: Callable[[], object], error: type[Exception], named: str) -> None:
    with pytest.raises(error, match=named):
        call()
