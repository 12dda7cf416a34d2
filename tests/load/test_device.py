"""The device path: on a GPU where there is one, and otherwise in Triton's interpreter with decoders in software."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from batches import plain
from fixtures import AWKWARD, damage, encoded, lake_of, photo_lake, picture, psnr
from PIL import Image, ImageCms
from software_gpu import SoftwareNvDec, SoftwareNvJpeg
from video_fixtures import encode_video, moving_frames

from packlake import Buckets, Clips, Column, Dataset, Loader, PacklakeError, Tokens, Zoom
from packlake._errors import BadSample
from packlake._load.decoders import image, nvdec, nvjpeg
from packlake._load.device import resize, stage
from packlake._load.stages.finish import map_tensors

pytestmark = pytest.mark.filterwarnings("ignore:There is no caption")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SPLITS = [{"resize": "gpu"}, {"decode": "gpu"}]
in_software = pytest.mark.skipif(DEVICE == "cuda", reason="it watches the decoders in software")


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    if DEVICE == "cuda":
        return None
    jpegs, videos = SoftwareNvJpeg(), SoftwareNvDec()
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(resize, "TILE", {"ROWS": 64, "COLUMNS": 128})  # the interpreter's time goes by programs
    monkeypatch.setattr(nvjpeg, "library", lambda: jpegs)
    monkeypatch.setattr(nvdec, "library", lambda: videos)
    monkeypatch.setattr(nvdec, "current_context", int)
    return jpegs, videos


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    files = {}
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        files[f"turned{orientation}.jpg"] = encoded(picture(orientation, 171, 93), exif=exif, subsampling=0)
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    files |= {
        "progressive.jpg": encoded(picture(9), progressive=True),
        "unclosed.jpg": encoded(picture(14))[:-2],
        "large.png": encoded(picture(15, 300, 280), "png"),
        "grey.jpg": encoded(picture(10).convert("L")),
        "cmyk.jpg": encoded(picture(11).convert("CMYK")),
        "profile.jpg": encoded(picture(12), icc_profile=swapped),
        "exact.jpg": encoded(picture(13, 48, 48)),
        "alpha.png": (AWKWARD / "images/hidden_red.png").read_bytes(),
        "clip.mp4": encode_video(moving_frames(24, 128, 72)),
        "large.mp4": encode_video(moving_frames(12, 320, 192)),
        "turned.mp4": encode_video(moving_frames(12, 160, 96), rotation=90),
    }
    return lake_of(tmp_path_factory.mktemp("device"), files)[0]


def assert_alike(found, expected):
    expected.set_epoch(0)
    for ours, theirs in zip(found, expected, strict=True):
        ours = map_tensors(ours, torch.Tensor.cpu)
        assert plain(ours | {"pixels": None}) == plain(theirs | {"pixels": None})
        assert type(ours["pixels"]) is type(theirs["pixels"])
        for name, one, other in zip(ours["id"], ours["pixels"], theirs["pixels"], strict=True):
            assert one.dtype == other.dtype and one.is_contiguous()
            assert psnr(one.float().numpy() * 127.5, other.float().numpy() * 127.5) > 38, name


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize(
    ("where", "options"),
    [
        ("kind = 'image'", {"size": 48, "normalize": ([0.48, 0.45, 0.4], [0.5, 0.52, 0.54])}),
        (
            "kind = 'video' OR key = 'grey.jpg'",
            {"size": "40x56", "clips": Clips([1, 2], window="random", frame_step=3)},
        ),
        (
            "key IN ('alpha.png', 'exact.jpg', 'turned6.jpg')",
            {"size": Buckets(64), "dtype": torch.bfloat16, "columns": {"mask": Column("media", mode="L")}},
        ),
    ],
)
def test_every_split_gives_the_cpus_plan_and_nearly_its_pixels(lake, split, where, options):
    dataset = Dataset(lake.select(where), batch_size=5, crop="random", flip=True, **options)
    assert_alike(Loader(dataset, device=DEVICE, **split), dataset)


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("crop", [Zoom(scale=(0.3, 1)), "pad"])
def test_zooms_and_bars_are_the_cpus(lake, split, crop):
    selection = lake.select("key IN ('turned5.jpg', 'turned2.jpg', 'profile.jpg', 'turned.mp4')")
    dataset = Dataset(selection, batch_size=3, size="45x38", clips=[1, 2], crop=crop, flip=True, background="#f04010")
    assert_alike(Loader(dataset, device=DEVICE, **split), dataset)


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("crop", ["random", "pad"])
def test_samples_of_different_shapes_share_the_launches(lake, gpu, split, crop):
    selection = lake.select("key IN ('turned5.jpg', 'exact.jpg', 'profile.jpg', 'turned.mp4', 'clip.mp4')")
    dataset = Dataset(selection, batch_size=Tokens(999, patch=8), size=Buckets(40), clips=[1, 2], crop=crop, flip=True)
    if gpu:
        gpu[1].loses_a_frame = lambda width: width == 128
    assert_alike(Loader(dataset, device=DEVICE, **split), dataset)


def test_the_kernels_give_pillows_resize_in_tiles_of_any_size(tmp_path, monkeypatch):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (30, 75, 3), np.uint8))
    monkeypatch.setattr(resize, "TILE", {"ROWS": 16, "COLUMNS": 32})
    selection = lake_of(tmp_path, {"a.png": encoded(noise, "png")})[0].select()
    for height in (20, 36):
        dataset = Dataset(selection, size=f"36x{height}", dtype=torch.uint8)
        (batch,) = Loader(dataset, device=DEVICE, resize="gpu")
        width, left = height * 5 // 2, int(batch["geometry"]["left"])
        expected = noise.resize((75, height), Image.BICUBIC).resize((width, height), Image.BICUBIC)
        difference = batch["pixels"][0].permute(1, 2, 0).cpu().numpy() - np.asarray(expected, int)[:, left : left + 36]
        assert np.abs(difference).max() <= 1


def test_the_kernels_compile_for_a_gpu():
    program = """
