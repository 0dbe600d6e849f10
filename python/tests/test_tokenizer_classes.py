"""Each family's tokenizer beside that of transformers, which test_tokenizer.py must run without."""

import json
from pathlib import Path

import pytest
import transformers
from test_tokenizer import MARK, tokenizer

import fuse8

FAMILIES = [
    "deepseek_v3",
    "gemma2",
    "gemma3",
    "gemma3_text",
    "gpt_oss",
    "llama",
    "mistral",
    "mixtral",
    "phi3",
    "qwen2",
    "qwen3",
    "qwen3_moe",
]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("is_named", [False, True])
def test_each_family_gets_the_class_that_transformers_gives_it(tmp_path: Path, family: str, is_named: bool) -> None:
    named = {"tokenizer_class": "GemmaTokenizer" if "gemma" in family else "LlamaTokenizer", "legacy": False}
    is_by_bytes = "qwen" in family
    settings = named if is_named and not is_by_bytes else {"add_prefix_space": is_named}
    path = tokenizer(tmp_path, sentencepiece=not is_by_bytes, **settings).folder / "tokenizer.json"
    if not is_by_bytes:  # as older files have it, which puts a space after each special token too
        marks = [{"type": "Prepend", "prepend": MARK}, {"type": "Replace", "pattern": {"String": " "}, "content": MARK}]
        normalizer = {"type": "Sequence", "normalizers": marks}
        path.write_text(json.dumps(json.loads(path.read_text()) | {"normalizer": normalizer}))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    ours, theirs = fuse8.Tokenizer(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path)
    for text in ("a b<a>b  a", " a"):
        ids = theirs.encode(text)
        assert (ours.encode(text), ours.decode(ids)) == (ids, theirs.decode(ids, skip_special_tokens=True))
