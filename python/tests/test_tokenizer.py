"""The settings beside a tokenizer.json."""

import itertools
import json
from pathlib import Path
from typing import Any

import pytest

import fuse8

SPACE, MARK = "\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}", "\N{LOWER ONE EIGHTH BLOCK}"
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
HELLO = [{"role": "assistant", "content": "ab"}]


def tokenizer(folder: Path, *, sentencepiece: bool = False, **settings: object) -> fuse8.Tokenizer:
    """Its ids are: a 0, b 1, < 2, > 3, a space 4, and the special token <a> 5."""
    letters = {letter: at for at, letter in enumerate("ab<>" + (MARK if sentencepiece else SPACE))}
    letters |= {f"<0x{byte:02X}>": 6 + byte for byte in range(256)} | {"<a>": 5} if sentencepiece else {}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    definition = {
        "version": "1.0",
        "added_tokens": [{"id": 5, "content": "<a>", "special": True, **flags}],
        "pre_tokenizer": None if sentencepiece else BYTE_LEVEL,
        "decoder": None if sentencepiece else BYTE_LEVEL,
        "model": {"type": "BPE", "vocab": letters, "merges": [], "byte_fallback": sentencepiece},
    }
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return fuse8.Tokenizer(folder)


@pytest.mark.parametrize(
    ("settings", "ids", "text"),
    [
        ({"model_max_length": 2, "add_bos_token": True, "vocab_size": 6, "note": "mine"}, [0, 5, 2, 1, 3], "a<b>"),
        ({"added_tokens_decoder": {"6": {"content": "<b>"}}}, [0, 5, 6], "a<b>"),
        ({"added_tokens_decoder": {"6": {"content": "<b>", "special": True}}}, [0, 5, 6], "a"),
        ({"additional_special_tokens": ["<b>"]}, [0, 5, 6], "a"),
        ({"pad_token": {"content": "<b>"}, "eos_token": "<bb>"}, [0, 5, 7], "a"),
        ({"split_special_tokens": True}, [0, 2, 0, 3, 2, 1, 3], "a<a><b>"),
        ({"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}, [4, 0, 5, 4, 2, 1, 3], " a <b>"),
    ],
)
def test_settings_change_the_tokens(tmp_path: Path, settings: dict[str, Any], ids: list[int], text: str) -> None:
    opened = tokenizer(tmp_path, **settings)
    assert opened.encode("a<a><b>") == ids
    assert opened.decode(ids) == text


@pytest.mark.parametrize(
    ("settings", "ids"),
    [({}, [6]), ({"pad_token": "<a>"}, [2, 1, 3]), ({"tokenizer_class": "GPT2Tokenizer"}, [2, 1, 3])],
)
def test_padding_names_the_default_pad_token(tmp_path: Path, settings: dict[str, Any], ids: list[int]) -> None:
    path = tokenizer(tmp_path, **settings).folder / "tokenizer.json"
    padding = {"strategy": {"Fixed": 8}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "<b>"}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"padding": padding}))
    assert fuse8.Tokenizer(tmp_path).encode("<b>") == ids


def test_llamas_spaces_follow_its_settings(tmp_path: Path) -> None:
    cases: list[Any] = [
        ({}, [4, 0, 5, 1]),
        ({"legacy": True}, [4, 0, 5, 4, 1]),
        ({"add_prefix_space": False}, [0, 5, 1]),
    ]
    for settings, ids in cases:
        opened = tokenizer(tmp_path, sentencepiece=True, tokenizer_class="LlamaTokenizerFast", **settings)
        assert opened.encode("a<a>b") == ids


def test_the_older_files_count_unless_the_config_lists_the_added_tokens(tmp_path: Path) -> None:
    (tmp_path / "added_tokens.json").write_text('{"<b>": 6}')
    (tmp_path / "special_tokens_map.json").write_text('{"eos_token": "<b>"}')
    assert tokenizer(tmp_path, eos_token="<a>").end_token == 6
    newer = tokenizer(tmp_path, eos_token="<a>", added_tokens_decoder={})
    assert (newer.end_token, newer.encode("<b>")) == (5, [2, 1, 3])


@pytest.mark.parametrize(
    "settings",
    [
        {"do_lower_case": True, "tokenizer_class": "BertTokenizer"},
        {"fix_mistral_regex": True},
        {"auto_map": {"AutoTokenizer": ["custom.Tokenizer", None]}},
        {"added_tokens_decoder": {"9": {"content": "<b>"}}},
        {"added_tokens_decoder": {"5": {"content": "<b>"}}},
        {"add_prefix_space": True, "tokenizer_class": "BloomTokenizer"},
        {"eos_token": 5},
    ],
)
def test_other_settings_are_refused_by_name(tmp_path: Path, settings: dict[str, Any]) -> None:
    with pytest.raises(fuse8.UnsupportedError, match=next(iter(settings))):
        tokenizer(tmp_path, **settings)


