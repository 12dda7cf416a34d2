"""What packlake's own Python costs a sample: CPU time on pictures so small that decoding them is next to nothing.

The bare loop reads the same JPEGs from one file in random order, decodes, resizes and normalises them with the same
libraries, and lists their captions. It checks nothing, and plans nothing.
"""

import os
import random
import time
from functools import partial

import numpy as np
import simplejpeg
import torch
from common import arguments, interleaved, print_table, synthetic_lake

import packlake


def bare(lake, rows, side, batch_size):
    pack = os.open(lake / rows[0][0]["pack"], os.O_RDONLY)
    order = random.sample(rows, len(rows))
    for first in range(0, len(order), batch_size):
        some = order[first : first + batch_size]
        pixels = torch.empty(len(some), 3, side, side, dtype=torch.uint8)
        for place, (media, _) in enumerate(some):
            levels = simplejpeg.decode_jpeg(os.pread(pack, media["size"], media["offset"]))
            short = min(levels.shape[:2])
            square = torch.from_numpy(np.ascontiguousarray(levels[:short, :short])).permute(2, 0, 1)[None]
            pixels[place] = torch.nn.functional.interpolate(square, (side, side), mode="bicubic", antialias=True)[0]
        yield {"pixels": pixels.float().mul_(2 / 255).sub_(1), "caption": [caption for _, caption in some]}
    os.close(pack)


def microseconds(batches):
    started = time.process_time()
    count = sum(len(batch["caption"]) for batch in batches())
    return (time.process_time() - started) / count * 1e6


def main():
    options = arguments(__doc__, rows=10_000, side=32, batch_size=256, rounds=5)
    torch.set_num_threads(1)
    path = synthetic_lake(options.work / f"synthetic-{options.rows}.lake", options.rows)
    lake = packlake.open(path)
    rows = lake.sql("SELECT media, caption FROM samples WHERE source = 'web'").rows()
    dataset = partial(packlake.Dataset, lake.select("source = 'web'"), size=options.side, batch_size=options.batch_size)
    captions = packlake.Captions({"caption_long": 0.7, "caption": 0.3}, prefix_rate=0.5, dropout=0.1)
    buckets, tokens = (
        packlake.Buckets(options.side),
        packlake.Tokens(options.batch_size * options.side**2 // 16, patch=4),
    )
    contenders = {
        "a bare loop": partial(bare, path, rows, options.side, options.batch_size),
        "Loader": packlake.Loader(dataset()).__iter__,
        "Loader, with random crops, flips and weighted captions": packlake.Loader(
            dataset(crop="random", flip=True, captions=captions)
        ).__iter__,
        "Loader, with Zoom": packlake.Loader(dataset(crop=packlake.Zoom())).__iter__,
        'Loader, with crop="pad"': packlake.Loader(dataset(crop="pad")).__iter__,
        "Loader, with Tokens and Buckets": packlake.Loader(dataset(size=buckets, batch_size=tokens)).__iter__,
    }
    found = interleaved({name: partial(microseconds, batches) for name, batches in contenders.items()}, options.rounds)
    rows = ([name, spent, spent / found["a bare loop"]] for name, spent in found.items())
    print_table(["", "µs of CPU a sample", "÷ a bare loop"], rows)


if __name__ == "__main__":
    main()
