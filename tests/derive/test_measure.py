import json
import pickle
from contextlib import contextmanager

import numpy as np
import pytest
from fixtures import column, damage, encoded, lake_of, write
from PIL import Image, ImageFilter
from video_fixtures import encode_video, moving_frames

import packlake
from packlake import PacklakeError
from packlake._derive import measure, shrink
from packlake._lake.edit.computations.writer import ComputedWriter


@pytest.fixture
def run(cli, tmp_path):
    return lambda *options, **more: json.loads(cli("measure", tmp_path / "lake", "--json", *options, **more).stdout)


def scene(width, height):
    return Image.fromarray(moving_frames(1, 160, 120)[0]).resize((width, height), Image.Resampling.BICUBIC)


def test_pictures_against_pillow_at_any_resolution(tmp_path, run):
    large, exif = scene(1280, 960), Image.Exif()
    exif[0x0112] = 6
    files = {
        "large.jpg": encoded(large),
        "half.png": encoded(large.reduce(2), "png"),
        "turned.jpg": encoded(large.transpose(Image.Transpose.ROTATE_90), exif=exif),
        "blurred.jpg": encoded(large.filter(ImageFilter.GaussianBlur(12))),
        "grey.png": encoded(Image.new("L", (1, 1), 51), "png"),
        "sliver.png": encoded(scene(2000, 2), "png"),
    }
    lake, _ = lake_of(tmp_path, files)
    packlake.ingest(tmp_path / "lake", [{"key": "latent", "latent": np.zeros(3)}], source="latents")
    report = run()
    assert (report["measured"], report["tensors"]) == (6, 1)
    sharpness, brightness, phash = (column(lake, name) for name in ("sharpness", "brightness", "phash"))
    grey = np.asarray(large.resize((296, 220)).convert("L"), float)
    edges = np.diff(grey, 2, axis=0)[:, 1:-1] + np.diff(grey, 2, axis=1)[1:-1]
    for name in ("large.jpg", "half.png", "turned.jpg"):
        assert sharpness[name] == pytest.approx(np.sqrt((edges**2).mean()), rel=0.15)
        assert brightness[name] == pytest.approx(grey.mean() / 255, abs=0.004)
        assert (int(phash[name], 16) ^ int(phash["large.jpg"], 16)).bit_count() <= 8
    assert sharpness["blurred.jpg"] < sharpness["large.jpg"] / 2
    assert (sharpness["grey.png"], brightness["grey.png"], phash["grey.png"]) == (0, 0.2, None)
    assert set(column(lake, "motion").values()) == {None} and sharpness["latent"] is None


def test_motion_follows_time_and_not_frames(tmp_path, run):
    frames = moving_frames(26)
    files = {
        "pan.mp4": encode_video(frames, fps=20),
        "half_rate.mkv": encode_video(frames[::2], fps=10, container="mkv"),
        "slow.mp4": encode_video(frames, fps=5),
        "still.mp4": encode_video(frames[:1] * 9),
        "one.mp4": encode_video(frames[:1]),
    }
    lake, _ = lake_of(tmp_path, files)
    run()
    motion = column(lake, "motion")
    assert motion["half_rate.mkv"] == pytest.approx(motion["pan.mp4"], rel=0.1)
    assert motion["one.mp4"] == 0 <= motion["still.mp4"] < 0.5 < motion["slow.mp4"] < motion["pan.mp4"]


def test_it_resumes_names_bad_samples_and_follows_edits(tmp_path, run, monkeypatch):
    lake, _ = lake_of(tmp_path, {f"{n}.jpg": n for n in range(5)})
    real = ComputedWriter.add

    def then_stop(*arguments):
        real(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(measure, "_TASK_IMAGES", 2)
        patch.setattr(ComputedWriter, "add", then_stop)
        measure.measure(lake._storage, prefix="", threads=1)
    damage(tmp_path / "lake", "in/3.jpg")
    report = run(code=1)
    assert (report["done_before"], report["measured"], list(report["failed"])) == (2, 2, ["in/3.jpg"])
    before = column(lake, "phash")
    lake_of(tmp_path, {"0.jpg": 1, "3.jpg": 4})
    assert run()["measured"] == 2
    assert column(lake, "phash") == before | {"0.jpg": before["1.jpg"], "3.jpg": before["4.jpg"]}
    version = lake.version
    assert run()["done_before"] == 5 and lake.version == version
    packlake.export(lake.select(), tmp_path / "copy", to="lake")
    assert measure.measure(packlake.open(tmp_path / "copy")._storage, prefix="", threads=1).done_before == 5


def test_a_missing_pack_costs_only_its_samples(tmp_path, run):
    lake_of(tmp_path, {"0.jpg": 0})
    lake, _ = lake_of(tmp_path, {"1.jpg": 1})
    (tmp_path / "lake" / column(lake, "media")["0.jpg"]["pack"]).unlink()
    report = run(code=1)
    assert report["measured"] == 1 and "missing" in report["failed"]["in/0.jpg"]


def test_users_columns_are_left_alone(tmp_path, run, cli):
    lake, _ = lake_of(tmp_path, {"0.jpg": 0, "0.json": {"Motion": "pan left"}, "1.jpg": 0})
    for command in ("measure", "dedupe"):
        assert "--prefix" in cli(command, tmp_path / "lake", code=1).stderr
    with pytest.raises(PacklakeError, match="not allowed"):
        measure.measure(lake._storage, prefix="_", threads=None)
    assert run("--prefix", "My ")["columns"][0] == "My sharpness"
    assert "1 duplicate in 1 group" in cli("dedupe", tmp_path / "lake", "--prefix", "my ").stdout
    assert column(lake, "Motion")["0.jpg"] == "pan left" and column(lake, "my duplicate_group")["1.jpg"] == "in/0.jpg"


def test_a_later_field_named_like_a_measure_is_kept_beside_it(tmp_path, run):
    lake, _ = lake_of(tmp_path, {"0.jpg": 0})
    run()
    report = packlake.ingest(tmp_path / "lake", write(tmp_path / "in", {"1.jpg": 1, "1.json": {"phash": "mine"}}))
    run()
    assert "meta_phash" in " ".join(report.notes)
    assert column(lake, "meta_phash")["1.jpg"] == "mine" and len(column(lake, "phash")["1.jpg"]) == 64


@pytest.mark.parametrize(("module", "options"), [(measure, []), (shrink, ["--size", 16])])
def test_all_that_goes_to_a_cluster_can_be_pickled(tmp_path, cli, monkeypatch, module, options):
    def sent(value):
        return pickle.loads(pickle.dumps(value))

    @contextmanager
    def workers(start, cluster, lake):
        assert cluster.address == "there" and lake.root == str(tmp_path / "lake")
        work = sent(start)()
        yield lambda tasks: (sent(work(sent(task))) for task in tasks)

    lake, _ = lake_of(tmp_path, {"0.jpg": 0, "1.jpg": 1})
    monkeypatch.setattr(module, "workers", workers)
    cli(module.__name__.rpartition(".")[2], tmp_path / "lake", "--ray", "there", *options)
    assert all(column(lake, "small" if options else "phash").values())
