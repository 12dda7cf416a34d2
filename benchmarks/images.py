"""Images per second of packlake and its peers, on the same files, cores and output: one table and one chart."""

import os
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from common import arguments, interleaved, photo_lake, print_table, real_photos
from environments import python_of
from PIL import Image, ImageDraw, ImageFont

OURS = ["packlake", "packlake as uint8", "packlake from smaller copies", "floor: read and decode alone"]
OURS += ["webdataset with our decoder"]
PEERS = ["parquet and pillow", "webdataset", "huggingface", "litdata", "lance", "mosaic", "spdl", "dali"]
# name → the photos, the format they are stored in, the output's side, and how many make an epoch at --scale 1
WORK = {
    "web": ("web", "jpg", 256, 384),
    "camera": ("camera", "jpg", 512, 64),
    "png": ("web", "png", 512, 64),
    "webp": ("web", "webp", 512, 64),
}
QUIET = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "LITDATA_DISABLE_VERSION_CHECK": "1"}


def lake_for(options, name):
    kind, extension, side, count = WORK[name]
    photos = real_photos(options.data, kind)
    if extension != "jpg":
        converted = [options.work / f"{path.stem}.{extension}" for path in photos]
        for path, target in zip(photos, converted, strict=True):
            if not target.exists():
                Image.open(path).save(target, quality=90, icc_profile=None)
        photos = converted
    folder, lake = photo_lake(options.work, name, photos, count * options.scale)
    if name == "camera":
        subprocess.run([sys.executable, "-m", "packlake", "shrink", lake, "--size", str(side)], check=True)
    return folder, lake, side


def epoch(process, ask=True):
    if ask:
        print(file=process.stdin, flush=True)
    return float(process.stdout.readline())


def measure(options, name):
    folder, lake, side = lake_for(options, name)
    running = {}
    with ExitStack() as stack:
        for contender in OURS + PEERS:
            if ("copies" in contender and name != "camera") or not contender.startswith(tuple(options.only)):
                continue
            store = options.work / "stores" / folder.name / contender.replace(" ", "-")
            store.mkdir(parents=True, exist_ok=True)
            if (python := python_of(options.work, contender)) is None:
                print(f"{contender} does not install here")
                continue
            command = [python, Path(__file__).with_name("contenders.py"), contender, folder, lake, store, str(side)]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            log = stack.enter_context(open(f"{store}.log", "w"))
            running[contender] = stack.enter_context(
                subprocess.Popen(command, stderr=log, env=os.environ | QUIET, **pipes)
            )
        for contender, process in list(running.items()):
            try:
                epoch(process, ask=False)  # the warm-up
            except ValueError:
                print(f"{contender} does not run here; see {process.args[5]}.log")
                del running[contender]
        return interleaved(
            {contender: partial(epoch, process) for contender, process in running.items()}, options.rounds
        )


def chart(rates, path):
    font, line = ImageFont.load_default(15), 22
    picture = Image.new("RGB", (900, sum(line * (len(found) + 2) for found in rates.values()) + line), "white")
    draw, y = ImageDraw.Draw(picture), line // 2
    for name, found in rates.items():
        draw.text((10, y), f"{name} to {WORK[name][2]} pixels, images per second", "black", font, stroke_width=0.4)
        for contender, rate in sorted(found.items(), key=lambda pair: -pair[1]):
            y, right = y + line, 250 + 580 * rate / max(found.values())
            colour = "#00798c" if contender.startswith("packlake") else "#a0a0a0" if contender in PEERS else "#d9d9d9"
            draw.text((240, y), contender, "black", font, anchor="ra")
            draw.rectangle((250, y + 2, right, y + line - 4), colour)
            draw.text((right + 6, y), f"{rate:,.0f}", "black", font)
        y += 2 * line
    picture.save(path)


def main():
    options = arguments(__doc__, work_kinds=list(WORK), only=[""], rounds=5, scale=1, chart="images.png")
    rates = {}
    for name in options.work_kinds:
        rates[name] = measure(options, name)
        print(name, {contender: round(rate, 1) for contender, rate in rates[name].items()}, flush=True)
    rows = [[contender, *(found.get(contender, "") for found in rates.values())] for contender in OURS + PEERS]
    for found in rates.values():
        found["the fastest peer"] = max((found[peer] for peer in PEERS if peer in found), default=0)
    for ours, other in (
        (OURS[0], PEERS[0]),
        (OURS[0], "the fastest peer"),
        (OURS[2], "the fastest peer"),
        (OURS[0], OURS[3]),
        (OURS[1], OURS[3]),
    ):
        ratios = [
            found[ours] / found[other] if found.get(ours) and found.get(other) else "" for found in rates.values()
        ]
        rows.append([f"{ours} ÷ {other.partition(':')[0]}", *ratios])
    print_table(["images per second", *(f"{name} → {WORK[name][2]}" for name in rates)], rows)
    chart({name: {c: r for c, r in found.items() if c in OURS + PEERS} for name, found in rates.items()}, options.chart)


if __name__ == "__main__":
    main()
