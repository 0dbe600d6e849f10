"""Generation, chat templates and token files."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest

import fuse8
from fuse8 import token_file
from fuse8.generation import sample

COMMAND = Path(sysconfig.get_path("scripts")) / "fuse8"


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


def test_interleaved_generators_do_not_share_a_cache(folder: Path) -> None:
    model, prompts = fuse8.LanguageModel(folder, target="cpu"), ([5, 7, 9], [5, 8])
    generators = [
        model.generate_ids(each, max_new_tokens=6, temperature=1, seed=1, end_tokens=()) for each in prompts * 2
    ]
    apart = [tuple(generator) for generator in generators[:2]]
    assert list(zip(*generators[2:], strict=True)) == list(zip(*apart, strict=True))


def test_new_weights_empty_the_cache(folder: Path) -> None:
    model, name = fuse8.LanguageModel(folder, target="cpu"), "model.embed_tokens.weight"
    assert name in model.instance
    assert "absent" not in model.instance
    model.logits([5, 6, 7])
    negated = {name: -model.instance.weights.tensors[name].numpy()}
    model.instance.weights.update(negated)
    fresh = fuse8.LanguageModel(folder, target="cpu", weights=negated)
    assert model.logits([5, 6, 7]).tolist() == fresh.logits([5, 6, 7]).tolist()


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


def test_sampling_draws_from_the_nucleus() -> None:
    random, logits = np.random.default_rng(0), np.log(np.array([0.1, 0.5, 0.1, 0.3]))
    counts = np.bincount([sample(logits, 1, 0.75, random) for _ in range(1000)], minlength=4)
    assert counts[0] == counts[2] == 0
    assert abs(counts[1] - 625) < 4 * 15.3  # standard deviations of that binomial


def test_chat_goes_through_the_template(folder: Path) -> None:
    model, messages = fuse8.LanguageModel(folder, target="cpu"), [{"role": "user", "content": "a dog"}]
    assert model.tokenizer.render_chat(messages) == "<s> user a dog </s> assistant"
    expected = model.tokenizer.decode(model.generate_ids([0, 3, 6, 8, 1, 4], max_new_tokens=5))
    assert model.generate(messages, max_new_tokens=5) == expected
    with pytest.raises(fuse8.DataError, match="no tools"):
        model.generate([{"role": "tool", "content": ""}])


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
    ],
)
def test_bad_text_leaves_the_old_token_file(
    folder: Path, tmp_path: Path, name: str, content: bytes, message: str
) -> None:
    (tmp_path / name).write_bytes(content)
    (tmp_path / "tokens.npy").write_text("old")
    with pytest.raises(fuse8.Error, match=message):
        fuse8.write_token_file(fuse8.Tokenizer(folder), tmp_path / name, tmp_path / "tokens.npy")
    assert [path.read_text() for path in tmp_path.glob("tokens*")] == ["old"]


def test_a_token_file_replaces_only_a_file_that_is_no_input(folder: Path, tmp_path: Path) -> None:
    tokenizer, text, pipe, link = fuse8.Tokenizer(folder), tmp_path / "a.txt", tmp_path / "pipe", tmp_path / "link"
    text.write_text("the cat")
    os.mkfifo(pipe)
    for output, message in ((text, "would destroy"), (pipe, "not a regular file"), (text / "x", "cannot write")):
        with pytest.raises(fuse8.Error, match=message):
            fuse8.write_token_file(tokenizer, text, output)
    assert text.read_text() == "the cat" and pipe.is_fifo()
    link.symlink_to("tokens.npy")
    fuse8.write_token_file(tokenizer, text, link)
    assert link.is_symlink() and np.load(tmp_path / "tokens.npy").tolist() == [5, 7, 1]
