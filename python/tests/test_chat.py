"""fuse8 chat, how the command finds the package, and the context that a model gets."""

import argparse
import json
import os
import pty
import select
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import Mock

import pytest
from conftest import COMMAND

import fuse8
from fuse8._commands import context
from fuse8._commands import model as opening
from fuse8._commands.chat import add_arguments
from fuse8.plan import outline

ENDLESS = {"suppress_tokens": [0, 1, 2]}


def configure(path: Path, **settings: object) -> None:
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | settings))


@pytest.fixture(autouse=True)
def never_ends_a_reply(folder: Path) -> None:
    configure(folder / "generation_config.json", **ENDLESS)
    configure(folder / "config.json", max_position_embeddings=4096)


def chat(model: Path, lines: str, *options: object, status: int = 0) -> subprocess.CompletedProcess[str]:
    words = [*map(str, (COMMAND, "chat", model, *options))]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    outcome = subprocess.run(words, input=lines, env=environment, capture_output=True, text=True, check=False)
    assert outcome.returncode == status, outcome.stderr
    return outcome


def reply(folder: Path, *texts: str, system: str | None = None, **sampling: Any) -> str:
    messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    opening = [{"role": "system", "content": system}] if system else []
    model = fuse8.LanguageModel(folder, target="cpu", generation_config="all")
    return model.generate([*opening, *messages], **{"max_new_tokens": 6, **sampling})


def test_each_line_of_a_pipe_is_answered_after_those_before(folder: Path) -> None:
    first = reply(folder, "the cat", system="tree")
    second, alone = reply(folder, "the cat", first, "a dog", system="tree"), reply(folder, "a dog", system="tree")
    assert second != alone
    outcome = chat(folder, "the cat\n\na dog\r\n/clear\na dog\n/exit\nmat\n", "--system", "tree", "--generate", 6)
    assert outcome.stdout.splitlines() == [first, second, alone]
    assert "context: 4,096 tokens, in a cache of 4,096 (1 MiB)" in outcome.stderr
    assert "cut off at its limit" in outcome.stderr


