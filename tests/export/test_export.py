import io
import json
import posixpath
from pathlib import Path

import fsspec
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import webdataset
from fixtures import AWKWARD, damage, lake_of, run_python, write
from hypothesis import given
from hypothesis import strategies as st
from layout_fixtures import archive, blob, datasets, jpeg, npy, png, rows, take  # noqa: F401
from PIL import Image

import packlake
from packlake._export import samples
from packlake._export.writers.names import safe_name, safe_path
from packlake._lake.schema import LOCATOR

LAYOUTS = ["lake", "parquet", "webdataset", "folder"]
KEYS = ["../../up", "/root", "a", "A", "a.jpg", "a.jpg/b", "a.long", ".hidden", "con", "x:y?%41", "é" * 300, "5_k/x"]


@pytest.fixture(scope="module")
def varied(tmp_path_factory):
    """Images, videos, tensors, further blobs, and keys that make bad file names."""
    folder = tmp_path_factory.mktemp("varied")
    files = {"a.jpg": 1, "a.png": 2, "a.txt": "=1+1", "m/a.png": 3, "r/a_0.png": 4, "r/a_1.png": 5}
    files |= {"a.json": {"width": 3, "tags": ["x", "y"], "text": "no caption", "ok": True, "score": 2.0}}
    files |= {"v.mp4": (AWKWARD / "videos/bt709.mp4").read_bytes(), "clip/1.png": 6, "clip/2.png": 7}
    lake_of(folder, files, attach={"mask": "m", "refs": "r/{stem}_{n}"}, frame_folders_fps=8)
    take(folder, write(folder / "tensors", {"0.tar": archive({"t.latent.npy": npy(np.arange(4))})}))
    lake, _ = take(folder, [{"key": key, "image": jpeg(n)} for n, key in enumerate(KEYS)], source="odd")
    lake.annotate({"id": ["in/a.png", "odd/a"], "caption": [" edited\r\nlater ", ""], "captions": [["p", "q"], None]})
    lake.annotate({"id": ["in/v.mp4", "in/clip"], "caption": ["video", "frames"]})
    return lake


def contents(lake):
    def value(cell):
        if isinstance(cell, list):
            return [value(entry) for entry in cell]
        return (blob(lake, cell), cell["kind"]) if isinstance(cell, dict) and list(cell) == LOCATOR.names else cell

    return [{name: value(cell) for name, cell in row.items()} for row in lake.select().to_polars().to_dicts()]


@pytest.mark.parametrize("to", LAYOUTS)
def test_an_export_ingests_back_equal(varied, tmp_path, monkeypatch, to):
    monkeypatch.setattr(samples, "SHARD_ROWS", 7)
    assert packlake.export(varied, tmp_path / "deep/out", to=to).samples == len(KEYS) + 5
    assert [path.name for path in tmp_path.iterdir()] == ["deep"] and len(list((tmp_path / "deep").iterdir())) == 1
    if to == "lake":
        back = packlake.open(tmp_path / "deep/out")
    else:
        back, report = take(tmp_path, tmp_path / "deep/out/*")
        assert not (report.rejected or report.ignored or report.captions_without_media)
    for ours, theirs in zip(contents(back), contents(varied), strict=True):
        assert ours == theirs


