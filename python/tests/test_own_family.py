"""A family that is not bundled, given as a mapping with its spec."""

import json
import subprocess
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from conftest import COMMAND

import fuse8

MAPPING = """
// A stack of gated residual layers.
{
  "spec": "specs/toy.f8",
  "include": ["shared/common.jsonc"],
  "tensors": {
    "body": "net.", "table": "words.weight", "head": "out.weight",
    "restore_body": ["words.*", "blocks.*"], "harmless": ["*.visits"]
  },
  "values": {
    "model_type": {"type": "word", "only": ["toy"]},
    "context_limit": {"key": "span"}
  },
  "consts": {"width": {"key": "d_model", "type": "size"}, "gain": {"type": "number", "default": 1}}
}
"""
SPEC = """
const dtype = f32
const width = 1
const gain = 1.0
const tied_head = false
dim batch <= 1
dim seq <= 1
import "fuse8:layers.f8"

layer language_model(input_ids, places, logit_rows) -> logits {
  param net.words.weight: dtype[20, width]
  h = embedding(input_ids, net.words.weight)
  h = h + gain * attend(project(h, width, width, false, none, name = "net.blocks.0"), h, h, places, 1, 1.0, 0)
  logits = lm_head(rows_of(h, logit_rows), net.words.weight, tied_head, name = "out")
}

layer toy(input_ids: i32[batch, seq]) -> logits {
  logits = language_model(input_ids, [iota([batch, seq]), none, none], none, name = "")
}
"""
CONFIG = {"model_type": "toy", "d_model": 32, "gain": 0.5, "span": 48, "tie_word_embeddings": True}
IDS = np.array([[3, 1, 4, 1, 5]], np.int32)
TABLE, MIXER = np.split(np.random.default_rng(0).normal(0, 0.3, (52, 32)).astype(np.float32), [20])


def expected_logits() -> np.ndarray[Any, Any]:
    h = TABLE[IDS[0]]
    weights = np.tril(np.exp(h @ MIXER.T @ h.T))
    return np.asarray((h + 0.5 * weights / weights.sum(-1, keepdims=True) @ h) @ TABLE.T)


def write_folder(folder: Path, **changes: object) -> Path:
    """Its names lack the body's, the tied table is stored as the head, and one tensor is no param."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    tensors = {"out.weight": TABLE, "blocks.0.weight": MIXER, "blocks.0.visits": np.ones(1, np.float32)}
    fuse8.save_tensors(tensors, folder / "model.safetensors")
    return folder


@pytest.fixture
def folder(tmp_path: Path) -> Path:
    return write_folder(tmp_path / "model")


@pytest.fixture
def family(tmp_path: Path) -> Path:
    (tmp_path / "specs").mkdir()
    (tmp_path / "specs/toy.f8").write_text(SPEC)
    (tmp_path / "toy.jsonc").write_text(MAPPING)
    return tmp_path / "toy.jsonc"


def logits_of(plan: fuse8.Plan, folder: Path) -> np.ndarray[Any, Any]:
    instance = fuse8.Instance(plan, fuse8.load_tensors(folder))
    instance.forward({"input_ids": IDS})
    return np.array(instance["logits"].numpy()[0])


def test_a_plan_needs_neither_file_again(folder: Path, family: Path, tmp_path: Path) -> None:
    fuse8.compile(folder, family=family, target="cpu").save(tmp_path / "toy.f8plan")
    family.unlink()
    (tmp_path / "specs/toy.f8").unlink()
    plan = fuse8.Plan.load(tmp_path / "toy.f8plan")
    assert plan.info.context_limit == 48
    np.testing.assert_allclose(logits_of(plan, folder), expected_logits(), atol=1e-5)
    with pytest.raises(fuse8.TensorError, match=r"gain is 2\.0 there"):
        logits_of(plan, write_folder(tmp_path / "other", gain=2))
    with pytest.raises(fuse8.TensorError, match=r"'net\.blocks\.0\.bias'"):
        fuse8.Instance(plan, {**fuse8.load_tensors(folder), "blocks.0.bias": MIXER[0]})


def test_it_serves(folder: Path, family: Path) -> None:
    model = fuse8.LanguageModel(folder, family=family, target="cpu")
    np.testing.assert_allclose(model.logits(IDS[0].tolist()), expected_logits()[-1], atol=1e-5)


def test_it_is_evaluated_beside_a_reference(folder: Path, family: Path, tmp_path: Path) -> None:
    model = {"type": "WordLevel", "vocab": {str(at): at for at in range(20)}, "unk_token": "0"}
    definition = {"version": "1.0", "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": model}
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    (text := tmp_path / "text.txt").write_text(" ".join(map(str, IDS[0])))
    reference = write_folder(tmp_path / "reference")
    got = fuse8.evaluate(folder, text, recipes=["none"], reference=reference, family=family, target="cpu")
    logits = expected_logits()[:-1]
    losses = np.log(np.exp(logits).sum(-1)) - logits[np.arange(len(logits)), IDS[0, 1:]]
    for score in (got.reference, *got.rows):
        assert score.perplexity and score.perplexity.value == pytest.approx(np.exp(losses.mean()), rel=1e-4)


def test_it_is_refused_by_its_own_rules(folder: Path, family: Path, tmp_path: Path) -> None:
    with pytest.raises(fuse8.UnsupportedError, match="--family gives another"):
        fuse8.compile(folder)
    with pytest.raises(fuse8.UnsupportedError, match='"model_type" is "llama"'):
        fuse8.compile(write_folder(tmp_path / "other", model_type="llama"), family=family)


def test_it_is_exported(folder: Path, family: Path, tmp_path: Path) -> None:
    fuse8.export(folder, {"net.blocks.0.weight": 2 * MIXER}, tmp_path / "out", family=family)
    written = fuse8.load_tensors(tmp_path / "out")
    assert written.keys() == {"net.words.weight", "net.blocks.0.weight", "net.blocks.0.visits"}
    np.testing.assert_array_equal(written["net.blocks.0.weight"].numpy(), 2 * MIXER)


def test_each_command_takes_it(folder: Path, family: Path, tmp_path: Path) -> None:
    def command(line: str) -> str:
        words = [COMMAND, *line.split(), "--family", family]
        result = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert result.returncode == 0, result.stderr
        return result.stdout

    assert command("import model") == fuse8.import_spec(folder, family=family)
    assert "const gain = 0.5\n" in command("import model")
    generated = command("generate model --target cpu --prompt 3,1,4,1,5 --generate 1")
    assert generated.split()[-1].split(",")[-1] == str(expected_logits()[-1].argmax())

    command("quantize model -o fp8")
    assert fuse8.load_tensors(tmp_path / "fp8")["net.blocks.0.weight"].dtype == "e4m3"
    narrow = logits_of(fuse8.compile(tmp_path / "fp8", family=family, target="cpu"), tmp_path / "fp8")
    assert 0 < np.linalg.norm(narrow - expected_logits()) < 0.1 * np.linalg.norm(expected_logits())

    np.save(tmp_path / "tokens.npy", np.arange(400, dtype=np.int32) % 20)
    command("train model --target cpu --data tokens.npy --steps 2 -D seq=8 -o run")
    trained = fuse8.load_tensors(tmp_path / "run/model")
    assert not np.array_equal(trained["net.blocks.0.weight"].numpy(), MIXER)
