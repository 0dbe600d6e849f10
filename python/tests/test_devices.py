"""The PyTorch module on each kind of device, against PyTorch's own ops in FP64 on the CPU."""

import contextlib
import copy
from collections.abc import Iterator, Sequence

import pytest
import torch
from torch import Tensor
from torch.nn import functional

import fuse8
from fuse8 import te
from fuse8.torch import Layer

LINEAR = """
dim tokens <= 256
layer projection(x: bf16[tokens, 128]) -> y {
  param w: bf16[256, 128]
  y = linear(x, w)
}"""

MODEL = """
dim batch <= 2
dim seq <= 160
layer model(ids: i32[batch, seq], labels: i32[batch, seq]) -> loss {
  param table: bf16[128, 256] = normal(1.0)
  param gain: bf16[256] = 1
  param qkv: bf16[512, 256] = normal(0.06)
  param up: bf16[256, 256] = normal(0.06)
  x = embedding(ids, table)
  q, k, v = split(linear(rmsnorm(x, gain, eps = 1e-5), qkv), [256, 128, 128])
  loss = cross_entropy(swiglu(linear(x + attention(q, k, v, heads = 4), up)), labels)
}"""

BF16_ROUNDING = 2**-8


@pytest.fixture(params=["cpu", "cuda"])
def device(request: pytest.FixtureRequest) -> torch.device:
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip(f"PyTorch {torch.__version__} finds no GPU")
    torch.manual_seed(0)
    return torch.device(request.param)


def exact(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().double()


def assert_near(found: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float = BF16_ROUNDING) -> None:
    for at, (got, want) in enumerate(zip(found, expected, strict=True)):
        assert got.shape == want.shape
        assert float((exact(got) - want).norm() / want.norm()) <= tolerance, f"tensor {at}"


def powers_of_two(rows: int, columns: int, device: torch.device) -> Tensor:
    """No recipe's cast changes them, so FP8 needs no wider tolerance than BF16."""
    values = torch.tensor([-4, -2, -1, 1, 2, 4], dtype=torch.bfloat16)
    return values[torch.randint(6, (rows, columns))].to(device)


def projection(device: torch.device, recipe: str = "tensorwise") -> Layer:
    return Layer(LINEAR, {"w": powers_of_two(256, 128, device)}, device=device, dtype=torch.bfloat16, recipe=recipe)


def step(layer: Layer, x: Tensor, dy: Tensor) -> list[Tensor]:
    y = layer(x.requires_grad_())
    return [y, *torch.autograd.grad(y, (x, layer.get_parameter("w")), dy)]


def expected_step(layer: Layer, x: Tensor, dy: Tensor) -> list[Tensor]:
    w, x, dy = map(exact, (layer.get_parameter("w"), x, dy))
    return [x @ w.T, dy @ w, dy.T @ x]


@contextlib.contextmanager
def on_a_busy_stream(device: torch.device) -> Iterator[None]:
    """Work that goes to any other stream then runs too early."""
    if device.type != "cuda":
        yield
        return
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)  # cycles
        yield
    torch.cuda.current_stream().wait_stream(stream)


@pytest.mark.parametrize("recipe", ["none", "delayed", "tensorwise", "rowwise", "blockwise", "mxfp8"])
def test_a_linear_agrees_under_each_recipe(device: torch.device, recipe: str) -> None:
    layer = projection(device, recipe)
    for tokens in (256, 137):
        x, dy = powers_of_two(tokens, 128, device), powers_of_two(tokens, 256, device)
        found = step(layer, x, dy)
        assert all(each.device == x.device for each in found)
        assert_near(found, expected_step(layer, x, dy))
    assert (layer.plan.info.target == "cpu") == (device.type == "cpu")


