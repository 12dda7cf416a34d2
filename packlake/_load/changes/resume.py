"""Saving a run, and going on from its state: with the same dataset, or as `on_change` says with another."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from packlake._errors import PacklakeError, counted, listed, warn
from packlake._lake.local import cache_folder
from packlake._lake.selections.selection import Selection
from packlake._load.changes.catalogs import LostRows, describe_plan, is_at_hand
from packlake._load.changes.change import DatasetChange
from packlake._load.changes.continued_order import ContinuedOrder
from packlake._load.changes.history import RunHistory, pace
from packlake._load.changes.selections import Description, SelectionFinder, versions_read
from packlake._load.plan import state
from packlake._load.plan.plan import Plan
from packlake._plan.order.schedule import Position

ON_CHANGE = ("error", "continue", "next_epoch")
_NAMED_SETTINGS = ("size", "clips", "repeat", "repeat_column", "balance")


class ResumePoint(NamedTuple):
    """Where a run goes on: its plan, its order if the dataset has ever changed, and its position."""

    plan: Plan
    continued_order: ContinuedOrder | None
    position: Position


def save_run(plan: Plan, continued_order: ContinuedOrder | None, position: Position, *, has_ended: bool) -> state.State:
    """Return a run's state. If its epoch `has_ended`, its order is described as at the start of the next."""
    at = Position(position.epoch + 1, (0,) * len(plan.buckets)) if has_ended else position
    if has_ended and continued_order and continued_order.covers(position.epoch):
        position = _end_of(plan, position.epoch)
    run = {"ended": has_ended, "dataset": describe_plan(plan)}
    if continued_order and continued_order.covers(at.epoch):
        run["course"] = continued_order.describe(at)
    # Some checkpoint formats load exactly the keys that a new Loader's state has. So this text follows the digest in
    # `buckets`, a key that the first release's states have too.
    saved, text = state.save(plan, position), json.dumps(run, separators=(",", ":"))
    return saved | {"buckets": f"{saved['buckets']} {_checksum(saved, text)} {text}"}


def unpacked(saved: Mapping[str, Any]) -> state.State:
    """Return a state with the description of its run as values of its own. A state of the first release has none."""
    if not isinstance(saved, Mapping):
        raise state.not_a_state()
    digest, _, described = str(saved.get("buckets")).partition(" ")
    if not described:
        return dict(saved)
    saved, (checksum, _, text) = {**saved, "buckets": digest}, described.partition(" ")
    if checksum != _checksum(saved, text):
        raise state.not_a_state()
    run = json.loads(text)
    ordering = run["dataset"]["ordering"]
    return {**saved, **run, **state.unusual_order(ordering["per"], frozen=ordering["frozen"])}


def _checksum(saved: Mapping[str, Any], text: str) -> str:
    return xxhash.xxh3_64_hexdigest(f"{saved.get('buckets')} {text}".encode())


def restore_run(plan: Plan, saved: Mapping[str, Any], on_change: str, earlier: Sequence[Selection] = ()) -> ResumePoint:
    """Return the plan to go on with, and the place in it. `earlier` helps to find the rows of earlier stages."""
    position, changes = state.read(plan, saved := unpacked(saved))
    finder = SelectionFinder([*plan.settings.mix.parts, *earlier])
    if changes and on_change == "continue":
        return _continue(plan, saved, position, finder)
    if changes and (old := state.at_saved_versions(plan, saved)):
        changes = state.read(old, saved)[1]
        if not changes:
            versions = old.versions
            which = f"version {versions[0]}" if len(set(versions)) == 1 else f"the versions {versions}"
            warn(
                f"The lake has changed since this state was saved, so the run continues on {which}. To take up the "
                'new data instead, pass on_change="continue".'
            )
            plan = old
    if not changes:
        try:
            return _resume(plan, saved, position, finder)
        except LostRows:
            if on_change != "next_epoch":
                raise
            changes = ["rows that it has gone through cannot be listed again"]
    if on_change == "error":
        raise PacklakeError(
            f"The saved state does not fit this dataset: {'; '.join(changes)}. Undo that change, or give a "
            'packlake.Loader on_change="continue" to go on with what the run has not seen, or on_change="next_epoch" '
            "to give up the rest of the saved epoch and start the next."
        )
    epoch = position.epoch + (any(position.cursors) or bool(position.legs) or saved.get("course", {}).get("is_rest", 0))
    warn(f"The saved state does not fit this dataset, so the run starts epoch {epoch} afresh: {'; '.join(changes)}.")
    return ResumePoint(plan, None, Position(epoch, (0,) * len(plan.buckets)))


def _resume(plan: Plan, saved: Mapping[str, Any], position: Position, finder: SelectionFinder) -> ResumePoint:
    """Return where a run goes on whose dataset is that of its state."""
    continued_order = None
    if "course" in saved:
        history = RunHistory(saved["course"]["stages"], finder)
        continued_order = ContinuedOrder(plan, position.epoch + saved["ended"], saved["course"], history)
    state.check_fit(
        continued_order.plan(position.epoch) if continued_order and continued_order.covers(position.epoch) else plan,
        position,
    )
    return ResumePoint(plan, continued_order, position)


