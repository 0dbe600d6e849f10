"""Every given weight is used or refused, and no answer mixes two models."""

import itertools
import json
import subprocess
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch
from conftest import COMMAND

import fuse8
from fuse8.torch import Layer

UP, TABLE, HEAD = "model.layers.0.mlp.up_proj.weight", "model.embed_tokens.weight", "lm_head.weight"
IDS = list(range(3, 14))


def state_dict(folder: Path) -> dict[str, torch.Tensor]:
    return {name: each.torch().clone() for name, each in fuse8.load_tensors(folder).items()}


def test_export_pairs_codes_and_scales_as_a_run_does(folder: Path, tmp_path: Path) -> None:
    narrow, two = tmp_path / "fp8", torch.full((64, 32), 2.0).to(torch.float8_e4m3fn)
    fuse8.quantize(folder, narrow)
    own, half = state_dict(narrow), torch.full((64, 1), 0.5)
    cases: list[tuple[Path, Any, torch.Tensor]] = [
        (folder, {UP: two}, two.float()),
        (narrow, {UP: two}, two.float() * own[UP + "_scale"]),
        (narrow, {UP: two, UP + "_scale_inv": half}, two.float() / 2),
        (narrow, {UP + "_scale": half}, own[UP].float() / 2),
        (narrow, {UP: two.float()}, two.float()),
    ]
    for at, (base, given, expected) in enumerate(cases):
        fuse8.export(base, given, tmp_path / str(at))
        assert torch.equal(state_dict(tmp_path / str(at))[UP].bfloat16(), expected.bfloat16())
    with pytest.raises(fuse8.TensorError, match="would not be applied"):
        fuse8.export(narrow, {UP: two.float(), UP + "_scale": half}, tmp_path / "out")
    with pytest.raises(fuse8.TensorError, match="has no"):
        fuse8.export(folder, {UP: fuse8.load_tensors(narrow)[UP]}, tmp_path / "out")

    plan = fuse8.compile(folder, mode="train", target="cpu", optimizer="adamw", freeze=UP)
    gathered = fuse8.Instance(plan, fuse8.load_tensors(narrow)).gather(UP)
    fuse8.export(folder, {UP: gathered.copy(), "v_head.weight": half}, tmp_path / "out")
    written = state_dict(tmp_path / "out")
    assert torch.equal(written[UP], own[UP].float() * own[UP + "_scale"])
    assert torch.equal(written["v_head.weight"], half)


def test_a_checkpoint_needs_the_frozen_weights_of_its_run(folder: Path) -> None:
    plan = fuse8.compile(folder, mode="train", target="cpu", optimizer="adamw", freeze=TABLE)
    own, table = state_dict(folder), state_dict(folder)[TABLE] * 2
    checkpoint = fuse8.Instance(plan, own | {TABLE: table}).checkpoint()
    with pytest.raises(fuse8.TensorError, match="has other values"):
        fuse8.LanguageModel(folder, target="cpu", weights=checkpoint)
    with pytest.raises(fuse8.TensorError, match="has other values"):
        Layer(folder, checkpoint)
    with pytest.raises(fuse8.TensorError, match="has other values"):
        fuse8.Instance(plan, own).load_checkpoint(checkpoint)
    fuse8.LanguageModel(folder, target="cpu", weights={**checkpoint, TABLE: table.bfloat16()})


def test_nearly_all_weights_are_not_enough(folder: Path) -> None:
    tied = {name: each for name, each in state_dict(folder).items() if name != HEAD}
    with pytest.raises(fuse8.TensorError, match=f"but not '{HEAD}'"):
        fuse8.LanguageModel(folder, target="cpu", weights=tied)
    with pytest.raises(fuse8.TensorError, match=f"but not '{HEAD}'"):
        Layer(folder, tied)
    fuse8.LanguageModel(folder, target="cpu", weights={**fuse8.load_tensors(folder), **tied})


