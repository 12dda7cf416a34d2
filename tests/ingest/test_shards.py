import io
import os
import pickle
import tarfile
from contextlib import closing

import fsspec
import numpy as np
import pytest
import safetensors.numpy
import torch
from deltalake import DeltaTable
from fixtures import column, counts, lake_of, write
from hypothesis import given
from hypothesis import strategies as st
from layout_fixtures import archive, blob, jpeg, npy, png, reasons, rows, take

import packlake
from packlake._errors import BadSample
from packlake._ingest.find.archives import Archive
from packlake._ingest.find.files import File
from packlake._ingest.find.folders import list_folder
from packlake._lake.index.commits import IndexWriter
from packlake._lake.store.storage import locate
from packlake._media.tensors import decode_tensors, to_safetensors

PAIRS = {f"{n:03}.{ending}": jpeg(n) if ending == "jpg" else f"cat {n}" for n in range(3) for ending in ("jpg", "txt")}


def saved(value, save=torch.save):
    file = io.BytesIO()
    save(value, file)
    return file.getvalue()


@pytest.mark.parametrize("kind", ["tar", "tar.gz", "tgz", "tar.xz", "zip"])
def test_members_become_columns_wherever_they_lie(tmp_path, kind):
    members = {"./007.txt": "one", "d/b.output_image": png(2), "007.jpg": jpeg(1), "007.cls": "3", "._007.jpg": "junk"}
    members |= {"d/b.input_prompt": "two", "007.json": {"key": "007", "score": 5.5}, "007.long.txt": "long"}
    members |= {"007.mask.png": png(3), "lost.txt": "no picture", "007.m4a": "sound"}
    lake, report = lake_of(tmp_path, {f"s.{kind}": archive(members, kind)})
    assert rows(lake, "id, caption, caption_long, cls, score, shard") == [
        ("in/007", "one", "long", 3, 5.5, f"s.{kind}"),
        ("in/d/b", "two", None, None, None, f"s.{kind}"),
    ]
    assert lake.read("in/007") == jpeg(1) and blob(lake, column(lake, "mask")["007"]) == png(3)
    assert report.layouts == {"in": ["WebDataset"]} and report.ignored == {"m4a": 1} and not report.notes
    assert report.captions_without_media[0].endswith("lost.txt")
    assert counts(packlake.ingest(tmp_path / "lake", tmp_path / f"in/s.{kind}")) == (0, 0, 2)


def test_tensor_members_and_samples_without_a_picture(tmp_path):
    latent, array = torch.randn(2, 3).bfloat16().T, np.arange(6, dtype=">i4").reshape(2, 3)
    members = {
        "a.latent.pth": saved(latent),
        "a.txt_emb.pth": saved({"embeds": latent, "mask": torch.ones(2)}),
        "a.x.npy": npy(array),
        "a.y.npz": saved(array, lambda value, file: np.savez_compressed(file, p=value, q=value + 1)),
        "a.z.safetensors": safetensors.numpy.save({"t": np.ones(2)}),
    }
    lake, _ = lake_of(tmp_path, {"s.tar": archive(members)})
    (row,) = lake.select().to_polars().to_dicts()
    read = {name: decode_tensors(blob(lake, row[name])) for name in ("media", "latent", "txt_emb", "x", "y", "z")}
    assert (row["kind"], row["width"]) == ("tensor", None)
    assert all(torch.equal(one, latent) for one in (read["media"], read["latent"], read["txt_emb"]["embeds"]))
    assert (read["x"].tolist(), read["y"]["q"].tolist()) == (array.tolist(), (array + 1).tolist())
    assert read["z"].tolist() == [1, 1]


def test_nothing_is_unpickled_or_extracted(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    members = {"a.pth": saved(Trap()), "b.pth": pickle.dumps(Trap()), "c.npy": npy(np.array([Trap()]))}
    members |= {f"{stem}.jpg": jpeg(2) for stem in "abc"}
    members |= {"../d.jpg": jpeg(1), "../d.pyd": pickle.dumps(Trap())}
    _, report = lake_of(tmp_path, {"s.tar": archive(members)})
    assert (report.added, len(report.rejected), report.ignored) == (1, 3, {"pyd": 1})
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "lake"]


