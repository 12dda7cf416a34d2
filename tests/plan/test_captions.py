from collections import Counter

import pytest

from packlake import Captions, PacklakeError
from packlake._plan.captions import PREFIXES, draw_caption
from packlake._plan.draws import Draws

LONG = "word " * 30


def shares(captions, **row):
    drawn = Counter(draw_caption(captions, row, Draws(0, epoch, "id")) for epoch in range(3000))
    return {text: count / 3000 for text, count in drawn.items()}


def about(expected):
    return pytest.approx(expected, abs=0.03)


def test_weights_are_renormalised_over_what_a_row_has():
    captions = Captions({"a": 6, "b": 3, "c": 1, "never": 0})
    assert shares(captions, a="A", b="B", c="C", never="N") == about({"A": 0.6, "B": 0.3, "C": 0.1})
    assert shares(captions, a=" ", b="B", c=["x", None, "", "y"]) == about({"B": 0.75, "x": 0.125, "y": 0.125})
    assert shares(captions, a=None, b="", c=[], never="N") == {"": 1}


def test_prefixes_go_on_short_captions_only():
    captions = Captions(["short", "long"], prefix_rate=0.7)
    expected = {LONG: 0.5, "a dog": 0.15} | {prefix + "a dog": 0.05 for prefix in PREFIXES}
    assert shares(captions, short="a dog", long=LONG) == about(expected)
    assert shares(captions, short=None) == {"": 1}


def test_prefixes_per_column():
    captions = Captions(["a", "b", "c"], prefix_rate={"a": 1, "b": 1}, prefix_max_words={"a": None}, prefixes=["P "])
    assert shares(captions, a=LONG, b="b " + LONG, c="c").keys() == {"P " + LONG, "b " + LONG, "c"}


def test_dropout_gives_the_empty_caption_without_the_trigger():
    assert shares(Captions("a", dropout=0.2, trigger="sks"), a="a dog") == about({"": 0.2, "sks, a dog": 0.8})


def test_the_trigger_leads_once():
    captions = Captions("a", trigger="sks", shuffle_tags=True)
    assert shares(captions, a="dog, sks") == {"sks, dog": 1}
    assert shares(Captions("a", trigger="sks"), a="sks dog") == {"sks dog": 1}
    assert shares(captions, a="sksy") == {"sks, sksy": 1} and shares(captions, a=None) == {"sks": 1}


def test_tags_are_shuffled_evenly_behind_the_kept_ones():
    found = shares(Captions("a", shuffle_tags=True, keep_tags=1), a="k,x, y ,z,")
    assert found == about({"k, " + ", ".join(order): 1 / 6 for order in ("xyz", "xzy", "yxz", "yzx", "zxy", "zyx")})


def test_the_keep_separator_fixes_both_ends():
    captions = Captions("a", shuffle_tags=True, keep_separator="|||")
    assert shares(captions, a="a, b ||| x, y ||| z").keys() == {"a, b, x, y, z", "a, b, y, x, z"}
    assert shares(Captions("a", keep_separator="|||"), a="a ||| x,y") == {"a, x, y": 1}


def test_tag_dropout_spares_kept_tags():
    found = shares(Captions("a", tag_dropout=0.25, keep_tags=1, tag_separator=";"), a="k; x; y")
    assert found == about({"k; x; y": 9 / 16, "k; x": 3 / 16, "k; y": 3 / 16, "k": 1 / 16})


def test_wildcards():
    text = "{a|{b|c}} {json}{|!}"
    expected = {
        f"{word} {{json}}{end}": share / 2
        for word, share in zip("abc", (0.5, 0.25, 0.25), strict=True)
        for end in ("", "!")
    }
    assert shares(Captions("a", wildcards=True), a=text) == about(expected)
    assert shares(Captions("a"), a=text) == {text: 1}


@pytest.mark.parametrize(
    "arguments",
    [{"weights": {"a": -1}}, {"weights": {"a": 0}}, {"dropout": 10}, {"prefix_rate": {"typo": 1}}, {"prefixes": []}],
)
def test_wrong_arguments(arguments):
    with pytest.raises(PacklakeError):
        Captions(**arguments)
