"""What the server answers."""

import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import openai
import pytest
import tokenizers
import torch
import transformers
from serving import CHAT, HELLO, TEXT, Client, open_model, served

import fuse8
from fuse8.server.choice import StopStrings


@pytest.fixture
def model(folder: Path) -> fuse8.LanguageModel:
    return open_model(folder)


@pytest.fixture
def client(model: fuse8.LanguageModel) -> Iterator[Client]:
    with served(model) as client:
        yield client


@pytest.fixture
def byte_folder(folder: Path) -> Path:
    """Its model has a token for each byte."""
    pieces = ["<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    vocabulary = {"type": "BPE", "vocab": {piece: at for at, piece in enumerate(pieces)}, "merges": []}
    for name, changes in (
        ("tokenizer.json", {"model": vocabulary, "pre_tokenizer": byte_level, "decoder": byte_level}),
        ("config.json", {"vocab_size": 288}),  # many models have spare rows, up to a round number
    ):
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))
    (folder / "model.safetensors").unlink()
    fuse8.save_tensors(fuse8.compile(folder, target="cpu").initial_params(), folder / "model.safetensors")
    return folder


@pytest.fixture
def byte_client(byte_folder: Path) -> Iterator[Client]:
    with served(open_model(byte_folder)) as client:
        yield client


def schema(definition: object) -> dict[str, Any]:
    return {"type": "json_schema", "json_schema": {"name": "reply", "strict": True, "schema": definition}}


def test_openai_s_client_gets_the_model_s_replies(model: fuse8.LanguageModel) -> None:
    chats: list[Any] = [[{"role": "user", "content": text}] for text in ("the cat", "a dog ran", "tree", "on and on")]
    expected = [model.generate(chat, max_new_tokens=9) for chat in chats]
    assert len(set(expected)) > 1
    with served(model) as client, openai.OpenAI(base_url=f"http://localhost:{client.port}/v1", api_key="x") as api:
        assert [each.id for each in api.models.list()] == [api.models.retrieve("tiny").id] == ["tiny"]

        def ask(chat: Any, **more: Any) -> Any:
            return api.chat.completions.create(model="tiny", messages=chat, max_completion_tokens=9, **more)

        with ThreadPoolExecutor(12) as pool:
            replies = list(pool.map(ask, chats * 3))
        assert [each.choices[0].message.content for each in replies] == expected * 3
        *chunks, last = ask(chats[0], stream=True, stream_options={"include_usage": True})
        assert chunks[0].choices[0].delta.role == "assistant"
        assert "".join(each.choices[0].delta.content or "" for each in chunks) == expected[0]
        assert [each.choices[0].finish_reason for each in chunks[-2:]] == [None, replies[0].choices[0].finish_reason]
        assert (last.choices, last.usage) == ([], replies[0].usage)
        assert ask([*chats[0], replies[0].choices[0].message.model_dump(), *chats[1]]).choices
        with pytest.raises(openai.NotFoundError, match="this server has 'tiny'"):
            api.chat.completions.create(model="other", messages=chats[0])


def test_messages_come_in_several_forms(client: Client) -> None:
    def ask(content: object) -> tuple[str, int]:
        reply = client.ok(CHAT, messages=[{"role": "user", "content": content}], max_tokens=6)
        return reply["choices"][0]["message"]["content"], reply["usage"]["prompt_tokens"]

    assert ask([{"type": "text", "text": "the"}, {"type": "text", "text": "cat"}]) == ask("the cat")
    assert ask("the </s> cat") == ask("the unknown cat")


def test_prompts_come_in_several_forms(model: fuse8.LanguageModel, client: Client) -> None:
    def texts(prompt: object, **more: object) -> list[str]:
        choices = client.ok(TEXT, prompt=prompt, ignore_eos=True, **more)["choices"]
        assert [(each["index"], each["finish_reason"]) for each in choices] == [
            (at, "length") for at in range(len(choices))
        ]
        return [each["text"] for each in choices]

    prompts = ["the cat", "a dog ran"]
    ids = [model.tokenizer.encode(prompt) for prompt in prompts]
    first, second = texts(prompts)
    assert first != second
    assert texts(ids) == texts(prompts[0]) + texts(ids[1]) == [first, second]
    assert texts(prompts, n=2, temperature=0) == [first, first, second, second]
    assert texts(ids, echo=True) == [prompts[0] + first, prompts[1] + second]
    usage = client.ok(TEXT, prompt=prompts, n=3, ignore_eos=True)["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"], usage["total_tokens"]) == (5, 6 * 16, 101)


