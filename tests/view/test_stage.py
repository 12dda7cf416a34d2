"""The open sample: masks, a recipe's results, the player and the zoom, each beside what the loader gives."""

import io

import av
import numpy as np
import pytest
import torch
from fixtures import encoded, lake_of, picture, psnr, write
from PIL import Image
from selenium.webdriver import Keys
from sound_fixtures import lag_and_likeness, sounding_video
from video_fixtures import copy_stream, encode_video, grey_frames, grey_number
from view.client import TOGETHER, viewing

import packlake
from packlake import Column

pytestmark = [TOGETHER, pytest.mark.filterwarnings("ignore:There is no caption")]
RECIPE = """
    lake = "lake"
    size = 32
    flip = true
    background = "#204060"
    clips = { frames = [1, 9], window = "middle", frame_step = 2 }
    columns = { mask = { name = "mask", mode = "L", default = 1 } }

    [[mix]]
    sql = "true"
    crop = "pad"

    [[mix]]
    sql = "true"
    crop = {}
"""
# The green of whatever the stage shows, a video or a picture, at a point given in shares of its size.
GREEN = """((x = 0.5, y = 0.5) => { const pen = new OffscreenCanvas(20, 20).getContext('2d');
    const source = document.querySelector('.screen:not(.stale) > :last-child');
    if (!source) return NaN; pen.drawImage(source, 0, 0, 20, 20);
    return pen.getImageData(20 * x, 20 * y, 1, 1).data[1] })"""


