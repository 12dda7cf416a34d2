"""Edits that can be undone: retag, single values and rejections, their clashes, and what upkeep does to them."""

import datetime
import json

import pyarrow as pa
import pytest
from fixtures import as_first_released, column, counts, lake_of, write
from hypothesis import given, settings
from hypothesis import strategies as st

import packlake
from packlake import PacklakeError
from packlake._lake.edit.undoable import saving
from packlake._lake.edit.undoable.actions import BringBack, Reject, Retag, SetValue, Undo, UserEdit
from packlake._lake.edit.undoable.cells import as_cells, editable_columns, from_cells
from packlake._lake.edit.undoable.saving import Editor
from packlake._lake.edit.undoable.tags import checked_change, undone_in_caption
from packlake._lake.index.commits import IndexWriter

CAPTIONS = {"a": "cat, blurry, indoors", "b": "dog, black cat", "c": "cat"}
FILES = {f"{key}.jpg": seed for seed, key in enumerate("abcd")} | {f"{k}.txt": text for k, text in CAPTIONS.items()}


@pytest.fixture
def lake(tmp_path):
    return lake_of(tmp_path, FILES | {"a.json": {"score": 1.5, "tags": ["cat", "old"]}})[0]


def captions(lake):
    return {key[0]: text for key, text in column(lake, "caption").items()}


def change(add=None, remove=None, replace=None, first=False, text=False, separator=","):
    return checked_change(add, remove, replace, first, text, separator)


class Person:
    """Makes edits from what one version shows, as a page does."""

    def __init__(self, lake):
        self.lake, self.version, self.hashes = lake, lake.version, column(lake, "hash", by="id")

    def edit(self, *actions):
        return UserEdit("title", actions, self.version)

    def set(self, key, seen, value, name="caption"):
        sample = f"in/{key}.jpg"
        return self.edit(SetValue(sample, self.hashes[sample], name, seen and [seen], value and [value]))

    def reject(self, keys):
        ids = [f"in/{key}.jpg" for key in keys]
        return self.edit(Reject(pa.table({"id": ids, "hash": [self.hashes[one] for one in ids]})))

    def save(self, *edits):
        return list(Editor(self.lake._snapshot).save(edits)[1].values())


@pytest.mark.parametrize(
    ("options", "before", "after"),
    [
        ({"remove": "cat"}, "cat, black cat,Cat , cat", "black cat,Cat"),
        ({"remove": "a, c"}, "a,b,c,d", "b,d"),
        ({"remove": "b"}, "a, b ||| c, b\nb, d", "a ||| c\nd"),
        ({"replace": {"a": "b", "b": "a"}}, "a,  b", "b,  a"),
        ({"replace": {"a": "b"}}, "a, c, b", "c, b"),
        ({"replace": {"a": "x, c"}}, "a, c", "x, c"),
        ({"add": "x"}, "a,b", "a,b,x"),
        ({"add": ["x", "a"]}, "a, ", "a, x"),
        ({"add": "cat"}, "black cat", "black cat, cat"),
        ({"add": "x", "first": True}, "a, x ||| b", "x, a ||| b"),
        ({"add": "x", "separator": ";"}, "a, b; c", "a, b; c; x"),
        ({"remove": "very", "text": True}, "very big, very very old and very", "big, old and"),
        ({"replace": {"a.*": r"\1", "(": "["}, "text": True}, "a.* ab (", r"\1 ab ["),
        ({"add": "A photo of ", "text": True, "first": True}, "a cat", "A photo of a cat"),
    ],
)
def test_a_caption_changes_only_where_it_is_told_to(options, before, after):
    assert change(**options).of_caption(before) == after
    if "add" in options:
        assert change(**options).of_caption(after) == after


TAGS = st.lists(st.sampled_from(["a", "b", "a b", "é", "c.", "(d)"]), unique=True)


@given(TAGS, TAGS, TAGS, st.booleans(), st.sampled_from([",", ", ", " , "]))
def test_tags_agree_with_a_list(tags, add, remove, first, joint):
    add, remove = [*add, "new"], [tag for tag in remove if tag not in add]
    kept = [tag for tag in tags if tag not in remove]
    expected = add + [tag for tag in kept if tag not in add] if first else kept + [t for t in add if t not in kept]
    ours = change(add, remove, first=first)
    assert [tag.strip() for tag in ours.of_caption(joint.join(tags)).split(",")] == expected
    assert ours.of_list(tags, holds_captions=False, may_add=True) == expected


