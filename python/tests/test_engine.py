"""The engine, and a LanguageModel's use of it."""

import contextlib
import itertools
import sys
from pathlib import Path

import numpy as np
import pytest

import fuse8


def run(engine: fuse8.Engine) -> list[fuse8.Output]:
    outputs = []
    while engine.info.running or engine.info.waiting:
        outputs += engine.step()
    return outputs


def test_a_scored_prompt_has_the_log_probabilities_of_a_plain_forward(folder: Path) -> None:
    weights, prompt = fuse8.load_tensors(folder), [5, 7, 9, 3, 3, 8, 2]
    plain = fuse8.Instance(fuse8.compile(folder, target="cpu"), weights)
    plain.forward({"input_ids": np.array([prompt], np.int32)})
    logits = plain["logits"].numpy()[0].astype(float)
    expected = logits - np.log(np.exp(logits).sum(-1, keepdims=True))

    plan = fuse8.compile(folder, mode="serve", target="cpu", defines={"wanted": 3})
    engine = fuse8.Engine(fuse8.Instance(plan, weights))
    engine.submit(prompt, score_prompt=True, logprobs=20, max_new_tokens=1)
    outputs = run(engine)
    assert [each.token for each in outputs] == [*prompt[1:], expected[-1].argmax()]
    assert [each.finish for each in outputs] == [fuse8.Finish.NONE] * 6 + [fuse8.Finish.LENGTH]
    for output, row in zip(outputs, expected, strict=True):
        assert output.logprob == pytest.approx(row[output.token], abs=1e-5)
        assert dict(output.top) == pytest.approx(dict(enumerate(row)), abs=1e-5)


def test_requests_are_masked_and_cancelled(folder: Path) -> None:
    model = fuse8.LanguageModel(folder, target="cpu")
    engine = model.engine
    masked, dropped = model.submit([5], mask=np.array([1 << 7], np.int32)), model.submit([6], end_tokens=())
    assert [(each.request, each.logprob) for each in engine.step()] == [(masked, None), (dropped, None)]
    assert len(list(model.generate_ids([9, 9], max_new_tokens=2, end_tokens=()))) == 2
    engine.cancel(dropped)
    assert [each.token for each in engine.step()] == [7]
    engine.set_mask(masked, np.array([1 << model.end_tokens[0]], np.uint32))
    assert [each.finish for each in run(engine)] == [fuse8.Finish.END_TOKEN]
    assert (engine.info.used_pages, engine.info.generated_tokens) == (0, 4)
    with pytest.raises(fuse8.TensorError, match="1 words"):
        engine.submit([5], mask=np.ones(16, bool))


def test_a_spec_or_a_plan_serves_with_a_folders_weights(folder: Path, tmp_path: Path) -> None:
    spec, plan = tmp_path / "own.f8", tmp_path / "own.f8plan"
    spec.write_text(fuse8.import_spec(folder) + 'import "fuse8:serving.f8"\n')
    fuse8.compile(folder, mode="serve", target="cpu").save(plan)
    expected = fuse8.LanguageModel(folder, target="cpu").generate("the cat")
    assert fuse8.LanguageModel(plan, weights=fuse8.load_tensors(folder)).generate("the cat") == expected
    assert (
        fuse8.LanguageModel(fuse8.Plan.load(plan), weights=fuse8.load_tensors(folder)).generate("the cat") == expected
    )
    (apart := tmp_path / "apart.safetensors").write_bytes((folder / "model.safetensors").read_bytes())
    weights = fuse8.load_tensors(apart)
    bare = fuse8.LanguageModel(fuse8.Plan.load(plan), weights=weights)
    assert len(list(bare.generate_ids([5], max_new_tokens=3))) == 3
    with pytest.raises(fuse8.FileError, match="tokenizer=FOLDER"):
        bare.generate("the cat")
    with pytest.raises(fuse8.OptionError, match="recipe does not apply"):
        fuse8.LanguageModel(fuse8.Plan.load(plan), weights=weights, recipe="rowwise")
    model = fuse8.LanguageModel(spec, target="cpu", recipe="none", weights=weights, tokenizer=folder)
    assert model.generate("the cat") == expected


def test_a_dropped_stream_frees_its_pages(folder: Path) -> None:
    model = fuse8.LanguageModel(folder, target="cpu")
    next(model.generate_ids([5], end_tokens=()))
    model.logits([6])
    assert model._streams.engine.info.used_pages == 0


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # one that meets a finalizer
def test_an_interrupt_arrives_as_itself_and_harms_no_other_request(folder: Path) -> None:
    """It comes at each call of a Python function in turn, as a signal's handler might."""
    model, calls_left = fuse8.LanguageModel(folder, target="cpu"), 0
    expected = list(model.generate_ids([5, 6], max_new_tokens=3, end_tokens=()))
    logits = model.logits([5, 6]).tolist()

    def interrupt(_frame: object, event: str, _argument: object) -> None:
        nonlocal calls_left
        calls_left -= event == "call"
        if not calls_left:
            raise KeyboardInterrupt

    for at in itertools.count(1):
        calls_left, bystander = at, model.generate_ids([5, 6], max_new_tokens=3, end_tokens=())
        with contextlib.suppress(KeyboardInterrupt):
            sys.setprofile(interrupt)
            model.logits([5, 7])
            sys.setprofile(None)
        assert list(bystander) == expected
        assert model.logits([5, 6]).tolist() == logits
        if calls_left:
            break
