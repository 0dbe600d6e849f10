"""Generation, chat templates and token files."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from conftest import COMMAND

import fuse8
from fuse8 import token_file


def output_of(*command: object) -> str:
    return subprocess.check_output([str(word) for word in command], text=True)


def test_generation_matches_the_command(folder: Path) -> None:
    model = fuse8.LanguageModel(folder, target="cpu", defines={"tokens": 2})
    options = ("--target", "cpu", "--generate", 12)
    expected = [int(word) for word in output_of(COMMAND, "generate", folder, "--prompt", "5,7,9", *options).split()]
    assert len(set(expected)) > 2
    assert list(model.generate_ids([5, 7, 9], max_new_tokens=12)) == expected
    text = model.generate("the cat sat", max_new_tokens=12)
    assert "the cat sat" + text == model.tokenizer.decode([5, 7, 9, *expected])
    assert (
        output_of(sys.executable, "-m", "fuse8", "generate", folder, "--prompt", "the cat sat", *options) == text + "\n"
    )
    assert list(model.generate_ids([5, 7, 9], end_tokens=expected[:1])) == expected[:1]


def test_a_folder_of_weights_brings_its_chat_template(folder: Path, tmp_path: Path) -> None:
    tuned = Path(shutil.copytree(folder, tmp_path / "tuned"))
    (tuned / "chat_template.jinja").write_text("sat {{ messages[0].content }}")
    model = fuse8.LanguageModel(folder, target="cpu", weights=fuse8.load_tensors(tuned))
    assert model.tokenizer.render_chat([{"role": "user", "content": "cat"}]) == "sat cat"


@pytest.mark.parametrize("running", [1, 2])
def test_interleaved_generators_get_their_own_answers(folder: Path, running: int) -> None:
    model, prompts = fuse8.LanguageModel(folder, target="cpu", defines={"seqs": running}), ([5, 7, 9], [5, 8])
    generators = [
        model.generate_ids(each, max_new_tokens=6, temperature=1, seed=1, end_tokens=()) for each in prompts * 2
    ]
    apart = [tuple(generator) for generator in generators[:2]]
    assert list(zip(*generators[2:], strict=True)) == list(zip(*apart, strict=True))


@pytest.mark.parametrize("recipe", ["tensorwise", "delayed"])
def test_shared_scales_carry_nothing_between_requests(folder: Path, recipe: str) -> None:
    def fresh() -> fuse8.LanguageModel:
        return fuse8.LanguageModel(folder, target="cpu", recipe=recipe, defines={"tokens": 4})

    model = fresh()
    for prompt in ([5, 6, 7, 8, 9, 3], [5, 6, 7, 8, 9, 3], [5, 6, 7, 8, 9, 4, 2], [5, 6, 2]):
        assert model.logits(prompt).tolist() == fresh().logits(prompt).tolist()
    history = [5, 6, *model.generate_ids([5, 6], max_new_tokens=5, end_tokens=())]
    assert model.logits(history).tolist() == fresh().logits(history).tolist()


def test_a_plan_knows_whether_its_scales_span_tokens(folder: Path, tmp_path: Path) -> None:
    def spans(model: Path, **options: Any) -> bool:
        return fuse8.compile(model, mode="serve", target="cpu", **options).info.scales_span_tokens

    recipes = ("none", "delayed", "tensorwise", "rowwise", "blockwise", "mxfp8")
    assert [recipe for recipe in recipes if spans(folder, recipe=recipe)] == ["delayed", "tensorwise"]
    assert not spans(folder, recipe="tensorwise", weights_only=True)
    fuse8.quantize(folder, tmp_path / "stored", recipe="tensorwise")
    assert spans(tmp_path / "stored")
    assert not spans(tmp_path / "stored", recipe="rowwise")


def test_threads_get_their_own_answers(folder: Path) -> None:
    model = fuse8.LanguageModel(folder, target="cpu", threads=1)

    def answer(first: int) -> tuple[list[int], list[float]]:
        ids = model.generate_ids([first, 5, 7], max_new_tokens=20, temperature=1, seed=first, end_tokens=())
        return list(ids), model.logits([first, 9]).tolist()

    alone = [answer(first) for first in range(16)]
    with ThreadPoolExecutor(5) as pool:
        assert list(pool.map(answer, range(16))) == alone


def test_a_step_of_the_callers_own_empties_the_cache(folder: Path) -> None:
    model = fuse8.LanguageModel(folder, target="cpu")
    before = model.logits([5, 6, 7] * 6)
    lists = {"input_ids": [9] * 3, "positions": range(3), "offsets": [0, 3], "pages": [[0] * 128], "logit_rows": [2]}
    model.instance.forward({name: np.array(each, np.int32) for name, each in lists.items()})
    assert np.array_equal(model.logits([5, 6, 7] * 6), before)


@pytest.mark.parametrize("recipe", ["none", "rowwise"])
def test_an_overflow_fails_only_its_own_request(folder: Path, recipe: str) -> None:
    name = "model.embed_tokens.weight"
    table = fuse8.load_tensors(folder)[name].numpy().copy()
    table[9, 0] = np.inf
    model = fuse8.LanguageModel(folder, target="cpu", recipe=recipe, weights={name: table})
    before = model.logits([5, 6])
    with pytest.raises(fuse8.DataError, match="not finite"):
        next(model.generate_ids([5, 6, 9, 7]))
    assert np.array_equal(model.logits([5, 6]), before)


@pytest.mark.parametrize("window", [None, 2])
def test_an_overflow_spoils_no_prefix(folder: Path, window: int | None) -> None:
    """In a second layer, the keys of earlier tokens hold the NaN. With a window, the request itself succeeds."""
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "mistral", "num_hidden_layers": 2, "num_key_value_heads": 2, "sliding_window": window}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors").unlink()
    params = fuse8.compile(folder, target="cpu").initial_params()
    params["model.embed_tokens.weight"].numpy()[9, 0] = np.inf
    fuse8.save_tensors(params, folder / "model.safetensors")
    model, prefix = fuse8.LanguageModel(folder, target="cpu", defines={"page_size": 2}), [5, 6, 7]
    alone = fuse8.LanguageModel(folder, target="cpu").logits([*prefix, 8])
    with contextlib.nullcontext() if window else pytest.raises(fuse8.DataError, match="not finite"):
        model.logits([*prefix, 9, *[5] * (200 if window else 1)])
    assert model.logits([*prefix, 8]).tolist() == alone.tolist()


def test_paths_keep_the_meaning_that_they_had(folder: Path, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    other, latest = Path(shutil.copytree(folder, tmp_path / "other" / "model")), tmp_path / "latest"
    (other / "chat_template.jinja").write_text("sat")
    latest.symlink_to(folder)
    monkeypatch.chdir(tmp_path)
    models = [fuse8.LanguageModel(path, target="cpu") for path in ("model", latest)]
    weights = fuse8.load_tensors(latest)
    monkeypatch.chdir(other.parent)
    latest.unlink()
    latest.symlink_to(other)
    models.append(fuse8.LanguageModel(folder, target="cpu", weights=weights))
    for model in models:
        assert "cat" in model.tokenizer.render_chat([{"role": "user", "content": "cat"}])


def test_new_weights_empty_the_cache(folder: Path) -> None:
    model, name = fuse8.LanguageModel(folder, target="cpu", defines={"page_size": 2}), "model.embed_tokens.weight"
    assert name in model.instance
    assert "absent" not in model.instance
    model.logits([5, 6, 7])
    negated = {name: -model.instance.weights.tensors[name].numpy()}
    model.instance.weights.update(negated)
    fresh = fuse8.LanguageModel(folder, target="cpu", weights=negated)
    assert model.logits([5, 6, 7]).tolist() == fresh.logits([5, 6, 7]).tolist()


def test_weights_from_the_folder_of_another_model_are_refused(folder: Path, tmp_path: Path) -> None:
    other = shutil.copytree(folder, tmp_path / "other")
    config = json.loads((folder / "config.json").read_text())
    (other / "config.json").write_text(json.dumps({**config, "rope_theta": 100}))
    weights = fuse8.load_tensors(other)
    with pytest.raises(fuse8.TensorError, match=r"theta is 100\.0 there"):
        fuse8.LanguageModel(folder, weights=weights, target="cpu")
    plan = fuse8.compile(folder, target="cpu")
    with pytest.raises(fuse8.TensorError, match="describes another model"):
        fuse8.Instance(plan, {**weights})
    fuse8.Instance(plan, fuse8.load_tensors(other / "model.safetensors"))
    fuse8.Instance(plan, {**fuse8.load_tensors(folder), "model.norm.weight": weights["model.norm.weight"]})


def test_the_weights_of_a_folder_bring_its_generation_config(folder: Path, tmp_path: Path) -> None:
    other = shutil.copytree(folder, tmp_path / "other")
    (other / "generation_config.json").write_text('{"eos_token_id": [3, 4]}')
    weights = fuse8.load_tensors(other)
    assert fuse8.LanguageModel(folder, weights=dict(weights), target="cpu").end_tokens == [3, 4]
    weights = {"model.norm.weight": weights["model.norm.weight"]}
    assert fuse8.LanguageModel(folder, weights=weights, target="cpu").end_tokens == [1]


def test_a_step_of_a_folders_plan_keeps_to_its_context_limit(folder: Path) -> None:
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "max_position_embeddings": 4}))
    plan = fuse8.compile(folder, mode="serve", target="cpu", defines={"max_length": 16})
    lists = {"input_ids": [5] * 5, "positions": range(5), "offsets": [0, 5], "pages": [[0]], "logit_rows": [4]}
    step = {name: np.array(each, np.int32) for name, each in lists.items()}
    with pytest.raises(fuse8.DataError, match="the model's limit is 4"):
        fuse8.Instance(plan, fuse8.load_tensors(folder)).forward(step)
    fuse8.Instance(plan, fuse8.load_tensors(folder), context_limit=5).forward(step)


def test_the_context_limit_holds_at_any_length_of_the_cache(folder: Path) -> None:
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "max_position_embeddings": 4}))
    model = fuse8.LanguageModel(folder, target="cpu", defines={"max_length": 21})
    assert model.max_length == 4
    assert len(list(model.generate_ids([5, 7, 9], max_new_tokens=2, end_tokens=()))) == 2
    with pytest.raises(fuse8.DataError, match="5 tokens pass the model's limit of 4"):
        list(model.generate_ids([5, 7, 9], max_new_tokens=3, end_tokens=()))
    assert fuse8.LanguageModel(folder, target="cpu", context_limit=5).logits([5] * 5).shape == (16,)


def test_bad_prompts_are_refused(folder: Path) -> None:
    model = fuse8.LanguageModel(folder, target="cpu", defines={"max_length": 16})
    before = model.logits([5, 6])
    for prompt, message in (([], "empty"), ([5] * 17, "cache is full"), ([5, 99], "99"), ([2**40], "out of range")):
        with pytest.raises(fuse8.DataError, match=message):
            next(model.generate_ids(prompt))
    with pytest.raises(fuse8.OptionError):
        model.generate("the", top_p=0)
    with pytest.raises(TypeError, match="integer"):
        model.logits([5.7])  # type: ignore[list-item]
    with pytest.raises(TypeError, match="a chat message must be a dict"):
        model.generate(["the cat", "a dog"])  # type: ignore[list-item]
    assert np.array_equal(model.logits([5, 6]), before)


def test_draws_match_the_command(folder: Path) -> None:
    (folder / "generation_config.json").write_text('{"repetition_penalty": 3.0, "suppress_tokens": [1]}')
    keywords: Any = {"temperature": 4, "top_k": 9, "top_p": 0.9, "min_p": 0.05, "frequency_penalty": 0.5, "seed": 7}
    options = ["--target=cpu", *(f"--{name.replace('_', '-')}={value}" for name, value in keywords.items())]
    expected = [int(word) for word in output_of(COMMAND, "generate", folder, "--prompt", "5,7", *options).split()]
    model = fuse8.LanguageModel(folder, target="cpu")
    assert len(expected) == 128
    assert list(model.generate_ids([5, 7], **keywords)) == expected
    command = [sys.executable, "-m", "fuse8", "generate", str(folder), *options]
    text = subprocess.check_output(command, input=b"\xef\xbb\xbfthe\r\ncat\r\n").decode()
    assert "the cat" + text == model.tokenizer.decode([5, 7, *expected]) + "\n"
    assert list(model.generate_ids([5], max_new_tokens=2, logit_bias={1: 2e3, 8: 1e3})) == [8, 8]


def test_the_command_takes_each_compile_option_and_one_prompt(folder: Path) -> None:
    command = [sys.executable, "-m", "fuse8", "generate", str(folder), "--prompt", "the cat", "--generate=1"]
    usage = output_of(*command, "--help")
    assert [each.name for each in fuse8.compile_options().values() if each.flag not in usage] == ["mode"]
    options = ["--target=cpu", "--recipe=tensorwise", "--fp8-format=hif8", "-D", "tokens=2"]
    assert "tensorwise" in subprocess.run([*command, *options], capture_output=True, text=True, check=True).stderr
    for words, message in ((["--fp8-format=hif8"], "no effect"), (["--prompt", "sat"], "only once")):
        outcome = subprocess.run([*command, *words], capture_output=True, text=True, check=False)
        assert outcome.returncode
        assert message in outcome.stderr


def test_the_folders_own_defaults_are_named_or_followed(folder: Path) -> None:
    (folder / "generation_config.json").write_text('{"do_sample": true, "temperature": 9.0, "max_new_tokens": 7}')
    model = fuse8.LanguageModel(folder, target="cpu")
    with pytest.warns(UserWarning, match="do_sample"):
        greedy = model.generate("the", max_new_tokens=7)
    assert greedy == model.generate("the", max_new_tokens=7, temperature=0)
    drawn = fuse8.LanguageModel(folder, target="cpu", generation_config="all").generate("the", seed=1)
    assert drawn == model.generate("the", max_new_tokens=7, temperature=9, seed=1) != greedy


def test_no_keyword_is_dropped(folder: Path) -> None:
    model = fuse8.LanguageModel(folder, target="cpu")
    cases: list[tuple[str, Any]] = [("end_tokens", ["."]), ("end_tokens", "."), ("end_tokens", 1), ("num_beams", 2)]
    cases += [("top_p", 0.5), ("top_k", 1.5), ("temperature", -1), ("temperature", "1"), ("seed", -1)]
    cases += [("max_new_tokens", -1), ("repetition_penalty", 0), ("logit_bias", {"5": 1.0})]
    for name, value in cases:
        with pytest.raises((TypeError, fuse8.OptionError), match=name):
            model.generate_ids([5], **{name: value})
    with pytest.raises(fuse8.OptionError, match="end token 16"):
        model.generate_ids([5], end_tokens=[16])
    with pytest.raises(fuse8.OptionError, match="enable_thinking"):
        model.tokenizer.render_chat([{"role": "user", "content": "a"}], enable_thinking=False)
    assert model.generate("the", max_new_tokens=0) == ""


def test_chat_goes_through_the_template(folder: Path) -> None:
    model, messages = fuse8.LanguageModel(folder, target="cpu"), [{"role": "user", "content": "a dog"}]
    assert model.tokenizer.render_chat(messages) == "<s> user a dog </s> assistant"
    expected = model.tokenizer.decode(model.generate_ids([0, 3, 6, 8, 1, 4], max_new_tokens=5))
    assert model.generate(messages, max_new_tokens=5) == expected
    with pytest.raises(fuse8.DataError, match="no tools"):
        model.generate([{"role": "tool", "content": ""}])
    with pytest.raises(TypeError, match="each of tools must be a dict"):
        model.tokenizer.render_chat(messages, tools=[print])


def test_a_token_file_trains(folder: Path, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    text, records, tokens = tmp_path / "a.txt", tmp_path / "b.jsonl", tmp_path / "tokens.npy"
    text.write_bytes(b"\xef\xbb\xbf" + b"the cat\r\n" * 200)
    records.write_text('{"text": "a dog"}\n\n{"text": "tree"}')
    expected = [5, 7] * 200 + [1, 6, 8, 1, 14, 1]
    assert "406 tokens" in output_of(sys.executable, "-m", "fuse8", "tokenize", folder, text, records, "-o", tokens)
    assert np.load(tokens).tolist() == expected
    monkeypatch.setattr(token_file, "PIECE_CHARACTERS", 100)
    assert fuse8.write_token_file(fuse8.Tokenizer(folder), [text, records], tokens) == len(expected)
    assert np.load(tokens).tolist() == expected
    options = ("--steps", 2, "--target", "cpu", "-D", "seq=8")
    output_of(COMMAND, "train", folder, "--data", tokens, *options, "-o", tmp_path / "tuned")
    assert fuse8.LanguageModel(tmp_path / "tuned" / "model", target="cpu").tokenizer.encode("a dog") == [6, 8]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "no text"),
        ("a.txt", "the".encode("utf-16"), "not UTF-8"),
        ("a.jsonl", b'{"text": "a"}\n[]', "a.jsonl:2"),
        ("a.jsonl", b'{"text": "a \\ud800"}', "a.jsonl:1 holds half"),
        ("a.txt", "the".encode("utf-16-le"), "NUL"),
        ("a.txt", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("a.jsonl.1", b'\n{"text": "a"}\n', "looks like JSON"),
        ("a.txt", b'[\n  {\n    "text": "a"\n  }\n]', "looks like JSON"),
        ("a", b'["the cat", "a dog"]', "looks like JSON"),
        ("a.json", b'[{"text": "a"}]', "a.json:1"),
    ],
)
def test_bad_text_leaves_the_old_token_file(
    folder: Path, tmp_path: Path, name: str, content: bytes, message: str
) -> None:
    (tmp_path / name).write_bytes(content)
    np.save(tmp_path / "tokens.npy", [1, 2])
    with pytest.raises(fuse8.Error, match=message):
        fuse8.write_token_file(fuse8.Tokenizer(folder), tmp_path / name, tmp_path / "tokens.npy")
    assert [np.load(path).tolist() for path in tmp_path.glob("tokens*")] == [[1, 2]]


def test_json_lines_are_known_by_their_ending_or_their_format(folder: Path, tmp_path: Path) -> None:
    tokenizer, tokens = fuse8.Tokenizer(folder), tmp_path / "tokens"

    def tokenize(name: str, format: str | None = None) -> Any:
        (tmp_path / name).write_text('\ufeff{"text": "a dog"}\r\n{"id": 2, "text": "tree"}')
        fuse8.write_token_file(tokenizer, tmp_path / name, tokens, format=format)
        return np.load(tokens).tolist()

    for name, format in (("A.JSONL", None), ("a.NdJson", None), ("a.json", None), ("a.txt", "jsonl")):
        assert tokenize(name, format) == [6, 8, 1, 14, 1]
    assert tokenize("a.jsonl", "text") == [2] * 7 + [1]
    (tmp_path / "notes").write_text("[1] the cat")
    assert fuse8.write_token_file(tokenizer, tmp_path / "notes", tokens) == 4


def test_a_token_file_replaces_only_a_file_that_is_no_input(folder: Path, tmp_path: Path) -> None:
    tokenizer, text, pipe, link = fuse8.Tokenizer(folder), tmp_path / "a.txt", tmp_path / "pipe", tmp_path / "link"
    text.write_text("the cat")
    os.mkfifo(pipe)
    for output, message in ((text, "would destroy"), (pipe, "not a regular file"), (text / "x", "cannot write")):
        with pytest.raises(fuse8.Error, match=message):
            fuse8.write_token_file(tokenizer, text, output)
    os.link(folder / "tokenizer_config.json", tmp_path / "twin")
    (tmp_path / "checkpoint.safetensors").write_text("weights")
    for _ in range(2):
        fuse8.write_token_file(tokenizer, text, folder / "earlier.bin")
    for name, array in (("floats", np.ones((2, 3))), ("objects", np.array([None]))):
        np.save(tmp_path / name, array)
    arrays = list(tmp_path.glob("*.npy"))
    for output in (folder / "tokenizer.json", tmp_path / "twin", tmp_path / "checkpoint.safetensors", *arrays):
        with pytest.raises(fuse8.ArgumentError, match="would destroy"):
            fuse8.write_token_file(tokenizer, text, output)
    assert text.read_text() == "the cat" and pipe.is_fifo()
    link.symlink_to("tokens.npy")
    fuse8.write_token_file(tokenizer, text, link)
    assert link.is_symlink() and np.load(tmp_path / "tokens.npy").tolist() == [5, 7, 1]
