"""Turns a record of JSON Lines into examples: ids, with the spans of them that a model is to learn.

An answer always follows the very ids that its prompt has at inference. So a chat is rendered turn by turn, and needs no
marks in its template. Turns share an example only while the template leaves the earlier ones as they were.
"""

import dataclasses
import json
import warnings
from collections.abc import Iterator
from typing import Any

from ._sampling import GenerationConfig
from ._windows import start_tokens
from .errors import DataError, FormatError
from .tokenizer import Tokenizer

Message = dict[str, Any]

_TEMPLATE_ARGUMENTS = ("messages", "add_generation_prompt", "self")


@dataclasses.dataclass
class Example:
    ids: list[int]
    answers: list[slice]


def _shared_length(a: list[int], b: list[int]) -> int:
    if b[: len(a)] == a:
        return len(a)
    return next((at for at, (left, right) in enumerate(zip(a, b, strict=False)) if left != right), len(b))


def _parsed(value: object, name: str) -> Any:
    """Data sets keep what has no fixed schema as JSON within a string."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise FormatError(f"{name} is a string that does not hold JSON") from None


def _content(value: object) -> str:
    """Parts are joined as the server joins them."""
    if isinstance(value, str):
        return value
    if isinstance(value, list) and all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in value):
        return "\n".join(part["text"] for part in value)
    raise FormatError('the "content" of a message must be a string, or a list of parts that all have a "text"')


def _tool_call(call: object) -> Message:
    """Templates take the arguments as an object, and OpenAI's format has them in a string."""
    if not isinstance(call, dict):
        raise FormatError('each of "tool_calls" must be an object')
    if "function" in call:
        return call | {"function": _tool_call(call["function"])}
    return call | {"arguments": _parsed(call["arguments"], '"arguments"')} if "arguments" in call else call


def _message(given: object) -> Message:
    """A table's export has a null for each key that some other message has."""
    if not isinstance(given, dict) or not isinstance(given.get("role"), str):
        raise FormatError('each message must be an object with a "role" and a "content"')
    message = {key: value for key, value in given.items() if value is not None and (key, value) != ("tool_calls", [])}
    if message.get("weight", 1) not in (0, 1):
        raise FormatError('the "weight" of a message must be 0 or 1')
    if "tool_calls" not in message:
        return message | {"content": _content(message.get("content"))}
    if not isinstance(message["tool_calls"], list):
        raise FormatError('"tool_calls" must be a list')
    calls = [_tool_call(call) for call in message["tool_calls"]]
    return message | {"content": _content(message.get("content", "")), "tool_calls": calls}


def _messages(given: object, key: str) -> list[Message]:
    if not isinstance(given, list):
        raise FormatError(f'"{key}" must be a list of messages')
    return [_message(each) for each in given]


def _template_variables(record: dict[str, Any]) -> dict[str, Any]:
    variables = _parsed(record.get("chat_template_kwargs", {}), '"chat_template_kwargs"')
    if not isinstance(variables, dict) or not variables.keys().isdisjoint(_TEMPLATE_ARGUMENTS):
        raise FormatError('"chat_template_kwargs" must be an object, with variables that are the template\'s own')
    variables = variables | ({"tools": tools} if (tools := _parsed(record.get("tools") or None, '"tools"')) else {})
    for name in ("tools", "documents"):
        items = variables.get(name) or []
        if not isinstance(items, list) or not all(isinstance(each, dict) for each in items):
            raise FormatError(f'"{name}" must be a list of objects')
    return variables


class ExampleEncoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._start = start_tokens(tokenizer)
        self._end = [] if (end := tokenizer.end_token) is None else [end]
        self.stops = {*self._end, *GenerationConfig([tokenizer.folder], "none").end_tokens}

    def encode(self, record: object) -> list[Example]:
        given = {key: value for key, value in record.items() if value is not None} if isinstance(record, dict) else {}
        if "prompt" in given and "completion" in given:
            prompt, completion = given["prompt"], given["completion"]
            if isinstance(prompt, str) and isinstance(completion, str):
                return [self._completion(prompt, completion)]
            if not isinstance(prompt, list) or not isinstance(completion, list):
                raise FormatError('"prompt" and "completion" must both be strings, or both lists of messages')
            messages = _messages(prompt, "prompt") + _messages(completion, "completion")
            return list(self._chat(messages, len(prompt), _template_variables(given)))
        if "messages" in given:
            return list(self._chat(_messages(given["messages"], "messages"), 0, _template_variables(given)))
        if isinstance(given.get("text"), str):
            return [self._text(given["text"])]
        keys = f"; its keys are {json.dumps(list(given)[:8], ensure_ascii=False)[1:-1]}" if given else ""
        raise FormatError(
            f'a line must be an object with "messages", "prompt" and "completion", or a string "text"{keys}'
        )

    def _plain(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)

    def _started(self, text: str) -> list[int]:
        ids = self._plain(text)
        return ids if ids[: len(self._start)] == self._start else self._start + ids

    def _ended(self, ids: list[int], first: int) -> Example:
        """Nothing predicts an example's first token."""
        ids = ids if ids and ids[-1] in self.stops else ids + self._end
        if len(ids) <= max(first, 1):
            raise DataError("it has too few tokens to learn from")
        return Example(ids, [slice(max(first, 1), len(ids))])

    def _text(self, text: str) -> Example:
        if not text:
            raise DataError('its "text" is empty')
        return self._ended(self._started(text), len(self._start))

    def _completion(self, prompt: str, completion: str) -> Example:
        if not completion.strip():
            raise DataError('it has no answer: its "completion" is empty')
        joined = self._after_prompt(self._started(prompt), self._started(prompt + completion))
        if not joined:
            raise DataError("its prompt and its completion change each other's tokens; put a space between them")
        return self._ended(*joined)

    def _bytes(self, ids: list[int]) -> bytes:
        return b"".join(map(self._tokenizer.token_bytes, ids))

    def _spell(self, piece: bytes) -> list[int] | None:
        """The ids of a piece within a text. A line break takes the space that a tokenizer may put at a text's start."""
        for before in ("", "\n"):
            ids = self._plain(before + piece.decode(errors="replace"))[len(self._plain(before)) :]
            if self._bytes(ids) == piece:
                return ids
        return None

    def _after_prompt(self, prompt: list[int], whole: list[int]) -> tuple[list[int], int] | None:
        """The ids of the whole and where its answer starts, or None if it does not start with the prompt's text.

        A token that spans the boundary is divided there. If the tokenizer cannot spell its rest, it is the answer's.
        """
        end = shared = _shared_length(prompt, whole)
        tail, spanning = self._bytes(prompt[shared:]), b""
        while end < len(whole) and len(spanning) < len(tail):
            spanning += self._bytes(whole[end : end + 1])
            end += 1
        if not spanning.startswith(tail):
            return None
        rest = self._spell(spanning[len(tail) :]) if spanning != tail else []
        return (whole, end - 1) if rest is None else (prompt + rest + whole[end:], len(prompt))

    def _after_last_special(self, prompt: list[int], whole: list[int]) -> tuple[list[int], int] | None:
        """For a template that writes a prompt differently once it has an answer, as Mistral's does."""
        special = next(filter(self._tokenizer.is_special, reversed(prompt)), None)
        ours, theirs = ([at for at, token in enumerate(ids) if token == special] for ids in (prompt, whole))
        if not ours or len(ours) != len(theirs):
            return None
        joined = self._after_prompt(prompt[ours[-1] :], whole[theirs[-1] :])
        return (prompt[: ours[-1]] + joined[0], ours[-1] + joined[1]) if joined else None

    def _turn(self, messages: list[Message], variables: dict[str, Any]) -> tuple[list[int], int]:
        """The ids of a chat that ends in an answer, and where that starts."""
        prompt = self._tokenizer.encode_chat(messages[:-1], **variables)
        whole = self._tokenizer.encode_chat(messages, add_generation_prompt=False, **variables)
        if joined := self._after_prompt(prompt, whole) or self._after_last_special(prompt, whole):
            return joined
        # A generation prompt may open the answer, as with <think>, in a way that no finished answer is written.
        history = self._tokenizer.encode_chat(messages[:-1], add_generation_prompt=False, **variables)
        if (shared := _shared_length(prompt, whole)) > len(history) and whole[: len(history)] == history:
            return whole, shared
        raise DataError(
            f"the chat template changes the earlier messages when message {len(messages)} follows, so that answer "
            'cannot be told from its prompt; give the two as the strings "prompt" and "completion"'
        )

    def _up_to_end(self, ids: list[int], first: int) -> list[int]:
        """Leaves out what the template writes after the answer's end token, and adds that token if there is none."""
        for at in range(first, len(ids)):
            if ids[at] in self.stops:
                return ids[: at + 1]
        last = len(ids) - 1
        while last > first and self._bytes([ids[last]]).isspace():
            last -= 1
        if not self._tokenizer.is_special(ids[last]):
            return ids + self._end
        name = self._bytes([ids[last]]).decode()
        warnings.warn(
            f"the chat template ends answers with {name}, at which generation does not stop; "
            f"add {ids[last]} to eos_token_id in generation_config.json",
            stacklevel=1,
        )
        return ids[: last + 1]

    def _chat(self, messages: list[Message], first: int, variables: dict[str, Any]) -> Iterator[Example]:
        """Only messages from `first` on are learned. One that opens the chat answers nothing."""
        example = None
        for at in range(max(first, 1), len(messages)):
            message = messages[at]
            if message["role"] != "assistant" or message.get("weight") == 0:
                continue
            ids, start = self._turn(messages[: at + 1], variables)
            if len(ids) == start or not (message["content"].strip() or "tool_calls" in message):
                raise DataError(f"message {at + 1} is an empty answer")
            if not message["content"].strip() and ids[start] in self.stops:
                raise DataError(f'the chat template leaves out the "tool_calls" of message {at + 1}')
            ids = self._up_to_end(ids, start)
            if example and (len(example.ids) > start or ids[: len(example.ids)] != example.ids):
                yield example
                example = None
            example = Example(ids, [*(example.answers if example else []), slice(max(start, 1), len(ids))])
        if not example:
            raise DataError('it has no answer: no message with the role "assistant" follows a prompt')
        yield example
