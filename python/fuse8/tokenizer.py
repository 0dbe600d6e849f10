"""A model folder's own tokenizer and chat template."""

import functools
import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias, cast

from ._chat_encoding import ChatEncoder, Encode
from ._chat_template import render
from ._hub import locate
from ._library import PathLike, wrong_type
from ._sampling import GenerationConfig, token_ids
from ._text import require
from ._tokenizer_settings import SPACE_MARK, TokenizerSettings
from .errors import DataError, FileError, FormatError, UnsupportedError

Messages: TypeAlias = Sequence[Mapping[str, Any]]

# A byte-level vocabulary writes each printable byte as itself, and the others in their order from U+0100.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_BYTE_LEVEL = {0x100 + at: byte for at, byte in enumerate(_UNPRINTABLE)}
_LOOK_BACK = 32  # the most tokens before a text that are decoded with it


class _Backend:
    """A tokenizer of the tokenizers package, whose interface changed with release 1.0."""

    def __init__(self, definition: str, splits_special_tokens: bool) -> None:
        self.tokenizer = require("tokenizers").Tokenizer.from_str(definition)
        self._keywords: dict[str, bool] = {}
        if hasattr(self.tokenizer, "compile"):
            self.tokenizer = self.tokenizer.compile()
            self._keywords["encode_special_tokens"] = splits_special_tokens
        else:  # an earlier one, which transformers may require
            self.tokenizer.encode_special_tokens = splits_special_tokens

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        if found := re.search("[\ud800-\udfff]", text):
            raise DataError(f"the text is not valid Unicode: it has the lone surrogate U+{ord(found[0]):X}")
        # Unlike `encode`, this lets other threads run.
        (encoding,) = self.tokenizer.encode_batch([text], add_special_tokens=add_special_tokens, **self._keywords)
        return list(encoding.ids)


class Decoder:
    """Turns ids into text as they come, in whole characters. It is from `Tokenizer.decoder`.

    The stream of the tokenizers package fails on bytes that form no character, as a model may well give. Here the
    pieces join to what `decode` gives, with one exception. Where bytes are tokens of last resort, as in Llama 2, that
    gives U+FFFD for all of a run of them that has a bad one; here the characters before the bad one have been shown.
    """

    def __init__(self, tokenizer: "Tokenizer", after: Sequence[int]) -> None:
        self._decode = functools.partial(tokenizer._tokenizer.decode, skip_special_tokens=True)  # of checked ids
        # Its shortest end that is whole characters. A run of byte tokens that starts within one is all lost, and so
        # would those be that continue it.
        recent = token_ids("after", after[-_LOOK_BACK:])
        ends = (recent[at:] for at in reversed(range(len(recent))))
        self._shown = next((end for end in ends if self._decode(end)[:1] not in "\N{REPLACEMENT CHARACTER}"), recent)
        self._waiting: list[int] = []
        self._held = ""

    def push(self, token: int) -> str:
        """The text that this id completes, which may be none."""
        self._waiting += token_ids("ids", [token])
        before, both = self._decode(self._shown), self._decode(self._shown + self._waiting)
        self._held = both.removeprefix(before) if both.startswith(before) else self._decode(self._waiting)
        return "" if self._held.endswith("\N{REPLACEMENT CHARACTER}") else self.flush()  # later bytes may complete it

    def flush(self) -> str:
        """What is held back, for after the last id. Bytes that form no character are U+FFFD."""
        piece, self._held = self._held, ""
        if piece:
            self._shown, self._waiting = self._waiting, []
        return piece


