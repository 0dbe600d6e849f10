"""Models by their id on the Hugging Face Hub."""

import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from ._library import PathLike, call_for_text, encode, library, resolve
from ._text import require
from .errors import Error, FileError, UnsupportedError

Use = Literal["model", "weights", "tokenizer", "adapter"]

_INDEX = "model.safetensors.index.json"
# What fuse8 reads beside the weights, and the other files of the tokenizer and the processor, which an export needs.
_SETTINGS = (
    "config.json",
    "generation_config.json",
    "adapter_config.json",
    "hf_quant_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    "additional_chat_templates/*.jinja",
    _INDEX,
)


@functools.cache
def _hidden_bar() -> type:
    usual = require("huggingface_hub.utils").tqdm

    def hide(bar: object, *arguments: object, **keywords: object) -> None:
        usual.__init__(bar, *arguments, **keywords | {"disable": True})

    return type("HiddenBar", (usual,), {"__init__": hide})


def _download(hub_id: str, patterns: Sequence[str], *, shows_progress: bool = False) -> Path:
    hub = require("huggingface_hub", f"{hub_id} is not a path, and fetching it", "text")
    errors, bar = require("huggingface_hub.errors"), None if shows_progress else _hidden_bar()
    repository, _, revision = hub_id.removeprefix("hf://").partition("@")
    try:
        return Path(
            hub.snapshot_download(repository, revision=revision or None, allow_patterns=[*patterns], tqdm_class=bar)
        )
    except errors.GatedRepoError:
        raise FileError(
            f"{hub_id} is gated: accept its terms on the Hugging Face Hub, and run 'hf auth login'"
        ) from None
    except errors.RepositoryNotFoundError:
        raise FileError(
            f"{hub_id} is neither a path nor a model on the Hugging Face Hub; for a private one, run 'hf auth login'"
        ) from None
    except Exception as problem:  # those of its HTTP client and of the disk share no narrower class
        raise FileError(
            f"{hub_id} is not a path, and cannot be fetched from the Hugging Face Hub: {problem}"
        ) from problem


def _read_json(path: Path) -> dict[str, Any]:
    return dict(json.loads(call_for_text("f8_json_read", encode(path)))) if path.exists() else {}


def _refuse_unsupported(folder: Path) -> None:
    """Before its weights are fetched. Any other fault may be for want of them."""
    try:
        call_for_text("f8_import", encode(folder))
    except UnsupportedError:
        raise
    except Error:
        return


def _files_of(hub_id: str, folder: Path, name: str) -> set[str]:
    """That file of weights, or the shards of that index."""
    if not name.endswith(".json"):
        return {name}
    shards = _read_json((folder if name == _INDEX else _download(hub_id, [name])) / name).get("weight_map")
    return {str(Path(name).parent / str(each)) for each in shards.values()} if isinstance(shards, dict) else set()


def _fetch_weights(hub_id: str, folder: Path, names: set[str], use: Use) -> tuple[Path, list[str]]:
    """Gives the folder, and the names that it still lacks."""
    if not all((folder / name).exists() for name in names):
        if use == "model":
            _refuse_unsupported(folder)
        folder = _download(hub_id, [*_SETTINGS, *names], shows_progress=True)
    return folder, sorted(name for name in names if not (folder / name).exists())


def _fetch(hub_id: str, use: Use) -> Path:
    """A repository may have its weights in several forms, of which this fetches the one that the loader chooses."""
    if use == "adapter":
        return _download(hub_id, ["adapter_config.json", "adapter_model.safetensors"], shows_progress=True)
    folder = _download(hub_id, _SETTINGS)
    if use == "tokenizer":
        return folder
    named = _read_json(folder / "config.json").get("transformers_weights")
    folder, missing = _fetch_weights(hub_id, folder, _files_of(hub_id, folder, str(named or "model.safetensors")), use)
    if missing and not named and (folder / _INDEX).exists():
        folder, missing = _fetch_weights(hub_id, folder, _files_of(hub_id, folder, _INDEX), use)
    if missing:
        raise FileError(f"{hub_id} has no {missing[0]}, as far as it could be fetched; fuse8 reads only safetensors")
    return folder


def locate(model: PathLike, use: Use = "model") -> str:
    """The local path of a model. For a hub id that is in huggingface_hub's cache, which is brought up to date."""
    is_hub_id = isinstance(model, str) and library().f8_is_hub_id(encode(model))
    return resolve(_fetch(str(model), use) if is_hub_id else model)


def locate_model(model: PathLike, family: PathLike | None) -> str:
    """With a family of the user's own, a model that no bundled one fits is fetched all the same."""
    return locate(model, "model" if family is None else "weights")