def test_a_small_file_cannot_ask_for_a_huge_tensor():
    with pytest.raises(BadSample, match="limit"):
        to_safetensors(saved(torch.zeros(1).expand(1 << 20, 1 << 20)))


def test_a_sample_without_its_picture_does_not_get_another_member(tmp_path):
    members = {"a.left.jpg": jpeg(1), "a.right.jpg": jpeg(2), "b.right.jpg": jpeg(3), "c.left.jpg": jpeg(4)}
    lake, report = lake_of(tmp_path, {"s.tar": archive(members)})
    assert list(column(lake, "id")) == ["a", "c"] and "lacks its media" in reasons(report)
    lake, report = lake_of(tmp_path, {}, media="right")
    assert lake.read("in/a") == jpeg(2) and lake.read("in/b") == jpeg(3)


def test_dots_in_plain_file_names_do_not_merge_samples(tmp_path):
    members = {"shot.v1.jpg": jpeg(1), "shot.v1.txt": "1", "shot.v2.jpg": jpeg(2), "shot.v2.txt": "2", "a.jpg": jpeg(3)}
    lake, _ = lake_of(tmp_path, {"s.zip": archive(members, "zip")})
    assert column(lake, "caption") == {"shot.v1": "1", "shot.v2": "2", "a": None}


def test_keys_that_repeat_are_rejected_until_key_tells_them_apart(tmp_path):
    twice = archive([("x.jpg", jpeg(1)), ("x.jpg", jpeg(2))])
    _, report = lake_of(tmp_path, {"0.tar": archive(PAIRS), "1.tar": archive(PAIRS), "2.tar": twice})
    assert report.added == 3 and reasons(report).count("--key") == 3 and "2 members named x.jpg" in reasons(report)
    lake, _ = take(tmp_path / "other", tmp_path / "in/{0..1}.tar", key="{shard}/{key}")
    assert list(column(lake, "id"))[2:4] == ["0.tar/002", "1.tar/000"]


@pytest.mark.parametrize("damage", ["cut in a member", "cut between members", "bad header", "unfinished download"])
def test_a_damaged_shard_is_named_and_nothing_is_pruned(tmp_path, damage):
    data = archive(PAIRS)
    lake, _ = lake_of(tmp_path, {"s.tar": data})
    at = data.index(b"002.txt")
    broken = {"cut in a member": data[: at - 700], "cut between members": data[:at]}
    broken["unfinished download"] = data[:at] + bytes(3_000_000)
    _, report = lake_of(tmp_path, {"s.tar": broken.get(damage, data.replace(b"002.txt", b"002.tXt"))}, prune=True)
    assert counts(report) == (0, 0, 2) and "cut off or damaged" in reasons(report) and not report.pruned
    assert column(lake, "caption")["002"] == "cat 2"


def test_padding_to_a_large_record_is_no_damage(tmp_path):
    _, report = lake_of(tmp_path, {"s.tar": archive(PAIRS).ljust(2 << 20, b"\0")})
    assert counts(report) == (3, 0, 0) and not report.rejected


def test_joined_archives_and_hard_links(tmp_path):
    write(tmp_path, {"a.jpg": jpeg(7)})
    os.link(tmp_path / "a.jpg", tmp_path / "b.jpg")
    with tarfile.open(tmp_path / "linked.tar", "w") as tar:
        tar.add(tmp_path / "a.jpg", "a.jpg")
        tar.add(tmp_path / "b.jpg", "b.jpg")
    lake, report = lake_of(tmp_path, {"s.tar": archive(PAIRS) + (tmp_path / "linked.tar").read_bytes()})
    assert report.added == 5 and lake.read("in/b") == jpeg(7)


def test_an_archive_beside_its_unpacked_files_is_not_taken_twice(tmp_path):
    _, report = lake_of(tmp_path, {"cats.zip": archive(PAIRS, "zip")} | {f"cats/{k}": v for k, v in PAIRS.items()})
    assert report.added == 3 and report.skipped[0].name.endswith("cats.zip")


