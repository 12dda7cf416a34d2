"""Checkpoints and batch positions: a few JSON values that say where a run is, and in which order."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

import xxhash

from packlake._errors import PacklakeError, StorageFailure, counted
from packlake._load.plan.plan import Plan
from packlake._plan.draws import ORDER_VERSION
from packlake._plan.order.schedule import EpochLeg, PackingProgress, Position, RankShare

State = dict[str, Any]
_digests: WeakKeyDictionary[Plan, str] = WeakKeyDictionary()


def identity(plan: Plan) -> State:
    """Return the values that decide a plan's order, and the versions of the lakes that it reads."""
    parts = [
        {"version": part._snapshot.version, "rows": len(part), "ids": part._facts["digest"]}
        for part in plan.settings.mix.parts
    ]
    return {
        "order": ORDER_VERSION,
        "seed": plan.settings.seed,
        "shuffle": plan.settings.shuffle,
        "parts": parts,
        "buckets": plan.buckets_digest,
        **({"blocks": [part.digest for part in plan.blocks]} if plan.blocks else {}),
        **unusual_order(plan.settings.mix.per, frozen=plan.settings.frozen),
    }


def unusual_order(per: str, *, frozen: bool) -> State:
    """Return those of these settings that are not the default. Only they count, so earlier digests stay the same."""
    return ({"per": per} if per != "sample" else {}) | ({"frozen": True} if frozen else {})


def differences(ours: Mapping[str, Any], theirs: Mapping[str, Any], there: str) -> list[str]:
    """Return in words why two identities give different orders. Versions alone do not. `there` names `theirs`."""
    reasons = [
        f"{name} is {ours[key]!r} here and {theirs[key]!r} {there}"
        for key, name in (("order", "packlake's order version"), ("seed", "seed"), ("shuffle", "shuffle"))
        if ours[key] != theirs[key]
    ]
    reasons += [
        f"{key} is {ours.get(key, usual)!r} here and {theirs.get(key, usual)!r} {there}"
        for key, usual in (("per", "sample"), ("frozen", False))
        if ours.get(key) != theirs.get(key)
    ]
    if len(ours["parts"]) != len(theirs["parts"]):
        return [*reasons, f"the mix has {counted(len(ours['parts']), 'part')} here and {len(theirs['parts'])} {there}"]
    other_rows = []
    for number, (our_part, their_part) in enumerate(zip(ours["parts"], theirs["parts"], strict=True)):
        if our_part["ids"] != their_part["ids"]:
            what = f"part {number}" if len(ours["parts"]) > 1 else "the selection"
            alike = " other ids, or another order:" if our_part["rows"] == their_part["rows"] else ""
            other_rows.append(
                f"{what} has{alike} {our_part['rows']:,} rows of lake version {our_part['version']} here and "
                f"{their_part['rows']:,} rows of version {their_part['version']} {there}"
            )
    if not other_rows and ours["buckets"] != theirs["buckets"]:
        reasons.append(f"the same rows have other buckets, windows, repeats, balance or mix weights than {there}")
    if not (reasons or other_rows) and ours.get("blocks") != theirs.get("blocks"):
        reasons.append(f"the same rows form other blocks than {there}, as other files are read or they were compacted")
    return reasons + other_rows


def save(plan: Plan, position: Position) -> State:
    """Return a plan's identity and a position in it, as JSON values."""
    legs = [leg._asdict() | {"batch_sizes": list(leg.batch_sizes)} for leg in position.legs]
    place = {"epoch": position.epoch, "cursors": list(position.cursors)}
    if packed := position.packed:
        place["packed"] = packed._asdict() | {"cursors": list(packed.cursors)}
    return identity(plan) | place | ({"legs": legs} if plan.blocks else {})


def read(plan: Plan, state: Mapping[str, Any]) -> tuple[Position, list[str]]:
    """Return a state's position, and in words why the plan has another order, if it has."""
    try:
        if state["order"] > ORDER_VERSION:
            raise PacklakeError("This state was saved by a newer packlake, with another order. Upgrade packlake.")
        changes = differences(identity(plan), state, "in the saved state")
        cursors, legs = tuple(map(int, state["cursors"])), tuple(map(read_leg, state.get("legs", ())))
        position = Position(int(state["epoch"]), cursors, legs, _packed(state.get("packed")))
        _versions(state)
    except (KeyError, TypeError, ValueError):
        raise not_a_state() from None
    return position, changes


