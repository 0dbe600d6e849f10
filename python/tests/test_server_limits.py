"""What the server refuses, and how it bears clients that leave, signals and failures."""

import contextlib
import io
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from serving import CHAT, HELLO, TEXT, Client, eventually, open_model, reply_to, served

import fuse8
from fuse8._commands import main

LONG = {"prompt": "the", "max_tokens": 30_000, "ignore_eos": True}


def slow_model(folder: Path, monkeypatch: pytest.MonkeyPatch) -> fuse8.LanguageModel:
    """It takes minutes for LONG."""
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": 32768}))
    model = open_model(folder, max_length=32768, cache_tokens=32768)
    step = model.engine.step
    monkeypatch.setattr(model.engine, "step", lambda: time.sleep(0.005) or step())
    return model


def test_a_bad_parameter_is_refused_by_name(folder: Path) -> None:
    image = {"type": "image_url", "image_url": {"url": "data:,"}}
    bad_for_both: dict[str, list[Any]] = {
        "tools": [[{"type": "function", "function": {"name": "f"}}]],
        "tool_choice": ["required"],
        "best_of": [2],
        "suffix": ["end"],
        "store": [True],
        "temprature": [1],
        "temperature": [-1, "1", True, 10**400],
        "top_p": [1.5],
        "top_k": [-2, 2**31, 1.5],
        "n": [0, 129],
        "seed": [2**64],
        "stop": ["", [1], ["a"] * 33],
        "max_tokens": [-1, 10**30],
        "min_tokens": [5],
        "frequency_penalty": [3],
        "repetition_penalty": [0],
        "logit_bias": [{"16": 1}, {"x": 1}, {"1": 101}, []],
        "stream": ["yes"],
        "stream_options": [{"other": 1}, 1],
        "response_format": [
            {"type": "xml"},
            {"type": "json_schema"},
            {"type": "json_object"},
        ],  # whole words make no JSON
    }
    bad_for_chat: dict[str, list[Any]] = {
        "messages": [None, [], "hi", ["hi"], [{"role": "user"}], [{"role": "tool", "content": "a"}]],
        "top_logprobs": [1, 21],
        "echo": [True],
        "chat_template_kwargs": [{"messages": True}, {"tools": True}, {"unused": True}, {"a": "b"}],
    }
    bad_for_chat["messages"] += [[{"role": "user", "content": content}] for content in ([image], 3, "cat " * 2000)]
    bad_for_text = {"prompt": [None, "", [], [[]], [16], [-1], [2**70], [1, "a"], [True], [5] * 125], "logprobs": [21]}
    with served(open_model(folder)) as client:
        for path, good, bad in ((CHAT, {"messages": HELLO}, bad_for_chat), (TEXT, {"prompt": "the"}, bad_for_text)):
            good = {**good, "max_tokens": 4}
            for name, values in (bad_for_both | bad).items():
                for value in values:
                    status, reply = client.ask(path, good | {name: value})
                    assert status == 400, (name, value)
                    assert re.match(rf"{name}\b", reply["error"]["param"]), reply
                    assert reply["error"]["type"] == "invalid_request_error"
            idle = {"user": "me", "tools": [], "tool_choice": "none", "best_of": 1, "suffix": None, "logit_bias": {}}
            assert client.ok(path, **good, **idle)["choices"] == client.ok(path, **good)["choices"]
        assert client.ask(TEXT, {"prompt": [5] * 128})[1]["error"]["code"] == "context_length_exceeded"
        assert client.ok(TEXT, prompt=[5] * 124, max_tokens=4, ignore_eos=True)["usage"]["total_tokens"] == 128
        assert client.ok(TEXT, prompt=[5] * 128, max_tokens=0, echo=True, logprobs=0)["usage"]["total_tokens"] == 128


def test_a_malformed_request_gets_an_error_in_openai_s_form(folder: Path) -> None:
    bodies = [
        b"",
        b"{",
        b"[]",
        b"null",
        b'{"prompt": "\xff"}',
        b'{"prompt": "\\ud800"}',
        b'{"\\udc00": 1}',
        b"[" * 9000,
    ]
    bodies += [
        b'{"prompt": "a", "temperature": %b}' % number for number in (b"NaN", b"Infinity", b"1e999", b"9" * 5000)
    ]
    with served(open_model(folder), max_body_bytes=10_000) as client:
        outcomes = [(400, client.ask(TEXT, body)) for body in bodies]
        outcomes += [
            (413, client.ask(TEXT, {"prompt": "a" * 10_000})),
            (413, client.ask(TEXT, iter([b" " * 10_001]))),  # in chunks, with no length
            (415, client.ask(TEXT, {"prompt": "a"}, Content_Type="text/plain")),
            (403, client.ask("/v1/models", Host="localhost.example.com:8000")),
            (404, client.ask("/v1/embeddings", {"input": "a"})),
            (404, client.ask("/v1/models/%ff")),
            (405, client.ask(TEXT)),
            (400, client.ask(TEXT, {"prompt": ["a"] * 3, "n": 100})),
        ]
        for expected, (status, reply) in outcomes:
            assert (status, [*reply["error"]]) == (expected, ["message", "type", "param", "code"]), reply
        assert [client.ask("/v1/models", Host=host)[0] for host in ("[::1]:80", "LOCALHOST", "127.0.0.2:1")] == [
            200
        ] * 3