@pytest.mark.parametrize("view", [torch.Tensor.detach, torch.Tensor.numpy, fuse8.as_tensor])
def test_a_write_counts_wholly_or_not_at_all(folder: Path, view: Any) -> None:
    params = state_dict(folder)
    model = fuse8.LanguageModel(folder, target="cpu", weights={name: view(each) for name, each in params.items()})
    old = model.logits(IDS)
    for param in params.values():
        param.data.mul_(1.5)  # which raises no version
    new = fuse8.LanguageModel(folder, target="cpu", weights=params).logits(IDS)
    model.logits([1])  # so that nothing is cached
    assert np.array_equal(model.logits(IDS), old) and not np.array_equal(old, new)
    model.instance.weights.changed()
    assert np.array_equal(model.logits(IDS), new)


def test_gradients_follow_an_optimizer_of_the_callers(folder: Path) -> None:
    plan, params = fuse8.compile(folder, mode="train", target="cpu", recipe="rowwise", freeze=UP), state_dict(folder)
    instance, batch = fuse8.Instance(plan, params), plan.random_inputs()
    instance.step(batch)
    for param in params.values():
        param.mul_(1.5)
    fresh = fuse8.Instance(plan, params)
    for each in (instance, fresh):
        each.step(batch)
    assert np.array_equal(instance[HEAD + ".grad"].numpy(), fresh[HEAD + ".grad"].numpy())


def test_an_instance_tells_of_fp8_weights(folder: Path, tmp_path: Path) -> None:
    fuse8.quantize(folder, tmp_path / "fp8", weights_only=np.True_)  # type: ignore[arg-type]
    instance = fuse8.Instance(fuse8.compile(folder, target="cpu"), fuse8.load_tensors(tmp_path / "fp8"))
    assert instance.precision == "f32, with FP8 weights dequantized"


def test_a_weight_that_two_parallel_linears_read_is_counted() -> None:
    spec = """layer twice(x: f32[4, 32]) -> (y) {
      param a: f32[32, 32]
      param b: f32[32, 32]
      y = linear(linear(linear(x, b), a, parallel = column), a, parallel = row)
    }"""
    codes = torch.ones(32, 32).to(torch.float8_e4m3fn)
    precision = fuse8.compile_text(spec, target="cpu", tp=2, weights={"a": codes, "b": codes}).info.precision
    assert precision.endswith("in 1 of 3 linears, and f32 elsewhere, with FP8 weights dequantized in 2")


def test_flags_take_the_bools_of_numpy_and_no_text(folder: Path) -> None:
    assert "weights only" in fuse8.compile(folder, target="cpu", weights_only=np.True_).info.precision
    with pytest.raises(TypeError, match="True or False"):
        fuse8.compile(folder, target="cpu", weights_only="false")
    with pytest.raises(TypeError, match="'weights_only' is not an option of a layer"):
        Layer(folder, weights_only=True)


def variant(folder: Path, to: Path, weights: Any, **settings: object) -> Path:
    to.mkdir()
    (to / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | settings))
    fuse8.save_tensors(weights, to / "model.safetensors")
    return to


def logits(folder: Path, weights: Any = None) -> list[float]:
    return list(fuse8.LanguageModel(folder, target="cpu", weights=weights).logits(IDS))


def test_an_update_from_another_model_is_refused(folder: Path, tmp_path: Path) -> None:
    doubled = {name: 2 * each for name, each in state_dict(folder).items()}
    headless = {name: each for name, each in doubled.items() if name != HEAD}
    tied = variant(folder, tmp_path / "tied", headless, tie_word_embeddings=True)
    model = fuse8.LanguageModel(folder, target="cpu")
    for other, cause in ((variant(folder, tmp_path / "rope", doubled, rope_theta=50), "theta"), (tied, "ties")):
        with pytest.raises(fuse8.TensorError, match=cause):
            model.instance.weights.update(fuse8.load_tensors(other))
        assert list(model.logits(IDS)) == logits(folder)
    model.instance.weights.update(fuse8.load_tensors(variant(folder, tmp_path / "same", doubled)))
    assert list(model.logits(IDS)) == logits(folder, doubled)
    assert logits(tied, {HEAD: doubled[HEAD]}) == logits(folder, doubled)


