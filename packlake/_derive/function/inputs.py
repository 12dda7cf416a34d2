"""Deciding what a function is given, from its dataset and from `on` and `inputs`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from packlake._errors import PacklakeError, did_you_mean, listed
from packlake._lake.column_names import find_column
from packlake._lake.derived.table import read_cache, stored_revision
from packlake._lake.schema import visible
from packlake._load.caches.inputs import describe_inputs
from packlake._load.caches.keys import KeyMaker
from packlake._load.column import BATCH_KEYS, MASK_KEY
from packlake._load.dataset import Dataset
from packlake._load.plan.plan import Plan
from packlake._load.stages.finish import Batch
from packlake._load.stages.pipeline import OutputSettings
from packlake._plan.order.schedule import Schedule


class FunctionInputs(NamedTuple):
    """The inputs of a function, and how its batches are made. The plan reads only what the function is given."""

    plan: Plan
    output: OutputSettings
    schedule: Schedule
    keys: KeyMaker
    """Hashes each sample's inputs, into the key of a cache's entry or the fingerprint of a column's value."""
    withheld: frozenset[str]
    """The keys that the dataset's own batches have, and the function's do not."""
    unasked: frozenset[str]
    """The columns among `withheld` that were left out by default, and not by the caller's choice."""

    @property
    def is_text(self) -> bool:
        """Whether the function fills a cache from captions alone, so that no blob is read."""
        return self.keys.is_cache and self.keys.is_caption_alone

    def uncropped(self) -> FunctionInputs:
        """Return these inputs with whole pictures, as a function that returns pictures needs them."""
        return self._replace(plan=self.plan.uncropped()) if self.keys.follows_crop and not self.plan.by_shape else self

    def batch_for_function(self, batch: Batch) -> Batch:
        """Return a batch without the keys that the function is not given."""
        given = {key: value for key, value in batch.items() if key != "position" and key not in self.withheld}
        return _GuardedBatch(given, self.unasked) if self.unasked else given

    def why_not_given(self, key: object) -> str:
        """Return a sentence to follow the KeyError of a function that asked for this, or nothing."""
        if not (isinstance(key, str) and key in self.withheld):
            return ""
        wider = [*self.keys.given, "geometry" if key == MASK_KEY else key]
        return f" The batch has no {key!r}, since results do not depend on it. To give it, use inputs={wider}."


class _GuardedBatch(dict[str, Any]):
    """A batch in which a function cannot take a column of its dataset for absent, and silently go on without it."""

    def __init__(self, batch: Batch, guarded: frozenset[str] = frozenset()) -> None:
        super().__init__(batch)
        self._guarded = guarded

    def __contains__(self, key: object) -> bool:
        if key in self._guarded and not super().__contains__(key):
            raise KeyError(key)
        return super().__contains__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401 (this is `get`)


def choose_inputs(
    dataset: Dataset,
    on: str | Sequence[str],
    inputs: Sequence[str] | None,
    name: str,
    revision: str,
    fill: str | None = None,
) -> FunctionInputs:
    """Check `derive`'s arguments, and return what they ask for."""
    if not isinstance(dataset, Dataset):
        raise PacklakeError(f"derive takes a packlake.Dataset, not a {type(dataset).__name__}.")
    plan, output, is_cache = dataset._plan, dataset._output, on != "sample"
    offered = [*["pixels"] * plan.reads_pixels, *["geometry"] * (not plan.by_shape), "caption", *plan.columns]
    offered += ["audio"] * bool(plan.audio)
    offered += [] if is_cache else plan.settings.derived
    given = _checked_names("on", on, plan, offered) if is_cache else set()
    unasked: set[str] = set()
    if inputs is not None:
        given |= _checked_names("inputs", inputs, plan, offered)
    elif not is_cache:
        given = set(offered) - ({"caption", fill} if fill and not output.transform else set())  # it is about to change
    elif on == "pixels":
        blobs = {key for key, bound in plan.columns.items() if bound.holds_blobs}
        given |= blobs | _given_before(plan, name, revision).intersection(plan.columns)
        unasked = {*plan.columns, *["audio"] * bool(plan.audio)} - given
    if not given:
        raise PacklakeError('on= and inputs= leave the function nothing to compute from. Name one, such as "pixels".')
    if output.transform and (given != {"caption"} if is_cache else not given >= set(offered) - {"geometry"}):
        raise PacklakeError(
            f"{'A cache' if is_cache else 'inputs='} cannot tell what a transform did to the pixels, or which inputs "
            "it used. Do that in the function, which the revision stands for, and leave transform= out here."
        )
    withheld = frozenset(offered) - given - ({"geometry"} if "pixels" in given else set())
    withheld |= {MASK_KEY} if plan.pads and "geometry" in withheld else set()
    given -= {"geometry"} if "pixels" in given else set()  # it comes with them
    plan = plan.with_columns(given).reading_only(given)
    dataset._choose_batch_sizes(plan)
    keys = KeyMaker(plan, describe_inputs(plan, output.pixel_format, given, is_cache=is_cache))
    return FunctionInputs(plan, output, dataset._schedule(plan), keys, withheld, frozenset(unasked))


def _checked_names(option: str, names: object, plan: Plan, offered: list[str]) -> set[str]:
    """Return the names that `on` or `inputs` gives, and refuse those that no batch can have."""
    names = [names] if isinstance(names, str) else names
    if not isinstance(names, list | tuple | set) or not all(isinstance(name, str) for name in names):
        raise PacklakeError(f'{option} takes a name or a list of names, as in ["caption", "control"]; not {names!r}.')
    in_lakes = [column for part in plan.parts for column in visible(part.catalog.selection._rows.schema)]
    for name in (name for name in names if name not in (*offered, "id")):
        if name in ("pixels", "geometry"):
            raise PacklakeError(
                f'{option}="{name}" needs a dataset that has {name}: one with a size, and without media=None.'
            )
        if name == "audio" and not find_column(name, in_lakes):
            raise PacklakeError(f'{option}="audio" needs clips with sound, as in Clips(33, audio=16000).')
        if name in plan.settings.derived:
            raise PacklakeError(f'"{name}" is a cache, and only columns can be computed from one, with on="sample".')
        if name in BATCH_KEYS or not find_column(name, in_lakes):
            choices = [*["sample"] * (option == "on"), *offered, "id"]
            raise PacklakeError(
                f'{option}="{name}" is not known.{did_you_mean(name, [*choices, *in_lakes])} '
                f"Use {listed(choices)}, or a column of the lake."
            )
    return set(names)


def _given_before(plan: Plan, name: str, revision: str) -> set[str]:
    """Return what the function was given when this revision of a cache was begun."""
    caches = (read_cache(plan.storage(parts[0]), name) for parts in plan.parts_by_lake())
    stored = (stored_revision(cache, revision) for cache in caches if cache)
    return {key for begun in stored if begun for key in begun.described["given"]}
