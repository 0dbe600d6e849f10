"""From JSON Lines to examples, and `fuse8 train` on text."""

import csv
import json
import shutil
import struct
import subprocess
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from conftest import COMMAND

import fuse8

SPECIALS = ["<s>", "<end>", "<turn>", "<other>"]
MERGES = [("\n", "\n"), ("n", "o"), (" ", "no")]
TURNS = "{% for m in messages %}<turn>{{ m.role }}\n{{ CONTENT }}<end>\n{% endfor %}"
OPENING = "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
PLAIN = TURNS.replace("CONTENT", "m.content") + OPENING
FORGETS_REASONING = TURNS.replace("CONTENT", "m.content if loop.last else m.content.split('</think>')[-1]") + OPENING


def chat(*contents: str) -> list[dict[str, Any]]:
    return [{"role": ("user", "assistant")[at % 2], "content": each} for at, each in enumerate(contents)]


def tokenizer_with(folder: Path, template: str, prefix: bool = False) -> fuse8.Tokenizer:
    """A token for each character, and a few for pairs. `prefix` puts a space first, as SentencePiece does."""
    pieces = [*SPECIALS, "\n", *map(chr, range(32, 127)), *("".join(pair) for pair in MERGES)]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    definition = {
        "version": "1.0",
        "added_tokens": [{"id": at, "content": each, "special": True, **flags} for at, each in enumerate(SPECIALS)],
        "normalizer": {"type": "Prepend", "prepend": " "} if prefix else None,
        "model": {"type": "BPE", "vocab": {each: at for at, each in enumerate(pieces)}, "merges": MERGES},
    }
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<end>", "chat_template": template}))
    return fuse8.Tokenizer(folder)


def read_examples(path: Path) -> list[list[tuple[int, bool]]]:
    """As docs/formats.md describes the file."""
    data = path.read_bytes()
    _, _, _, count, size = struct.unpack_from("<8sIIQQ", data)
    ends = np.frombuffer(data, "<u8", 2 * count, 40 + 4 * size)[::2]
    examples = np.split(np.frombuffer(data, "<u4", size, 40), ends[:-1].astype(int))
    return [[(token % 2**31, token >= 2**31) for token in each.tolist()] for each in examples]


def examples_of(tokenizer: fuse8.Tokenizer, *records: object) -> list[str]:
    """With brackets around what is learned, and a bar after each token of several characters that is not special."""
    source, output = tokenizer.folder / "data.jsonl", tokenizer.folder / "data.f8data"
    source.write_text("".join(f"{each if isinstance(each, str) else json.dumps(each)}\n" for each in records))
    fuse8.write_example_file(tokenizer, source, output)

    def shown(token: int, is_learned: bool) -> str:
        text = tokenizer.token_bytes(token).decode()
        text += "|" * (len(text) > 1 and text not in SPECIALS)
        return f"[{text}]" if is_learned else text

    return ["".join(shown(*token) for token in each).replace("][", "") for each in read_examples(output)]


def test_every_answer_counts_with_its_end_token(tmp_path: Path) -> None:
    messages = chat("a", "b", "c <end>", "d", "unanswered")
    unweighted = [*chat("a"), {"role": "assistant", "content": "b", "weight": 0}, *chat("c", "d")]
    assert examples_of(
        tokenizer_with(tmp_path, PLAIN),
        {"messages": messages, "id": 7, "text": None},
        {"prompt": chat("a", "b", "c"), "completion": [{"role": "assistant", "content": [{"text": "d"}]}]},
        {"messages": unweighted},
        {"prompt": "a:", "completion": "b"},
        {"text": "abc"},
    ) == [
        "<turn>user\na<end>\n<turn>assistant\n[b<end>]\n<turn>user\nc <end><end>\n<turn>assistant\n[d<end>]",
        *["<turn>user\na<end>\n<turn>assistant\nb<end>\n<turn>user\nc<end>\n<turn>assistant\n[d<end>]"] * 2,
        "a:[b<end>]",
        "a[bc<end>]",
    ]
    assert [token for token, _ in read_examples(tmp_path / "data.f8data")[0]].count(1) == 4


def test_a_turn_that_the_template_rewrites_gets_an_example_of_its_own(tmp_path: Path) -> None:
    messages = chat("a", "b", "c", "hm</think>d", "e", "so</think>f")
    start = "<turn>user\na<end>\n<turn>assistant\n{}\n<turn>user\nc<end>\n<turn>assistant\n"
    assert examples_of(tokenizer_with(tmp_path, FORGETS_REASONING), {"messages": messages}) == [
        start.format("[b<end>]") + "[hm</think>d<end>]",
        start.format("b<end>") + "d<end>\n<turn>user\ne<end>\n<turn>assistant\n[so</think>f<end>]",
    ]


