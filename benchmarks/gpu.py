"""The Loader's paths on a GPU: their pixels against the CPU's, and their speed beside DALI and a plain DataLoader.

Each contender is timed alone, and beside a training step. DALI takes part where it can be imported, at its best share
of hardware decoding. The exit status is 1 if a path's pixels differ from the CPU's. `--device cpu` tries the script.
"""

import math
import resource
import sys
import time
from functools import partial
from importlib.util import find_spec
from itertools import islice, repeat

import torch
from common import arguments, cores, interleaved, photo_lake, print_table, real_photos
from contenders import Decoded, Task
from torch.utils.data import DataLoader, RandomSampler

import packlake

PATHS = {"Loader()": {}, 'Loader(resize="gpu")': {"resize": "gpu"}, 'Loader(decode="gpu")': {"decode": "gpu"}}
LEAST_DB = 38
SIDE = 256
CLIPS = {"size": "832x480", "clips": packlake.Clips(33, window="random"), "crop": "random"}


class Step:
    """A small convolutional model's forward pass, backward pass and update."""

    def __init__(self, device, width):
        layers = [torch.nn.Conv2d(3, width, 4, 4)]
        for _ in range(6):
            layers += [torch.nn.SiLU(), torch.nn.Conv2d(width, width, 3, padding=1)]
        self.model, self.device = torch.nn.Sequential(*layers).to(device), device
        self.optimizer = torch.optim.SGD(self.model.parameters(), 1e-6)

    def __call__(self, pixels):
        with torch.autocast(self.device.type, enabled=self.device.type == "cuda"):
            self.model(pixels if pixels.ndim == 4 else pixels[:, :, 0]).square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()


def worst_db(dataset, options, step):
    """The copy of each batch is queued behind a training step, so a loader that reuses memory too early spoils it."""
    worst = math.inf
    for batch, expected in zip(
        packlake.Loader(dataset, device=step.device, **options), packlake.Loader(dataset), strict=True
    ):
        step(batch["pixels"])
        pixels = batch.pop("pixels").clone()
        if (batch["id"], batch["caption"]) != (expected["id"], expected["caption"]):
            return 0.0
        error = (pixels.cpu() - expected["pixels"]).square().nan_to_num(4.0).flatten(1).mean(1).max()
        worst = min(worst, float(10 * torch.log10(4 / error)))
    return worst


def compare(options, videos, step):
    _, path = photo_lake(options.work, "mixed", mixed := real_photos(options.data, "mixed"), len(mixed))
    web = real_photos(options.data, "web")
    photos = packlake.mix(
        [packlake.open(lake).select() for lake in (path, photo_lake(options.work, "web", web, 64)[1])]
    )
    datasets = {
        "photos": packlake.Dataset(photos, batch_size=16, size=packlake.Buckets(SIDE), crop="random", flip=True),
        "clips": packlake.Dataset(videos, batch_size=2, captions="key", flip=True, **CLIPS),
    }
    found = {name: [worst_db(dataset, path, step) for dataset in datasets.values()] for name, path in PATHS.items()}
    print_table(["dB of the worst sample against the CPU", *datasets], ([name, *row] for name, row in found.items()))
    return min(map(min, found.values())) >= LEAST_DB


def ours(dataset, device, **options):
    return (batch["pixels"] for batch in packlake.Loader(dataset, device=device, epochs=None, **options))


def dataloader(task, batch_size, device):
    rows = Decoded(task.samples(), task.transform)
    sampler, pinned = RandomSampler(rows, num_samples=1 << 40), device.type == "cuda"
    loader = DataLoader(rows, batch_size, sampler=sampler, num_workers=cores(), pin_memory=pinned)
    return (batch["pixels"].to(device, non_blocking=True) for batch in loader)


def dali(task, batch_size, device, hardware_share):
    from nvidia.dali import fn, pipeline_def, types

    on_gpu = device.type == "cuda"
    decoder = {"device": "mixed", "hw_decoder_load": hardware_share} if on_gpu else {"device": "cpu"}

    @pipeline_def(batch_size=batch_size, num_threads=cores(), device_id=(device.index or 0) if on_gpu else None)
    def steps():
        data, _ = fn.readers.file(files=list(map(str, task.files)), random_shuffle=True)
        image = fn.decoders.image(data, output_type=types.RGB, **decoder)
        image = fn.resize(image, resize_shorter=SIDE, interp_type=types.INTERP_CUBIC, antialias=True)
        where = {f"crop_pos_{axis}": fn.random.uniform(range=(0, 1)) for axis in "xy"}
        return fn.crop_mirror_normalize(image, crop=(SIDE, SIDE), mean=127.5, std=127.5, **where)

    pipeline = steps()
    while True:
        yield torch.from_dlpack(pipeline.run()[0].as_tensor())


