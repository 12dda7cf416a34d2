"""kohya's folder names: `10_dog` holds pictures of the class "dog", each to be shown ten times."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

_NAME = re.compile(r"([1-9]\d{0,2})_([^\W\d_].*)")  # not 2024_holiday, 01_intro or 12_31


def kohya_fields(name: str) -> dict[str, Any]:
    return {"repeats": int(found[1]), "class_tokens": found[2]} if (found := _NAME.fullmatch(name)) else {}


def names_in_keys(siblings: Iterable[str]) -> dict[str, str]:
    """Folder → its name without the number, so that changing the number keeps the ids; unless two would be alike."""
    short = {name: kohya_fields(name).get("class_tokens", name) for name in siblings}
    uses = Counter(short.values())
    return {name: label if uses[label] == 1 else name for name, label in short.items()}
