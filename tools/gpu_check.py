"""Check and time packlake's device stage on this machine's GPU.

It needs torch, torchvision, numpy and Pillow, and none of the lake's libraries. With --device cpu it runs the same
tensor code on the CPU. It exits with 1 if a check fails.
"""

import argparse
import io
import logging
import os
import sys
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torchvision import transforms

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from packlake._load.decoders.device_resize import jpeg_decoder
from packlake._load.stages.buffers import Buffers
from packlake._load.stages.device import DeviceStage, UnresizedBatch, checked_device
from packlake._load.stages.pixels import Conversion, PixelFormat
from packlake._media.colour import WHITE
from packlake._media.image import decode_image, probe_image
from packlake._media.orientation import stored_spans
from packlake._media.resample import resample
from packlake._media.unresized import Unresized, decoded_only, still_encoded, video_window
from packlake._plan.crop import cover

PATHS = ("resize on the CPU", "resize on the device", "decode on the device")
LEAST_DB = 38
BATCH, CLIP_FRAMES = 32, 33


def drawn(seed, width, height):
    noise = np.random.default_rng(seed)
    coarse = Image.fromarray(noise.integers(30, 200, (height // 40, width // 40, 3), np.uint8))
    smooth = np.asarray(coarse.resize((width, height), Image.Resampling.BICUBIC))
    return Image.fromarray((smooth + noise.integers(0, 24, (height, width, 1))).clip(0, 255).astype(np.uint8))


def drawn_files():
    """Every orientation and chroma layout, and some files that have to fall back to the CPU."""
    files = []
    for seed in range(BATCH):
        exif, file = Image.Exif(), io.BytesIO()
        exif[0x0112] = seed % 8 + 1
        image = drawn(seed, 640 - seed, 480 + seed).convert({9: "L", 10: "CMYK"}.get(seed, "RGB"))
        image.save(
            file, "png" if seed == 11 else "jpeg", quality=90, exif=exif, subsampling=seed % 3, progressive=seed == 12
        )
        files.append(file.getvalue())
    return files


class Pipeline:
    """The loader's own steps, on files in memory: decoding threads, then the device stage one batch ahead."""

    def __init__(self, device, path, threads, dtype=torch.float32, has_clips=False):
        self.stage = DeviceStage(device, Conversion(PixelFormat.checked(dtype, (0.5, 0.5)), {}, has_clips))
        self.path, self.threads, self.has_clips = path, threads, has_clips
        self.buffers = Buffers(self.stage.new_block)

    def batches(self, inputs):
        """`inputs` holds, per batch, (file or decoded clip, crop) pairs."""
        pool = ThreadPoolExecutor(self.threads, initializer=torch.set_num_threads, initargs=[1])
        with pool, ThreadPoolExecutor(1) as staging:
            ahead = deque()
            for samples in inputs:
                crop = samples[0][1]
                shape = (len(samples), 3, CLIP_FRAMES if self.has_clips else 1, crop.height, crop.width)
                out = self.buffers.take(shape, np.dtype(np.uint8)) if self.path == PATHS[0] else [None] * len(samples)
                work = [pool.submit(self.on_cpu, *sample, target) for sample, target in zip(samples, out, strict=True)]
                ahead.append(staging.submit(self.on_device, work, out, shape))
                if len(ahead) > 2:
                    yield self.stage.hand_over(*ahead.popleft().result())["pixels"]
            while ahead:
                yield self.stage.hand_over(*ahead.popleft().result())["pixels"]

    def on_cpu(self, content, crop, out):
        if self.has_clips:
            return self.clip_on_cpu(content, crop, out)
        if out is not None:
            out[:, 0] = decode_image(content, crop).transpose(2, 0, 1)
            return None
        return (self.path == PATHS[2] and still_encoded(content, crop)) or decoded_only(content, crop, WHITE)

    def clip_on_cpu(self, frames, crop, out):
        height, width = frames.shape[1:3]
        if out is None:
            _, across, down = video_window(crop, width, height)
            return Unresized(np.ascontiguousarray(frames[:, down.source, across.source]), across, down, 1, False)
        for number, frame in enumerate(frames):
            out[:, number] = resample(frame, *stored_spans(crop, width, height, 1)).transpose(2, 0, 1)
        return None

    def on_device(self, work, out, shape):
        pictures = [one.result() for one in work]
        if self.path != PATHS[0]:
            return self.stage.run({"pixels": UnresizedBatch(pictures, shape)})
        return self.stage.run({"pixels": torch.from_numpy(out if self.has_clips else out[:, :, 0])})


def worst_db(found, expected):
    errors = (found.float().cpu() - expected).square().flatten(1).mean(1)
    return 10 * torch.log10(4 / errors.max().clamp(min=1e-12)).item()


def compare(device, samples, clip, threads):
    """Yields (what, whether it passed)."""
    for has_clips, inputs in ((False, samples), (True, clip)):
        (expected,) = Pipeline(torch.device("cpu"), PATHS[0], threads, has_clips=has_clips).batches([inputs])
        for path in PATHS[: 2 if has_clips else 3]:
            for dtype in (torch.float32, torch.float16, torch.bfloat16):
                (found,) = Pipeline(device, path, threads, dtype, has_clips).batches([inputs])
                db = worst_db(found, expected)
                passed = db >= LEAST_DB and found.dtype == dtype and found.device.type == device.type
                yield f"{'clips' if has_clips else 'images'}, {path}, {dtype}: at worst {db:.1f} dB", passed


def corruption(device, samples, threads, rounds):
    """Each batch is dropped while slow kernels are still queued ahead of the one that reads it.

    If a decoder or a copy reuses its memory too early, the sums differ from those of a quiet run.
    """
    inputs = [samples[turn % 8 :][:24] for turn in range(rounds)]
    busy = torch.rand((4096, 4096) if device.type == "cuda" else (8, 8), device=device)
    for path in PATHS:
        quiet = [pixels.double().sum().item() for pixels in Pipeline(device, path, threads).batches(inputs[:8])]
        sums = []
        for pixels in Pipeline(device, path, threads).batches(inputs):
            for _ in range(20):
                busy @ busy
            sums.append(pixels.double().sum())
            del pixels
        wrong = sum(abs(total.item() - quiet[turn % 8]) > 0.001 for turn, total in enumerate(sums))
        yield f"beside a busy stream, {path}: {wrong} of {rounds} batches changed", wrong == 0


def rate(device, batches):
    batches = iter(batches)
    next(batches)
    started, count = time.perf_counter(), sum(len(pixels) for pixels in batches)
    if device.type != "cpu":
        getattr(torch, device.type).synchronize()
    return count / (time.perf_counter() - started)


class Plain(torch.utils.data.Dataset):
    def __init__(self, files, side):
        resize = transforms.Resize(side, transforms.InterpolationMode.BICUBIC)
        finish = transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.5] * 3)
        self.files, self.transform = files, transforms.Compose([resize, transforms.RandomCrop(side), *finish])

    def __len__(self):
        return len(self.files)

    def __getitem__(self, number):
        return self.transform(Image.open(io.BytesIO(self.files[number])).convert("RGB"))


def dali_batches(files, side, threads, steps):
    from nvidia.dali import fn, pipeline_def

    encoded = [np.frombuffer(file, np.uint8) for file in files]

    @pipeline_def(batch_size=len(files), num_threads=threads, device_id=torch.cuda.current_device())
    def pipeline():
        images = fn.decoders.image(fn.external_source(lambda: encoded), device="mixed")
        return fn.crop_mirror_normalize(
            fn.resize(images, resize_shorter=side), crop=(side, side), mean=127.5, std=127.5
        )

    running = pipeline()
    return (running.run()[0] for _ in range(steps))


def timings(device, samples, clip, options):
    files, steps, threads = [file for file, _ in samples], options.steps, options.threads
    for path in PATHS:
        yield f"{path}: {rate(device, Pipeline(device, path, threads).batches([samples] * steps)):,.0f} img/s"
    plain = Plain(files * steps, options.size)
    loader = torch.utils.data.DataLoader(plain, BATCH, num_workers=threads, pin_memory=device.type == "cuda")
    yield f"plain DataLoader: {rate(device, (pixels.to(device, non_blocking=True) for pixels in loader)):,.0f} img/s"
    if device.type == "cuda":
        try:
            yield f"DALI: {rate(device, dali_batches(files, options.size, threads, steps)):,.0f} img/s"
        except ImportError:
            yield "DALI is not installed"
    for path in PATHS[:2]:
        batches = Pipeline(device, path, threads, has_clips=True).batches([clip] * max(2, steps // 5))
        yield f"{path}: {rate(device, batches):,.1f} clips/s of {CLIP_FRAMES} frames, already decoded"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--photos", type=Path, help="a folder of JPEGs to time, in place of the drawn ones")
    parser.add_argument("--size", type=int, default=256)
    parser.add_argument("--threads", type=int, default=min(os.cpu_count(), 16))
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")  # names each file that nvJPEG refuses
    device = checked_device(options.device)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device
    decoder = jpeg_decoder(device if device.type == "cuda" else torch.device("cpu")).__name__
    print(f"{name}, torch {torch.__version__}, {options.threads} threads, JPEGs by {decoder}")

    def samples_of(files):
        sizes = (probe_image(file)[1:] for file in files)
        crops = (
            cover(size, options.size, options.size, x=0.3, y=0.8, flipped=n % 3 == 0) for n, size in enumerate(sizes)
        )
        return list(zip(files, crops, strict=True))

    samples = samples_of(drawn_files())
    scene = np.asarray(drawn(0, 5 * options.size + CLIP_FRAMES, 45 * options.size // 16))
    frames = np.stack([scene[:, n : n + 5 * options.size] for n in range(CLIP_FRAMES)])
    clip = [(frames, cover(frames.shape[2:0:-1], 13 * options.size // 4, 15 * options.size // 8))] * 4
    results = []
    for check in (
        compare(device, samples, clip, options.threads),
        corruption(device, samples, options.threads, options.steps),
    ):
        for what, passed in check:
            print("ok    " if passed else "FAILED", what, flush=True)
            results.append(passed)
    if options.photos:
        samples = samples_of([path.read_bytes() for path in (sorted(options.photos.rglob("*.jpg")) * BATCH)[:BATCH]])
    for line in timings(device, samples, clip, options):
        print(line, flush=True)
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
