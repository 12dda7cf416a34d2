"""The loaders that `images.py` compares. Each runs in a process of its own, and makes one epoch when asked.

All give shuffled batches of antialiased, bicubic, square crops as float32 in [-1, 1], with captions, on all cores.
"""

import io
import os
import random
import sys
import tarfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from common import cores
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.io import decode_image
from torchvision.transforms import v2

BATCH = 16
WORKERS = {"batch_size": BATCH, "num_workers": cores(), "persistent_workers": True}


class Task(NamedTuple):
    folder: Path
    lake: Path
    store: Path
    """Where the contender keeps its own copy of the files."""
    side: int

    @property
    def files(self):
        return sorted(path for path in self.folder.glob("*/*") if path.suffix != ".txt")

    def samples(self):
        return [{"image": path.read_bytes(), "caption": path.with_suffix(".txt").read_text()} for path in self.files]

    @property
    def transform(self):
        """As torchvision advises: to a uint8 tensor first, where its resize is faster than Pillow's."""
        resize = v2.Resize(self.side, v2.InterpolationMode.BICUBIC, antialias=True)
        finish = v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5] * 3, [0.5] * 3), v2.ToPureTensor()
        return v2.Compose([v2.ToImage(), resize, v2.RandomCrop(self.side), *finish])


class Decoded(torch.utils.data.Dataset):
    def __init__(self, rows, transform):
        self.rows, self.transform = rows, transform

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, number):
        return with_pillow(self.transform, self.rows[number])


def with_pillow(transform, row):
    return {"pixels": transform(Image.open(io.BytesIO(row["image"])).convert("RGB")), "caption": row["caption"]}


def ours(task, **options):
    import packlake

    dataset = packlake.Dataset(
        packlake.open(task.lake).select(), batch_size=BATCH, size=task.side, crop="random", **options
    )
    return packlake.Loader(dataset).__iter__


def floor(task):
    """Read, check and decode at the smallest JPEG scale that covers the output. No resize, no batch."""
    import packlake
    from packlake._lake.store.blobs import read_blob
    from packlake._media.image import decode_stored
    from packlake._plan.crop import covering_crop

    lake = packlake.open(task.lake)
    locators, pool = (
        lake.sql("SELECT media FROM samples ORDER BY md5(id)")["media"].to_list(),
        ThreadPoolExecutor(cores()),
    )

    def decode(media):
        crop = covering_crop((media["width"], media["height"]), task.side, task.side)
        decode_stored(read_blob(lake._storage, media), crop)
        return {"caption": [""]}

    return lambda: pool.map(decode, locators)


def parquet(task):
    """The usual script. The file is read into memory once, since random rows of a Parquet file are far slower."""
    import pyarrow as pa
    import pyarrow.parquet as pq
    from torchvision import transforms

    pq.write_table(pa.Table.from_pylist(task.samples()), task.store / "all.parquet")
    resize = transforms.Resize(task.side, transforms.InterpolationMode.BICUBIC)
    steps = [
        resize,
        transforms.RandomCrop(task.side),
        transforms.ToTensor(),
        transforms.Normalize([0.5] * 3, [0.5] * 3),
    ]
    rows = pq.read_table(task.store / "all.parquet").to_pylist()
    return DataLoader(Decoded(rows, transforms.Compose(steps)), shuffle=True, **WORKERS).__iter__


def huggingface(task):
    import datasets

    rows = [{"image": {"bytes": row["image"], "path": None}, "caption": row["caption"]} for row in task.samples()]
    datasets.Dataset.from_list(rows).cast_column("image", datasets.Image(mode="RGB")).save_to_disk(task.store / "hf")
    transform = task.transform
    dataset = datasets.load_from_disk(task.store / "hf").with_transform(
        lambda batch: {"pixels": [transform(image) for image in batch["image"]], "caption": batch["caption"]}
    )
    return DataLoader(dataset, shuffle=True, **WORKERS).__iter__


def webdataset(task, our_decoder=False):
    import webdataset as wds

    files, shards = task.files, [str(task.store / f"{n}.tar") for n in range(2 * cores())]
    for number, shard in enumerate(shards):
        with tarfile.open(shard, "w") as tar:
            for path in files[number :: len(shards)]:
                tar.add(path, path.name)
                tar.add(path.with_suffix(".txt"), path.stem + ".txt")
    dataset = wds.WebDataset(shards, shardshuffle=len(shards)).shuffle(100)
    key, transform = files[0].suffix[1:], task.transform
    if our_decoder:
        dataset = dataset.map(lambda row: {"pixels": our_pixels(row[key], task.side), "caption": row["txt"].decode()})
    else:
        dataset = dataset.decode("pil").map(lambda row: {"pixels": transform(row[key]), "caption": row["txt"]})
    return DataLoader(dataset, **WORKERS).__iter__


def our_pixels(data, side):
    from packlake._load.stages.finish import PixelFormat
    from packlake._media.image import decode_image
    from packlake._plan.crop import covering_crop

    image = Image.open(io.BytesIO(data))
    size = image.size[::-1] if image.format == "JPEG" and image.getexif().get(0x0112, 1) > 4 else image.size
    pixels = decode_image(data, covering_crop(size, side, side, x=random.random(), y=random.random()))
    levels = torch.from_numpy(np.ascontiguousarray(pixels.transpose(2, 0, 1)))
    return PixelFormat(torch.float32, (2 / 255,), (-1.0,)).convert(levels, 0)