def _continue(plan: Plan, saved: Mapping[str, Any], position: Position, finder: SelectionFinder) -> ResumePoint:
    """Return where a run goes on whose dataset has changed, and warn of what differs."""
    if "dataset" not in saved:
        saved = _with_description(plan, saved, position)
    has_ended, changes = saved["ended"], _changes(plan, saved)
    before = saved.get("course", {"change": 0, "is_rest": False, "resting": [], "stages": {}})
    stage = saved["dataset"] | {
        "change": before["change"],
        "is_rest": before["is_rest"],
        "epoch": position.epoch + has_ended,
        "cursors": [] if has_ended else list(position.cursors),
        "legs": [] if has_ended else [leg._asdict() for leg in position.legs],
    }
    for part, record in zip(stage["parts"], before.get("queues", ()), strict=False):
        part["queues"] = record

    def write(_: Path) -> cache_folder.Facts:
        return {"course": DatasetChange(plan, stage, before["resting"], RunHistory(before["stages"], finder)).record()}

    key = json.dumps([stage, before, describe_plan(plan)]), [part.catalog.key for part in plan.parts]
    record = cache_folder.fill(cache_folder.result_path("change", *key), write)["course"]
    continued_order = record and ContinuedOrder(plan, stage["epoch"], record, RunHistory(record["stages"], finder))
    outlook = _outlook(plan, stage["epoch"], record)
    warn(f"The dataset has changed since this state was saved: {'; '.join(changes)}. {outlook}")
    start = _end_of(plan, position.epoch) if has_ended else Position(position.epoch, (0,) * len(plan.buckets))
    return ResumePoint(plan, continued_order, start)


def _with_description(plan: Plan, saved: Mapping[str, Any], position: Position) -> state.State:
    """Complete a state of the first release, which names versions and digests, but no settings."""
    old = state.at_saved_versions(plan, saved)
    if old is None or state.read(old, saved)[1]:
        described = describe_plan(plan)
        if not any(position.cursors) and not any(pace(part, described["ordering"])[0] for part in described["parts"]):
            return {**saved, "ended": False, "dataset": described}  # an epoch without weights starts afresh anyway
        raise PacklakeError(
            "This state is from an earlier packlake, and does not say which dataset it belongs to: "
            f"{'; '.join(state.read(plan, saved)[1])}. Load it into a Loader of the dataset as it was then, and go on "
            "from that Loader's state_dict()."
        )
    state.check_fit(old, position)
    return {**saved, "ended": position == _end_of(old, position.epoch), "dataset": describe_plan(old)}


def _end_of(plan: Plan, epoch: int) -> Position:
    return Position(epoch, tuple(slots.size for slots in plan.buckets))


def _changes(plan: Plan, saved: Mapping[str, Any]) -> list[str]:
    """Return in words what differs from the saved dataset."""
    now, then = describe_plan(plan), saved["dataset"]
    named = _differing(now["ordering"], then["ordering"], ("weights", "epoch_size"))
    if len(now["parts"]) == len(then["parts"]):
        for ours, theirs in zip(now["parts"], then["parts"], strict=True):
            named += _differing(ours["settings"], theirs["settings"], _NAMED_SETTINGS)
    reasons = state.differences(state.identity(plan), saved, "before")
    vague = [text for text in reasons if named and text.startswith("the same rows have other")]
    return [text for text in dict.fromkeys(named + reasons) if text not in vague]


def _differing(ours: Description, theirs: Description, names: Sequence[str]) -> list[str]:
    """Return in words which of these settings differ between two descriptions."""

    def spell(name: str, value: Any) -> str:
        if isinstance(value, dict):
            arguments = ", ".join(f"{key}={given!r}" for key, given in value.items())
            return f"{'Buckets' if name == 'size' else 'Clips'}({arguments})"
        if name == "balance" and value:
            return "{!r} (power {:g}, max_repeat {:g})".format(*value)
        if name == "weights" and value:
            return f"[{', '.join(f'{weight:g}' for weight in value)}]"
        return "not set" if value is None else "x".join(map(str, value)) if name == "size" else repr(value)

    return [
        f"{name}: {spell(name, ours.get(name))} here and {spell(name, theirs.get(name))} before"
        for name in names
        if ours.get(name) != theirs.get(name)
    ]


def _outlook(plan: Plan, epoch: int, record: Mapping[str, Any] | None) -> str:
    """Return in words how the run goes on, and what it then depends on."""
    if not record or not record["is_rest"]:
        text = f"The run goes on with the whole of epoch {epoch}."
    else:
        left = counted(sum(queues["left"] for queues in record["queues"]), "sample")
        text = f"Epoch {epoch} goes on with the {left} left of it."
    needed: dict[str, set[int]] = {}
    for stage in record["stages"].values() if record else ():
        for part in stage["parts"]:
            if not is_at_hand(part, stage["ordering"]["seed"], plan.settings.mix.parts):
                for root, version in versions_read(part["selection"]):
                    needed.setdefault(root, set()).add(version)
    if needed:
        named = " and ".join(
            f"version{'s' * (len(versions) > 1)} {listed(sorted(versions), len(versions))} of {root}"
            for root, versions in needed.items()
        )
        them = "them" if sum(map(len, needed.values())) > 1 else "it"
        text += f" Until all rows have had their turn, a resume reads {named}: tag {them} before a vacuum."
    return text