def test_longrope_gets_the_whole_context(folder: Path) -> None:
    config = json.loads((folder / "config.json").read_text())
    ones = [1.0] * (config.get("head_dim", config["hidden_size"] // config["num_attention_heads"]) // 2)
    rope = {"rope_type": "longrope", "short_factor": ones, "long_factor": ones}
    configure(folder / "config.json", rope_parameters=rope | {"original_max_position_embeddings": 64})
    outcome = chat(folder, "the cat", "--generate", 6)
    assert "context: 4,096 tokens, in a cache" in outcome.stderr


def test_end_tokens_are_gathered_from_every_option(folder: Path) -> None:
    ids = ",".join(map(str, range(3, 16)))
    short = chat(folder, "the cat", "--generate", 6, "--end-token", ids, "--end-token", 2)
    assert short.stdout == "\n" and "cut off" not in short.stderr
    assert "is both none and 2" in chat(folder, "", "--end-token", "none", "--end-token", 2, status=2).stderr


def test_the_folder_says_how_to_sample(folder: Path) -> None:
    configure(folder / "generation_config.json", do_sample=True, temperature=9.0, top_p=0.9, max_new_tokens=6)
    outcome = chat(folder, "the cat", "--seed", 3, "--top-k", 0)
    assert "sampling: temperature 9, top_p 0.9, max_new_tokens 6\n" in outcome.stderr
    assert outcome.stdout == reply(folder, "the cat", seed=3, top_k=0) + "\n" != reply(folder, "the cat", temperature=0)


def test_a_full_context_forgets_the_oldest_exchanges(folder: Path) -> None:
    outcome = chat(folder, "the cat\na dog\nmat\n", "--generate", 6, "-D", "max_length=32")
    assert "32 tokens of the model's 4,096" in outcome.stderr
    assert outcome.stderr.count("forgets the oldest 2 of 2") == 1
    assert outcome.stdout.splitlines()[2] == reply(folder, "mat")
    outcome = chat(folder, "the cat\n" + "a " * 40, "--context-limit", 32, status=1)
    assert "cut off, since the context is full" in outcome.stderr
    assert "too long: it makes 44 tokens, and the context holds 32" in outcome.stderr


def test_a_spec_or_a_plan_chats_with_a_folder_of_weights(folder: Path, tmp_path: Path) -> None:
    plan = fuse8.compile(folder, mode="serve", target="cpu", defines={"max_length": 64})
    plan.save(tmp_path / "saved")
    (tmp_path / "open.f8").write_text(plan.info.spec)
    (tmp_path / "renamed.f8").write_text(plan.info.spec.replace("max_length", "span").replace("cache_tokens", "room"))
    for name, length in (("saved", "64"), ("open.f8", "4,096"), ("renamed.f8", "2,048")):
        options = () if name == "saved" else ("--fp8-recipe", "none")
        outcome = chat(tmp_path / name, "the cat", "--weights", folder, "--generate", 6, *options)
        assert f"context: {length} tokens" in outcome.stderr
        assert outcome.stdout == reply(folder, "the cat") + "\n"


def test_what_cannot_work_is_said_before_the_first_message(folder: Path) -> None:
    assert "temperature" in chat(folder, "", "--temperature", -1, status=2).stderr.splitlines()[-1]
    configure(folder / "tokenizer_config.json", chat_template=None)
    assert "no chat template" in chat(folder, "", status=1).stderr


def test_a_terminal_gets_prompts_and_no_control_characters(folder: Path) -> None:
    definition = json.loads((folder / "tokenizer.json").read_text())
    definition["model"]["vocab"]["\x1b]0;title\x07\x9b"] = definition["model"]["vocab"].pop("and")
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    configure(folder / "generation_config.json", suppress_tokens=[*range(15)])
    ours, theirs = pty.openpty()
    words = [COMMAND, "chat", folder, "--target", "cpu", "--context-limit", "100000"]
    environment = os.environ | {"TERM": "dumb"}
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would hand on SIG_IGN
    process = subprocess.Popen(words, stdin=theirs, stdout=theirs, stderr=theirs, env=environment)
    signal.signal(signal.SIGINT, inherited)
    os.close(theirs)

    def read_until(ending: bytes) -> bytes:
        seen = b""
        while ending not in seen:
            assert select.select([ours], [], [], 60)[0], seen
            seen += os.read(ours, 4096)
        return seen

    try:
        read_until(b"\n> ")
        os.write(ours, b"the \\\n")
        read_until(b"\n. ")
        os.write(ours, b"cat\n")
        shown = read_until(rb"\x1b]0;title\x07\x9b")
        process.send_signal(signal.SIGINT)
        shown += read_until(b"\n> ")
        assert b"\x1b" not in shown
        assert b"cut off" not in shown
        os.write(ours, b"\x04")
        assert process.wait(60) == 0
    finally:
        process.kill()
        os.close(ours)


def test_the_command_finds_its_own_package_from_anywhere(folder: Path, tmp_path: Path) -> None:
    (tmp_path / "fuse8.py").write_text("raise SystemExit('the one in the working directory')")
    (tmp_path / "link").symlink_to(COMMAND)
    shutil.copy(COMMAND, tmp_path / "copy")
    expected = fuse8.LanguageModel(folder, target="cpu").generate("the cat", max_new_tokens=4) + "\n"
    for name, interpreter in (("link", ""), ("copy", sys.executable)):
        words = [tmp_path / name, "generate", folder, "--prompt", "the cat", "--generate", "4", "--target", "cpu"]
        environment = os.environ | {"PATH": str(tmp_path), "FUSE8_PYTHON": interpreter}
        assert subprocess.check_output(words, cwd=tmp_path, env=environment, text=True) == expected


@pytest.mark.parametrize(
    ("fitting", "given", "limit", "expected"),
    [
        (10**6, {}, 8192, (8192, 32768)),
        (10_007, {}, 8192, (8192, 10_000)),
        (5000, {}, 8192, (4992, 4992)),
        (0, {}, 8192, (2048, 2048)),
        (0, {}, 100, (100, 400)),
        (10**6, {}, None, (2048, 8192)),
        (5000, {"max_length": 16000}, 32768, (16000, 16000)),
        (10**6, {"cache_tokens": 1024}, 8192, (1024, 1024)),
    ],
)
@pytest.mark.parametrize("is_in_cgroup", [False, True])
def test_the_context_keeps_within_the_memory(
    folder: Path,
    monkeypatch: pytest.MonkeyPatch,
    is_in_cgroup: bool,
    fitting: int,
    given: dict[str, int],
    limit: int | None,
    expected: tuple[int, int],
) -> None:
    plan = fuse8.compile(folder, mode="serve", target="cpu", defines=given)
    params = sum(each.numpy().nbytes for each in fuse8.load_tensors(folder).values())
    token = 2 * 32 * 4  # keys and values of one layer, in f32
    free = max(params, plan.info.prepared_bytes) + plan.info.workspace_bytes + 2 * fitting * token
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=2**40 if is_in_cgroup else free))
    monkeypatch.setattr(
        "proclimits.get_memory_budget", lambda: SimpleNamespace(available=free) if is_in_cgroup else None
    )
    cache = context.Cache.of_outline(outline(folder, mode="serve", target="cpu", defines=given))
    assert cache and cache == context.Cache.of(plan)
    sizes = context.choose_sizes(cache, context.Room.of(plan), given, limit, sequences=4)
    assert (sizes["max_length"], sizes["cache_tokens"]) == expected


