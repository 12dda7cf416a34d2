"""Each picture goes in once, with its whole caption, and prune spares what is still there."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fixtures import as_first_released, column, lake_of, write
from layout_fixtures import archive, jpeg, png, reasons, samples_of

import packlake


@pytest.mark.parametrize(
    "names",
    [
        "x.y.jpg x.z.jpg x.txt",
        "john.jpg john.smith.jpg",
        "john.jpg john.txt john.smith.jpg anna.jpg anna.txt",
        "01.jan.jpg 02.jan.jpg 01.feb.jpg 02.feb.jpg",
        "anna.smith.jpg anna.jones.jpg bob.smith.jpg",
    ],
)
def test_dotted_names_in_a_folder_are_a_sample_each(tmp_path, names):
    found, report = samples_of(write(tmp_path, {name: jpeg(1) if "jpg" in name else "A" for name in names.split()}))
    assert found.keys() == {name for name in names.split() if "jpg" in name} and not report.rejected


@pytest.mark.parametrize("is_old", [False, True])
def test_prune_spares_an_annotated_sample_that_has_become_a_part_of_another(tmp_path, is_old):
    files = {"a.jpg": jpeg(1), "a_mask.png": png(1), "b.jpg": jpeg(2), "b_mask.png": png(2), "c.jpg": jpeg(3)}
    lake, _ = lake_of(tmp_path, {f"5_dog/{name}": data for name, data in files.items()})
    lake.annotate({"id": ["in/dog/a_mask.png", "in/dog/c.jpg"], "mark": [1, 2]})
    if is_old:
        as_first_released(tmp_path / "lake")
    (tmp_path / "in/5_dog/c.jpg").unlink()
    lake, report = lake_of(tmp_path, {}, attach={"mask": "{stem}_mask"}, prune=True)
    assert column(lake, "mark") == {"dog/a.jpg": None, "dog/a_mask.png": 1, "dog/b.jpg": None}
    assert "in/dog/a_mask.png" in report.notes[-1]


UPWARDS = {"a/1.jpg": jpeg(1), "a/m.png": png(1), "z/2.jpg": jpeg(2)}
UPWARDS["meta/metadata.csv"] = "file_name,mask_path,text\n../a/1.jpg,../a/m.png,A\n../z/2.jpg,,B\n"


@pytest.mark.parametrize("source", ["", "meta/metadata.csv", "s.zip"])
def test_a_manifest_names_pictures_in_the_folders_beside_its_own(tmp_path, source):
    write(tmp_path, {"s.zip": archive(UPWARDS, "zip")} if source == "s.zip" else UPWARDS)
    found, report = samples_of(tmp_path / source)
    assert {key.removesuffix(".jpg"): fields for key, fields in found.items()} == {
        "a/1": {"media": jpeg(1), "mask": png(1), "caption": "A"},
        "z/2": {"media": jpeg(2), "caption": "B"},
    }
    assert not report.rejected and not report.skipped


@pytest.mark.parametrize(
    ("runs", "can_join"),
    [
        ([["ds"], ["ds/train.csv"]], True),
        ([["ds", "ds/train.csv"]], True),
        ([["ds/i"], ["ds/train.csv"]], False),
        ([["ds/train.csv"], ["ds"]], False),
    ],
)
def test_a_folder_and_its_manifest_do_not_double_the_samples(tmp_path, runs, can_join):
    write(tmp_path, {"ds/i/a.jpg": jpeg(1), "ds/train.csv": "path,text\ni/a.jpg,A\n"})
    for sources in runs:
        report = packlake.ingest(tmp_path / "lake", [tmp_path / source for source in sources])
    lake = packlake.open(tmp_path / "lake")
    assert len(column(lake, "key", by="id")) == len(report.rejected) == 1
    assert ('--source "ds" adds its fields' in reasons(report)) == can_join
    if can_join:
        packlake.ingest(tmp_path / "lake", tmp_path / "ds/train.csv", source="ds")
        packlake.ingest(tmp_path / "lake", tmp_path / "ds", source="ds", prune=True)
        assert column(lake, "caption", by="id") == {"ds/i/a.jpg": "A"}
    assert packlake.ingest(tmp_path / "lake", tmp_path / sources[-1], source="twice").added == 1


def test_a_manifest_of_other_files_may_lie_in_a_folder_that_the_lake_has(tmp_path):
    lake_of(tmp_path, {"a.jpg": jpeg(1)})
    write(tmp_path, {"in/b.jpg": jpeg(1), "in/more.csv": "path,text\nb.jpg,B\n"})
    assert packlake.ingest(tmp_path / "lake", tmp_path / "in/more.csv").added == 1


@pytest.mark.parametrize(
    ("beside", "caption"),
    [
        ({"a.caption": "A", "a.json": {"text": "B"}}, "A"),
        ({"a.json": {"caption": "A"}}, "A"),
        ({"metadata.csv": "file_name,text\na.jpg,A\n"}, "A"),
        ({"a.json": {"caption": None}}, ""),
        ({}, ""),
    ],
)
def test_an_empty_caption_file_hides_no_caption(tmp_path, beside, caption):
    found, _ = samples_of(write(tmp_path, {"a.jpg": jpeg(1), "a.txt": "\n"} | beside))
    assert found["a.jpg"]["caption"] == caption and "meta_caption" not in found["a.jpg"]


@pytest.mark.parametrize(
    ("unclear", "mended", "fields"),
    [
        ("a.jpg,a cat, grey\nb.jpg,a dog, red\n", 'a.jpg,"a cat, grey"\n', {"caption": "a cat, grey"}),
        ("a.jpg,b.jpg,B\n", "path,control_path,caption\na.jpg,b.jpg,B\n", {"caption": "B", "control": jpeg(2)}),
    ],
    ids=["commas", "paths"],
)
def test_a_list_without_a_header_is_refused_if_its_caption_is_unclear(tmp_path, unclear, mended, fields):
    write(tmp_path, {"a.jpg": jpeg(1), "b.jpg": jpeg(2), "m.csv": unclear, "n.csv": mended})
    with pytest.raises(packlake.PacklakeError, match=r"no header.*control_path.*double quotes"):
        samples_of(tmp_path / "m.csv")
    assert samples_of(tmp_path / "n.csv")[0] == {"a.jpg": {"media": jpeg(1)} | fields}


def test_ids_that_repeat_within_a_parquet_file_are_told_apart_as_advised(tmp_path):
    def ingested(numbers, **options):
        rows = [{"id": 1, "image": jpeg(number), "text": str(number)} for number in numbers]
        pq.write_table(pa.Table.from_pylist(rows), write(tmp_path / "in", {"t.parquet": ""}) / "t.parquet")
        return lake_of(tmp_path, {}, **options)

    assert '"{row}" within a Parquet file' in reasons(ingested([1, 2])[1])
    for numbers in ([1, 2], [2, 1]):
        lake, report = ingested(numbers, key="{row}")
        assert column(lake, "caption") == {"t/000000": "1", "t/000001": "2"} and not report.rejected


def test_a_manifest_in_an_archive_is_to_be_unpacked_first(tmp_path):
    write(tmp_path, {"s.zip": archive({"a.jpg": jpeg(1), "m.csv": "path,text\na.jpg,A\n"}, "zip")})
    ((_, reason),) = samples_of(tmp_path)[1].skipped
    assert "rename it metadata.csv" in reason and reason.endswith("unpack its archive first")
