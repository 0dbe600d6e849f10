"""fuse8.evaluate and fuse8 eval, against transformers and against logits that are taken apart."""

import dataclasses
import json
import math
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch
import transformers
from conftest import WORDS, start_with_bos

import fuse8
from fuse8._evaluation import passes

IDS = [int(each) for each in np.random.default_rng(0).integers(2, len(WORDS), 75)]
BIGRAMS = """
dim batch <= 2
dim seq <= 16
layer bigrams(input_ids: i32[batch, seq]) -> logits {
  param table: bf16[16, 32]
  param head: bf16[16, 32]
  logits = linear(embedding(input_ids, table), head)
}"""


def words(ids: list[int]) -> str:
    return " ".join(WORDS[each] for each in ids)


def cut(ids: list[int], length: int) -> list[list[int]]:
    return [ids[at : at + length] for at in range(0, len(ids), length)]


@pytest.fixture
def text(tmp_path: Path) -> Path:
    (tmp_path / "text.txt").write_text(words(IDS))
    return tmp_path / "text.txt"


def evaluate(model: Path, text: Path, **keywords: Any) -> fuse8.Evaluation:
    return fuse8.evaluate(model, text, **{"target": "cpu", "threads": 1, "window": 20, **keywords})


def logits_of(model: Path, windows: list[list[int]], weights: Any = None, **options: Any) -> torch.Tensor:
    """Of all but the last token of each, from the plan that takes whole sequences."""
    instance = fuse8.Instance(fuse8.compile(model, target="cpu", **options), weights or fuse8.load_tensors(model))
    rows = []
    for window in windows:
        instance.forward({"input_ids": np.array([window[:-1]], np.int32)})
        rows.append(instance["logits"].torch()[0].double())
    return torch.cat(rows)


def losses_of(logits: torch.Tensor, windows: list[list[int]]) -> torch.Tensor:
    targets = torch.tensor([each for window in windows for each in window[1:]])
    return torch.nn.functional.cross_entropy(logits.double(), targets, reduction="none")


def mean_of(values: torch.Tensor) -> tuple[float, float]:
    return float(values.double().mean()), float(values.double().std()) / math.sqrt(len(values))


def perplexity_of(losses: torch.Tensor) -> tuple[float, float]:
    mean, error = mean_of(losses)
    return math.exp(mean), math.exp(mean) * error


def assert_is(estimate: fuse8.Estimate | None, wanted: tuple[float, float]) -> None:
    """The softmax is in FP32, with logits of up to about 10."""
    assert estimate and dataclasses.astuple(estimate) == pytest.approx(wanted, rel=1e-5, abs=1e-6)


@pytest.mark.parametrize("has_bos", [False, True])
def test_perplexity_is_that_of_transformers(folder: Path, text: Path, has_bos: bool) -> None:
    if has_bos:
        start_with_bos(folder)
    windows = [[0, *window] for window in cut(IDS, 19)] if has_bos else cut(IDS, 20)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    with torch.no_grad():
        losses = losses_of(torch.cat([model(torch.tensor([each])).logits[0, :-1] for each in windows]), windows)
    result = evaluate(folder, text, recipes=["none"], defines={"tokens": 8})
    assert (result.tokens, result.windows) == (75 if has_bos else 71, 4)
    assert_is(result.reference.perplexity, perplexity_of(losses))
    assert result.rows[0].kl_divergence == fuse8.Estimate(0, 0) and result.reference.kl_divergence is None


