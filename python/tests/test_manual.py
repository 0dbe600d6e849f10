"""The examples in docs/python.md and docs/pytorch.md."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

MANUAL = Path(__file__).parents[2] / "docs" / "python.md"
PYTORCH = MANUAL.with_name("pytorch.md")


def test_the_examples_run(folder: Path) -> None:
    folder.rename(folder.with_name("SmolLM2-135M-Instruct"))
    examples = re.findall(r"(?<!-->\n)```python\n(.*?)```", MANUAL.read_text() + PYTORCH.read_text(), re.DOTALL)
    assert len(examples) >= 5
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, "-c", "\n".join(examples)], cwd=folder.parent, env=environment, check=True)


def test_the_commands_run(folder: Path) -> None:
    folder.rename(folder.with_name("SmolLM2-135M-Instruct"))
    folder.with_name("book.txt").write_text("the cat sat on the mat")
    folder.with_name("notes.jsonl").write_text('{"text": "a dog ran"}\n')
    commands = re.findall(r"(?m)^python (-m fuse8 .*)", MANUAL.read_text())
    assert len(commands) >= 2
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    for command in commands:
        subprocess.run([sys.executable, *shlex.split(command)], cwd=folder.parent, env=environment, check=True)
    assert folder.with_name("tokens.npy").exists()
