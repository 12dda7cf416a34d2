"""Making one sample of the rows that name one picture, with the captions of all."""

from __future__ import annotations

from packlake._ingest.find.embedded import HeldFile
from packlake._ingest.find.field_names import CAPTION_NAMES, plain_name, renamed
from packlake._ingest.find.files import File
from packlake._ingest.find.items import Item, Settings


def held_picture(item: Item) -> object:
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
    differing, alike = [], []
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


def _identities(files: File | list[File]) -> list[object]:
    return [
        file.data if isinstance(file, HeldFile) else file.path
        for file in (files if isinstance(files, list) else [files])
    ]
