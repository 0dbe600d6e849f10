"""The files of a folder's tokenizer, read as transformers 5 reads them. A setting is followed, harmless or refused."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ._library import call_for_text, encode
from ._text import open_text
from .errors import FormatError, UnsupportedError

SPACE_MARK = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece's

_FOLLOWED = """
    added_tokens_decoder additional_special_tokens extra_special_tokens model_specific_special_tokens
    chat_template tokenizer_class add_prefix_space legacy split_special_tokens clean_up_tokenization_spaces
"""
# Notes; padding and truncation, which are never asked for; and what tokenizer.json decides by itself.
_HARMLESS = """
    name_or_path backend is_local local_files_only from_slow use_fast verbose processor_class model_input_names
    files_loaded tokenizer_file vocab_file merges_file special_tokens_map_file response_schema response_template
    model_max_length max_len max_length padding_side truncation_side truncation_strategy stride pad_to_multiple_of
    pad_token_type_id padding truncation vocab_size
    add_bos_token add_eos_token errors trim_offsets sp_model_kwargs spaces_between_special_tokens suffix_first
    use_default_system_prompt
"""
_UNSUPPORTED = """
    auto_map init_inputs fast_tokenizer_files gguf_file vocab merges fix_mistral_regex
    clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output
"""
_KNOWN = {*_FOLLOWED.split(), *_HARMLESS.split()}
_STANDARD_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")

# The classes that build their own pipeline, with the special tokens that they have unless the settings say otherwise.
_CLASS_TOKENS: dict[str, Mapping[str, str | None]] = {
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "GPT2Tokenizer": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>") | {"pad_token": None},
    "Qwen2Tokenizer": dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>"),
    "GemmaTokenizer": {f"{name}_token": f"<{name}>" for name in ("bos", "eos", "unk", "pad", "mask")},
}
_PLAIN_CLASSES = ("", "PreTrainedTokenizer", "TokenizersBackend")
# By model type: the class if the settings name none, and the class whatever they name.
_DEFAULT_CLASSES = {
    "gpt2": "GPT2Tokenizer",
    **dict.fromkeys(("qwen3", "qwen3_moe"), "Qwen2Tokenizer"),
    **dict.fromkeys(("gemma2", "gemma3", "gemma3_text"), "GemmaTokenizer"),
}
_FIXED_CLASSES = {"qwen2": "Qwen2Tokenizer", **dict.fromkeys(("mistral", "mixtral", "phi3", "deepseek_v3"), "")}
_PIECE_DECODERS = (
    {"type": "Replace", "pattern": {"String": SPACE_MARK}, "content": " "},
    {"type": "ByteFallback"},
    {"type": "Fuse"},
)


def _content(token: Any) -> str:
    content = token["content"] if isinstance(token, dict) else token
    if not isinstance(content, str):
        raise TypeError(f"the token {token!r} is not a string")
    return content


def _added_token(token: Any, **fixed: bool) -> dict[str, Any]:
    """As tokenizer.json lists one, but without its id."""
    given = {**(token if isinstance(token, dict) else {}), **fixed}
    flags = {name: given.get(name, False) for name in ("single_word", "lstrip", "rstrip", "special")}
    return {"content": _content(token), "normalized": given.get("normalized", not flags["special"]), **flags}


def _steps(part: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    """Of a pre-tokenizer or a decoder, which may be a sequence of others."""
    if part:
        yield part
        for each in part.get("pretokenizers") or part.get("decoders", ()):
            yield from _steps(each)


class TokenizerSettings:
    """`definition` is tokenizer.json with the settings applied."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        try:
            self.definition: dict[str, Any] = json.loads(self._read_text(folder / "tokenizer.json"))
            self._model = self.definition["model"]
        except (json.JSONDecodeError, KeyError, TypeError) as problem:
            raise FormatError(f"{folder / 'tokenizer.json'} is not a tokenizer: {problem}") from None
        self._settings = self._read_json("tokenizer_config.json")
        try:
            self._apply()
        except (KeyError, TypeError, AttributeError) as problem:
            raise FormatError(f"the tokenizer's settings in {folder} are malformed: {problem!r}") from None

    def _read_text(self, path: Path) -> str:
        with open_text(path) as lines:
            return "".join(lines)

    def _read_json(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        path = self._folder / name
        if not path.exists() and not path.is_symlink():
            return {}
        return dict(json.loads(call_for_text("f8_json_read", encode(path))))

    def _refuse(self, key: str, why: str = "is not supported") -> UnsupportedError:
        return UnsupportedError(f'the tokenizer\'s setting "{key}" in {self._folder} {why}')

    def _apply(self) -> None:
        settings, config = self._settings, self._read_json("config.json")
        model_type = config.get("model_type", "")
        named = settings.get("tokenizer_class") or config.get("tokenizer_class") or _DEFAULT_CLASSES.get(model_type, "")
        kind = _FIXED_CLASSES.get(model_type, named.removesuffix("Fast"))
        if "added_tokens_decoder" not in settings:  # which has replaced the older files
            settings |= self._read_json("special_tokens_map.json")
        reads_others = kind not in (*_PLAIN_CLASSES, *_CLASS_TOKENS)  # those classes read no key but the ones above
        for key, value in settings.items():
            is_known = key in _KNOWN or (key.endswith("_token") and isinstance(value, str | dict))
            if value and (key in _UNSUPPORTED.split() or (not is_known and (reads_others or key in _STANDARD_TOKENS))):
                raise self._refuse(key)
        if settings.get("clean_up_tokenization_spaces") and "merges" not in self._model:
            raise self._refuse("clean_up_tokenization_spaces", "is supported only for BPE, where it does nothing")
        padding = self.definition.get("padding") or {}
        self.definition |= {"padding": None, "truncation": None}
        self.splits_special_tokens = bool(settings.get("split_special_tokens"))
        self.templates = self._read_templates()
        self._set_prefix_space(kind)
        self.decoder_steps = {step["type"] for step in _steps(self.definition.get("decoder"))}
        self._add_tokens({"pad_token": padding.get("pad_token"), **_CLASS_TOKENS.get(kind, {})})

    def _read_templates(self) -> dict[str, str]:
        """By name. Files take the place of the setting."""
        paths = {path.stem: path for path in (self._folder / "additional_chat_templates").glob("*.jinja")}
        if (self._folder / "chat_template.jinja").is_file():
            paths["default"] = self._folder / "chat_template.jinja"
        if paths:
            return {name: self._read_text(path) for name, path in paths.items()}
        setting = self._settings.get("chat_template") or {}
        if isinstance(setting, list):
            return {each["name"]: each["template"] for each in setting}
        return {"default": setting} if isinstance(setting, str) else dict(setting.items())

    def _set_prefix_space(self, kind: str) -> None:
        adds_space = self._settings.get("add_prefix_space")
        steps = list(_steps(self.definition.get("pre_tokenizer")))
        byte_levels = [step for step in steps if step["type"] == "ByteLevel"]
        if kind in _CLASS_TOKENS and "dropout" in self._model:
            self._model["dropout"] = None
        if kind == "LlamaTokenizer" and self._model.get("byte_fallback") and not byte_levels:
            self._use_metaspace(adds_space is not False)
        elif kind == "GemmaTokenizer" and self._model.get("byte_fallback") and not byte_levels:
            self.definition |= {
                "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK},
                "pre_tokenizer": None,
                "decoder": {"type": "Sequence", "decoders": [*_PIECE_DECODERS]},
            }
        elif byte_levels and (kind == "Qwen2Tokenizer" or (kind == "GPT2Tokenizer" and len(steps) == 1)):
            byte_levels[-1]["add_prefix_space"] = bool(adds_space)
        elif adds_space and kind not in _PLAIN_CLASSES and not any(step["add_prefix_space"] for step in byte_levels):
            raise self._refuse("add_prefix_space", f"is not supported for this {kind}")

    def _use_metaspace(self, adds_space: bool) -> None:
        """SentencePiece's spaces. A legacy tokenizer also puts one after each special token."""
        scheme = ("always" if self._settings.get("legacy") else "first") if adds_space else "never"
        strip = [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] if adds_space else []
        self.definition |= {
            "normalizer": None,
            "pre_tokenizer": {"type": "Metaspace", "replacement": SPACE_MARK, "prepend_scheme": scheme, "split": False},
            "decoder": {"type": "Sequence", "decoders": [*_PIECE_DECODERS, *strip]},
        }

    def _special_tokens(self, defaults: Mapping[str, str | None]) -> tuple[dict[str, Any], list[Any]]:
        """Those that have a name, and the others."""
        settings = {**defaults, **self._settings}
        extra = settings.get("extra_special_tokens", settings.get("additional_special_tokens")) or []
        named = {name: settings.get(name) for name in (*_STANDARD_TOKENS, *settings) if name.endswith("_token")}
        named |= (extra if isinstance(extra, dict) else {}) | (settings.get("model_specific_special_tokens") or {})
        named = {name: token for name, token in named.items() if token and isinstance(token, str | dict)}
        return named, [] if isinstance(extra, dict) else [*extra]

    def _add_tokens(self, defaults: Mapping[str, str | None]) -> None:
        named, unnamed = self._special_tokens(defaults)
        self.special_tokens = {name: _content(token) for name, token in named.items()}
        added = {token["content"]: token for token in self.definition.get("added_tokens") or ()}
        vocabulary = self._model["vocab"]
        if isinstance(vocabulary, list):  # Unigram's, with a score for each
            vocabulary = {each[0]: at for at, each in enumerate(vocabulary)}
        ids: dict[str, int] = vocabulary | {content: token["id"] for content, token in added.items()}
        count = max(ids.values(), default=-1) + 1

        def add(token: dict[str, Any]) -> int:
            nonlocal count
            at = ids.setdefault(token["content"], count)
            count = max(count, at + 1)
            added[token["content"]] = {**token, "id": at}
            return at

        if "added_tokens_decoder" in self._settings:
            key = "added_tokens_decoder"
            listed = {at: _added_token(token) for at, token in self._settings[key].items()}
        else:
            key, special = "added_tokens.json", {*self.special_tokens.values(), *map(_content, unnamed)}
            older = self._read_json(key).items()
            listed = {str(at): _added_token(text, special=text in special) for text, at in older if text not in added}
        for at in sorted(listed, key=lambda digits: (len(digits), digits)):
            token = listed[at]
            is_news = token["content"] not in added or token != _added_token(added[token["content"]])
            if is_news and token["content"] in self.special_tokens.values():
                token["special"] = True
            if str(found := add(token)) != at:
                raise self._refuse(key, f"gives {token['content']!r} the id {at}, but by tokenizer.json it is {found}")
        for token in (*named.values(), *unnamed):
            if _content(token) not in added:
                add(_added_token(token, special=True))
        self.definition["added_tokens"] = sorted(added.values(), key=lambda token: token["id"])