def test_a_head_beside_tied_weights_unties_them_unless_it_is_another_folders(folder: Path, tmp_path: Path) -> None:
    doubled, head = {name: 2 * each for name, each in state_dict(folder).items()}, tmp_path / "head.safetensors"
    tied = variant(folder, tmp_path / "tied", {n: e for n, e in doubled.items() if n != HEAD}, tie_word_embeddings=True)
    fuse8.save_tensors({HEAD: -doubled[HEAD]}, head)
    untied, want = {**fuse8.load_tensors(tied), HEAD: -doubled[HEAD]}, logits(folder, doubled | {HEAD: -doubled[HEAD]})
    for base in (tied, folder):
        assert logits(base, untied) == logits(base, [tied, head]) == want
        assert generated(base, tied, head) == generated(variant(folder, tmp_path / f"{base.name}2", untied))
    instance = fuse8.Instance(fuse8.compile(tied, target="cpu", weights=untied), untied)
    instance.forward({"input_ids": np.array([IDS], np.int32)})
    np.testing.assert_allclose(instance["logits"].numpy()[0, -1], want, rtol=1e-4, atol=1e-4)
    with pytest.raises(fuse8.TensorError, match="under the table's name"):
        logits(folder, {**fuse8.load_tensors(folder), **fuse8.load_tensors(tied)})


def generated(model: Path, *weights: Path) -> str:
    """By the command, which is written in C."""
    given = [word for path in weights for word in ("--weights", path)]
    words = [COMMAND, "generate", model, *given, "--target", "cpu", "--prompt", "3,4,5", "--generate", "12"]
    return subprocess.run([*map(str, words)], capture_output=True, text=True, check=True).stdout


def test_a_folder_counts_though_later_weights_replace_it(folder: Path, tmp_path: Path) -> None:
    wide, file = state_dict(folder), folder / "model.safetensors"
    with pytest.raises(fuse8.TensorError, match="theta"):
        logits(folder, [variant(folder, tmp_path / "rope", wide, rope_theta=50), file])
    ending = variant(folder, tmp_path / "ending", wide, eos_token_id=7)
    assert fuse8.LanguageModel(folder, target="cpu", weights=[ending, file]).end_tokens == [7]
    plan = fuse8.compile(folder, mode="serve", target="cpu")
    assert fuse8.LanguageModel(plan, weights=[ending / "model.safetensors"]).end_tokens == [7]
    (ending / "model.safetensors").unlink()
    assert logits(ending, [file]) == logits(ending, wide) == logits(folder)


def test_the_end_token_of_a_text_config_counts_last(folder: Path, tmp_path: Path) -> None:
    plan = fuse8.compile(folder, mode="serve", target="cpu")
    for outer, ends in ((None, [7]), (5, [5])):
        settings = variant(folder, tmp_path / str(outer), {}, eos_token_id=outer, text_config={"eos_token_id": 7})
        assert fuse8.LanguageModel(plan, weights=state_dict(folder), tokenizer=settings).end_tokens == ends


def test_codes_with_a_scale_take_away_all_earlier_scales(folder: Path, tmp_path: Path) -> None:
    recipes = ("rowwise", "blockwise", "nvfp4", "mxfp4")
    for recipe in recipes:
        fuse8.quantize(folder, tmp_path / recipe, recipe=recipe, weights_only=recipe == "nvfp4")
    for below, above in itertools.permutations([tmp_path / recipe for recipe in recipes], 2):
        assert logits(below, [above]) == logits(below, fuse8.load_tensors(above)) == logits(above)
    assert generated(tmp_path / "nvfp4", tmp_path / "blockwise") == generated(tmp_path / "blockwise")
    wide = state_dict(folder)
    torch.testing.assert_close(dict(Layer(tmp_path / "rowwise", wide).named_parameters()), wide, rtol=0, atol=0)


