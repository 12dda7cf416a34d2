"""`Clips(audio=)`: each clip's sound is that of its own time."""

import gc

import av
import numpy as np
import psutil
import pytest
import torch
from batches import plain, rows
from fixtures import column, lake_of
from sound_fixtures import lag_and_likeness, sounding_video, tones
from video_fixtures import encode_video, grey_frames

import packlake
from packlake import Clips, Dataset, Loader, PacklakeError, mix
from packlake._media.video import FrameIndex
from packlake._media.video.index import build_index

# Name → how it is made, and the container's time of its first shown frame.
VIDEOS = {
    "aac.mp4": ({}, 0),
    "aac_44100.mp4": ({"rate": 44100}, 0),
    "late_video.mp4": ({"video_start": 0.4, "sound": [(0, 2.4)]}, 0.4),
    "both_trimmed.mp4": ({"video_start": -0.32, "frames": 58, "sound": [(-0.5, 2)]}, 0),
    "mp3.mp4": ({"codec": "libmp3lame", "rate": 44100}, 0),
    "opus.mp4": ({"codec": "libopus"}, 0),
    "pcm.mov": ({"container": "mov", "codec": "pcm_s24le"}, 0),
    "alac.mov": ({"container": "mov", "codec": "alac"}, 0),
    "aac.mkv": ({"container": "mkv", "rate": 44100}, 0),
    "flac.mkv": ({"container": "mkv", "codec": "flac"}, 0),
    "ac3.mkv": ({"container": "mkv", "codec": "ac3"}, 0),
    "vorbis.webm": ({"container": "webm", "codec": "vorbis", "layout": "stereo"}, 0),
    "opus.webm": ({"container": "webm", "codec": "libopus"}, 0),
    "aac.ts": ({"container": "ts", "video_start": 1, "sound": [(1, 3)]}, 1),
    "mp2.ts": ({"container": "ts", "codec": "mp2", "video_start": 1, "sound": [(0.9, 3)]}, 1),
    "pcm.avi": ({"container": "avi", "codec": "pcm_s16le", "rate": 22050}, 0),
}


def heard(selection, clips, **options):
    """Yield each clip's file name, first frame and sound."""
    batches = Dataset(selection, size=16, clips=clips, batch_size=4, max_failures=0, **options)
    for batch, n in rows(list(batches)):
        sound = batch["audio"][n, :, : batch["audio_length"][n]].numpy()
        yield batch["id"][n].removeprefix("in/"), int(batch["geometry"]["start_frame"][n]), sound


def captioned(files):
    return files | {name.rpartition(".")[0] + ".txt": "a" for name in files}


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    files = {f"{name}/a.{name[-4:].strip('.')}": sounding_video(**made) for name, (made, _) in VIDEOS.items()}
    return lake_of(tmp_path_factory.mktemp("sound"), captioned(files))[0]


