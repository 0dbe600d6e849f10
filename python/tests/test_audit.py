"""Audits and health counters."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from conftest import COMMAND, WORDS, start_with_bos

import fuse8

MANUAL = Path(__file__).parents[2] / "docs" / "audit.md"
SPEC = """
layer f(x: f32[16, 32]) -> y {
  param w: f32[8, 32]
  y = linear(x, w)
}"""


def test_calibrated_scales_are_served_and_their_saturation_is_counted(tmp_path: Path) -> None:
    plan, stages = fuse8.compile_text(SPEC, target="cpu"), []
    params, x = plan.initial_params(), np.linspace(-2, 2, 512, dtype=np.float32).reshape(16, 32)
    audit = fuse8.Audit(plan, params, {"x": x}, static_scales=True, progress=lambda stage, *_: stages.append(stage))
    assert audit.report()["gemms"][0]["operands"][0]["amax"] == 2
    assert "fprop w" in str(audit) and "recipes" in stages
    assert str(audit).startswith(audit.report()["conclusion"]) and audit.text(all_rows=True) == str(audit)
    audit.save_precision(tmp_path / "static")

    served = fuse8.compile_text(SPEC, target="cpu", precision=tmp_path / "static", health=True)
    instance = fuse8.Instance(served, params)
    for factor in (1, 3, 0.5):
        instance.step({"x": x * np.float32(factor)})
    counters = {each.tensor: each for each in instance.health()}
    assert counters["input"] == fuse8.Health("w", "input", 0, 1, 224, 6, 3, 1, 0)
    assert counters["weight"].saturated_steps == 0
    instance.clear_health()
    assert [each.steps for each in instance.health()] == [0, 0]
    with pytest.raises(fuse8.OrderError, match="no health counters"):
        fuse8.Instance(plan, params).health()


def test_an_exception_from_the_progress_callback_is_not_lost() -> None:
    plan, stages = fuse8.compile_text(SPEC, target="cpu"), []

    def interrupt(stage: str, _done: int, _total: int) -> None:
        stages.append(stage)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fuse8.Audit(plan, plan.initial_params(), plan.random_inputs(), progress=interrupt)
    assert len(stages) == 1


def command(*words: object, **keywords: Any) -> subprocess.CompletedProcess[str]:
    environment = os.environ | {"FUSE8_PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run([COMMAND, *map(str, words)], env=environment, capture_output=True, text=True, **keywords)


def audit_report(*words: object) -> Any:
    outcome = command("audit", *words, "--fp8-recipe", "rowwise", "--no-comparison", "--threads", 1, "--json")
    assert outcome.returncode == 0, outcome.stderr
    return json.loads(outcome.stdout)


@pytest.mark.parametrize(
    ("mode", "count", "windows"),
    [
        ("infer", 11, [[0, 2, 3, 4], [0, 5, 6, 7]]),
        ("train", 11, [[0, 2, 3, 4, 5], [0, 6, 7, 8, 9]]),
        ("train", 2, [[0, 2, 3, 1]]),
        ("infer", 4, [[0, 2, 3, 4]]),
    ],
)
def test_a_text_is_audited_as_its_tokens_are(folder: Path, mode: str, count: int, windows: list[list[int]]) -> None:
    start_with_bos(folder)
    text, tensors, ids = folder.with_name("text"), folder.with_name("inputs"), np.array(windows, np.int32)
    text.write_text(" ".join(WORDS[2 : 2 + count]))
    inputs = {"input_ids": ids[:, :-1].copy(), "labels": ids[:, 1:].copy()} if mode == "train" else {"input_ids": ids}
    fuse8.save_tensors(inputs, tensors)
    options = (folder, "--mode", mode, "-D", "seq=4")
    assert audit_report(*options, "--text", text) == audit_report(*options, "--input", tensors)


def test_a_spec_takes_the_tokenizer_of_its_weights_or_the_one_named(folder: Path) -> None:
    (spec := folder.with_name("model.f8")).write_text(fuse8.import_spec(folder))
    (text := folder.with_name("text")).write_text('{"text": "the cat"}\n{"text": "a dog ran"}\n')
    data, file = ("--text", text, "--text-format", "jsonl"), folder / "model.safetensors"
    wanted = audit_report(folder, *data)["error"]
    assert audit_report(spec, *data, "--weights", folder)["error"] == wanted
    assert audit_report(spec, *data, "--weights", file, "--tokenizer", folder)["error"] == wanted
    assert "needs a tokenizer" in command("audit", spec, *data, "--weights", file).stderr


def test_a_wrong_text_is_named_and_no_output_replaces_it(folder: Path) -> None:
    folder.with_name("text").write_text("the cat sat")
    folder.with_name("empty").write_text("")
    folder.with_name("other.f8").write_text(SPEC)
    fuse8.save_tensors({"input_ids": np.zeros((1, 2), np.int32)}, folder.with_name("ids"))
    for words, message in (
        ("model --text text --html text", "would destroy"),
        ("model --text text --budget 1 -o ./text", "would destroy"),
        ("model --text absent", "absent"),
        ("model --text empty", "too short"),
        ("model --text text --text-format csv", "text or jsonl"),
        ("model --text text --input ids", "both --text and --input give 'input_ids'"),
        ("model --tokenizer model", "are for --text"),
        ("other.f8 --init --text text --tokenizer model", "needs a model whose input_ids"),
    ):
        outcome = command("audit", *words.split(), cwd=folder.parent)
        assert outcome.returncode and message in outcome.stderr, (words, outcome.stderr)
    assert folder.with_name("text").read_text() == "the cat sat"


def test_the_manuals_examples_with_text_run(folder: Path) -> None:
    folder.rename(folder.with_name("SmolLM2-135M-Instruct"))
    folder.with_name("book.txt").write_text("the cat sat on the mat")
    lines = re.findall(r"(?m)^fuse8 (.* --text .*)", MANUAL.read_text())
    assert len(lines) >= 2
    for line in lines:
        assert command(*line.split(), cwd=folder.parent).returncode == 0, line
    (example,) = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    subprocess.run([sys.executable, "-c", example], cwd=folder.parent, check=True)


def test_a_budget_of_bytes_takes_fp4_unless_it_is_forbidden() -> None:
    plan = fuse8.compile_text(SPEC, target="cpu")
    data = plan, plan.initial_params(), plan.random_inputs()
    audit = fuse8.Audit(*data, budget_bytes=140, no_comparison=True)
    assert audit.report()["precision"]["linears"] == {"mxfp4": 1}
    assert "100.0% in FP4" in audit.report()["conclusion"]
    with pytest.raises(fuse8.Error, match=r"still take .* \(260 bytes\)"):
        fuse8.Audit(*data, budget_bytes=140, fp4=False)