def test_sampling_reaches_the_engine(folder: Path) -> None:
    (folder / "generation_config.json").write_text('{"do_sample": true, "temperature": 3.0, "eos_token_id": 1}')
    model = open_model(folder)
    cases: list[dict[str, Any]] = [{}, {"temperature": 0}, {"top_k": 2}, {"top_p": 0.4}, {"min_p": 0.7}, {"seed": 8}]
    cases += [{"repetition_penalty": 9}, {"presence_penalty": 2}, {"frequency_penalty": 2}, {"logit_bias": {7: 4}}]
    expected = [
        model.generate("the cat", **{"seed": 7, "max_new_tokens": 40, "end_tokens": ()} | each) for each in cases
    ]
    assert len(set(expected)) == len(cases)
    with served(model, sampling={"seed": 7, "max_new_tokens": 40}) as client:

        def texts(**case: object) -> list[str]:
            return [each["text"] for each in client.ok(TEXT, prompt="the cat", ignore_eos=True, **case)["choices"]]

        assert [texts(**case)[0] for case in cases] == expected
        assert texts(n=2) == [expected[0], expected[5]]
        assert texts(top_p=0) == [expected[1]]
        assert texts(top_k=-1, temperature=None) == [expected[0]]
        assert texts(seed=-1) == texts(seed=2**64 - 1)


def test_a_request_that_asks_to_draw_does_so(client: Client) -> None:
    def text(**more: object) -> str:
        return client.ok(TEXT, prompt="the", max_tokens=60, ignore_eos=True, seed=1, **more)["choices"][0]["text"]

    assert text(top_p=0.99) == text(top_p=0.99, temperature=1) != text() == text(top_p=1, top_k=-1, min_p=0)
    assert text(n=2) == text(temperature=1)


def test_each_ending_has_its_reason(client: Client) -> None:
    def ending(**body: object) -> tuple[str, str, int]:
        reply = client.ok(CHAT, messages=HELLO, **body)
        (choice,), usage = reply["choices"], reply["usage"]
        return choice["message"]["content"], choice["finish_reason"], usage["completion_tokens"]

    assert ending(logit_bias={1: 100}) == ("", "stop", 1)
    assert ending(logit_bias={1: 100, 7: 50}, min_tokens=2) == ("cat cat", "stop", 3)
    assert ending(logit_bias={7: 100}, max_tokens=2) == ("cat cat", "length", 2)
    assert ending(logit_bias={7: 100}, stop="t cat c") == ("ca", "stop", 3)
    assert ending(logit_bias={7: 100}, stop="t cat c", max_tokens=2) == ("cat cat", "length", 2)
    assert ending(logit_bias={7: 100}, stop="cat", min_tokens=2) == ("cat cat ", "stop", 3)
    assert ending(logit_bias={7: 100})[1] == "length"  # at the end of the context


@pytest.mark.parametrize("size", [1, 2, 3, 100])
def test_stop_strings_hold_back_only_what_may_become_one(size: int) -> None:
    text, stops, passed = "a ab aab aabd aaabc more", StopStrings(["zz", "aabc", "bc"]), ""
    for at in range(0, len(text), size):
        passed += stops.push(text[at : at + size])
        if stops.is_found:
            break
        assert passed + stops.held == text[: at + size]
        assert stops.held in ("", "a", "aa", "aab", "b")
    assert (passed, stops.is_found) == ("a ab aab aabd a", True)


