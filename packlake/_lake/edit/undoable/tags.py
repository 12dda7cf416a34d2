"""Adding, removing and replacing tags or text in captions. What an edit does not name keeps its spelling and spaces."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cached_property
from typing import Any

from packlake._errors import PacklakeError, check_flag, listed

SECTION_BREAK = r"\|\|\||\r?\n"
"""A pattern for what ends a tag besides the separator, and always stays: the usual `keep_separator`, or a newline."""
_SECTIONS = re.compile(f"({SECTION_BREAK})")

Words = str | Iterable[str] | None


@dataclass(frozen=True)
class TagChange:
    """What to do to each caption: first replace, then remove, then add. Made by `checked_change`."""

    add: tuple[str, ...] = ()
    remove: tuple[str, ...] = ()
    replace: tuple[tuple[str, str], ...] = ()
    first: bool = False
    text: bool = False
    separator: str = ","

    def in_words(self) -> str:
        """Describe this change, as in 'Remove "a"; add "b" in front'."""

        def quoted(words: Iterable[str]) -> str:
            return listed((f'"{word}"' for word in words), 5)

        parts = [f'replace "{old}" with "{new}"' for old, new in self.replace]
        parts += [f"remove {quoted(self.remove)}"] * bool(self.remove)
        parts += [f"add {quoted(self.add)}{' in front' * self.first}"] * bool(self.add)
        sentence = "; ".join(parts)
        return sentence[0].upper() + sentence[1:]

    def of_caption(self, caption: str, *, may_add: bool = True) -> str:
        """Return the caption with this change."""
        if self._sought.search(caption):
            caption = self._without_text(caption) if self.text else self._without_tags(caption, self._replacements)
        if not (self.add and may_add):
            return caption
        return self._with_text(caption) if self.text else self._with_tags(caption)

    def of_list(self, entries: list[str | None], *, holds_captions: bool, may_add: bool) -> list[str | None]:
        """Return a list with this change. A new tag goes into each of a list's captions, or else is a new entry."""
        adds_inside = may_add and (holds_captions or self.text) and any(map(has_words, entries))
        changed: list[str | None] = []
        for entry in entries:
            new = self.of_caption(entry, may_add=adds_inside) if entry and has_words(entry) else entry
            if new == entry or (new and (holds_captions or (new not in entries and new not in changed))):
                changed.append(new)
        if not (self.add and may_add) or adds_inside:
            return changed
        if holds_captions or self.text:
            return [*changed, self.of_caption("")]
        if self.first:
            return [*self.add, *(entry for entry in changed if entry not in self.add)]
        return [*changed, *(tag for tag in self.add if tag not in changed)]

    @cached_property
    def _replacements(self) -> dict[str, str]:
        return dict(self.replace) | dict.fromkeys(self.remove, "")

    @cached_property
    def _sought(self) -> re.Pattern[str]:
        longest_first = sorted(self._replacements, key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)) or r"\A(?!)")

    def _without_text(self, caption: str) -> str:
        """Replace in one pass. A removal takes the space along that it would leave doubled, or at an end."""
        result, start = "", 0
        for found in self._sought.finditer(caption):
            result += caption[start : found.start()] + (new := self._replacements[found[0]])
            start = max(start, found.end())
            if not new and result[-1:] in ("", " ") and caption[start : start + 1] == " ":
                start += 1
            elif not new and caption[start : start + 1] in ("", ",", "."):
                result = result.removesuffix(" ")
        return result + caption[start:]

    def _with_text(self, caption: str) -> str:
        text = "".join(self.add)
        if not has_words(caption):
            return text.strip()
        if self.first:
            return caption if caption.startswith(text) or caption == text.strip() else text + caption
        return caption if caption.endswith(text) or caption == text.strip() else caption + text

    def _tags_in(self, caption: str) -> list[str]:
        return split_tags(caption, self.separator)

    def _without_tags(self, caption: str, replacements: Mapping[str, str]) -> str:
        """Replace whole tags. An empty replacement removes the tag, and so does one that the caption already has."""
        present = set(self._tags_in(caption)) - replacements.keys()
        sections = _SECTIONS.split(caption)
        for at in range(0, len(sections), 2):
            section, kept = sections[at], []
            parts = section.split(self.separator)
            for part in parts:
                if (tag := part.strip()) not in replacements:
                    kept.append(part)
                elif new := [new_tag for new_tag in self._tags_in(replacements[tag]) if new_tag not in present]:
                    kept.append(part.replace(tag, self._joint(caption).join(new), 1))
                    present.update(new)
            if kept != parts:
                lead, trail = section[: -len(section.lstrip())], section[len(section.rstrip()) :]
                sections[at] = lead + rest + trail if (rest := self.separator.join(kept).strip()) else lead or trail
        return "".join(sections)

    def _with_tags(self, caption: str) -> str:
        joint, new = self._joint(caption), list(self.add)
        if any(tag in caption for tag in new):
            tags = self._tags_in(caption)
            if not self.first:
                new = [tag for tag in new if tag not in tags]
            elif tags[: len(new)] == new:
                return caption
            else:
                caption = self._without_tags(caption, dict.fromkeys(new, ""))
        if not (new and has_words(caption)):
            return joint.join(new) or caption
        if self.first:
            rest = caption.lstrip()
            return joint.join(new) + (" " if _SECTIONS.match(rest) else joint) + rest
        rest = caption.rstrip().removesuffix(self.separator)
        return rest + (" " if rest.endswith("|||") else joint) + joint.join(new)

    def _joint(self, caption: str) -> str:
        """Return the separator, with a space unless the caption goes without."""
        spaced = self.separator.rstrip(" ") + " "
        return self.separator if self.separator in caption.rstrip()[:-1] and spaced not in caption else spaced


