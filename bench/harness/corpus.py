"""The language model and the text that the benchmarks share."""

import re
import subprocess
import sys
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer
from torch import Tensor

from . import fuse8

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT_PACKAGE = "golang-github-klauspost-compress-dev"
TEXT_FILE = Path("/usr/share/gocode/src/github.com/klauspost/compress/testdata/Mark.Twain-Tom.Sawyer.txt")


def tom_sawyer() -> str:
    subprocess.run([fuse8.ROOT / "scripts/packages", TEXT_PACKAGE], check=False)
    if not TEXT_FILE.exists():
        sys.exit(f"error: there is no {TEXT_FILE}; install {TEXT_PACKAGE}")
    book = TEXT_FILE.read_text(encoding="utf-8")
    # A paragraph on each line, so that the model is not asked to guess where the typist broke them.
    paragraphs = re.split(r"\n\s*\n", book[book.index("CHAPTER I\n") :])
    return "\n\n".join(" ".join(paragraph.split()) for paragraph in paragraphs)


def model_folder(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    return Path(snapshot_download(model, allow_patterns=["config.json", "tokenizer.json", "model*.safetensors*"]))


def token_windows(text: str, model: Path, count: int, length: int) -> Tensor:
    tokenizer = Tokenizer.from_str((model / "tokenizer.json").read_text(encoding="utf-8"))
    ids = tokenizer.encode(text, add_special_tokens=False).ids
    count = min(count, len(ids) // length)
    if count == 0:
        sys.exit(f"error: the text has {len(ids)} tokens, and a window takes {length}")
    return torch.tensor(ids[: count * length], dtype=torch.int32).view(count, length)