def test_fused_experts_are_divided_however_they_come(folder: Path, tmp_path: Path) -> None:
    moe = variant(folder, tmp_path / "moe", {}, model_type="mixtral", num_local_experts=2, num_key_value_heads=2)
    plan = fuse8.compile(moe, target="cpu")
    fuse8.save_tensors(plan.initial_params(1), moe / "model.safetensors")
    apart = {name: 20 * each.torch() for name, each in plan.initial_params(2).items()}
    fused, old, new = dict(apart), "model.layers.0.block_sparse_moe", "model.layers.0.mlp"
    w1, w2, w3 = (torch.stack([fused.pop(f"{old}.experts.{at}.w{n}.weight") for at in (0, 1)]) for n in (1, 2, 3))
    fused |= {f"{new}.experts.gate_up_proj": torch.cat([w1, w3], 1), f"{new}.experts.down_proj": w2}
    fused[f"{new}.gate.weight"] = fused.pop(f"{old}.gate.weight")
    fuse8.save_tensors(fused, file := tmp_path / "fused.safetensors")
    for given in (fused, {name: each.numpy() for name, each in fused.items()}, fuse8.load_tensors(file), [file]):
        assert logits(moe, given) == logits(moe, apart) != logits(moe)
    assert generated(moe, file) == generated(variant(moe, tmp_path / "apart", apart))
    torch.testing.assert_close(dict(Layer(moe, fused).named_parameters()), apart, rtol=0, atol=0)


def test_later_weights_take_away_earlier_scales_and_a_head_that_they_tie(folder: Path, tmp_path: Path) -> None:
    narrow, head, wide = tmp_path / "fp8", tmp_path / "head.safetensors", state_dict(folder)
    fuse8.quantize(folder, narrow)
    assert logits(folder, [narrow, folder]) == logits(folder)
    assert logits(folder, [folder, narrow]) == logits(narrow)
    fuse8.save_tensors({HEAD: wide.pop(HEAD)}, head)
    tied = variant(folder, tmp_path / "tied", wide, tie_word_embeddings=True)
    assert logits(tied, [head]) == logits(folder) != logits(tied)
    assert logits(tied, [head, tied]) == logits(tied)


def test_an_update_from_a_tied_models_file_is_refused(folder: Path, tmp_path: Path) -> None:
    headless = {name: 2 * each for name, each in state_dict(folder).items() if name != HEAD}
    fuse8.save_tensors(headless, tmp_path / "tied.safetensors")
    model = fuse8.LanguageModel(folder, target="cpu")
    weights = model.instance.weights
    for tied in (fuse8.load_tensors(tmp_path / "tied.safetensors"), headless):
        with pytest.raises(fuse8.TensorError, match=f"but not '{HEAD}'"):
            weights.update(tied)
    assert list(model.logits(IDS)) == logits(folder)
    weights.update({TABLE: headless[TABLE]})
    weights.update({**weights.tensors, **headless})
    assert list(model.logits(IDS)) == logits(folder, state_dict(folder) | headless)


@pytest.mark.parametrize("view", [fuse8.Tensor.numpy, fuse8.Tensor.torch, torch.from_dlpack])
@pytest.mark.parametrize("is_viewed_first", [False, True])
def test_a_write_to_loaded_tensors_counts_wholly_or_not_at_all(folder: Path, view: Any, is_viewed_first: bool) -> None:
    loaded = fuse8.load_tensors(folder)
    views = [view(each) for each in loaded.values() if is_viewed_first]
    model = fuse8.LanguageModel(folder, target="cpu", weights=loaded, recipe="rowwise")
    assert bool(model.instance.weights._copied()) == is_viewed_first
    old = model.logits(IDS)
    for each in views or map(view, loaded.values()):
        each *= 1.5
    model.logits([1])  # so that nothing is cached
    assert np.array_equal(model.logits(IDS), old)
    model.instance.weights.changed()
    scaled = {name: 1.5 * each for name, each in state_dict(folder).items()}
    new = fuse8.LanguageModel(folder, target="cpu", weights=scaled, recipe="rowwise").logits(IDS)
    assert np.array_equal(model.logits(IDS), new) and not np.array_equal(old, new)


def test_no_save_destroys_a_model(folder: Path, tmp_path: Path) -> None:
    loaded, plan = fuse8.load_tensors(folder), fuse8.compile(fuse8.bundled_spec("mlp.f8"), target="cpu")
    fuse8.save_tensors(loaded, tmp_path / "bare")
    (tmp_path / "link").symlink_to(folder / "tokenizer.json")
    for path in (folder / "config.json", tmp_path / "link", folder / "model.safetensors", tmp_path / "bare"):
        before = path.read_bytes()
        with pytest.raises(fuse8.FileError, match="would destroy"):
            plan.save(path)
        if path.name in ("config.json", "link"):
            with pytest.raises(fuse8.FileError, match="would destroy"):
                fuse8.save_tensors(loaded, path)
        assert path.read_bytes() == before
    for _ in range(2):
        plan.save(folder / "plan")
        fuse8.save_tensors(loaded, folder / "model.safetensors")


