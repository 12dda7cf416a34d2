"""Videos whose sound is a known function of time, and finding where in that function a decoded piece lies."""

import io
from fractions import Fraction

import av
import numpy as np
from video_fixtures import MUXERS, grey_frames

_TONES = np.random.default_rng(0).uniform((200, 0), (3000, 7), (2, 24, 2))  # (channel, tone): Hz and phase


def tones(start, count, rate, channel=0):
    """Many tones at once, so that no two moments sound alike."""
    seconds = start + np.arange(count) / rate
    return 0.03 * sum(np.sin(2 * np.pi * hertz * seconds + phase) for hertz, phase in _TONES[channel])


def lag_and_likeness(sound, start, rate, channel=0):
    """By how many milliseconds `sound` is later in `tones` than `start`, and its correlation with them there."""
    reach = rate // 10
    reference = tones(start - reach / rate, len(sound) + 2 * reach, rate, channel)
    best = int(np.correlate(reference, np.asarray(sound, float)).argmax())
    return 1000 * (best - reach) / rate, np.corrcoef(reference[best : best + len(sound)], sound)[0, 1]


def sounding_video(
    container="mp4", codec="aac", rate=48000, *, frames=50, stamps=None, video_start=0, sound=((0, 2),), layout="mono"
):
    """A grey video at 25 fps, whose frame i is shown at `stamps[i]` / 25 + `video_start`.

    It has `tones` in the stretches of `sound`. All times are the container's, so those below 0 get an edit list.
    """
    file = io.BytesIO()
    with av.open(file, "w", format=MUXERS[container]) as output:
        video = output.add_stream("libvpx" if container == "webm" else "libx264", 25, options={"g": "12"})
        video.width, video.height, video.codec_context.thread_count = 32, 32, 1
        audio, packets = output.add_stream(codec, rate, layout=layout, options={"strict": "-2"}), []
        for number, pixels in enumerate(grey_frames(frames, 32, 32)):
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts = (stamps[number] if stamps else number) + round(video_start * 25)
            frame.time_base = Fraction(1, 25)
            packets += video.encode(frame)
        packets += video.encode()
        channels = len(av.AudioLayout(layout).channels)
        count = round(sum(stop - start for start, stop in sound) * rate)
        pieces = [
            [tones(start, round((stop - start) * rate), rate, channel % 2) for channel in range(channels)]
            for start, stop in sound
        ]
        frame = av.AudioFrame.from_ndarray(np.concatenate(pieces, axis=1).astype(np.float32), "fltp", layout)
        frame.sample_rate, frame.pts, frame.time_base = rate, round(sound[0][0] * rate), Fraction(1, rate)
        fifo = av.AudioFifo()
        first, frame.pts = frame.pts, None
        fifo.write(frame)
        heard = []
        for done in range(0, count, 960):
            piece = fifo.read(960, partial=True)
            piece.pts, piece.time_base = first + done, Fraction(1, rate)
            heard += audio.encode(piece)
        for packet in heard + audio.encode():
            if len(sound) > 1 and packet.pts * packet.time_base >= sound[0][1]:  # the gap
                packet.pts = packet.dts = packet.pts + round((sound[1][0] - sound[0][1]) / packet.time_base)
            packets.append(packet)
        output.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return file.getvalue()
