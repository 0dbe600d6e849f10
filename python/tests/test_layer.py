"""The PyTorch module, against plain modules that compute the same."""

import copy
import io
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.utils.checkpoint import checkpoint

import fuse8
from fuse8.torch import Layer

RELEASED = Path(__file__).parents[2] / "tests" / "fixtures" / "released"

MLP = """
const dtype = f32
const drop = 0.0
dim tokens <= 128

layer mlp(x: dtype[tokens, 32]) -> y {
  param up.weight: dtype[64, 32] = normal(0.2)
  param up.bias: dtype[64]
  param down.weight: dtype[32, 64] = normal(0.2)
  y = dropout(linear(gelu(linear(x, up.weight, up.bias)), down.weight), drop)
}"""


class Mlp(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(32, 64), nn.Linear(64, 32, bias=False)

    def forward(self, x: torch.Tensor) -> Any:
        return self.down(nn.functional.gelu(self.up(x)))


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(16, 32), nn.Linear(32, 16)
        self.attentions = nn.ModuleList(nn.MultiheadAttention(32, 2, batch_first=True) for _ in range(2))
        self.mlps = nn.ModuleList(Mlp() for _ in range(2))

    def forward(self, ids: torch.Tensor) -> Any:
        h, future = self.embedding(ids), torch.ones(ids.shape[1], ids.shape[1], dtype=torch.bool).triu(1)
        for attention, mlp in zip(self.attentions, self.mlps, strict=True):
            h = h + attention(h, h, h, attn_mask=future)[0]
            h = h + mlp(nn.functional.layer_norm(h, [32]))
        return self.head(h)


@pytest.fixture(autouse=True)
def seed() -> None:
    torch.manual_seed(0)


def twins(**options: Any) -> tuple[Layer, Mlp]:
    reference = Mlp()
    return Layer(MLP, reference.state_dict(), **{"recipe": "none", **options}), reference


def assert_same_gradients(layer: Layer, reference: Mlp) -> None:
    torch.testing.assert_close(*({name: p.grad for name, p in each.named_parameters()} for each in (layer, reference)))


def train(model: nn.Module, optimizer: torch.optim.Optimizer, batches: Iterable[torch.Tensor]) -> None:
    for x in batches:
        optimizer.zero_grad()
        model(x).float().square().mean().backward()
        optimizer.step()


@pytest.mark.parametrize("recipe", ["delayed", "tensorwise", "blockwise", "mxfp8"])
def test_a_model_with_swapped_mlps_trains(recipe: str) -> None:
    original = Transformer()
    swapped = copy.deepcopy(original)
    for at, mlp in enumerate(original.mlps):
        swapped.mlps[at] = Layer(MLP, mlp.state_dict(), recipe=recipe, defines={"dtype": "bf16"})
    ids = torch.randint(16, (6, 17))
    curves = []
    for model in (original, swapped):
        # Only the MLPs learn, so the loss cannot fall without them.
        optimizer, losses = torch.optim.AdamW(model.mlps.parameters(), lr=1e-2), []
        for _ in range(30):
            loss = nn.functional.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        curves.append(torch.tensor(losses))
    assert curves[1][-1] < curves[1][0] / 3
    assert not curves[0].equal(curves[1])
    assert (curves[1] - curves[0]).abs().max() < 0.05 * curves[0][0]


@pytest.mark.parametrize("shape", [(7, 32), (2, 3, 5, 32), (0, 32), (128, 32), (3, 100, 32)])
def test_results_and_gradients_match_pytorch(shape: tuple[int, ...]) -> None:
    layer, reference = twins()
    x = torch.randn(shape[::-1]).permute(*reversed(range(len(shape)))).requires_grad_()
    outcomes = []
    for model in (layer, reference):
        y = model(x=x).mul_(2)
        outcomes.append((y, *torch.autograd.grad(y.sum(), (x, *model.parameters()))))  # its gradient has stride 0
    torch.testing.assert_close(*outcomes, atol=1e-4, rtol=1e-5)


def test_several_calls_before_backward_and_several_backwards() -> None:
    layer, reference = twins()
    a, b = torch.randn(3, 32), torch.randn(9, 32)
    for model in (layer, reference):
        loss = model(model(a)).square().sum() + model(b).sum()
        with torch.no_grad():
            model(torch.randn(5, 32))
        loss.backward(retain_graph=True)
        loss.backward()
    assert_same_gradients(layer, reference)


def test_a_param_written_before_backward_is_refused() -> None:
    layer, _ = twins()
    y = layer(torch.randn(3, 32))
    nn.init.zeros_(layer.get_parameter("up.weight"))
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_params_written_through_data_are_seen(dtype: str) -> None:
    layer, x = Layer(MLP, defines={"dtype": dtype}, recipe="tensorwise"), torch.randn(3, 32)
    waiting = layer(x)
    layer.get_parameter("down.weight").data.neg_()
    assert layer(x).equal(-waiting)
    layer.get_parameter("down.weight").data = torch.zeros(32, 64)
    assert not layer(x).any()


def test_params_that_move_to_shared_memory_are_followed() -> None:
    layer, x = Layer(MLP, recipe="none"), torch.randn(3, 32)
    before = layer(x)
    layer.share_memory().get_parameter("down.weight").data.neg_()
    assert layer(x).equal(-before)


def test_functional_calls_with_other_params_keep_their_own_gradients() -> None:
    layer, reference = twins()
    x = torch.randn(3, 32)
    for model in (layer, reference):
        doubled = {name: 2 * param for name, param in model.named_parameters()}
        (model(x).sum() + torch.func.functional_call(model, doubled, x).sum()).backward()
    assert_same_gradients(layer, reference)


def test_dropout_follows_the_mode_and_each_call_keeps_its_mask() -> None:
    layer, reference = twins(defines={"drop": 0.5})
    x = torch.randn(16, 32)
    torch.manual_seed(1)
    first, second = layer(x), layer(x)
    torch.manual_seed(1)
    with torch.no_grad():
        assert layer(x).equal(first) and not first.equal(second)
    assert 0.4 < (first == 0).float().mean() < 0.6
    plain = layer.eval()(x)
    torch.testing.assert_close(plain, reference(x))
    (first.sum() + 3 * second.sum() + plain.sum()).backward()
    (reference(x) * (2 * (first != 0) + 6 * (second != 0) + 1)).sum().backward()
    torch.testing.assert_close(layer.get_parameter("up.weight").grad, reference.up.weight.grad, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_changes_nothing(reentrant: bool) -> None:
    layer, x = Layer(MLP, defines={"drop": 0.5}), torch.randn(4, 32, requires_grad=True)
    twin = copy.deepcopy(layer)
    torch.manual_seed(1)
    layer(x).sum().backward()
    torch.manual_seed(1)
    checkpoint(twin, x, use_reentrant=reentrant).sum().backward()
    torch.testing.assert_close(
        layer.get_parameter("up.weight").grad, twin.get_parameter("up.weight").grad, atol=0, rtol=0
    )
    torch.testing.assert_close(layer.state_dict(), twin.state_dict(), atol=0, rtol=0)


def test_only_backward_records_amaxes() -> None:
    layer = Layer(MLP)
    with torch.inference_mode():
        layer(torch.randn(4, 32))
    y = layer(torch.randn(4, 32))
    assert len(layer.fp8_state()) == 6 and not any(history.any() for history in layer.fp8_state().values())
    y.sum().backward()
    assert all(history.count_nonzero() == 1 for history in layer.fp8_state().values())


def test_every_kind_of_copy_goes_on_bit_for_bit() -> None:
    layer, batches = nn.Sequential(Layer(MLP)), torch.randn(6, 8, 32) * torch.arange(6.0, 0, -1)[:, None, None]
    train(layer, torch.optim.SGD(layer.parameters(), lr=0.01), batches[:3])
    stored = io.BytesIO()
    torch.save(layer, stored)
    loaded, assigned, forgetful = (nn.Sequential(Layer(MLP, device=device)) for device in ("cpu", "meta", "cpu"))
    loaded(batches[0]).sum().backward()
    loaded.load_state_dict(layer.state_dict())
    assigned.load_state_dict(copy.deepcopy(layer.state_dict()), assign=True)
    forgetful.load_state_dict(dict(layer.named_parameters()))
    copies = [loaded, assigned, copy.deepcopy(layer), torch.load(io.BytesIO(stored.getvalue()), weights_only=False)]
    for model in (layer, forgetful, *copies):
        train(model, torch.optim.SGD(model.parameters(), lr=0.01), batches[3:])
    for model in copies:
        torch.testing.assert_close(model.state_dict(), layer.state_dict(), atol=0, rtol=0)
    assert not forgetful.get_parameter("0.up.weight").equal(layer.get_parameter("0.up.weight"))


def test_a_bad_state_dict_is_refused() -> None:
    layer = Layer(MLP)
    state, name = layer.state_dict(), "fp8_state." + next(iter(layer.fp8_state()))
    for wrong, message in (
        (state | {name: torch.tensor([-1.0])}, "negative"),
        (state | {"fp8_state.other": torch.zeros(1)}, "Unexpected"),
        ({key: value for key, value in state.items() if key != name}, "Missing"),
    ):
        with pytest.raises(RuntimeError, match=message):
            layer.load_state_dict(wrong)


def test_a_frozen_param_costs_no_gradient_and_can_thaw() -> None:
    layer, reference = twins()
    x, flops = torch.randn(4, 32), []
    for trains in (False, True):
        for model in (layer, reference):
            model.get_parameter("down.weight").requires_grad_(trains)
            train(model, torch.optim.SGD(model.parameters(), lr=0.1), [x])
            with torch.no_grad():
                model.get_parameter("down.weight").mul_(2)
            model(x).sum().backward()
        assert_same_gradients(layer, reference)
        flops.append(layer.plan.info.flops)
    assert flops[0] < flops[1]


def test_zero_redundancy_weights_follow_the_optimizer() -> None:
    layers = [Layer(MLP, recipe="tensorwise", zero_redundancy_weights=once) for once in (False, True)]
    layers[1].load_state_dict(layers[0].state_dict())
    batches = torch.randn(3, 8, 32)
    for layer in layers:
        train(layer, torch.optim.AdamW(layer.parameters(), lr=0.01, fused=True), batches)
    torch.testing.assert_close(layers[0].state_dict(), layers[1].state_dict(), atol=0, rtol=0)


def test_to_changes_the_params_and_leaves_the_fp8_state() -> None:
    layer, x = Layer(MLP, defines={"dtype": "bf16"}), torch.randn(4, 32)
    layer(x).sum().backward()
    before, state = layer(x), layer.fp8_state()
    after = layer.to(torch.bfloat16)(x.bfloat16())
    assert (before.dtype, after.dtype) == (torch.float32, torch.bfloat16) and after.float().equal(before)
    torch.testing.assert_close(layer.fp8_state(), state, atol=0, rtol=0)
    with pytest.raises(fuse8.TensorError, match="'x' is on cpu, and the layer on meta"):
        layer.to("meta")(x)
    layer.to_empty(device="cpu").reset_parameters()
    assert layer(x).isfinite().all() and not any(history.any() for history in layer.fp8_state().values())


def test_several_inputs_and_results() -> None:
    layer = Layer("""
        dim rows <= 8
        layer lookup(ids: i32[rows], scale: f32[rows, 1]) -> (y, total, again) {
          param table: f32[4, 2]
          y = embedding(ids, table) * scale
          total = sum(y, 0)
          again = cast(scale, i32)
        }""")
    ids, scale = torch.tensor([3, 1]), torch.tensor([[2.0], [5.0]], requires_grad=True)
    table = layer.get_parameter("table")
    y, total, again = layer(ids, scale=scale)
    total.sum().backward()
    torch.testing.assert_close((y, scale.grad), (table[ids] * scale, table[ids].sum(1, keepdim=True)))
    assert again.tolist() == [[2], [5]]
    with pytest.raises(fuse8.DataError):
        layer(ids + 2**32, scale)
    with pytest.raises(TypeError, match="ids, scale"):
        layer(ids)
    with pytest.raises(
        fuse8.TensorError, match=r"'scale' is \[4, 1\], but the model needs \[rows, 1\], where rows = 9"
    ):
        layer(torch.zeros(9, dtype=torch.int32), torch.ones(4, 1))


def test_every_backward_of_one_forward_gives_the_same_and_only_the_first_records() -> None:
    layer = Layer(MLP)
    layer(torch.randn(8, 32)).sum().backward()
    loss = layer(4 * torch.randn(8, 32)).square().sum()
    first, second = (torch.autograd.grad(loss, list(layer.parameters()), retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert all(history.count_nonzero() == 2 for history in layer.fp8_state().values())


@pytest.mark.parametrize("recipe", ["none", "delayed", "tensorwise", "rowwise", "blockwise", "mxfp8"])
def test_a_grad_scaler_skips_an_overflow(recipe: str) -> None:
    layer = Layer(MLP, recipe=recipe, defines={"dtype": "f16"})
    before, scaler = copy.deepcopy(layer.state_dict()), torch.amp.GradScaler("cpu")
    scaler.scale(8 * layer(torch.randn(8, 32)).sum()).backward()
    scaler.step(torch.optim.SGD(layer.parameters(), lr=1.0))
    scaler.update()
    assert scaler.get_scale() == 2**15
    torch.testing.assert_close(layer.state_dict(), before, atol=0, rtol=0)


def test_autograd_holds_all_that_is_saved_and_no_wide_input() -> None:
    layer, x, saved = Layer(MLP), torch.randn(8, 32, requires_grad=True), []
    expected = torch.autograd.grad(copy.deepcopy(layer)(x).sum(), x)

    def move(tensor: torch.Tensor) -> torch.Tensor:
        saved.append(tensor)
        return tensor.detach().clone()

    with torch.autograd.graph.saved_tensors_hooks(move, lambda tensor: tensor):
        y = layer(x)
    assert not any(tensor is x for tensor in saved)
    assert max(tensor.nbytes for tensor in saved) == layer.plan.info.saved_bytes
    for tensor in saved:
        if not tensor.is_floating_point():
            tensor.fill_(77)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x), expected, atol=0, rtol=0)


def test_a_large_tape_is_used_again_only_once_its_graph_is_gone() -> None:
    layer, reference = twins(defines={"tokens": 2**17})
    a, b = torch.randn(2, 3, 32)
    for model in (layer, reference):
        model(a)
        (model(a).square().sum() + model(b).sum()).backward()
    assert layer.plan.info.saved_bytes > 2**25
    assert_same_gradients(layer, reference)


def test_a_write_to_a_frozen_param_is_seen() -> None:
    layer, x = Layer(MLP, recipe="tensorwise").requires_grad_(False), torch.randn(8, 32)
    before = layer(x)
    layer.get_parameter("down.weight").data.neg_()
    assert layer(x).equal(-before)


def test_weights_that_are_cast_once_follow_what_they_are_told() -> None:
    layer, x = Layer(MLP, recipe="tensorwise", zero_redundancy_weights=True), torch.randn(8, 32)
    before = layer(x)
    layer.get_parameter("down.weight").data.neg_()
    assert layer(x).equal(before)
    layer.weights_changed()
    assert layer(x).equal(-before)


@pytest.mark.parametrize("recipe", ["none", "rowwise"])
def test_weights_that_are_cast_once_follow_each_param_and_each_call(recipe: str) -> None:
    once, afresh = (Layer(MLP, recipe=recipe, zero_redundancy_weights=each) for each in (True, False))
    x, outcomes = torch.randn(8, 32, requires_grad=True), []
    once(x)
    once.load_state_dict(afresh.state_dict())
    for layer in (once, afresh):
        results = [layer(x)]
        for factor in (2, 3):
            results.append(
                torch.func.functional_call(layer, {name: factor * p for name, p in layer.named_parameters()}, x)
            )
        outcomes.append([*results, *(torch.autograd.grad(each.sum(), x) for each in results)])
    torch.testing.assert_close(*outcomes, atol=0, rtol=0)


def test_equal_layers_share_an_instance_and_keep_their_own_events() -> None:
    calm, hit = Layer(MLP), Layer(MLP)
    hit(torch.full((2, 32), torch.inf))
    calm(torch.ones(2, 32))
    assert calm._caller.last.executable is hit._caller.last.executable
    assert (calm.wait(), hit.wait(), hit.wait()) == (0, fuse8.Events.NONFINITE_CAST, 0)


def test_a_distributed_checkpoint_takes_the_state() -> None:
    trained, fresh = (nn.Sequential(Layer(MLP)) for _ in range(2))
    trained(torch.randn(4, 32)).sum().backward()
    set_model_state_dict(fresh, get_model_state_dict(trained))
    torch.testing.assert_close(fresh.state_dict(), trained.state_dict(), atol=0, rtol=0)


def test_autocast_chooses_the_type_unless_a_define_does() -> None:
    layer, x = Layer(MLP, recipe="none"), torch.randn(4, 32)
    narrow, wide = (Layer(MLP, layer.state_dict(), recipe="none", defines={"dtype": each}) for each in ("bf16", "f32"))
    with torch.autocast("cpu", torch.bfloat16):
        found = layer(x), wide(x)
    torch.testing.assert_close(found, (narrow(x).bfloat16(), layer(x).bfloat16()), atol=0, rtol=0)
    found[0].sum().backward()
    assert layer.get_parameter("up.weight").grad.dtype == torch.float32


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_layer_compiles_whole(dynamic: bool) -> None:
    torch.compiler.reset()
    layer = Layer(MLP, defines={"drop": 0.5})
    twin = copy.deepcopy(layer)
    batches = [torch.randn(2, rows, 32) for rows in (5, 9, 200)]
    for model in (layer, torch.compile(twin, fullgraph=True, dynamic=dynamic, backend="aot_eager")):
        torch.manual_seed(1)
        train(model, torch.optim.SGD(model.parameters(), lr=0.01), batches)
    assert all(history.count_nonzero() == 3 for history in twin.fp8_state().values())
    torch.testing.assert_close(twin.state_dict(), layer.state_dict(), atol=0, rtol=0)


def test_what_the_first_release_stored_loads() -> None:
    stored = torch.load(RELEASED / "layer.pt", weights_only=False)
    layer, fresh = stored["layer"], Layer(MLP, amax_history_len=4)
    fresh.load_state_dict(stored["state_dict"])
    for each in (layer, fresh):
        torch.testing.assert_close(dict(each.state_dict()), dict(stored["state_dict"]), atol=0, rtol=0)
        torch.testing.assert_close(each(stored["x"]), stored["y"], atol=0.05, rtol=0)


def test_a_model_folder_brings_its_weights(folder: Path) -> None:
    layer = Layer(folder, recipe="none", defines={"seq": 4})
    logits = fuse8.LanguageModel(folder, target="cpu", recipe="none").logits([5, 7])
    torch.testing.assert_close(layer(torch.tensor([[5, 7]]))[0, 1], torch.from_numpy(logits))


def test_a_model_folders_weights_are_never_drawn(folder: Path) -> None:
    stored = {name: tensor.torch().clone() for name, tensor in fuse8.load_tensors(folder).items()}
    layer = Layer(folder, {"model.norm.weight": torch.zeros(32)}, recipe="none")
    assert not layer.get_parameter("model.norm.weight").any()
    assert torch.equal(layer.get_parameter("lm_head.weight"), stored["lm_head.weight"])
    layer.reset_parameters()
    assert all(torch.equal(param, stored[name]) for name, param in layer.named_parameters())

    with pytest.raises(fuse8.TensorError, match=r"lm_head\.bias"):
        Layer(folder, {"lm_head.bias": torch.zeros(16)})
    del stored["lm_head.weight"]
    fuse8.save_tensors(stored, folder / "model.safetensors")
    with pytest.raises(fuse8.TensorError, match=r"no 'lm_head\.weight'"):
        Layer(folder)


def test_a_precision_file_is_read_once(tmp_path: Path) -> None:
    path, x = tmp_path / "precision", torch.randn(200, 32)  # past the bound, so that each compiles again
    path.write_text("* none\n")
    layer = Layer(MLP, recipe="tensorwise", precision=path)
    wide = Layer(MLP, dict(layer.named_parameters()), recipe="none")
    path.write_text("* rowwise\n")
    assert torch.equal(layer(x), wide(x))
    path.unlink()
    assert torch.equal(copy.deepcopy(layer)(x), wide(x))
