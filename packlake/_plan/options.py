"""The options that shape samples, which a dataset sets and each part of a mix may override."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from packlake._errors import PacklakeError, check_flag, did_you_mean, listed
from packlake._plan.buckets import Buckets, parse_size
from packlake._plan.captions import Captions
from packlake._plan.clips import Clips
from packlake._plan.zoom import Zoom


class Options(NamedTuple):
    """The checked options of one part. `Dataset` explains each."""

    size: Buckets | tuple[int, int] | None
    crop: str | Zoom
    flip: bool
    captions: Captions | None
    clips: Clips | None
    trim_borders: bool = False


def checked_shuffle(shuffle: object) -> bool | str:
    """Return `shuffle` if it is True, False or "blocks", and refuse anything else."""
    if not isinstance(shuffle, str):
        return check_flag("shuffle", shuffle)
    if shuffle != "blocks":
        raise PacklakeError(f'shuffle must be True, False or "blocks", not {shuffle!r}.')
    return shuffle


def checked_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Check some options as users give them, and return them in the form that `Options` holds."""
    checked = dict(options)
    for name, value in options.items():
        if name == "size":
            checked[name] = value if value is None or isinstance(value, Buckets) else parse_size(value)
        elif name == "crop":
            if not isinstance(value, Zoom) and value not in ("center", "random", "pad"):
                raise PacklakeError(
                    f'crop={value!r} is not known. Use "center", "random", "pad", or packlake.Zoom(), which in a '
                    "recipe is crop = {scale = [0.08, 1]}."
                )
        elif name in ("flip", "trim_borders"):
            check_flag(name, value)
        elif name == "captions":
            checked[name] = value if value is None or isinstance(value, Captions) else Captions(value)
        elif name == "clips":
            checked[name] = value if value is None or isinstance(value, Clips) else Clips(value)
        else:
            known = Options._fields
            raise PacklakeError(f'"{name}" is not an option.{did_you_mean(name, known)} Options: {listed(known)}.')
    return checked
