"""Quantized folders as other tools and fuse8 write them, against transformers on the weights that they stand for."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import fuse8

Tensors = dict[str, torch.Tensor]
Stored = tuple[Tensors, torch.Tensor]  # by the endings of their names, and the values that they stand for

E4M3 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
IDS = torch.arange(3, 14, dtype=torch.int32)[None]
SIZES: dict[str, Any] = {"vocab_size": 37, "hidden_size": 128, "num_hidden_layers": 1, "num_attention_heads": 4}
SIZES |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
DECODER = SIZES | {"intermediate_size": 128, "num_key_value_heads": 2}
FAMILIES = {"llama": DECODER, "gpt2": SIZES, "mixtral": DECODER | {"num_local_experts": 3}}
FAMILIES["gpt_oss"] = DECODER | {
    "num_local_experts": 3,
    "num_experts_per_tok": 2,
    "head_dim": 32,
    "intermediate_size": 64,
}
FAMILIES["qwen3_moe"] = DECODER | {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 192}
FAMILIES["phi3"] = DECODER | {"original_max_position_embeddings": 4096}


def new_model(family: str) -> Any:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, initializer_range=0.1, **FAMILIES[family])
    return transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)  # type: ignore[no-untyped-call]


def run(folder: Path, **options: Any) -> tuple[torch.Tensor, str]:
    """The logits, and the line that says how they were computed."""
    plan = fuse8.compile(folder, target="cpu", **options)
    with fuse8.Instance(plan, fuse8.load_tensors(folder), cpu_kernels="portable") as instance:
        instance.forward({"input_ids": IDS})
        return instance["logits"].torch().clone(), instance.precision


def distance(got: torch.Tensor, want: torch.Tensor) -> float:
    return float((got - want).norm() / want.norm())


def write(folder: Path, model: Any, tensors: Tensors, quantization: dict[str, Any] | None) -> Path:
    folder.mkdir()
    save_file({name: each.clone().contiguous() for name, each in tensors.items()}, folder / "model.safetensors")
    config = model.config.to_dict() | {"dtype": "float32"}
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    return folder


def fp8(weight: torch.Tensor, scale: torch.Tensor, stored: torch.Tensor) -> Stored:
    codes = (weight / scale).clamp(-448, 448).to(E4M3)
    return {"": codes, "_scale": stored}, codes.float() * scale


def by_tensor(weight: torch.Tensor) -> Stored:
    return fp8(weight, weight.abs().max() / 448, weight.abs().max() / 448)


def by_row(weight: torch.Tensor) -> Stored:
    scale = weight.abs().amax(-1, keepdim=True) / 448
    return fp8(weight, scale, scale)


def by_block(weight: torch.Tensor) -> Stored:
    return fp8(weight, weight.abs().max() / 448, (weight.abs().max() / 448).reshape(1, 1, 1, 1))


def by_halves(weight: torch.Tensor) -> Stored:
    stored = (torch.rand(*weight.shape[:-2], 2) + 1) / 400
    return fp8(weight, stored.repeat_interleave(weight.shape[-2] // 2, -1)[..., None], stored)


def random_fp4(shape: torch.Size, scales: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    codes = torch.randint(16, shape)
    packed = (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8)
    return packed, E2M1[codes] * scales.repeat_interleave(shape[-1] // scales.shape[-1], -1)


def nvfp4(weight: torch.Tensor) -> Stored:
    scales, whole = (torch.rand(*weight.shape[:-1], weight.shape[-1] // 16) * 400).to(E4M3), (1 + torch.rand(())) * 1e-4
    packed, values = random_fp4(weight.shape, scales.float())
    return {"": packed, "_scale": scales, "_scale_2": whole}, values * whole


def nvfp4_packed(weight: torch.Tensor) -> Stored:
    stored, values = nvfp4(weight)
    return {"_packed": stored[""], "_scale": stored["_scale"], "_global_scale": 1 / stored["_scale_2"][None]}, values


def mxfp4_packed(weight: torch.Tensor) -> Stored:
    scales = torch.randint(120, 124, (*weight.shape[:-1], weight.shape[-1] // 32))
    packed, values = random_fp4(weight.shape, torch.exp2(scales - 127.0))
    return {"_packed": packed, "_scale": scales.to(torch.uint8)}, values


def quantized(model: Any, store: Callable[[torch.Tensor], Stored], *endings: str) -> Tensors:
    """Stores the weights with those endings so, and gives the model their values."""
    tensors = {}
    for name, weight in model.state_dict().items():
        stored, values = store(weight) if name.endswith(endings) else ({"": weight}, weight)
        tensors |= {name + ending: each for ending, each in stored.items()}
        weight.copy_(values)
    return tensors


def modelopt(algorithm: str, **more: Any) -> dict[str, Any]:
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"], **more}


def packed(form: str, strategy: str, size: int) -> dict[str, Any]:
    weights = {"num_bits": 4, "type": "float", "strategy": strategy, "group_size": size}
    groups = {"all": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": f"{form}-pack-quantized", "config_groups": groups}


MIXED = {"model.layers.0.mlp": {"quant_algo": "W4A16_NVFP4"}, "model.layers.0.self_attn": {"quant_algo": "NVFP4"}}
FORMS: dict[str, tuple[Callable[[torch.Tensor], Stored], dict[str, Any], str]] = {
    "modelopt-fp8": (by_tensor, modelopt("FP8"), "FP8 weights and inputs (tensorwise"),
    "modelopt-rows": (by_row, modelopt("FP8_PER_CHANNEL_PER_TOKEN"), "FP8 weights and inputs (rowwise"),
    "modelopt-blocks": (by_block, modelopt("FP8_PB_WO"), "FP8 weights only (blockwise"),
    "modelopt-nvfp4": (nvfp4, modelopt("NVFP4", group_size=16), "FP4 weights and inputs (nvfp4"),
    "modelopt-mixed": (
        nvfp4,
        modelopt("MIXED_PRECISION", quantized_layers=MIXED),
        "FP4 weights and some inputs (nvfp4",
    ),
    "fbgemm": (
        by_row,
        {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0},
        "FP8 weights and inputs (rowwise",
    ),
    "parts": (by_halves, {"quant_method": "fp8"}, "FP8 weights and inputs (rowwise"),
    "nvfp4": (nvfp4_packed, packed("nvfp4", "tensor_group", 16), "FP4 weights only (nvfp4"),
    "mxfp4": (mxfp4_packed, packed("mxfp4", "group", 32), "FP4 weights only (mxfp4"),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_folder_runs_as_stored_trains_and_is_exported(form: str, tmp_path: Path) -> None:
    model, (store, config, precision) = new_model("llama"), FORMS[form]
    tensors = quantized(model, store, "proj.weight")
    if form in ("modelopt-fp8", "modelopt-nvfp4", "modelopt-mixed"):
        scale = torch.tensor(30 / (448 if form == "modelopt-fp8" else 2688))
        tensors |= {name.replace("weight", "input_scale"): scale for name in tensors if name.endswith("proj.weight")}
    tensors |= {f"model.layers.0.self_attn.{name}": torch.ones(()) for name in ("k_scale", "v_proj.v_scale")}
    cache = {"kv_cache_scheme": {"type": "float", "num_bits": 8}} if form != "fbgemm" else {}
    folder, want = write(tmp_path / "in", model, tensors, config | cache), model(IDS).logits

    got, line = run(folder)
    assert line.startswith(f"{precision}, as stored) in 7 of 8")
    assert distance(got, want) < (1e-5 if "only" in line else 0.4 if "FP4" in line else 0.12)
    assert distance(run(folder, weights_only=True)[0], want) < 1e-5
    assert distance(run(folder, mode="train", recipe="none")[0], want) < 1e-5
    fuse8.export(folder, {}, tmp_path / "out")
    exported = load_file(tmp_path / "out/model.safetensors")
    assert exported.keys() == model.state_dict().keys()
    assert all(distance(exported[name].float(), each) < 2**-8 for name, each in model.state_dict().items())


def test_modelopts_own_file_stands_for_the_config(tmp_path: Path) -> None:
    model = new_model("llama")
    folder = write(tmp_path / "in", model, quantized(model, nvfp4, "proj.weight"), None)

    def configure(**settings: Any) -> None:
        (folder / "hf_quant_config.json").write_text(json.dumps({"producer": {}, "quantization": settings}))

    configure(quant_algo="W4A16_NVFP4", kv_cache_quant_algo="FP8", exclude_modules=["lm_head"])
    assert distance(run(folder)[0], model(IDS).logits) < 1e-5
    fuse8.export(folder, {}, tmp_path / "out")
    assert not (tmp_path / "out/hf_quant_config.json").exists()
    refused: dict[str, dict[str, Any]] = {
        "quant_algo is NVFP4_AWQ": {"quant_algo": "NVFP4_AWQ"},
        "kv_cache_quant_algo": {"quant_algo": "NVFP4", "kv_cache_quant_algo": "INT8"},
        "has no '.*input_scale'": {"quant_algo": "NVFP4"},
        "stored in NVFP4, but .* says FP8": {"quant_algo": "FP8_PB_WO"},
        "exclude_modules says that it is not": {"quant_algo": "W4A16_NVFP4", "exclude_modules": ["*.mlp*"]},
    }
    for words, settings in refused.items():
        configure(**settings)
        with pytest.raises(fuse8.Error, match=words):
            run(folder)


@pytest.mark.parametrize("store", [None, by_row, by_halves, nvfp4])
def test_fused_experts_are_read_as_transformers_holds_them(
    store: Callable[[torch.Tensor], Stored] | None, tmp_path: Path
) -> None:
    model = new_model("mixtral")
    tensors = quantized(model, store, "gate_up_proj") if store else model.state_dict()
    got, line = run(write(tmp_path / "in", model, tensors, None), weights_only=bool(store))
    assert distance(got, model(IDS).logits) < 1e-5
    assert not store or "as stored) in 2 of" in line


def test_a_fused_qkv_has_a_scale_for_each_part(tmp_path: Path) -> None:
    model, stored = new_model("phi3"), torch.tensor([1e-3, 2e-3, 5e-3])
    rows = stored.repeat_interleave(torch.tensor([128, 64, 64]))[:, None]
    tensors = quantized(model, lambda weight: fp8(weight, rows, stored), "qkv_proj.weight")
    got, line = run(write(tmp_path / "in", model, tensors, {"quant_method": "fp8"}), weights_only=True)
    assert "as stored) in 1 of" in line
    assert distance(got, model(IDS).logits) < 1e-5


def test_gpt_oss_is_read_as_it_is_published(tmp_path: Path) -> None:
    def as_blocks(weight: torch.Tensor) -> Stored:
        stored, values = mxfp4_packed(weight.mT)
        return {"_blocks": stored["_packed"].unflatten(-1, (-1, 16)), "_scales": stored["_scale"]}, values.mT

    model, kept = new_model("gpt_oss"), ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    tensors = quantized(model, as_blocks, "gate_up_proj", "down_proj")
    folder = write(tmp_path / "in", model, tensors, {"quant_method": "mxfp4", "modules_to_not_convert": kept})
    got, line = run(folder)
    assert line.startswith("FP4 weights only (mxfp4, as stored) in 2 of")
    assert distance(got, model(IDS).logits) < 1e-5
    assert distance(run(folder, mode="train", recipe="none")[0], model(IDS).logits) < 1e-5
    fuse8.export(folder, {}, tmp_path / "out")
    name = "model.layers.0.mlp.experts.down_proj"
    assert torch.equal(load_file(tmp_path / "out/model.safetensors")[name].float(), model.state_dict()[name])


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "blockwise", "mxfp8", "mxfp8-32x32", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("family", ["gpt2", "mixtral", "gpt_oss"])
def test_quantize_stores_the_codes_that_a_plan_would_cast(family: str, recipe: str, tmp_path: Path) -> None:
    wide, narrow = tmp_path / "wide", tmp_path / "narrow"
    new_model(family).save_pretrained(wide)
    if (family, recipe) in (("gpt2", "mxfp4"), ("gpt2", "nvfp4"), ("gpt_oss", "nvfp4")):
        with pytest.raises(fuse8.Error, match="transposed"):
            fuse8.quantize(wide, narrow, recipe=recipe)
        return
    precision = None
    if (family, recipe) == ("mixtral", "nvfp4") or family == "gpt_oss":
        precision = tmp_path / "precision"
        precision.write_text("*.self_attn.* none" if recipe == "mxfp4" else "*.experts.* none")
    fuse8.quantize(wide, narrow, recipe=recipe, weights_only=True, precision=precision)
    got, line = run(narrow)
    assert ", as stored" in line
    assert distance(got, run(wide, recipe=recipe, weights_only=True, precision=precision)[0]) < 1e-6
    if json.loads((narrow / "config.json").read_text())["quantization_config"]["quant_method"] != "compressed-tensors":
        theirs = transformers.AutoModelForCausalLM.from_pretrained(narrow, dtype=torch.float32).float()
        assert distance(got, theirs(IDS).logits.detach()) < 1e-5


@pytest.mark.parametrize(
    ("family", "rules", "words"),
    [
        ("mixtral", "*.experts.* nvfp4 input_amax=4", "global scale"),
        ("mixtral", "*.w1.* mxfp4", "all experts to be FP4"),
        ("mixtral", "*.w1.* rowwise\n*.w2.* mxfp4", "all experts to be FP4"),
        ("mixtral", "*.experts.* mxfp8\n*.self_attn.* rowwise", "to have no blocks"),
        ("gpt_oss", "*.experts.* rowwise", "transposed experts in FP8"),
        ("qwen3_moe", "*_proj* blockwise", "as large as the others"),
    ],
)
def test_quantize_refuses_what_transformers_would_misread(family: str, rules: str, words: str, tmp_path: Path) -> None:
    new_model(family).save_pretrained(tmp_path / "wide")
    (precision := tmp_path / "precision").write_text(rules)
    with pytest.raises(fuse8.UnsupportedError, match=f"would misread '.*experts.*{words}"):
        fuse8.quantize(tmp_path / "wide", tmp_path / "narrow", weights_only=family == "qwen3_moe", precision=precision)
    assert not (tmp_path / "narrow").exists()


def test_quantize_refuses_to_drop_the_cast_inputs_of_transposed_experts(tmp_path: Path) -> None:
    new_model("gpt_oss").save_pretrained(tmp_path / "wide")
    (precision := tmp_path / "precision").write_text("*.experts.* mxfp4")
    with pytest.raises(fuse8.UnsupportedError, match=r"experts.*a cast input .* without --weights-only"):
        fuse8.quantize(tmp_path / "wide", tmp_path / "narrow", precision=precision)


def test_a_storable_budget_casts_no_input_of_a_transposed_weight(tmp_path: Path) -> None:
    new_model("gpt2").save_pretrained(folder := tmp_path / "model")
    plan = fuse8.compile(folder, target="cpu", recipe="rowwise", defines={"batch": 1, "seq": 16})
    weights, inputs, file = fuse8.load_tensors(folder), plan.random_inputs(0), tmp_path / "chosen.precision"
    for storable in (False, True):
        fuse8.Audit(plan, weights, inputs, budget=10, storable=storable, no_comparison=True).save_precision(file)
        rules = [line for line in file.read_text().splitlines() if "c_attn" in line]
        assert rules and all("none" in line.split() for line in rules) == storable


def test_a_storable_budget_gives_experts_what_quantize_can_write(tmp_path: Path) -> None:
    new_model("mixtral").save_pretrained(folder := tmp_path / "model")
    plan = fuse8.compile(folder, target="cpu", weights_only=True, defines={"batch": 1, "seq": 16})
    weights, inputs, file = fuse8.load_tensors(folder), plan.random_inputs(0), tmp_path / "chosen.precision"
    for storable, tenths in ((False, 8), (True, 9)):
        budget = plan.info.weight_bytes * tenths // 10
        fuse8.Audit(plan, weights, inputs, budget_bytes=budget, storable=storable).save_precision(file)
        assert any("moe" in line and "fp4" in line for line in file.read_text().splitlines()) != storable
    fuse8.quantize(folder, tmp_path / "narrow", weights_only=True, precision=file)