def has_words(value: str | Sequence[str | None] | None) -> bool:
    """Tell whether a caption, or a list of them, is more than white space."""
    return bool(value and (value.strip() if isinstance(value, str) else any(map(has_words, value))))


def split_tags(caption: str, separator: str = ",") -> list[str]:
    """Return a caption's tags in order, without the spaces around them."""
    sections = _SECTIONS.split(caption)[::2]
    return [tag for section in sections for part in section.split(separator) if (tag := part.strip())]


def checked_change(add: Words, remove: Words, replace: Any, first: object, text: object, separator: Any) -> TagChange:
    """Return the change that the options of `retag` describe. Tags may come as one text, as in "a, b"."""
    is_first, is_text = check_flag("first", first), check_flag("text", text)
    if not is_storable(separator) or not separator:
        raise PacklakeError(f'separator must be some text, such as ",", not {separator!r}.')

    def words(option: str, given: Any) -> tuple[str, ...]:
        entries = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
        if not all(map(is_storable, entries)):
            raise PacklakeError(f"{option} takes text or a list of texts, not {given!r}.")
        found = entries if is_text else [tag for entry in entries for tag in split_tags(entry, separator)]
        return tuple(dict.fromkeys(filter(None, found)))

    if not isinstance(replace or {}, Mapping) or not all(map(is_storable, (replace or {}).values())):
        raise PacklakeError(f'replace takes a dict of old and new, such as {{"1girl": "woman"}}, not {replace!r}.')
    pairs = []
    for old, new in (replace or {}).items():
        if len(sought := words("replace", old)) != 1:
            raise PacklakeError(f'"{old}" is not one tag. To replace any piece of a caption, add text=True (--text).')
        pairs.append((sought[0], new if is_text else new.strip()))
    change = TagChange(words("add", add), words("remove", remove), tuple(pairs), is_first, is_text, separator)
    if not (change.add or change.remove or change.replace):
        raise PacklakeError("There is nothing to do. Give something to add, remove or replace.")
    if both := set(change.add) & set(change.remove):
        raise PacklakeError(f"{listed(sorted(both))} would be both added and removed. Choose one.")
    return change


def is_storable(text: object) -> bool:
    """Tell whether this is text that UTF-8 can hold."""
    return isinstance(text, str) and not re.search(r"[\ud800-\udfff]", text)


def undone_in_caption(before: str, after: str, now: str) -> str | None:
    """Return `now` without the edit that made `after` of `before`, or None if later edits touch the same tags."""
    tags = undone_in_list(
        *([part.strip() for part in text.split(",") if part.strip()] for text in (before, after, now))
    )
    return None if tags is None else ("," if "," in now and ", " not in now else ", ").join(tags)


def undone_in_list(before: list[Any], after: list[Any], now: list[Any]) -> list[Any] | None:
    """Return `now` without the edit that made `after` of `before`, or None if later edits touch the same entries."""
    if not set(after) & set(now):
        return None
    ours, theirs = _differences(after, before), _differences(after, now)
    merged, position = [], 0
    for start, stop, entries in sorted(ours | theirs):
        if start < position:
            return None
        merged += after[position:start]
        is_ours = (start, stop, entries) not in theirs
        merged += [entry for entry in entries if not (is_ours and entry in now and entry not in after)]
        position = stop
    return merged + after[position:]


def _differences(old: list[Any], new: list[Any]) -> set[tuple[int, int, tuple[Any, ...]]]:
    """Return each run of `old` that `new` has otherwise, as its start, its stop and what stands there instead.

    A run with as many entries on both sides is taken entry by entry.
    """
    found = set()
    for kind, start, stop, low, high in SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        if kind != "equal" and stop - start == high - low:
            found |= {(start + at, start + at + 1, (new[low + at],)) for at in range(stop - start)}
        elif kind != "equal":
            found.add((start, stop, tuple(new[low:high])))
    return found
