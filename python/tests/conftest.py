"""The tests run on an installed package; see scripts/test-packages."""

import json
import os
import sysconfig
from pathlib import Path

import pytest

import fuse8

os.environ["HF_HUB_OFFLINE"] = "1"  # whatever a test mistypes, it reaches no network

COMMAND = Path(os.environ.get("FUSE8") or Path(sysconfig.get_path("scripts")) / "fuse8")
WORDS = ["<s>", "</s>", "<unk>", "user", "assistant"]
WORDS += ["the", "a", "cat", "dog", "sat", "ran", "on", "under", "mat", "tree", "and"]
TEMPLATE = """{{ bos_token }}{% for message in messages %}
{% if message.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}
 {{ message.role }} {{ message.content }} {{ eos_token }}{% endfor %}
{% if add_generation_prompt %} assistant{% endif %}"""


@pytest.fixture
def folder(tmp_path: Path) -> Path:
    """A tiny Llama with random weights, a tokenizer of whole words and a chat template."""
    model = tmp_path / "model"
    model.mkdir()
    config = {
        "model_type": "llama",
        "vocab_size": len(WORDS),
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "torch_dtype": "float32",
        "eos_token_id": 1,
    }
    (model / "config.json").write_text(json.dumps(config))
    params = fuse8.compile(model, target="cpu").initial_params()
    strong = {name: each.numpy() * (20 if len(each.shape) > 1 else 1) for name, each in params.items()}
    fuse8.save_tensors(strong, model / "model.safetensors")

    vocabulary = {word: at for at, word in enumerate(WORDS)}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": at, "content": WORDS[at], "special": True, **flags} for at in range(2)],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "<unk>"},
    }
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    settings = {"bos_token": {"content": "<s>"}, "eos_token": "</s>", "chat_template": TEMPLATE}
    (model / "tokenizer_config.json").write_text(json.dumps(settings))
    return model


def start_with_bos(folder: Path) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    single = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    special = {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}}
    pair = [*single, {"Sequence": {"id": "B", "type_id": 1}}]
    tokenizer["post_processor"] = {
        "type": "TemplateProcessing",
        "single": single,
        "pair": pair,
        "special_tokens": special,
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