def test_videos_load_from_an_exported_lake(varied, tmp_path):
    packlake.export(
        varied.select("SELECT id, 2 * width AS twice FROM samples WHERE kind = 'video'"), tmp_path, to="lake"
    )
    lakes = varied, packlake.open(tmp_path)
    old, new = (
        next(iter(packlake.Dataset(lake.select("kind = 'video'"), batch_size=2, size=16, clips=packlake.Clips(2))))
        for lake in lakes
    )
    assert torch.equal(old["pixels"], new["pixels"]) and rows(lakes[1], "twice = 2 * width") == [(True,), (True,)]


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("to", LAYOUTS[1:])
def test_hugging_face_reads_every_row(tmp_path, datasets, to):  # noqa: F811
    """Some names hold words that it takes for splits, and the first rows lack columns, a mask and a format."""
    files = {f"{n}.jpg": n for n in range(6)} | {"train/6.jpg": 6, "val_7.png": 7}
    files |= {"val_7.json": {"late": 1.5, "tags": ["x"]}, "val_7.txt": "seven", "m/val_7.png": 8}
    lake, _ = lake_of(tmp_path, files, attach={"mask": "m"})
    # It reads the sources in any order, and neither shows the type of every column.
    take(tmp_path, [{"key": "a", "image": jpeg(9), "late": 2.5, "n": 3, "views": [jpeg(1), jpeg(2)]}], source="my_test")
    selection = lake.select("SELECT *, [{'on': DATE '2020-01-02'}] AS seen FROM samples")
    packlake.export(selection, tmp_path / "out", to=to)
    (read,) = datasets.load_dataset(str(tmp_path / "out"), cache_dir=str(tmp_path / "cache")).values()
    found = [(row["json"], row["jpg"] or row["png"]) if to == "webdataset" else (row, row["image"]) for row in read]
    found.sort(key=lambda pair: pair[0]["id"])
    names = ["id", "caption", "late", "tags", "n"]
    assert [tuple(fields[name] for name in names) for fields, _ in found] == selection.to_polars()[names].rows()
    for fields, image in found:
        assert np.array_equal(image, Image.open(io.BytesIO(lake.read(fields["id"]))))
    if to != "webdataset":
        assert [row["key"] for row, _ in found if isinstance(row["mask"], Image.Image)] == ["val_7.png"]
        assert np.array_equal(found[-1][0]["views"][1], Image.open(io.BytesIO(jpeg(2))))


@pytest.mark.parametrize("to", LAYOUTS)
@pytest.mark.parametrize(("columns", "caption"), [("* EXCLUDE (email, Caption, extra)", None), ("id, score", "kept")])
def test_nothing_is_written_that_the_sql_leaves_out(cli, tmp_path, to, columns, caption):
    files = {"a.jpg": 1, "a.txt": caption or "PRIVATE", "a.json": {"email": "PRIVATE", "score": 7}}
    lake_of(tmp_path, files | {"x/a.png": png(2) + b"PRIVATE"}, attach={"extra": "x"})
    done = cli("export", tmp_path / "lake", tmp_path / "out", "--to", to, "--where", f"SELECT {columns} FROM samples")
    assert "email" in done.stdout.partition("leaves out")[2]
    (tmp_path / "out/.packlake-origin.json").unlink()  # the one file with the lake's path and the SQL
    for path in filter(Path.is_file, (tmp_path / "out").rglob("*")):
        stored = repr(pq.read_table(path).to_pylist()).encode() if path.suffix == ".parquet" else path.read_bytes()
        assert not [word for word in (b"PRIVATE", b"email", b"extra", tmp_path.name.encode()) if word in stored]
    back = packlake.open(tmp_path / "out") if to == "lake" else take(tmp_path / "back", tmp_path / "out/*")[0]
    assert rows(back, "id, score, caption, width") == [("in/a.jpg", 7, caption, 64)]


def test_a_select_of_ids_only_chooses_samples(photos, tmp_path):
    packlake.export(photos.select("SELECT id FROM samples WHERE n = 3"), tmp_path, to="lake")
    assert rows(packlake.open(tmp_path), "n, caption") == [(3, "short 3")]


@pytest.mark.parametrize(
    ("to", "columns", "named"),
    [
        ("lake", "id, width // 2 AS width, height", "changes width, which"),
        ("lake", "* REPLACE ('same' AS hash)", "changes hash, which"),
        ("lake", "* REPLACE ('new/' || key AS id)", "changes id, which"),
        ("folder", "* REPLACE (nullif(source, source) AS source)", '"source"'),
        ("webdataset", "id, n AS key", '"key"'),
    ],
)
def test_sql_that_spoils_a_built_in_column_is_refused(photos, tmp_path, to, columns, named):
    with pytest.raises(packlake.PacklakeError, match=named):
        packlake.export(photos.select(f"SELECT {columns} FROM samples"), tmp_path / "out", to=to)
    assert not (tmp_path / "out").exists()