@pytest.mark.parametrize("prefix", [False, True])
def test_a_token_that_spans_the_boundary_is_divided(tmp_path: Path, prefix: bool) -> None:
    tokenizer, space = tokenizer_with(tmp_path, PLAIN, prefix), " " * prefix
    records = {"prompt": "a: ", "completion": "not"}, {"prompt": "a:", "completion": " not"}
    assert examples_of(tokenizer, *records) == [f"{space}a: [no|t<end>]", f"{space}a:[ no|t<end>]"]
    if not prefix:
        assert examples_of(tokenizer, {"messages": chat("a", "\nb")})[0].endswith("assistant\n[\nb<end>]")


def test_templates_that_open_or_end_an_answer_in_other_ways(tmp_path: Path) -> None:
    def example(template: str) -> str:
        return examples_of(tokenizer_with(tmp_path, template), {"messages": chat("a", "b")})[0]

    assert example(PLAIN.replace("assistant\n", "assistant\n<think>")).endswith("assistant\n[b<end>]")
    assert example("{% for m in messages %}{{ m.content }};{% endfor %}") == "a;[b;<end>]"
    assert example("{{ messages | length }}" + PLAIN) == "1<turn>user\na<end>\n<turn>assistant\n[b<end>]"
    with pytest.warns(UserWarning, match="ends answers with <other>, at which generation does not stop"):
        assert example(PLAIN.replace("<end>", "<other>")).endswith("assistant\n[b<other>]")
    with pytest.raises(fuse8.DataError, match=r"data\.jsonl:1: the chat template changes the earlier messages"):
        example("{{ messages | length }}{% for m in messages %}{{ m.content }}<end>{% endfor %}")


def test_tools_and_their_calls_reach_the_template(tmp_path: Path) -> None:
    content = "m.tool_calls[0].function.arguments.city if 'tool_calls' in m else m.content"
    tokenizer = tokenizer_with(tmp_path, "{{ tools[0].name }}{{ mood }}" + TURNS.replace("CONTENT", content) + OPENING)
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"arguments": '{"city": "Ulm"}'}}]}
    messages = [*chat("a"), call, {"role": "tool", "content": "wet", "tool_calls": None}, *chat("", "b")[1:]]
    record = {"messages": messages, "tools": '[{"name": "rain"}]', "chat_template_kwargs": {"mood": "!"}}
    assert examples_of(tokenizer, record) == [
        "rain!<turn>user\na<end>\n<turn>assistant\n[Ulm<end>]\n<turn>tool\nwet<end>\n<turn>assistant\n[b<end>]"
    ]
    with pytest.raises(fuse8.OptionError, match=r"data\.jsonl:1: .* makes no use of 'tools'"):
        examples_of(tokenizer_with(tmp_path, "{{ mood }}" + PLAIN), record)
    with pytest.raises(fuse8.DataError, match='leaves out the "tool_calls" of message 2'):
        examples_of(tokenizer_with(tmp_path, PLAIN), {"messages": messages})


def test_a_bad_line_is_named_and_nothing_is_written(tmp_path: Path) -> None:
    tokenizer = tokenizer_with(tmp_path, PLAIN)
    for record, words in [
        ('{"text": "a"', "it is not JSON"),
        ("[" * 100_000, "nested too deeply"),
        ([1], "a line must be an object"),
        ({"conversations": []}, 'its keys are "conversations"'),
        ({"text": ""}, "is empty"),
        ({"text": "\ud800"}, "lone surrogate"),
        ({"prompt": "a", "completion": " "}, "it has no answer"),
        ({"prompt": "a", "completion": chat("a")}, "must both be"),
        ({"messages": chat("a")}, "it has no answer"),
        ({"messages": chat("a", "")}, "message 2 is an empty answer"),
        ({"messages": "a"}, "must be a list"),
        ({"messages": [{"from": "human"}]}, 'with a "role"'),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, 'the "content" of a message'),
        ({"messages": chat("a", "b"), "tools": [1]}, '"tools" must be a list of objects'),
        ({"messages": chat("a", "b"), "chat_template_kwargs": {"messages": 1}}, "chat_template_kwargs"),
    ]:
        with pytest.raises(fuse8.Error, match=rf"data\.jsonl:3: .*{words}"):
            examples_of(tokenizer, {"text": "ab"}, "", record)
    (tmp_path / "data.jsonl").write_bytes(b'{"text": "a"}\n{"text": "\xe9"}\n')
    with pytest.raises(fuse8.FormatError, match="not UTF-8 text at line 2"):
        fuse8.write_example_file(tokenizer, tmp_path / "data.jsonl", tmp_path / "data.f8data")
    with pytest.raises(fuse8.ArgumentError, match="would destroy"):
        fuse8.write_example_file(tokenizer, tmp_path / "data.jsonl", tmp_path / "data.jsonl")
    assert not [*tmp_path.glob("*.f8data*")]


# ---- The command

CHATS = [{"messages": chat("the cat", "sat on the mat")}, {"messages": chat("a dog", "ran", "and", "sat under a tree")}]
LINES = "".join(json.dumps(each) + "\n" for each in CHATS)