def test_a_key_guards_all_but_health(folder: Path) -> None:
    with served(open_model(folder), api_key="secret") as client:
        for path, body in ((TEXT, {"prompt": "the"}), ("/v1/models", None), ("/metrics", None)):
            for wrong in ("", "secret", "Bearer", "Bearer secre", "Bearer secrets", "Basic secret", "Bearer sécret"):
                status, reply = client.ask(path, body, Authorization=wrong)
                assert (status, reply["error"]["code"]) == (401, "invalid_api_key")
            assert client.ask(path, body, Authorization="Bearer secret", Host="example.com")[0] == 200
        assert client.ask("/health") == (200, {"status": "ok"})
        client.ask("/absent", Authorization="Bearer secret")
        metrics = client.ask("/metrics", Authorization="Bearer secret")[1]
        for path, status, count in ((TEXT, 401, 7), (TEXT, 200, 1), ("other", 401, 14), ("other", 404, 1)):
            assert f'fuse8_requests_total{{path="{path}",status="{status}"}} {count}.0' in metrics


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_frees_its_pages_and_its_place(
    folder: Path, monkeypatch: pytest.MonkeyPatch, stream: bool
) -> None:
    with served(slow_model(folder, monkeypatch), max_queue=2) as client:
        connection = client.send(TEXT, LONG | {"n": 2, "stream": stream})
        eventually(lambda: client.metric("fuse8_running_sequences") == 2)
        assert client.metric("fuse8_cache_used_pages") >= 2
        status, reply = client.ask(TEXT, {"prompt": "the"})
        assert (status, reply["error"]["code"]) == (429, "rate_limit_exceeded")
        connection.close()
        eventually(lambda: client.metric("fuse8_cache_used_pages") == 0)
        assert client.metric('fuse8_finished_sequences_total{reason="cancelled"}') == 2
        assert client.ok(TEXT, **LONG, n=2, logit_bias={7: 100}, stop="cat cat cat")["usage"]["completion_tokens"] == 6
        eventually(lambda: client.metric("fuse8_cache_used_pages") == 0)


def test_an_overflow_fails_only_its_request(folder: Path) -> None:
    weights = {name: np.array(each.numpy()) for name, each in fuse8.load_tensors(folder).items()}
    weights["model.embed_tokens.weight"][15] = np.inf
    fuse8.save_tensors(weights, folder / "model.safetensors")
    with served(open_model(folder)) as client:
        status, reply = client.ask(TEXT, {"prompt": [[5], [15]]})
        assert (status, reply["error"]["type"]) == (500, "server_error")
        assert client.ok(TEXT, prompt=[5], max_tokens=1)["usage"]["completion_tokens"] == 1
        assert client.ask("/health")[0] == 200


