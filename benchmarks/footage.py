"""Edited footage whose cuts are known, made from the test videos and photos. `shots.py` uses it.

The sets "tuning" and "report" share no photo and no stretch of video.
"""

import json
from itertools import count, islice

import av
import numpy as np
from PIL import Image

RATE = 25
# Stretches of the test videos that have no cut: file, first frame, end.
TAKES = {
    "tuning": [
        ("bbb_642x642_768kbps_30fps_vp9.webm", 6, 90),
        ("bottle-detection.mp4", 470, 620),
        ("sample.avi", 22, 95),
        ("xmp480qt.mov", 0, 30),
        ("bikes.mkv", 0, 30),
        ("bikes.mkv", 76, 137),
        ("bikes.mkv", 137, 187),
    ],
    "report": [
        ("bigbuckbunny.mp4", 0, 132),
        ("pixel-motion-photo-2-hevc-tracks.mp4", 0, 58),
        ("sample_with_colr_mdcv_and_clli.mp4", 0, 60),
        ("bikes.mkv", 30, 76),
        ("bikes.mkv", 187, 242),
    ],
}
JOINS = {"cut": 0.5, "alike": 0.25, "fade": 0.125, "dissolve": 0.125}
"""How two shots meet. "alike" is a cut to another framing of the same photo or video."""
EVENTS = {"none": 0.3, "flash": 0.25, "pan": 0.2, "shake": 0.1, "light": 0.075, "held frames": 0.075}
"""What happens inside a shot."""


def scenes_of(data, name):
    """Return the set's videos and its photos, each as a list of pictures."""
    videos = []
    for file, first, end in TAKES[name]:
        with av.open(data / "videos" / file) as container:
            frames = islice(container.decode(video=0), first, end)
            videos.append([frame.to_image() for frame in frames])
    photos = []
    for path in sorted((data / "photos").rglob("*.jpg"))[name == "report" :: 2]:
        with Image.open(path) as photo:
            photo.thumbnail((1600, 1600))
            photos.append([photo.convert("RGB")])
    return videos, photos


def draw(random, shares):
    return str(random.choice(list(shares), p=list(shares.values())))


def camera(random, frames, event, start):
    """Return for each frame the zoom, and where the view lies in the room that the zoom leaves, from 0 to 1."""
    moments = np.arange(frames)[:, None]
    path = start + moments * random.normal(0, [0.002, 0.003, 0.003]) * (random.random() < 0.7)
    if event == "pan":  # from one side to the other, in a quarter of a second to a second and a half
        length = random.integers(6, min(38, frames - 8))
        progress = ((moments[:, 0] - random.integers(4, frames - length - 3)) / length).clip(0, 1)
        path[:, 1] += (np.round(1 - start[1]) - start[1]) * (1 - np.cos(np.pi * progress)) / 2
    if event == "shake":
        path[:, 1:] += random.normal(0, 0.025, (frames, 2))
    return path.clip([1, 0, 0], [4, 1, 1])


def exposure(random, frames, event):
    """Return each frame's gain."""
    gains = np.ones(frames)
    if event == "flash":  # one to three, of one to three frames, and some of them die away
        for at in random.integers(6, frames - 10, random.integers(1, 4)):
            length = random.integers(1, 4)
            gains[at : at + length] = 1 + random.uniform(0.8, 5) * random.choice([0.5, 1]) ** np.arange(length)
    if event == "light":  # a lamp is switched, or the camera adapts
        steps = ((np.arange(frames) - random.integers(6, frames - 10)) / random.choice([1, 12])).clip(0, 1)
        gains += steps * random.choice([-0.45, 0.6])
    return gains