def test_steps_in_flight_keep_their_own_buffers_and_sizes(device: torch.device) -> None:
    """More of them than an instance keeps graphs, and with no wait between them."""
    layer = projection(device)
    batches = [(powers_of_two(rows, 128, device), powers_of_two(rows, 256, device)) for rows in [64, 64, 250, 33] * 12]
    with on_a_busy_stream(device):
        steps = [step(layer, x, dy) for x, dy in batches]
    for found, (x, dy) in zip(steps, batches, strict=True):
        assert_near(found, expected_step(layer, x, dy))


def test_a_step_follows_the_work_before_it_on_the_current_stream(device: torch.device) -> None:
    layer, x, dy = projection(device), powers_of_two(64, 128, device), powers_of_two(64, 256, device)
    step(layer, x.clone(), dy)
    for factor in (2, -4):
        with on_a_busy_stream(device):
            found = [each.clone() for each in step(layer, factor * x, factor * dy)]
        assert_near(found, expected_step(layer, factor * x, factor * dy))


def test_strided_and_misaligned_tensors_are_taken(device: torch.device) -> None:
    layer, dy = projection(device), powers_of_two(256, 40, device).T
    for x in (powers_of_two(128, 40, device).T, powers_of_two(1, 40 * 128 + 1, device)[0, 1:].view(40, 128)):
        assert_near(step(layer, x, dy), expected_step(layer, x, dy))


def test_the_fp8_state_moves_with_the_layer(device: torch.device) -> None:
    layer = projection(torch.device("cpu"), "delayed")
    x, dy = powers_of_two(64, 128, torch.device("cpu")), powers_of_two(64, 256, torch.device("cpu"))
    step(layer, 8 * x, dy)
    moved = copy.deepcopy(layer).to(device)
    assert_near(step(moved, x.to(device), dy.to(device)), expected_step(layer, x, dy))
    assert moved.cpu().fp8_state()["w.fp8.input.amax_history"][:3].tolist() == [4, 32, 0]


def plain_loss(params: dict[str, Tensor], ids: Tensor, labels: Tensor) -> Tensor:
    x = params["table"][ids]
    parts = (functional.rms_norm(x, (256,), params["gain"], eps=1e-5) @ params["qkv"].T).split([256, 128, 128], -1)
    q, k, v = (part.unflatten(-1, (-1, 64)).transpose(1, 2) for part in parts)
    k, v = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
    attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
    gate, value = ((x + attended) @ params["up"].T).chunk(2, -1)
    return functional.cross_entropy((functional.silu(gate) * value).flatten(0, 1), labels.flatten())


def test_a_model_has_the_gradients_of_plain_pytorch(device: torch.device) -> None:
    """Its longest chain has about 16 roundings, whose errors add in squares."""
    layer, (ids, labels) = Layer(MODEL, device=device, recipe="none"), torch.randint(128, (2, 2, 150))
    params = {name: exact(param.bfloat16()).requires_grad_() for name, param in layer.named_parameters()}
    loss, expected = layer(ids.to(device), labels.to(device)), plain_loss(params, ids, labels)
    assert_near(
        [loss, *torch.autograd.grad(loss, list(layer.parameters()))],
        [expected.detach(), *torch.autograd.grad(expected, list(params.values()))],
        4 * BF16_ROUNDING,
    )


def test_a_model_learns_in_fp8_under_pytorchs_optimizer(device: torch.device) -> None:
    layer, ids = Layer(MODEL, device=device), torch.randint(128, (2, 150)).to(device)
    optimizer, losses = torch.optim.AdamW(layer.parameters(), lr=0.003, fused=True), []
    for _ in range(15):
        optimizer.zero_grad()
        losses.append(layer(ids, (ids + 1) % 128))
        losses[-1].backward()
        optimizer.step()
    assert losses[0].item() > 4 and losses[-1].item() < 1


