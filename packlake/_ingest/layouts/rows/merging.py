"""Making one sample of the rows that name one picture, with the captions of all."""

from __future__ import annotations

from packlake._errors import BadSample
from packlake._ingest.find.embedded import HeldFile
from packlake._ingest.find.field_names import CAPTION_NAMES, plain_name, renamed
from packlake._ingest.find.files import File
from packlake._ingest.find.items import Item, Settings
from packlake._ingest.find.sidecars import read_sidecar_text


def held_picture(item: Item) -> object:
    """Return a value that is equal for rows that hold one picture, with the same key and further files."""
    if not isinstance(item.media, HeldFile) or item.fault:
        return object()
    return (
        item.key,
        item.times,
        item.media.data,
        {column: _identities(files) for column, files in item.attached.items()},
    )


def merge_rows(rows: list[Item], settings: Settings) -> Item:
    """Return the first row, with the captions of all as a list. Of other fields the first value is kept."""
    item = rows[0]
    if len(rows) == 1:
        return item
    # A caption is about its row's files, so it must not go to a sample with another control picture.
    differing, alike = _open_differing_sidecars(rows, settings), []
    for row in rows:
        item.fault = item.fault or row.fault
        kept = {column: item.attached.setdefault(column, files) for column, files in row.attached.items()}
        other = [
            row.path_fields.get(name, name)
            for name in kept
            if _identities(kept[name]) != _identities(row.attached[name])
        ]
        differing += other
        alike += [] if other else [row]
    for name in dict.fromkeys(name for row in alike for name in row.fields):
        values = [value for row in alike if (value := row.fields.get(name)) is not None and value == value]
        plain = renamed(str(name), settings.rename) or plain_name(str(name))
        if all(value == values[0] for value in values):
            item.fields[name] = values[0] if values else None
        elif plain in (*CAPTION_NAMES, "captions"):
            entries = [entry for value in values for entry in (value if isinstance(value, list) else [value])]
            item.fields[name] = [entry for place, entry in enumerate(entries) if entry not in entries[:place]]
        else:
            item.fields[name] = values[0]
            differing.append(str(name))
    if differing:
        item.remarks.append(
            f'its {len(rows):,} rows differ in "{differing[0]}", and the first value is kept; '
            f'--key "{{key}}/{{{differing[0]}}}" makes each row a sample'
        )
    return item


def _open_differing_sidecars(rows: list[Item], settings: Settings) -> list[str]:
    """Turn the captions that rows hold as bytes into fields, where they differ. Return what cannot be merged so."""
    differing = ["json"] if _differ([row.jsons.get("") for row in rows]) else []
    for column in dict.fromkeys(column for row in rows for column in row.texts):
        if not _differ([row.texts.get(column) for row in rows]):
            continue
        if any(column in row.texts and row.fields.get(column) is not None for row in rows):
            differing.append(column)
            continue
        for row in (row for row in rows if column in row.texts):
            try:
                row.fields[column] = read_sidecar_text(row.texts.pop(column), settings).strip()
            except BadSample as error:
                row.fault = str(error)
    return differing


def _differ(files: list[File | None]) -> bool:
    first, *others = (_identities(file or []) for file in files)
    return any(other and other != first for other in others)


def _identities(files: File | list[File]) -> list[object]:
    """Return what tells files apart: their bytes if they are held, and else their paths."""
    return [
        file.data if isinstance(file, HeldFile) else file.path
        for file in (files if isinstance(files, list) else [files])
    ]