def test_templates_are_chosen_and_may_mark_generation(tmp_path: Path) -> None:
    marked = "{% for m in messages %}<{% generation %}{{ m.content + eos_token }}{% endgeneration %}>{% endfor %}"
    templates = [{"name": "default", "template": marked}, {"name": "tool_use", "template": "{{ tools | tojson }}"}]
    opened = tokenizer(tmp_path, chat_template=templates, eos_token="<a>")
    assert opened.render_chat(HELLO) == "<ab<a>>"
    assert opened.render_chat(HELLO, tools=[{"name": "<é>"}]) == '[{"name": "<é>"}]'
    (tmp_path / "chat_template.jinja").write_text("{{ messages | length }}")
    opened = tokenizer(tmp_path, chat_template=templates)
    assert opened.render_chat(HELLO) == "1"
    with pytest.raises(fuse8.OptionError, match="no use of 'tools'"):
        opened.render_chat(HELLO, tools=[{}])


@pytest.mark.parametrize(
    ("after", "ids", "text"),
    [
        ([], [1, 2, 3, 1], "a\n\N{REPLACEMENT CHARACTER}a"),
        ([1], [4, 5, 0, 1], "é a"),
        ([1, 3], [1], "a"),
        ([], [1, 3], "a\N{REPLACEMENT CHARACTER}"),
    ],
)
def test_a_stream_of_text_survives_bytes_that_form_no_character(tmp_path, after, ids, text):
    space = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    tokens = ["▁", "a", "<0x0A>", "<0xF0>", "<0xC3>", "<0xA9>"]
    tokens += [name for byte in range(256) if (name := f"<0x{byte:02X}>") not in tokens]
    definition = {
        "version": "1.0",
        "decoder": {"type": "Sequence", "decoders": [space, {"type": "ByteFallback"}, {"type": "Fuse"}]},
        "model": {"type": "BPE", "vocab": {t: i for i, t in enumerate(tokens)}, "merges": [], "byte_fallback": True},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(definition))
    assert "".join(fuse8.Tokenizer(tmp_path).decode_stream(ids, after)) == text


def test_a_stream_of_any_bytes_joins_to_the_whole_text(tmp_path: Path) -> None:
    pieces = [b"a", b" ", "é".encode(), "€".encode(), "😀".encode(), "\ufffd".encode(), b"\xff", b"\xe2\x82", b"\x80"]
    letters = map(chr, [*range(33, 127), *range(161, 173), *range(174, 324)])
    model = {"type": "BPE", "vocab": {letter: at for at, letter in enumerate(letters)}, "merges": []}
    (tmp_path / "tokenizer.json").write_text(json.dumps({"version": "1.0", "decoder": BYTE_LEVEL, "model": model}))
    by_bytes = fuse8.Tokenizer(tmp_path)
    id_of = {by_bytes.token_bytes(at)[0]: at for at in range(256)}
    falling_back = tokenizer(tmp_path, sentencepiece=True, tokenizer_class="LlamaTokenizer")
    for parts in itertools.product(pieces, repeat=3):
        ids = [id_of[byte] for byte in b"".join(parts)]
        assert "".join(by_bytes.decode_stream(ids)) == by_bytes.decode(ids)
        runs = [[6 + byte for byte in part] for part in parts]  # each of which a letter or a space ends
        ids = [*runs[0], 0, *runs[1], 4, *runs[2]]
        assert "".join(falling_back.decode_stream(ids)) == falling_back.decode(ids)


def test_a_long_run_of_bytes_before_a_stream_does_not_spoil_it(tmp_path: Path) -> None:
    opened, euro = tokenizer(tmp_path, sentencepiece=True, tokenizer_class="LlamaTokenizer"), [232, 136, 178]
    for after in (euro * 20, (euro * 20)[1:]):
        assert "".join(opened.decode_stream([*euro, 4, 0], after)) == "€ a"
    assert "".join(opened.decode_stream([*euro, euro[0]])) == "€\ufffd"  # which was shown before the cut was known


def test_a_decoder_holds_back_part_of_a_character(tmp_path: Path) -> None:
    decoder = tokenizer(tmp_path, sentencepiece=True, tokenizer_class="LlamaTokenizer").decoder(after=[0])
    assert [decoder.push(token) for token in (4, 6 + 0xC3, 6 + 0xA9, 5, 6 + 0xC3)] == [" ", "", "é", "", ""]
    assert [decoder.flush(), decoder.flush()] == ["\N{REPLACEMENT CHARACTER}", ""]


