"""How full batches of `Tokens` are, on the shapes of real photos and videos, and how long an epoch takes to pack.

Each set draws its rows from those shapes. Fills are means over ten sets, and the time is that of the largest set.
"""

import time
from collections import Counter

import av
import numpy as np
from common import arguments, print_table, real_photos
from PIL import Image

from packlake import Bucket, Buckets, Tokens
from packlake._plan.buckets import assign_buckets
from packlake._plan.order.tokens import TokenSchedule

OWN_SIZES = Buckets(1024, step=16, upscale=False)
# The size of the photos, that of the clips and their share of the rows, and the budget.
CASES = {
    "`Buckets(256)`": (Buckets(256), None, 0, 4096),
    "`Buckets(512)`": (Buckets(512), None, 0, 4096),
    "`Buckets(640)`": (Buckets(640), None, 0, 4096),
    "own sizes, up to 1024": (OWN_SIZES, None, 0, 4096),
    "`Buckets(256)`, 10% clips": (Buckets(256), Buckets(256), 0.1, 4096),
    "`Buckets(256)`, 50% clips": (Buckets(256), Buckets(256), 0.5, 4096),
    "`Buckets(256)`, 50% clips, 16,384 tokens": (Buckets(256), Buckets(256), 0.5, 16384),
    "`Buckets(512)`, 50% clips, 32,768 tokens": (Buckets(512), Buckets(512), 0.5, 32768),
}


def video_size(path):
    with av.open(path) as container:
        return container.streams.video[0].width, container.streams.video[0].height


def shares_of_buckets(photos, videos, photo_size, clip_size, clip_share):
    shares = Counter()
    for shape in np.transpose(assign_buckets(photo_size, *photos.T)).tolist():
        shares[Bucket(*shape)] += (1 - clip_share) / len(photos)
    for shape in np.transpose(assign_buckets(clip_size, *videos.T)).tolist() if clip_share else ():
        shares.update({Bucket(*shape, frames): clip_share / len(videos) / 3 for frames in (17, 33, 49)})
    return shares


def fill_and_seconds(shares, budget, rows, seed):
    sizes = np.random.default_rng(seed).multinomial(rows, list(shares.values())).tolist()
    schedule = TokenSchedule(list(shares), sizes, [], 8, tokens=Tokens(budget, patch=16, patch_frames=4))
    started = time.process_time()
    schedule.share(next(schedule.steps(schedule.start_of(0))), 0)
    return schedule.filled, time.process_time() - started


def main():
    options = arguments(__doc__, rows=[30, 200, 5000, 10_000_000])
    paths = real_photos(options.data, "web") + real_photos(options.data, "mixed")
    photos = np.array([Image.open(path).size for path in paths])
    videos = np.array(list(map(video_size, sorted((options.data / "videos").iterdir()))))
    table = []
    for name, (*sizes, budget) in CASES.items():
        shares = shares_of_buckets(photos, videos, *sizes)
        found = [np.mean([fill_and_seconds(shares, budget, n, seed) for seed in range(10)], 0) for n in options.rows]
        table.append([name, *(f"{fill:.1%}" for fill, _ in found), f"{1000 * found[-1][1]:.0f}"])
    print_table(["", *(f"{rows:,} rows" for rows in options.rows), "ms to pack"], table)


if __name__ == "__main__":
    main()
