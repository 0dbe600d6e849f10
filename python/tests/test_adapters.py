"""LoRA against peft, on the small random models of test_families and with its tolerance."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from test_families import CASES, IDS, LENGTH, TOLERANCE, VOCAB, random_model

import fuse8

Settings = dict[str, Any]

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore::RuntimeWarning:peft")

ALL: Settings = {"target_modules": "all-linear"}
FUSED: Settings = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
PATTERNS: Settings = {
    "target_modules": r".*\.(q_proj|v_proj|down_proj)",
    "exclude_modules": ["layers.0.self_attn.v_proj"],
    "use_rslora": True,
    "rank_pattern": {"v_proj": 5, r"^model\.layers\.1\..*down_proj": 2},
    "alpha_pattern": {"layers.1.self_attn.q_proj": 0.5},
}
TRAINED = {
    "llama": ("llama-biases", ALL),
    "patterns": ("qwen3", PATTERNS),
    "layers": ("llama3", {"target_modules": ["k_proj", "up_proj"], "layers_to_transform": [1], "lora_dropout": 0.1}),
    "tables": ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
    "gpt2": ("gpt2", ALL | {"fan_in_fan_out": True}),
    "phi3": ("phi3", ALL),
    "gemma3": ("gemma3", {"target_modules": ["q_proj", "down_proj"]}),
    "mixtral": ("mixtral", ALL),
    "qwen3_moe": ("qwen3_moe", FUSED | {"target_parameters": ["experts.gate_up_proj"]}),
    "gpt_oss": ("gpt_oss", FUSED),
    "deepseek_v3": ("deepseek_v3", ALL),
}
ONLY_APPLIED = {
    "biases": ("llama-biases", {"target_modules": ["q_proj"], "bias": "all"}),
    "saved": ("llama", {"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "input_layernorm"]}),
    "saved-table": ("llama3", {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]}),
    "tied-head": ("llama3", {"target_modules": ["lm_head"]}),
    "tied-table": ("llama3", {"target_modules": ["embed_tokens"]}),
}


def adapt(folder: Path, case: str, settings: Settings) -> Any:
    """Writes base/ and adapter/, in which nothing has its first value."""
    random_model(CASES[case]).save_pretrained(folder / "base")
    model = peft.get_peft_model(load_model(folder / "base"), peft.LoraConfig(r=3, lora_alpha=5, **settings)).eval()
    generator = torch.Generator().manual_seed(2)
    for param in model.parameters():
        if param.requires_grad:
            param.data.add_(torch.randn(param.shape, generator=generator), alpha=0.1)
    model.save_pretrained(folder / "adapter")
    return model


def load_model(folder: Path) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


def load_weights(folder: Path, adapter: str = "adapter") -> dict[str, fuse8.Tensor]:
    return fuse8.load_adapter(folder / adapter, folder / "base")


def distance(got: torch.Tensor, want: torch.Tensor) -> float:
    return float((got - want).detach().norm() / want.detach().norm())


def our_logits(folder: Path, weights: dict[str, fuse8.Tensor]) -> torch.Tensor:
    instance = fuse8.Instance(fuse8.compile(folder / "base", target="cpu", weights=weights), weights)
    instance.forward({"input_ids": IDS.int()})
    return instance["logits"].torch()


def served_logits(folder: Path, weights: dict[str, fuse8.Tensor]) -> torch.Tensor:
    sizes = {"page_size": 4, "max_length": 16}
    plan = fuse8.compile(folder / "base", mode="serve", target="cpu", defines=sizes, weights=weights)
    instance = fuse8.Instance(plan, weights)
    inputs = {"input_ids": IDS[0].tolist(), "positions": range(LENGTH), "offsets": [0, LENGTH]}
    inputs |= {"pages": [[2, 0, 3, 1]], "logit_rows": [LENGTH - 1]}
    instance.forward({name: np.array(values, np.int32) for name, values in inputs.items()})
    return instance["logits"].torch()[0]


def our_gradients(folder: Path, weights: dict[str, fuse8.Tensor], seed: torch.Tensor) -> dict[str, torch.Tensor]:
    """Where peft has one A for the gates and the ups of experts, its gradient is the sum of theirs."""
    plan = fuse8.compile(folder / "base", mode="train", target="cpu", recipe="none", weights=weights)
    instance = fuse8.Instance(plan, weights)
    instance.step({"input_ids": IDS.int(), "logits.grad": seed})
    found = {each.name[:-5]: instance[each.name].torch() for each in plan.with_role(fuse8.Role.PARAM_GRAD)}
    for gate in [name for name in found if re.search(r"experts\.(w1|gate_proj)\.lora_A", name)]:
        up = gate.replace("w1", "w3").replace("gate_proj", "up_proj")
        if "shared_experts" not in gate:
            found[gate] = found[up] = found[gate] + found[up]
    return found


@pytest.mark.parametrize("name", TRAINED)
def test_an_adapter_is_applied_trained_written_and_merged_as_by_peft(name: str, tmp_path: Path) -> None:
    model = adapt(tmp_path, *TRAINED[name])
    weights, logits = load_weights(tmp_path), model(IDS).logits
    assert distance(load_model(tmp_path / "base")(IDS).logits, logits) > 0.01
    assert distance(our_logits(tmp_path, weights), logits) < TOLERANCE
    assert distance(served_logits(tmp_path, weights), logits[0, -1]) < TOLERANCE

    fuse8.export(tmp_path / "base", weights, tmp_path / "merged")
    assert distance(load_model(tmp_path / "merged")(IDS).logits, logits) < TOLERANCE
    fuse8.export_adapter(tmp_path / "base", weights, tmp_path / "ours")
    reloaded = peft.PeftModel.from_pretrained(load_model(tmp_path / "base"), tmp_path / "ours")
    assert distance(reloaded(IDS).logits, logits) < TOLERANCE
    again = load_weights(tmp_path, "ours")
    assert again.keys() == weights.keys()
    assert all(torch.equal(again[each].torch(), weights[each].torch()) for each in weights if "lora_" in each)

    seed = torch.randn(logits.shape, generator=torch.Generator().manual_seed(3))
    logits.backward(seed)
    for param in model.parameters():  # saved as an adapter, the gradients get our names and layouts
        param.data = param.data if param.grad is None else param.grad
    model.save_pretrained(tmp_path / "gradients")
    want = fuse8.load_adapter(tmp_path / "gradients", tmp_path / "base")
    got = our_gradients(tmp_path, weights, seed)
    assert got.keys() == {each for each in want if "lora_" in each and not each.endswith("scale")}
    assert max(distance(got[each], want[each].torch()) for each in got) < TOLERANCE


@pytest.mark.parametrize("name", ONLY_APPLIED)
def test_what_no_new_adapter_could_hold_is_applied_and_not_trained(name: str, tmp_path: Path) -> None:
    model = adapt(tmp_path, *ONLY_APPLIED[name])
    assert distance(our_logits(tmp_path, load_weights(tmp_path)), model(IDS).logits) < TOLERANCE
    if name.startswith("tied"):
        with pytest.raises(fuse8.UnsupportedError, match="other ops read that weight too"):
            fuse8.compile(tmp_path / "base", mode="train", target="cpu", weights=load_weights(tmp_path))
        with pytest.raises(fuse8.UnsupportedError, match="cannot be merged"):
            fuse8.export(tmp_path / "base", load_weights(tmp_path), tmp_path / "merged")


def test_experts_that_were_saved_apart_are_stacked(tmp_path: Path) -> None:
    """As peft did under transformers 4. Only one expert has an adapter here, which is then a change of its weight."""
    random_model(CASES["mixtral"]).save_pretrained(tmp_path / "base")
    (tmp_path / "adapter").mkdir()
    module, a, b = "model.layers.1.block_sparse_moe.experts.3.w2", torch.randn(2, 48), torch.randn(32, 2)
    factors = {f"base_model.model.{module}.lora_A.weight": a, f"base_model.model.{module}.lora_B.weight": b}
    save_file(factors, tmp_path / "adapter/adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 1, "target_modules": ["w2"]}
    (tmp_path / "adapter/adapter_config.json").write_text(json.dumps(config))
    changed = fuse8.load_tensors(tmp_path / "base")
    changed[f"{module}.weight"].torch().add_(b @ a / 2)
    assert distance(our_logits(tmp_path, load_weights(tmp_path)), our_logits(tmp_path, changed)) < TOLERANCE


def test_every_key_and_tensor_is_followed_or_refused(tmp_path: Path) -> None:
    adapt(tmp_path, "llama", {"target_modules": ["q_proj", "v_proj"]})
    config, tensors = tmp_path / "adapter/adapter_config.json", tmp_path / "adapter/adapter_model.safetensors"
    settings, saved = json.loads(config.read_text()), {name: each.clone() for name, each in load_file(tensors).items()}
    for change, words in (
        ({"use_dora": True}, '"use_dora" is true'),
        ({"init_lora_weights": "pissa"}, '"init_lora_weights" is "pissa"'),
        ({"peft_type": "IA3"}, "peft_type"),
        ({"task_type": "SEQ_CLS"}, "task_type"),
        ({"of_a_later_peft": 1}, "of_a_later_peft"),
        ({"r": 4}, "its rank is 4"),
        ({"target_modules": ["q_proj"]}, "v_proj', which adapter_config.json does not target"),
        ({"target_modules": "q_proj|v_proj"}, "does not target"),
        ({"layers_to_transform": 1}, "layers.0.* does not target"),
        ({"rank_pattern": {"(?!k)_proj": 3}}, "cannot be read"),
    ):
        config.write_text(json.dumps(settings | change))
        with pytest.raises(fuse8.Error, match=words):
            load_weights(tmp_path)
    config.write_text(json.dumps(settings))
    first = next(iter(saved))
    for changed, words in (
        (saved | {"base_model.model.score.weight": torch.ones(2, 32)}, "no weight"),
        (saved | {first: saved[first] / 0}, "NaN or an infinity"),
        ({name: each for name, each in saved.items() if name != first}, "not one of a pair"),
        ({name.replace("layers.1", "layers.7"): each for name, each in saved.items()}, "the model does not have"),
    ):
        save_file(changed, tensors)
        with pytest.raises(fuse8.TensorError, match=words):
            load_weights(tmp_path)


def test_a_language_model_takes_an_adapter_on_a_quantized_base(tmp_path: Path) -> None:
    model = adapt(tmp_path, "llama", ALL)
    fuse8.quantize(tmp_path / "base", tmp_path / "fp8", weights_only=True)
    fuse8.export(tmp_path / "fp8", {}, tmp_path / "wide")
    model = peft.PeftModel.from_pretrained(load_model(tmp_path / "wide").float(), tmp_path / "adapter")
    prompt = IDS[0, :5].tolist()
    ours = fuse8.LanguageModel(tmp_path / "fp8", adapter=tmp_path / "adapter", target="cpu")
    assert "FP8" in ours.instance.plan.info.precision
    new = list(ours.generate_ids(prompt, max_new_tokens=6, end_tokens=[]))
    logits = model(torch.tensor([prompt + new])).logits[0, len(prompt) - 1 : -1]
    assert logits.shape == (6, VOCAB)
    assert logits.argmax(-1).tolist() == new