def test_a_bad_id_is_raised_by_the_wait_and_the_layer_goes_on(device: torch.device) -> None:
    layer, ids = Layer(MODEL, device=device), torch.randint(128, (2, 20)).to(device)
    with pytest.raises(fuse8.DataError, match="out of range"):
        layer(ids + 128, ids)
        layer.wait()
    assert layer(ids, ids).isfinite()
    layer.wait()


@pytest.mark.parametrize("recipe", [None, te.recipe.DelayedScaling(), te.recipe.MXFP8BlockScaling()])
def test_transformer_engines_modules(device: torch.device, recipe: te.recipe.Recipe | None) -> None:
    """Against themselves in FP32 on the CPU, which the tests of fuse8.te hold against PyTorch."""
    layer = te.TransformerLayer(128, 256, 2, None, 1e-5, 0, 0, self_attn_mask_type="padding_causal", device="cpu")
    wide = torch.nn.ModuleList([layer, te.GroupedLinear(2, 128, 64, device="cpu")]).bfloat16().float()
    narrow = copy.deepcopy(wide).to(device, torch.bfloat16)
    x, hidden = torch.randn(48, 2, 128).bfloat16(), torch.arange(48) >= torch.tensor([48, 21]).view(2, 1, 1, 1)

    def results(modules: torch.nn.ModuleList, x: Tensor, enabled: bool) -> list[Tensor]:
        angles = te.RotaryPositionEmbedding(64)(48).to(x.device)
        with te.autocast(enabled, recipe=recipe):
            y = modules[1](modules[0](x, hidden.to(x.device), rotary_pos_emb=angles), [30, 66])
        weights = [param for param in modules.parameters() if param.dim() == 2]
        return [y, *torch.autograd.grad(y.float().square().sum(), weights)]

    expected = [exact(each) for each in results(wide, x.float(), False)]
    for _ in range(2):  # the second has histories
        assert_near(results(narrow, x.to(device), bool(recipe)), expected, 0.15 if recipe else 4 * BF16_ROUNDING)


def test_delayed_scaling_settles_and_starts_again_after_a_load(device: torch.device) -> None:
    """On a GPU, whether the histories are filled is learned some calls later."""
    layer, x, dy = projection(device, "delayed"), powers_of_two(64, 128, device), powers_of_two(64, 256, device)
    for _ in range(4):
        assert_near(step(layer, x, dy), expected_step(layer, x, dy))
        layer.wait()
    assert device.type == "cpu" or layer._caller.probe._is_filled
    layer.load_state_dict(dict(layer.named_parameters()))
    assert_near(step(layer, x * 2**20, dy), expected_step(layer, x * 2**20, dy))


def test_a_compiled_layer_gives_what_it_gave_before(device: torch.device) -> None:
    layer, x, dy = projection(device, "delayed"), powers_of_two(64, 128, device), powers_of_two(64, 256, device)
    layer.compile(fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager")
    assert_near(step(layer, x, dy), expected_step(layer, x, dy))
    assert all(history.count_nonzero() == 1 for history in layer.fp8_state().values())


def test_the_backend_has_the_gradients_of_plain_pytorch(device: torch.device) -> None:
    torch.compiler.reset()
    model, x = torch.nn.TransformerEncoderLayer(128, 2, 256, 0.0, "gelu", batch_first=True), torch.randn(2, 70, 128)
    padding, dy = torch.arange(70) >= torch.tensor([[70], [9]]), torch.randn(2, 70, 128)

    def gradients(forward: torch.nn.Module, like: Tensor) -> list[Tensor]:
        y = forward(x.to(like), src_key_padding_mask=padding.to(like.device))
        return [y.detach(), *torch.autograd.grad(y, list(forward.parameters()), dy.to(like))]

    expected = gradients(copy.deepcopy(model).double(), x.double())
    fast = torch.compile(model.to(device), backend=fuse8.torch.backend, options={"recipe": "none"})
    assert_near(gradients(fast, x.to(device)), expected, 1e-4)
    assert len(fuse8.torch.explain().specs) == 1