def test_a_failed_engine_fails_requests_and_health(folder: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    def fail() -> None:
        raise fuse8.DeviceError("the GPU is lost")

    model = slow_model(folder, monkeypatch)
    with served(model) as client:
        whole, streamed = client.send(TEXT, LONG), client.send(TEXT, LONG | {"stream": True})
        eventually(lambda: client.metric("fuse8_running_sequences") == 2)
        streamed.sock.recv(1, socket.MSG_PEEK)
        monkeypatch.setattr(model.engine, "step", fail)
        status, reply = reply_to(whole)
        assert (status, reply["error"]["message"]) == (503, "the engine has failed: the GPU is lost")
        assert reply_to(streamed)[1][-1] == reply
        assert client.ask(TEXT, LONG) == (503, reply)
        assert client.ask("/health")[0] == 503


def test_draining_has_a_deadline(folder: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    with served(slow_model(folder, monkeypatch), drain_seconds=0) as client:
        connection = client.send(TEXT, LONG)
        eventually(lambda: client.metric("fuse8_running_sequences") == 1)
    status, reply = reply_to(connection)
    assert (status, reply["error"]["code"]) == (503, "shutting_down")
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("fuse8")]


def test_draining_ends_clients_that_stall(folder: Path, capfd: pytest.CaptureFixture[str]) -> None:
    large = {"prompt": [5] * 120, "n": 100, "max_tokens": 0, "echo": True, "logprobs": 16}  # beyond a socket's buffers
    with served(open_model(folder), drain_seconds=0) as client:
        uploading, not_reading = client.send(TEXT, b"{", Content_Length="50"), client.send(TEXT, large)
        not_reading.sock.recv(1, socket.MSG_PEEK)
    not_reading.close()
    status, reply = reply_to(uploading)
    assert (status, reply["error"]["code"]) == (503, "shutting_down")
    assert not capfd.readouterr().err


@contextlib.contextmanager
def command(folder: Path, *options: str, **variables: str) -> Iterator[tuple[subprocess.Popen[str], Client, str]]:
    """The process, a client, and the log of its start."""
    words = [sys.executable, "-m", "fuse8", "serve", str(folder), "--target", "cpu", "--port", "0", "--threads", "1"]
    with subprocess.Popen([*words, *options], env=os.environ | variables, stderr=subprocess.PIPE, text=True) as process:
        try:
            log = ""
            while not (address := re.search(r"at http://127\.0\.0\.1:(\d+)/v1", log)):
                log += (line := process.stderr.readline())
                assert line, log
            yield process, Client(int(address[1])), log
        finally:
            process.kill()


def test_the_command_serves_and_drains_on_sigterm(folder: Path) -> None:
    with command(folder, FUSE8_API_KEY="secret") as (process, client, log):
        assert client.ask("/v1/models")[0] == 401
        body = LONG | {"max_tokens": 2000, "stream": True, "model": str(folder)}
        connection = client.send(TEXT, body, Authorization="Bearer secret")
        connection.sock.recv(1, socket.MSG_PEEK)
        process.send_signal(signal.SIGTERM)
        *_, last, done = reply_to(connection)[1]
        assert (last["choices"][0]["finish_reason"], done) == ("length", "[DONE]")
        assert process.wait(30) == 0
        assert log.startswith("fuse8: precision: ") and "secret" not in log and not process.stderr.read()


def test_the_command_can_keep_prefixes_apart(folder: Path) -> None:
    with command(folder, "--no-prefix-reuse") as (_, client, _):
        usages = [client.ok(TEXT, prompt=[7] * 40, max_tokens=1)["usage"] for _ in range(2)]
        assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 0]


def test_a_second_ctrl_c_ends_the_requests(folder: Path) -> None:
    with command(folder, FUSE8_API_KEY="secret") as (process, client, _):
        connection = client.send(
            TEXT, LONG | {"max_tokens": 2000, "n": 128, "stream": True}, Authorization="Bearer secret"
        )
        connection.sock.recv(1, socket.MSG_PEEK)
        idle = client.send("/health")
        idle.getresponse().read()
        process.send_signal(signal.SIGINT)
        with idle.sock:
            assert not idle.sock.recv(1)  # it is draining
        process.send_signal(signal.SIGINT)
        assert reply_to(connection)[1][-1]["error"]["code"] == "shutting_down"
        assert process.wait(30) in (128 + signal.SIGINT, 0)  # 0 under a shell that has it ignore the signal
        assert not process.stderr.read()


def refusal(monkeypatch: pytest.MonkeyPatch, *arguments: object) -> str:
    monkeypatch.setattr(sys, "argv", ["fuse8", "serve", *map(str, arguments)])
    monkeypatch.delenv("FUSE8_API_KEY", raising=False)
    with pytest.raises(SystemExit) as ending, contextlib.redirect_stderr(io.StringIO()) as errors:
        main()
    assert ending.value.code in (1, 2)
    return errors.getvalue()


def test_the_command_refuses_before_it_binds(folder: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(socket.socket, "bind", lambda *_: pytest.fail("it tried to bind"))
    for host in ("0.0.0.0", "::"):
        assert "needs a key" in refusal(monkeypatch, folder, "--host", host)
    assert "not empty" in refusal(monkeypatch, folder, "--host", "0.0.0.0", "--api-key", "")
    assert "65535" in refusal(monkeypatch, folder, "--port", 65536)
    assert "at least 1" in refusal(monkeypatch, folder, "--max-queue", 0)


def test_the_command_refuses_before_it_serves(folder: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in refusal(monkeypatch, folder / "absent.f8", "--port", taken.getsockname()[1])
    assert "temperature" in refusal(monkeypatch, folder, "--port", 0, "--target", "cpu", "--temperature", -1)
