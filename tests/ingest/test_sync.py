import inspect
import json
import shutil
from pathlib import Path

import pytest
from fixtures import as_first_released, column, counts, write
from lake import servers
from layout_fixtures import archive, jpeg

import packlake
from packlake import PacklakeError
from packlake._ingest import ingest as ingest_module
from packlake._ingest import source_notes
from packlake._ingest.commit.writer import LakeWriter
from packlake._lake.store.storage import Storage, locate


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def values(name, lake="lake"):
    return column(packlake.open(lake), name, by="id")


def notes():
    return list(source_notes.read_notes(Storage.at("lake")).values())


def test_each_source_is_read_with_its_own_options_from_any_folder(tmp_path, monkeypatch, cli):
    write("photos", {"a.jpg": 1, "a.txt": "one\ntwo", "a.json": {"s": 1}})
    write(".", {"masks/a.png": 2, "data/x.jpg": 3, "lists/l.csv": "p,caption\nx.jpg,caf\xe9\n".encode("latin-1")})
    cli("ingest", "lake", "photos", "--attach", "mask=masks", "--caption-per-line", "--rename", "s=score")
    packlake.ingest("lake", Path("lists/l.csv"), source="web", root=Path("data"), media="p", encoding="latin-1")
    monkeypatch.chdir(write(tmp_path / "elsewhere", {"masks/a.png": 9, "data/x.jpg": 9}))
    lake = packlake.open(tmp_path / "lake")
    before, files = lake.version, sorted((tmp_path / "lake/sources").iterdir())
    assert [counts(one.report) for one in packlake.sync("../lake").synced] == [(0, 0, 1)] * 2
    assert lake.version == before and files == sorted((tmp_path / "lake/sources").iterdir())

    write(tmp_path, {"photos/b.jpg": 4, "photos/b.txt": "x\ny", "photos/b.json": {"s": 2}, "masks/b.png": 5})
    write(tmp_path, {"lists/l.csv": "p,caption\nx.jpg,th\xe9\n".encode("latin-1")})
    assert json.loads(cli("sync", "../lake", "--dry-run", "--json").stdout)["added"] == 1 and lake.version == before
    assert "1 added" in cli("sync", "../lake").stdout
    assert lake.sql("SELECT id, caption, captions, score, mask IS NOT NULL FROM samples ORDER BY id").rows() == [
        ("photos/a.jpg", None, ["one", "two"], 1, True),
        ("photos/b.jpg", None, ["x", "y"], 2, True),
        ("web/x.jpg", "th\xe9", None, None, False),
    ]


def test_an_option_that_ingest_gains_is_remembered_by_itself():
    given = {name: f"some {name}" for name in inspect.signature(packlake.ingest).parameters}
    of_one_run = {"lake", "sources", "prune", "undelete", "dry_run", "storage_options", "threads", "ray", "progress"}
    assert ingest_module._to_remember(given) == {name: given[name] for name in given.keys() - of_one_run}


@pytest.mark.parametrize("is_mount_point_left", [False, True])
def test_a_source_that_is_gone_loses_nothing_and_stops_no_other(cli, is_mount_point_left):
    write(".", {"disk/a.jpg": 1, "here/b.jpg": 2, "here/c.jpg": 3})
    packlake.ingest("lake", ["disk", "here"], prune=True)
    Path("disk/a.jpg").unlink() if is_mount_point_left else shutil.rmtree("disk")
    Path("here/c.jpg").unlink()
    with pytest.warns(UserWarning, match='1 source could not be synced, such as "disk"'):
        assert packlake.sync("lake").pruned == 0
    assert "Not synced: disk" in cli("sync", "lake", "--prune", code=1).stdout
    assert sorted(values("key")) == ["disk/a.jpg", "here/b.jpg"]
    cli("sync", "lake", "--source", "here")
    with pytest.raises(PacklakeError, match='Did you mean "here"'):
        packlake.sync("lake", source="hera")
    cli("sync", "lake", "--forget", "disk")
    assert "disk. It has been forgotten" in cli("sync", "lake").stdout and len(values("key")) == 2
    packlake.ingest("lake", write("disk", {"a.jpg": 1}))
    assert len(packlake.sync("lake").synced) == 2


def test_a_moved_source_is_read_from_its_new_place_and_lists_that_add_to_it_follow():
    write(".", {"old/a.jpg": 1, "old/a.txt": "old", "s.csv": "path,score\na.jpg,1\n", "t.csv": "path,tag\na.jpg,x\n"})
    packlake.ingest("lake", "old", source="p")
    shutil.copytree("old", "new")
    packlake.ingest("lake", "new", source="p")
    for manifest in ("s.csv", "t.csv"):
        packlake.ingest("lake", manifest, source="p", root="new")
    write(".", {"new/a.txt": "new", "s.csv": "path,score\na.jpg,2\n", "t.csv": "path,tag\na.jpg,y\n"})
    assert [Path(one.location).name for one in packlake.sync("lake").synced] == ["new", "s.csv", "t.csv"]
    assert packlake.open("lake").sql("SELECT caption, score, tag FROM samples").rows() == [("new", 2, "y")]


