"""What an export may delete, whatever interrupts it or runs beside it."""

import itertools
import json
import os
import shutil
import time
import uuid
from functools import partial

import pytest
from fixtures import write

from packlake import PacklakeError
from packlake._export.destination import draft_folder
from packlake._export.files import ExportFolder
from packlake._lake.store.storage import locate

OLD = {"a/0": b"old", "a/gone/1": b"old too"}
NEW = {"a/0": b"new", "b/[1]": b"new too"}
THIRD = {"a/0": b"3rd", "c": b"third"}


class Place:
    def __init__(self, url, options=None):
        self.url, self.options = f"{url}/{uuid.uuid4().hex}", options
        self.filesystem, self.root = locate(self.url, options)

    def export(self, files, overwrite=False, then=lambda: None):
        with draft_folder(self.url, self.options, overwrite=overwrite, keep=[]) as folder:
            for name, data in files.items():
                folder.write(name, data)
            then()

    def files(self):
        paths = [path for path in self.filesystem.find(self.root) if path != f"{self.root}/.packlake-export"]
        return {path[len(self.root) + 1 :]: self.filesystem.cat_file(path) for path in paths}


@pytest.fixture(params=["disk", "object storage"])
def new_place(request, tmp_path):
    return partial(Place, tmp_path if request.param == "disk" else f"memory:///{tmp_path.name}")


class Killed(BaseException):
    pass


def kill():
    raise Killed


def export_killed(place, step, files, overwrite):
    """From its write, move or deletion of this number on, the export can do nothing. False if it has fewer steps."""
    steps = itertools.count()

    def mortal(original):
        return lambda *arguments: kill() if next(steps) >= step else original(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        for name in ("create", "delete", "delete_all", "delete_if_empty", "move"):
            patch.setattr(ExportFolder, name, mortal(getattr(ExportFolder, name)))
        patch.setattr(place.filesystem, "rm_file", mortal(place.filesystem.rm_file))  # half of a remote move
        try:
            place.export(files, overwrite)
        except Killed:
            return True
    return False


def check_kills(new_place, earlier, steps):
    for step in steps:
        place = new_place()
        if earlier:
            place.export(earlier)
        if not export_killed(place, step, NEW, bool(earlier)):
            return step
        with pytest.raises(Killed):  # a rerun that fails in turn leaves a whole export, and nothing else
            place.export(THIRD, overwrite=True, then=kill)
        assert place.files() in (earlier, NEW), step
        place.export(THIRD, overwrite=True)
        assert place.files() == THIRD
    return None


@pytest.mark.parametrize("earlier", [{}, OLD])
def test_a_kill_at_any_step_loses_no_whole_export(new_place, earlier):
    assert check_kills(new_place, earlier, itertools.count()) > 10


def test_the_same_command_completes_a_killed_export(new_place):
    for step in itertools.count():
        place = new_place()
        if not export_killed(place, step, NEW, False):
            break
        if not place.filesystem.exists(f"{place.root}/.packlake-export"):
            place.export(NEW)
            assert place.files() == NEW


def test_a_rerun_may_be_killed_too(tmp_path):
    for first, second in itertools.product(range(8, 20, 2), range(2, 16)):
        place = Place(tmp_path)
        place.export(OLD)
        export_killed(place, first, NEW, True)
        export_killed(place, second, THIRD, True)
        with pytest.raises(Killed):
            place.export({}, overwrite=True, then=kill)
        assert place.files() in (OLD, NEW, THIRD), (first, second)


def test_kills_and_strangers_on_s3(s3_options):
    new_place = partial(Place, "s3://bucket", s3_options)
    assert check_kills(new_place, OLD, [10, 16]) is None
    place = new_place()
    place.export(OLD)
    place.filesystem.pipe_file(f"{place.root}/a/notes", b"mine")
    with pytest.raises(PacklakeError, match="a/notes"):
        place.export(NEW, overwrite=True)
    assert place.files() == OLD | {"a/notes": b"mine"}


def test_a_second_export_on_this_machine_is_refused(new_place):
    place = new_place()

    def second():
        with pytest.raises(PacklakeError, match="Another export is writing"):
            place.export(THIRD, overwrite=True)

    place.export(NEW, then=second)
    assert place.files() == NEW


@pytest.mark.parametrize(
    ("method", "name"), [("create", "a/0"), ("create", ".packlake-export"), ("move", "b/[1]"), ("move", "a/0")]
)
def test_an_export_from_another_machine_takes_over(new_place, tmp_path, monkeypatch, method, name):
    place = new_place()
    place.export(OLD)

    original = getattr(ExportFolder, method)

    def overtaken(folder, file, *arguments):
        if file == name:
            monkeypatch.setattr(ExportFolder, method, original)
            monkeypatch.setenv("PACKLAKE_CACHE", str(tmp_path / "other machine"))
            place.export(THIRD, overwrite=True)
        return original(folder, file, *arguments)

    monkeypatch.setattr(ExportFolder, method, overtaken)
    with pytest.raises(PacklakeError, match="taken over"):
        place.export(NEW, overwrite=True)
    assert {name: data for name, data in place.files().items() if not name.startswith(".")} == THIRD
    place.export(OLD, overwrite=True)
    assert place.files() == OLD


@pytest.mark.parametrize("meanwhile", [False, True])
@pytest.mark.parametrize("name", ["notes", "a/gone/notes", "a/0", "b/[1]", ".unfinished/notes"])
def test_a_file_that_no_export_wrote_stops_an_overwrite(tmp_path, name, meanwhile):
    place = Place(tmp_path)
    place.export(OLD)
    add = partial(write, place.root, {name: b"my own"})
    if not meanwhile:
        add()
    with pytest.raises(PacklakeError, match="left alone") as refusal:
        place.export(NEW, overwrite=True, then=add)
    assert name in str(refusal.value) and place.files() == OLD | {name: b"my own"}


def test_an_edit_that_keeps_the_size_stops_an_overwrite(tmp_path):
    place = Place(tmp_path)
    place.export(OLD)
    write(place.root, {"a/0": b"odd"})
    os.utime(f"{place.root}/a/0", (time.time() + 1,) * 2)  # the disk's clock may not have moved yet
    with pytest.raises(PacklakeError, match=r"changed since \(a/0\)"):
        place.export(NEW, overwrite=True)
    assert place.files() == OLD | {"a/0": b"odd"}


def test_links_and_listings_do_not_lead_out_of_the_folder(tmp_path):
    place, outside = Place(tmp_path), write(tmp_path / "outside", {"0": b"old"})
    place.export(OLD)
    listing = {"files": {name: len(data) for name, data in OLD.items()} | {"../outside/0": 3}}
    write(place.root, {".packlake-export": json.dumps(listing), "a/.DS_Store": "view"})
    place.export(NEW, overwrite=True)
    assert place.files() == NEW | {"a/.DS_Store": b"view"}
    shutil.rmtree(f"{place.root}/a")
    place.filesystem.symlink(str(outside), f"{place.root}/a")
    with pytest.raises(PacklakeError, match="left alone"):
        place.export(THIRD, overwrite=True)
    assert (outside / "0").read_bytes() == b"old"


def test_an_export_without_a_listing_is_left_alone(tmp_path):
    place = Place(tmp_path)
    write(place.root, OLD | {".packlake-export": b""})
    with pytest.raises(PacklakeError, match="no list of its files"):
        place.export(NEW, overwrite=True)
    assert place.files() == OLD
