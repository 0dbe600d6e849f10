"""A model folder's own tokenizer and chat template."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias, cast

from ._chat_template import render
from ._library import PathLike, resolve, wrong_type
from ._sampler import GenerationConfig, token_ids
from ._text import require
from ._tokenizer_settings import TokenizerSettings
from .errors import DataError, FileError, FormatError, UnsupportedError

Messages: TypeAlias = Sequence[Mapping[str, Any]]


class Tokenizer:
    """Reads the tokenizer.json of a Hugging Face model folder, with the settings beside it."""

    def __init__(self, folder: PathLike) -> None:
        self.folder = Path(resolve(folder))
        path = self.folder / "tokenizer.json"
        if not path.is_file():
            raise FileError(f"{folder} has no tokenizer.json" if self.folder.is_dir() else f"{folder} is not a folder")
        tokenizers, settings = require("tokenizers"), TokenizerSettings(self.folder)
        self._templates = settings.templates
        self._special_tokens = settings.special_tokens
        self._encoding: dict[str, bool] = {}
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(json.dumps(settings.definition))
            if hasattr(self._tokenizer, "compile"):
                self._tokenizer = self._tokenizer.compile()
                self._encoding["encode_special_tokens"] = settings.splits_special_tokens
            else:  # before release 1.0, which transformers may require
                self._tokenizer.encode_special_tokens = settings.splits_special_tokens
        except Exception as problem:  # it raises nothing narrower
            raise FormatError(f"{path} is not a tokenizer: {problem}") from None

    @property
    def vocabulary_size(self) -> int:
        """One more than the largest id."""
        return int(max(self._tokenizer.get_vocab().values(), default=-1)) + 1

    @property
    def end_token(self) -> int | None:
        """The id that ends a document."""
        named = self._special_tokens.get("eos_token")
        found: int | None = self._tokenizer.token_to_id(named) if named else None
        return found if found is not None else next(iter(GenerationConfig([self.folder], "none").end_tokens), None)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens, **self._encoding).ids)

    def decode(self, ids: Iterable[int]) -> str:
        """Leaves out special tokens."""
        return str(self._tokenizer.decode(token_ids("ids", ids), skip_special_tokens=True))

    def decode_stream(self, ids: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """Yields whole characters as the ids come. They continue the ids `after`, which decides a leading space."""
        return self._pieces(ids, token_ids("after", after))

    def _pieces(self, ids: Iterable[int], shown: list[int]) -> Iterator[str]:
        """The stream of the tokenizers package fails on bytes that form no character, as a model may well give."""
        waiting: list[int] = []
        piece = ""
        for each in ids:
            waiting += token_ids("ids", [each])
            before, both = self.decode(shown), self.decode(shown + waiting)
            piece = both.removeprefix(before) if both.startswith(before) else self.decode(waiting)
            if piece and not piece.endswith("\N{REPLACEMENT CHARACTER}"):  # which later bytes may yet complete
                yield piece
                shown, waiting, piece = waiting, [], ""
        if piece:
            yield piece

    def render_chat(self, messages: Messages, *, add_generation_prompt: bool = True, **variables: object) -> str:
        """Applies the chat template to messages such as {"role": "user", "content": "Hello"}."""
        messages = list(messages)
        for message in messages:
            if not isinstance(message, Mapping):  # a template may render anything else as nothing
                raise wrong_type("a chat message", 'a dict with "role" and "content"', message)
        for name in ("tools", "documents"):
            for each in cast(Iterable[object], variables.get(name) or ()):
                if not isinstance(each, Mapping):  # a function would be rendered as its address
                    raise wrong_type(
                        f"each of {name}", "a dict, as from transformers' get_json_schema for a function", each
                    )
        if not messages:
            raise DataError("there are no chat messages")
        name = "tool_use" if variables.get("tools") is not None and "tool_use" in self._templates else "default"
        if name not in self._templates:
            raise UnsupportedError(f"{self.folder} has no chat template; give the prompt as text")
        known = {"messages": messages, "add_generation_prompt": add_generation_prompt, "tools": None, "documents": None}
        return render(self._templates[name], {**self._special_tokens, **known}, variables, self.folder)
