import io
import sys
from contextlib import suppress

import av
import numpy as np
import pillow_heif
import pillow_jxl
import pytest
from fixtures import encoded, lake_of, picture, psnr
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps

from packlake._errors import BadSample, PacklakeError
from packlake._media.image import decode_image, plugins, probe_image
from packlake._media.image.box_fields import coded_colours, jxl_size
from packlake._plan.crop import covering_crop


def decoded(data):
    size = probe_image(data)[1:]
    return decode_image(data, covering_crop(size, *size))


def heic(image, **options):
    file = io.BytesIO()
    pillow_heif.from_pillow(image).save(file, quality=-1, chroma=444, **options)
    return file.getvalue()


def jxl(image, **options):
    return encoded(image, pillow_jxl.JpegXLImagePlugin.JXLImageFile.format, lossless=True, **options)


def on_white(image):
    image = image.convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def by_ffmpeg(path):
    with av.open(str(path)) as container:
        frame = next(container.decode(video=0))
        if "16" in frame.format.name or frame.format.name in ("rgb48be", "rgba64be"):
            return on_white(Image.fromarray((frame.to_ndarray(format="rgba64le") >> 8).astype(np.uint8)))
        return on_white(Image.fromarray(frame.to_ndarray(format="rgba")))


@pytest.mark.parametrize("save", [heic, jxl])
def test_the_extras(save):
    assert psnr(decoded(save(picture(1))), picture(1)) > 40


def test_a_turned_heic_is_turned_once():
    image = picture(1)
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    pillow_heif.encode("RGB", image.size, image.tobytes(), file, exif=exif.tobytes(), quality=-1, chroma=444)
    assert b"irot" in file.getvalue() and psnr(decoded(file.getvalue()), np.rot90(image, -1)) > 40


@pytest.mark.parametrize(("name", "save"), [("heic", heic), ("jxl", jxl)])
def test_without_its_extra_a_format_gives_the_install_command(tmp_path, monkeypatch, name, save):
    data = save(picture(1))
    monkeypatch.setitem(sys.modules, plugins.FORMATS[name][0], None)
    _, report = lake_of(tmp_path, {f"a.{name}": data, "b.jpg": 2})
    assert f"pip install 'packlake[{name}]'" in report.rejected[0].reason
    with pytest.raises(PacklakeError, match="pip install") as caught:
        decoded(data)
    assert not isinstance(caught.value, BadSample)  # a loader stops; it does not stand in for every such picture


def test_wide_primaries_without_a_profile_are_converted():
    data = heic(Image.new("RGB", (16, 16), (234, 51, 35)), color_primaries=12, transfer_characteristics=13)
    assert np.abs(decoded(data).astype(int) - (255, 0, 0)).max() <= 8  # sRGB's red, as Display P3 spells it


@pytest.mark.parametrize("size", [(8, 8), (64, 48), (33, 1000), (9000, 3)])
def test_a_jpeg_xl_is_measured_before_it_is_decoded(monkeypatch, size):
    files = [jxl(Image.new("L", size), use_container=boxed) for boxed in (False, True)]
    assert [jxl_size(data) for data in files] == [size, size]
    monkeypatch.setattr(plugins, "MAX_PIXELS", 63)
    with pytest.raises(BadSample, match="limit"):
        probe_image(files[0])


AVIF = encoded(picture(1, 16, 16), "avif")


@given(st.integers(0, 400), st.binary(max_size=4))
def test_mangled_boxes_are_read_or_refused(at, noise):
    data = AVIF[:at] + noise + AVIF[at + len(noise) :]
    assert len(coded_colours(data) or (0, 0)) == 2 and min(jxl_size(data)) > 0
    with suppress(BadSample):
        assert probe_image(data).format in ("avif", "heic")


def test_pngsuite_against_ffmpeg(data_dir):
    paths = sorted((data_dir / "formats/pngsuite").glob("*.png"))
    errors = {}
    for path in paths:  # FFmpeg's scaler refuses an interlaced frame, and each of those has a plain twin
        is_interlaced = path.read_bytes()[28]
        twin = path.with_name(path.name[:3].replace("bga", "bas") + "n" + path.name[4:]) if is_interlaced else path
        errors[path.name] = np.abs(decoded(path.read_bytes()).astype(int) - by_ffmpeg(twin)).max()
    assert len(errors) == 162 and {name: error for name, error in errors.items() if error > 2} == {}


def test_every_other_real_file(data_dir):
    """Against a plain Pillow decode with its orientation and profile applied, or else against FFmpeg."""
    found = {}
    for path in sorted((data_dir / "formats").glob("*/*.*")):
        if path.parent.name == "pngsuite" or "pq" in path.stem or path.name == "12bit.jpg":  # see the next test
            continue
        if path.name in ("hpredict_cmyk.tiff", "gray_16bit.tif"):
            reference = by_ffmpeg(path)
        else:
            opener = pillow_heif.HeifImageFile if path.parent.name == "heic" else Image.open
            image = ImageOps.exif_transpose(opener(io.BytesIO(path.read_bytes())))
            if (profile := image.info.get("icc_profile")) and image.mode in ("RGB", "CMYK", "L"):
                srgb = ImageCms.createProfile("sRGB")
                image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB")
            reference = on_white(image)
        found[path.name] = psnr(decoded(path.read_bytes()), reference)
    assert len(found) == 55 and {name: value for name, value in found.items() if value < 40} == {}


def test_real_files_that_need_more_than_pillow(data_dir):
    twelve, eight = ((data_dir / "formats/jpeg" / name).read_bytes() for name in ("12bit.jpg", "420_baseline.jpg"))
    assert psnr(decoded(twelve), decoded(eight)) > 30
    with pytest.raises(BadSample, match="cut off"):
        probe_image(twelve[: len(twelve) // 2])
    hdr = (data_dir / "formats/avif/cosmos1650_yuv444_10bpc_p3pq.avif").read_bytes()
    assert coded_colours(hdr) == (12, 16)
    # Shown as it is coded, a PQ picture is washed out.
    assert np.ptp(decoded(hdr), axis=2).mean() > 1.5 * np.ptp(np.asarray(Image.open(io.BytesIO(hdr))), axis=2).mean()
