"""Shards and tables for the tests of ingest and export."""

import io
import json
import tarfile
import zipfile

import numpy as np
import pytest
from fixtures import encoded, picture

import packlake
from packlake._ingest.check.fields import read_fields
from packlake._ingest.find.items import Settings
from packlake._ingest.layouts.shards import with_shards_opened
from packlake._ingest.report import IngestReport
from packlake._ingest.sources import GivenSources, paths_or_rows
from packlake._lake.store.blobs import read_blob


def jpeg(seed):
    return encoded(picture(seed))


def png(seed):
    return encoded(picture(seed), "png")


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def archive(members, kind="tar"):
    """The bytes of a "tar", "tar.gz", … or "zip". Members are bytes, text or a dict, as a dict or a list of pairs."""
    pairs = [
        (name, json.dumps(data).encode() if isinstance(data, dict) else data.encode() if type(data) is str else data)
        for name, data in (members.items() if isinstance(members, dict) else members)
    ]
    file = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as zipped:
            for name, data in pairs:
                zipped.writestr(zipfile.ZipInfo(name), data)
        return file.getvalue()
    with tarfile.open(fileobj=file, mode="w:" + kind.replace("tgz", "tar.gz")[4:]) as tar:
        for name, data in pairs:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return file.getvalue()


def take(folder, sources, **options):
    """The lake in `folder` after ingesting, and the report."""
    report = packlake.ingest(folder / "lake", sources, **options)
    return packlake.open(folder / "lake"), report


def samples_of(source, storage_options=None, root=None, **options):
    """What the readers find, without the cost of a lake: key → each column's value or bytes; and the report."""
    defaults = {"rename": {}, "kohya": True, "range_fields": {}, "blobs": tuple(options.pop("blob", ()))}
    attach, report, found = options.pop("attach", {}), IngestReport(), {}
    settings = Settings(**dict.fromkeys(Settings.__dataclass_fields__) | defaults | options)
    ((_, reader, *_),) = GivenSources(
        paths_or_rows(source), "lake", "in", root, attach, settings, False, storage_options
    ).open(report)
    for item in with_shards_opened(reader.items()):
        assert item.key not in found
        if item.fault:
            report._reject(item.media.path, item.fault)
            continue
        fields = read_fields(item, settings, ())
        values = fields.values
        for note in fields.notes:
            report._note(note)
        for name, files in ({"media": item.media} | item.attached).items():
            values[name] = [file.read(1 << 20) for file in files] if isinstance(files, list) else files.read(1 << 20)
        found[item.key] = {name: value for name, value in values.items() if value is not None and name != "shard"}
    return found, report


def rows(lake, columns):
    return lake.sql(f"SELECT {columns} FROM samples ORDER BY id").rows()


def blob(lake, locator):
    return read_blob(lake._storage, locator)


def reasons(report):
    return " | ".join(f"{name}: {reason}" for name, reason in report.rejected)


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    """Hugging Face's library, offline and with a cache of its own. Other tests of this process download models."""
    import datasets
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    for name in ("HF_DATASETS_CACHE", "DOWNLOADED_DATASETS_PATH", "EXTRACTED_DATASETS_PATH"):
        monkeypatch.setattr(datasets.config, name, tmp_path / "huggingface" / name)
    datasets.disable_progress_bars()
    return datasets
