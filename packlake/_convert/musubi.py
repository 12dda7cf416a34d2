"""Reading musubi-tuner's dataset file."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from packlake._convert import sources
from packlake._convert.config import ConfigTable
from packlake._convert.recipe_part import RecipePart, SampleFacts, size_text
from packlake._convert.sources import IMAGES, VIDEOS, TrainerSource
from packlake._errors import PacklakeError, check_choice, check_whole, counted
from packlake._plan.clips import Clips, available_frames, plan_windows

INPUTS = ("image_directory", "image_jsonl_file", "video_directory", "video_jsonl_file")
_MODEL = "It is a setting of the model, not of the data."
ADVICE = {
    "cache_directory": "Caches live in the lake: see packlake derive.",
    "multiple_target": "Only the first target is taken in. Attach the others with packlake ingest --attach.",
    "debug_dataset": "See packlake preview.",
    "fp_latent_window_size": "For FramePack's lengths, set the clips' multiple to four times this.",
    **dict.fromkeys(("fp_1f_clean_indices", "fp_1f_target_index", "fp_1f_no_post"), _MODEL),
}
_FRAME_FOLDER_RATE = 24.0


@dataclass(kw_only=True)
class _MusubiPart(RecipePart):
    """A dataset of musubi-tuner. `source_fps` is the rate that it takes all videos to have, or 0."""

    source_fps: float

    def fitted(self, rows: list[SampleFacts]) -> list[RecipePart]:
        """Compare each video's windows with the trainer's, and leave the part out if it has none."""
        if "clips" not in self.options:
            return [self]
        clips = Clips(**self.options["clips"])
        frames, fps, duration = (np.array([row[name] for row in rows]) for name in ("frames", "fps", "duration"))
        ours = available_frames(clips, frames, fps, duration)
        theirs = ((frames - 1) * clips.fps / self.source_fps).astype(int) + 1 if clips.fps else ours
        if clips.fps:
            self.differences.append(
                f"Frames are picked at {clips.fps:g} fps by their timestamps. musubi-tuner counts them as if "
                f"every video had {self.source_fps:g} fps, so its frames may be others."
            )
        # Videos of one length have the same windows.
        pairs = list(zip(ours.tolist(), theirs.tolist(), strict=True))
        wrong = {pair for pair in set(pairs) if _windows(clips, pair[0]) != _their_windows(clips, pair[1])}
        if names := [row["id"] for row, pair in zip(rows, pairs, strict=True) if pair in wrong]:
            self.differences.append(f"The windows differ for {counted(len(names), 'video')}, such as {names[0]}.")
        if not len(plan_windows(clips, ours).video):
            self.differences.append(f"It is left out: no video has {clips.frames[0]} frames.")
            return []
        return [self]


def _windows(clips: Clips, frames: int) -> set[tuple[int, int]]:
    """Return the start and length of each window that packlake gives a video of this many frames."""
    windows = plan_windows(clips, np.array([frames]))
    return set(zip(windows.start.tolist(), windows.length.tolist(), strict=True))


def _their_windows(clips: Clips, frames: int) -> set[tuple[int, int]]:
    """Return musubi-tuner's windows. It spreads starts in floating point, so that one can fall a frame short."""
    if clips.count is None:
        return _windows(clips, frames)
    fitting = [length for length in clips.frames if length <= frames]
    return {(int(start), length) for length in fitting for start in np.linspace(0, frames - length, clips.count)}


def read_parts(datasets: list[ConfigTable], fps: float | None) -> Iterator[RecipePart]:
    """Yield a part for each dataset. `fps` is the model's frame rate."""
    for number, config in enumerate(datasets):
        given = [name for name in INPUTS if config.has(name)]
        if len(given) != 1:
            raise config.error("", f"A dataset needs exactly one of {', '.join(INPUTS)}.")
        is_video = given[0].startswith("video")
        source_fps = config.number("source_fps", most=1000) if is_video else 0
        source = (_list_folder if given[0].endswith("directory") else _list_jsonl)(config, given[0], is_video)
        source.frame_rate = (source_fps or fps or _FRAME_FOLDER_RATE) if is_video else None
        size, upscale = size_text(config.size("resolution") or (960, 544)), not config.flag("bucket_no_upscale")
        options: dict[str, Any] = {"size": size}
        if config.flag("enable_bucket"):
            options = {"buckets": options | {"rule": "musubi"} | ({} if upscale else {"upscale": False})}
        options |= {"batch_size": config.whole("batch_size", 1), "captions": "caption"}
        if is_video:
            options["clips"] = _clip_options(config) | _rate_options(config, source_fps, fps)
        part = _MusubiPart(
            place=config.place,
            dataset=number,
            source=source,
            options=options,
            repeat=config.whole("num_repeats", 1, least=0),
            source_fps=source_fps,
        )
        _resize_control(config, part)
        yield part