def litdata(task):
    import litdata as ld
    from litdata.streaming import Cache

    if not (task.store / "index.json").exists():
        cache = Cache(str(task.store), chunk_size=BATCH * 2)
        for number, row in enumerate(task.samples()):
            cache[number] = row
        cache.done()
        cache.merge()
    transform = task.transform

    def decode(row):  # with torchvision, as LitData's own JPEG type does
        image = decode_image(torch.frombuffer(bytearray(row["image"]), dtype=torch.uint8), "RGB")
        return {"pixels": transform(image), "caption": row["caption"]}

    dataset = ld.StreamingDataset(str(task.store), shuffle=True, transform=decode)
    return ld.StreamingDataLoader(dataset, **WORKERS).__iter__


def lance_batch(transform, rows):
    return torch.utils.data.default_collate([with_pillow(transform, row) for row in rows])


def lance(task):
    import lance
    import pyarrow as pa
    from lance.torch.data import SafeLanceDataset, get_safe_loader

    lance.write_dataset(pa.Table.from_pylist(task.samples()), task.store / "all.lance", mode="overwrite")
    dataset = SafeLanceDataset(str(task.store / "all.lance"))
    return get_safe_loader(dataset, shuffle=True, collate_fn=partial(lance_batch, task.transform), **WORKERS).__iter__


def mosaic(task):
    import streaming

    if not (task.store / "mds").exists():
        with streaming.MDSWriter(out=str(task.store / "mds"), columns={"image": "bytes", "caption": "str"}) as writer:
            for row in task.samples():
                writer.write(row)
    transform = task.transform

    class Images(streaming.StreamingDataset):
        def __getitem__(self, number):
            return with_pillow(transform, super().__getitem__(number))

    return DataLoader(Images(local=str(task.store / "mds"), shuffle=True, batch_size=BATCH), **WORKERS).__iter__


def spdl(task):
    import spdl.io
    from spdl.pipeline import PipelineBuilder

    size = {"scale_width": task.side, "scale_height": task.side}
    filters = spdl.io.get_video_filter_desc(**size, scale_mode="crop", scale_algo="bicubic", pix_fmt="rgb24")
    files = task.files

    def decode(path):
        frames = spdl.io.decode_packets(spdl.io.demux_image(str(path)), filter_desc=filters)
        return frames, path.with_suffix(".txt").read_text()

    def collate(rows):
        levels = spdl.io.to_torch(spdl.io.convert_frames([frames for frames, _ in rows])).permute(0, 3, 1, 2)
        pixels = levels.to(torch.float32, memory_format=torch.contiguous_format).mul_(2 / 255).sub_(1)
        return {"pixels": pixels, "caption": [caption for _, caption in rows]}

    def epoch():
        steps = PipelineBuilder().add_source(random.sample(files, len(files))).pipe(decode, concurrency=cores())
        pipeline = steps.aggregate(BATCH).pipe(collate).add_sink(3).build(num_threads=cores())
        with pipeline.auto_stop():
            yield from pipeline

    torch.set_num_threads(1)
    return epoch


def dali(task):
    from nvidia.dali import fn, pipeline_def, types

    files, captions = task.files, [row["caption"] for row in task.samples()]

    @pipeline_def(batch_size=BATCH, num_threads=cores(), device_id=None, exec_async=False, exec_pipelined=False)
    def steps():  # in step with its caller, or it would work ahead while the others are timed
        data, number = fn.readers.file(files=list(map(str, files)), random_shuffle=True, initial_fill=BATCH * 4)
        image = fn.decoders.image(data, device="cpu", output_type=types.RGB)
        image = fn.resize(image, resize_shorter=task.side, interp_type=types.INTERP_CUBIC, antialias=True)
        where = {f"crop_pos_{axis}": fn.random.uniform(range=(0, 1)) for axis in "xy"}
        return fn.crop_mirror_normalize(image, crop=(task.side, task.side), mean=127.5, std=127.5, **where), number

    pipeline = steps()

    def epoch():
        for _ in range(len(files) // BATCH):
            pixels, numbers = pipeline.run()
            yield {
                "pixels": torch.from_dlpack(pixels.as_tensor()),
                "caption": [captions[n] for n in numbers.as_array().flat],
            }

    return epoch


CONTENDERS = {
    "packlake": ours,
    "packlake as uint8": partial(ours, dtype=torch.uint8),
    "packlake from smaller copies": partial(ours, media="small"),
    "floor: read and decode alone": floor,
    "webdataset with our decoder": partial(webdataset, our_decoder=True),
    "parquet and pillow": parquet,
    **{peer.__name__: peer for peer in (webdataset, huggingface, litdata, lance, mosaic, spdl, dali)},
}


def serve(name, task):
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # some peers print
    warnings.simplefilter("ignore")
    task.store.mkdir(parents=True, exist_ok=True)
    epoch, count = CONTENDERS[name](task), len(task.files)
    while True:
        started, seen = time.perf_counter(), 0
        for batch in epoch():
            assert "pixels" not in batch or batch["pixels"].shape[1:] == (3, task.side, task.side)
            seen += len(batch["caption"])
        assert seen == count, f"{name} gave {seen} of {count} images"
        print(seen / (time.perf_counter() - started), file=answers)
        if not sys.stdin.readline():
            return


if __name__ == "__main__":
    serve(sys.argv[1], Task(*map(Path, sys.argv[2:5]), int(sys.argv[5])))
