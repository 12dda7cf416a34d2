"""Running the user's `transform` on one sample."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from packlake._errors import PacklakeError
from packlake._load.column import BATCH_KEYS
from packlake._plan.draws import Draws

Transform = Callable[[dict[str, Any], np.random.Generator], dict[str, Any] | None]


def transformed(transform: Transform, sample: dict[str, Any], draws: Draws) -> dict[str, Any]:
    """Return the sample's caption and further values as the transform leaves them. Its pixels change in place."""
    sample_id, pixels = sample["id"], sample.get("pixels")
    shape = None if pixels is None else pixels.shape
    try:
        returned = transform(sample, draws.generator("transform"))
    except Exception as error:
        error.add_note(f'The transform raised this for the sample "{sample_id}".')
        raise
    result = sample if returned is None else returned
    if not isinstance(result, dict) or not isinstance(result.get("caption"), str):
        raise PacklakeError('The transform must return the sample: a dict with "pixels" and the text "caption".')
    given = ("caption", "id") if pixels is None else ("caption", "id", "pixels")
    if clashes := [key for key in result if key in BATCH_KEYS and key not in given]:
        raise PacklakeError(f'The transform added "{clashes[0]}", which the batch already has. Choose another key.')
    if pixels is not None:
        changed = result.get("pixels")
        if not isinstance(changed, torch.Tensor) or changed.dtype != torch.uint8 or changed.shape != shape:
            raise PacklakeError(
                f'The transform must leave "pixels" a uint8 tensor of shape {tuple(shape or ())}. '
                "Use size=, dtype= and normalize= for those changes, or add a new key to the sample."
            )
    return {key: value for key, value in result.items() if key != "id"}