import triton
from triton.backends.compiler import GPUTarget
from packlake._load.device import kernels

types = {"memory": "*u8", "middle": "*u8", "out": "*bf16", "layouts": "*i64", "targets": "*i64", "grids": "*fp32"}
types |= {"colours": "*fp32", "ROWS": "constexpr", "COLUMNS": "constexpr"}
for kernel in (kernels.resize_down, kernels.resize_across):
    signature = {name: types[name] for name in kernel.arg_names}
    source = triton.compiler.ASTSource(kernel, signature, {"ROWS": 8, "COLUMNS": 128})
    assert triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"]
"""
    subprocess.run([sys.executable, "-c", program], check=True, env=os.environ | {"TRITON_INTERPRET": "0"})


@in_software
def test_plain_jpegs_go_to_the_hardware_in_one_call_and_each_can_fall_back(lake, gpu):
    (jpegs, _), dataset = gpu, Dataset(lake.select("format = 'jpeg' AND key < 'turned2'"), batch_size=9, size=48)
    assert_alike(Loader(dataset, device="cpu", decode="gpu"), dataset)
    assert sorted(jpegs.calls[-1]) == [(48, 48), (64, 48), (171, 93)] and len(jpegs.calls) == 2
    jpegs.refuses, jpegs.backends = lambda image: image.size == (48, 48), [2]
    assert_alike(Loader(dataset, device="cpu", decode="gpu"), dataset)


@in_software
def test_a_window_that_the_hardware_gets_wrong_is_left_to_the_cpu(lake, gpu, monkeypatch):
    (_, videos), dataset = (
        gpu,
        Dataset(lake.select("kind = 'video'"), batch_size=3, size=32, clips=Clips(2, frame_step=9)),
    )
    videos.loses_a_frame = lambda width: width == 128
    monkeypatch.setattr(stage, "MOST_DEVICE_BYTES", 1)  # one group for each piece
    assert_alike(Loader(dataset, device="cpu", decode="gpu", threads=3), dataset)
    assert videos.widths == {128, 160, 320}


@pytest.mark.parametrize("options", [*SPLITS, {"decode": "gpu", "processes": 1}])
def test_stand_ins_are_those_of_the_cpu(tmp_path, options):
    selection = photo_lake(tmp_path, 4).select()
    damage(tmp_path / "lake", "photos/001.jpg")
    dataset = Dataset(selection, batch_size=4, size=32)
    batches = list(Loader(dataset, device=DEVICE, **options))
    assert_alike(batches, dataset)
    assert batches[0]["failed"].sum() == 1


@in_software
def test_a_file_that_no_decoder_takes_gets_a_stand_in(lake, gpu, monkeypatch):
    def picky(data, *arguments, **options):
        if data == encoded(picture(13, 48, 48)):
            raise BadSample("it is cut off")
        return real(data, *arguments, **options)

    real, gpu[0].refuses = image.decode_image, lambda image: image.size == (48, 48)
    monkeypatch.setattr(image, "decode_image", picky)
    dataset = Dataset(lake.select("key IN ('exact.jpg', 'grey.jpg')"), batch_size=2, size=32)
    batches = list(Loader(dataset, device="cpu", decode="gpu"))
    assert_alike(batches, dataset)
    assert batches[0]["failed"].sum() == 1


@in_software
def test_a_decoder_that_works_for_no_file_is_an_error(lake, gpu):
    gpu[0].refuses = lambda image: True
    with pytest.raises(PacklakeError, match="nvJPEG does not work"):
        list(Loader(Dataset(lake.select("format = 'jpeg'"), size=8), device="cpu", decode="gpu"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.uint8])
def test_pixels_cross_as_uint8_and_are_converted_to_the_same_bits(photos, monkeypatch, dtype):
    crossed = []
    monkeypatch.setattr(stage.DeviceStage, "_upload", lambda stage, tensor: crossed.append(tensor) or tensor.clone())
    normalize = ([0.48, 0.45, 0.4], [0.22, 0.23, 0.24])
    dataset = Dataset(
        photos.select(), batch_size=8, size=16, dtype=dtype, normalize=normalize, columns={"again": "media"}
    )
    assert plain(list(Loader(dataset, device="meta"))) == plain(list(dataset))
    assert {tensor.dtype for tensor in crossed if tensor.ndim == 4} == {torch.uint8}


def test_every_tensor_lands_on_the_device(photos):
    batch = next(iter(Loader(Dataset(photos.select(), batch_size=2, size=8, columns=["score"]), device="meta")))
    devices = []
    map_tensors(batch, lambda tensor: devices.append(tensor.device.type))
    assert devices == ["meta"] * 12 and batch["pixels"].dtype == torch.float32


@pytest.mark.parametrize("split", [{}, *SPLITS] if DEVICE == "cuda" else [{}])
def test_a_kept_batch_is_never_overwritten(photos, split):
    loader = Loader(Dataset(photos.select(), size=160, dtype=torch.uint8), device=DEVICE, **split)
    kept = [(batch["pixels"], batch["pixels"].cpu().numpy().copy()) for batch in loader]
    assert all(np.array_equal(tensor.cpu().numpy(), copy) for tensor, copy in kept)


def test_a_device_without_the_kernels_leaves_the_pixels_to_the_cpu(photos, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    dataset = Dataset(photos.select(), batch_size=8, size=8)
    assert plain(list(Loader(dataset, device="cpu", decode="gpu"))) == plain(list(dataset))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cuda:99"}, "no device"),
        ({"device": "gpu"}, "not a device"),
        ({"decode": "gpu"}, "need a device"),
        ({"device": "cpu", "decode": "gpu", "resize": "cpu"}, "cannot go with"),
        ({"device": "cpu", "resize": "gpu"}, "transform"),
    ],
)
def test_wrong_arguments(photos, options, message):
    with pytest.raises(PacklakeError, match=message):
        Loader(Dataset(photos.select(), size=8, transform=print), **options)