class Tokenizer:
    """Reads the tokenizer.json of a Hugging Face model folder or hub id, with the settings beside it.

    The settings mean what they mean to transformers 5, and one that cannot be followed, such as `auto_map`, is refused
    by name. Those that count are the added and special tokens, chat templates, `split_special_tokens`,
    `add_prefix_space` and `legacy`. `definition` is tokenizer.json with them applied. Normalization and the splitting
    into words come from that file, as in transformers 4, since that is how the model was trained. Transformers 5 may
    put its class's own rule there, which for SmolLM2 gives other tokens for white space before a number.
    """

    def __init__(self, folder: PathLike) -> None:
        self.folder = Path(locate(folder, "tokenizer"))
        path = self.folder / "tokenizer.json"
        if self.folder.is_file():
            raise FileError(f"{folder} is not a folder; give the model's folder")
        if not path.is_file():
            raise FileError(f"{folder} has no tokenizer.json" if self.folder.is_dir() else f"{folder} is not a folder")
        require("tokenizers")
        settings = TokenizerSettings(self.folder)
        self.definition = json.dumps(settings.definition)  # tokenizer.json, with the settings applied
        self._templates = settings.templates
        self._special_tokens = settings.special_tokens
        self._splits_special_tokens = settings.splits_special_tokens
        self._added_tokens = {token["id"]: token for token in settings.definition["added_tokens"]}
        self._decoder_steps = settings.decoder_steps
        try:
            self._backend = _Backend(self.definition, settings.splits_special_tokens)
        except Exception as problem:  # it raises nothing narrower
            raise FormatError(f"{path} is not a tokenizer: {problem}") from None
        self._tokenizer = self._backend.tokenizer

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

    def is_special(self, token: int) -> bool:
        return token in self._added_tokens and bool(self._added_tokens[token]["special"])

    def fingerprint(self) -> str:
        """A hash of all that decides the ids of a text or a chat."""
        parts = [self.definition, self._templates, self._special_tokens, self._splits_special_tokens]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        return self._backend.encode(text, add_special_tokens)

    def decode(self, ids: Iterable[int]) -> str:
        """Leaves out special tokens."""
        return str(self._tokenizer.decode(token_ids("ids", ids), skip_special_tokens=True))

    def decoder(self, after: Sequence[int] = ()) -> Decoder:
        """For ids that continue the ids `after`, which decides a leading space. It leaves out special tokens."""
        return Decoder(self, after)

    def decode_stream(self, ids: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """Yields the pieces of a `decoder` as the ids come."""
        decoder = self.decoder(after)

        def pieces() -> Iterator[str]:
            yield from filter(None, map(decoder.push, ids))
            yield from filter(None, [decoder.flush()])

        return pieces()

    def token_bytes(self, token: int) -> bytes:
        """What one id stands for within a text, perhaps part of a character. A special token gives its name."""
        (token,) = token_ids("token", [token])
        if token in self._added_tokens:
            return str(self._added_tokens[token]["content"]).encode()
        piece: str = self._tokenizer.id_to_token(token) or ""  # a model may have more rows than there are tokens
        if "ByteFallback" in self._decoder_steps and re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        if "ByteLevel" in self._decoder_steps and max(latin := piece.translate(_BYTE_LEVEL), default="") <= "\xff":
            return latin.encode("latin-1")
        return piece.replace(SPACE_MARK, " ").encode()

    def encode_chat(self, messages: Messages, *, add_generation_prompt: bool = True, **variables: object) -> list[int]:
        """The ids of `render_chat`. A special token that a message or a variable holds is encoded as text.

        Added tokens that are not marked as special, such as Qwen3's <think>, stay tokens. A template that builds a
        token around the role can still write one. `encode`, unlike this, takes a special token as one wherever it is.
        """

        def render_masked(inputs: tuple[Messages, dict[str, object]]) -> str:
            return self.render_chat(inputs[0], add_generation_prompt=add_generation_prompt, **inputs[1])

        return self._chat_encoder.encode(render_masked, (list(messages), variables))

    @functools.cached_property
    def _chat_encoder(self) -> ChatEncoder:
        def load(definition: str) -> Encode:
            return _Backend(definition, splits_special_tokens=False).encode

        specials = {token["content"]: at for at, token in self._added_tokens.items() if token["special"]}
        return ChatEncoder(specials, self._backend.encode, self.definition, load)

    def render_chat(self, messages: Messages, *, add_generation_prompt: bool = True, **variables: object) -> str:
        """Applies the chat template to messages such as {"role": "user", "content": "Hello"}.

        With `tools`, which are dicts, it takes the template named tool_use. A keyword that it does not use is refused.
        """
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
