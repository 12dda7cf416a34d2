"""The rows of shots: adding them beside their video's, and keeping them in step with it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from packlake._errors import PacklakeError
from packlake._lake import schema
from packlake._lake.edit.computations.columns import check_command, checked_column, computed_field
from packlake._lake.index.arrays import patch, take_rows
from packlake._lake.index.edit import IndexEdit
from packlake._lake.index.files import read_index_file
from packlake._lake.index.snapshot import Snapshot
from packlake._lake.ranges import RangeFacts
from packlake._lake.schema import PARENT, SHOTS, SHOTS_RECORD

Row = dict[str, Any]

RECORD_TYPE = pa.struct(
    [("id", pa.string()), ("hash", pa.string()), ("min_seconds", pa.float64()), ("max_seconds", pa.float64())]
)
_TYPES = {PARENT: pa.string(), SHOTS: pa.int64(), SHOTS_RECORD: RECORD_TYPE}
SHOT_ID = r"(?s)^(?P<parent>.*)#shot-(?P<first>\d+)-(?P<stop>\d+)$"
_REMEDY = "Give yours another name: packlake annotate LAKE --set my_NAME=NAME, and then --drop NAME."
_ROWS_PER_FILE = 65536


class Shot(NamedTuple):
    """One shot of a video, as a worker finds it."""

    frames: range
    """Counted within the video."""
    facts: RangeFacts
    attached: dict[tuple[int, int | None], range]
    """The frames that go with it of each video attached to the row, by that one's `checksum` and `start_frame`."""


class VideoShots(NamedTuple):
    """All shots of a video."""

    hash: str
    """The video's, when it was read."""
    shots: list[Shot]


def check_columns(known: pa.Schema) -> None:
    """Raise `PacklakeError` if the names of the columns that `store_shots` fills are taken."""
    check_command(known, SHOTS, SHOTS, _REMEDY)
    for name in (PARENT, SHOTS):
        if (spelling := checked_column(known, name, SHOTS, _REMEDY.replace("NAME", name))) != name:
            raise PacklakeError(f'The column "{spelling}" is in the way. {_REMEDY.replace("NAME", spelling)}')


def store_shots(edit: IndexEdit, cuts: Mapping[str, VideoShots], lengths: Mapping[str, float | None]) -> Counter[str]:
    """Make these the shots of the videos with these ids, unless a video has changed or gone meanwhile.

    A shot that is there already stays as it is, and the video's other shots are removed. None is added that shares a
    frame with a deleted one. Returns the counts of `videos`, and of shots `added`, `kept`, `removed` and `deleted`.
    """
    check_columns(edit.schema)
    for name in (name for name in _TYPES if name not in edit.schema.names):
        edit.schema = edit.schema.append(computed_field(name, _TYPES[name], SHOTS, SHOTS))
    changes, counts = _Changes(), Counter[str]()
    earlier: dict[str, list[tuple[str, Row]]] = defaultdict(list)
    videos: dict[str, list[int]] = {}
    for file, rows in _index_rows(edit.snapshot):
        for row in rows.filter(pc.is_in(rows["of"], pa.array(cuts))).to_pylist():
            earlier[row["of"]].append((file, row))
        found = rows.filter(pc.and_not(pc.is_in(rows["id"], pa.array(cuts)), rows["is_deleted"]))
        videos[file] = found["row"].to_pylist()
    added: list[Row] = []
    for file, places in videos.items():
        for place, video in zip(places, take_rows(edit.read(file), places).to_pylist() if places else (), strict=True):
            if video["hash"] != cuts[video["id"]].hash:
                continue
            record = {"id": video["id"], "hash": video["hash"], **lengths}
            known = {range(int(row["first"]), int(row["stop"])): (where, row) for where, row in earlier[video["id"]]}
            deleted = [frames for frames, (_, row) in known.items() if row["is_deleted"]]
            for shot in cuts[video["id"]].shots:
                if any(frames.start < shot.frames.stop and shot.frames.start < frames.stop for frames in deleted):
                    counts["deleted"] += 1
                elif same := known.pop(shot.frames, None):
                    changes.values[same[0]][same[1]["row"]] = {
                        PARENT: video["id"],
                        SHOTS_RECORD: same[1][SHOTS_RECORD] and record,
                    }
                    counts["kept"] += 1
                else:
                    added.append(_shot_row(edit.schema, video, shot) | {SHOTS_RECORD: record})
            for where, row in (pair for pair in known.values() if not pair[1]["is_deleted"]):
                changes.removed[where].append(row["row"])
                counts["removed"] += 1
            changes.values[file][place] = {SHOTS: len(cuts[video["id"]].shots), SHOTS_RECORD: record}
            counts["videos"] += 1
    changes.write(edit)
    for first in range(0, len(added), _ROWS_PER_FILE):
        edit.append(pa.Table.from_pylist(added[first : first + _ROWS_PER_FILE], edit.schema))
    counts["added"] = len(added)
    edit.summary = {"added": len(added), "removed": counts["removed"]}
    return counts


