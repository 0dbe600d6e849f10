"""Holds a reply to a JSON schema, by masks of the tokens that llguidance allows."""

import json
import secrets
from collections.abc import Collection
from typing import Any

import llguidance
import numpy as np
from numpy.typing import NDArray

from .._chat_encoding import renamed
from ..generation import LanguageModel
from .errors import ApiError
from .schema_numbers import with_exact_numbers

# Given free white space, a model that wants to say something else writes that until its tokens run out.
_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "lenient": False}

_DEAD_END = (
    "llguidance finds no way to go on with the reply. Either no value meets all of the schema's rules, or it misses "
    "those that do, as for a number with multipleOf and close bounds; list the values in an enum instead"
)


def _refusal(reason: object) -> ApiError:
    text = str(reason).removesuffix("\n<non-verbose/>")
    text = _DEAD_END if text.startswith("NoExtension") else text
    return ApiError(400, f"response_format cannot be enforced: {text:.300}", param="response_format")


def _without_control_names(tokenizer: str) -> str:
    """llguidance would tokenize a schema's text, such as "<|im_end|>", to a token that it then takes for no text."""
    definition, nonce = json.loads(tokenizer), secrets.token_hex(8)
    names = {
        token["content"]: f"<{nonce}{token['id']}>"
        for token in definition["added_tokens"]
        if token["special"] or (token["content"].startswith("<") and token["content"].endswith(">"))
    }
    return json.dumps(renamed(definition, names))


class Grammar:
    """Where one sequence stands in its grammar, and the mask for its next token."""

    def __init__(self, matcher: llguidance.LLMatcher, vocabulary: int) -> None:
        self._matcher, self._vocabulary = matcher, vocabulary
        self.mask = self._next_mask()

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self._vocabulary)

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self.mask = self._next_mask()

    def check_end(self) -> None:
        """For an end token, which may also be a piece of text that the grammar allows."""
        if not self._matcher.is_accepting():
            raise _refusal("the model's end token came as part of the JSON, and left it unfinished")

    def _next_mask(self) -> NDArray[np.uint32]:
        words = self._matcher.compute_bitmask()  # with room for one token more than there are
        if self._matcher.is_error():
            raise _refusal(self._matcher.get_error())
        return np.frombuffer(words, np.uint32, (self._vocabulary + 31) // 32)


class GrammarCompiler:
    def __init__(self, model: LanguageModel, end_tokens: Collection[int]) -> None:
        """It reads the vocabulary now, since that holds the GIL for up to a second."""
        self._vocabulary = vocabulary = model.engine.info.vocabulary
        ends = [token for token in end_tokens if token < vocabulary]
        self._tokenizer: llguidance.LLTokenizer | None = None
        self._obstacle = "the model has no end token"
        try:
            if ends:
                definition = _without_control_names(model.tokenizer.definition)
                self._tokenizer = llguidance.LLTokenizer(definition, n_vocab=vocabulary, eos_token=ends)
        except ValueError as problem:  # such a model can still serve plain text
            self._obstacle = f"llguidance cannot read the model's tokenizer: {problem}"

    def compile(self, schema: dict[str, Any]) -> Grammar:
        if self._tokenizer is None:
            raise _refusal(self._obstacle)
        try:
            grammar = llguidance.LLMatcher.grammar_from_json_schema(with_exact_numbers(schema), overrides=_LAYOUT)
        except ValueError as problem:
            raise _refusal(problem) from None
        limits = llguidance.LLParserLimits(verbose_errors=False)
        return Grammar(llguidance.LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits), self._vocabulary)