def test_link_copies_nothing_and_a_changed_file_is_detected(tmp_path):
    files = {"shards/s.tar": archive(PAIRS), "loose/a.jpg": 9, "shards/z.tgz": archive({"z.jpg": jpeg(5)}, "tgz")}
    lake, report = lake_of(tmp_path, files, link=True)
    assert report.added == 4 and "without --link" in reasons(report) and not (tmp_path / "lake/packs").exists()
    assert lake.read("in/shards/001") == jpeg(1) and lake.read("in/loose/a.jpg") == jpeg(9)
    write(tmp_path / "in", {"shards/s.tar": archive(dict(reversed(PAIRS.items())))})
    with pytest.raises(packlake.PacklakeError, match=r"s\.tar"):
        lake.read("in/shards/000")
    assert counts(lake_of(tmp_path, {}, link=True)[1]) == (0, 3, 1) and lake.read("in/shards/000") == jpeg(0)


def test_urls_and_globs(tmp_path):
    memory, root = fsspec.filesystem("memory"), f"/{tmp_path.name}"
    memory.pipe({f"{root}/web/0.tar": archive(PAIRS), f"{root}/own/a.jpg": jpeg(4), f"{root}/own/a.txt": b"far"})
    lake, report = take(tmp_path, [f"memory://{root}/web/*.tar", f"memory://{root}/own"], link=True)
    assert report.added == 4 and column(lake, "caption")["a.jpg"] == "far" and lake.read("web/002") == jpeg(2)
    with pytest.raises(packlake.PacklakeError, match="matches nothing"):
        take(tmp_path, f"memory://{root}/*.zip")


def test_streamed_samples_are_read_again_after_a_vacuum(tmp_path, monkeypatch):
    lake, _ = lake_of(tmp_path, {"first/a.jpg": 9})
    real, kept = IndexWriter._try_commit, set((tmp_path / "lake/packs").rglob("*.parquet"))

    def commit(*arguments):
        monkeypatch.setattr(IndexWriter, "_try_commit", real)
        (pack,) = set((tmp_path / "lake/packs").rglob("*.parquet")) - kept
        cutoff = {"packlake.vacuumCutoff": str(int(pack.stat().st_mtime * 1000) + 10)}
        DeltaTable(tmp_path / "lake/index").alter.set_table_properties(cutoff, raise_if_not_exists=False)
        pack.unlink()
        return real(*arguments)

    monkeypatch.setattr(IndexWriter, "_try_commit", commit)
    assert counts(lake_of(tmp_path, {"s.tgz": archive(PAIRS, "tgz")})[1]) == (3, 0, 1)
    assert lake.read("in/001") == jpeg(1)


ARCHIVES = {kind: archive({"a.txt": "one", "é" * 80 + ".txt": "two"}, kind) for kind in ("tar", "tgz", "zip")}


@given(st.sampled_from(sorted(ARCHIVES)), st.integers(0, 2600), st.binary(max_size=3), st.booleans())
def test_a_mangled_archive_is_read_or_refused(kind, at, noise, cut):
    data, memory = ARCHIVES[kind], locate("memory://")[0]
    at %= len(data)
    memory.pipe_file("/mangled", data[:at] + noise + (b"" if cut else data[at + len(noise) :]))
    try:
        with closing(Archive(File.at(memory, "/mangled"))) as opened:
            contents = list_folder(opened, "/mangled")
            found = [contents.file(name).read(100) for name in contents.files]
    except BadSample:
        return
    assert opened.unread or kind == "zip" or [len(one) for one in found] == [3, 3]


def test_real_layouts(data_dir, tmp_path):
    lake, report = take(tmp_path, data_dir / "layouts")
    found = lake.sql("SELECT split_part(key, '/', 1), count(*), count(caption) FROM samples GROUP BY 1 ORDER BY 1")
    assert found.rows() == [("hf_parquet", 6, 6), ("imagefolder", 4, 4), ("img2dataset", 16, 16), ("webdataset", 94, 0)]
    assert len(report.rejected) == reasons(report).count("HTTP Error 404") == 3
