"""The device stage, on the CPU device always and on a GPU where there is one."""

import numpy as np
import pytest
import torch
from batches import plain
from fixtures import AWKWARD, encoded, lake_of, picture, psnr
from PIL import Image, ImageCms
from video_fixtures import encode_video, moving_frames

from packlake import Buckets, Clips, Column, Dataset, Loader, PacklakeError
from packlake._load.decoders import device_resize
from packlake._load.stages.device import DeviceStage
from packlake._load.stages.pixels import map_tensors

pytestmark = pytest.mark.filterwarnings("ignore:There is no caption", "ignore::DeprecationWarning:torchvision")
DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]
SPLITS = [{"resize": "gpu"}, {"decode": "gpu"}]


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
        "huge.png": encoded(picture(15, 1400, 1400), "png"),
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
    for ours, theirs in zip(found, expected, strict=True):
        ours = map_tensors(ours, torch.Tensor.cpu)
        assert plain(ours | {"pixels": None}) == plain(theirs | {"pixels": None})
        assert ours["pixels"].dtype == theirs["pixels"].dtype and ours["pixels"].is_contiguous()
        for name, one, other in zip(ours["id"], ours["pixels"], theirs["pixels"], strict=True):
            assert psnr(one.float().numpy() * 127.5, other.float().numpy() * 127.5) > 38, name


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize(
    "options",
    [
        {"size": 48, "clips": Clips([1, 11], window="random")},
        {"size": Buckets(64), "dtype": torch.bfloat16, "columns": {"mask": Column("media", mode="L")}},
    ],
)
def test_every_split_gives_the_cpus_plan_and_nearly_its_pixels(lake, device, split, options):
    selection = lake.select(None if "clips" in options else "kind = 'image'")
    dataset = Dataset(selection, batch_size=5, crop="random", flip=True, **options)
    assert_alike(Loader(dataset, device=device, epochs=2, **split), Loader(dataset, epochs=2))


def test_only_plain_jpegs_reach_the_device_decoder_and_each_can_fall_back(lake, monkeypatch):
    real, decoded = device_resize.jpeg_decoder(torch.device("cpu")), []

    def picky(files, device):
        images = real(files, device)
        if any(image.shape[1:] == (48, 48) for image in images):
            raise RuntimeError("nvjpegDecodeBatched failed")
        decoded.extend(images)
        return images

    monkeypatch.setattr(device_resize, "jpeg_decoder", lambda device: picky)
    dataset = Dataset(lake.select("kind = 'image'"), batch_size=18, size=40)
    assert_alike(Loader(dataset, device="cpu", decode="gpu"), dataset)
    assert sorted(image.shape for image in decoded) == [(3, 48, 64), (3, 48, 64), *[(3, 93, 171)] * 8]


def test_a_decoder_that_works_for_no_file_is_an_error(lake, monkeypatch):
    def broken(files, device):
        raise RuntimeError("not compiled with nvJPEG support")

    monkeypatch.setattr(device_resize, "jpeg_decoder", device_resize.jpeg_decoder.__wrapped__)
    for name in ("torchcodec", "torchvision"):
        monkeypatch.setattr(device_resize, name, broken)
    with pytest.raises(PacklakeError, match="nvJPEG support"):
        list(Loader(Dataset(lake.select("format = 'jpeg'"), size=8), device="cpu", decode="gpu"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.uint8])
def test_pixels_cross_as_uint8_and_are_converted_to_the_same_bits(photos, monkeypatch, dtype):
    crossed = []
    monkeypatch.setattr(DeviceStage, "_upload", lambda stage, tensor: crossed.append(tensor) or tensor.clone())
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


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("split", [{}, *SPLITS])
def test_a_kept_batch_is_never_overwritten(photos, device, split):
    loader = Loader(Dataset(photos.select(), size=16, dtype=torch.uint8), device=device, **split)
    kept = [(batch["pixels"], batch["pixels"].cpu().numpy().copy()) for batch in loader]
    assert all(np.array_equal(tensor.cpu().numpy(), copy) for tensor, copy in kept)


def test_mps_is_taken_where_it_exists(photos, monkeypatch):
    monkeypatch.setattr(torch.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "device_count", lambda: 1)
    assert Loader(Dataset(photos.select(), size=8), device="mps", decode="gpu")._split == "decoded"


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
