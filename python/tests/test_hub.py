"""Hub ids, from a hub of the test's own on loopback, and then from its cache."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import pytest
from conftest import COMMAND

import fuse8

COMMIT = "0123456789" * 4
SETTINGS = {"config.json", "tokenizer.json", "tokenizer_config.json"}


class Hub(ThreadingHTTPServer):
    """Has one model, owner/name, with the files of a folder."""

    def __init__(self, folder: Path) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder = folder
        self.asked: list[str] = []
        self.downloaded: set[str] = set()

    def run(self, *words: object, status: int = 0, **variables: str) -> subprocess.CompletedProcess[str]:
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}", "no_proxy": "127.0.0.1"}
        environment |= {"HF_HOME": str(self.folder.with_name("home")), "HF_HUB_DISABLE_TELEMETRY": "1", **variables}
        outcome = subprocess.run(
            [*map(str, words)], cwd=self.folder.parent, env=environment, capture_output=True, text=True, check=False
        )
        assert outcome.returncode == status, outcome.stderr
        return outcome


class Handler(BaseHTTPRequestHandler):
    server: Hub

    def do_GET(self) -> None:
        self.server.asked.append(self.path)
        folder, status, headers = self.server.folder, 200, {"X-Repo-Commit": COMMIT}
        files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        digests = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        body: Any
        if self.path.startswith("/api/models/owner/name/tree/"):
            body = [{"type": "file", "path": name, "size": len(files[name]), "oid": digests[name]} for name in files]
        elif self.path.startswith("/api/models/owner/name"):
            body = {"id": "owner/name", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
        elif (name := self.path.removeprefix(f"/owner/name/resolve/{COMMIT}/")) in files:
            body, headers["ETag"] = files[name], digests[name]
            self.server.downloaded.add(name)
        else:
            body, status, headers = {}, 404, {"X-Error-Code": "RepoNotFound"}
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for header in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def do_HEAD(self) -> None:
        self.do_GET()


@pytest.fixture
def hub(folder: Path) -> Iterator[Hub]:
    (folder / "onnx").mkdir()
    for name in ("consolidated.safetensors", "pytorch_model.bin", "onnx/model.onnx", "onnx/config.json"):
        (folder / name).write_text("in another form")
    with Hub(folder) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_a_quantization_config_in_a_file_of_its_own_is_fetched(hub: Hub) -> None:
    (hub.folder / "hf_quant_config.json").write_text("{}")
    hub.run(sys.executable, "-c", "import fuse8; fuse8.Tokenizer('owner/name')")
    assert "hf_quant_config.json" in hub.downloaded


def test_an_id_is_fetched_once_and_then_serves_offline(hub: Hub) -> None:
    options = ("--prompt", "5,7", "--generate", 8, "--target", "cpu")
    expected = hub.run(COMMAND, "generate", hub.folder, *options).stdout
    assert hub.run(COMMAND, "generate", "owner/name", *options).stdout == expected
    assert hub.downloaded == {*SETTINGS, "model.safetensors"}
    hub.asked.clear()
    script = "import fuse8; print(*fuse8.LanguageModel('owner/name').generate_ids([5, 7], max_new_tokens=8))"
    assert hub.run(sys.executable, "-c", script, HF_HUB_OFFLINE="1").stdout.split() == expected.split()
    assert (
        hub.run(COMMAND, "generate", "model", "--weights", "owner/name", *options, HF_HUB_OFFLINE="1").stdout
        == expected
    )
    assert not hub.asked


def test_the_index_says_which_shards_to_fetch(hub: Hub) -> None:
    tensors = fuse8.load_tensors(hub.folder)
    shards = {name: f"part-{at % 2}.safetensors" for at, name in enumerate(tensors)}
    for shard in set(shards.values()):
        fuse8.save_tensors({name: tensors[name] for name in tensors if shards[name] == shard}, hub.folder / shard)
    (hub.folder / "model.safetensors").unlink()
    (hub.folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    hub.run(COMMAND, "quantize", "owner/name@v1", "-o", "fp8")
    assert hub.downloaded == {*SETTINGS, "model.safetensors.index.json", *shards.values()}
    assert any("/revision/v1" in path for path in hub.asked)
    assert fuse8.Tokenizer(hub.folder.with_name("fp8")).encode("a dog") == [6, 8]
    hub.run(COMMAND, "explain", "owner/name@v1", HF_HUB_OFFLINE="1")


def test_a_single_file_wins_over_an_index_as_it_does_in_a_folder(hub: Hub) -> None:
    (hub.folder / "part.safetensors").write_text("of an earlier model")
    (hub.folder / "model.safetensors.index.json").write_text('{"weight_map": {"lm_head.weight": "part.safetensors"}}')
    hub.run(COMMAND, "fetch", "owner/name")
    assert hub.downloaded == {*SETTINGS, "model.safetensors.index.json", "model.safetensors"}


def test_weights_are_fetched_only_if_they_can_be_used(hub: Hub) -> None:
    (hub.folder / "config.json").write_text('{"model_type": "novel"}')
    hub.folder.with_name("book.txt").write_text("the cat")
    assert "3 tokens" in hub.run(COMMAND, "tokenize", "owner/name", "book.txt", "-o", "tokens.npy").stdout
    assert "novel" in hub.run(COMMAND, "explain", "owner/name", status=1).stderr
    assert hub.downloaded == SETTINGS
    assert Path(hub.run(COMMAND, "fetch", "owner/name", "--as", "weights").stdout.strip(), "model.safetensors").exists()


@pytest.mark.parametrize("command", ["explain", "chat"])
def test_a_family_of_the_users_own_may_know_the_model(hub: Hub, command: str) -> None:
    (hub.folder / "config.json").write_text('{"model_type": "novel"}')
    assert "mine.jsonc" in hub.run(COMMAND, command, "owner/name", "--family", "mine.jsonc", status=1).stderr
    assert "model.safetensors" in hub.downloaded


def test_a_path_wins_and_a_mistyped_one_asks_nothing(hub: Hub) -> None:
    hub.folder.with_name("owner").mkdir()
    (hub.folder.with_name("owner") / "name").symlink_to(hub.folder)
    assert hub.run(COMMAND, "fetch", "owner/name").stdout == f"{hub.folder}\n"
    for mistyped in ("owner/nam", "models/x.f8"):
        assert mistyped in hub.run(COMMAND, "chat", mistyped, status=1).stderr
    assert not hub.asked
    assert hub.run(COMMAND, "fetch", "hf://owner/name", "--as", "tokenizer").stdout.endswith(f"{COMMIT}\n")


def test_what_cannot_be_fetched_is_named(hub: Hub) -> None:
    assert "neither a path nor a model" in hub.run(COMMAND, "explain", "owner/other", status=1).stderr
    said = hub.run(COMMAND, "explain", "owner/name", status=1, HF_HUB_OFFLINE="1").stderr
    assert said.startswith("fuse8: error: owner/name is not a path, and cannot be fetched")