@pytest.mark.parametrize(
    ("before", "after", "now", "undone"),
    [
        ("a", "a, x", "b, a, x, y", "b, a, y"),
        ("a, b, c", "a, c", "a, c, d", "a, b, c, d"),
        ("a, b, c", "a, c", "b, a, c", "b, a, c"),
        ("a, b", "a, x", "c, x", "c, b"),
        ("a, b", "a, x", "a, y", None),
        ("a, b", "a", "all new", None),
    ],
)
def test_an_undo_takes_only_its_own_tags_out_of_a_later_caption(before, after, now, undone):
    assert undone_in_caption(before, after, now) == undone


def test_values_come_back_from_their_text():
    table = pa.table(
        {
            "big": [2**63 - 1, None],
            "narrow": pa.array([0.1, float("inf")], pa.float32()),
            "wide": [5.49999999, 1e-300],
            "flag": [True, None],
            "day": [datetime.date(2020, 2, 29), None],
            "moment": pa.array([1, None], pa.timestamp("us", tz="UTC")),
            "words": [["", None, " a\n"], []],
            "box": [[0.5, 2.0], None],
            "pairs": [[[1, 2]], None],
            "parts": [{"a": 1, "b": ["é"]}, None],
            "text": ["", None],
        }
    )
    assert len(editable_columns(table.schema)) == table.num_columns
    for field in table.schema:
        assert from_cells(as_cells(table[field.name]).to_pylist(), field).equals(table[field.name].chunk(0))
    for name, text in (("big", "1.5"), ("flag", "maybe"), ("parts", '{"c": 1}'), ("box", "x")):
        with pytest.raises(PacklakeError, match=f'does not fit the column "{name}"'):
            from_cells([[text]], table.schema.field(name))


def test_retag_shows_first_and_then_changes(lake, cli, tmp_path):
    version = lake.version
    report = lake.retag(remove="cat", dry_run=True)
    assert (report.matched, report.changed, lake.version) == (4, 2, version)
    assert report.examples[0] == ("in/a.jpg", "caption", CAPTIONS["a"], "blurry, indoors")
    command = ("retag", tmp_path / "lake", "--replace", "cat", "kitten", "--where", "key != 'c.jpg'")
    asked = cli(*command, input="n\n", code=1).stderr
    assert "Change 1 of 3 samples?" in asked and "kitten, blurry" in asked and lake.version == version
    assert json.loads(cli(*command, "--dry-run", "--json").stdout)["examples"][0]["id"] == "in/a.jpg"
    name = cli(*command, input="y\n").stdout.split()[-1]
    assert captions(lake) == CAPTIONS | {"a": "kitten, blurry, indoors", "d": None}
    assert "0 of 3 samples would change" in cli(*command).stdout and lake.version == version + 1
    assert 'Replace "cat" with "kitten"' in cli("undo", tmp_path / "lake", "--list").stdout
    assert "kitten" not in (tmp_path / f"lake/index/_delta_log/{lake.version:020}.json").read_text()
    assert "1 sample changed" in cli("undo", tmp_path / "lake", name, input="y\n").stdout
    assert not len(lake.diff(version))
    assert "undone already" in cli("undo", tmp_path / "lake", name, "--yes", code=1).stderr
    for options, message in (
        ({}, "nothing to do"),
        ({"add": 3}, "takes text"),
        ({"add": "a", "remove": "a"}, "both added and removed"),
        ({"replace": {"a, b": "c"}}, "--text"),
        ({"add": "a", "column": "tag"}, 'Did you mean "tags"'),
        ({"add": "a", "column": "key"}, "no column of text"),
    ):
        with pytest.raises(PacklakeError, match=message):
            lake.retag(**options)


def test_tags_go_where_a_sample_has_its_captions(lake):
    lake.annotate(set={"caption": "NULL", "captions": "['one', 'two, cat']"}, where="key = 'b.jpg'")
    assert lake.retag(add="ohwx", remove="cat", first=True).changed == 4
    assert captions(lake) == {"a": "ohwx, blurry, indoors", "b": None, "c": "ohwx", "d": "ohwx"}
    assert column(lake, "captions")["b.jpg"] == ["ohwx, one", "ohwx, two"]
    lake.retag(add="new", replace={"old": "cat"}, column="Tags", where="key < 'c'")
    assert column(lake, "tags") == {"a.jpg": ["cat", "new"], "b.jpg": ["new"], "c.jpg": None, "d.jpg": None}


def test_undo_keeps_what_others_did_since(lake):
    edit = lake.retag(add="x").edit
    lake.annotate(set={"caption": "'first, ' || caption", "score": "9"}, where="key = 'a.jpg'")
    lake.annotate(set={"caption": "'all new'"}, where="key = 'b.jpg'")
    lake.retag(add="y", where="key = 'c.jpg'")
    report = lake.undo(edit)
    assert (report.changed, [(clash.id, clash.theirs) for clash in report.clashes]) == (3, [("in/b.jpg", ["all new"])])
    assert captions(lake) == {"a": "first, " + CAPTIONS["a"], "b": "all new", "c": "cat, y", "d": None}
    assert column(lake, "score")["a.jpg"] == 9 and lake.edits()["undone"].to_list() == [False, True]
    assert lake.undo().title == 'Add "y"' and lake.undo(redo=True).title == 'Add "y"'
    assert lake.undo(redo=True).edit == edit and captions(lake)["c"] == "cat, x, y"