def follow_videos(edit: IndexEdit) -> int:
    """Remove the shots of videos that were changed or pruned, and rename those of videos that have another id.

    The shots of a deleted video stay, and a video that comes to its shots is marked as cut. Returns how many samples
    were removed.
    """
    if not schema.has_shots(edit.schema) or not edit.snapshot.files:
        return 0
    changes, cut, deleted, removed = _Changes(), [], [], 0
    rejoined = pa.array(_rejoin_videos(edit.snapshot, changes), pa.string())
    for file, rows in _index_rows(edit.snapshot):
        cut.append(rows.filter(pc.and_(rows["cut_as"].is_valid(), rows["of"].is_null())))
        deleted.append(rows["id"].filter(rows["is_deleted"]).combine_chunks())
        for video in cut[-1].filter(pc.not_equal(cut[-1]["cut_as"], cut[-1]["id"])).to_pylist():
            changes.values[file][video["row"]] = {SHOTS_RECORD: video[SHOTS_RECORD] | {"id": video["id"]}}
    videos, staying = pa.concat_tables(cut).combine_chunks(), pa.concat_arrays([*deleted, rejoined])
    for file, rows in _index_rows(edit.snapshot):
        # Other shots came with an export or from another lake, and their video need not have come too.
        was_cut_here = pc.or_(rows["cut_as"].is_valid(), pc.and_not(rows["is_deleted"], rows["is_ingested"]))
        shots = rows.filter(pc.and_(rows["of"].is_valid(), was_cut_here))
        owners = videos["id"].take(pc.index_in(shots["of"], videos["cut_as"]))
        is_gone = pc.and_not(owners.is_null(), pc.is_in(shots["of"], staying))
        changes.removed[file] += shots["row"].filter(is_gone).to_pylist()
        removed += len(shots.filter(pc.and_not(is_gone, shots["is_deleted"])))
        for shot in shots.append_column("owner", owners).filter(pc.not_equal(owners, shots["of"])).to_pylist():
            sample_id = shot["owner"] + shot["id"].removeprefix(shot["of"])
            names = {"id": sample_id, "key": sample_id.partition("/")[2]}
            changes.values[file][shot["row"]] = names | {PARENT: None if shot["is_deleted"] else shot["owner"]}
    changes.write(edit)
    edit.summary = {"removed": removed}
    return removed


def _rejoin_videos(snapshot: Snapshot, changes: _Changes) -> list[str]:
    """Mark the uncut videos whose shots are in the lake as cut, and return their ids.

    Such a video was undeleted, or was ingested into a lake that its shots had been exported to.
    """
    parents = pa.chunked_array(
        [pc.unique(rows["of"].filter(pc.invert(rows["is_deleted"])).drop_null()) for _, rows in _index_rows(snapshot)]
    )
    uncut: dict[str, tuple[str, Row]] = {}
    for file, rows in _index_rows(snapshot):
        is_uncut = pc.and_not(pc.and_(rows[SHOTS].is_null(), rows["cut_as"].is_null()), rows["is_deleted"])
        found = rows.filter(pc.and_(is_uncut, pc.is_in(rows["id"], parents)))
        uncut |= {video["id"]: (file, video) for video in found.to_pylist()}
    counts = Counter[str]()
    for _, rows in _index_rows(snapshot) if uncut else ():
        for shot in rows.filter(pc.and_not(pc.is_in(rows["of"], pa.array(uncut)), rows["is_deleted"])).to_pylist():
            (file, video), record = uncut[shot["of"]], shot[SHOTS_RECORD]
            if record["hash"] == video["hash"] if record else shot["checksum"] == video["checksum"]:
                counts[video["id"]] += 1
                values = changes.values[file].setdefault(video["row"], {})
                values[SHOTS] = counts[video["id"]]
                if record:
                    values[SHOTS_RECORD] = record | {"id": video["id"]}
    return list(counts)


