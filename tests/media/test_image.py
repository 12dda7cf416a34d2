import io

import numpy as np
import pytest
from fixtures import AWKWARD, ROOT, encoded, picture, psnr
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps
from PIL.PngImagePlugin import PngInfo

from packlake._errors import BadSample
from packlake._media.image import decode_image, png, probe_image
from packlake._media.revisions import is_decoded_finer, shows_coarse_decode
from packlake._plan.crop import covering_crop

FAULTS = ROOT / "tests/data/faults"


def whole(data, **options):
    size = probe_image(data)[1:]
    return decode_image(data, covering_crop(size, *size), **options)


def displayed(data):
    """Pillow's full decode, turned upright and converted to sRGB."""
    image = Image.open(io.BytesIO(data))
    profile = image.info.get("icc_profile")
    image = ImageOps.exif_transpose(image)
    if profile:
        image = ImageCms.profileToProfile(image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB")
    return image.convert("RGB")


def reference(image, crop):
    resized = image.resize((crop.resized_width, crop.resized_height), Image.Resampling.BICUBIC)
    box = resized.crop((crop.left, crop.top, crop.left + crop.width, crop.top + crop.height))
    return np.asarray(ImageOps.mirror(box) if crop.flipped else box)


def turned(image, orientation, kind):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encoded(image, kind, exif=exif, lossless=True, subsampling=0)


@given(
    st.tuples(st.integers(1, 300), st.integers(1, 300)),
    st.tuples(st.integers(1, 90), st.integers(1, 90)),
    st.floats(0, 1, exclude_max=True),
    st.integers(1, 8),
    st.booleans(),
)
def test_any_crop_of_noise_lies_where_pillow_puts_it(size, out, where, orientation, flipped):
    noise = Image.fromarray(np.random.default_rng(0).integers(60, 196, (size[1], size[0], 3), np.uint8))
    data = turned(noise, orientation, "png")
    crop = covering_crop(probe_image(data)[1:], *out, x=where, y=where, flipped=flipped)
    assert psnr(decode_image(data, crop), reference(displayed(data), crop)) > 43  # a tenth of a pixel off gives 35


@pytest.mark.parametrize("kind", ["jpeg", "webp", "tiff"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientations_with_scaled_decoding_and_odd_sizes(kind, orientation):
    data = turned(picture(0, 403, 251), orientation, kind)
    expected = displayed(data)
    assert probe_image(data) == (kind, *expected.size)
    for side in (24, 50, 110, 200):
        crop = covering_crop(expected.size, side, side, x=0.9, y=0.1, flipped=side == 50)
        assert psnr(decode_image(data, crop), reference(expected, crop)) > 39


def test_shrinking_is_antialiased():
    stripes = Image.fromarray(np.tile(np.array([0, 255], np.uint8), (300, 150)))
    assert np.abs(decode_image(encoded(stripes, "png"), covering_crop((300, 300), 37, 37)).astype(int) - 128).max() < 12


@pytest.mark.parametrize(
    ("mode", "kind"),
    [("L", "jpeg"), ("CMYK", "jpeg"), ("1", "png"), ("P", "png"), ("P", "gif"), ("CMYK", "tiff"), ("RGB", "bmp")],
)
def test_modes(mode, kind):
    data = encoded(picture(1).convert(mode), kind)
    assert psnr(whole(data), displayed(data)) > 48


def test_sixteen_bit_grey_is_scaled():
    ramp = np.arange(256, dtype=np.uint16)[None].repeat(4, 0)
    assert (whole(encoded(Image.fromarray(ramp * 257), "png"))[:, :, 1] == ramp).all()
    assert (whole((AWKWARD / "images/grey16.png").read_bytes()) == 128).all()


@pytest.mark.parametrize("background", [(255, 255, 255), (0, 200, 0)])
def test_what_is_hidden_under_alpha_never_shows(background):
    data = (AWKWARD / "images/hidden_red.png").read_bytes()
    pixels = decode_image(data, covering_crop((96, 64), 33, 22), background=background)
    assert (pixels[:, :14] == background).all() and (pixels[:, 19:] == (0, 0, 255)).all()
    assert (pixels[:, :, 0] <= pixels[:, :, 1]).all()


def test_transparency_of_a_palette_and_of_grey():
    palette = Image.new("P", (4, 4))
    assert (whole(encoded(palette, "gif", transparency=0)) == 255).all()
    assert (whole(encoded(Image.new("LA", (4, 4), (0, 128)), "png")) == 127).all()


@pytest.mark.parametrize("kind", ["gif", "webp", "png"])
def test_an_animation_gives_its_first_frame(kind):
    first, second = Image.new("RGB", (8, 8), "red"), Image.new("RGB", (8, 8), "blue")
    assert (whole(encoded(first, kind, save_all=True, append_images=[second], lossless=True)) == (255, 0, 0)).all()


@pytest.mark.parametrize("kind", ["jpeg", "png"])
def test_a_colour_profile_is_applied(kind):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    image = Image.new("RGB", (16, 16), (200, 90, 20))
    for profile, expected in ((swapped, (20, 90, 200)), (srgb, (200, 90, 20)), (srgb[:150], (200, 90, 20))):
        assert np.abs(whole(encoded(image, kind, icc_profile=profile)) - np.array(expected)).max() <= 2


def test_plain_pngs_take_a_faster_decoder_to_the_same_bits():
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (37, 53, 3), np.uint8))
    data = encoded(noise, "png")
    assert (png.decode(data) == np.asarray(noise)).all() and (whole(data) == np.asarray(noise)).all()
    assert png.decode(encoded(noise, "png", transparency=(0, 0, 0))) is None and png.decode(data[:-20]) is None


def test_a_png_with_a_large_text_chunk():
    assert whole((AWKWARD / "images/big_text_chunk.png").read_bytes()).shape == (64, 96, 3)


def test_harmless_jpeg_faults_are_read():
    data = encoded(picture(2))
    tables = data.index(b"\xff\xdb")
    for faulty in (
        data[:-2],
        data + b"trailer",
        data[:tables] + b"\0\0\0" + data[tables:],
        data[:-2] + b"\0" * 40 + data[-2:],
    ):
        assert psnr(whole(faulty), whole(data)) > 48


@pytest.mark.parametrize("kind", ["jpeg", "png", "webp", "gif", "bmp"])
def test_a_file_cut_short_is_rejected(kind):
    data = encoded(picture(3, 200, 200), kind)
    for length in (20, len(data) // 2, len(data) * 9 // 10):
        with pytest.raises(BadSample):
            probe_image(data[:length])


def test_a_header_that_claims_too_many_pixels_is_refused():
    data = bytearray(encoded(picture(0)))
    frame = data.index(b"\xff\xc0")
    data[frame + 5 : frame + 9] = b"\xf0\0\xf0\0"
    with pytest.raises(BadSample, match="limit"):
        probe_image(bytes(data))


@pytest.mark.parametrize(
    ("pattern", "side"), [("photos/coco/*/*.jpg", 256), ("photos/camera/*", 512), ("photos/camera/*", 256)]
)
def test_real_photos_reach_40_db(data_dir, pattern, side):
    found = []
    for path in sorted(data_dir.glob(pattern)):
        expected = displayed(path.read_bytes())
        crop = covering_crop(expected.size, side, side, x=0.7, y=0.3)
        found.append(psnr(decode_image(path.read_bytes(), crop), reference(expected, crop)))
    assert len(found) == 30 and np.median(found) >= 40 and min(found) >= 33


def test_real_orientations_and_profiles(data_dir):
    paths = [
        *data_dir.glob("formats/exif_orientation/*.jpg"),
        *data_dir.glob("formats/jpeg/icc_*"),
        data_dir / "formats/jpeg/cmyk.jpg",
    ]
    assert len(paths) == 13
    for path in paths:
        assert psnr(whole(path.read_bytes()), displayed(path.read_bytes())) > 45, path.name


def test_fine_stripes_do_not_turn_into_broad_ones_at_any_size():
    data = (FAULTS / "jpeg_scaled_decode/stripes.jpg").read_bytes()
    shown = displayed(data)
    for side in range(1, 131):
        crop = covering_crop((256, 256), side, side)
        assert psnr(decode_image(data, crop), reference(shown, crop)) > 33, side


def test_a_coarse_decode_shows_in_fine_stripes_and_not_in_a_gradient():
    crop = covering_crop((256, 256), 32, 32)
    assert shows_coarse_decode((FAULTS / "jpeg_scaled_decode/stripes.jpg").read_bytes(), crop)
    assert not shows_coarse_decode(encoded(Image.linear_gradient("L")), crop)


def test_metadata_tells_which_crops_differ_from_a_coarse_decode():
    for size in ((256, 192), (60, 60)):
        data = encoded(Image.effect_noise(size, 60))
        crops = [covering_crop(size, side, side) for side in range(3, 73)]
        facts = np.array([("jpeg", *size)] * 70, [("format", object), ("width", int), ("height", int)])
        differ = [(decode_image(data, c) != decode_image(data, c, preview=True)).any() for c in crops]
        assert is_decoded_finer(facts, np.array(crops)).tolist() == differ and any(differ)
        facts["format"] = "png"
        assert not is_decoded_finer(facts, np.array(crops)).any()


@pytest.mark.parametrize("name", ["xmp.jpg", "xmp.png", "exif_as_text.png"])
def test_an_orientation_outside_exif_is_applied(name):
    data = (FAULTS / "orientation_outside_exif/photos" / name).read_bytes()
    assert probe_image(data)[1:] == (48, 32) and psnr(whole(data), displayed(data)) > 48
    # A row that holds the size as stored gets the picture as stored, and not a distorted one.
    assert psnr(decode_image(data, covering_crop((32, 48), 32, 48)), Image.open(io.BytesIO(data)).convert("RGB")) > 48


@pytest.mark.parametrize(("kind", "mode"), [("jpeg", "RGB"), ("jpeg", "CMYK"), ("png", "RGB"), ("webp", "RGB")])
@pytest.mark.parametrize(("by_exif", "by_xmp"), [(None, 3), (None, 8), (1, 6), (6, 6), (8, 3)])
def test_exif_counts_before_xmp(kind, mode, by_exif, by_xmp):
    exif, text, xmp = Image.Exif(), PngInfo(), f"<tiff:Orientation>{by_xmp}</tiff:Orientation>"
    exif.update({0x0112: by_exif} if by_exif else {0x010F: "a maker"})
    text.add_text("XML:com.adobe.xmp", xmp)
    data = encoded(picture(1).convert(mode), kind, exif=exif, xmp=xmp.encode(), pnginfo=text)
    assert psnr(whole(data), displayed(data)) > 48


def test_real_numbers_have_one_scale_as_colours():
    ramp = np.linspace(0, 1, 256, dtype=np.float32)[None].repeat(4, 0)
    assert (whole(encoded(Image.fromarray(ramp), "tiff"))[:, :, 0] == np.arange(256)).all()
    metres = encoded(Image.fromarray(ramp * 4), "tiff")
    assert (whole(metres, preview=True)[:, :, 0] == np.arange(256)).all()
    with pytest.raises(BadSample, match=r'up to 4, .* mode="F"'):
        whole(metres)
