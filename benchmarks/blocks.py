"""shuffle="blocks" beside the default shuffle: whole epochs of 150 KB samples from S3 on loopback.

Speeds count the CPU time of the loader's processes, and not that of the server or the proxy that counts the requests.
A case with one rank reads a quarter of --samples. The server is SeaweedFS if --weed names its program, else moto.
"""

import os
import tempfile
import warnings
from pathlib import Path

import numpy as np
from common import arguments, interleaved, photo_folder, print_table, real_photos
from object_storage import against_a_server, servers

SAMPLE_BYTES = 150_000


def make_lakes(options, direct):
    """A lake of web photos of about SAMPLE_BYTES, and one of tensors of that size."""
    from safetensors.numpy import save

    import packlake
    from packlake._lake.store.storage import locate

    locate("s3://benchmark", direct)[0].mkdir("benchmark")
    photos = [path for path in real_photos(options.data, "web") if 0.5 < path.stat().st_size / SAMPLE_BYTES < 1.5]
    folder = photo_folder(options.work / f"web-150k-{options.samples}", photos, options.samples)
    packlake.ingest("s3://benchmark/photos", folder, storage_options=direct)
    with tempfile.TemporaryDirectory(dir=options.work) as folder:
        random = np.random.default_rng(0)
        for n in range(options.samples // 4):
            Path(folder, f"{n:07}.safetensors").write_bytes(save({"z": random.random(SAMPLE_BYTES // 4, np.float32)}))
        packlake.ingest("s3://benchmark/tensors", folder, storage_options=direct)


def measure(options, port, orders):
    import torch

    import packlake

    warnings.filterwarnings("ignore", "There is no caption")
    make_lakes(options, servers.options_for(port))
    proxied = servers.options_for(orders.recv())

    def epoch(name, shuffle, where=None, ranks=1, processes=0, **settings):
        """Return the samples per CPU second, the samples per GET, and the bytes fetched for each byte used."""
        selection = packlake.open(f"s3://benchmark/{name}", storage_options=proxied).select(where)
        settings |= {"batch_size": 32, "dtype": torch.uint8, "shuffle": shuffle, "world_size": ranks}
        datasets = [packlake.Dataset(selection, rank=rank, **settings) for rank in range(ranks)]
        orders.send((0, 0))
        orders.recv()
        start = sum(os.times()[:4])
        for dataset in datasets:
            for _ in packlake.Loader(dataset, processes=processes):
                pass
        seconds = sum(os.times()[:4]) - start
        orders.send((0, 0))
        gets, _, fetched = orders.recv()
        return len(selection) / seconds, len(selection) / gets, fetched / selection.to_polars()["bytes"].sum()

    rows, quarter = [], f"parse_filename(key) < '{options.samples // 4:07}'"
    photos = {"size": 256, "where": quarter}
    for title, name, settings in [("tensors", "tensors", {}), ("photos → 256", "photos", photos)]:
        costs = {}

        def speed(shuffle, name=name, settings=settings, costs=costs):
            rate, *costs[shuffle] = epoch(name, shuffle, **settings)
            return rate

        rates = interleaved({key: lambda key=key, speed=speed: speed(key) for key in (True, "blocks")}, options.rounds)
        rows += [[title, repr(key), rate, rate / rates[True], *costs[key]] for key, rate in rates.items()]
    print_table(["Samples", "shuffle", "per CPU second", "÷ default", "per GET", "bytes ÷ used"], rows)

    buckets = {"size": packlake.Buckets(256)}
    cases = {
        "buckets, 2 processes": buckets | {"processes": 2, "where": quarter},
        "buckets, 4 ranks": buckets | {"ranks": 4},
        "buckets, 4 ranks, same_bucket": buckets | {"ranks": 4, "same_bucket": True},
        "a scattered 90%": {"size": 256, "where": f"{quarter} AND shuffle(id) < 0.9"},
        "a scattered half": {"size": 256, "where": f"{quarter} AND shuffle(id) < 0.5"},
    }
    rows = [[title, *epoch("photos", "blocks", **settings)[1:]] for title, settings in cases.items()]
    print_table(["Photos in blocks", "per GET", "bytes ÷ used"], rows)


if __name__ == "__main__":
    against_a_server(arguments(__doc__, samples=16_000, rounds=3, weed=""), measure)