def test_a_row_has_the_figures_of_its_plans_logits(folder: Path, text: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(passes, "BLOCK_LOGITS", 3 * len(WORDS))
    windows, precision = cut(IDS, 20), text.with_name("precision")
    precision.write_text("*mlp* rowwise")
    result = evaluate(folder, text, recipes=["mxfp8,quantize-head", "rowwise,weights-only"], precisions=[precision])
    wide = logits_of(folder, windows)
    options: list[Any] = [{"recipe": "mxfp8", "quantize_head": True}, {"weights_only": True}, {"precision": precision}]
    for row, own in zip(result.rows, options, strict=True):
        logits = logits_of(folder, windows, **own)
        divergences = (wide.softmax(1) * (wide.log_softmax(1) - logits.log_softmax(1))).sum(1)
        ratio, error = perplexity_of(losses_of(logits, windows) - losses_of(wide, windows))
        assert divergences.mean() > 1e-4
        assert_is(row.kl_divergence, mean_of(divergences))
        assert_is(row.perplexity_change, (ratio - 1, error))
        assert_is(row.top1_agreement, mean_of(wide.argmax(1) == logits.argmax(1)))
        fuse8.quantize(folder, stored := text.with_name(f"stored-{row.weight_bytes}"), **own)
        assert row.weight_bytes == sum(each._bits().nbytes for each in fuse8.load_tensors(stored).values())


def test_rows_that_do_not_fit_together_take_more_passes(
    folder: Path, text: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    together, calls = evaluate(folder, text, max_tokens=30), []
    assert together.tokens == 30 and len(together.rows) == 5
    monkeypatch.setattr(passes, "PASS_BYTES", 1)
    assert evaluate(folder, text, max_tokens=30, progress=lambda *counts: calls.append(counts)) == together
    assert calls[0] == (19, 150) and calls[-1] == (150, 150)


def test_common_options_reach_the_rows_and_not_the_reference(folder: Path, text: Path) -> None:
    result = evaluate(folder, text, weights_only=True, defines={"fp8_cache": True})
    assert [row.name for row in result.rows][:2] == ["rowwise,weights-only", "tensorwise,weights-only"]
    assert len(result.rows) == 4 and all("weights only" in row.precision for row in result.rows)
    assert "FP8 cache" in result.rows[0].precision and result.reference.precision == "f32, with nothing quantized"
    assert "FP8 cache" in evaluate(folder, text, recipes=["none,define=fp8_cache=true"]).rows[0].precision


def test_no_window_spans_two_documents(folder: Path, tmp_path: Path) -> None:
    documents = [IDS[:25], IDS[25:26], IDS[26:33]]
    (lines := tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": words(each)}) + "\n" for each in documents))
    windows = [IDS[:20], IDS[20:25], IDS[26:33]]
    result = evaluate(folder, lines, recipes=["none"])
    assert_is(result.reference.perplexity, perplexity_of(losses_of(logits_of(folder, windows), windows)))
    renamed = Path(shutil.copy(lines, tmp_path / "a.txt"))
    assert evaluate(folder, renamed, recipes=["none"], text_format="jsonl") == result
    with pytest.raises(fuse8.FormatError, match="looks like JSON"):
        evaluate(folder, renamed)


def test_an_fp4_checkpoint_is_known_as_quantized(folder: Path, text: Path, tmp_path: Path) -> None:
    fuse8.quantize(folder, tmp_path / "fp4", recipe="mxfp4")
    evaluation = evaluate(tmp_path / "fp4", text, max_tokens=20)
    assert [row.name for row in evaluation.rows] == ["stored"] and "dequantized" in evaluation.compared_with


def test_a_checkpoint_says_what_it_is_compared_with(folder: Path, text: Path, tmp_path: Path) -> None:
    fuse8.quantize(folder, tmp_path / "stored", weights_only=True)
    alone, compared = evaluate(tmp_path / "stored", text), evaluate(tmp_path / "stored", text, reference=folder)
    assert "own weights, dequantized" in str(alone) and f"The reference is {folder}, in f32" in str(compared)
    assert [row.name for row in compared.rows] == ["stored"]
    cast = evaluate(folder, text, recipes=["rowwise,weights-only"]).rows[0]
    assert compared.rows[0].kl_divergence == cast.kl_divergence != alone.rows[0].kl_divergence


@pytest.mark.parametrize("shape", ["batch, seq", "2, 16"])
def test_a_spec_is_evaluated_on_its_weights(folder: Path, text: Path, tmp_path: Path, shape: str) -> None:
    (spec := tmp_path / "bigrams.f8").write_text(BIGRAMS.replace("batch, seq", shape))
    params = {name: each.numpy() * 30 for name, each in fuse8.compile(spec, target="cpu").initial_params().items()}
    result = evaluate(spec, text, weights=params, tokenizer=folder, window=None, recipes=["rowwise"])
    (plain := tmp_path / "plain.f8").write_text(BIGRAMS)
    windows = cut(IDS, 16)
    for score, recipe in ((result.reference, "none"), (result.rows[0], "rowwise")):
        assert_is(score.perplexity, perplexity_of(losses_of(logits_of(plain, windows, params, recipe=recipe), windows)))
    with pytest.raises(fuse8.OptionError, match="needs a tokenizer"):
        evaluate(spec, text, weights=params, window=None)


def test_an_overflow_shows_in_its_row(folder: Path, text: Path, tmp_path: Path) -> None:
    text.write_text(words([5] * 20 + [6] * 20))
    (spec := tmp_path / "bigrams.f8").write_text(
        BIGRAMS.replace("bf16", "dtype").replace("dim", "const dtype = f32\ndim", 1)
    )
    table = np.ones((16, 32), np.float32)
    table[6] = 1e4
    keywords = {
        "weights": {"table": table, "head": np.ones_like(table)},
        "tokenizer": folder,
        "window": 10,
    }
    result = evaluate(spec, text, recipes=["none,define=dtype=f16", "rowwise"], **keywords)
    assert result.rows[0] == fuse8.Score("none,define=dtype=f16", "f16, with nothing quantized", 2048, overflow=3)
    assert "overflow: a value was not finite in window 3" in str(result)
    assert_is(result.rows[1].perplexity, (16, 0))
    result = evaluate(spec, text, recipes=["none,define=dtype=f32"], defines={"dtype": "f16"}, **keywords)
    assert result.reference.overflow == 3 and result.rows[0].perplexity and not result.rows[0].kl_divergence
    assert "16.000" in str(result)


def test_memory_does_not_grow_with_the_text(folder: Path, text: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(fuse8.token_file, "PIECE_CHARACTERS", 1000)

    def peak(lines: int) -> int:
        text.write_text((words(IDS) + "\n") * lines)
        tracemalloc.start()
        evaluate(folder, text, recipes=["none"], window=256)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(500) < peak(20) + 500 * len(IDS)  # a byte for each token


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"recipes": ["int4"]}, "must be stored, none, .* but it is 'int4'"),
        ({"recipes": ["rowwise,tp=2"]}, "'tp=2' in the recipe 'rowwise,tp=2' is not"),
        ({"recipes": ["rowwise,weights-only=0"]}, "must have the form weights-only"),
        ({"window": 1}, "window must be at least 2"),
        ({"window": 65}, "more than the model's limit of 64"),
        ({"defines": {"max_length": 16}}, "more than the 16 that the defines allow"),
        ({"text_format": "csv"}, "text or jsonl"),
    ],
)
def test_a_wrong_option_is_named(folder: Path, text: Path, keywords: Any, message: str) -> None:
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 64}))
    with pytest.raises(fuse8.OptionError, match=message):
        evaluate(folder, text, **keywords)