def test_the_last_options_count_but_an_attachment_lasts_until_its_column_is_dropped():
    write(".", {"in/a.jpg": 1, "m/a.png": 2, "d/a.png": 3})
    packlake.ingest("lake", "in", attach={"mask": "m"}, kohya=False)
    packlake.ingest("lake", "in", attach={"depth": "d/{stem}.png"})
    before = values("mask")
    write(".", {"m/a.png": 4})
    assert packlake.sync("lake").updated == 1 and values("mask") != before
    packlake.open("lake").annotate(drop="mask")
    packlake.ingest("lake", "in")
    assert [note.options for note in notes()] == [{"attach": {"depth": f"{Path.cwd()}/d/{{stem}}.png"}}]


def test_a_glob_finds_new_shards_and_files_given_by_name_do_not():
    def shard(name, seed):
        write(".", {name: archive({f"{seed}.jpg": jpeg(seed)})})

    shard("globbed/0.tar", 0), shard("named/0.tar", 1), shard("named/1.tar", 2)
    packlake.ingest("lake", ["globbed/*.tar", "named/0.tar"])
    packlake.ingest("lake", "named/1.tar")
    shard("globbed/1.tar", 3), shard("named/2.tar", 4), shard("named/1.tar", 5), Path("named/0.tar").unlink()
    report = packlake.sync("lake", prune=True)
    assert sorted(values("key")) == ["globbed/0", "globbed/3", "named/1", "named/2", "named/5"]
    assert "No longer there" in report.synced[1].report.notes[-2] and len(notes()) == 2
    packlake.ingest("lake", "named")
    packlake.ingest("lake", "named/2.tar")
    assert [note.files for note in notes() if note.source == "named"] == [[]]


def test_sources_without_a_note_are_named_and_left_alone(cli):
    write(".", {"in/a.jpg": 1, "in/a_mask.png": 2})
    packlake.ingest("lake", "in", attach={"mask": "{stem}_mask.png"})
    packlake.ingest("lake", [{"image": jpeg(1)}], source="rows")
    shutil.rmtree("lake/sources"), as_first_released("lake")
    said = cli("sync", "lake", code=1).stdout
    assert f"packlake ingest {Path.cwd()}/lake {Path.cwd()}/in --source in" in said and "from Python" in said
    assert len(values("key")) == 2
    packlake.ingest("lake", "in", source="in", attach={"mask": "{stem}_mask.png"})
    report = packlake.sync("lake")
    assert [one.source for one in (*report.synced, *report.without_files)] == ["in", "rows"] and not report.failed


def test_a_killed_ingest_is_finished_and_a_run_that_took_nothing_is_forgotten(monkeypatch):
    write("in", {f"{n}.jpg": n for n in range(3)} | {"l.csv": "path,other\n0.jpg,none.jpg\n"})
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(LakeWriter, "is_full", True)
        add = LakeWriter.add
        patch.setattr(LakeWriter, "add", lambda *given: add(*given) if given[1].key == "0.jpg" else _interrupt())
        packlake.ingest("lake", "in")
    write("lake/sources", {"cut-off.json": "{"})
    assert packlake.sync("lake").added == 2
    packlake.ingest("lake", "in/l.csv", source="list")
    assert packlake.ingest("lake", "in/l.csv", source="list", media="other").rejected
    assert notes()[1].options == {"source": "list"}


def _interrupt():
    raise KeyboardInterrupt


def test_a_lake_and_a_source_in_a_bucket_are_synced_and_no_secret_is_stored(s3_url, s3_options):
    store, source = locate(s3_url, s3_options)[0], f"{s3_url}-photos"
    store.pipe_file(f"{source}/a.jpg", jpeg(1))
    packlake.ingest(s3_url, source, storage_options=s3_options)
    store.pipe_file(f"{source}/b.jpg", jpeg(2))
    assert packlake.sync(s3_url, storage_options=s3_options).added == 1
    (note,) = source_notes.read_notes(Storage.at(s3_url, s3_options)).values()
    assert (note.location, note.options) == (source, {})


def test_an_address_with_a_token_is_stored_without_it_and_not_asked_for():
    write("site", {"a.jpg": 1, "l.csv": "path\na.jpg\n"})
    with servers.web_folder(Path("site").absolute()) as port:
        packlake.ingest("lake", f"http://me:hunter2@127.0.0.1:{port}/l.csv?token=hunter3")
    assert not [file for file in Path("lake").rglob("*") if file.is_file() and b"hunter" in file.read_bytes()]
    with pytest.warns(UserWarning, match="had a password or a token"):
        assert not packlake.sync("lake").synced