class _Changes:
    """Values to set and rows to remove, by index file, which is written once."""

    def __init__(self) -> None:
        self.values: dict[str, dict[int, Row]] = defaultdict(dict)
        self.removed: dict[str, list[int]] = defaultdict(list)

    def write(self, edit: IndexEdit) -> None:
        """Rewrite the index files that have changes."""
        for file in (file for file in edit.snapshot.files if self.values[file] or self.removed[file]):
            table, values = edit.read(file), self.values[file]
            for names in {tuple(row) for row in values.values()}:
                alike = {place: row for place, row in values.items() if tuple(row) == names}
                layout = pa.schema(map(edit.schema.field, names))
                table = patch(table, list(alike), pa.Table.from_pylist(list(alike.values()), layout))
            edit.replace(file, take_rows(table, np.delete(np.arange(len(table)), self.removed[file])))


def _index_rows(snapshot: Snapshot) -> Iterator[tuple[str, pa.Table]]:
    """Yield each index file with what tells its rows apart. A shot or its tombstone has `of`, `first` and `stop`."""
    built_in = map(schema.SCHEMA.field, ("id", "hash", "media", "_origin", "_deleted"))
    layout = pa.schema([*built_in, (SHOTS, _TYPES[SHOTS]), (SHOTS_RECORD, RECORD_TYPE)])
    for file in snapshot.files:
        table = read_index_file(snapshot, file, layout)
        parts = pc.extract_regex(table["id"], SHOT_ID)
        columns = {
            "row": np.arange(len(table)),
            **{name: table[name] for name in ("id", "hash", SHOTS, SHOTS_RECORD)},
            "checksum": pc.struct_field(table["media"], "checksum"),
            "is_ingested": table["_origin"].is_valid(),
            "is_deleted": pc.fill_null(table["_deleted"], False),
            "cut_as": pc.struct_field(table[SHOTS_RECORD], "id"),
            "of": pc.struct_field(parts, "parent"),
        }
        yield file, pa.table(columns | {name: pc.struct_field(parts, name) for name in ("first", "stop")})


def _shot_row(known: pa.Schema, video: Row, shot: Shot) -> Row:
    """Return a shot's row: its video's, but for what was computed from all frames, with each video as a range."""
    row: Row = {}
    for field in known:
        value, is_copy = video[field.name], (field.metadata or {}).get(schema.COMPUTED_WITH) == b"shrink"
        if value is None or (not is_copy and (schema.has_mark(field, schema.COMPUTED) or field.name.startswith("_"))):
            continue
        if not schema.is_locator(field.type):
            row[field.name] = value
        elif is_copy or field.name == "media":
            row[field.name] = _narrowed(value, shot.frames)
        elif isinstance(value, list):
            row[field.name] = [blob for attached in value if attached and (blob := _attached(attached, shot))] or None
        else:
            row[field.name] = _attached(value, shot)
    suffix = f"#shot-{shot.frames.start:06}-{shot.frames.stop:06}"
    blobs = [row.get(field.name) for field in known if schema.is_locator(field.type)]
    return row | {
        **shot.facts._asdict(),
        "id": video["id"] + suffix,
        "key": video["key"] + suffix,
        PARENT: video["id"],
        "_frame_index": schema.needed_frame_indexes(video["_frame_index"], blobs),
        "_deleted": False,
    }


def _attached(blob: Row, shot: Shot) -> Row | None:
    """Return what a shot has of a blob of its video. A tensor describes all frames, and so no shot."""
    if blob["kind"] != "video":
        return None if blob["kind"] == "tensor" else blob
    frames = shot.attached.get((blob["checksum"], blob["start_frame"]))
    return _narrowed(blob, frames) if frames else None


def _narrowed(video: Row, frames: range) -> Row:
    """Return the locator of these frames of a video, which may itself be a range."""
    return video | {"start_frame": (video["start_frame"] or 0) + frames.start, "frames": len(frames)}
