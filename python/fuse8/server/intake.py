"""From the body of a request to the sequences that answer it: prompts, sampling settings and grammar."""

import inspect
from typing import Any

from .._sampling import Sampling
from ..errors import DataError, FormatError, OptionError, UnsupportedError
from ..generation import LanguageModel
from .choice import Choice, Prompt
from .errors import ApiError
from .grammar import Grammar, GrammarCompiler
from .protocol import Body, ChatBody, CompletionBody
from .worker import Generation

DEFAULT_COMPLETION_TOKENS = 16  # as in OpenAI's API. A chat runs to the end of the context
_AS_THEY_ARE = ("temperature", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")


class Intake:
    """Any thread may use it."""

    def __init__(self, model: LanguageModel, defaults: Sampling) -> None:
        self._tokenizer, self._info, self._defaults = model.tokenizer, model.engine.info, defaults
        model.engine.cancel(model.submit([0], **defaults))  # so that a bad default is refused now
        ends = defaults.get("end_tokens")
        self._grammars = GrammarCompiler(model, model.end_tokens if ends is None else ends)
        folder = model._config.sampling()
        self._default_temperature = defaults.get("temperature", folder.temperature)
        self._default_tokens = folder.max_new_tokens
        self._default_length = folder.max_length  # with the prompt
        self._reserved = {"self", "tools", "documents", *inspect.signature(self._tokenizer.encode_chat).parameters}

    def choices(self, body: ChatBody | CompletionBody) -> list[Choice]:
        common, grammar = self._keywords(body), self._grammar(body)
        prompts = [self._chat(body)] if isinstance(body, ChatBody) else [self._text(each, body) for each in body.prompt]
        choices: list[Choice] = []
        for prompt in prompts:
            keywords = common | self._room_for_min_tokens(body, prompt, common)
            for copy in range(body.n):
                own = {**keywords, "score_prompt": bool(prompt.offsets)}
                if "seed" in own:
                    own["seed"] = (own["seed"] + copy) % 2**64
                generation = Generation(prompt.ids, own, grammar.copy() if grammar else None)
                choices.append(Choice(len(choices), prompt, generation, body, self._tokenizer))
        return choices

    def _room_for_min_tokens(self, body: Body, prompt: Prompt, keywords: dict[str, Any]) -> dict[str, int]:
        """A default length gives way to what the request asks for."""
        most = keywords.get("max_new_tokens") or self._default_tokens
        if not most and self._default_length:
            most = max(self._default_length - len(prompt.ids), 1)
        return {"max_new_tokens": body.min_tokens} if body.min_tokens and 0 < most < body.min_tokens else {}

    def _chat(self, body: ChatBody) -> Prompt:
        if reserved := self._reserved & body.chat_template_kwargs.keys():
            raise ApiError(400, f"chat_template_kwargs cannot set '{min(reserved)}'", param="chat_template_kwargs")
        try:
            ids = self._tokenizer.encode_chat(
                [each.for_template() for each in body.messages], **body.chat_template_kwargs
            )
        except OptionError as problem:
            raise ApiError(400, self._without_path(problem), param="chat_template_kwargs") from None
        except (DataError, FormatError, UnsupportedError) as problem:
            raise ApiError(400, self._without_path(problem), param="messages") from None
        self._check(ids, body, "messages")
        return Prompt(ids)

    def _without_path(self, problem: Exception) -> str:
        return str(problem).replace(str(self._tokenizer.folder), "the model")

    def _text(self, prompt: str | list[int], body: CompletionBody) -> Prompt:
        ids = self._tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        self._check(ids, body, "prompt")
        if not body.echo:
            return Prompt(ids, ids)
        text = prompt if isinstance(prompt, str) else self._tokenizer.decode(ids)
        return Prompt(ids, ids, text, self._offsets(ids, text) if body.logprobs is not None else ())

    def _offsets(self, ids: list[int], text: str) -> list[int]:
        decoder, offsets, at = self._tokenizer.decoder(), [], 0
        for token in ids:
            offsets.append(min(at, len(text)))
            piece = decoder.push(token)
            if not piece:  # decoding leaves out a special token, which the text may have spelled
                spelling = self._tokenizer.token_bytes(token).decode(errors="ignore")
                piece = spelling if not self._tokenizer.decode([token]) and text.startswith(spelling, at) else ""
            at += len(piece)
        return offsets

    def _check(self, ids: list[int], body: Body, param: str) -> None:
        room, wanted = self._info.max_length, (body.min_tokens or 1) if body.max_tokens is None else body.max_tokens
        if not ids:
            raise ApiError(400, "the prompt is empty", param=param)
        if len(ids) + wanted > room:
            reason = f"the prompt has {len(ids)} and the reply needs {wanted}"
            message = f"this model's maximum context length is {room} tokens, but {reason}"
            raise ApiError(400, message, param=param, code="context_length_exceeded")
        self._check_token(max(ids), param)

    def _check_token(self, token: int, param: str) -> None:
        if token >= self._info.vocabulary:
            message = f"{param}: the token {token} is not among the model's {self._info.vocabulary}"
            raise ApiError(400, message, param=param)

    def _keywords(self, body: Body) -> dict[str, Any]:
        given = {name: getattr(body, name) for name in (*_AS_THEY_ARE, "seed")}
        given["min_new_tokens"] = body.min_tokens
        if body.top_k is not None:
            given["top_k"] = max(body.top_k, 0)
        if body.top_p is not None:
            given["top_p"] = max(body.top_p, 1e-9)  # 0 leaves the likeliest token
        asks_to_draw = body.n > 1 or given.get("top_k") or given.get("top_p", 1) < 1 or body.min_p
        if asks_to_draw and body.temperature is None and not self._default_temperature:
            given["temperature"] = 1.0
        if body.logit_bias:
            given["logit_bias"] = {int(token): bias for token, bias in body.logit_bias.items()}
            self._check_token(max(given["logit_bias"]), "logit_bias")
        if body.ignore_eos:
            given["end_tokens"] = ()
        if body.max_tokens is not None:
            given["max_new_tokens"] = max(body.max_tokens, 1)
            if (body.min_tokens or 0) > body.max_tokens:
                raise ApiError(400, "min_tokens must not be above max_tokens", param="min_tokens")
        elif isinstance(body, CompletionBody):
            given["max_new_tokens"] = self._defaults.get("max_new_tokens") or DEFAULT_COMPLETION_TOKENS
        given["logprobs"] = body.top_count
        return {name: value for each in (self._defaults, given) for name, value in each.items() if value is not None}

    def _grammar(self, body: Body) -> Grammar | None:
        if body.json_schema is None:
            return None
        for name in ("ignore_eos", "min_tokens"):
            if getattr(body, name):
                raise ApiError(
                    400, f"{name} cannot go with response_format, which decides where a reply ends", param=name
                )
        return self._grammars.compile(body.json_schema)
