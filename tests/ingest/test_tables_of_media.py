import datetime
import json

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fixtures import column, counts, picture, write
from layout_fixtures import blob, datasets, jpeg, png, reasons, rows, take  # noqa: F401

import packlake
from packlake._ingest.find.files import File
from packlake._ingest.layouts.rows.parquet import parquet_batches
from packlake._lake.store.storage import locate
from packlake._media.tensors import decode_tensors


def parquet(tmp_path, columns, name="part.parquet", **options):
    (tmp_path / "in").mkdir(exist_ok=True)
    pq.write_table(pa.table(columns), tmp_path / "in" / name, **options)
    return tmp_path / "in" / name


def test_a_plain_image_column_with_caption_columns(tmp_path):
    columns = {"edges": [png(3), png(4)], "image": [jpeg(1), None], "prompt": ["a", "b"], "caption_long": ["aa", "bb"]}
    path = parquet(tmp_path, columns | {"day": [datetime.date(2020, 1, 2)] * 2, "md5": [b"\x01\xff"] * 2})
    lake, report = take(tmp_path, path)
    assert rows(lake, "id, caption, caption_long, day, md5") == [("in/part/000000", "a", "aa", "2020-01-02", "01ff")]
    assert lake.read("in/part/000000") == jpeg(1) and blob(lake, rows(lake, "edges")[0][0]) == png(3)
    assert 'row 2: its "image" is empty' in reasons(report) and any('"day"' in note for note in report.notes)
    assert counts(packlake.ingest(tmp_path / "lake", path.parent)) == (0, 0, 1)


def test_img2dataset_parquet_and_folders(tmp_path):
    log = {"key": ["007", "008"], "status": ["success", "failed_to_download"], "error_message": [None, "timed out"]}
    parquet(tmp_path, log | {"caption": ["a", "b"], "jpg": [jpeg(1), None]}, "00000.parquet")
    parquet(tmp_path, log, "00001.parquet")
    write(tmp_path / "in", {"00001/009.jpg": 2, "00001/009.txt": "c", "00001/009.json": {"caption": "c"}})
    lake, report = take(tmp_path, tmp_path / "in")
    assert column(lake, "caption") == {"007": "a", "00001/009.jpg": "c"}
    assert reasons(report).count("not downloaded (timed out)") == 2


def test_one_huge_row_group_is_streamed(tmp_path):
    noise = np.random.default_rng(0)
    path = parquet(tmp_path, {"image": [noise.bytes(100_000) for _ in range(600)]}, write_batch_size=10)
    before = pa.total_allocated_bytes()
    held = [pa.total_allocated_bytes() - before for _ in parquet_batches(File.at(*locate(path)))]
    assert len(held) > 10 and max(held) < 20_000_000


def test_a_damaged_file_is_rejected_and_the_others_go_in(tmp_path):
    good = parquet(tmp_path, {"image": [jpeg(1)]})
    write(good.parent, {"bad.parquet": good.read_bytes()[:-20]})
    _, report = take(tmp_path, good.parent / "*.parquet")
    assert report.added == 1 and "bad.parquet: it cannot be read as Parquet" in reasons(report)


def test_what_hugging_face_saves(tmp_path, datasets):  # noqa: F811
    latents = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    features = {"image": datasets.Image(), "text": datasets.Value("string")}
    features["latent"] = datasets.Array2D((3, 4), "float32")
    values = {"image": [{"bytes": jpeg(n), "path": None} for n in (1, 2)], "text": ["a", "b"], "latent": latents}
    split = datasets.Dataset.from_dict(values, features=datasets.Features(features))
    datasets.DatasetDict(train=split, test=split.select([1])).save_to_disk(tmp_path / "saved", num_shards={"train": 2})
    split.to_parquet(tmp_path / "hub/validation-00000-of-00001.parquet")
    datasets.Dataset.from_dict({"states": latents.tolist()}).save_to_disk(tmp_path / "states")
    take(tmp_path, split, source="memory")
    lake, report = take(tmp_path, [tmp_path / name for name in ("saved", "hub", "states")])
    assert not report.rejected and not report.ignored
    assert rows(lake, "id, split, caption")[4:7] == [
        ("saved/test/000000", "test", "b"),
        ("saved/train/000000", "train", "a"),
        ("saved/train/000001", "train", "b"),
    ]
    found = lake.sql("SELECT split, media, latent FROM samples WHERE caption = 'b' ORDER BY id").rows()
    assert [row[0] for row in found] == ["validation", None, "test", "train"]
    assert all(blob(lake, media) == jpeg(2) for _, media, _ in found)
    assert all(decode_tensors(blob(lake, latent)).tolist() == latents[1].tolist() for _, _, latent in found)
    assert decode_tensors(lake.read("states/000001")).tolist() == latents[1].tolist()


def test_dicts_from_python(tmp_path):
    write(tmp_path, {"c.jpg": 3})
    given = [
        {"key": "a", "image": jpeg(1), "text": "bytes", "score": np.float32(1.5), "emb": np.ones(3)},
        {"key": 7, "image": picture(2), "text": "pillow", "nested": {"x": 1}},
        {"image": tmp_path / "c.jpg", "text": "path"},
        {"image": None, "emb": np.ones(3)},
        {"image": jpeg(4), "odd": object()},
        "no dict",
    ]
    lake, report = take(tmp_path, iter(given), source="py", root=tmp_path)
    assert rows(lake, "key, caption, score, nested_x, emb.kind") == [
        ("7", "pillow", None, 1, None),
        ("a", "bytes", 1.5, None, "tensor"),
        ("c.jpg", "path", None, None, None),
    ]
    assert lake.read("py/7") == png(2) and sorted(name for name, _ in report.rejected) == ["row 4", "row 5", "row 6"]
    with pytest.raises(packlake.PacklakeError, match="source="):
        take(tmp_path, given)


@pytest.mark.parametrize("make", [pa.table, pl.DataFrame])
def test_tables_without_keys_go_by_content(tmp_path, make):
    take(tmp_path, make({"image": [jpeg(1), jpeg(2)], "caption": ["a", "b"]}), source="t")
    lake, report = take(tmp_path, make({"image": [jpeg(3), jpeg(1)], "caption": ["c", "a"]}), source="t")
    assert counts(report) == (1, 0, 1) and not report.missing and len(lake.select()) == 3


def test_sparse_wide_and_deep_fields_do_not_explode_the_schema(tmp_path):
    image = jpeg(1)
    given = [{"key": n, "image": image, "tags": {f"tag{n}": 1}, f"own{n}": n} for n in range(400)]
    given.append({"key": "wide", "image": image} | {f"f{n}": n for n in range(500)})
    given.append({"key": "long", "image": image, "caption": "x" * (5 << 20)})
    lake, report = take(tmp_path, given, source="s")
    names = lake.select().to_polars().columns
    assert len(names) <= 300 and sum(name.startswith("tags_") for name in names) == 64
    assert json.loads(column(lake, "other_fields")["399"]) == {"tags_tag399": 1, "own399": 399}
    assert reasons(report).count("limit") == 2 and any("other_fields" in note for note in report.notes)


def test_a_long_number_is_not_rounded_when_fractions_follow(tmp_path):
    given = [{"key": "a", "image": jpeg(1), "x": 2**53 + 1}, {"key": "b", "image": jpeg(1), "x": 0.5}]
    lake, report = take(tmp_path, given, source="s")
    assert column(lake, "x") == {"a": str(2**53 + 1), "b": "0.5"} and "stored as text" in report.notes[0]