def not_a_state() -> PacklakeError:
    """Return the error for a value that is no state, or a damaged one."""
    return PacklakeError("This is not a packlake state. Pass what state_dict() returned, unchanged.")


def at_saved_versions(plan: Plan, state: Mapping[str, Any]) -> Plan | None:
    """Return the same dataset on the versions of a state, if those are others and it can be built there."""
    return _at_versions(plan, _versions(state))


def check_fit(plan: Plan, position: Position) -> None:
    """Raise if a saved position cannot be one in this plan's buckets."""
    if not _fits(plan, position):
        raise PacklakeError("The cursors of this state do not fit its buckets. Pass what state_dict() returned.")


def _versions(state: Mapping[str, Any]) -> list[int]:
    return [int(part["version"]) for part in state["parts"]]


def describe_share(plan: Plan, share: RankShare) -> State:
    """Return a batch's `position`. It names slots and no step, so it holds for any rank, world size or batch size."""
    fields = share._asdict()
    for name in ("listed", "buckets"):
        if numbers := fields.pop(name):
            fields[name] = list(numbers)
    if picks := fields.pop("picks"):
        fields["picks"] = list(map(list, picks))
    return fields | {"versions": plan.versions, "digest": _order_digest(plan)}


def share_of(position: Mapping[str, Any]) -> RankShare:
    """Return the slots that a batch's `position` names. This undoes `describe_share`."""
    epoch, bucket, start, stride, rows, fresh = (int(position[name]) for name in RankShare._fields[:6])
    listed, buckets = (tuple(map(int, position.get(name, ()))) for name in ("listed", "buckets"))
    picks = tuple((int(part), int(candidate), int(turn)) for part, candidate, turn in position.get("picks", ()))
    return RankShare(epoch, bucket, start, stride, rows, fresh, listed, buckets, picks)


def find_share(plan: Plan, position: Mapping[str, Any]) -> tuple[Plan, RankShare]:
    """Return the plan and slots of a batch's `position`, on its versions if possible, so that its captions stay."""
    try:
        share = share_of(position)
        versions, digest = [int(version) for version in position["versions"]], position["digest"]
    except (KeyError, TypeError, ValueError):
        raise PacklakeError('This is not a position. Pass batch["position"], unchanged.') from None
    for possible in (_at_versions(plan, versions), plan):
        if possible and _order_digest(possible) == digest and 0 <= share.bucket < len(possible.buckets):
            return possible, share
    raise PacklakeError("This position is from a dataset with other rows, buckets or seed. Build it as that run did.")


def read_leg(saved: Mapping[str, Any]) -> EpochLeg:
    """Return one of the `legs` of a state, or raise ValueError."""
    world_size, batch_sizes, same_bucket, drops, steps = (saved[name] for name in EpochLeg._fields)
    leg = EpochLeg(int(world_size), tuple(map(int, batch_sizes)), bool(same_bucket), bool(drops), int(steps))
    if min(leg.world_size, leg.steps, *leg.batch_sizes) < 1:
        raise ValueError
    return leg


def _packed(saved: Mapping[str, Any] | None) -> PackingProgress | None:
    return (
        PackingProgress(str(saved["digest"]), tuple(map(int, saved["cursors"])), int(saved["batches"]))
        if saved
        else None
    )


def _fits(plan: Plan, position: Position) -> bool:
    sizes, cursors = tuple(slots.size for slots in plan.buckets), position.cursors
    if len(cursors) != len(sizes) or any(len(leg.batch_sizes) != len(sizes) for leg in position.legs):
        return False
    if plan.blocks:
        return not any(cursors) or (cursors == sizes and not position.legs)
    return not position.legs and all(0 <= cursor <= size for cursor, size in zip(cursors, sizes, strict=True))


def _order_digest(plan: Plan) -> str:
    """Return a hash of a plan's identity without its versions. Each plan's is computed once."""
    if plan not in _digests:
        _digests[plan] = _digest(plan)
    return _digests[plan]


def _digest(plan: Plan) -> str:
    described = identity(plan)
    return xxhash.xxh3_64_hexdigest(
        json.dumps(described | {"parts": [part["ids"] for part in described["parts"]]}).encode()
    )


def _at_versions(plan: Plan, versions: list[int]) -> Plan | None:
    """Return the plan on other versions, or None if they are its own or it cannot be built there."""
    if versions == plan.versions or len(versions) != len(plan.versions):
        return None
    try:
        return plan.at_versions(versions)
    except StorageFailure:
        raise
    except PacklakeError:  # no such version, or the SQL needs a column that it lacks
        return None
