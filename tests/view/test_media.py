import io

import av
import numpy as np
import pytest
import torch
from fixtures import psnr
from video_fixtures import grey_number
from view.client import TOGETHER

import packlake

pytestmark = [TOGETHER, pytest.mark.filterwarnings("ignore:There is no caption")]


def loaded(lake, id, shape):
    size = f"{shape[1]}x{shape[0]}"
    (batch,) = packlake.Dataset(lake.select(f"id = '{id}'"), size=size, dtype=torch.uint8)
    return batch["pixels"][0].permute(1, 2, 0).numpy()


@pytest.mark.parametrize(
    ("id", "size", "shape"),
    [
        ("odd/turned.jpg", "small", (256, 171)),
        ("odd/turned.jpg", "large", (900, 600)),
        ("odd/clear.png", "small", (48, 64)),
    ],
)
def test_pictures_are_what_the_loader_sees(client, lake, id, size, shape):
    picture = client.picture(id, size=size)
    assert picture.shape[:2] == shape and psnr(picture, loaded(lake, id, shape)) > 33


def test_real_photos_look_as_the_loader_sees_them(data_dir, tmp_path):
    from packlake._lake.show.thumbnails import image_thumbnail

    packlake.ingest(tmp_path, [data_dir / "formats" / name for name in ("exif_orientation", "jpeg", "heic")])
    lake = packlake.open(tmp_path)
    for id, media in lake.sql("SELECT id, media FROM samples WHERE kind = 'image'").rows():
        side = max(media["width"], media["height"]) // np.gcd(media["width"], media["height"])
        picture = np.asarray(image_thumbnail(lake._storage, media, (side * -(-100 // side),) * 2))
        assert psnr(picture, loaded(lake, id, picture.shape)) > 33, id


def test_any_frame_of_a_video(client):
    assert [grey_number(client.picture("odd/converted.ts", frame=n)) for n in (0, 57, 109)] == [0, 57, 109]
    assert "has 110 frames" in client.error("/picture", id="odd/converted.ts", frame=110)


@pytest.mark.parametrize(
    ("header", "wanted"),
    [("bytes=10-19", slice(10, 20)), ("bytes=100-", slice(100, None)), ("bytes=-7", slice(-7, None))],
)
def test_byte_ranges_of_a_video(client, lake, header, wanted):
    whole = lake.read("odd/plays.mp4")
    reply = client.get("/blob", {"Range": header}, id="odd/plays.mp4")
    start, stop, _ = wanted.indices(len(whole))
    assert (reply.status, reply.body) == (206, whole[wanted])
    assert reply.headers["Content-Range"] == f"bytes {start}-{stop - 1}/{len(whole)}"


def test_a_byte_range_ends_with_its_blob(client, lake, monkeypatch):
    monkeypatch.setattr("packlake._view.server._CHUNK_BYTES", 500)
    whole = lake.read("odd/plays.mp4")
    assert client.get("/blob", {"Range": "bytes=1-99999999"}, id="odd/plays.mp4").body == whole[1:]
    assert client.get("/blob", {"Range": f"bytes={len(whole)}-"}, id="odd/plays.mp4").status == 416
    assert client.get("/blob", {"Range": "bytes=0-1,5-6"}, id="odd/plays.mp4")[::2] == (200, whole)


@pytest.mark.parametrize(("h264", "kind"), [({"h264": 1}, "video/mp4"), ({}, "video/webm")])
def test_converted_segments_hold_every_frame_on_time(client, h264, kind):
    frames = []
    for segment in (0, 1):
        reply = client.get("/blob", id="odd/converted.ts", segment=segment, **h264)
        assert reply.headers["Content-Type"] == kind
        with av.open(io.BytesIO(reply.body)) as file:
            frames += [(10 * segment + one.time, grey_number(one.to_ndarray(format="rgb24"))) for one in file.decode()]
    assert np.allclose(frames, [(n / 8, n) for n in range(110)], atol=[0.002, 1])
    assert "ends before" in client.error("/blob", id="odd/converted.ts", segment=2)


def test_an_animation_of_odd_size_is_converted(client):
    with av.open(io.BytesIO(client.get("/blob", id="odd/animated.gif", segment=0, h264=1).body)) as file:
        assert [grey_number(frame.to_ndarray(format="rgb24")) for frame in file.decode()] == list(range(10))


def test_a_sample_lists_its_blobs(client):
    media, mask = client.json("/sample", id="odd/turned.jpg")["blobs"]
    assert (media["width"], mask["column"], mask["width"]) == (600, "mask", 60)
    assert client.picture("odd/turned.jpg", column="mask").shape == (90, 60, 3)
    tensor = client.json("/sample", id="tensors/latent")["blobs"][0]
    assert tensor["tensors"] == [{"name": "value", "dtype": "F32", "shape": [4, 6]}]


def test_what_cannot_be_shown_says_why(client):
    assert "do not match their checksum" in client.error("/picture", id="odd/damaged.jpg")
    assert "do not match their checksum" in client.error("/blob", id="odd/damaged.jpg")
    assert "no picture" in client.error("/picture", id="tensors/latent")
    assert "has no sample" in client.error("/sample", id="zzz")
    for fields in ({"column": "mask"}, {"column": "_frame_index"}, {"column": "caption"}, {"at": 1}):
        assert "no such blob" in client.error("/blob", id="odd/plays.mp4", **fields)
