"""Camera photos from S3 on loopback: with latency, with failing requests, and from the disk cache.

The server is SeaweedFS if --weed names its program, else moto. It and the proxy share the loader's cores.
"""

import hashlib
import json
import multiprocessing
import os
import random
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from common import arguments, interleaved, photo_folder, print_table, real_photos

sys.path.insert(0, str(Path(__file__).parent.parent / "tests/lake"))
import servers

LAKE = "s3://benchmark/lake"


@contextmanager
def seaweed(program, work):
    with tempfile.TemporaryDirectory(dir=work) as folder:
        keys = [{"accessKey": servers.KEY, "secretKey": servers.SECRET}]
        identity = {"name": "benchmark", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
        Path(folder, "s3.json").write_text(json.dumps({"identities": [identity]}))
        flags = (
            "-ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -volume.max=32 -master.volumeSizeLimitMB=256 "
            "-s3 -s3.port=8333 -s3.port.iceberg=0"
        )
        command = [program, "server", f"-dir={folder}", f"-s3.config={folder}/s3.json", *flags.split()]
        with servers.serving(command, 8333) as port:
            yield port


def run_proxy(upstream, orders):
    """In a process of its own. An order sets the delay and the failing share, and gets the counts since the last."""
    draws, faults = random.Random(0), []

    def fault(share, method, path):
        if draws.random() < share:
            faults.append(servers.FAULTS[len(faults) % len(servers.FAULTS)])
            return faults[-1]
        return None

    with servers.Proxy(upstream) as proxy:
        orders.send(proxy.port)
        while order := orders.recv():
            sent = sum(size for path, size in proxy.sent_bytes.items() if "/packs/" in path)
            counts = proxy.media_gets(), len(faults), sent
            proxy.reset()
            proxy.delay_seconds, proxy.fault, faults[:] = order[0], partial(fault, order[1]), []
            orders.send(counts)


def measure(options, port, orders):
    import packlake
    from packlake._lake.store.storage import locate

    direct, proxied = servers.options_for(port), servers.options_for(orders.recv())
    locate(LAKE, direct)[0].mkdir("benchmark")
    photos = photo_folder(
        options.work / f"camera-{options.photos}", real_photos(options.data, "camera"), options.photos
    )
    packlake.ingest(LAKE, photos, storage_options=direct)

    def epoch(delay=0.0, failing=0.0, cache_size=None, digest=None):
        """Images per second, from the start of the pass; GETs for media; failed requests."""
        lake = packlake.open(LAKE, storage_options=proxied, cache_size=cache_size)
        dataset = packlake.Dataset(lake.select(), batch_size=32, size=packlake.Buckets(512), crop="random")
        orders.send((delay, failing))
        orders.recv()
        start, count = time.perf_counter(), 0
        for batch in packlake.Loader(dataset):
            count += len(batch["id"])
            if digest:
                digest.update(repr((batch["id"], batch["caption"], batch["failed"].tolist())).encode())
                digest.update(batch["pixels"].contiguous().numpy())
        rate = count / (time.perf_counter() - start)
        print(f"delay {delay} s, failing {failing}, cache {cache_size}: {rate:.1f} img/s", file=sys.stderr)
        orders.send((0, 0))
        return rate, *orders.recv()

    sound, failing = hashlib.sha256(), hashlib.sha256()
    epoch(digest=sound)
    _, gets, faults, _ = epoch(failing=0.02, digest=failing)
    rates = interleaved({delay: lambda delay=delay: epoch(delay)[0] for delay in (0, 0.05)}, options.rounds)
    first, second = (epoch(0.05, cache_size="20GB") for _ in range(2))
    same = "identical" if sound.digest() == failing.digest() else "DIFFERENT"
    print_table(
        ["Case", "Result"],
        [
            ["no delay", f"{rates[0]:.1f} img/s"],
            ["50 ms added to each request", f"{rates[0.05]:.1f} img/s, {rates[0.05] / rates[0]:.0%}"],
            [f"2% failing ({faults} of {gets} requests)", f"batches {same}"],
            ["first epoch with the cache, 50 ms", f"{first[0]:.1f} img/s, {first[1]} GETs for media"],
            ["second epoch with the cache, 50 ms", f"{second[0]:.1f} img/s, {second[1]} GETs for media"],
        ],
    )


def against_a_server(options, measure):
    """Call `measure(options, port, orders)` with a server and its proxy running, and an empty cache folder."""
    for name, value in servers.quiet_environment().items():
        os.environ.pop(name) if value is None else os.environ.update({name: value})
    server = seaweed(options.weed, options.work) if options.weed else servers.moto()
    with tempfile.TemporaryDirectory(dir=options.work) as os.environ["PACKLAKE_CACHE"], server as port:
        orders, theirs = multiprocessing.Pipe()
        proxy = multiprocessing.get_context("spawn").Process(target=run_proxy, args=(port, theirs), daemon=True)
        proxy.start()
        measure(options, port, orders)
        orders.send(None)
        proxy.join()


if __name__ == "__main__":
    against_a_server(arguments(__doc__, photos=256, rounds=2, weed=""), measure)