def run(folder: Path, words: str, *launcher: str) -> subprocess.CompletedProcess[str]:
    options = ["--target", "cpu", "--threads", "1"] if words.startswith(("train", "generate")) else []
    return subprocess.run(
        [*launcher, COMMAND, *words.split(), *options], cwd=folder.parent, text=True, capture_output=True
    )


def test_chats_are_learned_and_a_changed_file_is_named(folder: Path) -> None:
    data = folder.with_name("chats.jsonl")
    data.write_text(LINES)
    train = "train model --data chats.jsonl --lr 0.02 -D batch=1 -o run --resume --epochs"
    assert "2 examples have 26 tokens, of which 12 count in the loss" in run(folder, f"{train} 40").stderr
    assert "Tokenizing" not in run(folder, f"{train} 41").stderr
    model = fuse8.LanguageModel(folder.with_name("run") / "model", target="cpu")
    assert model.tokenizer.decode(model.generate_ids(model.tokenizer.encode_chat(chat("the cat")))) == "sat on the mat"
    data.write_text(LINES.replace("ran", "sat"))
    assert "and chats.jsonl is now 2 examples" in run(folder, f"{train} 42").stderr


def test_every_way_to_the_same_tokens_gives_the_same_run(folder: Path) -> None:
    def log_of(data: str) -> list[list[str]]:
        result = run(folder, f"train model --data {data} --steps 2 -D seq=16 -o run-{data}")
        assert result.returncode == 0, result.stderr
        return [row[:8] for row in csv.reader((folder.parent / f"run-{data}/log.csv").read_text().splitlines())]

    folder.with_name("chats.jsonl").write_text(LINES)
    folder.with_name("SAVED.JSON").write_text(LINES.replace("\n", "\n \n").strip(), "utf-8-sig", newline="\r\n")
    folder.with_name("book.txt").write_text("the cat sat on the mat and a dog ran under the tree " * 4)
    assert "2 examples" in run(folder, "tokenize model chats.jsonl -o chats.f8data").stdout
    assert ".f8data can mark" in run(folder, "tokenize model chats.jsonl -o chats.npy").stderr
    run(folder, "tokenize model book.txt -o book.npy")
    assert log_of("chats.f8data") == log_of("SAVED.JSON") != log_of("book.txt") == log_of("book.npy")


def test_ranks_tokenize_once_and_never_into_a_folder_of_other_files(folder: Path) -> None:
    folder.with_name("chats.jsonl").write_text(LINES)
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--mca", "btl", "self,vader", "-n", "2"]
    result = run(folder, "train model --data chats.jsonl --dp 2 -o run", *mpirun)
    assert (result.returncode, result.stderr.count("Tokenizing")) == (0, 1), result.stderr
    assert "and no run" in run(folder, "train model --data chats.jsonl -o model").stderr
    assert not (folder / "prepared").exists()


def test_examples_of_another_vocabulary_are_refused(folder: Path) -> None:
    folder.with_name("chats.jsonl").write_text(LINES)
    run(folder, "tokenize model chats.jsonl -o chats.f8data")
    shutil.copytree(folder, folder.with_name("first"))
    definition = json.loads((folder / "tokenizer.json").read_text())
    (folder / "tokenizer.json").write_text(json.dumps(definition, indent=1, sort_keys=True))
    assert run(folder, "train model --data chats.f8data --steps 1 -o rewritten").returncode == 0
    vocabulary = definition["model"]["vocab"]
    vocabulary["cat"], vocabulary["dog"] = vocabulary["dog"], vocabulary["cat"]
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    for data in ("chats.f8data", "chats.jsonl --validation chats.f8data"):
        refusal = run(folder, f"train model --data {data} -o run").stderr
        assert "chats.f8data was made with another vocabulary than that of model/tokenizer.json" in refusal
    result = run(folder, "train model --data chats.f8data --tokenizer first --steps 1 -o named")
    assert (result.returncode, "warning" in result.stderr) == (0, False), result.stderr


def test_a_unigram_vocabulary_is_checked_too(folder: Path) -> None:
    def write_tokenizer(*pieces: str) -> None:
        model = {"type": "Unigram", "unk_id": 0, "vocab": [[each, -1.0] for each in pieces]}
        (folder.with_name("unigram") / "tokenizer.json").write_text(json.dumps({"added_tokens": [], "model": model}))

    folder.with_name("unigram").mkdir()
    (folder.with_name("unigram") / "tokenizer_config.json").write_text('{"eos_token": "."}')
    folder.with_name("text.jsonl").write_text('{"text": "aaa"}')
    write_tokenizer("?", ".", "a", "é", "\0")
    run(folder, "tokenize unigram text.jsonl -o text.f8data")
    train = "train model --data text.f8data --tokenizer unigram -o"
    assert (result := run(folder, f"{train} same")).returncode == 0, result.stderr
    write_tokenizer("?", ".", "é", "a", "\0")
    assert "another vocabulary" in run(folder, f"{train} other").stderr
