"""The examples in docs/python.md."""

import os
import re
import subprocess
import sys
from pathlib import Path

MANUAL = Path(__file__).parents[2] / "docs" / "python.md"


def test_the_examples_run(folder: Path) -> None:
    folder.rename(folder.with_name("SmolLM2-135M-Instruct"))
    examples = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    assert len(examples) >= 4
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, "-c", "\n".join(examples)], cwd=folder.parent, env=environment, check=True)
