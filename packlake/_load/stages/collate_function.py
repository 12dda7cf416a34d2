"""Running the user's `collate` on a finished batch."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from packlake._errors import PacklakeError, listed
from packlake._load.stages.finish import Batch
from packlake._load.stages.transform import SeededTorchRandom
from packlake._plan.draws import Draws

Collate = Callable[[Batch], Any]


@dataclass(frozen=True)
class CollateFunction:
    """A user's function of a batch. Within it, torch's random functions are seeded for that batch."""

    function: Collate
    seed: int

    def __call__(self, batch: Batch) -> Any:
        """Return what the function makes of a batch. An error that it raises gets a note that names the batch."""
        ids, position = list(batch["id"]), batch["position"]
        slots = json.dumps([position["start"], position.get("listed")])  # these tell the repeats of a row apart
        try:
            with SeededTorchRandom(Draws(self.seed, position["epoch"], "\n".join(ids), slots)):
                result = self.function(dict(batch))
        except Exception as error:
            note = f"The collate function raised this for the batch of {listed(map(json.dumps, ids), 4)}."
            if isinstance(error, StopIteration):  # it would pass for the end of the epoch
                raise PacklakeError(note.replace("this", "StopIteration", 1)) from error
            error.add_note(f"{note} Its position is {json.dumps(position)}.")
            raise
        if result is None:
            raise PacklakeError(
                "The collate function returned None. End it with `return batch`, or with whatever the loop is to get. "
                "It cannot drop a batch, since ranks would fall out of step."
            )
        return result
