"""Captions: which text a sample gets, and how that text is augmented."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

from packlake._errors import PacklakeError, check_flag, check_number, check_whole, listed
from packlake._plan.draws import Draws

PREFIXES = (
    "A photo of ",
    "A picture of ",
    "A visual representation of ",
    "An image of ",
    "A scene of ",
    "A view of ",
    "A depiction of ",
)
_MAX_WORDS = 30
_WILDCARD = re.compile(r"\{([^{}|]*\|[^{}]*)\}")


@dataclass(frozen=True, init=False)
class Captions:
    """A weighted choice among caption columns, and what is done to the chosen text.

    Args:
        weights: column → weight, or one or several column names of equal weight. The weights are renormalised over
            the columns that a row has text in. From a column that holds a list, one text is drawn evenly.
        prefix_rate: the chance that a short caption gets a prefix; a dict sets it per column (others get 0).
        prefixes: the prefixes to draw from; each is put in front exactly as given.
        prefix_max_words: a caption is short if it has fewer words than this. None means every caption; a dict sets it
            per column.
        dropout: the chance of the empty caption.
        shuffle_tags: shuffle the caption tags, which are the pieces between `tag_separator`s.
        keep_tags: this many leading tags are neither shuffled nor dropped.
        keep_separator: where a caption holds this text (often "|||"), what precedes it is kept in front, and what
            follows a second one is kept at the end. It then replaces `keep_tags`.
        tag_separator: what separates tags.
        tag_dropout: the chance that each of the other tags is dropped.
        wildcards: replace `{a|b}` by one of its choices.
        trigger: a word that leads every caption except the dropped ones.
    """

    weights: dict[str, float]
    prefix_rate: dict[str, float]
    prefixes: tuple[str, ...]
    prefix_max_words: dict[str, int | None]
    dropout: float
    shuffle_tags: bool
    keep_tags: int
    keep_separator: str | None
    tag_separator: str
    tag_dropout: float
    wildcards: bool
    trigger: str | None

    def __init__(
        self,
        weights: Mapping[str, float] | Sequence[str] | str = ("caption", "captions"),
        *,
        prefix_rate: float | Mapping[str, float] = 0.0,
        prefixes: Sequence[str] = PREFIXES,
        prefix_max_words: int | Mapping[str, int | None] | None = _MAX_WORDS,
        dropout: float = 0.0,
        shuffle_tags: bool = False,
        keep_tags: int = 0,
        keep_separator: str | None = None,
        tag_separator: str = ",",
        tag_dropout: float = 0.0,
        wildcards: bool = False,
        trigger: str | None = None,
    ) -> None:
        columns = _checked_weights(weights)
        rates = _per_column("prefix_rate", prefix_rate, columns, 0.0)
        limits = _per_column("prefix_max_words", prefix_max_words, columns, _MAX_WORDS)
        prefixes = (prefixes,) if isinstance(prefixes, str) else tuple(prefixes)
        if not prefixes:
            raise PacklakeError("prefixes is empty. To have no prefixes, leave prefix_rate at 0.")
        vars(self).update(
            weights=columns,
            prefix_rate={name: check_number("prefix_rate", rate, most=1) for name, rate in rates.items()},
            prefixes=tuple(_checked_text("Each of prefixes", prefix) for prefix in prefixes),
            prefix_max_words={
                name: None if words is None else check_whole("prefix_max_words", words)
                for name, words in limits.items()
            },
            dropout=check_number("dropout", dropout, most=1),
            shuffle_tags=check_flag("shuffle_tags", shuffle_tags),
            keep_tags=check_whole("keep_tags", keep_tags, least=0),
            keep_separator=None if keep_separator is None else _checked_text("keep_separator", keep_separator),
            tag_separator=_checked_text("tag_separator", tag_separator),
            tag_dropout=check_number("tag_dropout", tag_dropout, most=1),
            wildcards=check_flag("wildcards", wildcards),
            trigger=None if trigger is None else _checked_text("trigger", trigger),
        )


def _checked_text(option: str, value: object) -> str:
    if not isinstance(value, str) or not value:
        raise PacklakeError(f"{option} must be some text, not {value!r}.")
    return value


def _checked_weights(weights: Mapping[str, float] | Sequence[str] | str) -> dict[str, float]:
    if isinstance(weights, str):
        weights = [weights]
    if isinstance(weights, Sequence):
        weights = dict.fromkeys(weights, 1.0)
    if not isinstance(weights, Mapping):
        raise PacklakeError(f"Captions takes a column name, a list of them or a dict of weights, not {weights!r}.")
    checked = {
        _checked_text("A caption column", name): check_number(f'The weight of "{name}"', weight)
        for name, weight in weights.items()
    }
    if not any(checked.values()):
        raise PacklakeError("Captions needs at least one column with a weight above 0.")
    return checked


def _per_column(option: str, value: Any, columns: Mapping[str, float], others: Any) -> dict[str, Any]:
    """Return an option's value for each column. Those that a dict does not name get `others`."""
    if not isinstance(value, Mapping):
        return dict.fromkeys(columns, value)
    for name in value:
        if name not in columns:
            raise PacklakeError(f'{option} names "{name}", which is not among the weights: {listed(columns)}.')
    return {name: value.get(name, others) for name in columns}