def busy_seconds():
    """CPU time of this process, and of its children that have ended."""
    return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))


def rate(source, device, seconds, step=lambda pixels: None, *, busy_cores=None):
    """Samples a second, after enough batches to use up what the source had made ahead."""
    batches, count, born, used = source(), 0, time.perf_counter(), busy_seconds()
    for pixels in islice(batches, 8):
        step(pixels)
    finish = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    finish()
    started = time.perf_counter()
    while time.perf_counter() < started + seconds:
        step(pixels := next(batches))
        count += len(pixels)
    finish()
    ended = time.perf_counter()
    del batches
    if busy_cores is not None:
        busy_cores.append((busy_seconds() - used) / (time.perf_counter() - born))
    return count / (ended - started)


def time_photos(options, device, step):
    folder, lake = photo_lake(options.work, "web", real_photos(options.data, "web"), options.photos)
    task, size = Task(folder, lake, options.work, SIDE), options.batch_size
    dataset = packlake.Dataset(packlake.open(lake).select(), batch_size=size, size=SIDE, crop="random")
    sources = {name: partial(ours, dataset, device, **path) for name, path in PATHS.items()}
    sources["DataLoader and Pillow"] = partial(dataloader, task, size, device)
    if find_spec("nvidia") and find_spec("nvidia.dali"):
        shares = {share: partial(dali, task, size, device, share) for share in (0.65, 0.8, 0.9, 1.0)}
        best = max(shares, key=lambda share: rate(shares[share], device, options.seconds / 2))
        sources[f"DALI, hw_decoder_load={best}"] = shares[best]
    busy = {name: [] for name in sources}
    timed = partial(rate, device=device, seconds=options.seconds)
    alone = interleaved({name: partial(timed, sources[name], busy_cores=busy[name]) for name in busy}, options.rounds)
    sources["no loader"] = partial(repeat, torch.zeros(size, 3, SIDE, SIDE, device=device))
    training = interleaved(
        {name: partial(timed, source, step=step) for name, source in sources.items()}, options.rounds
    )
    peer = list(alone)[-1]
    print_table(
        [f"web JPEG → {SIDE}", "images/s", f"÷ {peer}", "busy cores", "with a training step", "÷ no loader"],
        (
            [name, found, found / alone[peer], max(busy[name]), training[name], training[name] / training["no loader"]]
            for name, found in alone.items()
        ),
    )


def time_clips(options, device, videos):
    dataset = packlake.Dataset(videos.repeat(16), batch_size=4, captions="key", dtype=torch.bfloat16, **CLIPS)
    sources = {name: partial(ours, dataset, device, **path) for name, path in PATHS.items()}
    found = interleaved(
        {name: partial(rate, source, device, options.seconds) for name, source in sources.items()}, options.rounds
    )
    rows = ([name, clips, clips / found["Loader()"]] for name, clips in found.items())
    print_table(["33 frames → 832x480", "clips/s", "÷ Loader()"], rows)


def main():
    parts = ["pixels", "photos", "clips"]
    options = arguments(
        __doc__, device="cuda", batch_size=256, photos=8192, width=256, seconds=3.0, rounds=3, only=parts
    )
    device = torch.device(options.device)
    print(torch.cuda.get_device_name(device) if device.type == "cuda" else "No GPU: every path runs on the CPU.")
    step, agree = Step(device, options.width), True
    real_photos(options.data, "web")  # says what to do without --data
    packlake.ingest(options.work / "videos.lake", options.data / "videos")
    videos = packlake.open(options.work / "videos.lake").select("kind = 'video' AND frames >= 33 AND height >= 480")
    if "pixels" in options.only:
        agree = compare(options, videos, step)
    if "photos" in options.only:
        time_photos(options, device, step)
    if "clips" in options.only:
        time_clips(options, device, videos)
    sys.exit(0 if agree else f"A path is below {LEAST_DB} dB against the CPU.")


if __name__ == "__main__":
    main()