@pytest.mark.parametrize(("free", "compilations"), [(2**40, 1), (2**21, 2)])
def test_it_compiles_again_only_if_the_steps_leave_no_room(
    folder: Path, monkeypatch: pytest.MonkeyPatch, free: int, compilations: int
) -> None:
    monkeypatch.setattr(context, "_free_host_memory", lambda: free)
    monkeypatch.setattr(opening, "compile", counted := Mock(wraps=fuse8.compile))
    add_arguments(parser := argparse.ArgumentParser())
    model = opening.open_model_to_fit(parser.parse_args([str(folder), "--target", "cpu", "-D", "tokens=2048"]))
    assert (counted.call_count, model.max_length) == (compilations, 4096 // compilations)


def test_an_end_token_must_be_the_models(folder: Path) -> None:
    assert "--end-token 99 is not among the model's 16" in chat(folder, "", "--end-token", 99, status=2).stderr


def test_an_option_with_no_effect_is_named(folder: Path) -> None:
    assert "warning" not in chat(folder, "", "--system", "tree", "--seed", 1, "--temperature", 1, "--top-k", 3).stderr
    configure(folder / "tokenizer_config.json", chat_template="{{ messages[-1].content }}")
    options = ["--system=tree", "--seed=1", "--top-k=3", "--top-p=0.5", "--min-p=0.1", "--health"]
    others = ["--temperature=0", "--recipe=rowwise", "--fp8-margin=1", "--context-limit=99", "-D", "max_length=32"]
    log = chat(folder, "", *options, *others).stderr
    assert [each for each in options if f"{each.partition('=')[0]} has no effect" not in log] == []
    assert "the same without --fp8-margin" in log and "above the 32 tokens" in log


def test_the_top_k_that_a_sampling_folder_implies_is_named(folder: Path) -> None:
    assert "sampling: temperature 1\n" in chat(folder, "", "--temperature", 1).stderr
    configure(folder / "generation_config.json", do_sample=True)
    assert "sampling: temperature 1, top_k 50\n" in chat(folder, "").stderr


def test_a_file_of_the_model_is_not_taken_for_its_folder(folder: Path) -> None:
    assert "give the model's folder" in chat(folder / "model.safetensors", "", status=1).stderr
    with pytest.raises(fuse8.FileError, match="give the model's folder"):
        fuse8.Tokenizer(folder / "tokenizer.json")


@pytest.mark.parametrize("redirection", [">/dev/full", ">&-"])
def test_output_that_cannot_be_written_is_an_error_of_one_line(folder: Path, redirection: str) -> None:
    words = ["sh", "-c", f'"$@" {redirection}', "sh", COMMAND, "generate", folder, "--prompt", "cat", "--target", "cpu"]
    outcome = subprocess.run([*map(str, words)], capture_output=True, text=True, check=False)
    assert outcome.returncode == 1 and "Traceback" not in outcome.stderr
    assert outcome.stderr.splitlines()[-1].startswith("fuse8: error: ")