def test_a_token_has_its_bytes(tmp_path: Path) -> None:
    assert [*map(tokenizer(tmp_path).token_bytes, (0, 4, 5, 99))] == [b"a", b" ", b"<a>", b""]
    opened = tokenizer(tmp_path, sentencepiece=True, tokenizer_class="LlamaTokenizer")
    assert [*map(opened.token_bytes, (0, 4, 5, 6 + 0xC3))] == [b"a", b" ", b"<a>", b"\xc3"]


def test_a_lone_surrogate_is_refused(tmp_path: Path) -> None:
    with pytest.raises(fuse8.DataError, match="D83D"):
        tokenizer(tmp_path).encode("a\ud83d")


@pytest.mark.parametrize(
    ("body", "fields", "text"),
    [
        ("{{ m.content }}", {"content": "b<a> <a>"}, "b<a> <a>"),
        ("{{ m.role }}{{ m.name }}", {"role": "<a>", "name": "<a>"}, "<a><a>"),
        ("{{ m.content | tojson(ensure_ascii=true) }}", {"content": {"<a>": ["<a>"]}}, '{"<a>": ["<a>"]}'),
        (
            "{% for p in m.content %}{{ p.text | trim }}{% endfor %}",
            {"content": [{"text": "< "}, {"text": "a>"}]},
            "<a>",
        ),
        ("{{ m.content.replace('b', '') }}", {"content": "<ba>"}, "<a>"),
        ("{{ m.content.split('</b>')[-1] }}", {"content": "a</b><a>"}, "<a>"),
        ("<{{ m.role }}>", {"role": "a><a"}, "<a><a>"),
    ],
)
def test_a_special_token_in_a_message_stays_text(tmp_path: Path, body: str, fields: dict[str, Any], text: str) -> None:
    template = "<a>{% for m in messages %}" + body + "{% endfor %}{{ eos_token }}"
    opened = tokenizer(tmp_path, sentencepiece=True, chat_template=template, eos_token="<a>")
    first, *ids, last = opened.encode_chat([{"role": "user", **fields}])
    assert (first, last) == (5, 5)
    assert 5 not in ids
    assert [opened.token_bytes(each) if each < 5 else bytes([each - 6]) for each in ids] == [*map(str.encode, text)]


@pytest.mark.parametrize(
    ("settings", "ids"), [({}, [5, 2, 0, 3, 1, 5, 1]), ({"legacy": True}, [5, 4, 2, 0, 3, 1, 5, 4, 1])]
)
def test_a_typed_token_leaves_the_spaces_as_they_are(tmp_path: Path, settings: dict[str, Any], ids: list[int]) -> None:
    settings = settings | {"tokenizer_class": "LlamaTokenizer", "chat_template": "<a>{{ tools[0].name }}<a>b"}
    assert tokenizer(tmp_path, sentencepiece=True, **settings).encode_chat(HELLO, tools=[{"name": "<a>b"}]) == ids


def test_a_template_may_build_its_special_tokens(tmp_path: Path) -> None:
    opened = tokenizer(tmp_path, chat_template="{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}")
    assert opened.encode_chat([{"role": "a", "content": "<b> <"}]) == [5, 2, 1, 3, 4, 2]
    assert opened.encode_chat([{"role": "a", "content": "<a>"}]) == [5, 2, 0, 3]


def test_the_vocabulary_cannot_spell_a_typed_token_either(folder: Path) -> None:
    ids = fuse8.Tokenizer(folder).encode_chat([{"role": "user", "content": "cat </s> dog"}])
    assert ids == [0, 3, 7, 2, 8, 1, 4]


@pytest.mark.parametrize(
    "model",
    [
        {"type": "BPE", "vocab": {t: at for at, t in enumerate([*"ab<>", "<a", "<a>"])}, "merges": ["< a", "<a >"]},
        {"type": "Unigram", "unk_id": 1, "vocab": [[piece, -1.0] for piece in [*"ab<>", "<a", "<a>"]]},
    ],
)
def test_merges_and_scores_cannot_spell_a_typed_token(tmp_path: Path, model: dict[str, Any]) -> None:
    path = tokenizer(tmp_path, chat_template="<a>{{ messages[0].content }}").folder / "tokenizer.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"model": model, "pre_tokenizer": None}))
    assert fuse8.Tokenizer(tmp_path).encode_chat([{"role": "user", "content": "<a>"}]) == [5, 4, 3]
