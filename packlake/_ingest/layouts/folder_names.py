"""The fields that folder names give: `train/cat/` is a split and a label, and kohya's `10_dog/` repeats and a class."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

_KOHYA_NAME = re.compile(r"([1-9]\d{0,3})_(\W*\d*[^\W\d_].*)")  # not 01_intro or 12_31
_SPLITS = ("train", "training", "validation", "valid", "val", "dev", "test", "testing")
_NO_LABEL = re.compile(r"(?i)(images?|imgs?|videos?|clips|photos|data|files|shards|\d{5,})")


def implied_by(name: str, above: Mapping[str, Any], *, kohya: bool) -> dict[str, Any]:
    """Return the fields of a folder's samples, given those of the folder above. A folder in a split is a label."""
    if name.lower() in _SPLITS:
        return {field: value for field, value in above.items() if field != "label"} | {"split": name.lower()}
    if repeated := kohya_fields(name):
        return {**above, **(repeated if kohya else {})}
    if "split" in above and "label" not in above and not _NO_LABEL.fullmatch(name):
        return {**above, "label": name}
    return dict(above)


def kohya_fields(name: str) -> dict[str, Any]:
    """Return `repeats` and `class_tokens` for a name such as 10_dog, and nothing for any other.

    A number of four digits is more likely a year or a size (2024_holiday, 1024_crops), unless it is round.
    """
    found = _KOHYA_NAME.fullmatch(name)
    if not found or ((repeats := int(found[1])) >= 1000 and (repeats % 100 or repeats in (1900, 2000))):
        return {}
    return {"repeats": repeats, "class_tokens": found[2]}


def names_in_keys(siblings: Iterable[str]) -> dict[str, str]:
    """Return each folder's name without kohya's number, so that a new one keeps the ids; unless two are alike."""
    short = {name: kohya_fields(name).get("class_tokens", name) for name in siblings}
    uses = Counter(short.values())
    return {name: label if uses[label] == 1 else name for name, label in short.items()}