def test_webdataset_reads_it(varied, tmp_path):
    packlake.export(varied, tmp_path, to="webdataset")
    streams = [{"url": path.name, "stream": io.BytesIO(path.read_bytes())} for path in sorted(tmp_path.glob("*/*.tar"))]
    iterators = webdataset.tariterators
    read = {json.loads(one["json"])["id"]: one for one in iterators.group_by_keys(iterators.tar_file_expander(streams))}
    assert read.keys() == {row[0] for row in rows(varied, "id")}
    assert [read["in/a.jpg"][name] for name in ("jpg", "txt", "mask.png")] == [jpeg(1), b"=1+1", png(3)]


@given(st.text(st.sampled_from("./\\a:% \0é_"), max_size=12) | st.text(max_size=400), st.text(max_size=5))
def test_no_key_leads_out_of_the_folder(key, other):
    path = "/out/" + ".".join(safe_path(key, "jpeg", dots=True))
    assert posixpath.normpath(path) == path and not set(path) & set("\\:\0")
    assert all(len(step.encode()) < 200 and not step.startswith(".") for step in path.split("/"))
    assert (safe_name(key) == safe_name(other)) == (key == other)


def test_nothing_is_overwritten_unasked(cli, tmp_path):
    lake_of(tmp_path, {"a.jpg": 1, "b.jpg": 2}, link=True)
    command = ("export", tmp_path / "lake", tmp_path / "out", "--to", "folder")
    assert "2 samples" in cli(*command).stdout
    assert "--overwrite" in cli(*command, code=1).stderr
    cli(*command, "--overwrite", "--where", "key = 'b.jpg'")
    assert sorted(path.name for path in (tmp_path / "out/in").iterdir()) == ["b.jpg", "metadata.jsonl"]
    write(tmp_path, {"mine/notes.txt": "keep"})
    before = sorted(tmp_path.rglob("*"))
    for where in ("mine", "mine/notes.txt", "lake", "lake/packs", "in", "."):
        cli("export", tmp_path / "lake", tmp_path / where, "--to", "lake", "--overwrite", code=1)
    assert "nothing to export" in cli(*command, "--overwrite", "--where", "width < 0", code=1).stderr
    assert sorted(tmp_path.rglob("*")) == before


def test_an_export_that_other_rows_link_to_is_not_replaced(tmp_path):
    lake, _ = lake_of(tmp_path, {"a.jpg": 1})
    packlake.export(lake, tmp_path / "out", to="webdataset")
    packlake.ingest(tmp_path / "lake", tmp_path / "out/in", source="linked", link=True)
    with pytest.raises(packlake.PacklakeError, match="which the lake needs"):
        packlake.export(lake.select("source = 'in'"), tmp_path / "out", to="parquet", overwrite=True)


@pytest.mark.parametrize("to", LAYOUTS)
def test_a_failed_export_leaves_nothing(tmp_path, to):
    lake, _ = lake_of(tmp_path, {"a.jpg": 1, "b.jpg": 2})
    damage(tmp_path / "lake", "in/b.jpg")
    with pytest.raises(packlake.PacklakeError, match=r"in/b\.jpg.*damaged"):
        packlake.export(lake, tmp_path / "out", to=to)
    assert not (tmp_path / "out").exists()


def test_to_a_url(photos, tmp_path):
    url = f"memory:///{tmp_path.name}"
    packlake.export(photos, url, to="webdataset")
    packlake.export(photos.select("n < 3"), url, to="parquet", overwrite=True)
    assert fsspec.filesystem("memory").glob(f"/{tmp_path.name}/*/*.*") == [f"/{tmp_path.name}/photos/00000.parquet"]
    assert contents(take(tmp_path, f"{url}/*")[0]) == contents(photos)[:3]


def test_export_and_ingesting_it_do_not_import_torch(varied, tmp_path):
    script = """
import sys, packlake
lake, out = sys.argv[1:]
for to in ("lake", "parquet", "webdataset"):
    packlake.export(packlake.open(lake), f"{out}/{to}", to=to)
packlake.ingest(f"{out}/back", [f"{out}/parquet", f"{out}/webdataset"])
print("torch" in sys.modules)
"""
    assert run_python(script, varied._storage.root, tmp_path) == "False\n"
