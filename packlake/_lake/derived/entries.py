"""Reading single entries of a cache, outside any dataset."""

from __future__ import annotations

import json
import unicodedata
from typing import TYPE_CHECKING

import xxhash

from packlake._errors import BadSample, PacklakeError, listed
from packlake._lake.derived.table import LONE_FIELD, read_cache, revisions_named, stored_revision
from packlake._lake.index.snapshot import Snapshot
from packlake._lake.sql.references import connect_table
from packlake._lake.store.blobs import Locator, read_blob

if TYPE_CHECKING:
    import torch

    Entry = torch.Tensor | dict[str, torch.Tensor]


def entry_of_caption(lake: Snapshot, name: str, revision: str | None, caption: object) -> Entry:
    """Return the entry of a final caption, in a cache that was made from captions alone."""
    if not isinstance(caption, str):
        raise PacklakeError(f'caption must be text, such as "" for the empty prompt; not {caption!r}.')
    cache, revision, given = _open(lake, name, revision)
    if given != ["caption"]:
        raise PacklakeError(
            f'The cache "{name}" was made from {listed(given)}, so a caption does not name an entry. Ask by id=.'
        )
    key = xxhash.xxh3_128_hexdigest(caption.encode(errors="replace"))
    if not (found := _locators(cache, revision, "key = ?", [key])):
        raise PacklakeError(
            f'The cache "{name}" has no entry for the caption {json.dumps(caption[:80], ensure_ascii=False)}. '
            "It holds the empty one, and those that the dataset given to derive can draw."
        )
    return _read(cache, name, found[0])


def entries_of_sample(lake: Snapshot, name: str, revision: str | None, sample_id: object) -> list[Entry]:
    """Return every entry that was made from a sample's present media, in the order of their keys."""
    cache, revision, given = _open(lake, name, revision)
    if not {"pixels", "geometry"} & set(given):
        remedy = "Ask by caption=." if given == ["caption"] else "Read it through a Dataset."
        raise PacklakeError(
            f'The cache "{name}" was made from {listed(given)}, and not from a sample\'s media. {remedy}'
        )
    with connect_table(lake) as db:
        wanted = unicodedata.normalize("NFC", str(sample_id))
        hashes = db.execute("SELECT hash FROM samples WHERE id = ?", [wanted]).fetchall()
    if not hashes:
        raise PacklakeError(f'The lake has no sample "{sample_id}". An id is source/key, as in "photos/cats/1.jpg".')
    if not (found := _locators(cache, revision, "hash = ?", list(hashes[0]))):
        raise PacklakeError(f'The cache "{name}" has no entry for "{sample_id}". Run derive on a dataset that has it.')
    return [_read(cache, name, locator) for locator in found]


def _open(lake: Snapshot, name: str, revision: str | None) -> tuple[Snapshot, str, list[str]]:
    """Return a cache, the revision that is meant, and what its function was given."""
    cache = read_cache(lake.storage, name)
    if not (cache and revision is not None and stored_revision(cache, revision)):
        revisions = [row["revision"] for row in revisions_named(lake.storage, name, revision)]
        if len(revisions) > 1:
            raise PacklakeError(f'The cache "{name}" has several revisions. Name one of: {listed(revisions)}.')
        cache, revision = read_cache(lake.storage, name), str(revisions[0])
    stored = cache and stored_revision(cache, revision)
    assert cache and stored
    return cache, revision, stored.described["given"]


def _locators(cache: Snapshot, revision: str, condition: str, values: list[str]) -> list[Locator]:
    """Return a locator for each key among the entries that meet a condition in SQL, in the order of the keys."""
    with connect_table(cache) as db:
        rows = db.execute(
            f"SELECT arg_min(tensors, tensors.checksum) FROM samples WHERE revision = ? AND {condition} "
            "GROUP BY key ORDER BY key",
            [revision, *values],
        )
        return [locator for (locator,) in rows.fetchall()]


def _read(cache: Snapshot, name: str, locator: Locator) -> Entry:
    from safetensors.torch import load  # commands that need no tensor do not import torch

    try:
        fields = load(read_blob(cache.storage, locator))
    except BadSample as error:
        raise PacklakeError(
            f'An entry of the cache "{name}" is damaged: {error}. Run packlake verify, and then derive again.'
        ) from None
    return fields[LONE_FIELD] if LONE_FIELD in fields else dict(sorted(fields.items()))