def test_an_export_names_the_chat_template_that_it_leaves_behind(folder: Path, tmp_path: Path) -> None:
    tuned = tmp_path / "tuned"
    fuse8.export(folder, fuse8.load_tensors(folder), tuned)
    (tuned / "chat_template.jinja").write_text("{{ messages }}")
    with pytest.warns(UserWarning, match="not the chat_template.jinja of .*tuned") as caught:
        fuse8.export(folder, fuse8.load_tensors(tuned), tmp_path / "out")
    assert len(caught) == 1


def misaligned(tensor: torch.Tensor) -> torch.Tensor:
    data = bytearray(1) + tensor.numpy().tobytes()
    return torch.frombuffer(data, dtype=tensor.dtype, offset=1).view(tensor.shape)


@pytest.mark.parametrize(("own", "other"), [("", "transformer."), ("transformer.", "")])
def test_gpt2_takes_either_form_of_names_at_any_address(tmp_path: Path, own: str, other: str) -> None:
    config = {"model_type": "gpt2", "n_embd": 16, "n_head": 2, "n_layer": 1, "n_positions": 16, "vocab_size": 20}
    (tmp_path / "config.json").write_text(json.dumps(config))
    plan = fuse8.compile(tmp_path, target="cpu")

    def drawn(seed: int, prefix: str) -> dict[str, torch.Tensor]:
        return {name.replace("transformer.", prefix): each.torch() for name, each in plan.initial_params(seed).items()}

    base, want = variant(tmp_path, tmp_path / "base", drawn(1, own)), drawn(2, own)
    given = {name: misaligned(each) for name, each in drawn(2, other).items()}
    assert logits(base, given) == logits(variant(tmp_path, tmp_path / "other", given)) != logits(base)
    assert logits(base, fuse8.load_tensors(tmp_path / "other")) == logits(base, want)
    fuse8.export(base, given, tmp_path / "out")
    torch.testing.assert_close(state_dict(tmp_path / "out"), want, rtol=0, atol=0)
    torch.testing.assert_close(dict(Layer(base, given).named_parameters()), want, rtol=0, atol=0)
    del given[other + "wpe.weight"]
    with pytest.raises(fuse8.TensorError, match="would be mixed"):
        logits(base, given)


def test_a_state_dict_and_a_checkpoint_serve_as_weights(folder: Path, tmp_path: Path) -> None:
    layer = Layer(folder)
    layer(torch.tensor([IDS])).sum().backward()
    torch.optim.SGD(layer.parameters(), 1e-3).step()
    state, params = layer.state_dict(), dict(layer.named_parameters())
    assert any(each.any() for each in layer.fp8_state().values())
    for spec in (folder, fuse8.import_spec(folder)):
        torch.testing.assert_close(Layer(spec, state).state_dict(), state, rtol=0, atol=0)
    torch.testing.assert_close(Layer(folder, state, recipe="none").state_dict(), params, rtol=0, atol=0)
    fuse8.export(folder, state, tmp_path / "out")
    assert logits(tmp_path / "out") == logits(folder, state) == logits(folder, params)
    plan = fuse8.compile(folder, mode="train", target="cpu", optimizer="adamw")
    checkpoint = fuse8.Instance(plan, params).checkpoint()
    torch.testing.assert_close(dict(Layer(folder, checkpoint).named_parameters()), params, rtol=0, atol=0)


def test_a_negative_id_is_not_decoded(folder: Path) -> None:
    tokenizer = fuse8.Tokenizer(folder)
    for decode in (tokenizer.decode, tokenizer.decode_stream):
        with pytest.raises(fuse8.DataError, match="-100"):
            list(decode([-100]))


def test_a_gather_shows_an_update_at_once(folder: Path) -> None:
    plan = fuse8.compile(folder, mode="train", target="cpu", optimizer="adamw")
    instance = fuse8.Instance(plan, state_dict(folder))
    for factor, read in ((2, instance.gather), (3, instance.__getitem__)):
        new = state_dict(folder)[UP] * factor
        instance.weights.update({UP: new})
        assert torch.equal(read(UP).torch(), new)


