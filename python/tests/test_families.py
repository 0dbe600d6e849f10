"""Each model family against transformers, on small random models: logits, cached decoding, and gradients, also packed.

Both sides compute in FP32, and differ only in how they round. A sum of n terms is off by about sqrt(n) roundings, and
independent errors add as squares. Here a sum has at most 64 terms, and a value passes at most 64 ops on its way forward
and 128 on its way back. So two results differ by about sqrt(2 * 64 * 192) * 2^-24, or 1e-5, of their norm. The
tolerance is three times that, since softmax and the norms amplify an error somewhat.
"""

import copy
import dataclasses
import functools
import json
import math
import re
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import fuse8

TOLERANCE = 3 * math.sqrt(2 * 64 * 192) * 2**-24
VOCAB, BATCH, LENGTH = 37, 2, 14
STEPS = [(0, 6), (6, 9), *((at, at + 1) for at in range(9, LENGTH))]  # a prompt in two parts, then token by token
SELECTION_BIAS = "e_score_correction_bias"

Settings = dict[str, Any]
Results = dict[str, torch.Tensor]

DECODER: Settings = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "pad_token_id": None,
}
GPT2: Settings = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 16}
GPT2 |= dict.fromkeys(("embd_pdrop", "attn_pdrop", "resid_pdrop"), 0.0)
LINEAR: Settings = {"rope_type": "linear", "factor": 3.0, "rope_theta": 500.0}
LLAMA3: Settings = {"rope_type": "llama3", "factor": 8.0, "rope_theta": 100.0, "original_max_position_embeddings": 32}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN: Settings = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 100.0, "original_max_position_embeddings": 16}
LONGROPE: Settings = {"rope_type": "longrope", "rope_theta": 100.0}
LONGROPE |= {"short_factor": [1.0, 1.2, 1.5, 2.0], "long_factor": [1.1, 2.0, 5.0, 9.0]}
FULL, SLIDING = "full_attention", "sliding_attention"
EXPERTS: Settings = DECODER | {"num_local_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
BALANCED: Settings = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
GEMMA: Settings = DECODER | {"head_dim": 12, "query_pre_attn_scalar": 20, "sliding_window": 4, "num_hidden_layers": 3}
VISION: Settings = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
VISION |= {"image_size": 8, "patch_size": 4}
LATENT: Settings = EXPERTS | {"num_key_value_heads": 4, "q_lora_rank": 24, "kv_lora_rank": 16, "v_head_dim": 6}
LATENT |= {"qk_nope_head_dim": 10, "qk_rope_head_dim": 8, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}


@dataclasses.dataclass(frozen=True)
class Case:
    model_type: str
    settings: Settings
    planted: Settings  # a small change of the config, which the comparisons must notice
    only_trains: bool = False  # that change shows in the gradients alone
    serves: bool = True


CASES = {
    "llama": Case("llama", DECODER, {"rms_norm_eps": 1e-3}),
    "llama3": Case(
        "llama",
        DECODER | {"rope_parameters": LLAMA3, "head_dim": 16, "tie_word_embeddings": True, "rms_norm_eps": 1e-2},
        {"rope_parameters": LLAMA3 | {"high_freq_factor": 4.1}},
    ),
    "llama3-step": Case(
        "llama",
        DECODER | {"rope_parameters": LLAMA3 | {"high_freq_factor": 1.0}, "head_dim": 16},
        {"rope_parameters": LLAMA3},
    ),
    "llama-biases": Case(
        "llama",
        DECODER | {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4, "pad_token_id": 3},
        {"pad_token_id": 4},
        only_trains=True,
    ),
    "llama-yarn": Case(
        "llama", DECODER | {"rope_parameters": YARN, "head_dim": 16}, {"rope_parameters": YARN | {"truncate": False}}
    ),
    "llama-longrope": Case(
        "llama",
        DECODER | {"rope_parameters": LONGROPE | {"original_max_position_embeddings": 16, "attention_factor": 1.3}},
        {"rope_parameters": LONGROPE | {"original_max_position_embeddings": 16}},
    ),
    "mistral": Case("mistral", DECODER | {"sliding_window": 5, "num_key_value_heads": 1}, {"sliding_window": 6}),
    "mistral-linear": Case(
        "mistral",
        DECODER | {"sliding_window": None, "rope_parameters": LINEAR, "head_dim": 12},
        {"rope_parameters": LINEAR | {"factor": 3.01}},
    ),
    "mixtral": Case(
        "mixtral",
        DECODER | {"num_local_experts": 5, "num_experts_per_tok": 3, "sliding_window": 7},
        {"num_experts_per_tok": 4},
    ),
    "mixtral-balanced": Case(
        "mixtral",
        DECODER | {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.5},
        {"router_aux_loss_coef": 0.51},
        only_trains=True,
    ),
    "qwen2": Case(
        "qwen2",
        DECODER | {"tie_word_embeddings": True, "rope_parameters": LINEAR},
        {"rope_parameters": LINEAR | {"rope_theta": 505.0}},
    ),
    "qwen2-windows": Case(
        "qwen2",
        DECODER | {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
        {"layer_types": [SLIDING, SLIDING]},
    ),
    "qwen3": Case("qwen3", DECODER | {"head_dim": 16, "pad_token_id": 0}, {"rms_norm_eps": 1e-3}),
    "qwen3-windows": Case(
        "qwen3",
        DECODER
        | {"head_dim": 8, "attention_bias": True, "use_sliding_window": True, "sliding_window": 3}
        | {"num_hidden_layers": 3, "layer_types": [FULL, SLIDING, FULL]},
        {"layer_types": [FULL, SLIDING, SLIDING]},
    ),
    "qwen3_moe": Case(
        "qwen3_moe",
        EXPERTS | {"norm_topk_prob": True, "head_dim": 16, "use_sliding_window": True, "sliding_window": 5},
        {"norm_topk_prob": False},
    ),
    "qwen3_moe-mixed": Case(
        "qwen3_moe",
        EXPERTS
        | BALANCED
        | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [1], "attention_bias": True}
        | {"rope_parameters": YARN | {"beta_fast": 2.0, "beta_slow": 0.25, "mscale": 0.7, "mscale_all_dim": 1.5}},
        {"router_aux_loss_coef": 0.51},
        only_trains=True,
    ),
    "gemma2": Case(
        "gemma2",
        GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0, "pad_token_id": 0},
        {"attn_logit_softcapping": 2.1},
    ),
    "gemma2-plain": Case(
        "gemma2",
        GEMMA
        | {"attn_logit_softcapping": None, "final_logit_softcapping": None, "hidden_activation": "gelu"}
        | {"tie_word_embeddings": False, "attention_bias": True, "layer_types": [FULL, SLIDING, FULL]},
        {"query_pre_attn_scalar": 21},
    ),
    "gemma3_text": Case(
        "gemma3_text",
        GEMMA | {"sliding_window_pattern": 2, "rope_scaling": LINEAR, "rope_local_base_freq": 50.0},
        {"rope_parameters": {FULL: LINEAR, SLIDING: {"rope_theta": 51.0}}},
    ),
    "gemma3": Case(
        "gemma3",
        {"vision_config": VISION, "mm_tokens_per_image": 4}
        | {"text_config": GEMMA | {"vocab_size": VOCAB, "layer_types": [SLIDING, FULL, SLIDING]}},
        {"text_config": GEMMA | {"vocab_size": VOCAB}},
    ),
    "phi3": Case("phi3", DECODER | {"sliding_window": 5, "partial_rotary_factor": 0.5}, {"sliding_window": 6}),
    "phi3-short": Case(
        "phi3",
        DECODER
        | {"hidden_size": 48, "partial_rotary_factor": 0.7, "rope_parameters": LONGROPE}
        | {"original_max_position_embeddings": 16},
        {"max_position_embeddings": 60},
    ),
    "phi3-long": Case(
        "phi3",
        DECODER | {"rope_parameters": LONGROPE, "original_max_position_embeddings": LENGTH - 1},
        {"original_max_position_embeddings": LENGTH},
        serves=False,
    ),
    "gpt_oss": Case("gpt_oss", EXPERTS | {"head_dim": 16, "sliding_window": 4}, {"layer_types": [FULL, SLIDING]}),
    "gpt_oss-balanced": Case(
        "gpt_oss",
        EXPERTS | BALANCED | {"head_dim": 8, "rope_parameters": LINEAR, "attention_bias": False},
        {"router_aux_loss_coef": 0.51},
        only_trains=True,
    ),
    "deepseek_v3": Case(
        "deepseek_v3",
        LATENT
        | {"num_local_experts": 12, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3, "rms_norm_eps": 1e-2}
        | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
        {"topk_group": 3},
    ),
    "deepseek_v3-plain": Case(
        "deepseek_v3",
        LATENT
        | {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False, "n_shared_experts": 2}
        | {"first_k_dense_replace": 0, "attention_bias": True, "routed_scaling_factor": 1.5},
        {"rope_interleave": True},
    ),
    "gpt2": Case("gpt2", GPT2, {"activation_function": "gelu"}),
    "gpt2-untied": Case(
        "gpt2",
        GPT2
        | {"activation_function": "gelu", "n_inner": 40, "tie_word_embeddings": False, "layer_norm_epsilon": 1e-2}
        | {"scale_attn_by_inverse_layer_idx": True},
        {"scale_attn_by_inverse_layer_idx": False},
    ),
    "gpt2-relu": Case(
        "gpt2", GPT2 | {"activation_function": "relu", "scale_attn_weights": False}, {"layer_norm_epsilon": 1e-3}
    ),
}

