"""How well and how quickly `shots` finds known cuts, against PySceneDetect; and its memory on a long video."""

import json
import shutil
import subprocess
import sys
import time
from collections import Counter
from itertools import pairwise
from pathlib import Path

# PySceneDetect's detectors with their defaults, and the one setting that did best on the tuning set (--sweep 1).
PEERS = {
    "Content": ("ContentDetector", {}),
    "Adaptive": ("AdaptiveDetector", {}),
    "Adaptive, tuned": ("AdaptiveDetector", {"adaptive_threshold": 5}),
}
SWEEP = {
    **{f"Content {level}": ("ContentDetector", {"threshold": level}) for level in (27, 35, 45)},
    **{
        f"Adaptive {ratio}, {level}": ("AdaptiveDetector", {"adaptive_threshold": ratio, "min_content_val": level})
        for ratio in (3, 5, 8)
        for level in (15, 25)
    },
}
SLACK_FRAMES = 2


def peer_cuts(folder, detector, options):
    """Return the cuts of each film, as pairs of the end of a shot and the start of the next."""
    import scenedetect

    def cuts(path):
        scenes = scenedetect.detect(str(path), getattr(scenedetect, detector)(**options))
        return [(start.frame_num,) * 2 for start, _ in scenes[1:]]

    return {path.name: cuts(path) for path in sorted(Path(folder).glob("*.mp4"))}


def our_cuts(lake):
    import packlake

    packlake.open(lake).shots(min_seconds=0)


def run(task, *arguments):
    """In a process of its own: print the seconds and CPU seconds of a task without its imports, and its result."""
    from common import memory_mb

    __import__("scenedetect" if task == "peer" else "packlake._derive.shots")
    started = time.perf_counter(), time.process_time()
    found = (peer_cuts if task == "peer" else our_cuts)(*arguments)
    seconds = time.perf_counter() - started[0], time.process_time() - started[1]
    print(json.dumps([*seconds, memory_mb("VmHWM"), found]))


def timed(python, *arguments):
    done = subprocess.run([python, __file__, "run", json.dumps(arguments)], stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout)


def ours(work, folder):
    import packlake

    shutil.rmtree(lake := work / "shots.lake", ignore_errors=True)
    packlake.ingest(lake, folder, source="films")
    *costs, _ = timed(sys.executable, "ours", str(lake))
    shots = "SELECT parent, list([media.start_frame, media.start_frame + frames] ORDER BY id) FROM samples GROUP BY 1"
    rows = [(parent, found) for parent, found in packlake.open(lake).sql(shots).rows() if parent]
    return *costs, {parent.partition("/")[2]: [(a[1], b[0]) for a, b in pairwise(found)] for parent, found in rows}


def score(found, known):
    """Return F1, F1 where fades and dissolves count for nothing, the false cuts, and the share found of each kind."""
    hits, totals, false, within_gradual = Counter(), Counter(), 0, 0
    for film, joins in known.items():
        left = list(found.get(film, []))
        for kind, first, last in joins:
            near = [cut for cut in left if cut[0] <= last + SLACK_FRAMES and cut[1] >= first - SLACK_FRAMES]
            totals[kind] += 1
            if near:
                hits[kind] += 1
                left.remove(near[0])
                within_gradual += (len(near) - 1) * (first < last)
        false += len(left)
    hard_hits, hard = (counts["cut"] + counts["alike"] for counts in (hits, totals))
    return (
        f"{2 * hits.total() / (hits.total() + totals.total() + false):.3f}",
        f"{2 * hard_hits / (hard_hits + hard + false - within_gradual):.3f}",
        false,
        *(f"{hits[kind]} of {totals[kind]}" for kind in ("cut", "alike", "fade", "dissolve")),
    )


def long_video(work, source, minutes):
    """Return a folder with a film that is repeated until it is this long."""
    import av

    folder = work / f"long-{minutes}"
    folder.mkdir(exist_ok=True)
    with av.open(folder / "long.mp4", "w") as writing:
        stream, shift, tick = None, 0, 0
        while shift * tick < minutes * 60:
            with av.open(source) as reading:
                video = reading.streams.video[0]
                stream, tick = stream or writing.add_stream_from_template(video), video.time_base
                for packet in (packet for packet in reading.demux(video) if packet.size):
                    packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                    writing.mux(packet)
                shift += video.duration
    return folder


def main():
    from common import arguments, print_table
    from environments import python_of
    from footage import footage

    options = arguments(__doc__, set="report", height=720, films=4, shots=30, sweep=0, minutes=[0])
    folder, known = footage(options.work, options.data, options.set, options.height, options.films, options.shots)
    if any(options.minutes):
        found = {
            count: ours(options.work, long_video(options.work, folder / "0.mp4", count)) for count in options.minutes
        }
        rows = [[count, len(cuts["long.mp4"]) + 1, *costs] for count, (*costs, cuts) in found.items()]
        print_table(["minutes", "shots", "seconds", "CPU seconds", "peak MB"], rows)
        return
    python = python_of(options.work, "scenedetect") or sys.exit("PySceneDetect does not install.")
    results = {"packlake": ours(options.work, folder)}
    for name, detector in (SWEEP if options.sweep else PEERS).items():
        results[name] = timed(python, "peer", str(folder), *detector)
    our_seconds, our_cpu = results["packlake"][:2]
    header = ["", "F1", "F1 of hard cuts", "false", "cuts", "alike", "fades", "dissolves"]
    rows = [
        [name, *score(found, known), seconds, seconds / our_seconds, cpu, cpu / our_cpu]
        for name, (seconds, cpu, _, found) in results.items()
    ]
    print_table([*header, "seconds", "÷ ours", "CPU seconds", "÷ ours"], rows)


if __name__ == "__main__":
    run(*json.loads(sys.argv[2])) if sys.argv[1:2] == ["run"] else main()