def test_changes_made_meanwhile_are_kept_and_explained(lake, tmp_path):
    person = Person(lake)
    write(tmp_path / "in", {"a.txt": "from the sidecar", "b.jpg": 77, "e.jpg": 5})
    (tmp_path / "in/d.jpg").unlink()
    packlake.ingest(tmp_path / "lake", tmp_path / "in", prune=True)
    edits = [person.set("a", CAPTIONS["a"], "mine"), person.set("a", "1.5", "2", "score"), person.reject("bcd")]
    first, second, third, fourth = person.save(*edits, person.set("c", "cat", "late"))
    assert (first.changed, first.clashes[0].theirs, first.clashes[0].yours) == (0, ["from the sidecar"], ["mine"])
    assert (second.changed, second.clashed, third.changed) == (1, 0, 1)
    assert "other media" in third.clashes[0].reason and "pruned" in third.clashes[1].reason
    assert "rejected" in fourth.clashes[0].reason
    assert captions(lake) == {"a": "from the sidecar", "b": CAPTIONS["b"], "e": None}
    version = lake.version
    assert [one.changed for one in person.save(*edits[1:])] == [1, 1] and lake.version == version  # sent twice


def test_an_edit_that_loses_the_race_is_made_on_the_newer_version(lake, tmp_path, monkeypatch):
    commit = IndexWriter._try_commit

    def after_another(*arguments):
        monkeypatch.undo()
        lake.annotate(set={"caption": "'theirs'"}, where="key = 'a.jpg'")
        return commit(*arguments)

    monkeypatch.setattr(IndexWriter, "_try_commit", after_another)
    lake.retag(add="x", where="key = 'a.jpg'")
    assert captions(lake)["a"] == "theirs, x" and len(list((tmp_path / "lake/edits").iterdir())) == 1


def test_a_rejected_sample_comes_back_whole_until_a_vacuum(lake, tmp_path):
    person = Person(lake)
    lake.annotate(set={"embedding": "[n::FLOAT FOR n IN range(64)]", "count": "3"})
    before, picture = lake.sql("SELECT * EXCLUDE (media) FROM samples WHERE key = 'a.jpg'"), lake.read("in/a.jpg")
    person.save(first := person.reject("a"), second := person.reject("b"))
    lake.annotate(set={"count": "0.5"})
    lake.compact()
    lake.vacuum(keep_days=1)
    assert lake.undo(first.name).changed == 1 and lake.read("in/a.jpg") == picture
    assert lake.sql("SELECT * EXCLUDE (media) FROM samples WHERE key = 'a.jpg'").rows() == before.rows()
    lake.compact()
    lake.vacuum(keep_days=0)
    assert not list((tmp_path / "lake/edits").iterdir()) and not len(lake.edits()) and not lake.verify().damaged
    with pytest.raises(PacklakeError, match="no edit"):
        lake.undo(second.name)


def test_one_of_many_rejected_samples_comes_back_alone(lake):
    person = Person(lake)
    person.save(rejection := person.reject("abc"))
    person.save(back := person.edit(BringBack("in/b.jpg")), person.set("b", CAPTIONS["b"], "since"))
    assert captions(lake) == {"b": "since", "d": None}
    assert lake.undo(back.name).changed == 1 and lake.undo(rejection.name).changed == 3
    assert captions(lake) == CAPTIONS | {"b": "since", "d": None}


def test_undo_does_not_take_back_a_later_deletion(lake):
    person = Person(lake)
    person.save(person.reject("ab"))
    lake.restore(person.version)
    lake.delete("key = 'a.jpg'")
    report = lake.undo()
    assert (report.changed, report.clashes[0].id, sorted(captions(lake))) == (0, "in/a.jpg", ["b", "c", "d"])