def halves(width, height, level):
    values = np.zeros((height, width), np.uint8)
    values[:, : width // 2] = level
    return Image.fromarray(values)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, turned = tmp_path_factory.mktemp("staged"), Image.Exif()
    turned[0x112] = 6
    files = {
        "a.jpg": encoded(picture(1, 640, 480)),
        "b.jpg": 2,
        "c.mp4": encode_video(grey_frames(40), stamps=[*range(20), *range(24, 124, 5)]),
        "d.jpg": encoded(picture(3), exif=turned),
        "e.png": 4,
        "f.png": encoded(picture(5, 2400, 60), "png"),
    }
    strokes = Image.merge("LA", [Image.new("L", (64, 48), 255), halves(64, 48, 255)])
    masks = {
        "a.png": encoded(halves(704, 512, 255), "png"),
        "b.png": encoded(halves(64, 48, 1), "png"),
        "c.mp4": encode_video(grey_frames(110, 32, 32)[::-1], fps=20),
        "d.png": encoded(halves(64, 48, 255), "png"),
        "e.png": encoded(strokes, "png"),
    }
    packlake.ingest(folder / "lake", write(folder / "in", files), attach={"mask": write(folder / "masks", masks)})
    return write(folder, {"r.toml": RECIPE})


@pytest.fixture(scope="module")
def staged(folder):
    with viewing(packlake.open(folder / "lake")) as client:
        yield client


@pytest.fixture(scope="module")
def cropped(folder):
    with viewing(packlake.open(folder / "lake"), recipe=folder / "r.toml") as client:
        yield client


def frames_in(reply):
    with av.open(io.BytesIO(reply.body)) as file:
        return [frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]


@pytest.mark.parametrize(
    ("key", "size", "frames"),
    [("a.jpg", "640x480", 1), ("d.jpg", "48x64", 1), ("e.png", "64x48", 1), ("c.mp4", "64x48", 40)],
)
def test_a_mask_lies_on_its_sample_as_in_a_batch(folder, staged, key, size, frames):
    rows, columns = packlake.open(folder / "lake").select(f"key = '{key}'"), {"mask": Column("mask", mode="L")}
    (batch,) = packlake.Dataset(rows, size=size, clips=packlake.Clips(frames), columns=columns, dtype=torch.uint8)
    pixels, mask = (batch[name][0].permute(1, 2, 3, 0).numpy() for name in ("pixels", "mask"))
    fields = {"id": f"in/{key}", "column": "mask"}
    for frame in {0, frames * 2 // 3}:
        alone, over = (staged.picture(**fields, aligned=how, frame=frame, size="full") for how in ("alone", "over"))
        assert psnr(alone[:, :, :1], mask[frame]) > 40 and psnr(over, 0.45 * pixels[frame] + 0.55 * mask[frame]) > 38
    if frames > 1:
        played = frames_in(staged.get("/blob", **fields, aligned="over", segment=0, h264=1))
        assert psnr(played, 0.45 * pixels + 0.55 * mask) > 38


def test_every_frame_of_a_use_is_that_of_its_batch(folder, cropped):
    batches = list(packlake.Dataset.from_config(folder / "r.toml", dtype=torch.uint8))
    assert len(batches) == 12
    for batch in batches:
        fields = {"id": batch["id"][0], "use": batch["part"].item(), "size": "full"}
        for frame in {0, batch["pixels"].shape[2] - 1}:
            for name, key in (("pixels", {}), ("mask", {"key": "mask"})):
                made = batch[name][0, :, frame].expand(3, -1, -1).permute(1, 2, 0).numpy()
                assert np.array_equal(cropped.picture(**fields, **key, frame=frame), made), (fields, name)
    played = frames_in(cropped.get("/blob", id="in/c.mp4", use=1, segment=0, h264=1))
    assert list(map(grey_number, played)) == pytest.approx(range(10, 28, 2), abs=1)


def test_a_window_of_uneven_frames_starts_at_its_frames_own_time(cropped):
    use = cropped.json("/sample", id="in/c.mp4")["recipe"]["uses"][0]
    assert (use["start_frame"], use["last_frame"], use["start_seconds"]) == (10, 26, pytest.approx(0.4))


def test_frames_that_an_edit_list_hides_are_not_left_to_the_browser(tmp_path):
    whole = encode_video(grey_frames(30))
    lake, _ = lake_of(tmp_path, {"whole.mp4": whole, "cut.mp4": copy_stream(whole, "mp4", hide_seconds=0.2)})
    with viewing(lake) as client:
        blobs = [client.json("/sample", id=f"in/{name}.mp4")["blobs"][0] for name in ("whole", "cut")]
        assert [(blob["frames"], blob["playable"]) for blob in blobs] == [(30, True), (25, False)]


def test_a_mask_is_made_visible_and_stays_chosen(page, staged):
    page.client = staged
    page.open(id="in/a.jpg")
    page.click("#blobs button[title=mask]")
    assert page.each("#stage img", "naturalWidth") == [704]
    page.press("o")
    page.until("document.querySelector('.note').textContent.includes('another ratio')")
    assert page.each("#stage img", "naturalWidth") == [640]
    page.press(Keys.RIGHT)
    page.until("document.querySelector('.note')?.textContent.includes('values 0 to 1 are shown from black to white')")
    assert page.each("[name=overlay]", "checked") == [True]
    page.press("o")
    assert page.run(f"return [{GREEN}(0.2), {GREEN}(0.8)]") == [255, 0]
    page.press(Keys.RIGHT)
    page.press("o")
    page.until("document.querySelector('video')?.videoWidth === 64")  # the mask's own is 32


def test_bars_and_crops_are_drawn_as_the_batch_has_them(page, cropped):
    page.client = cropped
    page.open(id="in/a.jpg")
    page.click("#blobs button[title=mask]")
    box = "getBoundingClientRect().toJSON()"
    (sheet,), (screen,) = page.each(".sheet", box), page.each(".screen", box)
    assert sheet["width"] == pytest.approx(sheet["height"], abs=1) and len(page.each(".use img")) == 4
    assert [screen["top"] - sheet["top"], screen["height"]] == pytest.approx(
        [sheet["height"] / 8, sheet["height"] * 0.75], abs=1
    )
    assert page.each("#stage path[fill]", "getAttribute('fill')") == ["#204060"]
    page.press("b")
    assert page.each("#stage img", "naturalWidth") == [32] and not page.each("#stage svg")
    assert page.run(f"return {GREEN}(0.2, 0.02)") < 8


@pytest.mark.parametrize(("name", "converted"), [("plays.mp4", False), ("unknown_codec.mp4", True)])
def test_the_player_and_the_slider_share_their_frame(page, name, converted):
    page.open(sql="false", id=f"odd/{name}")
    box = "document.querySelector('.frames [type=number]')"
    page.until(f"document.querySelector('video') && {box}.value > 0")
    assert ("Converted" in page.one("#stage-tools").text) == converted
    page.press(" ")
    page.until(f"!document.querySelector('video') && Math.abs({GREEN}() - 10 - 2 * {box}.value) <= 1")
    page.run(f"{box}.focus(); {box}.select()")
    page.press("12", Keys.ENTER)
    page.run("document.querySelector('.frames [type=range]').focus()")
    page.press(Keys.RIGHT, "..,")
    page.until(f"{box}.value == 14 && Math.abs({GREEN}() - 38) <= 1")
    page.run(
        """const watch = (video) => { video.pause(); window.first = video };
        document.addEventListener('playing', ({ target }) => watch(target), { capture: true, once: true })"""
    )
    page.press(" ")
    page.until(f"window.first && {GREEN}() >= 36 && Math.abs({GREEN}() - 10 - 2 * {box}.value) <= 3")


def test_a_converted_video_plays_through_its_segments_and_starts_over(page):
    page.open(sql="false", id="odd/converted.ts")
    page.run(
        """window.segments = [];
        document.addEventListener('playing', ({ target }) => {
            const segment = new URL(target.src).searchParams.get('segment');
            if (segments.at(-1) !== segment) segments.push(segment);
            target.playbackRate = 8;
        }, true)"""
    )
    page.press(" ", " ")
    page.until("segments.join('').includes('010')")


def test_zoom_shows_every_pixel_of_a_large_picture(page, staged):
    page.client = staged
    page.open(id="in/f.png")
    assert page.each("#stage img", "naturalWidth") == [2048]
    page.press("z")
    assert page.each("#stage img", "naturalWidth") == page.each(".sheet", "clientWidth") == [2400]
    (left,) = page.each(".sheet", "offsetLeft")
    page.actions().drag_and_drop_by_offset(page.one("#stage"), 100, 0).perform()
    assert page.each(".sheet", "offsetLeft") == [pytest.approx(left + 100, abs=1)] and page.one("#zoom").text == "100%"
    page.press(Keys.LEFT)
    assert page.each(".sheet", "clientWidth") <= page.each("#stage", "clientWidth")


def test_a_small_window_leaves_room_for_the_picture(page, staged):
    page.client = staged
    page.resize(640, 400)
    page.open(id="in/a.jpg")
    assert page.each(".sheet", "clientHeight")[0] >= 200


@pytest.fixture(scope="module")
def ranged(tmp_path_factory):
    """A lake of frames 15 to 39 of a video that browsers could play as it is."""
    folder = write(tmp_path_factory.mktemp("ranged"), {"v.mp4": sounding_video(), "r.csv": "path,a,b\nv.mp4,0.6,1.6"})
    packlake.ingest(folder / "lake", folder / "r.csv", start="a", end="b", source="in")
    with viewing(packlake.open(folder / "lake")) as client:
        yield client


@pytest.mark.parametrize("h264", [{"h264": 1}, {}])
def test_a_range_has_its_own_frames_and_sound_and_no_others(ranged, h264):
    (card,) = ranged.samples()
    assert grey_number(ranged.picture(card["id"])) in range(15, 40)
    assert [grey_number(ranged.picture(card["id"], frame=frame)) for frame in (0, 24)] == [15, 39]
    assert "has 25 frames" in ranged.error("/picture", id=card["id"], frame=25)
    reply = ranged.get("/blob", id=card["id"], segment=0, **h264)
    played = list(map(grey_number, frames_in(reply)))
    assert played == pytest.approx(range(15, 40), abs=1) and played[0] == 15
    with av.open(io.BytesIO(reply.body)) as file:
        sound = np.concatenate([frame.to_ndarray()[0] for frame in file.decode(audio=0)])
    lag, likeness = lag_and_likeness(sound[:9600], 0.6, 48000)
    assert abs(lag) < 10 and likeness > 0.9 and len(sound) == pytest.approx(48000, abs=1100)


def test_the_player_keeps_within_a_range(page, ranged):
    page.client = ranged
    page.open(id=ranged.samples()[0]["id"])
    page.until("document.querySelector('video')?.currentTime > 0")
    assert page.each("video", "duration") == [pytest.approx(1, abs=0.06)]
    assert "frames 15 to 39 of the file" in page.one("#stage-tools").text
    page.run("document.querySelector('.frames [type=range]').focus()")
    page.press(Keys.HOME, Keys.END, ".")
    page.until(f"!document.querySelector('video') && Math.abs({GREEN}() - 88) <= 1")