@pytest.mark.parametrize("name", VIDEOS)
def test_sound_lies_well_within_a_millisecond_of_its_frames(lake, name):
    found = list(
        heard(lake.select(f"key LIKE '{name}/%'"), Clips(7, window="slide", stride=14, audio=16000, channels=2))
    )
    assert sorted(first for _, first, _ in found) == [0, 14, 28, 42]
    for _, first, sound in found:
        assert sound.shape == (2, 7 * 16000 // 25) and sound.dtype == np.float32
        lag, likeness = lag_and_likeness(sound[0], VIDEOS[name][1] + first / 25, 16000)
        assert abs(lag) <= (0.6 if "vorbis" in name else 0.2) and likeness > 0.85, (first, lag, likeness)


def test_no_thread_is_left_that_a_forked_worker_would_wait_for(lake):
    def hear():
        list(heard(lake.select("key LIKE 'pcm.%'"), Clips(7, audio=16000)))
        return {thread.id for thread in psutil.Process().threads()}

    before = hear()
    gc.disable()
    try:
        assert hear() <= before
    finally:
        gc.enable()


def test_windows_join_up_to_a_plain_decode_of_the_whole(tmp_path):
    lake, _ = lake_of(tmp_path, captioned({"a.mp4": sounding_video(codec="libmp3lame", layout="stereo")}))
    with av.open(tmp_path / "in/a.mp4") as opened:
        whole = np.concatenate([frame.to_ndarray() for frame in opened.decode(audio=0)], axis=1)[:, :96000]
    for channels, expected in ((2, whole), (1, whole.mean(axis=0, keepdims=True))):
        clips = Clips(5, window="chunk", audio=48000, channels=channels)
        joined = np.concatenate([sound for _, _, sound in heard(lake.select(), clips, shuffle=False)], axis=1)
        assert joined == pytest.approx(expected, abs=2e-4)


def test_zeros_where_there_is_no_sound_and_the_rest_in_its_place(tmp_path):
    files = {
        "late.mp4": sounding_video(
            sound=[(0.5 + 1024 / 48000, 1.5)]
        ),  # its edit list counts milliseconds, from before the delay
        "gap.mkv": sounding_video("mkv", "pcm_s16le", sound=[(0, 0.6), (1.1, 2)]),
    }
    lake, _ = lake_of(tmp_path, captioned(files))
    found = {name: sound[0] for name, _, sound in heard(lake.select(), Clips(50, audio=8000))}
    for name, silences, sounds in (
        ("late.mp4", [(0, 0.47), (1.53, 2)], [0.55]),
        ("gap.mkv", [(0.61, 1.09)], [0.1, 1.15]),
    ):
        assert not any(found[name][int(start * 8000) : int(stop * 8000)].any() for start, stop in silences)
        for start in sounds:
            assert abs(lag_and_likeness(found[name][int(start * 8000) :][:3000], start, 8000)[0]) <= 0.2


def test_joined_recordings_keep_their_sound(tmp_path):
    first = sounding_video("ts", video_start=5, sound=[(5, 7.1)])
    lake, _ = lake_of(tmp_path, captioned({"a.ts": first + sounding_video("ts", video_start=1, sound=[(1, 3)])}))
    for _, start, sound in heard(lake.select(), Clips(10, window="chunk", audio=16000)):
        assert abs(lag_and_likeness(sound[0], start / 25 + (5 if start < 50 else -1), 16000)[0]) <= 0.2


def test_sound_that_outlasts_its_recording_does_not_shift_the_next(tmp_path):
    first = sounding_video("ts", video_start=5, sound=[(5, 7.8)])
    lake, _ = lake_of(tmp_path, captioned({"a.ts": first + sounding_video("ts", video_start=1, sound=[(1, 3)])}))
    for _, start, sound in heard(lake.select(), Clips(10, window="chunk", audio=16000)):
        lag, likeness = lag_and_likeness(sound[0], start / 25 + (5 if start < 50 else -1), 16000)
        assert abs(lag) <= 0.2 and likeness > 0.9


@pytest.mark.parametrize("options", [{}, {"fps": 10}, {"frame_step": 3}])
def test_variable_rates_steps_and_retiming(tmp_path, options):
    stamps = [n + n // 3 * 2 for n in range(30)]
    lake, _ = lake_of(tmp_path, captioned({"a.mp4": sounding_video(frames=30, stamps=stamps)}))
    found = list(heard(lake.select(), Clips(4, window="chunk", audio=16000, **options), shuffle=False))
    for number, (_, first, sound) in enumerate(found[:2]):
        after = first + 4 * options.get("frame_step", 1)
        start, stop = (
            (0.4 * number, 0.4 * number + 0.4) if "fps" in options else (stamps[first] / 25, stamps[after] / 25)
        )
        assert sound.shape[1] == round((stop - start) * 16000)
        assert abs(lag_and_likeness(sound[0], start, 16000)[0]) <= 0.2


def test_a_range_has_its_own_sound_and_none_of_what_follows(tmp_path):
    (tmp_path / "a.mp4").write_bytes(sounding_video())
    (tmp_path / "clips.csv").write_text("path,caption,from,to\na.mp4,a,0.8,1.2\n")
    packlake.ingest(tmp_path / "lake", tmp_path / "clips.csv", start="from", end="to")
    ((_, first, sound),) = heard(
        packlake.open(tmp_path / "lake").select("has_audio"), Clips(4, frame_step=3, audio=16000)
    )
    assert (first, sound.shape[1]) == (20, 12 * 640) and not sound[0, 10 * 640 :].any()
    assert sound[0, : 10 * 640] == pytest.approx(tones(0.8, 10 * 640, 16000), abs=0.05)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    files = {
        "loud.mp4": sounding_video(layout="5.1"),
        "mute.mp4": encode_video(grey_frames(30), fps=50),
        "still.jpg": 1,
    }
    return lake_of(tmp_path_factory.mktemp("mixed"), captioned(files))[0]


def test_silent_videos_and_images_give_zeros_and_are_marked(mixed):
    assert column(mixed, "has_audio") == {"loud.mp4": True, "mute.mp4": False, "still.jpg": False}
    clips = Clips([1, 10], audio=8000, channels=2)
    batches = list(Loader(Dataset(mixed.select(), size=16, clips=clips, batch_size=4)))
    found = {b["id"][n]: (b["audio"][n].shape, b["audio_length"][n], b["silent"][n]) for b, n in rows(batches)}
    assert found == {
        "in/loud.mp4": ((2, 3200), 3200, False),
        "in/mute.mp4": ((2, 3200), 1600, True),
        "in/still.jpg": ((2, 0), 0, True),
    }
    loud = mixed.select("has_audio")
    (batch,), (blind,) = (list(Dataset(loud, size=16, clips=clips, media=media)) for media in ("media", None))
    alone = packlake.preprocess(mixed.read("in/loud.mp4"), size=16, clips=clips)
    assert plain(batch["audio"][0]) == plain(blind["audio"][0]) == plain(alone["audio"])


def test_a_cache_of_sound_follows_the_window_and_not_the_crop(tmp_path):
    lake, _ = lake_of(tmp_path, captioned({"a.mp4": sounding_video()}))
    clips = Clips(20, window="chunk", audio=8000)
    dataset = Dataset(lake.select(), size=16, clips=clips)
    packlake.derive(dataset, lambda batch: batch["audio"][..., :50], name="sound", revision="1", on="audio")
    training = Dataset(lake.select(), size=24, crop="random", clips=clips, derived={"sound": "1"})
    assert [torch.equal(batch["sound"], batch["audio"][..., :50]) for batch in training] == [True, True]
    with pytest.raises(PacklakeError, match="audio"):
        other = Dataset(lake.select(), size=16, clips=Clips(20, window="chunk", audio=16000))
        packlake.derive(other, lambda batch: batch["audio"][..., :50], name="sound", revision="1", on="audio")


def test_derive_never_pads_a_sound_to_its_neighbours_length(tmp_path):
    files = {
        name: sounding_video(stamps=range(0, 50, step), frames=50 // step)
        for name, step in (("a.mp4", 1), ("b.mp4", 2), ("c.mp4", 1))
    }
    lake, _ = lake_of(tmp_path, captioned(files))
    settings = {"size": 16, "clips": Clips(10, audio=8000), "batch_size": 3}
    dataset = Dataset(lake.select(), **settings)

    def lengths(batch):
        assert len(batch["pixels"]) == len(batch["geometry"]["start_frame"]) == len(batch["id"])
        return {"heard": [batch["audio"].shape[-1]] * len(batch["id"]), "seen": batch["id"]}

    packlake.derive(dataset, lengths, name="lengths", revision="1")
    assert column(lake, "heard", by="seen") == {"in/a.mp4": 3200, "in/b.mp4": 6400, "in/c.mp4": 3200}
    assert all(name == seen for name, seen in column(lake, "seen", by="id").items())

    packlake.derive(dataset, lambda batch: list(batch["audio"][:, 0]), name="sound", revision="1", on="audio")
    (batch,) = Dataset(lake.select(), derived={"sound": "1"}, **settings)
    assert torch.equal(batch["sound"], batch["audio"][:, 0])
    assert torch.equal(batch["sound_mask"].sum(1), batch["audio_length"])
    with pytest.raises(PacklakeError, match=r"differ in length.*fps="):
        packlake.derive(dataset, lambda batch: batch["audio"], name="sound", revision="2", on="audio")


def test_reindex_gives_sound_to_videos_of_the_first_release(tmp_path, monkeypatch, cli):
    def without_sound(header, seconds, columns):
        kept = [{name: one for name, one in part.items() if "audio" not in name} for part in (header, columns)]
        return build_index(kept[0], seconds, kept[1])

    with monkeypatch.context() as patch:
        patch.setattr("packlake._media.video.probe.stream.build_index", without_sound)
        lake, _ = lake_of(tmp_path, captioned({"a.mp4": sounding_video(), "b.mp4": encode_video(grey_frames(30))}))
    lake.annotate(drop="has_audio")
    before = plain([batch["pixels"] for batch in Dataset(lake.select(), size=16, clips=Clips(25))])
    with pytest.raises(PacklakeError, match=r"2 selected videos.*packlake reindex"):
        Dataset(lake.select(), size=16, clips=Clips(25, audio=16000))
    assert "2 samples reindexed" in cli("reindex", tmp_path / "lake").stdout
    assert column(lake, "has_audio") == {"a.mp4": True, "b.mp4": False} and lake.reindex().samples == 0
    lake.compact()
    lake.vacuum(keep_days=0)
    assert before == plain([batch["pixels"] for batch in Dataset(lake.select(), size=16, clips=Clips(25))])
    ((_, _, sound),) = heard(lake.select("has_audio"), Clips(25, audio=16000))
    assert lag_and_likeness(sound[0], 0, 16000)[0] == 0


def test_sound_that_cannot_be_read_is_named_and_its_video_kept(tmp_path):
    data = sounding_video("mkv", "flac").replace(b"A_FLAC", b"A_WHAT")
    lake, report = lake_of(tmp_path, captioned({"a.mkv": data}))
    assert column(lake, "has_audio") == {"a.mkv": False} and "its sound counts as none" in str(vars(report))


def test_damaged_sound_makes_its_clip_unreadable(tmp_path):
    lake, _ = lake_of(tmp_path, captioned({"a.mp4": sounding_video()}))
    media = lake.sql("SELECT media FROM samples").item()
    (offset,) = FrameIndex(packlake._media.video.probe_video(lake.read("in/a.mp4")).frame_index).take(
        "audio_offset", [3]
    )
    with open(tmp_path / "lake" / media["pack"], "r+b") as pack:
        pack.seek(media["offset"] + offset + 5)
        pack.write(b"damage")
    with pytest.raises(PacklakeError, match="checksum"):
        list(heard(lake.select(), Clips(25, audio=16000)))


def test_bad_arguments(mixed):
    parts = [mixed.select().options(clips=Clips(9, audio=rate)) for rate in (8000, None)]
    for wrong, message in [
        (lambda: Clips(9, audio=True), "rate in Hz"),
        (lambda: Clips(9, audio=16), "from 1,000"),
        (lambda: Clips(9, channels=2), "audio=16000"),
        (lambda: Dataset(mix(parts), size=16), "same audio"),
        (lambda: Dataset(parts[0], size=16, columns={"audio": "key"}), "key of the batch"),
    ]:
        with pytest.raises(PacklakeError, match=message):
            wrong()
