"""A model folder's own tokenizer and chat template."""

import datetime
import functools
import importlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeAlias

from ._library import PathLike, call_for_text, encode, wrong_type
from .errors import DataError, FileError, FormatError, UnsupportedError

Messages: TypeAlias = Sequence[Mapping[str, Any]]


def _require(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as problem:
        raise ImportError(f"text needs the package {module.split('.')[0]}: install fuse8 with [text]") from problem


def _read_settings(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        settings = json.loads(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        return {}
    except OSError as problem:
        raise FileError(f"cannot read {path}: {problem.strerror}") from None
    except ValueError as problem:
        raise FormatError(f"{path} is not JSON: {problem}") from None
    if not isinstance(settings, dict):
        raise FormatError(f"{path} is not a JSON object")
    return settings


def read_end_tokens(folder: Path) -> list[int]:
    """As `fuse8 generate` finds them."""
    for name in ("generation_config.json", "config.json"):
        path = folder / name
        ids = json.loads(call_for_text("f8_json_read", encode(path))).get("eos_token_id") if path.exists() else None
        if found := [token for token in (ids if isinstance(ids, list) else [ids]) if isinstance(token, int)]:
            return found
    return []


def _open(tokenizers: Any, path: Path) -> Any:
    """Serves the releases before 1.0 too, which transformers may require."""
    tokenizer = tokenizers.Tokenizer.from_file(str(path))
    if hasattr(tokenizer, "compile"):
        tokenizer.truncation = tokenizer.padding = None
        return tokenizer.compile()
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _refuse_messages(reason: str) -> NoReturn:
    raise DataError(f"the chat template refuses these messages: {reason}")


class Tokenizer:
    """Reads the tokenizer.json of a Hugging Face model folder."""

    def __init__(self, folder: PathLike) -> None:
        self.folder = Path(folder)
        path = self.folder / "tokenizer.json"
        if not path.is_file():
            raise FileError(f"{folder} has no tokenizer.json" if self.folder.is_dir() else f"{folder} is not a folder")
        tokenizers = _require("tokenizers")
        try:
            self._tokenizer = _open(tokenizers, path)
        except Exception as problem:  # it raises nothing narrower
            raise FormatError(f"{path} is not a tokenizer: {problem}") from None
        self._settings = _read_settings(self.folder / "special_tokens_map.json")
        self._settings |= _read_settings(self.folder / "tokenizer_config.json")
        self._special_tokens: dict[str, str] = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in self._settings.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }

    @property
    def vocabulary_size(self) -> int:
        """One more than the largest id."""
        return int(max(self._tokenizer.get_vocab().values(), default=-1)) + 1

    @property
    def end_token(self) -> int | None:
        """The id that ends a document."""
        named = self._special_tokens.get("eos_token")
        found: int | None = self._tokenizer.token_to_id(named) if named else None
        return found if found is not None else next(iter(read_end_tokens(self.folder)), None)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def decode(self, ids: Iterable[int]) -> str:
        """Leaves out special tokens."""
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=True))

    def decode_stream(self, ids: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """Yields whole characters as the ids come. They continue the ids `after`, which decides a leading space."""
        if hasattr(self._tokenizer, "decode_stream"):
            step = self._tokenizer.decode_stream(ids=list(after), skip_special_tokens=True).step
        else:
            stream = _require("tokenizers.decoders").DecodeStream(ids=list(after), skip_special_tokens=True)
            step = functools.partial(stream.step, self._tokenizer)
        return filter(None, map(step, ids))

    def render_chat(self, messages: Messages, *, add_generation_prompt: bool = True, **variables: object) -> str:
        """Applies the chat template to messages such as {"role": "user", "content": "Hello"}."""
        messages = list(messages)
        for message in messages:
            if not isinstance(message, Mapping):  # a template may render anything else as nothing
                raise wrong_type("a chat message", 'a dict with "role" and "content"', message)
        jinja = _require("jinja2")
        # A template is code that came with the model, hence the sandbox.
        environment = _require("jinja2.sandbox").ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
        environment.globals["raise_exception"] = _refuse_messages
        environment.globals["strftime_now"] = lambda pattern: datetime.datetime.now().strftime(pattern)
        known = {"tools": None, "documents": None, **self._special_tokens, **variables}
        try:
            template = environment.from_string(self._chat_template())
            return str(template.render(known, messages=messages, add_generation_prompt=add_generation_prompt))
        except jinja.TemplateError as problem:
            raise FormatError(f"the chat template of {self.folder} fails: {problem}") from None

    def _chat_template(self) -> str:
        path = self.folder / "chat_template.jinja"
        template = path.read_text(encoding="utf-8-sig") if path.is_file() else self._settings.get("chat_template")
        if isinstance(template, list):
            template = next((each["template"] for each in template if each["name"] == "default"), None)
        if not isinstance(template, str):
            raise UnsupportedError(f"{self.folder} has no chat template; give the prompt as text")
        return template