def draw_caption(captions: Captions, row: Mapping[str, Any], draws: Draws, variant: Draws | None = None) -> str:
    """Return the final caption for one use of one row.

    `draws` decide the dropout and the choice of text. The augmentation follows `variant`, if there is one.
    """
    if draws.chance(captions.dropout, "caption dropout"):
        return ""
    return augment_caption(captions, *_choose(captions, row, draws), variant or draws)


def augment_caption(captions: Captions, column: str, text: str, draws: Draws) -> str:
    """Return a column's text after wildcards, shuffled and dropped tags, a prefix and the trigger word."""
    if captions.wildcards:
        text = _fill_wildcards(text, draws)
    if captions.shuffle_tags or captions.tag_dropout or captions.keep_separator:
        text = _rearrange_tags(captions, text, draws)
    if text and draws.chance(captions.prefix_rate[column], "prefix"):
        most = captions.prefix_max_words[column]
        if most is None or len(text.split()) < most:
            text = captions.prefixes[draws.below(len(captions.prefixes), "which prefix")] + text
    if captions.trigger and not re.match(re.escape(captions.trigger) + r"(?!\w)", text):
        text = _join_tags(captions, [captions.trigger, text]) if text else captions.trigger
    return text


def caption_offers(captions: Captions, row: Mapping[str, Any]) -> list[tuple[str, float, list[str]]]:
    """Return the columns that a row's caption can be drawn from, each with its weight and its texts."""
    offers = []
    for column, weight in captions.weights.items():
        value = row.get(column)
        if not (value and weight):
            continue
        if isinstance(value, str):
            texts = [] if value.isspace() else [value]
        else:
            texts = [text for text in value if text and not text.isspace()]
        if texts:
            offers.append((column, weight, texts))
    return offers


def _choose(captions: Captions, row: Mapping[str, Any], draws: Draws) -> tuple[str, str]:
    """Draw a column by weight and one of its texts evenly, and return both. They are empty if there is none."""
    offers = caption_offers(captions, row)
    if not offers:
        return "", ""
    point = draws.uniform("caption column") * sum(weight for _, weight, _ in offers) if len(offers) > 1 else 0
    while len(offers) > 1 and point >= offers[0][1]:
        point -= offers.pop(0)[1]
    column, _, texts = offers[0]
    return column, texts[draws.below(len(texts), "caption of list")]


def _fill_wildcards(text: str, draws: Draws) -> str:
    """Replace each `{a|b}` by a choice, innermost first so that they nest. Braces without a bar stay."""
    numbers = count()

    def choose(wildcard: re.Match[str]) -> str:
        choices = wildcard[1].split("|")
        return choices[draws.below(len(choices), "wildcard", next(numbers))]

    replaced = 1
    while replaced:
        text, replaced = _WILDCARD.subn(choose, text)
    return text


def _rearrange_tags(captions: Captions, text: str, draws: Draws) -> str:
    """Drop and shuffle a caption's tags, except those that are kept in front or at the end."""

    def tags(piece: str) -> list[str]:
        return [tag.strip() for tag in piece.split(captions.tag_separator) if tag.strip()]

    if captions.keep_separator and captions.keep_separator in text:
        first, middle, *last = text.split(captions.keep_separator)
        head, free, tail = tags(first), tags(middle), tags(captions.tag_separator.join(last))
    elif captions.shuffle_tags or captions.tag_dropout:
        every = tags(text)
        head, free, tail = every[: captions.keep_tags], every[captions.keep_tags :], []
    else:
        return text
    if captions.trigger in free:  # it is put in front, and must not appear twice
        free.remove(captions.trigger)
    kept = [n for n in range(len(free)) if not draws.chance(captions.tag_dropout, "tag dropout", n)]
    if captions.shuffle_tags:
        kept.sort(key=lambda n: draws.uniform("tag order", n))
    return _join_tags(captions, [*head, *(free[n] for n in kept), *tail])


def _join_tags(captions: Captions, tags: list[str]) -> str:
    separator = captions.tag_separator
    return (separator if separator[-1].isspace() else separator + " ").join(tags)