def film(random, scene, start, event, size):
    """Return the frames of one shot. A video runs forwards and backwards for as long as it is needed."""
    frames = int(random.integers(45, 110))
    first, (width, height) = random.integers(len(scene)), scene[0].size
    fit = min(width / size[0], height / size[1])
    views, gains = camera(random, frames, event, start), exposure(random, frames, event)
    held, pictures = random.integers(2, 4) if event == "held frames" else 1, []
    for number in range(frames):
        if number % held == 0:
            zoom, across, down = views[number]
            turn = (first + number) % max(1, 2 * len(scene) - 2)
            view = np.array(size) * fit / zoom
            corner = ((width, height) - view).clip(min=0) * (across, down)
            box = *corner, *np.minimum(corner + view, (width, height))
            picture = scene[min(turn, 2 * len(scene) - 2 - turn)].resize(size, Image.Resampling.BILINEAR, box)
            if gains[number] != 1:
                lift = 12 * max(0, gains[number] - 1)
                picture = picture.point([min(255, round(level * gains[number] + lift)) for level in range(256)] * 3)
        pictures.append(picture)
    return pictures


def edit(random, videos, photos, shots, size, joins):
    """Yield the frames of a film, and add to `joins` the kind of each, and the first and last place of its cut."""
    tail, done, scene, start = [], 0, None, None
    for number in range(shots):
        join, event = draw(random, JOINS) if number else None, draw(random, EVENTS)
        if join == "alike":  # closer or wider by at least a third, and moved
            zoom = start[0] * random.uniform(1.35, 1.8) ** (1 if start[0] < 1.8 else -1)
            start, event = np.array([zoom, *random.random(2)]), "none" if event == "pan" else event
        else:
            scenes = [other for other in (videos if random.random() < 0.5 else photos) if other is not scene]
            scene = scenes[random.integers(len(scenes))]
            zoom = random.uniform(2, 3) if event == "pan" else random.uniform(1.05, 1.6)
            start = np.array([zoom, *random.random(2)])
        pictures, length = film(random, scene, start, event, size), int(random.integers(6, 21))
        meeting = done + len(tail)
        if join == "fade":
            blank = Image.new("RGB", size, "black" if random.random() < 0.8 else "white")
            for step in range(length):
                tail[-1 - step] = Image.blend(blank, tail[-1 - step], step / length)
                pictures[step] = Image.blend(blank, pictures[step], step / length)
            joins.append([join, meeting - length, meeting + length])
        elif join == "dissolve":
            for step in range(length):
                pictures[step] = Image.blend(tail[step - length], pictures[step], (step + 1) / (length + 1))
            del tail[-length:]
            joins.append([join, meeting - length, meeting])
        elif join:
            joins.append([join, meeting, meeting])
        yield from tail
        done, tail = done + len(tail), pictures
    yield from tail


def encode(path, pictures, size, random):
    """Add grain, and encode as sites do. Keyframes come every two seconds, so they give away no cut."""
    options = {"crf": "23", "preset": "veryfast", "x264-params": f"keyint={2 * RATE}:scenecut=0"}
    grain = random.normal(0, 2, 2 * size[0] * size[1]).round().astype(np.int16)
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", RATE, options=options)
        stream.width, stream.height = size
        for number, picture in zip(count(), pictures, strict=False):
            planes = av.VideoFrame.from_image(picture).to_ndarray(format="yuv420p")
            luma = planes[: size[1]].reshape(-1)
            luma[:] = (luma + grain[random.integers(len(luma)) :][: len(luma)]).clip(0, 255)
            frame = av.VideoFrame.from_ndarray(planes, format="yuv420p")
            frame.pts = number
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def footage(work, data, name, height, films, shots):
    """Return a folder of films, and the joins of each by its file's name. They are made once."""
    folder, size = work / f"footage-{name}-{height}p-{films}x{shots}", (height * 16 // 9, height)
    known = folder.with_suffix(".json")
    if not known.exists():
        folder.mkdir(exist_ok=True)
        videos, photos = scenes_of(data, name)
        joins = {f"{number}.mp4": [] for number in range(films)}
        for number, file in enumerate(joins):
            plot, noise = (np.random.default_rng([name == "report", number, use]) for use in range(2))
            encode(folder / file, edit(plot, videos, photos, shots, size, joins[file]), size, noise)
        known.write_text(json.dumps(joins))
    return folder, json.loads(known.read_text())