@pytest.mark.parametrize("is_spec", [False, True])
def test_weights_that_cast_inputs_otherwise_are_refused_at_once(folder: Path, tmp_path: Path, is_spec: bool) -> None:
    fuse8.quantize(folder, tmp_path / "both")
    fuse8.quantize(folder, tmp_path / "alone", weights_only=True)
    both, alone = fuse8.load_tensors(tmp_path / "both"), fuse8.load_tensors(tmp_path / "alone")
    (tmp_path / "model.f8").write_text(fuse8.import_spec(folder))
    model = tmp_path / "model.f8" if is_spec else folder
    plan = fuse8.compile(model, target="cpu", weights=alone)
    with pytest.raises(fuse8.TensorError, match="is rowwise by the weights'"):
        fuse8.Instance(plan, both)
    instance = fuse8.Instance(plan, alone)
    for update in (both, {UP: both[UP]}):
        with pytest.raises(fuse8.TensorError, match="is rowwise by the weights'"):
            instance.weights.update(update)
    assert all(instance.weights.tensors[name].address == each.address for name, each in alone.items())
    fuse8.Instance(fuse8.compile(model, target="cpu", weights=alone, weights_only=True), alone).weights.update(both)


def test_an_update_that_would_fail_the_next_call_changes_nothing(folder: Path, tmp_path: Path) -> None:
    fuse8.quantize(folder, tmp_path / "fp8")
    wide, narrow = fuse8.load_tensors(folder), fuse8.load_tensors(tmp_path / "fp8")
    cases: list[tuple[Path, Any, str]] = [
        (folder, {UP: np.ones((3, 3), np.float32)}, "but the model needs"),
        (folder, {UP: np.ones((64, 32), np.int32)}, "does not convert"),
        (folder, {UP: narrow[UP]}, "has no"),
        (folder, {UP + "_scale": narrow[UP + "_scale"]}, "lies beside"),
        (tmp_path / "fp8", {UP: wide[UP]}, "compiled for a quantized checkpoint"),
        (tmp_path / "fp8", {UP + "_scale": -np.ones((64, 1), np.float32)}, "must be finite"),
    ]
    for model, update, words in cases:
        instance = fuse8.Instance(fuse8.compile(model, target="cpu"), fuse8.load_tensors(model))
        instance.forward({"input_ids": np.array([IDS], np.int32)})
        before = instance["logits"].copy()
        with pytest.raises(fuse8.TensorError, match=words):
            instance.weights.update(update)
        instance.forward()
        assert np.array_equal(instance["logits"], before)

    instance = fuse8.Instance(fuse8.compile(folder, target="cpu"), narrow)
    for name in (UP, UP.replace("up_proj", "gate_proj")):  # the scales of the codes that these replace stay behind
        instance.weights.update({name: wide[name]})
    instance.forward({"input_ids": np.array([IDS], np.int32)})


def test_codes_are_never_parted_from_their_scale(folder: Path, tmp_path: Path) -> None:
    fuse8.quantize(folder, tmp_path / "fp8")
    wide, narrow = fuse8.load_tensors(folder), fuse8.load_tensors(tmp_path / "fp8")
    plan = fuse8.compile(folder, mode="train", target="cpu", optimizer="adamw", freeze=UP)
    with pytest.raises(fuse8.TensorError, match="has no"):
        fuse8.Instance(plan, {name: narrow[name] for name in wide})
    gathered = {UP: fuse8.Instance(plan, narrow).gather(UP)}
    fuse8.save_tensors(gathered, tmp_path / "saved")
    for holder in (fuse8.load_tensors(tmp_path / "saved"), fuse8.Weights(gathered).tensors):
        assert np.array_equal(holder[UP + "_scale"], narrow[UP + "_scale"])


def test_an_update_that_no_instance_reads_is_named() -> None:
    plan = fuse8.compile_text("layer f(x: f32[2]) -> y {\n  param gain: f32[2]\n  y = x * gain\n}", target="cpu")
    instance = fuse8.Instance(plan, plan.initial_params())
    with pytest.warns(UserWarning, match="'gian'"):
        instance.weights.update({"gian": np.ones(2, np.float32)})