def test_a_shared_prefix_shows_in_the_usage(client: Client) -> None:
    usages = [client.ok(TEXT, prompt=[7] * 40 + [last], max_tokens=1)["usage"] for last in (8, 9)]
    first, second = (usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    assert first == 0 and 32 <= second <= 40
    assert client.metric("fuse8_cached_tokens_total") == second
    assert client.metric('fuse8_requests_total{path="/v1/completions",status="200"}') == 2
    assert client.metric("fuse8_time_to_first_token_seconds_count") == 2


def test_scores_are_those_of_transformers(folder: Path, client: Client) -> None:
    """As lm-eval asks for them and reads them: in a batch, with one token more, which it drops."""
    peer = transformers.LlamaForCausalLM.from_pretrained(folder)
    long = np.random.default_rng(0).integers(2, 16, 70).tolist()
    prompts = [long, long[:50], [5], [5, 7, 9]]
    client.ok(TEXT, prompt=long)  # a cached prefix must not leave scores out
    for new_tokens in (1, 0):
        reply = client.ok(TEXT, prompt=prompts, echo=True, logprobs=1, max_tokens=new_tokens, temperature=0, seed=1234)
        assert reply["usage"]["completion_tokens"] == new_tokens * len(prompts)
        for prompt, choice in zip(prompts, reply["choices"], strict=True):
            rows = peer(torch.tensor([prompt])).logits[0].detach().log_softmax(-1).numpy()
            tokens = prompt[1:] + [rows[-1].argmax()] * new_tokens
            (none, *scores), (no_top, *tops) = choice["logprobs"]["token_logprobs"], choice["logprobs"]["top_logprobs"]
            assert (none, no_top) == (None, None)
            assert scores == pytest.approx([rows[at, token] for at, token in enumerate(tokens)], abs=1e-4)
            is_greedy = [score == max(top.values()) for score, top in zip(scores, tops, strict=True)]
            assert is_greedy == [rows[at].argmax() == token for at, token in enumerate(tokens)]


def test_offsets_and_bytes_spell_the_text(byte_client: Client) -> None:
    body = {"prompt": "é<s>a", "echo": True, "logprobs": 0, "response_format": schema({"const": "大b"})}
    (choice,) = byte_client.ok(TEXT, **body)["choices"]
    assert choice["text"] == 'é<s>a"大b"'
    parts = [f"bytes:\\x{each:02x}" for each in "é大".encode()]
    assert choice["logprobs"]["tokens"] == [*parts[:2], "<s>", "a", '"', *parts[2:], "b", '"', "</s>"]
    assert choice["logprobs"]["text_offset"] == [0, 0, 1, 4, 5, 6, 6, 6, 7, 8, 9]
    *chunks, done = byte_client.ok(TEXT, stream=True, **body)
    streamed = [each["choices"][0] for each in chunks]
    assert ("".join(each["text"] for each in streamed), done) == (choice["text"], "[DONE]")
    assert {key: [x for each in streamed for x in each["logprobs"][key]] for key in choice["logprobs"]} == choice[
        "logprobs"
    ]

    reply = byte_client.ok(
        CHAT, messages=HELLO, logprobs=True, top_logprobs=20, response_format=body["response_format"]
    )
    content = reply["choices"][0]["logprobs"]["content"]
    assert b"".join(bytes(each["bytes"]) for each in content).decode() == '"大b"</s>'
    for each in content:
        tops = [top["logprob"] for top in each["top_logprobs"]]
        assert len(tops) == 20 and tops == sorted(tops, reverse=True) and each["logprob"] <= tops[0] < 0


def test_a_stream_never_shows_a_stop_string(byte_client: Client) -> None:
    forced = schema({"const": "大 ab 🙂 a🙂c d"})
    *chunks, _ = byte_client.ok(CHAT, messages=HELLO, stream=True, n=2, stop=["a🙂c"], response_format=forced)
    for index in range(2):
        own = [each["choices"][0] for each in chunks if each["choices"][0]["index"] == index]
        assert "".join(each["delta"].get("content", "") for each in own) == '"大 ab 🙂 '
        assert [each["finish_reason"] for each in own] == [None] * (len(own) - 1) + ["length"]


def test_replies_follow_a_schema(byte_client: Client) -> None:
    fields = {"age": {"type": "integer", "minimum": 10, "maximum": 99}, "pet": {"enum": ["cat", "dog"]}}
    person = {"type": "object", "properties": fields, "required": [*fields], "additionalProperties": False}
    choices = byte_client.ok(CHAT, messages=HELLO, n=12, seed=0, response_format=schema(person))["choices"]
    people = [json.loads(each["message"]["content"]) for each in choices]
    assert all(each.keys() == fields.keys() and 10 <= each["age"] <= 99 for each in people)
    assert {each["pet"] for each in people} == {"cat", "dog"}
    assert {each["finish_reason"] for each in choices} == {"stop"}
    closing = {2 + ord("}") - ord("!"): 50}
    reply = byte_client.ok(CHAT, messages=HELLO, response_format={"type": "json_object"}, logit_bias=closing)
    assert reply["choices"][0]["message"]["content"] == "{}"

    for bad, reason in (
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"type": "thing"}, "thing"),
        ({"$ref": "#/$defs/absent"}, "absent"),
        ({"type": "string", "pattern": "("}, "regex"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
        ({"enum": [1, 1234567890123456789]}, "enum has 1234567890123456789"),
        ({"properties": {"enum": {"const": {"maximum": [-(2**53) - 1]}}}}, "const has -9007199254740993"),
        ({"const": 1e15 + 0.5}, "const has"),
        ({"const": 1e-25}, "const has"),
        ({"anyOf": [{"type": "integer", "exclusiveMinimum": 2**53}]}, "exclusiveMinimum has"),
        ({"type": "number", "multipleOf": 0.1, "minimum": 0.25, "maximum": 0.35}, "in an enum"),
    ):
        status, reply = byte_client.ask(CHAT, {"messages": HELLO, "response_format": schema(bad)})
        assert (status, reply["error"]["param"]) == (400, "response_format")
        assert reason in reply["error"]["message"]


