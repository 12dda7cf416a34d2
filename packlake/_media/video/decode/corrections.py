"""Making decoded frames what a player shows: deinterlaced, cut to their visible part, and with a known matrix."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby

import av
import av.filter

from packlake._errors import BadSample
from packlake._media.file_bytes import ReadBytes
from packlake._media.video.decode.decoder import EXACT, DecoderEffort, decode_frames
from packlake._media.video.decode.planes import LIMITED_RANGE, YuvColours, as_frame, plane_rows
from packlake._media.video.frame_format import UNTAGGED_MATRICES, FrameFormat, stream_format
from packlake._media.video.index import FrameIndex


def corrected_frames(
    read: ReadBytes, index: FrameIndex, wanted: Sequence[int], effort: DecoderEffort = EXACT
) -> Iterator[tuple[av.VideoFrame, av.VideoFrame | None]]:
    """Yield the frames with these rising numbers in the file, each with its frame of transparency, if any."""
    frames = _progressive_frames(read, index, wanted, effort)
    first = next(frames)
    stream = stream_format(read, index, first[0])
    visible = stream.visible
    crop = f"w={visible.width}:h={visible.height}:x={visible.left}:y={visible.top}:exact=1"
    for frame, alpha in chain([first], frames):
        if frame.format.has_palette and not any(bytes(frame.planes[1])):
            raise BadSample("its frame index lacks the video's palette; ingest the file into a new lake")
        set_matrix(frame)
        if index.header["codec"] == "h264":
            frame = _in_tagged_range(frame)
        if stream.is_cropped and (frame.width, frame.height) == (stream.frame.width, stream.frame.height):
            (frame,) = _filtered([frame], "crop", crop)
            (alpha,) = _filtered([alpha], "crop", crop) if alpha else [None]
        yield frame, alpha


def frames_to_decode(index: FrameIndex, wanted: Sequence[int]) -> Sequence[int]:
    """Return the frames that `corrected_frames` decodes, unless the video turns interlaced on the way."""
    return _with_neighbours(index, wanted) if _starts_interlaced(index) else wanted


def set_matrix(frame: av.VideoFrame) -> None:
    """Tag a frame with the matrix by which it is to be converted to RGB."""
    if frame.colorspace in UNTAGGED_MATRICES:
        frame.colorspace = FrameFormat.of(frame).matrix


def _in_tagged_range(frame: av.VideoFrame) -> av.VideoFrame:
    """Return a frame of H.264 in the pixel format that its range calls for.

    Where a recording of limited range follows one of full range, FFmpeg's decoder changes the tag but keeps its `yuvj`
    format, which the scaler takes for full range.
    """
    if frame.color_range != LIMITED_RANGE or not frame.format.name.startswith("yuvj"):
        return frame
    planes = [plane_rows(plane)[:, : plane.width] for plane in frame.planes]
    limited = as_frame(planes, frame.format.name.replace("yuvj", "yuv"), YuvColours(frame.colorspace, LIMITED_RANGE))
    limited.color_primaries, limited.color_trc = frame.color_primaries, frame.color_trc
    return limited


def _progressive_frames(
    read: ReadBytes, index: FrameIndex, wanted: Sequence[int], effort: DecoderEffort
) -> Iterator[tuple[av.VideoFrame, av.VideoFrame | None]]:
    """Yield the wanted frames with their transparency, deinterlaced from the first interlaced one on."""
    done = 0
    if not _starts_interlaced(index):
        for frame, alpha in decode_frames(read, index, wanted, effort=effort):
            if frame.interlaced_frame:
                break
            done += 1
            yield frame, alpha
    if done < len(wanted):  # VP8 and VP9, which alone have transparency in a second stream, are never interlaced
        yield from ((frame, None) for frame in _deinterlaced(read, index, wanted[done:], effort))


def _deinterlaced(
    read: ReadBytes, index: FrameIndex, wanted: Sequence[int], effort: DecoderEffort
) -> Iterator[av.VideoFrame]:
    """Keep each flagged frame's first field, and fill in the other where the picture moves.

    The filter looks at the frames before and after. It always gets both, so a frame is the same in every clip.
    """
    chosen, numbers = set(wanted), _with_neighbours(index, wanted)
    decoded = (frame for frame, _ in decode_frames(read, index, numbers, effort=effort))
    alike = groupby(decoded, lambda frame: (frame.width, frame.height, frame.format.name))
    results = (result for _, frames in alike for result in _filtered(frames, "bwdif", "send_frame:deint=interlaced"))
    return (frame for number, frame in zip(numbers, results, strict=True) if number in chosen)


def _starts_interlaced(index: FrameIndex) -> bool:
    return bool(index.header.get("first_frame", {}).get("interlaced"))


def _with_neighbours(index: FrameIndex, wanted: Sequence[int]) -> list[int]:
    near = {number + step for number in wanted for step in (-1, 0, 1)}
    return sorted(number for number in near if 0 <= number < index.file_frames)


def _filtered(frames: Iterable[av.VideoFrame], name: str, arguments: str) -> Iterator[av.VideoFrame]:
    """Pass frames of one size and format through the FFmpeg filter `name`, on the calling thread."""
    graph = None
    for number, frame in enumerate(frames):
        set_matrix(frame)
        frame.pts = number
        graph = graph or _graph(frame, name, arguments)
        yield from _push(graph, frame)
    if graph:
        yield from _push(graph, None)


def _graph(frame: av.VideoFrame, name: str, arguments: str) -> av.filter.Graph:
    graph = av.filter.Graph()
    graph.threads = 1
    source = (
        f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1/1"
        f":colorspace={frame.colorspace}:range={frame.color_range}"
    )
    graph.link_nodes(graph.add("buffer", source), graph.add(name, arguments), graph.add("buffersink"))
    return graph


def _push(graph: av.filter.Graph, frame: av.VideoFrame | None) -> list[av.VideoFrame]:
    """Give the graph a frame, or None at the end, and return the frames that it has finished."""
    finished = []
    try:
        graph.vpush(frame)
        while True:
            finished.append(graph.vpull())
    except (av.BlockingIOError, av.EOFError):
        return finished
    except av.FFmpegError as error:
        raise BadSample(f"its frames cannot be deinterlaced or cropped ({error.strerror})") from error
