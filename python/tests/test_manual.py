"""The examples in docs/python.md and docs/pytorch.md, and the manual's commands that need Python."""

import functools
import os
import re
import runpy
import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).parents[2]
MANUAL = ROOT / "docs" / "python.md"
PYTORCH = MANUAL.with_name("pytorch.md")


def test_the_examples_run(folder: Path) -> None:
    folder.rename(folder.with_name("SmolLM2-135M-Instruct"))
    examples = re.findall(r"(?<!-->\n)```python\n(.*?)```", MANUAL.read_text() + PYTORCH.read_text(), re.DOTALL)
    assert len(examples) >= 5
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, "-c", "\n".join(examples)], cwd=folder.parent, env=environment, check=True)


def commands_in_python() -> list[str]:
    """Those that tests/docs/examples.py leaves out."""
    examples = runpy.run_path(str(ROOT / "tests" / "docs" / "examples.py"))
    pattern, pages = examples["PYTHON_COMMANDS"], "".join(page.read_text() for page in examples["PAGES"])
    blocks = "".join(re.findall(r"```sh\n(.*?)```", pages, re.DOTALL)).replace("\\\n", " ")
    return [command for command in re.findall(r"\bfuse8 [a-z]+ .*", blocks) if pattern.search(command)]


def test_the_commands_have_their_options_and_run(folder: Path) -> None:
    folder.rename(folder.with_name("SmolLM2-135M-Instruct"))
    for name in ("book.txt", "start.txt"):
        folder.with_name(name).write_text("the cat sat on the mat")
    folder.with_name("notes.jsonl").write_text('{"text": "a dog ran"}\n')
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PATH": sysconfig.get_path("scripts")}

    @functools.cache
    def output_of(command: str) -> str:
        return subprocess.check_output(command, shell=True, cwd=folder.parent, env=environment, text=True)

    for command in commands_in_python():
        usage = output_of(f"fuse8 {command.split()[1]} --help").split()
        assert {*re.findall(r"(?<= )--[\w-]+", re.split("[#|;&]", command)[0])} <= {*usage}, command
        if re.match("fuse8 (generate|tokenize) SmolLM2", command):
            assert output_of(command)
    assert folder.with_name("tokens.npy").exists()