def test_what_cannot_be_evaluated_is_refused(folder: Path, text: Path, tmp_path: Path) -> None:
    (spec := tmp_path / "other.f8").write_text(BIGRAMS.replace("logits", "y"))
    with pytest.raises(fuse8.TensorError, match="needs weights"):
        evaluate(spec, text)
    with pytest.raises(fuse8.UnsupportedError, match="takes input_ids and gives y"):
        evaluate(spec, text, weights=fuse8.compile(spec, target="cpu").initial_params())
    text.write_text("cat")
    with pytest.raises(fuse8.DataError, match="has 0 tokens to predict"):
        evaluate(folder, text)


def test_the_command_prints_the_table_or_json(folder: Path, text: Path) -> None:
    command = [sys.executable, "-m", "fuse8", "eval", str(folder), "--target", "cpu", "--window", "20"]
    command += ["--recipe", "rowwise", "--recipe", "tensorwise,format=hif8"]
    wanted = evaluate(folder, text, recipes=["rowwise", "tensorwise,format=hif8"])
    assert subprocess.check_output([*command, "--text", str(text)], text=True) == f"{wanted}\n"
    printed = subprocess.check_output([*command, "--text", "/dev/stdin", "--json"], input=text.read_text(), text=True)
    assert json.loads(printed) == json.loads(json.dumps(dataclasses.asdict(wanted)))