def _list_folder(config: ConfigTable, name: str, is_video: bool) -> TrainerSource:
    """List the files of a folder that the trainer would use, with their captions and controls."""
    source, extensions = TrainerSource(config.path(name, folder=True)), VIDEOS if is_video else IMAGES
    files, extension = sources.files_in(source.origin, extensions), config.text("caption_extension", ".txt")
    controls = None
    if config.has("control_directory"):
        folder = config.path("control_directory", folder=True)
        controls = sources.controls_by_stem(folder, {file.stem for file in files}, extensions)
    for file in files:
        try:
            caption = sources.caption_of(file, extension, config.paths.encoding)
        except PacklakeError:
            source.skip(file.name, f"the {extension} file cannot be read")
            continue
        if caption is None:
            source.skip(file.name, f"musubi-tuner takes none without a {extension} file")
        elif controls is not None and file.stem not in controls:
            source.skip(file.name, "there is no control of that name")
        else:
            source.add(file.name, file, controls[file.stem] if controls else [], {"caption": caption})
    return source.finished()


def _list_jsonl(config: ConfigTable, name: str, is_video: bool) -> TrainerSource:
    """List the files that a JSON Lines file names. Its further fields become columns."""
    config.ask("caption_extension")
    source = TrainerSource(config.path(name, folder=False))
    starts = config.paths.near(source.origin)
    for where, record in sources.json_lines(source.origin, config.paths.encoding):
        main = "video_path" if is_video else "image_path_0" if "image_path_0" in record else "image_path"
        numbered = (re.fullmatch(r"control_path(?:_(\d{1,9}))?", field) for field in record if record[field])
        controls = [field for _, field in sorted((int(found[1] or -1), found[0]) for found in numbered if found)]
        written = [sources.text_field(record, field, where) for field in (main, *controls)]
        paths: list[Path] = [config.paths.find(path, starts) for path in written]
        fields = {
            f"meta_{field}" if field in ("key", "media", "controls", sources.MEDIA_FIELD) else field: value
            for field, value in record.items()
            if field != main and not field.startswith("control_path")
        }
        fields["caption"] = sources.text_field(record, "caption", where, "")
        source.add(written[0].lstrip("/"), paths[0], paths[1:], fields)
    return source.finished()


def _clip_options(config: ConfigTable) -> dict[str, Any]:
    """Return the arguments of `Clips` for a dataset's `frame_extraction`."""
    config.ask("target_frames", "frame_stride", "frame_sample", "max_frames")  # each is idle with the other methods
    window = config.text("frame_extraction", "head")
    with config.at("frame_extraction"):
        check_choice("frame_extraction", window, ("head", "chunk", "slide", "uniform", "full"))
    if window == "full":
        return {"frames": config.whole("max_frames", 129), "window": window}
    with config.at("target_frames"):
        if not isinstance(lengths := config.get("target_frames"), list):
            raise PacklakeError("A video dataset needs this, as a list such as [1, 25, 45].")
        frames = sorted({(check_whole("A length", length) - 1) // 4 * 4 + 1 for length in lengths})
        Clips(frames)
    clips: dict[str, Any] = {"frames": frames, "lengths": "all", "window": window}
    if window == "slide":
        clips["stride"] = config.whole("frame_stride", 1)
    elif window == "uniform":
        clips["count"] = config.whole("frame_sample", 1)
    return clips


def _rate_options(config: ConfigTable, source_fps: float, fps: float | None) -> dict[str, Any]:
    """Return the arguments of `Clips` for `source_fps`. musubi-tuner drops frames, and never repeats one."""
    if not source_fps:
        return {}
    if fps is None:
        raise config.error(
            "source_fps", "Give the model's frame rate with --fps: 16 for Wan, 24 for HunyuanVideo, 30 for FramePack."
        )
    if source_fps <= fps:
        return {}
    step = source_fps / fps
    return {"frame_step": int(step)} if step in (2, 4, 8) else {"fps": fps}  # other steps do not add up exactly


def _resize_control(config: ConfigTable, part: RecipePart) -> None:
    """Carry over how a part's controls are resized."""
    as_it_is = [config.flag(f"{model}no_resize_control") for model in ("", "flux_kontext_", "qwen_image_edit_")]
    sizes = [size for model in ("", "qwen_image_edit_") if (size := config.size(f"{model}control_resolution"))]
    if not part.source.control_column:
        return
    if sizes:
        part.control = {"buckets": {"size": size_text(sizes[0]), "rule": "musubi", "upscale": not any(as_it_is)}}
        part.differences.append("Controls get the target's rule for buckets; musubi-tuner's own may be a step away.")
    elif any(as_it_is):
        part.control = {"align": False}
        part.differences.append("Controls come whole, in a list. musubi-tuner trims them to a multiple of 16.")
