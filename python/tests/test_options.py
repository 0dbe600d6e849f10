"""Goes over the library's table of compile options, so a new row is tested as soon as it is written."""

from pathlib import Path
from typing import Any

import pytest

import fuse8

SPEC = """
const width = 32
layer inner(x: f32[4, width]) -> y {
  param w: f32[width, width]
  y = gelu(linear(x, w))
}
layer model(x: f32[4, width]) -> y {
  y = inner(inner(x, name = "a"), name = "b")
}
"""
PRECISION = "a.w blockwise\n"


def sample(keyword: str, folder: Path) -> tuple[Any, str]:
    """A value other than the default, and how a plan stores it."""
    option = fuse8.compile_options()[keyword]
    known = {"defines": ({"width": 64}, "width=64"), "freeze": (["a.w"], "a.w"), "target": ("cpu", "cpu")}
    if keyword in known:
        return known[keyword]
    match option.type:
        case fuse8.OptionType.FLAG:
            return True, "1"
        case fuse8.OptionType.INTEGER:
            number = int(option.default) + (1 if int(option.default) < option.most else -1)
            return number, str(number)
        case fuse8.OptionType.WORD:
            word = next(word for word in option.words if word != option.default)
            return word, word
        case fuse8.OptionType.LIST:
            return "*", "*"
        case fuse8.OptionType.PATH:
            (folder / "precision").write_text(PRECISION)
            return folder / "precision", PRECISION


def test_each_option_is_a_keyword_that_reaches_the_plan(tmp_path: Path) -> None:
    assert {"recipe", "defines", "weights_only"} <= fuse8.compile_options().keys()
    for keyword, option in fuse8.compile_options().items():
        value, stored = sample(keyword, tmp_path)
        options = {"target": "cpu", "tp": 2, "lora_rank": int(keyword.startswith("lora_")), keyword: value}
        try:
            plan = fuse8.compile_text(SPEC, **options)
        except fuse8.OptionError:
            plan = fuse8.compile_text(SPEC, mode="train", **options)
        assert f"{option.name}={stored}" in plan.explain_json()["options"]


def test_each_option_refuses_a_bad_value_by_name() -> None:
    for keyword, option in fuse8.compile_options().items():
        wrong: Any = [1.5] if option.type == fuse8.OptionType.LIST else 1.5
        with pytest.raises(TypeError, match=f"{keyword} must be"):
            fuse8.compile_text(SPEC, **{keyword: wrong})
        if option.type in (fuse8.OptionType.INTEGER, fuse8.OptionType.WORD):
            wrong = "no such word" if option.words else option.least - 2
            with pytest.raises(fuse8.OptionError, match=f"{keyword} must be"):
                fuse8.compile_text(SPEC, **{keyword: wrong})


def test_zero_and_false_set_nothing(tmp_path: Path) -> None:
    plan = fuse8.compile_text(SPEC, target="cpu")
    plan.save(tmp_path / "p")
    assert bytes(fuse8.compile(tmp_path / "p", tp=0, margin=0, strict=False, freeze=[], recipe=None)) == bytes(plan)