@pytest.mark.parametrize("layout", ["sidecars", "manifest", "first release"])
def test_ingesting_again_keeps_edits(tmp_path, layout):
    def ingest(score):
        rows = "".join(f"{key}.jpg,{key} says,{score}\n" for key in "abcd")
        texts = {f"{key}.txt": f"{key} says" for key in "abcd"} | {f"{key}.json": {"score": score} for key in "abcd"}
        files = {"list.csv": "path,caption,score\n" + rows} if layout == "manifest" else texts
        folder = write(tmp_path / "in", {f"{key}.jpg": seed for seed, key in enumerate("abcd")} | files)
        source = folder / "list.csv" if layout == "manifest" else folder
        return packlake.ingest(tmp_path / "lake", source, source="in")

    ingest(1)
    if layout == "first release":
        as_first_released(tmp_path / "lake")
    person = Person(lake := packlake.open(tmp_path / "lake"))
    person.save(rejection := person.reject("c"))
    person.save(person.set("a", "a says", "mine"), person.set("b", "b says", None))
    lake.retag(add="x", where="key = 'd.jpg'")
    assert counts(ingest(2)) == (0, 3, 0)
    assert captions(lake) == {"a": "mine", "b": None, "d": "d says, x"} and set(column(lake, "score").values()) == {2}
    lake.undo(rejection.name)
    assert counts(ingest(2)) == (0, 1, 3) and captions(lake)["c"] == "c says"


STEPS = st.tuples(st.sampled_from(["set", "reject", "retag", "undo"]), st.sampled_from("abc"), st.booleans())


@settings(max_examples=5)
@given(steps=st.lists(STEPS, min_size=5, max_size=10))
def test_however_edits_are_gathered_they_show_and_save_the_same(tmp_path_factory, steps):
    lake = lake_of(tmp_path_factory.mktemp("gathered"), FILES)[0]
    person, editor = Person(lake), Editor(lake._snapshot)
    model, done, unsaved = captions(lake), [], []
    for number, (kind, key, saves) in enumerate(steps):
        if kind == "undo" and done:
            name, model = done.pop()
            unsaved.append(person.edit(Undo(name)))
        elif kind != "undo" and key in model:
            before = dict(model)
            if kind == "set":
                unsaved.append(person.set(key, model[key], f"text {number}"))
                model[key] = f"text {number}"
            elif kind == "reject":
                unsaved.append(person.reject(key))
                del model[key]
            else:
                ids = pa.chunked_array([["in/a.jpg", "in/b.jpg", "in/c.jpg"]])
                unsaved.append(person.edit(Retag(ids, ("caption",), change(f"t{number}"))))
                model = {key: text and f"{text}, t{number}" for key, text in model.items()}
            done.append((unsaved[-1].name, before))
        shown = editor.rows(lake._snapshot, list(person.hashes), unsaved).to_pylist()
        assert {row["id"][3]: row["caption"] for row in shown if not row["_deleted"]} == model
        if saves or number == len(steps) - 1:
            assert not any(outcome.clashed or outcome.refusal for outcome in editor.save(unsaved)[1].values())
            unsaved = []
    assert captions(lake) == model
    for name, before in reversed(done[-1:]):
        assert not person.save(person.edit(Undo(name)))[0].clashed and captions(lake) == before


def test_an_edit_leaves_small_files_for_the_next(lake, monkeypatch):
    monkeypatch.setattr(saving, "_PIECE_ROWS", 2)
    lake.retag(add="x", where="key = 'a.jpg'")
    before = lake._snapshot.files
    lake.retag(add="y", where="key = 'a.jpg'")
    assert list(before.values()) == [2, 2] and len(before.keys() & lake._snapshot.files) == 1
    assert captions(lake) == CAPTIONS | {"a": CAPTIONS["a"] + ", x, y", "d": None}


def test_a_damaged_record_costs_only_its_undo(lake, tmp_path):
    lake.retag(add="x")
    (record,) = (tmp_path / "lake/edits").iterdir()
    lake.retag(add="y")
    record.write_bytes(record.read_bytes()[:100])
    assert lake.undo().changed == 4 and lake.edits()["title"].to_list() == ['Add "y"']
    assert not lake.vacuum().files


def test_verify_names_the_damaged_files_of_subsets_and_records(lake, tmp_path, cli):
    lake.select().save("all")
    person = Person(lake)
    person.save(person.set("a", CAPTIONS["a"], "a cat"), person.reject("b"))
    lake.tag("edited")
    assert not lake.verify().damaged_files
    (subset,), (record,) = ((tmp_path / "lake" / folder).iterdir() for folder in ("subsets", "edits"))
    names = {f"subsets/{subset.name}", f"edits/{record.name}"}
    for file in (subset, record):
        content = bytearray(file.read_bytes())
        content[40] ^= 1
        file.write_bytes(content)
    report = lake.verify()
    assert report.damaged_files.keys() == names and not report.damaged
    cli("verify", tmp_path / "lake", code=1)
    record.unlink()
    lake.select().save("all", replace=True)
    assert "it is missing" in lake.verify().damaged_files[f"edits/{record.name}"]
    lake.vacuum(keep_days=0)
    assert not lake.verify().damaged_files
    subset = next((tmp_path / "lake/subsets").glob(subset.name))  # the tagged version still has it
    assert list(packlake.open(tmp_path / "lake", version="edited").verify().damaged_files) == [f"subsets/{subset.name}"]