def test_a_schema_may_spell_special_tokens_and_have_wide_bounds(byte_client: Client) -> None:
    def answer(definition: object, **more: Any) -> tuple[str, str]:
        (choice,) = byte_client.ok(CHAT, messages=HELLO, response_format=schema(definition), **more)["choices"]
        return choice["message"]["content"], choice["finish_reason"]

    for value in ("a</s>b", "<s>x", {"</s>": 2**53 - 1}, 0.1):
        assert answer({"const": value}) == (json.dumps(value), "stop")
    assert answer({"const": "a b"}, stop=" b") == ('"a', "length")
    largest_first = {2 + ord(str(digit)) - ord("!"): 10 + 10 * digit for digit in range(10)}
    for least, most in ((-(2**63), 2**63 - 1), (0, 9999999999999999), (0, 10**30)):
        text, reason = answer({"type": "integer", "minimum": least, "maximum": most}, logit_bias=largest_first)
        assert 2**53 < int(text) <= most and reason == "stop"


def test_an_end_token_within_the_json_is_no_stop(byte_folder: Path) -> None:
    (byte_folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, 2 + ord("b") - ord("!")]}))
    with served(open_model(byte_folder)) as client:
        status, reply = client.ask(CHAT, {"messages": HELLO, "response_format": schema({"const": "abc"})})
    assert (status, reply["error"]["param"]) == (400, "response_format")


def test_the_servers_end_tokens_also_end_a_grammar(byte_folder: Path) -> None:
    end = 2 + ord("z") - ord("!")
    with served(open_model(byte_folder), sampling={"end_tokens": [end]}) as client:
        for body, text in (({"logit_bias": {end: 100}}, ""), ({"response_format": schema({"const": "ab"})}, '"ab"')):
            (choice,) = client.ok(CHAT, messages=HELLO, max_tokens=20, **body)["choices"]
            assert (choice["message"]["content"], choice["finish_reason"]) == (text, "stop")


@pytest.mark.parametrize("own", [{}, {"max_new_tokens": 5}, {"max_length": 12}])
def test_a_default_length_gives_way_to_min_tokens(folder: Path, own: dict[str, int]) -> None:
    (folder / "generation_config.json").write_text(json.dumps(own))
    with served(open_model(folder), sampling={} if own else {"max_new_tokens": 5}) as client:
        for path, body in ((CHAT, {"messages": HELLO}), (TEXT, {"prompt": "the"})):
            assert client.ok(path, **body, min_tokens=20)["usage"]["completion_tokens"] == 20
            assert client.ask(path, body | {"min_tokens": 128})[1]["error"]["code"] == "context_length_exceeded"
        assert client.ok(CHAT, messages=HELLO, min_tokens=2, ignore_eos=True)["usage"]["completion_tokens"] <= 6