# Every token that a case pads with is among them.
IDS = torch.randperm(BATCH * LENGTH, generator=torch.Generator().manual_seed(0)).reshape(BATCH, LENGTH)
EXAMPLES, PROMPT_LENGTH = [IDS[0], IDS[1, :5], IDS[1, 5:]], 3  # the same rows, as packed examples


def random_model(case: Case) -> Any:
    """No weight keeps its first value, since a gain of 1 or a bias of 0 would hide a mistake."""
    settings = copy.deepcopy(case.settings) | {"vocab_size": VOCAB, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(case.model_type, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    generator = torch.Generator().manual_seed(1)
    for name, param in model.named_parameters():
        is_gain = param.ndim == 1 and name.endswith("weight")
        is_clamped = name.endswith("gate_up_proj_bias")
        param.data.normal_(1.0 if is_gain else 0.0, 5.0 if is_clamped else 0.2, generator=generator)
    for name, buffer in model.named_buffers():
        if name.endswith(SELECTION_BIAS):
            buffer.normal_(-1.0, 0.2, generator=generator)  # so that what is ranked can be negative
    return model


# ---- What each side computes


def is_trained(name: str) -> bool:
    return not name.endswith(SELECTION_BIAS) and not name.startswith(("vision_tower.", "multi_modal_projector."))


def answer_of(example: torch.Tensor) -> torch.Tensor:
    return example.masked_fill(torch.arange(len(example)) < PROMPT_LENGTH, -100)


def their_gradients(original: Any, scratch: Path, **inputs: torch.Tensor) -> Results:
    model = copy.deepcopy(original).train()
    loss = model(**inputs).loss
    loss.backward()
    # Saved as weights, the gradients get the names and layouts of a checkpoint, which for experts are not the model's.
    for param in model.parameters():
        param.data = torch.zeros_like(param) if param.grad is None else param.grad
    model.save_pretrained(scratch)
    saved = fuse8.load_tensors(scratch).items()
    return {name: tensor.torch().clone() for name, tensor in saved if is_trained(name)} | {"loss": loss.detach()}


def their_results(model: Any, scratch: Path) -> dict[str, Results]:
    model.eval()
    with torch.no_grad():
        logits = model(IDS).logits
        steps, cache = {}, None
        for start, end in STEPS:
            step = model(IDS[:1, start:end], past_key_values=cache, use_cache=True, output_router_logits=False)
            steps[f"after {end} tokens"], cache = step.logits[0, -1], step.past_key_values

    padded = functools.partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
    examples = {
        "input_ids": padded(EXAMPLES),
        "attention_mask": padded([torch.ones_like(each) for each in EXAMPLES]),
        "labels": padded([answer_of(each) for each in EXAMPLES], padding_value=-100),
    }
    return {
        "logits": {"logits": logits},
        "decoding": steps,
        "serving": steps,
        "gradients": their_gradients(model, scratch / "whole", input_ids=IDS, labels=IDS),
        "packed": their_gradients(model, scratch / "examples", **examples),
    }


def our_logits(folder: Path) -> Results:
    instance = fuse8.Instance(fuse8.compile(folder, target="cpu"), fuse8.load_tensors(folder))
    instance.forward({"input_ids": IDS.int()})
    return {"logits": instance["logits"].torch()}


def our_decoding(folder: Path) -> Results:
    plan = fuse8.compile(folder, mode="serve", target="cpu", defines={"page_size": 4, "max_length": 16})
    instance = fuse8.Instance(plan, fuse8.load_tensors(folder))
    steps = {}
    for start, end in STEPS:
        inputs = {
            "input_ids": IDS[0, start:end].tolist(),
            "positions": range(start, end),
            "offsets": [0, end - start],
            "pages": [[2, 0, 3, 1]],
            "logit_rows": [end - start - 1],
        }
        instance.forward({name: np.array(values, np.int32) for name, values in inputs.items()})
        steps[f"after {end} tokens"] = instance["logits"].torch()[0].clone()
    return steps


def our_serving(folder: Path) -> Results:
    """Each call finds most of its tokens in the engine's cache."""
    model = fuse8.LanguageModel(folder, target="cpu", defines={"page_size": 2, "max_length": 16})
    return {f"after {end} tokens": torch.tensor(model.logits(IDS[0, :end].tolist())) for _, end in STEPS}


def our_step(folder: Path, entry: str, inputs: Results) -> Results:
    spec = fuse8.import_spec(folder) + f'\nimport "fuse8:{entry}"'
    params = fuse8.load_tensors(folder)
    instance = fuse8.Instance(fuse8.compile_text(spec, mode="train", recipe="none", target="cpu"), params)
    instance.step({name: each.int() for name, each in inputs.items()})
    return {name: instance[f"{name}.grad"].torch() for name in params if is_trained(name)} | {
        "loss": instance["loss"].torch()
    }


def shifted(labels: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(labels[..., 1:], (0, 1), value=-100)


def our_gradients(folder: Path) -> Results:
    return our_step(folder, "training.f8", {"input_ids": IDS, "labels": shifted(IDS)})


def our_packed_gradients(folder: Path) -> Results:
    inputs = {
        "input_ids": IDS,
        "labels": torch.cat([shifted(answer_of(each)) for each in EXAMPLES]).reshape(IDS.shape),
        "positions": torch.cat([torch.arange(len(each)) for each in EXAMPLES]).reshape(IDS.shape),
        "token_mask": torch.ones_like(IDS),
        "offsets": torch.tensor([0, *map(len, EXAMPLES)]).cumsum(0),
    }
    return our_step(folder, "packed_training.f8", inputs)


OUR_RESULTS = {"logits": our_logits, "decoding": our_decoding, "serving": our_serving}
OUR_RESULTS |= {"gradients": our_gradients, "packed": our_packed_gradients}


def worst_distance(ours: Results, theirs: Results) -> tuple[float, str]:
    """Of any tensor, as a share of its own norm, and the name of that tensor."""
    assert {name: each.shape for name, each in ours.items()} == {name: each.shape for name, each in theirs.items()}
    assert all(each.isfinite().all() for each in (*ours.values(), *theirs.values()))
    return max(
        (float((ours[name] - each).norm() / each.norm().clamp(min=1e-30)), name) for name, each in theirs.items()
    )


# ---- The tests


@dataclasses.dataclass(frozen=True)
class Saved:
    case: Case
    folder: Path
    results: dict[str, Results]


@pytest.fixture(scope="module", params=CASES)
def saved(request: Any, tmp_path_factory: pytest.TempPathFactory) -> Saved:
    case, folder = CASES[request.param], tmp_path_factory.mktemp("model")
    model = random_model(case)
    model.save_pretrained(folder)
    return Saved(case, folder, their_results(model, tmp_path_factory.mktemp("gradients")))


@pytest.mark.parametrize("what", OUR_RESULTS)
def test_a_family_agrees_with_transformers(saved: Saved, what: str) -> None:
    if what in ("decoding", "serving") and not saved.case.serves:
        with pytest.raises(fuse8.SpecError, match="LongRoPE changes its factors after 13 tokens"):
            OUR_RESULTS[what](saved.folder)
        return
    distance, name = worst_distance(OUR_RESULTS[what](saved.folder), saved.results[what])
    assert distance < TOLERANCE, name


def test_a_planted_change_is_noticed(saved: Saved, tmp_path: Path) -> None:
    folder = shutil.copytree(saved.folder, tmp_path / "planted")
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | saved.case.planted))
    for what in ["gradients"] if saved.case.only_trains else ["logits", "gradients"] + ["decoding"] * saved.case.serves:
        distance, _ = worst_distance(OUR_RESULTS[what](folder), saved.results[what])
        assert distance > 2 * TOLERANCE, what


def test_longrope_serves_short_and_long_sequences_together(tmp_path: Path) -> None:
    """One grows past the original length, and all have the same start, whose keys differ with the length."""
    settings = DECODER | {"rope_parameters": LONGROPE, "original_max_position_embeddings": 8}
    model = random_model(Case("phi3", settings, {})).eval()
    model.save_pretrained(tmp_path)
    served = fuse8.LanguageModel(tmp_path, target="cpu", defines={"page_size": 2, "max_length": 16, "tokens": 5})
    assert served.context_limit == DECODER["max_position_embeddings"]
    prompts = [IDS[0, :length].tolist() for length in (6, 12, 3)]
    texts = {served.engine.submit(each, max_new_tokens=5, wants_logits=True): each for each in prompts}
    while served.engine.info.running or served.engine.info.waiting:
        for output in served.engine.step():
            theirs = model(torch.tensor([texts[output.request]])).logits[0, -1].detach()
            assert worst_distance({"last": torch.tensor(output.logits)}, {"last": theirs})[0] < TOLERANCE
            texts[output.request].append(output.token)
    assert [len(each) for each in prompts] == [11, 17, 8]

    def step(positions, pages):
        inputs = {"positions": positions, "input_ids": positions, "offsets": [0, len(positions)], "logit_rows": [0]}
        inputs["pages"] = [pages + [-1] * (8 - len(pages))]
        served.instance.forward({name: torch.tensor(each, dtype=torch.int32) for name, each in inputs.items()})

    with pytest.raises(fuse8.DataError, match="whether sequence 0 has more than 8 tokens"):
        step([0, 1], list(range(8)))
    step([0, 1, 2, 3], [0, 1])
    step([4, 5, 6, 7], [0, 1, 2, 3])
    with pytest.raises(fuse8.DataError, match="at most 8 tokens; feed it again from position 0"):
        step([8], [0, 1, 2, 3, 4])
    step([0, 1, 2, 3], [0, 1, -2, -2, -2])
    step([4, 5, 6, 7, 8], [0, 1, 2, 3, 4])


def test_longrope_serves_a_long_sequence_when_told_its_factors(tmp_path: Path) -> None:
    model = random_model(CASES["phi3-long"]).eval()
    model.save_pretrained(tmp_path)
    defines = {"rope_factors": "long", "max_length": 16, "tokens": 4}
    served = fuse8.LanguageModel(tmp_path, target="cpu", defines=defines, context_limit=64)
    with torch.no_grad():
        ours = {"last": torch.tensor(served.logits(IDS[0].tolist()))}
        assert worst_distance(ours, {"last": model(IDS[:1]).logits[0, -1]})[0] < TOLERANCE


def test_deepseeks_layer_for_further_tokens_is_passed_by(tmp_path: Path) -> None:
    random_model(CASES["deepseek_v3"]).save_pretrained(tmp_path)
    plan, weights = fuse8.compile(tmp_path, target="cpu"), fuse8.load_tensors(tmp_path)
    weights |= {name.replace(".1.", ".2.", 1): each for name, each in weights.items() if ".layers.1." in name}
    with pytest.raises(fuse8.TensorError, match=r"model\.layers\.2"):
        fuse8.Instance(plan, weights)
    fuse8.Instance(plan, weights | {"model.layers.2.eh_proj.weight": weights["lm_head.weight"]})


@pytest.mark.parametrize("case", ["gpt_oss", "gemma3", "deepseek_v3"])
def test_an_export_replaces_a_weight_and_keeps_the_rest(case: str, tmp_path: Path) -> None:
    random_model(CASES[case]).save_pretrained(tmp_path / "model")
    weights = {name: each.torch() for name, each in fuse8.load_tensors(tmp_path / "model").items()}
    changed = {name: 2 * each for name, each in weights.items() if "down_proj" in name}
    fuse8.export(tmp_path / "model", changed, tmp_path / "exported")
    exported = {name: each.torch() for name, each in fuse8.load_tensors(tmp_path / "exported").items()}
    assert worst_distance(exported, weights | changed)[0] == 0


def test_a_model_is_read_under_the_names_that_it_has_in_memory(tmp_path: Path) -> None:
    model = random_model(CASES["gemma3"]).eval().requires_grad_(False)
    model.save_pretrained(tmp_path / "usual")
    model.save_pretrained(tmp_path / "in_memory", save_original_format=False)
    names = set(fuse8.load_tensors(tmp_path / "usual"))
    assert worst_distance(our_logits(tmp_path / "in_memory"), {"logits": model(IDS).logits})[0] < TOLERANCE
    for param in model.parameters():
        param.mul_(0.9)
    for source in ("usual", "in_memory"):
        exported = tmp_path / f"{source}.exported"
        fuse8.export(tmp_path / source, model.state_dict(), exported)
        assert set(fuse8.load_tensors(exported)) == names
        assert worst_distance(our_logits(exported), {"logits": model(IDS).logits})[0] < TOLERANCE


@pytest.mark.parametrize("rules", ["*_proj* rowwise", "*q_proj* rowwise\n*up_proj* tensorwise"])
def test_quantize_targets_the_modules_that_it_casts_as_transformers_names_them(rules: str, tmp_path: Path) -> None:
    model = random_model(CASES["gemma3"])
    model.save_pretrained(tmp_path / "wide")
    (tmp_path / "precision").write_text(rules)
    fuse8.quantize(tmp_path / "wide", tmp_path / "narrow", precision=tmp_path / "precision")
    config = json.loads((tmp_path / "narrow/config.json").read_text())["quantization_config"]
    targets = {name for group in config["config_groups"].values() for name in group["targets"]}
    linears = {name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
    targeted = (linears if "Linear" in targets else linears & targets) - set(config["ignore"])
    written = load_file(tmp_path / "narrow/model.safetensors")
    assert targeted == {name.removesuffix(".weight_scale") for name in written if name.endswith(".weight_scale")}
    cast = fuse8.compile(tmp_path / "wide", target="cpu", precision=tmp_path / "precision")
    instance = fuse8.Instance(cast, fuse8.load_tensors(tmp_path / "wide"))
    instance.forward({"input_ids": IDS.int()})
    assert worst_distance(our_logits(tmp_path / "narrow"), {"logits": instance["logits"].torch()})[0] < TOLERANCE


def test_a_nested_config_gives_the_context_limit(tmp_path: Path) -> None:
    random_model(CASES["gemma3"]).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    for limit in (64, 131072):
        model = fuse8.LanguageModel(tmp_path, target="cpu")
        assert model.context_limit == model.instance.plan.info.context_limit == limit
        config["text_config"].pop("max_position_embeddings", None)
        (tmp_path / "config.json").write_text(json.dumps(config))


def test_every_family_has_a_case(tmp_path: Path) -> None:
    (tmp_path / "config.json").write_text('{"model_type": "unknown"}')
    with pytest.raises(fuse8.UnsupportedError) as refusal:
        fuse8.import_spec(tmp_path)
    listed = re.search("only (.*) is supported", str(refusal.value))
    assert listed
    assert set(re.split(", | or ", listed[1])) == {case.model_type for case in CASES.values()}
